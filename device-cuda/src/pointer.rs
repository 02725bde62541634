//! What the driver knows of an address.

use std::ops::Range;

use cudarc::driver::sys::{
    CUmemorytype,
    CUpointer_attribute::{self, *},
};
use transport_core::Buffer;

use crate::driver::{self, Failure};

/// The allocation that an address lies in.
pub(crate) struct Allocation {
    memory_type: u32,
    pub(crate) ordinal: u32,
    pub(crate) range: Range<u64>,
    /// Never used twice in a process.
    pub(crate) id: u64,
    /// Whether it is from `cuMemAlloc`, and not managed, pooled or mapped by hand. IPC handles and
    /// peer access cover only such memory.
    pub(crate) is_plain: bool,
}

pub(crate) fn address(buffer: &Buffer) -> u64 {
    buffer.address().expose_provenance() as u64
}

pub(crate) fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

/// All zero for memory that the driver does not know. None may be of more than eight bytes.
pub(crate) fn attributes<const N: usize>(
    address: u64,
    mut names: [CUpointer_attribute; N],
) -> Result<[u64; N], Failure> {
    // Some values are shorter, and CUDA's hosts are all little-endian.
    let mut values = [0u64; N];
    let mut places = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
    // SAFETY: there is a place for each attribute, and none is larger than its place.
    unsafe {
        driver::cuPointerGetAttributes(N as u32, names.as_mut_ptr(), places.as_mut_ptr(), address)
    }?;
    Ok(values)
}

/// Like [`attributes`] for one, and zero if the driver cannot say.
pub(crate) fn attribute(address: u64, name: CUpointer_attribute) -> u64 {
    // SAFETY: the value is no larger than its place.
    driver::output::<u64>(|it| unsafe { driver::cuPointerGetAttribute(it.cast(), name, address) })
        .unwrap_or(0)
}

impl Allocation {
    /// All zero for memory that the driver does not know. It needs no context.
    pub(crate) fn at(address: u64) -> Result<Self, Failure> {
        let [memory_type, ordinal, start, len, id, is_plain] = attributes(
            address,
            [
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                CU_POINTER_ATTRIBUTE_BUFFER_ID,
                CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            ],
        )?;
        let (range, is_plain) = (start..start.saturating_add(len), is_plain != 0);
        Ok(Self { memory_type: memory_type as u32, ordinal: ordinal as u32, range, id, is_plain })
    }

    pub(crate) fn is_on_device(&self) -> bool {
        self.memory_type == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32
    }

    pub(crate) fn covers(&self, address: u64, len: usize) -> bool {
        self.range.contains(&address) && len as u64 <= self.range.end - address
    }
}

/// Whether all of a host buffer is page-locked, by us or by a framework.
pub(crate) fn is_pinned(buffer: &Buffer) -> bool {
    Allocation::at(address(buffer)).is_ok_and(|allocation| {
        allocation.memory_type == CUmemorytype::CU_MEMORYTYPE_HOST as u32
            && allocation.covers(address(buffer), buffer.len())
    })
}

pub(crate) fn is_pinned_at(address: u64) -> bool {
    attributes(address, [CU_POINTER_ATTRIBUTE_MEMORY_TYPE])
        .is_ok_and(|[memory_type]| memory_type == CUmemorytype::CU_MEMORYTYPE_HOST as u64)
}

/// Whether kernels of the current context reach a host buffer at its own address. Memory that a
/// framework has registered may be pinned, and yet have no address on the device, or another.
pub(crate) fn is_mapped(buffer: &Buffer) -> bool {
    let there = attributes(address(buffer), [CU_POINTER_ATTRIBUTE_DEVICE_POINTER]);
    there.is_ok_and(|[there]| there == address(buffer)) && is_pinned(buffer)
}

pub(crate) fn is_plain(buffer: &Buffer) -> bool {
    Allocation::at(address(buffer)).is_ok_and(|allocation| allocation.is_plain)
}
