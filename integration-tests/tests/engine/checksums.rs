//! Bits that flip on the way: in a relay, and in a staging copy.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use integration_tests::{
    data::{assert_pattern, await_unclaimed, blank, bytes},
    device::{self, SIM, Simulated},
    relay::Relay,
};
use tensorlane::{
    Bundle, Code, CopyFunction, CopyOptions, DType, DeviceId, DeviceType, Fate, Region, Registry,
    Result, Tcp, Tensor, Value, Worker, async_trait, block_on, worker,
};

/// Two workers, of which only the receiver asks for checksums, if any does.
fn relayed(checksum: bool, eager_window: usize) -> (Worker, Worker, Relay) {
    let b = worker("b").checksum(checksum).settings(|it| it.eager_window = eager_window);
    // With one lane, a value is one chunk on any host.
    let a = worker("a").transport(Arc::new(Tcp::default().lanes(1))).transports(["tcp"]);
    let (a, b) = (a.start().unwrap(), b.start().unwrap());
    let relay = Relay::start(b.address());
    a.add_peer("b", &relay.address()).unwrap();
    block_on(a.route("b", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
    block_on(b.route("a", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
    (a, b, relay)
}

/// Some bytes of `tensor`, early enough to be in the relay's first read of it.
fn marker(tensor: &Tensor) -> Vec<u8> {
    tensor.read::<u8>().unwrap()[496..][..16].to_vec()
}

#[track_caller]
fn assert_damaged<T: std::fmt::Debug>(result: Result<T>) -> Option<Fate> {
    let error = result.unwrap_err();
    assert!(error.code() == Code::DataLoss && error.message().contains("checksum"), "{error}");
    assert!(error.peer().is_some() && error.key().is_some(), "{error}");
    error.fate()
}

/// Eager, on request, streamed, and bulk.
const TRANSFER_MODES: [(usize, usize); 4] =
    [(1000, 1 << 20), (1000, 0), (300_000, 1 << 20), (3 << 20, 1 << 20)];

#[test]
fn without_checksums_the_relays_flipped_bit_is_delivered() {
    for (len, window) in TRANSFER_MODES {
        let ((a, b, relay), source) = (relayed(false, window), bytes(len, 1));
        relay.flip_at(&marker(&source), 0);
        a.send("b", "k", &source).unwrap();
        let received = b.recv("a", "k").wait().unwrap().into_tensor().unwrap();
        let [got, sent] = [received, source].map(|it| it.to_vec::<u8>().unwrap());
        assert_eq!(got.iter().zip(sent).map(|(a, b)| (a ^ b).count_ones()).sum::<u32>(), 1);
    }
}

#[test]
fn a_flipped_bit_fails_its_own_receive_and_delivery_whichever_came_first() {
    for ((len, window), receive_first) in
        TRANSFER_MODES.into_iter().flat_map(|it| [(it, true), (it, false)])
    {
        let (a, b, relay) = relayed(true, window);
        relay.flip_at(&marker(&bytes(len, 2)), 0);
        let post = || [1, 2, 3].map(|_| b.recv("a", "k").out(blank(len)).start().unwrap());
        let early = receive_first.then(post);
        let [first, second, third] =
            [1, 2, 3].map(|seed| a.send("b", "k", bytes(len, seed)).unwrap());
        let [before, damaged, after] = early.unwrap_or_else(|| (await_unclaimed(&b, 3), post()).1);
        assert_pattern(before.wait().unwrap(), len, 1);
        assert_damaged(damaged.wait());
        assert_pattern(after.wait().unwrap(), len, 3);
        assert_eq!(assert_damaged(second.wait()), Some(Fate::NotDelivered));
        first.wait().and(third.wait()).unwrap();
    }
}

#[test]
fn a_flipped_bit_is_not_blamed_on_an_out_that_holds_one_tensor_twice() {
    // Such an `out` takes no stream, so that size is left out.
    for (len, window) in TRANSFER_MODES.into_iter().filter(|(len, _)| *len != 300_000) {
        let ((a, b, relay), tied) = (relayed(true, window), blank(len));
        let receive = || b.recv("a", "k").out(Bundle::list([tied.clone(), tied.clone()])).wait();
        let send = |seeds: [_; 2]| a.send("b", "k", Bundle::list(seeds.map(|it| bytes(len, it))));
        relay.flip_at(&marker(&bytes(len, 1)), 0);
        let delivery = send([1, 1]).unwrap();
        assert_damaged(receive());
        assert_eq!(assert_damaged(delivery.wait()), Some(Fate::NotDelivered));

        // Members that do differ are refused, and stay for the next receive.
        let delivery = send([1, 2]).unwrap();
        assert!(receive().unwrap_err().message().contains("overlaps itself"));
        let received = b.recv("a", "k").wait().unwrap();
        assert_pattern(received.tensors().nth(1).unwrap().clone(), len, 2);
        delivery.wait().unwrap();
    }
}

#[test]
fn a_flipped_bit_fails_a_fetch_and_the_next_one_works() {
    for (len, window) in TRANSFER_MODES {
        let ((a, b, relay), source) = (relayed(true, window), bytes(len, 1));
        relay.flip_at(&marker(&source), 0);
        a.publish("w", source).unwrap();
        assert_damaged(b.fetch("a", "w").wait());
        assert_pattern(b.fetch("a", "w").wait().unwrap(), len, 1);
    }
}

#[test]
fn a_flipped_bit_in_a_name_or_a_length_fails_both_sides_and_new_work_gets_through() {
    // The name, and then the third byte of the frame's length.
    for offset in [0, -22] {
        let (a, b, relay) = relayed(true, 1 << 20);
        relay.flip_at(b"the name", offset);
        let receive = b.recv("a", "the name").start().unwrap();
        let delivery = a.send("b", "the name", Value::Dead).unwrap();
        assert_damaged(receive.wait());
        assert_eq!(assert_damaged(delivery.wait()), Some(Fate::Unknown));
        a.send("b", "the name", bytes(8, 1)).unwrap();
        assert_pattern(b.recv("a", "the name").wait().unwrap(), 8, 1);
    }
}

#[test]
fn a_flipped_bit_in_the_header_of_a_chunk_costs_the_link_and_not_the_value() {
    // A lane's header has the ticket, the offset and the length. With another ticket, the chunk would be
    // skipped. A stream's begins with its length and its kind, before the value's id.
    let in_lane = [1, 0, 3u64 << 20].map(u64::to_le_bytes).as_flattened()[..20].to_vec();
    let in_stream = (100_000u32 | 0xe0 << 24).to_le_bytes().to_vec();
    for (len, header, at) in
        [(3 << 20, &in_lane, 3), (100_000, &in_stream, 3), (100_000, &in_stream, 5)]
    {
        let (a, b, relay) = relayed(false, 1 << 20);
        relay.flip_at(header, at);
        let delivery = a.send("b", "k", bytes(len, 1)).unwrap();
        assert_pattern(b.recv("a", "k").wait().unwrap(), len, 1);
        assert!(delivery.wait().is_ok() && relay.has_flipped());
    }
}

/// The simulated device's copies, which spoil the next one to or from it when told to.
#[derive(Default)]
struct Faulty(AtomicBool);

#[async_trait]
impl CopyFunction for Faulty {
    async fn copy(&self, src: Region, dst: Region, options: CopyOptions) -> Result<()> {
        let between = Tensor::zeros(DType::U8, &[src.len()])?;
        let spoils = self.0.swap(false, Relaxed);
        Simulated(SIM).copy(src, Region::destination(&between)?, options).await?;
        between.write::<u8>()?[5] ^= u8::from(spoils);
        Simulated(SIM).copy(Region::source(between)?, dst, options).await
    }
}

#[test]
fn a_flipped_bit_in_a_staging_copy_is_found_on_either_side_and_within_a_worker() {
    let start = |name, transport| {
        let (faulty, mut registry) = (Arc::<Faulty>::default(), Registry::new());
        let sim = SIM.device_type().clone();
        for (src, dst) in [(DeviceType::CPU, sim.clone()), (sim, DeviceType::CPU)] {
            registry.register(src, dst, faulty.clone()).unwrap();
        }
        let builder = worker(name).device(Arc::new(Simulated(SIM))).copies(registry);
        (builder.checksum(true).transports([transport]).start().unwrap(), faulty)
    };
    for (transport, len) in [("tcp", 5 << 20), ("shm", 5 << 20), ("quic", 100)] {
        let [(a, at_a), (b, at_b)] = ["a", "b"].map(|name| start(name, transport));
        a.add_peer("b", b.address()).unwrap();
        let on_device = device::upload_later(device::blank(len), &bytes(len, 1), device::stream(1));
        for (from, source, faulty) in
            [(&a, &on_device, &at_a), (&a, &bytes(len, 1), &at_b), (&b, &bytes(len, 1), &at_b)]
        {
            for spoil in [true, false] {
                faulty.0.store(spoil, Relaxed);
                let (delivery, out) = (from.send("b", "k", source).unwrap(), device::blank(len));
                let outcomes =
                    [b.recv(from.name(), "k").out(&out).wait().map(drop), delivery.wait()];
                if spoil {
                    outcomes.into_iter().for_each(|outcome| _ = assert_damaged(outcome));
                } else {
                    outcomes.into_iter().for_each(Result::unwrap);
                    assert_pattern(device::download(&out), len, 1);
                }
            }
        }
    }
}

#[test]
fn a_mapped_receive_is_checked_too() {
    let [a, b] = ["a", "b"].map(|name| worker(name).checksum(true).start().unwrap());
    a.add_peer("b", b.address()).unwrap();
    let source = a.empty(DType::U8, &[1 << 20], &DeviceId::CPU).unwrap();
    integration_tests::data::fill(&source, 1);
    let delivery = a.send("b", "k", source).unwrap();
    assert_pattern(b.recv("a", "k").mapped().wait().unwrap(), 1 << 20, 1);
    delivery.wait().unwrap();
}
