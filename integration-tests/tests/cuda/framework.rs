//! What frameworks do straight through the driver: their allocators, graph captures and offloads.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
    mpsc,
};

use cudarc::driver::sys::{self, CUmemAllocationHandleType, CUstream};
use integration_tests::{
    Accelerator,
    cuda::{Gpu, check, output},
    data::bytes,
};
use tensorlane::{Attributes, Buffer, Cuda, DType, Tensor};

use crate::{GPU, MIB};

pub(crate) const AS_FILE: CUmemAllocationHandleType = CUmemAllocationHandleType(1);
pub(crate) const AS_FABRIC: CUmemAllocationHandleType = CUmemAllocationHandleType(8);
pub(crate) const UNSHARED: CUmemAllocationHandleType = CUmemAllocationHandleType(0);

/// Captures a graph on stream 1 while `work` runs, and fails if anything has invalidated that.
pub(crate) fn capture<T>(gpu: &Gpu, work: impl FnOnce() -> T) -> T {
    let stream = gpu.stream(1).as_raw() as CUstream;
    let global = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
    // SAFETY: the stream is live.
    gpu.within(|| check(unsafe { sys::cuStreamBeginCapture_v2(stream, global) }));
    let result = work();
    // SAFETY: it writes one handle.
    gpu.within(|| output(|graph| unsafe { sys::cuStreamEndCapture(stream, graph) }));
    result
}

pub(crate) fn pinned(len: usize) -> Tensor {
    let mut attributes = Attributes::default();
    (attributes.on_host, attributes.pinned) = (true, true);
    let buffer = Cuda::load().unwrap().devices()[0].allocate(len, attributes).unwrap();
    Tensor::from_buffer(buffer, DType::U8, &[len]).unwrap()
}

/// Queues on the stream of a pinned tensor what fills it, once the result drops.
#[must_use]
pub(crate) fn write_later(gpu: &Gpu, tensor: &Tensor, seed: u64) -> mpsc::Sender<()> {
    let ((holder, released), tensor) = (mpsc::channel(), tensor.clone());
    let pattern = bytes(tensor.nbytes(), seed).to_vec::<u8>().unwrap();
    gpu.launch(tensor.stream().unwrap(), move || {
        let _ = released.recv();
        // SAFETY: the tensor holds that many bytes, and whoever uses them waits for this stream.
        unsafe { tensor.address().copy_from(pattern.as_ptr(), pattern.len()) };
    });
    holder
}

/// Overwrites a contiguous tensor on the GPU with a pattern.
pub(crate) fn fill(gpu: &Gpu, tensor: &Tensor, seed: u64) {
    let host = pinned(tensor.nbytes());
    integration_tests::data::fill(&host, seed);
    gpu.copy(&host, tensor);
}

fn tensor_at(address: u64, len: usize, owner: impl Send + Sync + 'static) -> Tensor {
    // SAFETY: the callers' owners hold the memory.
    let buffer: Buffer =
        unsafe { Cuda::import(address as *mut u8, len, GPU, true, owner) }.unwrap();
    Tensor::from_buffer(buffer, DType::U8, &[len]).unwrap()
}

/// Frees its memory the moment that it drops, as a caching allocator may.
struct Freeing(Arc<Gpu>, u64, Arc<AtomicBool>);

impl Drop for Freeing {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        self.0.within(|| check(unsafe { sys::cuMemFree_v2(self.1) }));
        self.2.store(true, SeqCst);
    }
}

/// A tensor from `cuMemAlloc` whose first MiB has a pattern, and what says whether it has been freed.
pub(crate) fn freed_on_drop(
    gpu: &Arc<Gpu>,
    len: usize,
    seed: u64,
) -> (Tensor, impl Fn() -> bool + use<>) {
    // SAFETY: it writes one address.
    let address = gpu.within(|| output(|it| unsafe { sys::cuMemAlloc_v2(it, len) }));
    let freed = Arc::new(AtomicBool::new(false));
    let tensor = tensor_at(address, len, Freeing(gpu.clone(), address, freed.clone()));
    fill(gpu, &first_mib(&tensor), seed);
    (tensor, move || freed.load(SeqCst))
}

pub(crate) fn first_mib(tensor: &Tensor) -> Tensor {
    tensor.select(&[(0..MIB as i64).into()]).unwrap()
}

/// Addresses with pieces mapped at them, as an expandable segment is.
pub(crate) struct Segment {
    gpu: Arc<Gpu>,
    base: u64,
    lens: Vec<usize>,
}

impl Segment {
    pub(crate) fn new(
        gpu: &Arc<Gpu>,
        mibs: &[usize],
        kind: CUmemAllocationHandleType,
    ) -> Arc<Self> {
        assert_eq!(gpu.id(), GPU);
        let lens = Vec::from_iter(mibs.iter().map(|it| it * MIB));
        // SAFETY: it writes one address.
        let reserve = |it| unsafe { sys::cuMemAddressReserve(it, lens.iter().sum(), 0, 0, 0) };
        let this = Self { gpu: gpu.clone(), base: gpu.within(|| output(reserve)), lens };
        (0..mibs.len()).for_each(|piece| this.map(piece, kind));
        Arc::new(this)
    }

    pub(crate) fn len(&self) -> usize {
        self.lens.iter().sum()
    }

    fn extent(&self, piece: usize) -> (u64, usize) {
        (self.base + self.lens[..piece].iter().sum::<usize>() as u64, self.lens[piece])
    }

    /// Puts new memory in the place of a piece that is not mapped.
    pub(crate) fn map(&self, piece: usize, kind: CUmemAllocationHandleType) {
        let (address, len) = self.extent(piece);
        // SAFETY: zero is a value of each field, and the addresses are reserved.
        self.gpu.within(|| unsafe {
            let mut wanted: sys::CUmemAllocationProp = std::mem::zeroed();
            wanted.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            wanted.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            wanted.requestedHandleTypes = kind;
            let handle = output(|it| sys::cuMemCreate(it, len, &raw const wanted, 0));
            check(sys::cuMemMap(address, len, 0, handle, 0));
            check(sys::cuMemRelease(handle));
            let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
            let access = sys::CUmemAccessDesc { location: wanted.location, flags };
            check(sys::cuMemSetAccess(address, len, &raw const access, 1));
        });
    }

    pub(crate) fn unmap(&self, piece: usize) {
        let (address, len) = self.extent(piece);
        // SAFETY: the stand-in checks that it is mapped, and that no copy uses it.
        self.gpu.within(|| check(unsafe { sys::cuMemUnmap(address, len) }));
    }

    pub(crate) fn tensor(self: &Arc<Self>, offset: usize, len: usize) -> Tensor {
        tensor_at(self.base + offset as u64, len, self.clone())
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        (0..self.lens.len()).for_each(|piece| self.unmap(piece));
        // SAFETY: it is ours, and empty.
        self.gpu.within(|| check(unsafe { sys::cuMemAddressFree(self.base, self.len()) }));
    }
}
