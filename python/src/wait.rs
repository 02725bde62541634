//! Blocking with the GIL released, while still handling Ctrl-C.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pyo3::prelude::*;

use crate::imported;

/// How often the main thread comes back to run signal handlers.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls on this thread until `poll` is ready or `limit` has passed, and says whether it was ready.
#[inline]
pub(crate) fn park(
    limit: Option<Duration>,
    poll: &mut impl FnMut(&mut Context<'_>) -> Poll<()>,
) -> bool {
    let new_waker = || Waker::from(Arc::new(Unpark(thread::current())));
    thread_local!(static WAKER: Waker = Waker::from(Arc::new(Unpark(thread::current()))));
    let waker = WAKER.try_with(Waker::clone).unwrap_or_else(|_| new_waker());
    // Most waits end in the first poll, which spins, and so never read the clock.
    let mut began = None;
    while poll(&mut Context::from_waker(&waker)).is_pending() {
        match limit.map(|it| it.saturating_sub(began.get_or_insert_with(Instant::now).elapsed())) {
            None => thread::park(),
            Some(Duration::ZERO) => return false,
            Some(left) => thread::park_timeout(left),
        }
    }
    true
}

/// Like [`park`], detached from the interpreter.
///
/// # Errors
/// What a signal handler raises.
#[inline]
pub(crate) fn until(
    py: Python<'_>,
    limit: Option<Duration>,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<()> + Send,
) -> PyResult<bool> {
    let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
    let (mut left, mut handles_signals) = (limit, None);
    loop {
        let turn = match handles_signals {
            Some(false) => left,
            _ => Some(left.map_or(SIGNAL_CHECK, |left| left.min(SIGNAL_CHECK))),
        };
        let ready = py.detach(|| park(turn, &mut poll));
        // Even if it is ready: the interpreter would raise just after the call, and lose the result.
        py.check_signals()?;
        if ready {
            return Ok(true);
        }
        left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return Ok(false);
        }
        if handles_signals.is_none() {
            let on_main_thread = imported!(py, "_process", "on_main_thread")?.call0()?;
            handles_signals = Some(on_main_thread.is_truthy()?);
        }
    }
}

/// Runs a future to its end, detached from the interpreter.
///
/// # Errors
/// What a signal handler raises.
pub(crate) fn finish<T: Send>(
    py: Python<'_>,
    mut future: Pin<&mut (impl Future<Output = T> + Send)>,
) -> PyResult<T> {
    let mut output = None;
    until(py, None, |cx| future.as_mut().poll(cx).map(|it| output = Some(it)))?;
    Ok(output.expect("a wait with no limit ends when the future has"))
}
