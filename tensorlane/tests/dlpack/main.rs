//! DLPack in and out. Only `library`, which plays a C library and its binding, has `unsafe`.

mod export;
mod import;
mod library;

use std::time::Duration;

use tensorlane::Worker;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Four-byte elements: sent eagerly, streamed, and moved in bulk.
const COUNTS: [usize; 3] = [6, 20_000, 100_000];

fn workers() -> [Worker; 2] {
    let start = |name| tensorlane::worker(name).settings(|it| it.stream_bytes = Some(256 << 10));
    let [a, b] = ["a", "b"].map(|name| start(name).start().unwrap());
    a.add_peer("b", b.address()).unwrap();
    [a, b]
}
