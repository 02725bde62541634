//! IPC between two processes. The stand-in aborts one that frees what the other has mapped.

use std::{sync::Arc, thread::sleep, time::Duration};

use integration_tests::{
    cuda::Gpu,
    data::{bytes, eventually},
};
use tensorlane::{Bundle, DType, block_on};

use crate::{
    Driver, GPU, MIB,
    framework::{fill, first_mib, freed_on_drop},
    peer::{Peer, start},
};

const OPENS: &str = "calls:cuIpcOpenMemHandle_v2";

#[test]
fn a_framework_may_free_its_memory_as_soon_as_it_is_let_go_of() {
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let mut peer = Peer::of(&worker);
    for seed in 1..4 {
        let (tensor, is_freed) = freed_on_drop(&gpu, MIB, seed);
        assert_eq!(peer.receive(&worker, tensor, bytes(MIB, seed)), None);
        eventually(&is_freed);
        assert_eq!((peer.get("live:mappings"), peer.get(OPENS)), (0, seed as i64));
    }
}

#[test]
fn a_pool_stays_mapped_through_a_pause_and_is_closed_before_it_is_freed() {
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let (mut peer, (pool, is_freed)) = (Peer::of(&worker), freed_on_drop(&gpu, MIB, 1));
    worker.register(&pool).unwrap();
    assert_eq!(peer.receive(&worker, &pool, bytes(MIB, 1)), None);
    sleep(Duration::from_millis(3500));

    // Beside it goes other memory, which alone is closed.
    let (other, other_is_freed) = freed_on_drop(&gpu, MIB, 3);
    fill(&gpu, &pool, 2);
    let expected = Bundle::list([bytes(MIB, 2), bytes(MIB, 3)]);
    assert_eq!(peer.receive(&worker, Bundle::list([pool.clone(), other]), expected), None);
    eventually(other_is_freed);
    assert_eq!((peer.get("live:mappings"), peer.get(OPENS)), (1, 2));
    drop(pool);
    eventually(is_freed);
    assert_eq!(peer.get("live:mappings"), 0);
}

#[test]
fn a_buffer_that_is_sent_again_stays_mapped_from_then_on() {
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let (mut peer, (tensor, is_freed)) = (Peer::of(&worker), freed_on_drop(&gpu, MIB, 1));
    for (mappings, opens) in [(0, 1), (1, 2), (1, 2), (1, 2)] {
        assert_eq!(peer.receive(&worker, &tensor, bytes(MIB, 1)), None);
        eventually(|| peer.get("live:mappings") == mappings);
        assert_eq!(peer.get(OPENS), opens);
    }
    drop(tensor);
    eventually(is_freed);
}

#[test]
fn a_pool_that_two_peers_have_mapped_waits_for_both() {
    let _driver = Driver::new();
    let (gpu, workers) = (Arc::new(Gpu::new(0)), ["a", "a"].map(start));
    let (mut peers, (pool, is_freed)) =
        (workers.each_ref().map(Peer::of), freed_on_drop(&gpu, MIB, 1));
    workers[0].register(&pool).unwrap();
    for (peer, worker) in peers.iter_mut().zip(&workers) {
        assert_eq!(peer.receive(worker, &pool, bytes(MIB, 1)), None);
    }
    peers[1].tell("hold");
    drop(pool);
    eventually(|| peers[0].get("live:mappings") == 0 && peers[1].get("live:waiting") == 1);
    assert!(!is_freed());
    peers[1].tell("release");
    eventually(is_freed);
}

