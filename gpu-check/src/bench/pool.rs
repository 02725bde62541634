//! Pools of pages, and contents that tell where each word came from.

use integration_tests::cuda::Gpu;
use tensorlane::{Attributes, Cuda, DType, Result, Tensor};

use super::{rate, timed};

/// A pool on the GPU is written and read through this much pinned memory.
const WINDOW: usize = 64 << 20;

/// A contiguous copy is one page.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) count: usize,
    pub(super) page: usize,
}

/// The order in which a transfer takes a pool's pages.
pub(super) type Order = Vec<usize>;

impl Shape {
    pub(super) fn len(self) -> usize {
        self.count * self.page
    }

    pub(super) fn shuffled(self, seed: u64) -> Order {
        let mut order = Vec::from_iter(0..self.count);
        fastrand::Rng::with_seed(seed).shuffle(&mut order);
        order
    }

    pub(super) fn view(self, pool: &Tensor, order: &Order) -> Result<Tensor> {
        let rows = Tensor::from_buffer(pool.buffer().clone(), DType::U8, &[self.count, self.page])?;
        if order.is_sorted() { Ok(rows) } else { rows.pages(0, order.iter().copied()) }
    }
}

fn word(at: usize) -> u64 {
    (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Pinned memory, and the bare driver's access to pools.
pub(super) struct Pools {
    pub(super) gpu: Gpu,
    cuda: Cuda,
}

impl Pools {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { cuda: Cuda::load()?, gpu: Gpu::new(0) })
    }

    pub(super) fn pinned(&self, len: usize) -> Result<Tensor> {
        let mut attributes = Attributes::default();
        (attributes.on_host, attributes.pinned) = (true, true);
        Tensor::from_buffer(self.cuda.devices()[0].allocate(len, attributes)?, DType::U8, &[len])
    }

    /// The rate of one `cuMemcpyAsync` and the wait for it.
    pub(super) fn bare_rate(&self, src: &Tensor, dst: &Tensor) -> Result<f64> {
        let copy = || {
            self.gpu.copy(src, dst);
            Ok(())
        };
        rate(src.nbytes(), || timed(copy))
    }

    /// Calls `visit` with each piece of `pool`, and the number of its first word.
    fn visit(
        &self,
        pool: &Tensor,
        writes: bool,
        mut visit: impl FnMut(usize, &mut [[u8; 8]]),
    ) -> Result<()> {
        if pool.device().is_host() {
            visit(0, pool.write::<u8>()?.as_chunks_mut().0);
            return Ok(());
        }
        let part = |all: &Tensor, start: usize, len: usize| {
            all.select(&[(start as i64..(start + len) as i64).into()])
        };
        let window = self.pinned(WINDOW.min(pool.nbytes()))?;
        for start in (0..pool.nbytes()).step_by(WINDOW) {
            let len = WINDOW.min(pool.nbytes() - start);
            let (there, here) = (part(pool, start, len)?, part(&window, 0, len)?);
            if !writes {
                self.gpu.copy(&there, &here);
            }
            visit(start / 8, here.write::<u8>()?.as_chunks_mut().0);
            if writes {
                self.gpu.copy(&here, &there);
            }
        }
        Ok(())
    }

    pub(super) fn clear(&self, pool: &Tensor) -> Result<()> {
        self.visit(pool, true, |_, words| words.as_flattened_mut().fill(0))
    }

    /// Gives each word a value of its own.
    pub(super) fn fill(&self, pool: &Tensor) -> Result<()> {
        self.visit(pool, true, |first, words| {
            words.iter_mut().zip(first..).for_each(|(it, at)| *it = word(at).to_le_bytes());
        })
    }

    /// Asserts that pages `to` of `pool` hold all of pages `from` of a pool that was filled.
    pub(super) fn verify(
        &self,
        pool: &Tensor,
        shape: Shape,
        from: &Order,
        to: &Order,
    ) -> Result<()> {
        let (mut origins, per_page) = (vec![0; shape.count], shape.page / 8);
        from.iter().zip(to).for_each(|(from, to)| origins[*to] = *from);
        self.visit(pool, false, |first, words| {
            // A piece has whole pages, or lies in one.
            for (words, at) in words.chunks(per_page).zip((first..).step_by(per_page)) {
                let (page, offset) = (at / per_page, at % per_page);
                let mut expected = words.iter().zip(origins[page] * per_page + offset..);
                let is_right = expected.all(|(it, at)| *it == word(at).to_le_bytes());
                assert!(is_right, "page {page} on {} has wrong bytes", pool.device());
            }
        })
    }
}
