//! A part of a copy that is under way on the device, and the buffers that it passes through.

use std::sync::Arc;

use transport_core::{DType, Region, Result, Tensor, block_on};

use crate::{
    batch::{Batcher, Method},
    context::{Context, Event, OwnStream},
    copy_stream::Job,
    gpu::Gpu,
    kernel::{Cast, Kernel, Workspace},
    memory::Memory,
    plan::{BOUNCE, Scratch},
    pool::{Kind, Reuse},
};

pub(crate) struct Window {
    done: Event,
    bounce: Option<Tensor>,
    workspace: Option<Workspace>,
    onward: Option<Onward>,
}

/// The bytes that a window leaves in its pinned buffer, and where they go from there.
pub(crate) struct Onward(Tensor, Region);

#[derive(Clone, Copy)]
pub(crate) enum Mover {
    Driver(Method),
    /// The window must be [equipped](Window::equip) for it.
    Kernel(Kernel, Scratch, Option<Cast>),
}

impl Window {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { done: Event::new(context)?, bounce: None, workspace: None, onward: None })
    }

    /// Allocates what the kernel needs, unless that is there.
    pub(crate) fn equip(
        &mut self,
        context: &Arc<Context>,
        memory: &Memory,
        scratch: Scratch,
    ) -> Result<()> {
        let workspace = match &mut self.workspace {
            Some(workspace) => workspace,
            None => self.workspace.insert(Workspace::new(context, memory)?),
        };
        if scratch == Scratch::Used { workspace.add_scratch(memory) } else { Ok(()) }
    }

    fn bounce(&mut self, memory: &Memory, len: usize) -> Result<Tensor> {
        let whole = match &mut self.bounce {
            Some(whole) => whole,
            None => {
                let pinned = memory.allocate(Kind::Pinned, BOUNCE, 0, Reuse::AtOnce)?;
                self.bounce.insert(Tensor::from_buffer(pinned, DType::U8, &[BOUNCE])?)
            }
        };
        whole.select(&[(0..len as i64).into()])
    }

    /// The pinned buffer, with the bytes of `src`, which is on the host or else on `peer`.
    pub(crate) fn bounce_from(
        &mut self,
        memory: &Memory,
        src: Region,
        peer: Option<&Gpu>,
    ) -> Result<Region> {
        let used = self.bounce(memory, src.len())?;
        match peer {
            // A copy to the host waits for no other thread, so this cannot go round in a circle.
            Some(peer) => {
                let dst = Region::destination(&used)?;
                block_on(peer.copy(Job { src, dst, peer: None, cast: None }, 0))?
            }
            None => src.copy_to(&mut used.write()?),
        }
        Region::source(used)
    }

    /// The pinned buffer, in the place of `dst`, which is on the host.
    pub(crate) fn bounce_to(&mut self, memory: &Memory, dst: Region) -> Result<(Region, Onward)> {
        let used = self.bounce(memory, dst.len())?;
        Ok((Region::destination(&used)?, Onward(used, dst)))
    }

    /// Queues a copy of some of the first elements, and says how many. After an error, the device
    /// has let go of the memory.
    ///
    /// # Safety
    /// The window must be finished, and `stream` of the current context. That must reach the memory
    /// by `mover`. The memory and the kernel must stay valid until the window is finished again.
    pub(crate) unsafe fn start(
        &mut self,
        regions: [&Region; 2],
        onward: Option<Onward>,
        mover: Mover,
        batcher: &Batcher,
        stream: &OwnStream,
    ) -> Result<usize> {
        // SAFETY: the caller's promise.
        let mut enqueue = || unsafe {
            let (count, stream, width) = match mover {
                Mover::Driver(method) => {
                    batcher.enqueue(regions, method, stream.raw())?;
                    (regions[0].len(), stream, 1)
                }
                Mover::Kernel(kernel, scratch, cast) => {
                    let workspace = self.workspace.as_mut().expect("it is equipped");
                    let batcher = (scratch == Scratch::Used).then_some(batcher);
                    let count = workspace.enqueue(kernel, regions, cast, batcher)?;
                    (count, &workspace.stream, Cast::widths(cast)[1])
                }
            };
            self.done.record(stream.raw())?;
            Result::<_>::Ok((count, count * width))
        };
        let (count, len) = enqueue().inspect_err(|_| self.drain(stream))?;
        self.onward = onward.map(|Onward(bounce, dst)| Onward(bounce, dst.slice(0..len)));
        Ok(count)
    }

    /// Whatever the outcome, the device has let go of this window's memory when this returns.
    pub(crate) fn finish(&mut self, stream: &OwnStream) -> Result<()> {
        let onward = self.onward.take();
        self.done.wait().inspect_err(|_| self.drain(stream))?;
        if let Some(Onward(bounce, dst)) = onward {
            dst.copy_from(&bounce.read()?[..dst.len()]);
        }
        Ok(())
    }

    fn drain(&self, stream: &OwnStream) {
        stream.drain();
        self.workspace.iter().for_each(|workspace| workspace.stream.drain());
    }
}
