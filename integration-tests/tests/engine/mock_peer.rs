//! An authenticated peer that sends what no worker would. Its bytes are written out here.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::{Arc, mpsc},
    task::{Context, Poll},
    time::Duration,
};

use integration_tests::data::{assert_pattern, assert_same, blank, bytes};
use tensorlane::{
    Code, DType, Region, Result, Worker, async_trait,
    transport::{Chunk, Direction, Exposure, Link, MemoryManager, Pairing, StreamLink, Transport},
    worker,
};

/// Connects as `tcp` does, and hands its sockets to the test.
struct Sockets(mpsc::Sender<Vec<TcpStream>>);

#[async_trait]
impl Transport for Sockets {
    fn name(&self) -> &str {
        "tcp"
    }

    fn probe(&self) -> Result<String> {
        Ok(String::new())
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        pairing.exchange_message(&(1u8, [pairing.local_addr(), pairing.peer_addr()])).await?;
        let _ = self.0.send(pairing.sockets(2).await?);
        let (silent, other_end) = tokio::io::duplex(1);
        std::mem::forget(other_end);
        Ok(Arc::new(Silent(StreamLink::new(tokio::io::join(silent, tokio::io::sink())))))
    }
}

/// A link that carries nothing, but claims to push as `tcp` does.
struct Silent<L>(L);

struct Pushes;

impl<L: Link> Link for Silent<L> {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        self.0.poll_send(cx, frames)
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.0.poll_recv(cx, buffer)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(Arc::new(Pushes))
    }
}

#[async_trait]
impl MemoryManager for Pushes {
    fn direction(&self) -> Direction {
        Direction::Push
    }

    async fn expose(&self, _: Region) -> Result<Box<dyn Exposure>> {
        unreachable!("the mock's worker receives nothing")
    }
}

struct Mock {
    victim: Worker,
    frames: TcpStream,
    lane: TcpStream,
    _worker: Worker,
}

const EAGER: u8 = 0;
const BULK: u8 = 2;
/// 2^42, as a varint.
const HUGE: [u8; 7] = [0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 1];

impl Mock {
    fn new() -> Self {
        // The mock has no heartbeat, and silence must not be what closes a link here.
        let worker =
            |name| worker(name).settings(|it| it.silence_limit = Duration::from_secs(3600));
        let (victim, (sender, sockets)) = (worker("victim").start().unwrap(), mpsc::channel());
        let mock = worker("mock").transport(Arc::new(Sockets(sender))).transports(["tcp"]);
        let _worker = mock.start().unwrap();
        _worker.add_peer("victim", victim.address()).unwrap();
        let [frames, lane] = sockets.recv().unwrap().try_into().unwrap();
        frames.set_nonblocking(false).and(lane.set_nonblocking(false)).unwrap();
        frames.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        let mut mock = Self { victim, frames, lane, _worker };
        // The first heartbeat: the link stands.
        mock.recv(ACK);
        mock
    }

    fn send(&mut self, frame: &[u8]) {
        self.frames.write_all(&[&(frame.len() as u32).to_le_bytes(), frame].concat()).unwrap();
    }

    /// Announces a tensor of bytes on the key `k`. `rest` is its rank, its shape and what follows.
    fn announce(&mut self, mode: u8, rest: &[u8]) {
        self.send(&[&[0, 1, 0, 2, b'k', b'\n', mode, 1, DType::U8 as u8], rest].concat());
    }

    /// The next frame of this kind, as text.
    fn recv(&mut self, kind: u8) -> String {
        loop {
            let mut len = [0; 4];
            self.frames.read_exact(&mut len).unwrap();
            let mut frame = vec![0; u32::from_le_bytes(len) as usize];
            self.frames.read_exact(&mut frame).unwrap();
            if frame[0] == kind {
                return String::from_utf8_lossy(&frame).into_owned();
            }
        }
    }

