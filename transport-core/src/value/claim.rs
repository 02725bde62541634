//! Values that the engine is reading or writing.

use std::ops::Range;

use crate::{Error, Result, Tensor, Value, tensor::Use};

/// Runs that the exact test for overlap will sort. Larger destinations must pass the quick one.
const MAX_RUNS_TO_COMPARE: usize = 1 << 24;

/// A value whose buffers are marked as in use, so that no Rust reference conflicts with a transfer.
pub(crate) struct Claimed {
    value: Value,
    usage: Use,
    nbytes: usize,
    on_host: bool,
}

impl Claimed {
    #[inline]
    pub(crate) fn source(value: Value) -> Result<Self> {
        Self::new(value, Use::RawRead)
    }

    #[inline]
    pub(crate) fn destination(value: Value) -> Result<Self> {
        Self::new(value, Use::RawWrite)
    }

    #[inline]
    fn new(value: Value, usage: Use) -> Result<Self> {
        let Value::Tensor(tensor) = &value else { return Self::many(value, usage) };
        let (nbytes, on_host) = (tensor.nbytes(), tensor.buffer().on_host());
        tensor.buffer().begin_use(usage).map(|()| Self { value, usage, nbytes, on_host })
    }

    fn many(value: Value, usage: Use) -> Result<Self> {
        let (mut nbytes, mut on_host) = (0usize, true);
        for (done, tensor) in value.tensors().enumerate() {
            let sum = nbytes.checked_add(tensor.nbytes());
            let sum = sum.ok_or_else(|| Error::invalid("the value is too large"));
            match sum.and_then(|sum| tensor.buffer().begin_use(usage).map(|()| sum)) {
                Ok(sum) => (nbytes, on_host) = (sum, on_host && tensor.buffer().on_host()),
                Err(error) => {
                    value.tensors().take(done).for_each(|tensor| tensor.buffer().end_use(usage));
                    return Err(error);
                }
            }
        }
        Ok(Self { value, usage, nbytes, on_host })
    }

    /// A value that the host of a plugin has claimed.
    pub(crate) fn lent(value: Value, writable: bool) -> Self {
        let usage = if writable { Use::RawWrite } else { Use::RawRead };
        value.for_each_tensor(|tensor| tensor.buffer().begin_lent_use(usage));
        let nbytes = value.tensors().map(|tensor| tensor.nbytes()).sum();
        let on_host = value.tensors().all(|tensor| tensor.buffer().on_host());
        Self { value, usage, nbytes, on_host }
    }

    pub(crate) fn value(&self) -> &Value {
        &self.value
    }

    pub(crate) fn nbytes(&self) -> usize {
        self.nbytes
    }

    pub(crate) fn on_host(&self) -> bool {
        self.on_host
    }

    pub(crate) fn is_destination(&self) -> bool {
        self.usage == Use::RawWrite
    }

    /// Appends the bytes of a host value to `bytes`.
    #[inline]
    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        assert!(self.on_host);
        self.value.for_each_tensor(|tensor| {
            let start = bytes.len();
            bytes.resize(start + tensor.nbytes(), 0);
            // SAFETY: the tensor is on the host, and claimed.
            unsafe { tensor.gather(0, &mut bytes[start..]) };
        });
    }

    /// Overwrites a host destination with exactly its number of `bytes`.
    #[inline]
    pub(crate) fn fill(&self, mut bytes: &[u8]) {
        assert!(self.on_host && self.is_destination() && bytes.len() == self.nbytes);
        self.value.for_each_tensor(|tensor| {
            let (part, rest) = bytes.split_at(tensor.nbytes());
            // SAFETY: the tensor is on the host, and claimed for writing.
            unsafe { tensor.scatter(0, part) };
            bytes = rest;
        });
    }

    /// Overwrites a host destination with a host value whose tensors have the same sizes.
    pub(crate) fn copy_from(&self, source: &Self) {
        const STEP: usize = 256 << 10;
        assert!(self.on_host && self.is_destination() && source.on_host);
        let mut bytes = vec![0; STEP.min(self.nbytes)];
        for (to, from) in self.value.tensors().zip(source.value.tensors()) {
            for offset in (0..to.nbytes()).step_by(STEP) {
                let bytes = &mut bytes[..STEP.min(to.nbytes() - offset)];
                // SAFETY: both tensors are on the host, and claimed.
                unsafe {
                    from.gather(offset, bytes);
                    to.scatter(offset, bytes);
                }
            }
        }
    }

    /// Refuses a destination that covers a byte twice: it could not hold what is sent.
    #[inline]
    pub(crate) fn check_disjoint(&self) -> Result<()> {
        match &self.value {
            Value::Tensor(tensor) if tensor.is_plainly_disjoint() => Ok(()),
            value => check_all_disjoint(value),
        }
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.value.for_each_tensor(|tensor| tensor.buffer().end_use(self.usage));
    }
}

fn check_all_disjoint(value: &Value) -> Result<()> {
    let absolute = |tensor: &Tensor, range: Range<usize>| {
        let base = tensor.buffer().address().addr();
        (base + range.start, base + range.end)
    };
    let mut tensors: Vec<_> = value.tensors().filter(|tensor| tensor.nbytes() > 0).collect();
    let place = |t: &'_ Tensor| (t.device().ordinal(), absolute(t, t.extent()));
    tensors.sort_by(|a, b| {
        let types = [a, b].map(|tensor| tensor.device().device_type().as_str());
        types[0].cmp(types[1]).then(place(a).cmp(&place(b)))
    });
    // Only tensors whose extents meet need their runs compared.
    let mut reach = 0;
    let groups = tensors.chunk_by(|a, b| {
        reach = reach.max(absolute(a, a.extent()).1);
        let meets = a.device() == b.device() && absolute(b, b.extent()).0 < reach;
        reach = if meets { reach } else { 0 };
        meets
    });
    for group in groups.filter(|group| group.len() > 1 || !group[0].is_plainly_disjoint()) {
        let mut runs: Vec<_> = group
            .iter()
            .flat_map(|tensor| tensor.runs(0..tensor.nbytes()).map(|run| absolute(tensor, run)))
            .take(MAX_RUNS_TO_COMPARE + 1)
            .collect();
        runs.sort_unstable();
        if runs.windows(2).any(|pair| pair[1].0 < pair[0].1) {
            return Err(Error::invalid("`out` overlaps itself: a page, row or member repeats"));
        }
        if runs.len() > MAX_RUNS_TO_COMPARE {
            let error = Error::invalid("`out` interleaves too finely to be checked for overlap");
            return Err(error.with_remedy("receive its members one at a time"));
        }
    }
    Ok(())
}
