//! Handles on operations that have started.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use crate::{
    Code, Error, Result,
    engine::{
        Engine,
        connection::{MayBlock, spin},
        state::Frames,
    },
    park::{block_on, block_until},
    protocol::{Backup, OperationId, Outcome, Received, Slot, Started},
    settings::FOREVER,
};

/// How long dropping a receive blocks for its fence. After that the engine keeps the memory.
const DROP_FENCE: Duration = Duration::from_secs(2);
/// The most connections that a receive from any peer spins on.
const MAX_SPUN: usize = 8;

/// Gives a caller's result, unless the outcome is of another kind. There is an engine unless the handle
/// was made by hand.
pub(super) type Convert<T> = fn(Outcome, Option<&Arc<Engine>>) -> Option<T>;

/// A send that has started. It succeeds once a receive has taken the value; if it fails,
/// [`Error::fate`] says what became of that. Dropping it does not cancel it.
pub type Delivery = Handle<()>;

/// An operation that has started. Await it, or block on it with [`wait`](Self::wait).
///
/// It ends only once nothing touches its memory any more, and never waits for a stalled peer to
/// get there.
///
/// # Cancel safety
/// Dropping a receive cancels it and consumes nothing, even if it has just ended unseen. If it has
/// an `out`, the drop blocks for the moment that it takes to stop writing there. A large value is
/// recovered from `out`: if foreign code has changed that, the next receive fails with `DataLoss`.
pub struct Handle<T> {
    operation: Option<Operation>,
    slot: Arc<Slot>,
    convert: Convert<T>,
    spun: bool,
    /// Whether the caller has taken the result.
    seen: bool,
}

struct Operation {
    engine: Arc<Engine>,
    id: OperationId,
    frames: Frames,
    on_drop: OnDrop,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnDrop {
    CarryOn,
    Cancel,
    /// Cancel, and wait until nothing writes to `out`. The result's memory is not ours to pass on.
    Fence,
}

impl<T> Handle<T> {
    #[inline]
    pub(super) fn new(
        engine: Arc<Engine>,
        Started { id, slot }: Started,
        frames: Frames,
        on_drop: OnDrop,
        convert: Convert<T>,
    ) -> Self {
        let operation = Operation { engine, id, frames, on_drop };
        Self { operation: Some(operation), slot, convert, spun: false, seen: false }
    }

    pub(super) fn failed(error: Error, convert: Convert<T>) -> Self {
        let slot = Arc::<Slot>::default();
        slot.complete(Err(error));
        Self { operation: None, slot, convert, spun: true, seen: false }
    }

    /// Gives it a deadline `timeout` from now, at which it fails with `DeadlineExceeded`.
    pub fn timeout(self, timeout: Duration) -> Self {
        if let Some(Operation { engine, id, .. }) = &self.operation {
            engine.with(|machine| machine.set_timeout(*id, timeout));
        }
        self
    }

    /// Has a wait for it park at once, where it would first poll the link for the `spin` time. That
    /// suits a task that waits for many operations, or for one that may take long.
    pub fn without_spin(mut self) -> Self {
        self.spun = true;
        self
    }

    /// Lets it run to its end with nobody waiting. A receive then consumes its value.
    pub fn detach(mut self) {
        self.operation = None;
    }

    /// Has it fail with `Cancelled`. It may succeed first; its result tells.
    pub fn cancel(&self) {
        if let Some(Operation { engine, id, frames, .. }) = self.operation.as_ref() {
            let error = Error::new(Code::Cancelled, "the operation was cancelled");
            engine.with(|machine| machine.fail(*id, error));
            if let Frames::On(connection) = frames {
                connection.upgrade().iter().for_each(|connection| connection.arm());
            }
        }
    }

    /// Whether it has ended, so that waiting returns at once. A receive has consumed nothing until
    /// its result is taken.
    pub fn is_done(&self) -> bool {
        self.slot.is_done()
    }

    /// Promises that the caller touches no `out` before it has taken the result or dropped this,
    /// so that no copy need be kept for a drop.
    pub fn mark_awaited(&self) {
        self.slot.mark_awaited();
    }

    /// Blocks this thread until it ends.
    ///
    /// # Errors
    /// The operation's.
    pub fn wait(mut self) -> Result<T> {
        self.mark_awaited();
        self.spin(MayBlock::Until(None));
        if self.slot.is_done() { self.result() } else { block_on(self) }
    }

