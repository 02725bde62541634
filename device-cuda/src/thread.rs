//! The threads that block on a device, so that no async task does.

use std::sync::mpsc::{self, Receiver, Sender};

use parking_lot::Mutex;
use transport_core::{Code, Error, Result};

/// A thread that starts when it is first needed, and ends when this and every sender have dropped.
pub(crate) struct Thread<T>(Mutex<Option<Sender<T>>>);

impl<T> Default for Thread<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Send + 'static> Thread<T> {
    /// A sender to it. `serve` becomes its body, if it is not running yet.
    pub(crate) fn sender(
        &self,
        serve: impl FnOnce(Receiver<T>) + Send + 'static,
    ) -> Result<Sender<T>> {
        let mut running = self.0.lock();
        if let Some(sender) = &*running {
            return Ok(sender.clone());
        }
        let (sender, receiver) = mpsc::channel();
        let thread = std::thread::Builder::new().name("tensorlane-cuda".into());
        thread.spawn(move || serve(receiver)).map_err(|cause| {
            Error::new(Code::ResourceExhausted, format!("cannot start a thread for CUDA: {cause}"))
        })?;
        Ok(running.insert(sender).clone())
    }
}

/// For a request that its thread never answered.
pub(crate) fn lost<E>(_: E) -> Error {
    Error::new(Code::Internal, "a CUDA thread has stopped")
}
