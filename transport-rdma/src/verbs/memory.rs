//! Memory regions, and the windows that open parts of them to one peer.

use std::{
    ffi::c_int,
    io,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::NonNull,
    sync::Arc,
};

use super::{
    Nic, Request, Segment,
    inline::{ibv_alloc_mw, ibv_dealloc_mw},
    made,
    request::Binding,
    sys::*,
};

/// Lets the card reorder its writes to memory, without which PCIe holds a fast one back. Only
/// completions tell us that bytes have come, so no order is relied on.
const RELAXED_ORDERING: u32 = ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;

/// What a [`MemoryRegion`] allows. None lets a peer write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    pub(crate) local_write: bool,
    pub(crate) windows: bool,
    pub(crate) remote_read: bool,
}

impl Access {
    fn flags(self) -> u32 {
        let flags = [
            (self.local_write, ibv_access_flags::IBV_ACCESS_LOCAL_WRITE),
            (self.windows, ibv_access_flags::IBV_ACCESS_MW_BIND),
            (self.remote_read, ibv_access_flags::IBV_ACCESS_REMOTE_READ),
        ];
        flags.iter().filter(|(set, _)| *set).fold(RELAXED_ORDERING, |all, (_, flag)| all | flag.0)
    }
}

/// Pinned memory that a card can reach, under its addresses in this process. By itself this touches
/// nothing: whoever posts a request on it must keep the memory alive.
pub(crate) struct MemoryRegion {
    pub(super) region: NonNull<ibv_mr>,
    pub(crate) addresses: Range<usize>,
    pub(crate) access: Access,
    nic: Arc<Nic>,
}

// SAFETY: the region's fields never change, and it may be deregistered on any thread.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Host memory, or device memory that a peer-memory module knows.
    pub(crate) fn new(nic: &Arc<Nic>, addresses: Range<usize>, access: Access) -> io::Result<Self> {
        let (domain, start, len) = (nic.domain.as_ptr(), addresses.start, addresses.len());
        // SAFETY: the kernel checks the addresses, and only pins their pages.
        let region = made(unsafe {
            (nic.verbs.ibv_reg_mr_iova2)(domain, start as _, len, start as u64, access.flags())
        })?;
        Ok(Self { region, addresses, access, nic: nic.clone() })
    }

    /// Device memory that starts `offset` bytes into a dma-buf. It cannot have windows.
    pub(crate) fn of_dma_buf(
        nic: &Arc<Nic>,
        (file, offset): (BorrowedFd<'_>, u64),
        addresses: Range<usize>,
        access: Access,
    ) -> io::Result<Self> {
        type Register =
            unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        let (domain, start, len) = (nic.domain.as_ptr(), addresses.start as u64, addresses.len());
        // SAFETY: that is the function's type, and the kernel checks the file and the range.
        let region = made(unsafe {
            // It came with rdma-core 34.
            let register = nic.verbs.library.get::<Register>(b"ibv_reg_dmabuf_mr");
            let register = register.map_err(|_| io::ErrorKind::Unsupported)?;
            register(domain, offset, len, start, file.as_raw_fd(), access.flags() as c_int)
        })?;
        Ok(Self { region, addresses, access, nic: nic.clone() })
    }

    fn covers(&self, addresses: &Range<usize>) -> bool {
        self.addresses.start <= addresses.start && addresses.end <= self.addresses.end
    }

    /// Some of it, for a request of ours.
    pub(crate) fn segment(&self, address: usize, len: u32) -> Segment {
        assert!(self.covers(&(address..address + len as usize)));
        // SAFETY: the region is registered.
        Segment { addr: address as u64, length: len, lkey: unsafe { self.region.as_ref() }.lkey }
    }

    /// The key by which peers read it, if its access allows that.
    pub(crate) fn remote_key(&self) -> u32 {
        // SAFETY: the region is registered.
        unsafe { self.region.as_ref() }.rkey
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: requests and bound windows keep their registration.
        unsafe { (self.nic.verbs.ibv_dereg_mr)(self.region.as_ptr()) };
    }
}

/// A key that works for one range, on one queue pair, until it is invalidated or dropped.
pub(crate) struct Window {
    window: NonNull<ibv_mw>,
    key: u32,
    _nic: Arc<Nic>,
}

// SAFETY: it may be used and freed on any thread.
unsafe impl Send for Window {}

impl Window {
    /// Some cards bind no more than 2 GiB.
    pub(crate) const MAX_LEN: usize = 1 << 30;

    pub(crate) fn new(nic: &Arc<Nic>) -> io::Result<Self> {
        // SAFETY: the domain is open, and what comes back is a window.
        unsafe {
            let window = ibv_alloc_mw(nic.domain.as_ptr(), ibv_mw_type::IBV_MW_TYPE_2)?;
            Ok(Self { window, key: window.as_ref().rkey, _nic: nic.clone() })
        }
    }

    /// The request that binds it under a new key, and that key.
    pub(crate) fn bind(
        &mut self,
        memory: &MemoryRegion,
        addresses: &Range<usize>,
        writable: bool,
    ) -> (Request, u32) {
        assert!(memory.covers(addresses) && addresses.len() <= Self::MAX_LEN);
        // Only the low byte is ours to choose.
        self.key = self.key & !0xff | u32::from((self.key as u8).wrapping_add(1));
        let access = match writable {
            true => ibv_access_flags::IBV_ACCESS_REMOTE_WRITE,
            false => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
        };
        let bind_info = ibv_mw_bind_info {
            mr: memory.region.as_ptr(),
            addr: addresses.start as u64,
            length: addresses.len() as u64,
            mw_access_flags: access.0,
        };
        (Request::bind(Binding { mw: self.window.as_ptr(), rkey: self.key, bind_info }), self.key)
    }

    /// The request that ends its binding.
    pub(crate) fn invalidate(&self) -> Request {
        Request::invalidate(self.key)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: the window is ours, and freeing it ends any binding.
        unsafe { ibv_dealloc_mw(self.window.as_ptr()) };
    }
}
