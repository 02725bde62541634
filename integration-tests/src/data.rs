//! Contents that depend on position, and waiting for what has no event.

use std::time::{Duration, Instant};

use tensorlane::{DType, PendingKind, Tensor, Value, Worker};

fn word(seed: u64, at: usize) -> [u8; 8] {
    // No byte is zero, so that any byte that has arrived can be told from one that has not.
    ((at as u64 + (seed << 40) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 0x0101_0101_0101_0101)
        .to_le_bytes()
}

/// Fills a contiguous host tensor with the pattern for `seed`.
pub fn fill(tensor: &Tensor, seed: u64) {
    let mut bytes = tensor.write::<u8>().unwrap();
    let (words, rest) = bytes.as_chunks_mut::<8>();
    words.iter_mut().enumerate().for_each(|(at, bytes)| *bytes = word(seed, at));
    rest.copy_from_slice(&word(seed, words.len())[..rest.len()]);
}

/// A new tensor with the pattern for `seed`.
pub fn tensor(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    let tensor = Tensor::zeros(dtype, shape).unwrap();
    fill(&tensor, seed);
    tensor
}

/// `len` bytes with the pattern for `seed`.
pub fn bytes(len: usize, seed: u64) -> Tensor {
    tensor(DType::U8, &[len], seed)
}

/// `len` zero bytes.
pub fn blank(len: usize) -> Tensor {
    Tensor::zeros(DType::U8, &[len]).unwrap()
}

/// Asserts that `value` is a tensor with `len` bytes of the pattern for `seed`.
#[track_caller]
pub fn assert_pattern(value: impl Into<Value>, len: usize, seed: u64) {
    let tensor = value.into().into_tensor().unwrap();
    let bytes = tensor.read::<u8>().unwrap();
    assert_eq!(bytes.len(), len);
    let (words, rest) = bytes.as_chunks::<8>();
    let wrong = words.iter().enumerate().position(|(at, bytes)| *bytes != word(seed, at));
    assert_eq!(wrong, None, "the first wrong word of {len} bytes, for seed {seed}");
    assert_eq!(rest, &word(seed, words.len())[..rest.len()]);
}

/// Asserts that two host values have the same structure, metadata, dtypes, shapes and bytes.
#[track_caller]
pub fn assert_same(actual: impl Into<Value>, expected: impl Into<Value>) {
    let (actual, expected) = (actual.into(), expected.into());
    assert_eq!(format!("{:?}", actual.spec()), format!("{:?}", expected.spec()));
    assert_eq!(actual.spec(), expected.spec());
    for (actual, expected) in actual.tensors().zip(expected.tensors()) {
        assert!(
            actual.to_vec::<u8>().unwrap() == expected.to_vec::<u8>().unwrap(),
            "{actual:?} differs"
        );
    }
}

/// Polls until `condition` holds, for a minute at the most.
#[track_caller]
pub fn eventually(condition: impl FnMut() -> bool) {
    assert!(eventually_within(Duration::from_secs(60), condition), "the condition never held");
}

/// Polls until `condition` holds, and says whether it did within `limit`.
pub fn eventually_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > limit {
            return false;
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    true
}

/// Waits until `count` values have reached `worker` that no receive has asked for.
#[track_caller]
pub fn await_unclaimed(worker: &Worker, count: usize) {
    eventually(|| {
        worker.pending().iter().filter(|key| key.kind == PendingKind::Unclaimed).count() == count
    });
}

/// Whether byte `at` of a blank tensor has been written, which may be happening right now.
pub fn has_landed(tensor: &Tensor, at: i64) -> bool {
    let byte = tensor.select(&[at.into()]).unwrap();
    assert!(byte.device().is_host());
    // SAFETY: the byte is in host memory that `byte` keeps alive, and any value of it will do.
    unsafe { byte.address().read_volatile() != 0 }
}

/// A worker that streams nothing, so that all but small values take its transport's bulk path.
pub fn bulk_worker(name: &str) -> tensorlane::Builder {
    tensorlane::worker(name).settings(|it| it.stream_bytes = Some(0))
}
