//! Receives on a key are seen to end in order, whichever threads end them.

use std::sync::{Mutex, mpsc};

use integration_tests::data::{assert_pattern, blank, bytes, eventually};
use tensorlane::{Buffer, DType, DeviceId, Tensor, worker};

/// Memory whose owner says when it is being dropped, and then waits to be let go.
struct SlowToFree {
    _memory: Tensor,
    dropping: mpsc::Sender<()>,
    gate: Mutex<mpsc::Receiver<()>>,
}

impl Drop for SlowToFree {
    fn drop(&mut self) {
        let _ = self.dropping.send(());
        let _ = self.gate.lock().unwrap().recv();
    }
}

#[test]
fn no_receive_overtakes_one_whose_thread_is_held_up() {
    const LEN: usize = 64;
    const LATER: u64 = 20_000;
    for is_posted_early in [true, false] {
        let a = worker("a").start().unwrap();
        let ((dropping, is_dropping), (open, gate)) = (mpsc::channel(), mpsc::channel());
        let memory = bytes(LEN, 0);
        let address = memory.address();
        let owner = SlowToFree { _memory: memory, dropping, gate: gate.into() };
        // SAFETY: the owner holds the memory, which nothing writes to.
        let buffer = unsafe { Buffer::from_raw(address, LEN, DeviceId::CPU, false, owner) };
        let source = Tensor::from_buffer(buffer, DType::U8, &[LEN]).unwrap();

        let receive = || a.recv("a", "k").out(blank(LEN)).start().unwrap();
        let post_later = || Vec::from_iter((0..LATER).map(|_| receive()));
        a.send("a", "k", source).unwrap();
        std::thread::scope(|scope| {
            let open = open;
            let (posted, handles) = mpsc::channel();
            scope.spawn(move || posted.send(receive()));
            is_dropping.recv().unwrap();
            let early = is_posted_early.then(post_later);
            let sends = (1..=LATER).map(|seed| a.send("a", "k", bytes(LEN, seed)).unwrap());
            let deliveries = Vec::from_iter(sends);
            let later = early.unwrap_or_else(post_later);
            deliveries.into_iter().for_each(|delivery| delivery.wait().unwrap());

            a.send("a", "other", bytes(LEN, 1)).unwrap();
            assert_pattern(a.recv("a", "other").wait().unwrap(), LEN, 1);
            assert_eq!(later.iter().position(|receive| receive.is_done()), None);
            drop(open);
            eventually(|| later.last().unwrap().is_done());
            for (seed, receive) in (0..).zip(handles.iter().chain(later)) {
                assert!(receive.is_done());
                assert_pattern(receive.wait().unwrap(), LEN, seed);
            }
        });
    }
}
