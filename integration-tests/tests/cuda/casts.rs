//! The kernel's casts, against those that weight sync makes on the host.

use integration_tests::data::assert_same;
use tensorlane::{
    Code, CopyFunction, Cuda, DType, Region, Tensor, block_on,
    weights::{Publisher, PublisherOptions, State, Subscriber},
};

use crate::{
    Driver,
    gather::{Place, allocate, get, put, strided},
    start,
};

const TYPES: [DType; 8] = [
    DType::F64,
    DType::F32,
    DType::F16,
    DType::BF16,
    DType::F8E4M3Fn,
    DType::F8E5M2,
    DType::F8E4M3Fnuz,
    DType::F8E5M2Fnuz,
];

fn width(dtype: DType) -> usize {
    dtype.bits().unwrap() / 8
}

fn typed(all: &Tensor, dtype: DType) -> Tensor {
    strided(all, dtype, &[all.nbytes() / width(dtype)], &[1], 0)
}

/// Every code of a narrow type. For a wide one: every sign and exponent, with each place where a
/// narrower type can round, on and beside a tie, and then random codes.
fn samples(dtype: DType) -> Tensor {
    let (bits, mut rng) = (8 * width(dtype), fastrand::Rng::with_seed(1));
    let codes = match bits {
        8 | 16 => Vec::from_iter(0..1u64 << bits),
        _ => {
            let mantissa = if bits == 32 { 23 } else { 52 };
            let ties = (0..mantissa).flat_map(|bit| [1u64 << bit, 3 << bit, u64::MAX << bit]);
            let near = ties.flat_map(|it| [it - 1, it, it.wrapping_add(1)]);
            let fractions = Vec::from_iter(near.map(|it| it & ((1 << mantissa) - 1)));
            // Beyond the range of `float32`, only the last few exponents differ from the rest.
            let matters =
                |top: &u64| bits == 32 || matches!(top & 0x7ff, 0..2 | 870..1153 | 2046..);
            let tops = (0..1 << (bits - mantissa)).filter(matters);
            let edges = tops.flat_map(|top| fractions.iter().map(move |it| top << mantissa | it));
            edges.chain((0..100_000).map(|_| rng.u64(..))).collect()
        }
    };
    let bytes =
        Vec::from_iter(codes.iter().flat_map(|it| it.to_le_bytes().into_iter().take(bits / 8)));
    typed(&Tensor::from_vec(&[bytes.len()], bytes).unwrap(), dtype)
}

/// Publishes `sources` as `dtype`, and reads them into new tensors of that type.
fn sync(cuda: &Cuda, place: Place, sources: &[Tensor], dtype: DType) -> Vec<Tensor> {
    let (trainer, reader) = (start("trainer"), start("reader"));
    reader.add_peer("trainer", trainer.address()).unwrap();
    let state = |tensors: &[Tensor]| {
        State::from_iter(tensors.iter().enumerate().map(|(at, it)| (at.to_string(), it.clone())))
    };
    let there = Vec::from_iter(sources.iter().map(|it| typed(&put(cuda, place, it), it.dtype())));
    let room = |it: &Tensor| typed(&allocate(cuda, place, it.shape()[0] * width(dtype)), dtype);
    let out = Vec::from_iter(sources.iter().map(room));
    let options = PublisherOptions::default().dtype(dtype);
    let publisher = Publisher::new(&trainer, "policy", "trainer", options).unwrap();
    publisher.publish(state(&there), 1).wait().unwrap();
    let subscriber = Subscriber::new(&reader, "policy", "trainer", Default::default()).unwrap();
    subscriber.update(state(&out), None, None).wait().unwrap();
    out.iter().map(|it| get(cuda, it)).collect()
}

