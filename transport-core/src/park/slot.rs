//! Where an operation's result waits for its caller.

use std::{
    future::poll_fn,
    sync::{Arc, atomic::Ordering},
    task::{Context, Poll, Waker},
    time::Instant,
};

use super::{
    block::block_until,
    sync::{AtomicU8, Mutex},
};

const QUICK: u8 = 0;
const UNDER_WAY: u8 = 1;
const SLOW: u8 = 2;
const DONE: u8 = 3;

pub(crate) struct Slot<T> {
    state: AtomicU8,
    awaited: AtomicU8,
    inner: Mutex<Inner<T>>,
}

struct Inner<T> {
    result: Option<T>,
    wakers: Vec<Waker>,
    /// What is yet to happen before it is done: its completion, and the end of a slot that it follows.
    awaits: u8,
    follower: Option<Arc<Slot<T>>>,
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self {
            state: AtomicU8::new(QUICK),
            awaited: AtomicU8::new(0),
            inner: Mutex::new(Inner {
                result: None,
                wakers: Vec::new(),
                awaits: 1,
                follower: None,
            }),
        }
    }
}

impl<T> Slot<T> {
    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.state.load(Ordering::Acquire) == DONE
    }

    /// Whether the link is all that it waits for, so that spinning can pay.
    #[inline]
    pub(crate) fn is_quick(&self) -> bool {
        self.state.load(Ordering::Acquire) < SLOW
    }

    /// It needs nothing from the peer before its bytes can go.
    pub(crate) fn mark_under_way(&self) {
        self.state.fetch_max(UNDER_WAY, Ordering::Relaxed);
    }

    pub(crate) fn is_under_way(&self) -> bool {
        matches!(self.state.load(Ordering::Relaxed), UNDER_WAY | DONE)
    }

    pub(crate) fn mark_slow(&self) {
        self.state.fetch_max(SLOW, Ordering::Relaxed);
    }

    /// The caller does nothing but wait, and then take the result.
    #[inline]
    pub(crate) fn mark_awaited(&self) {
        self.awaited.store(1, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn is_awaited(&self) -> bool {
        self.awaited.load(Ordering::Relaxed) == 1
    }

    /// Keeps it from being done until `before` is, which must have no other follower. Call this before
    /// [`complete`](Self::complete).
    pub(crate) fn follow(self: &Arc<Self>, before: &Self) {
        if before.is_done() {
            return;
        }
        let mut earlier = before.inner.lock();
        if !before.is_done() {
            self.inner.lock().awaits += 1;
            earlier.follower = Some(self.clone());
        }
    }

    pub(crate) fn complete(&self, result: T) {
        let mut next = self.advance(Some(result));
        while let Some(follower) = next {
            next = follower.advance(None);
        }
    }

    /// One thing that it awaits has happened. If it is done now, this returns its follower.
    #[inline]
    fn advance(&self, result: Option<T>) -> Option<Arc<Self>> {
        let (wakers, follower) = {
            let mut inner = self.inner.lock();
            if result.is_some() {
                inner.result = result;
            }
            inner.awaits = inner.awaits.saturating_sub(1);
            if inner.awaits > 0 {
                return None;
            }
            self.state.store(DONE, Ordering::Release);
            (std::mem::take(&mut inner.wakers), inner.follower.take())
        };
        wakers.into_iter().for_each(Waker::wake);
        follower
    }

    /// Any number of wakers may be waiting.
    #[inline]
    pub(crate) fn poll_done(&self, cx: &mut Context<'_>) -> Poll<()> {
        if self.is_done() {
            return Poll::Ready(());
        }
        let mut inner = self.inner.lock();
        if self.is_done() {
            return Poll::Ready(());
        }
        if !inner.wakers.iter().any(|known| known.will_wake(cx.waker())) {
            inner.wakers.push(cx.waker().clone());
        }
        Poll::Pending
    }

    /// Ends once it is done.
    pub(crate) async fn done(&self) {
        poll_fn(|cx| self.poll_done(cx)).await
    }

    pub(crate) fn forget(&self, waker: &Waker) {
        self.inner.lock().wakers.retain(|known| !known.will_wake(waker));
    }

    pub(crate) fn take(&self) -> Option<T> {
        self.inner.lock().result.take()
    }

    /// Takes the result, and blocks for it until `deadline`.
    pub(crate) fn take_by(&self, deadline: Instant) -> Option<T> {
        block_until(self.done(), Some(deadline));
        self.take()
    }
}
