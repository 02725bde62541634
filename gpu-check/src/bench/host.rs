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
    let ours = |src: &Tensor, from: &Order, dst: &Tensor, to: &Order| {
        pools.clear(dst)?;
        let (source, out) = (shape.view(src, from)?, shape.view(dst, to)?);
        let transfer = || {
            worker.send(worker.name(), "k", &source)?;
            worker.recv(worker.name(), "k").out(&out).wait().map(drop)
        };
        rate(shape.len(), || timed(transfer))
    };
    // A host's side that is in one piece takes another path, with plain copies over the bus.
    let (in_order, on_device) = (Vec::from_iter(0..shape.count), shape.shuffled(1));
    let hosts = [
        ("", shape.shuffled(2), shape.shuffled(3)),
        (", contiguous on the host", in_order.clone(), in_order),
    ];
    for (layout, first, last) in &hosts[..shape.count.min(2)] {
        pools.fill(&host)?;
        let up = ours(&host, first, &device, &on_device)?;
        pools.verify(&device, shape, first, &on_device)?;
        Row::print(&format!("Host to GPU{layout}"), shape, up, bare_up, GOAL);
        let down = ours(&device, &on_device, &host, last)?;
        pools.verify(&host, shape, first, last)?;
        Row::print(&format!("GPU to host{layout}"), shape, down, bare_down, GOAL);
    }
    block_on(worker.close(None))
}
