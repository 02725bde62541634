//! The gather and scatter kernel's source, run by the stand-in, against copies on the host.

use fastrand::Rng;
use integration_tests::data::{assert_same, blank, bytes};
use tensorlane::{
    Attributes, Bundle, CopyFunction, Cuda, DType, Index, Region, Tensor, Value, block_on,
};

use crate::{Driver, MIB};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Gpu(usize),
    Pinned,
    Pageable,
}

pub fn allocate(cuda: &Cuda, place: Place, len: usize) -> Tensor {
    let mut attributes = Attributes::default();
    attributes.staging = true;
    (attributes.on_host, attributes.pinned) = (place == Place::Pinned, place == Place::Pinned);
    let buffer = match place {
        Place::Gpu(ordinal) => cuda.devices()[ordinal].allocate(len, attributes),
        Place::Pinned => cuda.devices()[0].allocate(len, attributes),
        Place::Pageable => return blank(len),
    };
    Tensor::from_buffer(buffer.unwrap(), DType::U8, &[len]).unwrap()
}

fn copy_regions(cuda: &Cuda, src: Region, dst: Region) {
    match src.is_host() && dst.is_host() {
        true => src.copy_into(&dst),
        false => block_on(cuda.copy(src, dst, Default::default())).unwrap(),
    }
}

pub fn copy(cuda: &Cuda, src: impl Into<Value>, dst: impl Into<Value>) {
    copy_regions(cuda, Region::source(src).unwrap(), Region::destination(dst).unwrap())
}

/// A copy of `host` there.
pub fn put(cuda: &Cuda, place: Place, host: &Tensor) -> Tensor {
    let there = allocate(cuda, place, host.nbytes());
    copy(cuda, host, &there);
    there
}

pub fn get(cuda: &Cuda, tensor: &Tensor) -> Tensor {
    put(cuda, Place::Pageable, tensor)
}

/// A view of the memory of `all`.
pub fn strided(
    all: &Tensor,
    dtype: DType,
    shape: &[usize],
    strides: &[isize],
    at: usize,
) -> Tensor {
    Tensor::strided(all.buffer().clone(), dtype, shape, Some(strides), at).unwrap()
}

/// `count` of the `2 * count` pages of `all`, in no order.
pub fn shuffled(all: &Tensor, count: usize, seed: u64) -> Tensor {
    let (len, mut rows) = (all.nbytes() / count / 2, Vec::from_iter(0..2 * count));
    Rng::with_seed(seed).shuffle(&mut rows);
    rows.truncate(count);
    strided(all, DType::U8, &[2 * count, len], &[len as isize, 1], 0).pages(0, rows).unwrap()
}

/// Checks every byte of the destination's memory against the same copy on the host.
fn check(
    cuda: &Cuda,
    (places, lens): ([Place; 2], [usize; 2]),
    regions: impl Fn(&Tensor, &Tensor) -> [Region; 2],
) {
    let [src, expected] = [0, 1].map(|side| bytes(lens[side], side as u64));
    let [from, to] = [(0, &src), (1, &expected)].map(|(side, it)| put(cuda, places[side], it));
    for [src, dst] in [regions(&from, &to), regions(&src, &expected)] {
        copy_regions(cuda, src, dst);
    }
    assert_same(get(cuda, &to), expected);
}

fn regions(src: impl Into<Value>, dst: impl Into<Value>) -> [Region; 2] {
    [Region::source(src).unwrap(), Region::destination(dst).unwrap()]
}

/// The bytes that each random view may lie in.
const ROOM: usize = 160 << 10;

fn random_view(rng: &mut Rng, all: &Tensor, at: usize, may_repeat: bool) -> Tensor {
    let dtype = rng.choice([DType::U8, DType::U16, DType::U32, DType::U64]).unwrap();
    let mut shape = Vec::from_iter((0..rng.usize(..4)).map(|_| rng.usize(1..10)));
    let most = ROOM / 16 / shape.iter().product::<usize>();
    shape.push(rng.choice([1, 3, 16, 33, 64, 256, 1025, 4096]).unwrap().min(most));
    let at = at + rng.choice([0, 0, 0, 1, 2, 4, 8, 48]).unwrap();
    let dense = Tensor::strided(all.buffer().clone(), dtype, &shape, None, at).unwrap();
    let mut strides = dense.strides().unwrap();
    if may_repeat && rng.u8(..4) == 0 {
        strides[rng.usize(..shape.len())] = 0;
    }
    let indices = Vec::from_iter(shape.iter().map(|&len| match rng.u8(..8) {
        0 | 1 => {
            let mut rows = Vec::from_iter(0..len as i64);
            rng.shuffle(&mut rows);
            rows[..rng.usize(len.div_ceil(2)..=len)].to_vec().into()
        }
        2 => Index::Slice { start: None, stop: None, step: rng.choice([-2, -1, 2, 3]).unwrap() },
        3 => (rng.i64(..len as i64 / 2 + 1).max(0)..).into(),
        _ => (..).into(),
    }));
    let mut order = Vec::from_iter(0..shape.len());
    let moved = shape.len() - usize::from(rng.u8(..3) > 0);
    rng.shuffle(&mut order[..moved]);
    strided(all, dtype, &shape, &strides, at).select(&indices).unwrap().permute(&order).unwrap()
}

