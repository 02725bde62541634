//! What a peer can reach, tried on the bulk paths of real links.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use integration_tests::{
    Accelerator,
    data::{assert_pattern, assert_same, blank, bytes, eventually, eventually_within, has_landed},
};
use libtest_mimic::Trial;
use tensorlane::{
    Code, DeviceId, Rdma, Region, Result, Tensor, Worker, async_trait, block_on,
    transport::{Direction, Link, MemoryManager, Pairing, Transport},
};

use crate::{
    both_ways,
    devices::gpu,
    pair::{MIB, Pair},
    stand_in::{get, on_card, set},
};

const LEN: usize = 128 << 10;

pub fn trials() -> Vec<Trial> {
    [
        both_ways("a_key_stops_working_when_its_transfer_ends", stale_key),
        both_ways("a_key_works_only_for_the_peer_that_it_was_made_for", foreign_key),
        both_ways("a_cancel_in_mid_transfer_does_not_cost_the_link", cancel),
    ]
    .into_iter()
    .flatten()
    .chain([
        on_card("bnxt_re", "a_removed_peer_loses_the_key_of_a_whole_pool", removed_peer),
        on_card("mlx5", "gpu_memory_gets_windows_if_it_can_and_the_route_says", gpu_windows),
    ])
    .collect()
}

/// Keeps the bulk path of each link that it makes.
struct Tapped(Rdma, Mutex<Vec<Arc<dyn MemoryManager>>>);

#[async_trait]
impl Transport for Tapped {
    fn name(&self) -> &str {
        "rdma"
    }

    fn probe(&self) -> Result<String> {
        self.0.probe()
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        self.0.connect(pairing).await.inspect(|link| self.1.lock().unwrap().extend(link.memory()))
    }
}

struct End(Worker, Arc<Tapped>);

impl End {
    fn new(name: &str, mode: Direction, owner: Option<&Self>) -> Self {
        let rdma =
            Rdma::default().mode(mode).devices([&crate::devices()[usize::from(owner.is_some())]]);
        let tapped = Arc::new(Tapped(rdma, Mutex::default()));
        let worker = integration_tests::data::bulk_worker(name)
            .transport(tapped.clone())
            .transports(["rdma"])
            .start()
            .unwrap();
        if let Some(owner) = owner {
            worker.add_peer("owner", owner.0.address()).unwrap();
            block_on(worker.route("owner", &DeviceId::CPU, &DeviceId::CPU)).unwrap();
        }
        Self(worker, tapped)
    }

    fn links(&self) -> Vec<Arc<dyn MemoryManager>> {
        self.1.1.lock().unwrap().clone()
    }

    /// Reads or writes what `descriptor` exposes, and returns the memory that it used here.
    async fn reach(&self, descriptor: &[u8], seed: u64) -> (Result<()>, Tensor) {
        let (link, local) = (self.links().pop().unwrap(), bytes(LEN, seed));
        let outcome = match link.direction() {
            Direction::Pull => link.pull(descriptor, 0, Region::destination(&local).unwrap()).await,
            Direction::Push => {
                link.push(descriptor, 0, Region::source(&local).unwrap(), false).await.map(drop)
            }
        };
        // After a failure it is free once the queue pair is gone.
        eventually(|| local.write::<u8>().is_ok());
        (outcome, local)
    }
}

fn exposable(tensor: &Tensor, mode: Direction) -> Region {
    if mode == Direction::Pull { Region::source(tensor) } else { Region::destination(tensor) }
        .unwrap()
}

fn in_runtime(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(60), test).await.unwrap() });
}

fn stale_key(mode: Direction) {
    let (owner, memory) = (End::new("owner", mode, None), bytes(LEN, 1));
    let peer = End::new("peer", mode, Some(&owner));
    in_runtime(async {
        let mut exposure = owner.links()[0].expose(exposable(&memory, mode)).await.unwrap();
        let descriptor = exposure.descriptor().to_vec();
        let (outcome, local) = peer.reach(&descriptor, 2).await;
        outcome.unwrap();
        if mode == Direction::Pull { exposure.pulled() } else { exposure.filled().await }.unwrap();
        drop(exposure);
        // Windows open and close in order, so once this is open, that one is closed.
        drop(owner.links()[0].expose(exposable(&blank(LEN), mode)).await.unwrap());
        eventually(|| memory.write::<u8>().is_ok());
        assert_same(&memory, &local);

        let (outcome, other) = peer.reach(&descriptor, 3).await;
        assert_eq!(outcome.unwrap_err().code(), Code::Unavailable);
        assert_same(&memory, local);
        assert_pattern(other, LEN, 3);
    });
}

