//! Mapping another process's [pieces](crate::pieces).

use std::sync::Arc;

use cudarc::driver::sys::{CUmemAccess_flags, CUmemAccessDesc, CUmemLocation, CUmemLocationType};
use transport_core::{Error, Pieces, Result};

use crate::{
    context::Context,
    driver::{self, clean_up, output},
    pieces::Retained,
};

/// Another process's pieces, mapped here side by side. They outlive that process's own mapping.
pub(crate) struct Reservation {
    context: Arc<Context>,
    base: u64,
    len: u64,
    lens: Vec<(u64, u32)>,
    /// How many of them are mapped so far.
    mapped: usize,
}

impl Reservation {
    /// Room for pieces of these lengths, which are as from [`Exported::lens`](crate::pieces::Exported::lens).
    pub(crate) fn new(context: &Arc<Context>, lens: &[(u64, u32)]) -> Result<Self> {
        let add = |sum: u64, &(len, count): &(u64, u32)| {
            sum.checked_add(len.checked_mul(count.into()).filter(|it| *it > 0)?)
        };
        let len =
            lens.iter().try_fold(0, add).ok_or_else(|| Error::protocol("malformed pieces"))?;
        let _current = context.enter()?;
        // SAFETY: it writes one address.
        let base = output(|it| unsafe { driver::cuMemAddressReserve(it, len as usize, 0, 0, 0) })?;
        Ok(Self { context: context.clone(), base, len, lens: lens.to_vec(), mapped: 0 })
    }

    fn each_len(&self) -> impl Iterator<Item = u64> + use<> {
        self.lens
            .clone()
            .into_iter()
            .flat_map(|(len, count)| std::iter::repeat_n(len, count as usize))
    }

    /// Maps them all, once. The driver checks each length against its piece.
    pub(crate) fn fill(&mut self, pieces: &dyn Pieces) -> Result<()> {
        let (_current, mut at, mut handles) =
            (self.context.enter()?, self.base, Vec::new().into_iter());
        for len in self.each_len() {
            if handles.len() == 0 {
                handles = pieces.handles(self.mapped)?.into_iter();
            }
            let mut handle =
                handles.next().ok_or_else(|| Error::protocol("a piece has no handle"))?;
            let piece = Retained::import(&mut handle)?;
            // SAFETY: the lengths add up to the reservation's, and nothing is mapped from `at` on.
            unsafe { driver::cuMemMap(at, len as usize, 0, piece.0, 0) }?;
            (self.mapped, at) = (self.mapped + 1, at + len);
            // A device that cannot reach them finds out at the first.
            if self.mapped == 1 || at == self.base + self.len {
                self.allow(at - self.base)?;
            }
        }
        Ok(())
    }

    /// Lets this device read the first `len` bytes, which must be whole pieces that are mapped.
    fn allow(&self, len: u64) -> Result<()> {
        let type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        let location = CUmemLocation { type_, id: self.context.device() };
        // SAFETY: it reads one description, and checks the range.
        let set = |flags| unsafe {
            driver::cuMemSetAccess(self.base, len as usize, &CUmemAccessDesc { location, flags }, 1)
        };
        // Not every driver maps memory for reading alone.
        set(CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ)
            .or_else(|_| set(CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE))
            .map_err(|why| Error::from(why).with_remedy("use two GPUs that have peer access"))
    }

    /// Its start and length.
    pub(crate) fn extent(&self) -> (u64, u64) {
        (self.base, self.len)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        clean_up(|| {
            let (_current, mut at) = (self.context.enter()?, self.base);
            for len in self.each_len().take(self.mapped) {
                // SAFETY: no buffer is left in it, and a copy holds its buffers until it is over.
                unsafe { driver::cuMemUnmap(at, len as usize) }?;
                at += len;
            }
            // SAFETY: it is ours, and empty.
            unsafe { driver::cuMemAddressFree(self.base, self.len as usize) }
        });
    }
}
