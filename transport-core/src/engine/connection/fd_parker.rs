//! Sleeping on a link's own descriptor, for a caller who finds the cores too busy for spinning.
//!
//! A parked caller is woken by the link's task, which must first be woken itself and wait for a
//! core. One that sleeps here is woken by the frame.

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    sync::Arc,
    task::{Context, Wake, Waker},
    time::Duration,
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::park::Slot;

pub struct FdParker(Arc<Unparker>);

/// Wakes the sleeper if another thread ends its operation.
struct Unparker(OwnedFd);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        // It fails only if it is full, which wakes the sleeper just as well.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl FdParker {
    /// `None` if no descriptor is free.
    pub fn new() -> Option<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        Some(Self(Arc::new(Unparker(event))))
    }

    /// Sleeps until `link` is readable or `slot` is done, at most for `limit`, and says whether
    /// `link` is readable. A signal, or a late wake-up that was meant for the last sleeper, may end it sooner.
    pub fn sleep<T>(&mut self, link: BorrowedFd<'_>, slot: &Slot<T>, limit: Duration) -> bool {
        let (Unparker(event), waker) = (&*self.0, Waker::from(self.0.clone()));
        let mut fds = [PollFd::new(&link, PollFlags::IN), PollFd::new(event, PollFlags::IN)];
        if slot.poll_done(&mut Context::from_waker(&waker)).is_pending() {
            let _ = poll(&mut fds, Some(&Timespec::try_from(limit).unwrap_or_default()));
            slot.forget(&waker);
        }
        let [readable, unparked] = fds.map(|fd| !fd.revents().is_empty());
        if unparked {
            let _ = rustix::io::read(event, &mut [0; 8]);
        }
        readable
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::Write,
        os::{fd::AsFd, unix::net::UnixStream},
        thread,
        time::Instant,
    };

    use super::*;

    #[test]
    fn the_slot_the_limit_and_the_link_each_end_a_sleep() {
        let (link, mut peer) = UnixStream::pair().unwrap();
        let (mut parker, slot) = (FdParker::new().unwrap(), Slot::default());
        let (long, short, started) =
            (Duration::from_secs(60), Duration::from_millis(20), Instant::now());
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(short);
                slot.complete(());
            });
            assert!(!parker.sleep(link.as_fd(), &slot, long));
            assert!(slot.is_done());
        });
        assert!(!parker.sleep(link.as_fd(), &slot, long));

        let (slot, again) = (Slot::<()>::default(), Instant::now());
        // The first may find a wake-up that came late.
        assert!((0..2).all(|_| !parker.sleep(link.as_fd(), &slot, short)));
        assert!(again.elapsed() >= short);

        peer.write_all(&[1]).unwrap();
        assert!(parker.sleep(link.as_fd(), &slot, long));
        assert!(started.elapsed() < long);
        assert_eq!(Arc::strong_count(&parker.0), 1, "a pending slot keeps the descriptor open");
    }
}
