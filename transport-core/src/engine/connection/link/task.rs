//! The link's own task, on the control thread: it does whatever no spinning caller is doing.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{io::AsyncReadExt, net::TcpStream, time::timeout};

use super::{Connection, End, IS_CONTROL_THREAD, closed};
use crate::{
    Error,
    engine::{
        Engine,
        connection::{reader::Found, writer::Wrote},
        state::Batch,
    },
};

/// How long a closing link waits for the peer to read its last frames.
const GOODBYE_LIMIT: Duration = Duration::from_millis(500);
/// Reads from a failed link, at the most, for the frames that came before the failure.
const LAST_READS: usize = 1024;
/// How long it polls for more of a stream before it arms the link.
const STREAM_SPIN: Duration = Duration::from_micros(60);

impl Connection {
    /// `handshake_socket` is the connection of the handshake, which carries nothing more, but closes when
    /// the peer dies: most fabrics take much longer to notice that.
    pub async fn run(self: Arc<Self>, engine: Arc<Engine>, mut handshake_socket: TcpStream) {
        IS_CONTROL_THREAD.set(true);
        let mut bulk_failure = std::pin::pin!(self.watch_bulk_paths().fuse());
        let end = loop {
            let periodic = self.take_turn(&engine).await;
            if let Some(end) = self.end.lock().take() {
                break end;
            }
            if periodic {
                self.timer.renew();
            }
            tokio::select! {
                biased;
                _ = handshake_socket.read_u8() => self.fail(closed()),
                () = &mut bulk_failure => {}
                () = self.notifier.0.notified() => {}
                () = self.timer.expired() => {}
            }
        };
        self.poll_mode.end();
        match end {
            End::Failed(error) => {
                let read = || self.read(&engine, self.reader.lock(), false, None);
                (0..LAST_READS).take_while(|_| read() != Found::Nothing).for_each(drop);
                engine.with(|machine| machine.link_lost(self.peer, self.epoch, error));
            }
            End::Closed { last_bytes } if last_bytes.is_empty() => {}
            End::Closed { last_bytes } => {
                let mut batch = Batch::default();
                let last_bytes =
                    [self.writer.lock().take_rest(&engine, &mut batch), last_bytes].concat();
                batch.run(&engine);
                // Closing first could discard them, so wait for the peer to close.
                let _ = timeout(GOODBYE_LIMIT, async {
                    tokio::select! {
                        _ = handshake_socket.read_u8() => {}
                        _ = self.send_all(&last_bytes) => {}
                    }
                })
                .await;
            }
        }
    }

    async fn watch_bulk_paths(&self) {
        let paths = self.paths.all().iter().flat_map(|path| path.memory());
        let mut failures = FuturesUnordered::from_iter(paths.map(|memory| memory.failure()));
        match failures.next().await {
            Some(error) => self.fail(error),
            None => std::future::pending().await,
        }
    }

    /// Whether callers are polling the link: by spinning, or between one send and the next.
    fn has_pollers(&self) -> bool {
        self.spinners.load(SeqCst) > 0 || self.timer.is_hurried_again(Instant::now())
    }

    /// Reads and writes until the link has to be waited for, or callers take over. Says whether it is
    /// to be polled on the timer.
    async fn take_turn(&self, engine: &Arc<Engine>) -> bool {
        if self.has_pollers() {
            self.poll_mode.record_spin_hit();
        }
        let (periodic, was_periodic) = self.poll_mode.begin_turn();
        if periodic && !was_periodic {
            let _reading = self.reader.lock();
            self.link.disarm();
        }
        let mut batch = Batch::default();
        batch.feed(engine, |state| state.machine(Instant::now()).mark_unflushed(self.peer));
        batch.run_but_for_writing(engine, self);
        if periodic && self.has_pollers() {
            return true;
        }
        let patience = STREAM_SPIN.min(engine.config.settings.spin);
        let mut streamed_at = None::<Instant>;
        while self.end.lock().is_none() {
            let lingers = streamed_at.is_some_and(|at| at.elapsed() < patience);
            let found = self.read(engine, self.reader.lock(), !periodic && !lingers, None);
            let wrote = self.write_more(engine, self.writer.lock(), !lingers);
            let has_moved = found != Found::Nothing || matches!(wrote, Wrote::Some(_));
            if has_moved {
                let is_midway = self.is_writing() || self.reader.lock().is_streaming();
                let has_streamed = found == Found::Stream || matches!(wrote, Wrote::Some(1..));
                streamed_at = (has_streamed && is_midway).then(Instant::now);
            } else if lingers {
                std::thread::yield_now();
            } else {
                break;
            }
            tokio::task::yield_now().await;
            if periodic || self.poll_mode.has_spin_hit() || self.has_pollers() {
                self.waker.wake_by_ref();
                break;
            }
        }
        if self.poll_mode.has_held_back() {
            self.flush(engine);
        }
        self.finish_flushing();
        periodic
    }

    /// A link that encrypts may keep bytes back after the writer has handed it the last.
    fn finish_flushing(&self) {
        if self.encrypts {
            let _writing = self.writer.lock();
            let cx = &mut std::task::Context::from_waker(&self.waker);
            if let std::task::Poll::Ready(Err(error)) = self.link.poll_flush(cx) {
                self.fail(error);
            }
        }
    }

    /// Sends `bytes`, and ends only if that fails.
    async fn send_all(&self, mut bytes: &[u8]) -> Result<(), Error> {
        use std::future::{pending, poll_fn};
        while !bytes.is_empty() {
            let len = poll_fn(|cx| self.link.poll_send(cx, bytes)).await?;
            bytes = bytes.get(len..).filter(|_| len > 0).ok_or_else(closed)?;
        }
        poll_fn(|cx| self.link.poll_flush(cx)).await?;
        pending().await
    }
}
