//! The paths on which a caller parks, is woken or gives up, under every interleaving that loom
//! finds. The files are the library's own, on loom's primitives. A lost wake-up is a deadlock here.

#![allow(dead_code, reason = "the files also hold what only the library calls")]

#[path = "../src/park/block.rs"]
mod block;
#[path = "../src/park/poll_mode.rs"]
mod poll_mode;
#[path = "../src/park/slot.rs"]
mod slot;

use std::{
    future::poll_fn,
    sync::Arc,
    time::{Duration, Instant},
};

use loom::{cell::UnsafeCell, thread::spawn};

use self::{block::block_on, poll_mode::PollMode, slot::Slot, sync::Mutex};

mod sync {
    use std::{
        sync::Arc,
        task::{Wake, Waker},
        time::Duration,
    };

    pub use loom::sync::atomic::{AtomicBool, AtomicU8};
    use loom::sync::{Condvar, MutexGuard};

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    /// A thread's token, as the standard library describes parking. loom's own `unpark` also wakes
    /// a thread that waits for a lock.
    #[derive(Default)]
    struct Parker(loom::sync::Mutex<bool>, Condvar);

    impl Wake for Parker {
        fn wake(self: Arc<Self>) {
            *self.0.lock().unwrap() = true;
            self.1.notify_one();
        }
    }

    loom::thread_local!(static PARKER: Arc<Parker> = Arc::default());

    pub fn unparker() -> Waker {
        PARKER.with(Arc::clone).into()
    }

    pub fn park() {
        let parker = PARKER.with(Arc::clone);
        let mut token = parker.0.lock().unwrap();
        while !std::mem::take(&mut *token) {
            token = parker.1.wait(token).unwrap();
        }
    }

    /// No deadline comes, so that none hides a lost wake-up.
    pub fn park_timeout(_: Duration) {
        park();
    }
}

fn wait<T>(slot: &Slot<T>) {
    block_on(poll_fn(|cx| slot.poll_done(cx)));
}

#[test]
fn every_parked_caller_is_woken_and_one_gets_the_result() {
    loom::model(|| {
        let slot = Arc::new(Slot::default());
        let other = spawn({
            let slot = slot.clone();
            move || (wait(&slot), slot.take()).1
        });
        let completer = spawn({
            let slot = slot.clone();
            move || slot.complete(7)
        });
        wait(&slot);
        let mut results = [slot.take(), other.join().unwrap()];
        results.sort();
        assert_eq!(results, [None, Some(7)]);
        completer.join().unwrap();
    });
}

#[test]
fn a_caller_that_sees_the_end_without_a_lock_sees_the_last_write_to_its_destination() {
    struct Destination(UnsafeCell<u8>);
    // SAFETY: loom fails the test if two accesses are not ordered.
    unsafe impl Sync for Destination {}

    loom::model(|| {
        let shared = Arc::new((Slot::default(), Destination(UnsafeCell::new(0))));
        let engine = spawn({
            let shared = shared.clone();
            move || {
                shared.0.mark_slow();
                // SAFETY: see above.
                shared.1.0.with_mut(|byte| unsafe { *byte = 1 });
                shared.0.complete(());
            }
        });
        wait(&shared.0);
        // SAFETY: see above.
        assert_eq!(shared.1.0.with(|byte| unsafe { *byte }), 1);
        engine.join().unwrap();
        assert!(shared.0.is_done() && !shared.0.is_quick());
    });
}

/// The engine ends an operation under its lock, and fills the slot only after unlocking.
#[test]
fn a_receive_that_is_dropped_as_it_ends_is_cancelled_or_gets_its_value_to_put_back() {
    loom::model(|| {
        let shared = Arc::new((Mutex::new(true), Slot::default()));
        let engine = spawn({
            let shared = shared.clone();
            move || {
                let took = std::mem::take(&mut *shared.0.lock());
                took.then(|| shared.1.complete(7)).is_some()
            }
        });
        let cancelled = std::mem::take(&mut *shared.0.lock());
        let far = Instant::now() + Duration::from_secs(3600);
        let value = if cancelled { shared.1.take() } else { shared.1.take_by(far) };
        assert_eq!(value, engine.join().unwrap().then_some(7));
    });
}

#[test]
fn a_link_is_armed_within_a_tick_of_a_caller_parking_and_no_frame_stays_withheld() {
    loom::model(|| {
        // Under the lock: whether a frame is unsent.
        let shared = Arc::new((PollMode::default(), Mutex::new(false)));
        let (poll_mode, unsent) = &*shared;
        // A turn of the task. After one in which it does not tick, it sleeps with no timer.
        let turn = || {
            let (periodic, _) = poll_mode.begin_turn();
            let mut unsent = unsent.lock();
            *unsent = poll_mode.holds_back(true);
            periodic
        };
        poll_mode.record_spin_hit();
        assert!(turn());
        let caller = spawn({
            let shared = shared.clone();
            move || {
                shared.0.record_spin_hit();
                let mut unsent = shared.1.lock();
                *unsent = shared.0.holds_back(false);
                drop(unsent);
                shared.0.record_parking();
            }
        });
        let periodic = turn();
        caller.join().unwrap();
        assert!(periodic || !*unsent.lock(), "the task sleeps on a frame that is held_back");
        assert!(!turn(), "it goes on periodic for a caller that has parked");
    });
}

#[test]
fn a_follower_is_done_only_after_the_slot_before_it_and_its_caller_is_woken() {
    loom::model(|| {
        let [first, second] = [(); 2].map(|()| Arc::new(Slot::default()));
        let completer = spawn({
            let first = first.clone();
            move || first.complete(1)
        });
        second.follow(&first);
        second.complete(2);
        wait(&second);
        assert!(first.is_done());
        assert_eq!([first.take(), second.take()], [Some(1), Some(2)]);
        completer.join().unwrap();
    });
}
