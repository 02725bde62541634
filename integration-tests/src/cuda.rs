//! CUDA as a framework uses it, straight through the driver: with real hardware or the stand-in.

use std::{
    any::Any,
    ffi::c_void,
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use tensorlane::{Builder, Cuda, DType, DeviceId, Stream, Tensor};

use crate::{
    Accelerator, Gates,
    cuda_driver::{self as sys, CUcontext, CUresult, CUstream},
};

/// How long the "kernel" before each upload runs.
const LATE: Duration = Duration::from_millis(15);
/// A tensor lies this far into its allocation, as in a framework's pool.
const PADDING: usize = 512;

/// One GPU, with three streams: 0 for its own copies, and 1 and 2 for the tests' work.
///
/// A real driver waits for the whole device when it frees memory, which would finish the late work
/// that a test wants pending. So what is dropped is freed only in [`Accelerator::synchronize`].
pub struct Gpu {
    context: Arc<Context>,
    allocator: Allocator,
    /// In the place of streams 1 and 2.
    default_stream: Option<Stream>,
    /// What queued uploads use, by stream.
    in_flight: Mutex<Vec<(u64, Tensor, Pinned)>>,
}

/// Where a framework gets its device memory.
#[derive(Clone, Copy, Debug)]
pub enum Allocator {
    /// `cuMemAlloc`
    Plain,
    /// `cuMemAllocAsync`
    Async,
    /// `cuMemMap`, piece by piece, as for PyTorch's expandable segments.
    Mapped,
}

struct Context {
    ordinal: i32,
    raw: usize,
    streams: [usize; 3],
    dropped: Mutex<Vec<Memory>>,
}

#[derive(Clone, Copy)]
enum Memory {
    Device(u64),
    /// With its length.
    Mapped(u64, usize),
    Pinned(usize),
}

struct Allocation(Memory, Arc<Context>);
struct Pinned(usize, Arc<Context>);

#[doc(hidden)]
#[track_caller]
pub fn check(status: CUresult) {
    assert_eq!(status, CUresult::CUDA_SUCCESS);
}

#[doc(hidden)]
#[track_caller]
pub fn output<T: Default>(call: impl FnOnce(*mut T) -> CUresult) -> T {
    let mut value = T::default();
    check(call(&raw mut value));
    value
}

impl Context {
    fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the context is retained.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.raw as CUcontext) });
        let result = work();
        // SAFETY: it writes one handle.
        let popped = output(|popped| unsafe { sys::cuCtxPopCurrent_v2(popped) });
        assert_eq!(popped as usize, self.raw, "something changed the current context");
        result
    }

    fn stream(&self, number: u64) -> CUstream {
        self.streams[number as usize] as CUstream
    }

    fn free_dropped(&self) {
        let dropped = std::mem::take(&mut *self.dropped.lock().unwrap());
        for memory in dropped {
            // SAFETY: it is ours. At exit the driver may be gone already, and says so.
            self.within(|| unsafe {
                let _ = match memory {
                    Memory::Device(address) => sys::cuMemFree_v2(address),
                    Memory::Mapped(address, len) => {
                        let _ = sys::cuMemUnmap(address, len);
                        sys::cuMemAddressFree(address, len)
                    }
                    Memory::Pinned(address) => sys::cuMemFreeHost(address as *mut c_void),
                };
            });
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.free_dropped();
        // SAFETY: this undoes `Gpu::new`.
        unsafe {
            self.within(|| (0..3).for_each(|it| check(sys::cuStreamDestroy_v2(self.stream(it)))));
            check(sys::cuDevicePrimaryCtxRelease_v2(self.ordinal));
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.1.dropped.lock().unwrap().push(self.0);
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.1.dropped.lock().unwrap().push(Memory::Pinned(self.0));
    }
}

impl Gpu {
    /// # Panics
    /// If there is no such GPU.
    pub fn new(ordinal: i32) -> Self {
        Cuda::load().unwrap();
        // SAFETY: it writes one handle.
        let raw = output(|raw| unsafe { sys::cuDevicePrimaryCtxRetain(raw, ordinal) }) as usize;
        let mut context = Context { ordinal, raw, streams: [0; 3], dropped: Mutex::default() };
        // SAFETY: it writes one handle.
        let create = |_| output(|stream| unsafe { sys::cuStreamCreate(stream, 1) }) as usize;
        context.streams = context.within(|| [(); 3].map(create));
        let (context, in_flight) = (Arc::new(context), Mutex::default());
        Self { context, allocator: Allocator::Plain, default_stream: None, in_flight }
    }

    /// Takes its device memory from there.
    pub fn with_allocator(mut self, allocator: Allocator) -> Self {
        self.allocator = allocator;
        self
    }

    /// Does the tests' work on the legacy or the per-thread default stream.
    pub fn with_default_stream(mut self, stream: Stream) -> Self {
        self.default_stream = Some(stream);
        self
    }

    /// One of its streams.
    pub fn stream(&self, number: u64) -> Stream {
        let default = self.default_stream.filter(|_| number > 0);
        // SAFETY: the streams of a context are never destroyed.
        default.unwrap_or(unsafe { Stream::from_raw(self.context.stream(number) as u64) })
    }

    fn wait_for(&self, stream: u64) {
        self.within(|| {
            // SAFETY: the stream is live.
            check(unsafe { sys::cuStreamSynchronize(self.stream(stream).as_raw() as CUstream) })
        });
    }

    /// New device memory and its address, for use on stream 0 first. The context must be current.
    fn allocate(&self, len: usize) -> (Memory, u64) {
        let address = match self.allocator {
            // SAFETY: it writes one address.
            Allocator::Plain => output(|it| unsafe { sys::cuMemAlloc_v2(it, len) }),
            Allocator::Async => {
                // SAFETY: it writes one address, and the stream is live.
                output(|it| unsafe { sys::cuMemAllocAsync(it, len, self.context.stream(0)) })
            }
            Allocator::Mapped => return self.map(len, None),
        };
        (Memory::Device(address), address)
    }

    /// At `reserved`, where nothing may be mapped, or else at new addresses.
    fn map(&self, len: usize, reserved: Option<u64>) -> (Memory, u64) {
        // SAFETY: zero is a value of each field. The calls write one number each, and map only
        // what is reserved.
        unsafe {
            let mut kind: sys::CUmemAllocationProp = std::mem::zeroed();
            kind.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            kind.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            kind.location.id = self.context.ordinal;
            kind.requestedHandleTypes =
                sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
            let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
            let piece = output(|it| sys::cuMemGetAllocationGranularity(it, &raw const kind, least));
            let len = len.next_multiple_of(piece);
            let address =
                reserved.unwrap_or_else(|| output(|it| sys::cuMemAddressReserve(it, len, 0, 0, 0)));
            for at in (0..len).step_by(piece) {
                let handle = output(|it| sys::cuMemCreate(it, piece, &raw const kind, 0));
                check(sys::cuMemMap(address + at as u64, piece, 0, handle, 0));
                check(sys::cuMemRelease(handle));
            }
            let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
            let access = sys::CUmemAccessDesc { location: kind.location, flags };
            check(sys::cuMemSetAccess(address, len, &raw const access, 1));
            (Memory::Mapped(address, len), address)
        }
    }

    /// Runs `work` with its context current, and checks that it still is afterwards.
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        self.context.within(work)
    }

    /// Queues `kernel`, which holds the stream up for as long as it runs.
    pub fn launch(&self, stream: Stream, kernel: impl FnOnce() + Send + 'static) {
        type Kernel = Box<dyn FnOnce() + Send>;
        unsafe extern "C" fn run(kernel: *mut c_void) {
            // SAFETY: it is the box from below, and this runs once.
            unsafe { Box::from_raw(kernel.cast::<Kernel>())() }
        }
        let kernel = Box::into_raw(Box::new(Box::new(kernel) as Kernel)).cast();
        self.within(|| {
            // SAFETY: the stream is one of ours or a default one.
            check(unsafe { sys::cuLaunchHostFunc(stream.as_raw() as CUstream, Some(run), kernel) })
        });
    }

    /// `len` bytes of the framework's memory, with any contents.
    pub fn empty(&self, len: usize) -> Tensor {
        let (memory, base) = self.within(|| self.allocate(PADDING + len));
        let (address, owner) = (base + PADDING as u64, Allocation(memory, self.context.clone()));
        // SAFETY: the owner holds the memory and the streams.
        let buffer = unsafe { Cuda::import(address as *mut u8, len, self.id(), true, owner) };
        Tensor::from_buffer(buffer.unwrap(), DType::U8, &[len]).unwrap()
    }

    fn upload_after(
        &self,
        kernel: impl FnOnce() + Send + 'static,
        tensor: Tensor,
        host: &Tensor,
        stream: u64,
    ) -> Tensor {
        // Before the kernel, which an allocation may wait for.
        let (buffer, pinned) = (tensor.buffer(), self.pinned_copy(&host.read().unwrap()));
        assert_eq!(buffer.len(), host.nbytes());
        self.launch(self.stream(stream), kernel);
        self.enqueue(buffer.address() as u64, pinned.0 as u64, buffer.len(), stream);
        self.in_flight.lock().unwrap().push((stream, tensor.clone(), pinned));
        tensor.with_stream(self.stream(stream))
    }

    /// The bare driver's copy between two contiguous tensors, on a GPU or pinned, and a wait for it.
    pub fn copy(&self, src: &Tensor, dst: &Tensor) {
        assert!(src.nbytes() == dst.nbytes() && src.is_contiguous() && dst.is_contiguous());
        self.enqueue(dst.address() as u64, src.address() as u64, src.nbytes(), 0);
        self.wait_for(0);
    }

    fn enqueue(&self, dst: u64, src: u64, len: usize, stream: u64) {
        if len > 0 {
            self.within(|| {
                // SAFETY: each caller keeps `len` bytes at both until it has waited for the stream.
                check(unsafe {
                    sys::cuMemcpyAsync(dst, src, len, self.stream(stream).as_raw() as CUstream)
                })
            });
        }
    }

    fn pinned(&self, len: usize) -> Pinned {
        // SAFETY: it writes one address.
        let address =
            self.within(|| output(|it| unsafe { sys::cuMemHostAlloc(it, len.max(1), 1) }));
        Pinned(address as usize, self.context.clone())
    }

    fn pinned_copy(&self, bytes: &[u8]) -> Pinned {
        let pinned = self.pinned(bytes.len());
        // SAFETY: it has room for them.
        unsafe { (pinned.0 as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
        pinned
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        (1..3).for_each(|stream| self.synchronize(stream));
    }
}

impl Accelerator for Gpu {
    fn id(&self) -> DeviceId {
        Cuda::device(self.context.ordinal as u32)
    }

    fn neighbour(&self) -> DeviceId {
        // SAFETY: it writes one number.
        let count = output(|count| unsafe { sys::cuDeviceGetCount(count) });
        Cuda::device(((self.context.ordinal + 1) % count) as u32)
    }

    fn add_to(&self, builder: Builder) -> Builder {
        builder
    }

    fn blank(&self, len: usize) -> Tensor {
        let (tensor, zeros) = (self.empty(len), self.pinned_copy(&vec![0; len]));
        self.enqueue(tensor.address() as u64, zeros.0 as u64, len, 0);
        self.wait_for(0);
        tensor
    }

    fn upload_later(&self, tensor: Tensor, host: &Tensor, stream: u64) -> Tensor {
        self.upload_after(|| std::thread::sleep(LATE), tensor, host, stream)
    }

    fn synchronize(&self, stream: u64) {
        let mut in_flight = self.in_flight.lock().unwrap();
        self.wait_for(stream);
        in_flight.retain(|(queued_on, ..)| *queued_on != stream);
        self.context.free_dropped();
    }

    fn download(&self, tensor: &Tensor) -> Tensor {
        let (buffer, pinned) = (tensor.buffer(), self.pinned(tensor.buffer().len()));
        self.enqueue(pinned.0 as u64, buffer.address() as u64, buffer.len(), 0);
        self.wait_for(0);
        // SAFETY: the copy has filled it.
        let bytes = unsafe { std::slice::from_raw_parts(pinned.0 as *const u8, buffer.len()) };
        Tensor::from_vec(&[bytes.len()], bytes.to_vec()).unwrap()
    }

    fn remap(&self, tensor: &Tensor) {
        if let Some(&Allocation(Memory::Mapped(address, len), _)) = tensor.buffer().owner() {
            self.within(|| {
                // SAFETY: all of it is mapped, and the caller has nothing under way on it.
                check(unsafe { sys::cuMemUnmap(address, len) });
                self.map(len, Some(address));
            });
        }
    }

    fn gates(&self) -> Option<&dyn Gates> {
        Some(self)
    }
}

impl Gates for Gpu {
    fn upload_held(&self, tensor: Tensor, host: &Tensor, stream: u64) -> (Tensor, Box<dyn Any>) {
        let (gate, opened) = mpsc::channel::<()>();
        (self.upload_after(move || _ = opened.recv(), tensor, host, stream), Box::new(gate))
    }

    fn no_stream(&self) -> Stream {
        Cuda::NO_STREAM
    }
}
