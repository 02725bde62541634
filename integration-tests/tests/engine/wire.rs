//! A peer that is written from `docs/protocol.md` alone, byte by byte. A change to what it sends
//! or expects needs a new version of the protocol.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::Arc,
    time::Duration,
};

use tensorlane::{Tcp, Tensor, Worker};

const SECRET: &[u8] = b"sixteen or more bytes";
const PREAMBLE: &[u8] = b"tensorlane\x06\x00\x06\x00";
const ACK: u8 = 18;

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    [bytes, vec![number as u8]].concat()
}

/// The varint at the front of `bytes`, as it is, and the rest.
fn split_varint(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(1 + bytes.iter().position(|byte| *byte < 0x80).unwrap())
}

fn address(loopback: SocketAddr) -> Vec<u8> {
    [&[0, 127, 0, 0, 1], &*varint(loopback.port().into())].concat()
}

fn read(stream: &mut TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

fn dial(worker: &Worker, first: &[&[u8]]) -> TcpStream {
    let mut stream = TcpStream::connect(worker.address()).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    stream.write_all(&first.concat()).unwrap();
    stream
}

fn write_message(stream: &mut TcpStream, bytes: &[u8]) {
    stream.write_all(&[&(bytes.len() as u16).to_be_bytes(), bytes].concat()).unwrap();
}

fn read_message(stream: &mut TcpStream) -> Vec<u8> {
    let len = u16::from_be_bytes(read(stream, 2).try_into().unwrap());
    read(stream, len.into())
}

struct Channel(TcpStream, snow::TransportState);

impl Channel {
    fn open(worker: &Worker) -> Self {
        Self::open_for(worker, 0)
    }

    fn open_for(worker: &Worker, purpose: u8) -> Self {
        let ours = [PREAMBLE, &[purpose, 1]].concat();
        let mut stream = dial(worker, &[&ours]);
        let theirs = read(&mut stream, 16);
        assert_eq!(theirs, [PREAMBLE, &[0, 1]].concat());
        let (key, prologue) =
            (blake3::derive_key("tensorlane 1 handshake", SECRET), [ours, theirs].concat());
        let noise = snow::Builder::new("Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s".parse().unwrap());
        let noise = noise.prologue(&prologue).unwrap().psk(0, &key).unwrap();
        let (mut noise, mut scratch) = (noise.build_initiator().unwrap(), [0; 128]);
        let len = noise.write_message(&[], &mut scratch).unwrap();
        write_message(&mut stream, &scratch[..len]);
        noise.read_message(&read_message(&mut stream), &mut scratch).unwrap();
        Self(stream, noise.into_transport_mode().unwrap())
    }

    fn exchange(&mut self, ours: &[&[u8]]) -> Vec<u8> {
        let mut scratch = vec![0; 65535];
        let len = self.1.write_message(&ours.concat(), &mut scratch).unwrap();
        write_message(&mut self.0, &scratch[..len]);
        let len = self.1.read_message(&read_message(&mut self.0), &mut scratch).unwrap();
        scratch[..len].to_vec()
    }

    fn greet(&mut self, worker: &Worker) {
        // 100 s and no nanoseconds, a window of 4 MiB, and neither encryption nor checksums.
        let terms = &[100, 0, 0x80, 0x80, 0x80, 0x02, 0, 0][..];
        let hello = self.exchange(&[b"\x01a\x01\x01b\x01\x00\x7f\x00\x00\x01\x00", terms]);
        let port = varint(worker.address().parse::<SocketAddr>().unwrap().port().into());
        let incarnation = varint(worker.incarnation());
        assert_eq!(hello, [b"\x01b\x00", &*incarnation, &[0, 127, 0, 0, 1], &port, terms].concat());
    }

    /// `standing` is the session and the epoch that both sides have. Returns the next link's epoch:
    /// the worker has the higher incarnation, so that is its random number.
    fn propose(&mut self, standing: &[u8], retries: bool) -> Vec<u8> {
        let list = b"\x00\x01\x03tcp\x00\x00\x00\x00";
        let proposal = self.exchange(&[&[0], standing, &[7], list, &[retries.into()]]);
        let (epoch, list) =
            split_varint(proposal.strip_prefix(&*[&[0], standing].concat()).unwrap());
        assert!(list[0] == 1 && list[2..].starts_with(b"\x03tcp\x00\x01\x00"), "{list:?}");
        epoch.to_vec()
    }

    /// Returns the sockets for frames and for the lane.
    fn connect_tcp(&mut self, worker: &Worker) -> (TcpStream, TcpStream) {
        let [here, there] =
            [self.0.local_addr(), self.0.peer_addr()].map(|at| address(at.unwrap()));
        let data = |ends: [&[u8]; 2]| {
            [&[0, (1 + ends.concat().len()) as u8, 1], ends[0], ends[1]].concat()
        };
        assert_eq!(self.exchange(&[&data([&here, &there])]), data([&there, &here]));
        let tokens = self.exchange(&[&[0, 0]]);
        let tokens = tokens.strip_prefix(&[0, 64]).unwrap();
        let join = |token| dial(worker, &[PREAMBLE, &[1, 0], token]);
        let sockets = (join(&tokens[..32]), join(&tokens[32..]));
        assert_eq!(self.exchange(&[&[0, 0]]), [0, 0]);
        // It pushes, does not expose ahead, and mixes types.
        assert_eq!(self.exchange(&[&[1, 2, 0, 1]]), [1, 2, 0, 1]);
        sockets
    }
}

struct Peer {
    worker: Worker,
    epoch: Vec<u8>,
    frames: TcpStream,
    lane: TcpStream,
    _handshake_socket: Channel,
}

impl Peer {
    fn worker() -> Worker {
        let worker = tensorlane::worker("b").secret(SECRET).transports(["tcp"]);
        let worker = worker.transport(Arc::new(Tcp::default().lanes(1)));
        worker.settings(|it| it.silence_limit = Duration::from_secs(100)).start().unwrap()
    }

    fn connect() -> Self {
        let worker = Self::worker();
        let mut channel = Channel::open(&worker);
        channel.greet(&worker);
        let epoch = channel.propose(&[0, 0], false);
        assert_eq!(channel.exchange(&[&[0]]), [0]);
        let (frames, lane) = channel.connect_tcp(&worker);
        Self { worker, epoch, frames, lane, _handshake_socket: channel }
    }

    fn send(&mut self, frame: &[&[u8]]) {
        let frame = frame.concat();
        self.frames.write_all(&[&(frame.len() as u32).to_le_bytes(), &*frame].concat()).unwrap();
    }

    /// The rest of the next frame but for acknowledgements, which must start with `front`.
    #[track_caller]
    fn recv(&mut self, front: &[&[u8]]) -> Vec<u8> {
        loop {
            let len = u32::from_le_bytes(read(&mut self.frames, 4).try_into().unwrap());
            let frame = read(&mut self.frames, len as usize);
            if frame[0] != ACK {
                assert!(frame.starts_with(&front.concat()), "{frame:?}");
                return frame[front.concat().len()..].to_vec();
            }
        }
    }
}

#[test]
fn small_values_go_both_ways() {
    let mut peer = Peer::connect();
    peer.send(&[b"\x00\x05\x00\x02k\n\x00", &[1, 4, 1, 3], b"abc"]);
    let value = peer.worker.recv("a", "k").wait().unwrap().into_tensor().unwrap();
    assert_eq!((value.shape(), &*value.to_vec::<u8>().unwrap()), (&[3][..], &b"abc"[..]));
    assert_eq!(peer.recv(&[&[2]]), [5]);

    let delivery = peer.worker.send("a", "k", value).unwrap();
    let frame = peer.recv(&[&[0]]);
    let (id, rest) = split_varint(&frame);
    assert_eq!(rest, b"\x00\x02k\n\x00\x01\x04\x01\x03abc");
    peer.send(&[&[2], id]);
    delivery.wait().unwrap();
}

#[test]
fn a_large_value_is_pushed_into_what_the_worker_exposes() {
    let (mut peer, bytes) = (Peer::connect(), Vec::from_iter((0..100_000).map(|at| at as u8)));
    let len = varint(bytes.len() as u64);
    peer.send(&[b"\x00\x05\x00\x02k\n\x02", &[1, 4, 1], &len]);
    let receive = peer.worker.recv("a", "k").start().unwrap();
    let pull = peer.recv(&[&[7, 5]]);
    let (transfer, epoch) = split_varint(&pull);
    assert_eq!(epoch, peer.epoch);

    let ticket = peer.recv(&[&[10], transfer, &[1, 0], &len, &[0]]);
    let header = [&ticket[..], &[0; 8], &100_000u32.to_le_bytes()].concat();
    let sum = crc32fast::hash(&header).to_le_bytes();
    peer.lane.write_all(&[&header[..], &sum, &bytes].concat()).unwrap();
    assert_eq!(peer.recv(&[&[10], transfer]), [4]);
    peer.send(&[&[9], transfer, &[0]]);
    assert_eq!(peer.recv(&[&[2]]), [5]);
    assert!(receive.wait().unwrap().into_tensor().unwrap().to_vec::<u8>().unwrap() == bytes);
}

fn marker(kind: u32, len: u32, id: u64, word: u32) -> Vec<u8> {
    let fields = [&(kind << 24 | len).to_le_bytes()[..], &id.to_le_bytes(), &word.to_le_bytes()];
    [fields.concat(), crc32fast::hash(&fields.concat()).to_le_bytes().into()].concat()
}

/// A peer that has offered 100,000 bytes with the id 5, and has been asked for them.
fn asked_for_a_stream() -> (Peer, tensorlane::Handle<tensorlane::Value>, Vec<u8>) {
    let (mut peer, bytes) = (Peer::connect(), Vec::from_iter((0..100_000).map(|at| at as u8)));
    peer.send(&[b"\x00\x05\x00\x02k\n\x05", &[1, 4, 1], &varint(bytes.len() as u64)]);
    let receive = peer.worker.recv("a", "k").start().unwrap();
    assert_eq!(peer.recv(&[&[25, 5]]), peer.epoch);
    (peer, receive, bytes)
}

#[test]
fn a_mid_size_value_is_streamed_between_the_frames_and_taken_only_at_its_end_marker() {
    let (mut peer, receive, bytes) = asked_for_a_stream();
    let (front, back) = bytes.split_at(60_000);
    // A stream of no known value is skipped.
    let unknown = [marker(0xe0, 3, 77, 0), b"abc".into(), marker(0xe2, 0, 77, 0)].concat();
    peer.frames.write_all(&[&unknown, &marker(0xe0, 60_000, 5, 0), front].concat()).unwrap();
    peer.send(&[&[22]]);
    let rest = [&marker(0xe0, 40_000, 5, 60_000), back, &marker(0xe1, 0, 9, 0)].concat();
    peer.frames.write_all(&rest).unwrap();
    assert_eq!(peer.recv(&[&[27]]), [9]);
    assert!(!receive.is_done());
    peer.frames.write_all(&marker(0xe2, 0, 5, 0)).unwrap();
    assert_eq!(peer.recv(&[&[2]]), [5]);
    assert!(receive.wait().unwrap().into_tensor().unwrap().to_vec::<u8>().unwrap() == bytes);
}

#[test]
fn a_chunk_that_does_not_fit_its_value_ends_the_link_and_delivers_nothing() {
    let begun = [marker(0xe0, 8, 5, 0), vec![1; 8]].concat();
    let strays = [
        marker(0xe0, 100_001, 5, 0),
        [begun.clone(), marker(0xe0, 8, 5, 9)].concat(),
        [begun.clone(), marker(0xe0, 99_993, 5, 8)].concat(),
        [begun.clone(), marker(0xe0, 8, 6, 8)].concat(),
        [begun, marker(0xe2, 0, 5, 0)].concat(),
    ];
    for stray in strays {
        let (mut peer, receive, _) = asked_for_a_stream();
        peer.frames.write_all(&stray).unwrap();
        let ended = peer.frames.read_to_end(&mut Vec::new()).map_err(|cause| cause.kind());
        assert!(matches!(ended, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{ended:?}");
        receive.cancel();
        assert!(receive.wait().is_err());
    }
}

#[test]
fn a_slice_of_the_latest_version_is_fetched() {
    let mut peer = Peer::connect();
    let value = Tensor::from_vec(&[4], b"abcd".to_vec()).unwrap();
    let publication = peer.worker.in_step(7).publish("w", value).unwrap();
    peer.send(&[b"\x0c\x09\x01w\x00\x00\x01", &[1, 1, 1, 1, 4, 0, 2]]);
    let reply = peer.recv(&[&[1]]);
    let (id, rest) = split_varint(&reply);
    assert_eq!(rest, b"\x09\x07\x00\x01\x04\x01\x02cd");
    peer.send(&[&[2], id]);
    publication.withdraw(None).wait().unwrap();
}

#[test]
fn a_retry_replaces_the_link_if_the_peer_finds_it_better_and_is_not_busy() {
    for (better, busy) in [(false, false), (true, true), (true, false)] {
        let mut peer = Peer::connect();
        let mut channel = Channel::open(&peer.worker);
        channel.greet(&peer.worker);
        let epoch = channel.propose(&[&[1], &*peer.epoch].repeat(2).concat(), true);
        let sockets = channel.connect_tcp(&peer.worker);
        assert_eq!(channel.exchange(&[&[better.into(), busy.into()]]), [0, 0]);
        let _replaced = match better && !busy {
            true => {
                assert_eq!(channel.exchange(&[&[0]]), [0]);
                peer.epoch = epoch;
                Some(std::mem::replace(&mut peer.frames, sockets.0))
            }
            false => {
                assert_eq!(channel.0.read(&mut [0]).unwrap(), 0);
                None
            }
        };
        peer.send(&[b"\x00\x05\x00\x02k\n\x02", &[1, 4, 1], &varint(100_000)]);
        let _receive = peer.worker.recv("a", "k").start().unwrap();
        assert_eq!(split_varint(&peer.recv(&[&[7, 5]])).1, peer.epoch);
    }
}

#[test]
fn a_transport_that_fails_at_the_peer_fails_with_its_status() {
    let worker = Peer::worker();
    let receive = worker.recv("a", "k").start().unwrap();
    let mut channel = Channel::open(&worker);
    channel.greet(&worker);
    channel.propose(&[0, 0], false);
    assert_eq!(channel.exchange(&[&[0]]), [0]);
    assert_eq!(channel.exchange(&[b"\x02\x09\x00\x08no cable\x00"])[0], 0);
    let error = receive.wait().unwrap_err();
    assert!(error.to_string().contains("at the peer: no cable"), "{error}");
}

#[test]
fn an_observer_gets_a_status_in_parts_and_then_an_empty_one() {
    let worker = tensorlane::worker("b").secret(SECRET).start().unwrap();
    let _receive = worker.in_step(5).recv_any("k").start().unwrap();
    let mut channel = Channel::open_for(&worker, 2);
    let part = channel.exchange(&[&[1]]);
    let (len, status) = split_varint(&part);
    assert_eq!(len, varint(status.len() as u64));

    let (address, process) = (worker.address().as_bytes(), varint(std::process::id().into()));
    let identity =
        [b"\x01b", &[address.len() as u8][..], address, &varint(worker.incarnation()), &process];
    let after_time = |bytes| split_varint(split_varint(bytes).1).1;
    let rest = after_time(status.strip_prefix(&*identity.concat()).unwrap());
    // It is open, and has nine counters and no peers. One receive waits, from any peer in step 5.
    let rest =
        rest.strip_prefix(&*[&[0; 12][..], b"\x01\x00\x01\x00\x01k\x00\x01\x05\x00"].concat());
    // That has no deadline and no readers, and is the only one of its kind. There are no hints.
    assert_eq!(after_time(rest.unwrap()), [0, 0, 1, 0, 1, 0, 0]);

    let mut last = [0; 32];
    let len = channel.1.read_message(&read_message(&mut channel.0), &mut last).unwrap();
    assert_eq!((&last[..len], channel.0.read(&mut [0]).unwrap()), (&[0][..], 0));
}