#[test]
fn any_slices_of_any_views_are_copied_as_on_the_host() {
    use Place::*;
    let (driver, rounds) = (Driver::new(), 100);
    driver.set("delay_us", 0);
    let cuda = Cuda::load().unwrap();
    for places in [
        [Gpu(0), Gpu(0)],
        [Gpu(0), Gpu(1)],
        [Gpu(0), Pinned],
        [Pinned, Gpu(0)],
        [Gpu(0), Pageable],
        [Pageable, Gpu(0)],
    ] {
        let random = |seed| {
            check(&cuda, (places, [3 * ROOM; 2]), |src, dst| {
                let rng = &mut Rng::with_seed(seed);
                let [src, dst] = [(src, true), (dst, false)].map(|(all, is_source)| {
                    let count = rng.usize(1..=3);
                    Bundle::list((0..count).map(|at| random_view(rng, all, at * ROOM, is_source)))
                });
                let both = regions(src, dst);
                let skips =
                    both.each_ref().map(|it| if rng.bool() { 0 } else { rng.usize(..it.len()) });
                let len = (both[0].len() - skips[0]).min(both[1].len() - skips[1]);
                [0, 1].map(|side| both[side].slice(skips[side]..skips[side] + len))
            })
        };
        let [launches] = driver.calls(["cuLaunchKernel"], || (0..rounds).for_each(random));
        assert!(launches > rounds as i64 / 3, "{launches} launches for {places:?}");
    }
}

#[test]
fn runs_of_every_alignment_and_length_around_a_tile_are_copied() {
    let driver = Driver::new();
    driver.set("delay_us", 0);
    let (cuda, lens) =
        (Cuda::load().unwrap(), [1, 2, 15, 16, 24, 127, 129, 2032, 2048, 2064, 4100]);
    for (len, shift) in lens.into_iter().flat_map(|len| [0, 1, 2, 4, 8].map(|it| (len, it))) {
        for [at, gap, to] in [[shift, 0, 0], [0, shift, 0], [0, 0, shift]] {
            let pitch = (len + 1usize).next_multiple_of(16) + gap;
            let copy = || {
                check(&cuda, ([Place::Gpu(0); 2], [21 * pitch; 2]), |src, dst| {
                    let rows = strided(src, DType::U8, &[20, len], &[pitch as isize, 1], at);
                    regions(rows, strided(dst, DType::U8, &[20 * len], &[1], to))
                })
            };
            assert_eq!(driver.calls(["cuLaunchKernel"], copy), [1]);
        }
    }
}

#[test]
fn more_pages_or_tensors_than_one_table_holds_take_several_launches() {
    let (driver, count) = (Driver::new(), 150_000);
    let cuda = Cuda::load().unwrap();
    let tensors = |all: &Tensor| {
        Bundle::list((0..count / 10).map(|at| strided(all, DType::U8, &[160], &[1], at * 320)))
    };
    let pages = |all: &Tensor| Bundle::list([shuffled(all, count, 1)]);
    let dense = |all: &Tensor| strided(all, DType::U8, &[count * 16], &[1], 0);
    for view in [&pages as &dyn Fn(&Tensor) -> Bundle, &tensors] {
        for host in [Place::Gpu(0), Place::Pinned, Place::Pageable] {
            let both_ways = || {
                check(&cuda, ([Place::Gpu(0), host], [count * 32; 2]), |a, b| {
                    regions(view(a), dense(b))
                });
                check(&cuda, ([host, Place::Gpu(0)], [count * 32; 2]), |a, b| {
                    regions(dense(a), view(b))
                });
            };
            let [launches] = driver.calls(["cuLaunchKernel"], both_ways);
            assert!((4..=10).contains(&launches), "{launches} launches with {host:?}");
        }
    }
}

#[test]
fn a_copy_of_several_windows_passes_through_the_scratch_memory_in_order() {
    let (driver, count) = (Driver::new(), 9000);
    let (cuda, len) = (Cuda::load().unwrap(), count * 4608);
    let (gpu, pinned) = (Place::Gpu(0), Place::Pinned);
    let both_ways = || {
        check(&cuda, ([gpu, pinned], [2 * len, len]), |a, b| regions(shuffled(a, count, 1), b));
        check(&cuda, ([pinned, gpu], [len, 2 * len]), |a, b| regions(a, shuffled(b, count, 1)));
    };
    assert_eq!(driver.calls(["cuLaunchKernel"], both_ways), [2 * len.div_ceil(4 * MIB) as i64]);
}

#[test]
fn addresses_and_positions_beyond_4_gib_do_not_wrap() {
    let driver = Driver::new();
    driver.set("memory", 8 << 30);
    let (cuda, rows) = (Cuda::load().unwrap(), 20);
    let all = allocate(&cuda, Place::Gpu(0), 5 << 30);
    // Modulo 2^32, the last four rows would be the first four.
    let far = strided(&all, DType::U8, &[rows, 64], &[1 << 28, 1], 0);
    let sent = bytes(rows * 64, 1);
    let copies = || {
        copy(&cuda, &sent, &far);
        assert_same(
            get(&cuda, &far.select(&[19.into()]).unwrap()),
            sent.select(&[(19 * 64..).into()]).unwrap(),
        );
        assert_same(get(&cuda, &far.pages(0, 0..rows).unwrap()), &sent);

        let repeated = strided(&all, DType::U8, &[1 << 40, rows, 64], &[0, 1 << 28, 1], 0);
        let (repeated, out) = (Region::source(repeated).unwrap(), blank(rows * 64));
        let last = repeated.slice(repeated.len() - rows * 64..repeated.len());
        copy_regions(&cuda, last, Region::destination(&out).unwrap());
        assert_same(out, &sent);
    };
    assert_eq!(driver.calls(["cuLaunchKernel"], copies), [3]);
}
