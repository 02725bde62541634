//! The NUMA node of host memory.

use transport_core::Buffer;

use crate::registration::page_size;

/// The node that the first page of `buffer` is on, or is going to be on.
pub(super) fn node_of(buffer: &Buffer) -> Option<u32> {
    let page = buffer.address().addr() & !(page_size() - 1);
    // Asked about an untouched page, the kernel answers for the page of zeros that all of them share.
    if buffer.is_writable() && !populate(page) && !is_resident(page) {
        return node_of_thread();
    }
    const NODE_OF_ADDRESS: usize = 1 | 2;
    let (mut node, none) = (0i32, 0usize);
    // SAFETY: the kernel writes only `node`, and merely looks the address up.
    let status = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut node, none, none, page, NODE_OF_ADDRESS)
    };
    u32::try_from(node).ok().filter(|_| status == 0)
}

/// Gives `page` the memory that a write would. Linux before 5.14 refuses.
fn populate(page: usize) -> bool {
    // SAFETY: the kernel checks the address, and changes no byte.
    unsafe { libc::madvise(page as _, 1, libc::MADV_POPULATE_WRITE) == 0 }
}

fn is_resident(page: usize) -> bool {
    let mut state = 0;
    // SAFETY: the kernel writes one byte for the one page.
    unsafe { libc::mincore(page as _, 1, &raw mut state) == 0 && state & 1 == 1 }
}

fn node_of_thread() -> Option<u32> {
    let (mut node, none) = (0u32, 0usize);
    // SAFETY: the kernel writes only `node`.
    let status = unsafe { libc::syscall(libc::SYS_getcpu, none, &raw mut node, none) };
    (status == 0).then_some(node)
}
