//! A link over any byte stream.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Link, MemoryManager};
use crate::{Error, Result};

/// Makes a [`Link`] of any `AsyncRead + AsyncWrite`, which is all that a transport needs:
///
/// ```
/// use std::sync::Arc;
/// use transport_core::{Error, Result, async_trait, transport::*};
///
/// struct Plain;
///
/// #[async_trait]
/// impl Transport for Plain {
///     fn name(&self) -> &str {
///         "plain"
///     }
///
///     fn probe(&self) -> Result<String> {
///         Ok("one socket".into())
///     }
///
///     async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
///         let socket = pairing.sockets(1).await?.remove(0);
///         let stream = tokio::net::TcpStream::from_std(socket);
///         Ok(Arc::new(StreamLink::new(stream.map_err(|cause| Error::io("register", cause))?)))
///     }
/// }
/// ```
pub struct StreamLink<S> {
    stream: Mutex<Pin<Box<S>>>,
    memory: Option<Arc<dyn MemoryManager>>,
    detail: String,
    encrypts: bool,
}

impl<S> StreamLink<S> {
    /// A link over `stream`.
    pub fn new(stream: S) -> Self {
        Self {
            stream: Mutex::new(Box::pin(stream)),
            memory: None,
            detail: String::new(),
            encrypts: false,
        }
    }

    /// Adds a bulk path beside the stream.
    pub fn with_memory(self, memory: Arc<dyn MemoryManager>) -> Self {
        Self { memory: Some(memory), ..self }
    }

    /// Sets [`Link::encrypts`].
    pub fn encrypting(self) -> Self {
        Self { encrypts: true, ..self }
    }

    /// Sets [`Link::detail`].
    pub fn with_detail(self, detail: impl Into<String>) -> Self {
        Self { detail: detail.into(), ..self }
    }
}

impl<S: AsyncRead + AsyncWrite + Send + 'static> Link for StreamLink<S> {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        self.stream
            .lock()
            .as_mut()
            .poll_write(cx, frames)
            .map_err(|cause| Error::io("write", cause))
    }

    fn poll_flush(&self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.stream.lock().as_mut().poll_flush(cx).map_err(|cause| Error::io("write", cause))
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        let read = self.stream.lock().as_mut().poll_read(cx, &mut buffer);
        read.map_ok(|()| buffer.filled().len()).map_err(|cause| Error::io("read", cause))
    }

    fn encrypts(&self) -> bool {
        self.encrypts
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        self.memory.clone()
    }

    fn detail(&self) -> String {
        self.detail.clone()
    }
}
