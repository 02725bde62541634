//! GPUDirect RDMA: letting a network card reach device memory.

use std::{
    ffi::c_int,
    os::fd::{FromRawFd, OwnedFd},
    path::Path,
};

use cudarc::driver::sys::{
    CUGPUDirectRDMAWritesOrdering, CUdevice_attribute::*, CUflushGPUDirectRDMAWritesOptions,
    CUflushGPUDirectRDMAWritesScope, CUflushGPUDirectRDMAWritesTarget, CUmemRangeHandleType,
    CUpointer_attribute,
};
use transport_core::{Buffer, Code, Error, MemoryHandle, Result};

use crate::{
    context::Context,
    driver::{self, output},
    pieces::close_on_exec,
    pointer::address,
};

/// What shows that the kernel can register a device address.
const PEER_MEMORY_SIGNS: [&str; 4] = [
    "/sys/module/nvidia_peermem",
    "/sys/module/nv_peer_mem",
    "/sys/kernel/mm/memory_peers/nvidia-peermem",
    "/sys/kernel/mm/memory_peers/nv_mem",
];
/// Says `1` or `0` in their place, as for a module by another name.
const PEER_MEMORY: &str = "TENSORLANE_CUDA_PEER_MEMORY";

fn unsupported(why: &str) -> Error {
    Error::new(Code::FailedPrecondition, why)
}

/// Whether a card's writes can stay hidden from kernels until they are flushed.
pub(crate) fn needs_flush(context: &Context) -> bool {
    context.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING)
        < CUGPUDirectRDMAWritesOrdering::CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER as c_int
}

/// It blocks.
pub(crate) fn flush(context: &Context) -> Result<()> {
    let _current = context.enter()?;
    let target =
        CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
    let scope = CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER;
    // SAFETY: it takes no memory.
    Ok(unsafe { driver::cuFlushGPUDirectRDMAWrites(target, scope) }?)
}

fn check_device(context: &Context) -> Result<()> {
    let by_host = CUflushGPUDirectRDMAWritesOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
    let flushes = context.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
    if context.attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) == 0 {
        Err(unsupported("the GPU has no GPUDirect RDMA"))
    } else if needs_flush(context) && flushes & by_host as c_int == 0 {
        Err(unsupported("the GPU cannot flush a network card's writes"))
    } else {
        Ok(())
    }
}

pub(crate) fn check_dma_buf(context: &Context) -> Result<()> {
    check_device(context)?;
    if context.attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0 {
        return Err(no_dma_buf());
    }
    Ok(())
}

fn no_dma_buf() -> Error {
    let remedy = "use NVIDIA's open kernel module, on Linux 5.12 or later";
    unsupported("the driver exports no dma-buf").with_remedy(remedy)
}

/// The part of [`check_dma_buf`] that can be told without starting the driver.
pub(crate) fn check_kernel_module() -> Result<()> {
    match std::fs::read_to_string("/proc/driver/nvidia/version") {
        Ok(version) if !version.contains("Open Kernel Module") => Err(no_dma_buf()),
        _ => Ok(()),
    }
}

pub(crate) fn check_peer_memory(context: &Context) -> Result<()> {
    check_device(context).and_then(|()| check_peer_memory_module())
}

/// The part of [`check_peer_memory`] that can be told without starting the driver.
pub(crate) fn check_peer_memory_module() -> Result<()> {
    let loaded = match std::env::var_os(PEER_MEMORY) {
        Some(said) if said == "1" => true,
        Some(said) if said == "0" => return Err(unsupported(&format!("{PEER_MEMORY} is 0"))),
        Some(said) => return Err(Error::invalid(format!("{PEER_MEMORY} is {said:?}, not 0 or 1"))),
        None => PEER_MEMORY_SIGNS.iter().any(|sign| Path::new(sign).exists()),
    };
    if !loaded {
        let why = "neither nvidia_peermem nor nv_peer_mem is loaded";
        return Err(unsupported(why).with_remedy("run `modprobe nvidia_peermem`"));
    }
    Ok(())
}

pub(crate) fn dma_buf(context: &Context, buffer: &Buffer) -> Result<MemoryHandle> {
    let start = prepare(context, buffer)?;
    // SAFETY: it only reads a number.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let offset = start % page;
    let len = (offset + buffer.len() as u64).next_multiple_of(page) as usize;
    let (_current, kind) =
        (context.enter()?, CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
    // SAFETY: for this kind, it writes one new descriptor, which is then ours.
    let file = unsafe {
        OwnedFd::from_raw_fd(output::<c_int>(|file| {
            driver::cuMemGetHandleForAddressRange(file.cast(), start - offset, len, kind, 0)
        })?)
    };
    close_on_exec(&file);
    Ok(MemoryHandle::DmaBuf(file, offset))
}

/// Gives the buffer's address. From now on, the program's own blocking copies to it really block,
/// so that none is still under way when a card reads.
pub(crate) fn prepare(context: &Context, buffer: &Buffer) -> Result<u64> {
    let (_current, start, on) = (context.enter()?, address(buffer), 1u32);
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
    // SAFETY: it reads one number. Mapped memory refuses this, and is ordered by its stream alone.
    let _ = unsafe { driver::cuPointerSetAttribute((&raw const on).cast(), attribute, start) };
    Ok(start)
}
