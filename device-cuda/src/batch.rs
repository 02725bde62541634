//! Copies by the driver, in few calls: evenly spaced runs become one 2D copy, and the rest batches.

use std::sync::Once;

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUcontext, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_PITCH, CUmemLocation,
    CUmemLocationType, CUmemcpyAttributes, CUmemcpySrcAccessOrder, CUmemorytype, CUstream,
};
use transport_core::{Error, Region, Run};

use crate::{
    context::Context,
    driver::{self, Failure},
};

/// Fewer evenly spaced runs than this stay in the batch.
const FEWEST_ROWS: usize = 16;
const MOST_ROWS: usize = u16::MAX as usize;
/// A driver has crashed on a batch of 51,828. Short ones also let the device start sooner.
const MOST_IN_BATCH: usize = 4096;

/// Bytes that are contiguous on both sides.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Piece {
    dst: u64,
    src: u64,
    len: usize,
    /// Where the two buffers start. A 2D copy must stay within one on each side.
    buffers: [usize; 2],
}

/// How a device can copy between two stretches of memory.
#[derive(Clone, Copy)]
pub(crate) enum Method {
    /// By address.
    Direct,
    /// From another device whose memory it cannot address, so the driver must find a way.
    Peer { dst: CUcontext, src: CUcontext },
}

/// The pieces of a copy between two regions of one length.
fn pieces(src: &Region, dst: &Region) -> Vec<Piece> {
    let span = |run: Run<'_>| {
        (run.address().expose_provenance() as u64, run.len, run.buffer.address().addr())
    };
    let (mut targets, mut pieces) = (dst.runs().map(span), Vec::new());
    let (mut dst, mut room, mut to) = (0, 0, 0);
    for (mut src, mut left, from) in src.runs().map(span) {
        while left > 0 {
            if room == 0 {
                let Some(target) = targets.next() else { break };
                (dst, room, to) = target;
            }
            let len = left.min(room);
            pieces.push(Piece { dst, src, len, buffers: [to, from] });
            (dst, src, left, room) = (dst + len as u64, src + len as u64, left - len, room - len);
        }
    }
    pieces
}

/// How many of the first pieces are the rows of one 2D copy, and its pitches for `dst` and `src`.
fn rows(pieces: &[Piece], max_pitch: u64) -> (usize, [u64; 2]) {
    let step = |a: &Piece, b: &Piece| {
        let pitches = [b.dst.wrapping_sub(a.dst), b.src.wrapping_sub(a.src)];
        let fits = pitches.iter().all(|pitch| (a.len as u64..=max_pitch).contains(pitch));
        (a.len == b.len && a.buffers == b.buffers && fits).then_some(pitches)
    };
    let mut steps = pieces.windows(2).map(|pair| step(&pair[0], &pair[1])).take(MOST_ROWS - 1);
    match steps.next().flatten() {
        Some(pitches) => (2 + steps.take_while(|it| *it == Some(pitches)).count(), pitches),
        None => (1, [0; 2]),
    }
}

/// What a device's driver takes in one call.
pub(crate) struct Batcher {
    /// Older drivers have no batches.
    batches: bool,
    max_pitch: u64,
    warned: Once,
}

