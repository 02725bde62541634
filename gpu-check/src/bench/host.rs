//! Between pinned memory and the GPU, within a worker.

use tensorlane::{Result, Tensor, block_on};

use super::{
    Row,
    pool::{Order, Pools, Shape},
    rate, timed,
};

const GOAL: Option<u32> = Some(90);

pub(super) fn measure(shape: Shape) -> Result<()> {
    let (pools, worker) = (Pools::new()?, tensorlane::worker("bench").start()?);
    let (host, device) = (pools.pinned(shape.len())?, pools.gpu.empty(shape.len()));
    let (bare_up, bare_down) = (pools.bare_rate(&host, &device)?, pools.bare_rate(&device, &host)?);
    let [first, second, third] = [1, 2, 3].map(|seed| shape.shuffled(seed));
    let ours = |src: &Tensor, from: &Order, dst: &Tensor, to: &Order| {
        pools.clear(dst)?;
        let (source, out) = (shape.view(src, from)?, shape.view(dst, to)?);
        let transfer = || {
            worker.send(worker.name(), "k", &source)?;
            worker.recv(worker.name(), "k").out(&out).wait().map(drop)
        };
        let rate = rate(shape.len(), || timed(transfer))?;
        pools.verify(dst, shape, &first, to).map(|()| rate)
    };
    pools.fill(&host)?;
    Row::print("Host to GPU", shape, ours(&host, &first, &device, &second)?, bare_up, GOAL);
    Row::print("GPU to host", shape, ours(&device, &second, &host, &third)?, bare_down, GOAL);
    block_on(worker.close(None))
}
