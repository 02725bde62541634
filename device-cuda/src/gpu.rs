//! One GPU, as the engine sees it.

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_INTEGRATED, CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING,
};
use tokio::sync::oneshot;
use transport_core::{
    Attributes, Buffer, Code, Completion, Device, DeviceId, Error, HandleKind, MemoryHandle,
    Result, Stream, async_trait,
};

use crate::{
    Cuda,
    context::Context,
    copy_stream::{CopyStream, Job, Resources},
    gpudirect, ipc,
    marks::{self, Marks},
    memory::Memory,
    pieces,
    pool::{Kind, Reuse},
    thread::{Thread, lost},
};

/// Copy streams for each direction.
const COPY_STREAMS: usize = 3;
/// A card registers whole pages of this size.
const CARD_PAGE: usize = 64 << 10;
/// The first driver with `cuMemcpyBatchAsync`.
const BATCHES_FROM: i32 = 12_080;

pub(crate) struct Gpu {
    id: DeviceId,
    resources: Resources,
    marks: Marks,
    /// From the host, to the host, and from a device: the three can run at once.
    copy_streams: [[CopyStream; COPY_STREAMS]; 3],
    /// If the device needs one.
    flusher: Option<Thread<oneshot::Sender<Result<()>>>>,
}

impl Gpu {
    pub(crate) fn new(ordinal: i32, driver_version: i32) -> Result<Self> {
        let (id, context) =
            (Cuda::device(ordinal.unsigned_abs()), Arc::new(Context::new(ordinal)?));
        if context.attribute(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING) == 0 {
            return Err(Error::unavailable(format!("{id} has no unified addressing")));
        }
        let memory = Arc::new(Memory::new(id.clone(), &context));
        let flusher = gpudirect::needs_flush(&context).then(Thread::default);
        let batches = driver_version >= BATCHES_FROM;
        let resources = Resources { context, memory, batches, loader: Arc::default() };
        Ok(Self {
            id,
            resources,
            marks: Marks::default(),
            copy_streams: Default::default(),
            flusher,
        })
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.resources.context
    }

    pub(crate) async fn copy(&self, job: Job, stream_index: usize) -> Result<()> {
        let direction = [&job.src, &job.dst].iter().position(|it| it.is_host()).unwrap_or(2);
        self.copy_streams[direction][stream_index % COPY_STREAMS].copy(&self.resources, job).await
    }
}

#[async_trait]
impl Device for Gpu {
    fn id(&self) -> DeviceId {
        self.id.clone()
    }

    fn allocate(&self, len: usize, attributes: Attributes) -> Result<Buffer> {
        let Attributes { on_host, pinned, nic_compatible, shareable, staging, .. } = attributes;
        let memory = &self.resources.memory;
        let reuse = if staging { Reuse::AtOnce } else { Reuse::AfterQueuedWork };
        match (on_host, pinned) {
            (false, _) => memory.allocate(
                Kind::Device,
                len,
                if nic_compatible { CARD_PAGE } else { 0 },
                reuse,
            ),
            (true, true) => memory.allocate(Kind::Pinned, len, 0, reuse),
            (true, false) if shareable && len > Buffer::SMALL => Buffer::shareable(len),
            (true, false) => Buffer::zeroed(len),
        }
    }

    fn mark(&self, stream: Option<Stream>) -> Result<Completion> {
        match stream.unwrap_or(Cuda::LEGACY_STREAM) {
            Cuda::NO_STREAM => Ok(Box::pin(std::future::ready(Ok(())))),
            stream => self.marks.mark(self.context(), stream).map_err(|error| {
                error.context(format_args!("stream {:#x} of {}", stream.as_raw(), self.id))
            }),
        }
    }

    fn mark_for_host(&self, stream: Stream) -> Result<Option<Completion>> {
        let is_busy = stream != Cuda::NO_STREAM && marks::is_busy(self.context(), stream)?;
        is_busy.then(|| self.mark(Some(stream))).transpose()
    }

    fn backing(&self, buffer: &Buffer) -> Result<u64> {
        pieces::backing(buffer)
    }

    fn exports(&self, kind: HandleKind) -> Result<()> {
        match kind {
            HandleKind::Ipc if self.context().attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0 => {
                Err(Error::new(Code::FailedPrecondition, "an integrated GPU has no CUDA IPC"))
            }
            HandleKind::Ipc => Ok(()),
            HandleKind::DmaBuf => gpudirect::check_dma_buf(self.context()),
            HandleKind::Address => gpudirect::check_peer_memory(self.context()),
            _ => Err(Error::new(Code::Unimplemented, format!("CUDA has no {kind:?} handles"))),
        }
    }

    fn export(&self, buffer: &Buffer, kind: HandleKind) -> Result<MemoryHandle> {
        if *buffer.device() != self.id || buffer.is_empty() {
            return Err(Error::invalid(format!("{} cannot export {buffer:?}", self.id)));
        }
        self.exports(kind)?;
        match kind {
            HandleKind::Ipc => self.resources.memory.export(buffer),
            HandleKind::DmaBuf => gpudirect::dma_buf(self.context(), buffer),
            _ => gpudirect::prepare(self.context(), buffer).map(MemoryHandle::Address),
        }
    }

    fn import(&self, handle: MemoryHandle) -> Result<Buffer> {
        self.resources.memory.import(&handle)
    }

    fn closed(&self, buffer: &Buffer) -> Completion {
        ipc::closed(buffer)
    }

    fn pci_address(&self) -> Option<String> {
        self.context().pci_address().ok()
    }

    async fn flush(&self) -> Result<()> {
        let Some(flusher) = &self.flusher else { return Ok(()) };
        let (context, (reply, outcome)) = (self.context().clone(), oneshot::channel());
        let flusher = flusher.sender(move |requests| {
            while let Ok(first) = requests.recv() {
                // One flush serves all who asked before it began.
                let waiting = Vec::from_iter([first].into_iter().chain(requests.try_iter()));
                let flushed = gpudirect::flush(&context);
                waiting.into_iter().for_each(|reply| _ = reply.send(flushed.clone()));
            }
        })?;
        flusher.send(reply).map_err(lost)?;
        outcome.await.map_err(lost)?
    }
}