#[test]
fn weights_on_a_gpu_are_cast_there_to_the_bits_that_the_host_gives() {
    let driver = Driver::new();
    let (cuda, sources) = (Cuda::load().unwrap(), TYPES.map(samples));
    for to in TYPES {
        let expected = sync(&cuda, Place::Pageable, &sources, to);
        let before = driver.stand_in.get("cast_elements");
        let actual = sync(&cuda, Place::Gpu(0), &sources, to);
        let others = sources.iter().filter(|it| it.dtype() != to);
        let count = others.map(|it| it.shape()[0] as i64).sum::<i64>();
        assert_eq!(driver.stand_in.get("cast_elements") - before, count, "to {to}");
        for ((source, actual), expected) in sources.iter().zip(actual).zip(expected) {
            let [codes, actual, expected] =
                [source, &actual, &expected].map(|it| it.to_vec::<u8>().unwrap());
            let wrong = actual.iter().zip(&expected).position(|(a, b)| a != b);
            let code = wrong.and_then(|at| codes.chunks(width(source.dtype())).nth(at / width(to)));
            assert!(wrong.is_none(), "{code:02x?} from {} to {to}", source.dtype());
        }
    }
}

fn cast(cuda: &Cuda, src: &Tensor, dst: &Tensor) -> tensorlane::Result<()> {
    let (from, to) = (Region::source(src)?, Region::destination(dst)?);
    block_on(cuda.cast((from, src.dtype()), (to, dst.dtype()), Default::default()))
}

#[test]
fn a_cast_follows_the_strides_and_pages_of_both_sides_wherever_they_are() {
    use Place::*;
    let (rows, columns) = (1100, 1000);
    let numbers = (0..rows * columns).map(|at| (at % 251) as f32);
    let source = Tensor::from_vec(&[rows * columns], numbers.collect()).unwrap();
    let transposed =
        |all: &Tensor| strided(all, DType::F32, &[rows, columns], &[1, rows as isize], 0);
    let backwards = |all: &Tensor| {
        let dense = strided(all, DType::BF16, &[rows, columns], &[columns as isize, 1], 0);
        dense.pages(0, (0..rows).rev()).unwrap()
    };
    let (expected, halves) =
        (Tensor::zeros(DType::U8, &[2 * rows * columns]).unwrap(), transposed(&source));
    let halves = halves.to_vec::<f32>().unwrap().into_iter().map(|it| (it.to_bits() >> 16) as u16);
    backwards(&expected).copy_from(&Vec::from_iter(halves.flat_map(u16::to_le_bytes))).unwrap();
    for (from, to, peer_access) in [
        (Gpu(0), Gpu(0), 1),
        (Gpu(0), Gpu(1), 1),
        (Gpu(0), Gpu(1), 0),
        (Gpu(0), Pinned, 1),
        (Gpu(0), Pageable, 1),
        (Pinned, Gpu(0), 1),
    ] {
        let driver = Driver::new();
        driver.set("peer_access", peer_access);
        let cuda = Cuda::load().unwrap();
        let out = allocate(&cuda, to, expected.nbytes());
        cast(&cuda, &transposed(&put(&cuda, from, &source)), &backwards(&out)).unwrap();
        assert_same(get(&cuda, &out), &expected);
    }
}

#[test]
fn what_the_kernel_cannot_cast_is_left_to_the_host() {
    let driver = Driver::new();
    let cuda = Cuda::load().unwrap();
    let [a, b] = [(); 2].map(|()| allocate(&cuda, Place::Gpu(0), 64));
    for (dtype, at) in [(DType::F32, 2), (DType::I32, 0)] {
        let (src, dst) =
            (strided(&a, dtype, &[8], &[1], at), strided(&b, DType::F16, &[8], &[1], 0));
        assert_eq!(cast(&cuda, &src, &dst).unwrap_err().code(), Code::Unimplemented);
    }
    let error = cast(&cuda, &typed(&a, DType::F32), &typed(&b, DType::F16)).unwrap_err();
    assert_eq!(error.code(), Code::InvalidArgument);

    driver.set("no_jit", 1);
    let sources = [DType::F32, DType::F8E5M2].map(samples);
    let [actual, expected] =
        [Place::Gpu(0), Place::Pageable].map(|it| sync(&cuda, it, &sources, DType::BF16));
    actual.into_iter().zip(expected).for_each(|(actual, expected)| assert_same(actual, expected));
}
