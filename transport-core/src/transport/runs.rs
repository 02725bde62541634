//! From a scatter-gather list back to tensors.

use crate::{Buffer, DType, Result, Tensor};

/// Views of the `len` bytes at each of `offsets` in `buffer`, to make a [`Region`](crate::Region)
/// of. Where it can, it makes one view for them all, which is far cheaper for many pages.
///
/// # Errors
/// `InvalidArgument` if a run leaves the buffer.
pub fn views_of_runs(
    buffer: &Buffer,
    len: usize,
    offsets: impl ExactSizeIterator<Item = usize>,
) -> Result<Vec<Tensor>> {
    // Row `n` of this is the bytes from offset `n` on. For long runs of a huge buffer, its size
    // overflows.
    let rows = (buffer.len() + 1).saturating_sub(len);
    let all = || Tensor::strided(buffer.clone(), DType::U8, &[rows, len], Some(&[1, 1]), 0).ok();
    match (offsets.len() > 1).then(all).flatten() {
        Some(all) => Ok(vec![all.pages(0, offsets)?]),
        None => {
            offsets.map(|at| Tensor::strided(buffer.clone(), DType::U8, &[len], None, at)).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bundle, DeviceId, DeviceType, Region};

    #[test]
    fn short_and_very_long_runs_keep_their_offsets() {
        let device = DeviceId::new(DeviceType::new("NONE"), 0);
        // SAFETY: it is on no real device, and never read.
        let buffer =
            unsafe { Buffer::from_raw(std::ptr::dangling_mut(), 1 << 36, device, false, ()) };
        for len in [4096, 1 << 30] {
            let views = views_of_runs(&buffer, len, [5 << 30, 7].into_iter()).unwrap();
            let region = Region::source(Bundle::list(views)).unwrap();
            assert!(region.runs().map(|run| (run.offset, run.len)).eq([(5 << 30, len), (7, len)]));
            assert!(views_of_runs(&buffer, len, [0, (1 << 36) - 1].into_iter()).is_err());
        }
    }
}
