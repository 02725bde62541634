//! The memory of a workload, and checking what arrived in it.

use std::ops::Range;

use transport_core::{Bundle, Code, DType, Error, Result, Tensor, Value};

use crate::control::Control;

/// Ordinary host memory, all faulted in: random on the sender, and zero on the receiver.
#[derive(Clone)]
pub(crate) struct Batch {
    pub(crate) tensors: Vec<Tensor>,
    /// The rows of the one tensor that move, if not all of it does. Each side has its own.
    pages: Option<Vec<usize>>,
}

/// SplitMix64.
fn random(seed: u64) -> impl FnMut() -> u64 {
    let mut state = seed;
    move || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }
}

impl Batch {
    pub(crate) fn of(tensors: Vec<Tensor>, is_sender: bool) -> Result<Self> {
        let (batch, mut next) = (Self { tensors, pages: None }, random(1));
        batch.clear()?;
        for tensor in batch.tensors.iter().filter(|_| is_sender) {
            let mut bytes = tensor.write::<u8>()?;
            bytes.as_chunks_mut().0.iter_mut().for_each(|word| *word = next().to_le_bytes());
        }
        Ok(batch)
    }

    /// Tensors with these sizes in bytes.
    pub(crate) fn new(sizes: &[usize], is_sender: bool) -> Result<Self> {
        Self::of(
            sizes.iter().map(|&len| Tensor::zeros(DType::U8, &[len])).collect::<Result<_>>()?,
            is_sender,
        )
    }

    /// `count` scattered pages of a pool with this shape.
    pub(crate) fn paged(pool: [usize; 2], count: usize, is_sender: bool) -> Result<Self> {
        let (mut pages, mut next) = (Vec::from_iter(0..pool[0]), random(is_sender.into()));
        pages.sort_by_cached_key(|_| next());
        pages.truncate(count);
        Ok(Self {
            pages: Some(pages),
            ..Self::of(vec![Tensor::zeros(DType::U8, &pool)?], is_sender)?
        })
    }

    /// The first rows of a pool, as one contiguous tensor.
    pub(crate) fn first_rows(&self, count: usize) -> Result<Self> {
        Ok(Self {
            tensors: vec![self.tensors[0].select(&[(0..count as i64).into()])?],
            pages: None,
        })
    }

    /// What moves. Building it is part of each timed step, as it would be for a user.
    pub(crate) fn value(&self) -> Result<Value> {
        Ok(match &self.pages {
            Some(pages) => self.tensors[0].pages(0, pages.iter().copied())?.into(),
            None => Bundle::list(&self.tensors).into(),
        })
    }

    /// The byte ranges of `tensor` that move, in order.
    pub(crate) fn pieces(&self, tensor: &Tensor) -> Vec<Range<usize>> {
        let row = tensor.shape().last().copied().unwrap_or(0);
        match &self.pages {
            Some(pages) => pages.iter().map(|page| page * row..(page + 1) * row).collect(),
            None => std::iter::once(0..tensor.nbytes()).collect(),
        }
    }

    pub(crate) fn nbytes(&self) -> usize {
        self.tensors.iter().flat_map(|tensor| self.pieces(tensor)).map(|piece| piece.len()).sum()
    }

    pub(crate) fn clear(&self) -> Result<()> {
        self.tensors
            .iter()
            .try_for_each(|tensor| tensor.write::<u8>().map(|mut bytes| bytes.fill(0)))
    }

    /// One for each piece that moves.
    pub(crate) fn checksums(&self) -> Result<Vec<u32>> {
        let mut sums = Vec::new();
        for tensor in &self.tensors {
            let bytes = tensor.read::<u8>()?;
            sums.extend(self.pieces(tensor).into_iter().map(|it| crc32fast::hash(&bytes[it])));
        }
        Ok(sums)
    }

    /// Checks that both sides hold the same, and that the receiver's other pages are untouched.
    pub(crate) fn verify(&self, control: &Control, adapter: &str) -> Result<()> {
        let mut stray_writes = false;
        if let Some(pages) = self.pages.as_ref().filter(|_| !control.is_sender) {
            let (pool, row) = (self.tensors[0].read::<u8>()?, self.tensors[0].shape()[1]);
            let written = pool.chunks(row).filter(|page| page.iter().any(|&byte| byte != 0));
            stray_writes = written.count() > pages.len();
        }
        let ours = (self.checksums()?, stray_writes);
        if control.exchange(&ours)? != ours {
            return Err(Error::new(
                Code::DataLoss,
                format!("{adapter}: what was received differs from what was sent"),
            ));
        }
        Ok(())
    }
}