fn foreign_key(mode: Direction) {
    let (owner, memory) = (End::new("owner", mode, None), bytes(LEN, 1));
    let [peer, other] = ["peer", "other"].map(|name| End::new(name, mode, Some(&owner)));
    in_runtime(async {
        let exposure = owner.links()[0].expose(exposable(&memory, mode)).await.unwrap();
        let (outcome, local) = other.reach(exposure.descriptor(), 2).await;
        assert_eq!(outcome.unwrap_err().code(), Code::Unavailable);
        assert_pattern(local, LEN, 2);
        // SAFETY: no request on it is running.
        let now = unsafe { std::slice::from_raw_parts(memory.address(), LEN) };
        assert!(now == bytes(LEN, 1).to_vec::<u8>().unwrap());
        peer.reach(exposure.descriptor(), 3).await.0.unwrap();
    });
}

fn cancel(mode: Direction) {
    let owner = End::new("owner", mode, None);
    let (peer, len) = (
        End::new("peer", mode, Some(&owner)),
        if crate::in_guest() { 4 * MIB } else { 1024 * MIB },
    );
    // A busy machine can make draining take so long that the link is given up after all.
    let kept_the_link = (0..5).any(|seed| {
        let (out, links) = (blank(len), peer.links().len());
        let delivery = owner.0.send("peer", "k", bytes(len, seed)).unwrap();
        let receive = peer.0.recv("owner", "k").out(&out).start().unwrap();
        eventually(|| has_landed(&out, 0));
        receive.cancel();
        let Err(error) = receive.wait() else { return false };
        assert_eq!(error.code(), Code::Cancelled);
        let early = !has_landed(&out, -1);
        assert_pattern(peer.0.recv("owner", "k").wait().unwrap(), len, seed);
        delivery.wait().unwrap();
        early && peer.links().len() == links
    });
    assert!(kept_the_link);
}

fn removed_peer() {
    let (owner, pool) = (End::new("owner", Direction::Pull, None), bytes(LEN, 1));
    let [peer, other] = ["peer", "other"].map(|name| End::new(name, Direction::Pull, Some(&owner)));
    owner.0.register(&pool).unwrap();
    let detail = block_on(owner.0.route("peer", &DeviceId::CPU, &DeviceId::CPU)).unwrap().detail;
    in_runtime(async {
        let mut exposure = owner.links()[0].expose(Region::source(&pool).unwrap()).await.unwrap();
        let descriptor = exposure.descriptor().to_vec();
        exposure.pulled().unwrap();
        drop(exposure);
        // With no window, the key outlives its transfer.
        assert_pattern(peer.reach(&descriptor, 2).await.1, LEN, 1);

        owner.0.remove_peer("peer").unwrap();
        drop(peer);
        eventually_within(Duration::from_secs(10), || get("live:readable") == 0);
        let back = End::new("peer-again", Direction::Pull, Some(&owner));
        let (outcome, local) = back.reach(&descriptor, 3).await;
        assert_eq!(outcome.unwrap_err().code(), Code::Unavailable);
        assert_pattern(local, LEN, 3);
    });
    let registrations = || owner.1.0.stats()[0].registrations;
    for _ in 0..2 {
        owner.0.send("other", "k", &pool).unwrap();
        assert_pattern(other.0.recv("owner", "k").wait().unwrap(), LEN, 1);
        assert_eq!(registrations(), 2);
    }
    assert!(
        detail.ends_with("whole registrations here, as rxe0 has no memory windows"),
        "{detail}"
    );
}

fn gpu_windows() {
    let (pair, gpu) = (Pair::new(Direction::Pull), gpu(true));
    let send = |seed| {
        let source = gpu.upload_later(gpu.blank(LEN), &bytes(LEN, seed), 1);
        assert_pattern(pair.transfer(&source, blank(LEN)), LEN, seed);
        (get("live:readable"), pair.route().detail, source)
    };
    let (readable, detail, _) = send(1);
    assert!(readable == 0 && detail.ends_with("only the range of each transfer here"), "{detail}");
    // As without a peer-memory module.
    set("fail:ibv_reg_mr:rxe0", libc::EFAULT);
    let (readable, detail, _) = send(2);
    assert!(readable == 1 && detail.ends_with("a dma-buf can have no memory windows"), "{detail}");
    assert_eq!(pair.counters().map(|it| it.staged_bytes), [0, 0]);
}