/// As when a collective on the receiver's GPU waits for the sender, which first waits for deliveries.
#[test]
fn transfers_end_while_a_kernel_keeps_the_receiver_from_closing_their_memory() {
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let (mut peer, mut all_freed) = (Peer::of(&worker), Vec::new());
    peer.tell("hold");
    // Only a little of each is sent, but all of it has to stay allocated.
    for seed in 1..3 {
        let (tensor, is_freed) = freed_on_drop(&gpu, 600 * MIB, seed);
        assert_eq!(peer.receive(&worker, first_mib(&tensor), bytes(MIB, seed)), None);
        all_freed.push(is_freed);
    }
    sleep(Duration::from_millis(300));
    assert!(all_freed.iter().all(|is_freed| !is_freed()));

    // With that much held, other memory is staged, and a pool is not.
    let ((tensor, is_freed), (pool, _)) =
        (freed_on_drop(&gpu, MIB, 3), freed_on_drop(&gpu, MIB, 4));
    assert!(peer.receive(&worker, tensor, bytes(MIB, 3)).unwrap().contains("too busy to close"));
    eventually(is_freed);
    worker.register(&pool).unwrap();
    assert_eq!(peer.receive(&worker, pool, bytes(MIB, 4)), None);

    peer.tell("release");
    eventually(|| all_freed.iter().all(|is_freed| is_freed()));
    assert_eq!(peer.receive(&worker, freed_on_drop(&gpu, MIB, 5).0, bytes(MIB, 5)), None);
}

#[test]
fn memory_outlives_its_link_until_the_peer_has_closed_it_or_died() {
    let _driver = Driver::new();
    let gpu = Arc::new(Gpu::new(0));
    for (link_ends, peer_dies) in
        [("closed", false), ("closed", true), ("removed", false), ("", true)]
    {
        let worker = start("a");
        let (mut peer, (pool, is_freed)) = (Peer::of(&worker), freed_on_drop(&gpu, MIB, 1));
        worker.register(&pool).unwrap();
        assert_eq!(peer.receive(&worker, &pool, bytes(MIB, 1)), None);
        peer.tell("hold");
        match link_ends {
            "closed" => block_on(worker.close(None)).unwrap(),
            "removed" => worker.remove_peer("b").unwrap(),
            _ => {}
        }
        drop(pool);
        eventually(|| peer.get("live:waiting") == 1);
        assert!(!is_freed());
        if peer_dies {
            peer.kill()
        } else {
            peer.tell("release")
        }
        eventually(is_freed);
    }
}

#[test]
fn a_dead_peers_forked_child_keeps_no_memory_allocated() {
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let (mut peer, (pool, is_freed)) = (Peer::of(&worker), freed_on_drop(&gpu, MIB, 1));
    peer.tell("fork");
    worker.register(&pool).unwrap();
    assert_eq!(peer.receive(&worker, pool.clone(), bytes(MIB, 1)), None);
    peer.kill();
    drop(pool);
    block_on(worker.close(None)).unwrap();
    eventually(is_freed);
}

#[test]
fn memory_is_closed_before_it_is_freed_wherever_its_transfer_is_stopped() {
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let mut peer = Peer::of(&worker);
    peer.tell("set copy_us 1000");
    for round in 0..60 {
        let ((tensor, is_freed), after) = (freed_on_drop(&gpu, MIB, 1), round / 2 * 150);
        let delivery = worker.send("b", "k", tensor).unwrap();
        std::thread::scope(|scope| {
            // In turn, the receiver gives up and the sender does.
            let limit = if round % 2 == 0 { after } else { 20_000 };
            let peer = &mut peer;
            let receiving = scope.spawn(move || peer.tell(&format!("try {limit}")));
            if round % 2 == 0 {
                receiving.join().unwrap()
            } else {
                sleep(Duration::from_micros(after))
            }
            delivery.cancel();
        });
        let _ = delivery.wait();
        eventually(is_freed);
    }
    assert!(peer.get(OPENS) > 0 && peer.get("live:mappings") == 0);
}

#[test]
fn the_room_of_a_dropped_pool_can_be_had_at_once_although_a_peer_had_it_mapped() {
    let driver = Driver::new();
    let (gpu, worker) = (Gpu::new(0), start("a"));
    let mut peer = Peer::of(&worker);
    driver.set("memory", 64 * MIB as i64);
    for mibs in [40, 42, 44] {
        let pool = worker.empty(DType::U8, &[mibs * MIB], &GPU).unwrap();
        fill(&gpu, &first_mib(&pool), 1);
        assert_eq!(peer.receive(&worker, first_mib(&pool), bytes(MIB, 1)), None);
    }
}