impl Batcher {
    pub(crate) fn new(context: &Context, batches: bool) -> Self {
        let max_pitch = context.attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH).unsigned_abs().into();
        Self { batches, max_pitch, warned: Once::new() }
    }

    /// Queues a copy between two regions of one length.
    ///
    /// # Safety
    /// `stream` must be of the current context, which must reach the memory by this `method`. The
    /// memory must stay valid until the stream has drained, also after an error.
    pub(crate) unsafe fn enqueue(
        &self,
        [src, dst]: [&Region; 2],
        method: Method,
        stream: CUstream,
    ) -> Result<(), Failure> {
        let pieces = pieces(src, dst);
        if let Method::Peer { dst, src } = method {
            // SAFETY: the caller's promise.
            return pieces.iter().try_for_each(|it| unsafe {
                driver::cuMemcpyPeerAsync(it.dst, dst, it.src, src, it.len, stream)
            });
        }
        let (mut left, mut loose) = (&pieces[..], Vec::new());
        while !left.is_empty() {
            let (count, pitches) = rows(left, self.max_pitch);
            let (even, rest) = left.split_at(count);
            // The driver may refuse some pitches. Those rows go like any others.
            // SAFETY: the caller's promise.
            if count < FEWEST_ROWS || unsafe { enqueue_rows(even, pitches, stream) }.is_err() {
                loose.extend(even);
            }
            left = rest;
        }
        for batch in loose.chunks(MOST_IN_BATCH) {
            if self.batches && batch.len() > 1 {
                // SAFETY: the caller's promise.
                let Err(refusal) = (unsafe { enqueue_batch(batch, stream) }) else { continue };
                self.warned.call_once(|| {
                    tracing::warn!(
                        target: "tensorlane", error = %Error::from(refusal),
                        "CUDA refused a batch of copies, so they are queued one by one"
                    )
                });
            }
            // Copying a piece twice does no harm, so a batch that is refused is simply done over.
            // SAFETY: the caller's promise.
            batch.iter().try_for_each(|it| unsafe {
                driver::cuMemcpyAsync(it.dst, it.src, it.len, stream)
            })?;
        }
        Ok(())
    }
}

/// # Safety
/// As [`Batcher::enqueue`].
unsafe fn enqueue_rows(rows: &[Piece], pitches: [u64; 2], stream: CUstream) -> Result<(), Failure> {
    let copy = CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: std::ptr::null(),
        srcDevice: rows[0].src,
        srcArray: std::ptr::null_mut(),
        srcPitch: pitches[1] as usize,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: std::ptr::null_mut(),
        dstDevice: rows[0].dst,
        dstArray: std::ptr::null_mut(),
        dstPitch: pitches[0] as usize,
        WidthInBytes: rows[0].len,
        Height: rows.len(),
    };
    // SAFETY: the rows are exactly the pieces.
    unsafe { driver::cuMemcpy2DAsync_v2(&raw const copy, stream) }
}

/// # Safety
/// As [`Batcher::enqueue`].
unsafe fn enqueue_batch(pieces: &[Piece], stream: CUstream) -> Result<(), Failure> {
    let (mut dsts, (mut srcs, mut lens)): (Vec<_>, (Vec<_>, Vec<_>)) =
        pieces.iter().map(|it| (it.dst, (it.src, it.len))).unzip();
    let no_hint = CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_INVALID, id: 0 };
    let mut attributes = CUmemcpyAttributes {
        srcAccessOrder: CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
        srcLocHint: no_hint,
        dstLocHint: no_hint,
        flags: 0,
    };
    let (mut first, mut failed) = (0, 0);
    // SAFETY: the three lists have one length, and the one set of attributes covers all from the first.
    unsafe {
        driver::cuMemcpyBatchAsync(
            dsts.as_mut_ptr(),
            srcs.as_mut_ptr(),
            lens.as_mut_ptr(),
            pieces.len(),
            &raw mut attributes,
            &raw mut first,
            1,
            &raw mut failed,
            stream,
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spaced(count: u64, [dst, src]: [i64; 2]) -> Vec<Piece> {
        let at = |row: u64, pitch: i64| (1u64 << 40).wrapping_add_signed(row as i64 * pitch);
        (0..count)
            .map(|row| Piece { dst: at(row, dst), src: at(row, src), len: 8, buffers: [0; 2] })
            .collect()
    }

    #[test]
    fn only_pitches_that_the_driver_takes_make_rows() {
        assert_eq!(rows(&spaced(20, [8, 64]), 64), (20, [8, 64]));
        assert_eq!(rows(&spaced(100_000, [8, 64]), 64).0, MOST_ROWS);
        // Too far apart, backwards, repeated, and overlapping.
        for src in [65, -64, 0, 7] {
            assert_eq!(rows(&spaced(20, [8, src]), 64).0, 1, "a pitch of {src}");
        }
        let mut uneven = spaced(20, [8, 64]);
        uneven[12].len = 4;
        assert_eq!(rows(&uneven, 64).0, 12);
        uneven[5].buffers[1] = 1;
        assert_eq!(rows(&uneven, 64).0, 5);
    }
}