    /// Blocks this thread until it ends, or for `limit`. Running out of time cancels nothing.
    pub fn wait_for(&mut self, limit: Duration) -> Option<Result<T>> {
        let deadline = Some(Instant::now() + limit.min(FOREVER));
        self.spin(MayBlock::Until(deadline));
        block_until(self, deadline)
    }

    /// Polls for its end, and leaves the result unseen: dropping a receive after that still
    /// consumes nothing. Any number of wakers may be waiting.
    pub fn poll_ended(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.spin(MayBlock::No);
        self.slot.poll_done(cx)
    }

    #[inline]
    fn spin(&mut self, may_block: MayBlock) {
        if std::mem::replace(&mut self.spun, true) || self.slot.is_done() {
            return;
        }
        let Some(Operation { engine, frames, .. }) = &self.operation else { return };
        match frames {
            Frames::On(connection) => {
                if let Some(connection) = connection.upgrade() {
                    spin(engine, &[connection], &self.slot, may_block);
                }
            }
            Frames::OnAnyConnection => {
                let all: SmallVec<[_; MAX_SPUN + 1]> = engine.state.connections(MAX_SPUN + 1);
                if all.len() <= MAX_SPUN {
                    spin(engine, &all, &self.slot, may_block);
                }
            }
            Frames::Nowhere => {}
        }
    }

    #[inline]
    fn result(&mut self) -> Result<T> {
        self.seen = true;
        let taken = || Error::new(Code::FailedPrecondition, "the result has already been taken");
        let outcome = self.slot.take().ok_or_else(taken)??;
        if let Outcome::Received(Received { backup: Some(backup), .. }) = &outcome
            && let Backup::Landing(landing) = &**backup
        {
            landing.dismiss();
        }
        match outcome {
            Outcome::Lost(lost) => Err(lost.0),
            outcome => (self.convert)(outcome, self.operation.as_ref().map(|it| &it.engine))
                .ok_or_else(|| Error::protocol("it answered another question")),
        }
    }
}

impl Delivery {
    /// A delivery with no worker behind it, and the function that resolves it: for mocks and
    /// wrappers of [`RemoteRendezvous`](crate::RemoteRendezvous).
    pub fn manual() -> (Self, impl FnOnce(Result<()>) + Send + 'static) {
        let (slot, seen) = (Arc::new(Slot::default()), false);
        let delivery =
            Self { operation: None, slot: slot.clone(), convert: done, spun: true, seen };
        (delivery, move |result: Result<()>| slot.complete(result.map(|()| Outcome::Done)))
    }
}

pub(super) fn done(_: Outcome, _: Option<&Arc<Engine>>) -> Option<()> {
    Some(())
}

pub(super) fn received(outcome: Outcome) -> Option<Received> {
    if let Outcome::Received(received) = outcome { Some(received) } else { None }
}

impl<T> Future for Handle<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let this = self.get_mut();
        this.poll_ended(cx).map(|()| this.result())
    }
}

impl<T> Drop for Handle<T> {
    #[inline]
    fn drop(&mut self) {
        if !self.seen && self.operation.as_ref().is_some_and(|it| it.on_drop != OnDrop::CarryOn) {
            self.abandon();
        }
    }
}

impl<T> Handle<T> {
    /// Cancels a receive, and if it has won the race, returns its value to its key.
    #[cold]
    fn abandon(&mut self) {
        let Some(Operation { engine, id, on_drop, .. }) = &self.operation else { return };
        let error = Error::new(Code::Cancelled, "the receive was dropped");
        // If it is no longer there, it has ended, and another thread is about to fill the slot.
        let cancelled = engine.with(|machine| machine.abandon(*id, error));
        let result = match !cancelled || *on_drop == OnDrop::Fence {
            true => self.slot.take_by(Instant::now() + DROP_FENCE),
            false => self.slot.take(),
        };
        let (origin, value) = match result {
            Some(Ok(Outcome::Offered(offered))) => {
                return engine.with(|machine| machine.drop_offer(&offered.id));
            }
            Some(Ok(Outcome::Lost(lost))) => (lost.1, Err(lost.0)),
            Some(Ok(Outcome::Received(Received {
                value, origin: Some(origin), backup, ..
            }))) => {
                // `out` is the caller's again and a lease ends here, so the value needs memory of its own.
                (
                    origin,
                    if *on_drop == OnDrop::Fence {
                        engine.recover(value, backup.map(|it| *it))
                    } else {
                        Ok(value)
                    },
                )
            }
            _ => return,
        };
        engine.with(|machine| machine.put_back(origin, value));
    }
}

impl<T> fmt::Debug for Handle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("done", &self.slot.is_done()).finish()
    }
}
