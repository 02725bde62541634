//! What the `ucx` target in `fuzz/` calls.

use crate::{bulk::cuts::Cuts, reorder::ReorderBuffer, ucp::Lane};

/// Takes any bytes as a line of UCX's report, as a peer's cuts, and as numbered messages.
pub fn fuzz(bytes: &[u8]) {
    Lane::parse(&String::from_utf8_lossy(bytes));
    if let Ok(cuts) = postcard::from_bytes::<Cuts>(bytes) {
        let (mut walk, mut at) = (cuts.walk(), 0usize);
        for _ in 0..64 {
            let room = walk.room(at);
            assert!(room > 0);
            at = at.saturating_add(room);
        }
    }
    // Each message holds its own number, so they must come out counting.
    let (mut received, mut output) = (ReorderBuffer::default(), [0; 256]);
    let _ = bytes.iter().try_for_each(|&number| received.insert(number.into(), &[number]));
    let len = received.read(&mut output);
    assert!(output[..len].iter().enumerate().all(|(at, &number)| at == usize::from(number)));
}
