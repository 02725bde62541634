//! Waking an asyncio loop from a thread that must not take the GIL.

use std::{
    mem,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::Arc,
    task::{Wake, Waker},
};

use parking_lot::Mutex;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

/// An eventfd that becomes readable when a handle that it watches has ended.
#[pyclass(frozen, module = "tensorlane._native")]
pub(crate) struct Notifier(Arc<Shared>);

struct Shared {
    event: OwnedFd,
    ready: Mutex<Vec<u64>>,
}

struct TokenWaker(Arc<Shared>, u64);

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        let mut ready = self.0.ready.lock();
        ready.push(self.1);
        let first = ready.len() == 1;
        drop(ready);
        if first {
            // It can only fail when the counter is full, and then the descriptor is readable.
            let _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
        }
    }
}

impl Notifier {
    pub(crate) fn waker(&self, token: u64) -> Waker {
        Arc::new(TokenWaker(self.0.clone(), token)).into()
    }
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> std::io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Shared { event, ready: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.event.as_raw_fd()
    }

    /// The tokens of the handles that have ended since the last call.
    fn take(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
        mem::take(&mut *self.0.ready.lock())
    }
}
