//! Host to host.

use transport_core::{
    CopyFunction, CopyOptions, Error, Region, Result, async_trait,
    transport::{copy_streaming, finish_streaming, spread},
};

const STEP: usize = 2 << 20;
/// A copy this large would push itself out of the cache before anyone reads it.
const STREAM_FROM: usize = 8 << 20;
const STREAM_RUNS_FROM: usize = 2048;

/// Copies within host memory: on all bulk threads at once, and past the cache when it is large.
#[derive(Clone, Copy, Debug)]
pub struct HostCopy;

#[async_trait]
impl CopyFunction for HostCopy {
    async fn copy(&self, src: Region, dst: Region, _: CopyOptions) -> Result<()> {
        if src.len() != dst.len() || !src.is_host() || !dst.is_host() || !dst.is_writable() {
            return Err(Error::invalid(
                "a host copy takes a host source and a host destination of one size",
            ));
        }
        // That holds for a slot of a ring too: cores that share no cache pass lines slower than memory.
        let past_cache = src.whole_len().max(dst.whole_len()) >= STREAM_FROM;
        spread(src.len(), STEP, move |range| {
            let (src, dst) = (src.slice(range.clone()), dst.slice(range));
            let has_long_runs = |region: &Region| region.mean_run_len() >= STREAM_RUNS_FROM;
            match past_cache && has_long_runs(&src) && has_long_runs(&dst) {
                true => stream_runs(&src, &dst),
                false => src.copy_into(&dst),
            }
            Ok(())
        })
        .await
    }
}

fn stream_runs(src: &Region, dst: &Region) {
    let mut targets = dst.runs();
    let (mut to, mut room) = (std::ptr::null_mut(), 0);
    for run in src.runs() {
        let (mut from, mut left) = (run.address().cast_const(), run.len);
        while left > 0 {
            if room == 0 {
                let Some(target) = targets.next() else { break };
                (to, room) = (target.address(), target.len);
            }
            let len = left.min(room);
            // SAFETY: both stretches lie in runs of host regions that we hold, the second writable.
            unsafe {
                copy_streaming(from, to, len);
                (from, to) = (from.add(len), to.add(len));
            }
            (left, room) = (left - len, room - len);
        }
    }
    finish_streaming();
}
