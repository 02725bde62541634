//! Memory from `cuMemCreate`, as in PyTorch's expandable segments and vLLM's allocator.

use std::sync::Arc;

use integration_tests::{
    cuda::Gpu,
    data::{assert_same, blank, bytes, eventually},
};
use tensorlane::{Bundle, Code, DType, Tensor};

use crate::{
    Driver, MIB, copy,
    framework::{AS_FABRIC, AS_FILE, Segment, UNSHARED, fill, first_mib},
    peer::{Peer, limit_files, start},
};

const IMPORTS: &str = "calls:cuMemImportFromShareableHandle";

#[test]
fn it_goes_direct_by_either_kind_of_handle_wherever_a_tensor_lies_in_its_pieces() {
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let mut peer = Peer::of(&worker);
    for kind in [AS_FILE, AS_FABRIC] {
        let segment = Segment::new(&gpu, &[2, 2, 4, 2], kind);
        for (offset, len, pieces) in [
            (0, 10 * MIB, 4),
            (2 * MIB, 2 * MIB, 1),
            (2 * MIB - 1, 2, 2),
            (5 * MIB + 512, 7, 1),
            (3 * MIB, 5 * MIB + 1, 3),
        ] {
            let (tensor, before) = (segment.tensor(offset, len), peer.get(IMPORTS));
            fill(&gpu, &tensor, pieces);
            assert_eq!(peer.receive(&worker, tensor, bytes(len, pieces)), None);
            assert_eq!(peer.get(IMPORTS) - before, pieces as i64);
            eventually(|| peer.get("live:mappings") + peer.get("live:reservations") == 0);
        }
    }
}

#[test]
fn small_tensors_in_one_piece_share_its_mapping() {
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let (mut peer, segment) = (Peer::of(&worker), Segment::new(&gpu, &[2], AS_FILE));
    let tensors = Vec::from_iter((0..50).map(|at| segment.tensor(at * 4096, 1000)));
    (0..).zip(&tensors).for_each(|(seed, tensor)| fill(&gpu, tensor, seed));
    let expected = Bundle::list((0..50).map(|seed| bytes(1000, seed)));
    assert_eq!(peer.receive(&worker, Bundle::list(tensors), expected), None);
    assert_eq!(peer.get(IMPORTS), 1);
}

#[test]
fn a_pool_of_more_pieces_than_either_side_may_open_files_is_mapped_once() {
    const PAGE: usize = 16 << 10;
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let (mut peer, segment) = (Peer::of(&worker), Segment::new(&gpu, &[2; 300], AS_FILE));
    let whole = segment.tensor(0, segment.len()).buffer().clone();
    let pool = Tensor::from_buffer(whole, DType::U8, &[segment.len() / PAGE, PAGE]).unwrap();
    worker.register(&pool).unwrap();
    peer.tell("limit 80");
    let _limit = limit_files(80);
    for seed in 1..3 {
        // One in each piece, from the last.
        let pages = pool.pages(0, (0..300).rev().map(|piece| piece * 129 % 128 + piece * 128));
        let expected = bytes(300 * PAGE, seed).buffer().clone();
        let expected = Tensor::from_buffer(expected, DType::U8, &[300, PAGE]).unwrap();
        copy(&worker, &expected, pages.as_ref().unwrap()).unwrap();
        assert_eq!(peer.receive(&worker, pages.unwrap(), expected), None);
        assert_eq!((peer.get(IMPORTS), peer.get("live:mappings")), (300, 300));
    }
    drop(pool);
    eventually(|| peer.get("live:mappings") == 0);
}

#[test]
fn what_cannot_be_shared_is_staged_with_its_reason_and_leaves_nothing_mapped() {
    for (kind, here, there, words) in [
        (UNSHARED, None, None, "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC"),
        (
            AS_FILE,
            Some("cuMemExportToShareableHandle"),
            None,
            "cuMemExportToShareableHandle failed",
        ),
        (AS_FABRIC, None, Some("set fail:cuMemImportFromShareableHandle 800"), "CUDA error 800"),
        (AS_FILE, None, Some("set fail:cuMemSetAccess 101"), "cuMemSetAccess failed"),
        (AS_FILE, None, Some("limit 12"), "no descriptor is free"),
    ] {
        let driver = Driver::new();
        let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
        let (mut peer, segment) = (Peer::of(&worker), Segment::new(&gpu, &[2; 33], kind));
        here.inspect(|function| driver.set(&format!("fail:{function}"), 1));
        there.inspect(|command| peer.tell(command));
        let tensor = segment.tensor(0, segment.len()).select(&[(0..MIB as i64).into()]).unwrap();
        fill(&gpu, &tensor, 1);
        let reason = peer.receive(&worker, tensor, bytes(MIB, 1)).unwrap();
        assert!(reason.contains(words), "{reason}");
        eventually(|| peer.get("live:mappings") + peer.get("live:reservations") == 0);
    }
}

