//! What moves the bytes of a copy: the driver for long runs, and the kernel for short ones.

use transport_core::{Region, Result};

use crate::{batch::Method, context::Context, copy_stream::Job, pointer};

/// The driver copies so few runs as fast as the kernel starts, and needs no multiprocessor for it.
const FEW_RUNS: usize = 16;
/// The driver takes about 0.5 µs to queue a copy, and the device a few to start it. In that time, an
/// H100 moves megabytes of its own memory.
const LONG_ON_DEVICES: usize = 4 << 20;
/// vLLM measured batches on an H100 at 4 to 7 GB/s with runs up to 24 KiB, and at 52 GB/s with 64 KiB.
/// That is as fast as a kernel gets on the bus, and a little short of one long copy.
const LONG_ON_THE_BUS: usize = 64 << 10;
const LONG_BESIDE_LONGER: usize = 256 << 10;
/// The bus is slower than the processor's own packing for shorter runs of host memory.
const PACK_BELOW: usize = 512;

/// The bytes of a window: by the driver, and by the kernel on the bus or on the device.
const WINDOW: usize = 256 << 20;
const KERNEL_WINDOW: usize = 32 << 20;
const KERNEL_WINDOW_ON_DEVICES: usize = 512 << 20;
const RUNS_IN_WINDOW: usize = 1 << 16;
pub(crate) const BOUNCE: usize = 2 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    /// Whether one side passes through a pinned buffer: the host's, or else the other GPU's.
    pub(crate) bounces: bool,
    /// If the kernel suits the copy, whether the host's side passes through the device's scratch memory.
    pub(crate) kernel: Option<Scratch>,
    /// How the driver copies, where the kernel does not.
    pub(crate) method: Method,
    driver_window: usize,
    kernel_window: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scratch {
    Used,
    Unused,
}

/// The mean length of its runs, or `usize::MAX` if they are few.
fn run_len(region: &Region) -> usize {
    let runs: usize = region.views().map(|view| view.range.len().div_ceil(view.run_len)).sum();
    if runs < FEW_RUNS { usize::MAX } else { region.len() / runs }
}

impl Plan {
    /// `context` is the current one, and that of the destination if that is on a GPU.
    pub(crate) fn new(context: &Context, job: &Job) -> Result<Self> {
        let Job { src, dst, peer, cast } = job;
        let unreached = match peer {
            Some(peer) => (!context.enable_access_to(peer.context())?
                || !src.buffers().chain(dst.buffers()).all(pointer::is_plain))
            .then(|| peer.context()),
            None => None,
        };
        let shortest = run_len(src).min(run_len(dst));
        let (host, device) = if dst.is_host() { (dst, src) } else { (src, dst) };

        let (mut method, mut bounces) = (Method::Direct, false);
        if let Some(peer) = unreached {
            bounces = cast.is_some() || shortest < LONG_ON_THE_BUS;
            if !bounces {
                method = Method::Peer { dst: context.raw()?, src: peer.raw()? };
            }
        } else if host.is_host() {
            let is_reached = if run_len(host) < LONG_ON_THE_BUS {
                pointer::is_mapped
            } else {
                pointer::is_pinned
            };
            bounces = run_len(host) < PACK_BELOW || !host.buffers().all(is_reached);
        }

        let is_on_bus = bounces || host.is_host();
        let (far_run, near_run) =
            (if bounces { usize::MAX } else { run_len(host) }, run_len(device));
        let kernel = if !is_on_bus {
            let suits = cast.is_some() || shortest < LONG_ON_DEVICES && unreached.is_none();
            suits.then_some(Scratch::Unused)
        } else if far_run < LONG_ON_THE_BUS {
            Some(Scratch::Unused)
        } else {
            let saves_copies = near_run < LONG_BESIDE_LONGER && near_run < far_run / 2;
            (cast.is_some() || saves_copies).then_some(Scratch::Used)
        };

        let most = if bounces { BOUNCE } else { usize::MAX };
        let kernel_window = if is_on_bus { KERNEL_WINDOW } else { KERNEL_WINDOW_ON_DEVICES };
        let driver_window = far_run.min(near_run).saturating_mul(RUNS_IN_WINDOW).min(WINDOW);
        let [driver_window, kernel_window] = [driver_window, kernel_window].map(|it| it.min(most));
        Ok(Self { bounces, kernel, method, driver_window, kernel_window })
    }

    /// The most bytes of either side in one window.
    pub(crate) fn window_len(&self, by_kernel: bool) -> usize {
        if by_kernel { self.kernel_window } else { self.driver_window }
    }
}
