//! The first-error latch.

use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use crate::{Error, Result};

/// Keeps the first error that any of its clones is given, and wakes the tasks that wait for one.
///
/// When a link breaks, its other operations fail too, and only the first error has the cause. Keep
/// one of these for each link, and implement [`MemoryManager::failure`] with [`wait`](Self::wait).
/// The engine replaces a link whose calls fail with `Unavailable`, so give it errors of that code.
///
/// ```
/// use transport_core::{Error, block_on, transport::FirstError};
///
/// let failure = FirstError::default();
/// assert!(failure.check().is_ok());
/// failure.set(Error::unavailable("the peer reset the connection"));
/// let reported = failure.set(Error::unavailable("a request was flushed"));
/// assert_eq!(reported.message(), "the peer reset the connection");
/// assert_eq!(block_on(failure.wait()).message(), reported.message());
/// ```
///
/// [`MemoryManager::failure`]: super::MemoryManager::failure
#[derive(Clone, Debug, Default)]
pub struct FirstError(Arc<Latch>);

#[derive(Debug, Default)]
struct Latch {
    error: OnceLock<Error>,
    is_set: Notify,
}

impl FirstError {
    /// Keeps `error` unless there is an earlier one, and returns whichever came first.
    pub fn set(&self, error: Error) -> Error {
        let first = self.0.error.get_or_init(|| error).clone();
        self.0.is_set.notify_waiters();
        first
    }

    /// Fails once an error is set. Until then it costs one atomic load.
    ///
    /// # Errors
    /// The first one.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.0.error.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends with the first error, as soon as there is one.
    ///
    /// # Cancel safety
    /// It may be dropped at any point, and any number of tasks may wait at once.
    pub async fn wait(&self) -> Error {
        loop {
            // Made before the check, so that a `set` just after the check still wakes it.
            let is_set = self.0.is_set.notified();
            match self.check() {
                Ok(()) => is_set.await,
                Err(first) => return first,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::block_on;

    #[test]
    fn waiters_from_before_and_after_all_get_the_first_error() {
        let failure = FirstError::default();
        let mut early = [(); 2].map(|()| Box::pin(failure.wait()));
        assert!(early.iter_mut().all(|waiting| waiting.now_or_never().is_none()));
        for message in ["first", "second"] {
            assert_eq!(failure.clone().set(Error::unavailable(message)).message(), "first");
        }
        for waiting in early.into_iter().chain([Box::pin(failure.wait())]) {
            assert_eq!(waiting.now_or_never().unwrap().message(), "first");
        }
        assert_eq!(failure.check().unwrap_err().message(), "first");
    }

    #[test]
    fn threads_that_race_agree_on_one_error_and_wake_the_waiter() {
        for _ in 0..100 {
            let failure = &FirstError::default();
            std::thread::scope(|scope| {
                let racers =
                    ["a", "b"].map(|it| scope.spawn(move || failure.set(Error::invalid(it))));
                let first = block_on(failure.wait());
                assert!(
                    racers.into_iter().all(|it| it.join().unwrap().message() == first.message())
                );
            });
        }
    }
}