#[test]
fn a_pool_that_the_receiver_cannot_reach_is_tried_once_and_at_its_first_piece() {
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let (mut peer, segment) = (Peer::of(&worker), Segment::new(&gpu, &[2; 40], AS_FILE));
    let pool = segment.tensor(0, segment.len());
    worker.register(&pool).unwrap();
    fill(&gpu, &first_mib(&pool), 1);
    peer.tell("set fail:cuMemSetAccess 101");
    for _ in 0..3 {
        let reason = peer.receive(&worker, first_mib(&pool), bytes(MIB, 1)).unwrap();
        assert!(reason.contains("peer access") && peer.get(IMPORTS) == 1, "{reason}");
    }
}

#[test]
fn a_view_into_a_gap_is_refused_and_one_beside_it_is_moved() {
    let _driver = Driver::new();
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let segment = Segment::new(&gpu, &[2, 2, 2], AS_FILE);
    let whole = segment.tensor(0, segment.len()).buffer().clone();
    let pool = Tensor::from_buffer(whole, DType::U8, &[6 * 1024, 1024]).unwrap();
    let host = |seed| {
        Tensor::from_buffer(bytes(64 << 10, seed).buffer().clone(), DType::U8, &[64, 1024]).unwrap()
    };
    // The last page of the second is the gap's last.
    let pages = |last: usize| pool.pages(0, (0..63).map(|it| 2047 - it).chain([last])).unwrap();
    let (beside, into) = (pages(4096), pages(4095));
    copy(&worker, &host(1), &into).unwrap();
    segment.unmap(1);
    for error in
        [copy(&worker, &into, &host(0)), copy(&worker, &host(0), &into)].map(Result::unwrap_err)
    {
        assert!(error.code() == Code::FailedPrecondition && error.message().contains("unmapped"));
    }
    let out = host(0);
    copy(&worker, &host(2), &beside).and(copy(&worker, &beside, &out)).unwrap();
    assert_same(&out, host(2));
    segment.map(1, AS_FILE);
    copy(&worker, &host(3), &into).and(copy(&worker, &into, &out)).unwrap();
    assert_same(out, host(3));
}

#[test]
fn a_pool_that_sleeps_is_given_back_and_is_sent_anew_once_it_wakes() {
    ["nothing_odd", "few_attributes", "same_ids"].into_iter().for_each(sleep_and_wake);
}

fn sleep_and_wake(oddity: &str) {
    let driver = Driver::new();
    driver.set(oddity, 1);
    let (gpu, worker) = (Arc::new(Gpu::new(0)), start("a"));
    let (mut peer, segment) = (Peer::of(&worker), Segment::new(&gpu, &[2, 2, 2], AS_FILE));
    let (pool, len) = (segment.tensor(0, segment.len()), segment.len());
    worker.register(&pool).unwrap();
    let send = |peer: &mut Peer, seed: u64| {
        fill(&gpu, &pool, seed);
        assert_eq!(peer.receive(&worker, &pool, bytes(len, seed)), None);
    };
    send(&mut peer, 1);

    // Just one piece is replaced, and the next transfer follows at once.
    segment.unmap(1);
    segment.map(1, AS_FILE);
    send(&mut peer, 2);
    eventually(|| peer.get("live:mappings") == 3);

    (0..3).for_each(|piece| segment.unmap(piece));
    eventually(|| peer.get("live:mappings") == 0);
    let error = copy(&worker, &pool, &blank(len)).unwrap_err();
    assert!(
        error.code() == Code::FailedPrecondition && error.message().contains("unmapped"),
        "{error}"
    );
    (0..3).for_each(|piece| segment.map(piece, AS_FILE));
    send(&mut peer, 3);
}