    fn assert_victim_serves_others(&self) {
        let other = worker("other").start().unwrap();
        other.add_peer("victim", self.victim.address()).unwrap();
        other.send("victim", "k", bytes(1 << 20, 1)).unwrap();
        assert_pattern(self.victim.recv("other", "k").wait().unwrap(), 1 << 20, 1);
    }
}

const DROPPED: u8 = 3;
const TO_SENDER: u8 = 10;
const ACK: u8 = 18;

#[test]
fn an_unknown_dtype_and_a_shape_that_overflows_or_does_not_fit_its_bytes_are_refused() {
    let mut mock = Mock::new();
    for (mode, rest, why) in [
        (BULK, [&[2][..], &HUGE, &HUGE].concat(), "too large"),
        (BULK, HUGE.to_vec(), "max_rank"),
        (EAGER, [&[1][..], &HUGE, &[7]].concat(), "do not fit"),
    ] {
        mock.announce(mode, &rest);
        let refusal = mock.recv(DROPPED);
        assert!(refusal.contains(why), "{refusal}");
    }
    mock.send(&[0, 1, 0, 2, b'k', b'\n', EAGER, 1, 200, 0, 7]);
    assert!(mock.recv(DROPPED).contains("dtype number 200 is unknown"));
    mock.announce(BULK, &[&[1][..], &HUGE].concat());
    let error = mock.victim.recv("mock", "k").wait().unwrap_err();
    assert!(error.to_string().contains("max_receive_bytes"), "{error}");
    mock.assert_victim_serves_others();
}

#[test]
fn unknown_handles_are_ignored() {
    let mut mock = Mock::new();
    // Taken, Want, Body, Pull, Stop, Confirm, the two bulk messages, and Unfetch.
    for kind in [2, 5, 6, 7, 8, 9, 10, 11, 13] {
        mock.send(&[kind, 99, 1, 97]);
    }
    let stray = Chunk::new(&77u64.to_le_bytes(), 0, 3).unwrap();
    mock.lane.write_all(&[&stray.encode()[..], b"abc"].concat()).unwrap();
    mock.announce(EAGER, &[1, 2, 7, 8]);
    let received = mock.victim.recv("mock", "k").wait().unwrap().into_tensor().unwrap();
    assert_eq!(received.to_vec::<u8>().unwrap(), [7, 8]);
}

#[test]
fn a_chunk_outside_its_destination_costs_the_link_and_writes_nothing() {
    for offset in [97, usize::MAX] {
        let (mut mock, pool) = (Mock::new(), blank(300));
        let out = tensorlane::Index::Slice { start: Some(100), stop: Some(200), step: 1 };
        mock.announce(BULK, &[1, 100]);
        let receive = mock.victim.recv("mock", "k").out(pool.select(&[out]).unwrap());
        let receive = receive.start().unwrap();
        mock.recv(TO_SENDER);
        let chunk = Chunk::new(&1u64.to_le_bytes(), offset, 4).unwrap();
        mock.lane.write_all(&[&chunk.encode()[..], b"abcd"].concat()).unwrap();
        let closed = mock.frames.read_to_end(&mut Vec::new());
        assert!(!closed.is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock));
        receive.cancel();
        assert!(receive.wait().is_err());
        assert_same(pool, blank(300));
        mock.assert_victim_serves_others();
    }
}

#[test]
fn nonsense_and_an_absurd_length_end_the_session() {
    for nonsense in [&[1, 0, 0, 0, 99][..], &[0xff; 4]] {
        let mut mock = Mock::new();
        let receive = mock.victim.recv("mock", "k").start().unwrap();
        mock.frames.write_all(nonsense).unwrap();
        let error = receive.wait().unwrap_err();
        let blamed = error.message().contains("broke the protocol");
        assert!(error.code() == Code::Unavailable && blamed, "{error}");
        mock.assert_victim_serves_others();
    }
}
