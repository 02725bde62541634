//! The memory of one request, and how it is described to UCX.

use std::{ffi::c_void, slice, sync::Arc};

use parking_lot::Mutex;
use transport_core::{Buffer, DeviceType, Region, Result, Tensor, transport::LockedMemory};
use ucx_sys as sys;

use super::{
    Context,
    registration::{MemoryHandle, Registrar, Registration},
};

const ACCELERATORS: [(DeviceType, sys::ucs_memory_type_t); 1] =
    [(DeviceType::new("GPU"), sys::UCS_MEMORY_TYPE_CUDA)];

/// `ucp_dt_make_contig(1)`, which is a macro.
const BYTES: sys::ucp_datatype_t = 1 << 3;

/// The device types among a mask of UCX's memory types.
pub(super) fn device_types(mask: u64) -> Vec<DeviceType> {
    let known = ACCELERATORS.into_iter().filter(|(_, memory_type)| mask >> memory_type & 1 == 1);
    known.map(|(device_type, _)| device_type).collect()
}

/// What UCX calls the memory of `buffer`, if it has a name for it.
pub(super) fn memory_type_of(buffer: &Buffer) -> Option<sys::ucs_memory_type_t> {
    if buffer.device().is_host() {
        return Some(sys::UCS_MEMORY_TYPE_HOST);
    }
    let found = ACCELERATORS.into_iter().find(|(it, _)| it == buffer.device().device_type());
    found.map(|(_, memory_type)| memory_type)
}

/// A worker keeps this until its request has completed, or until the worker is gone.
pub(crate) struct Memory(Kind);

enum Kind {
    Owned(Vec<u8>),
    Direct {
        // Declared first, so that they end before the memory can be freed.
        registration: Option<Registration>,
        room: Option<Registration>,
        /// In place of a registration, where the context has no fabric.
        handle: Option<MemoryHandle>,
        region: Region,
        memory_type: sys::ucs_memory_type_t,
    },
    Packed(Box<Packed>),
}

struct Packed {
    len: usize,
    region: Mutex<Option<Region>>,
}

impl Memory {
    pub(crate) fn owned(bytes: Vec<u8>) -> Self {
        Self(Kind::Owned(bytes))
    }

    /// Gives UCX the address, for its zero-copy protocols. `None` unless `region` is one run of a
    /// kind that UCX knows.
    ///
    /// On a fabric, `registrar` is that of the worker's context. UCX aborts the process if it cannot
    /// register a piece, so this fails unless the memory is registered first.
    fn direct(region: &Region, registrar: Option<&Registrar>) -> Result<Option<Self>> {
        let run = region.runs().next().filter(|run| run.len == region.len());
        let Some((memory_type, run)) = run.and_then(|run| Some((memory_type_of(run.buffer)?, run)))
        else {
            return Ok(None);
        };
        let registration =
            registrar.map(|it| it.registration(&run, region.whole_len())).transpose()?;
        Ok(Some(Self(Kind::Direct {
            registration,
            room: None,
            handle: None,
            region: region.clone(),
            memory_type,
        })))
    }

    /// A [direct](Self::direct) source, for a peer that `reads` or for one that does not.
    pub(crate) fn source(
        region: &Region,
        registrar: Option<&Registrar>,
        reads: bool,
    ) -> Result<Option<Self>> {
        // Unless it is read, UCX registers it again when the peer answers, and may find no room.
        if registrar.is_some() && !reads && region.is_host() && LockedMemory::may_be_limited() {
            return Ok(None);
        }
        Self::direct(region, registrar)
    }

    /// A [direct](Self::direct) destination. UCX 1.13 overlooks the registration that it is given
    /// and makes another, so under a limit this also holds the room for that.
    pub(crate) fn destination(
        region: &Region,
        registrar: Option<&Registrar>,
    ) -> Result<Option<Self>> {
        let mut memory = Self::direct(region, registrar)?;
        if let Some(Self(Kind::Direct { room, .. })) = &mut memory
            && let Some((registrar, run)) = registrar.zip(region.runs().next())
            && LockedMemory::may_be_limited()
        {
            *room = Some(registrar.register_run(&run)?);
        }
        Ok(memory)
    }

    /// Gives direct memory a handle, if it has no registration and the context
    /// [needs one](Context::needs_handles).
    pub(super) fn ensure_handle(&mut self, context: &Arc<Context>) -> Result<()> {
        if let Kind::Direct { registration: None, handle, region, .. } = &mut self.0
            && context.needs_handles()
            && let Some(run) = region.runs().next()
        {
            let start = run.address().expose_provenance();
            *handle = Some(MemoryHandle::new(context, run.buffer, start..start + run.len)?);
        }
        Ok(())
    }

    /// Frees the room that a destination holds. No other link takes it while the result lives.
    pub(super) fn make_room(&mut self) -> Option<impl Sized + use<>> {
        let Kind::Direct { room, .. } = &mut self.0 else { return None };
        let (room, pinning) = (room.take()?, LockedMemory::pinning_lock());
        drop(room);
        Some(pinning)
    }

    /// UCX never learns the address, and has us copy each fragment between the region and its own
    /// buffers. So the region may have any layout, and can be [revoked](Self::revoke). `None`
    /// unless it is in host memory.
    pub(crate) fn packed(region: &Region) -> Option<Self> {
        region.is_host().then(|| Self::pack(region.clone()))
    }

    pub(super) fn packed_copy(bytes: &[u8]) -> Result<Self> {
        Region::source(Tensor::from_vec(&[bytes.len()], bytes.to_vec())?).map(Self::pack)
    }

    fn pack(region: Region) -> Self {
        Self(Kind::Packed(Box::new(Packed { len: region.len(), region: Mutex::new(Some(region)) })))
    }

    pub(crate) fn is_direct(&self) -> bool {
        matches!(self.0, Kind::Direct { .. })
    }

    pub(super) fn is_on_device(&self) -> bool {
        matches!(self.0, Kind::Direct { memory_type, .. } if memory_type != sys::UCS_MEMORY_TYPE_HOST)
    }

    /// Lets go of a packed region. The request goes on, sending zeros or discarding what comes.
    pub(super) fn revoke(&self) {
        if let Kind::Packed(packed) = &self.0 {
            drop(packed.region.lock().take());
        }
    }

    /// Whether UCX may write `len` bytes to it.
    pub(super) fn takes(&self, len: usize) -> bool {
        let fits = |region: &Region| region.is_writable() && region.len() == len;
        match &self.0 {
            Kind::Owned(_) => false,
            Kind::Direct { region, .. } => fits(region),
            Kind::Packed(packed) => packed.region.lock().as_ref().is_some_and(fits),
        }
    }

    /// The buffer, count and parameters of a request. Moving `self` leaves them valid.
    pub(super) fn describe(
        &self,
        packing: sys::ucp_datatype_t,
    ) -> (*mut c_void, usize, sys::ucp_request_param_t) {
        let host = sys::UCS_MEMORY_TYPE_HOST;
        let (buffer, count, datatype, memory_type) = match &self.0 {
            Kind::Owned(bytes) => (bytes.as_ptr(), bytes.len(), BYTES, host),
            Kind::Direct { region, memory_type, .. } => {
                let start = region.runs().next().map_or(std::ptr::null_mut(), |run| run.address());
                (start.cast_const(), region.len(), BYTES, *memory_type)
            }
            Kind::Packed(packed) => ((&raw const **packed).cast(), 1, packing, host),
        };
        let mut parameters = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_DATATYPE | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            datatype,
            memory_type,
            ..Default::default()
        };
        if let Kind::Direct { registration, handle, .. } = &self.0
            && let Some(handle) =
                registration.as_ref().map(|it| it.raw()).or(handle.as_ref().map(MemoryHandle::raw))
        {
            parameters.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_MEMH;
            parameters.memh = handle;
        }
        (buffer.cast_mut().cast(), count, parameters)
    }
}

/// A generic datatype whose buffer, and whose state, is a [`Packed`].
pub(super) static PACKING: sys::ucp_generic_dt_ops_t = sys::ucp_generic_dt_ops_t {
    start_pack: Some(start_pack),
    start_unpack: Some(start_unpack),
    packed_size: Some(packed_size),
    pack: Some(pack),
    unpack: Some(unpack),
    finish: Some(finish),
};

extern "C" fn start_pack(_: *mut c_void, buffer: *const c_void, _: usize) -> *mut c_void {
    buffer.cast_mut()
}

extern "C" fn start_unpack(_: *mut c_void, buffer: *mut c_void, _: usize) -> *mut c_void {
    buffer
}

extern "C" fn finish(_: *mut c_void) {}

unsafe extern "C" fn packed_size(state: *mut c_void) -> usize {
    // SAFETY: the worker keeps a `Packed` for as long as its request.
    unsafe { &*state.cast::<Packed>() }.len
}

unsafe extern "C" fn pack(
    state: *mut c_void,
    offset: usize,
    to: *mut c_void,
    room: usize,
) -> usize {
    // SAFETY: as in `packed_size`.
    let packed = unsafe { &*state.cast::<Packed>() };
    let len = room.min(packed.len.saturating_sub(offset));
    if len > 0 {
        // SAFETY: UCX lends `room` bytes at `to`, which are only written.
        let to = unsafe { slice::from_raw_parts_mut(to.cast(), len) };
        match &*packed.region.lock() {
            Some(region) => region.slice(offset..offset + len).copy_to(to),
            None => to.fill(0),
        }
    }
    len
}

unsafe extern "C" fn unpack(
    state: *mut c_void,
    offset: usize,
    from: *const c_void,
    len: usize,
) -> sys::ucs_status_t {
    // SAFETY: as in `packed_size`.
    let packed = unsafe { &*state.cast::<Packed>() };
    if offset.saturating_add(len) > packed.len {
        return sys::UCS_ERR_MESSAGE_TRUNCATED;
    }
    if let Some(region) = packed.region.lock().as_ref().filter(|_| len > 0) {
        // SAFETY: UCX lends `len` bytes at `from`.
        let from = unsafe { slice::from_raw_parts(from.cast(), len) };
        region.slice(offset..offset + len).copy_from(from);
    }
    sys::UCS_OK
}

#[cfg(test)]
mod tests {
    use transport_core::{DType, DeviceId, Tensor};

    use super::*;

    fn on(device_type: &'static str) -> Region {
        let device = DeviceId::new(DeviceType::new(device_type), 0);
        // SAFETY: it is on no real device, and never read.
        let buffer = unsafe { Buffer::from_raw(std::ptr::dangling_mut(), 64, device, true, ()) };
        Region::source(Tensor::from_buffer(buffer, DType::U8, &[64]).unwrap()).unwrap()
    }

    #[test]
    fn cuda_memory_is_named_to_ucx_and_never_packed() {
        let (_, count, parameters) = Memory::direct(&on("GPU"), None).unwrap().unwrap().describe(0);
        assert_eq!((count, parameters.memory_type), (64, sys::UCS_MEMORY_TYPE_CUDA));
        assert_ne!(parameters.op_attr_mask & sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE, 0);
        assert!(
            Memory::packed(&on("GPU")).is_none()
                && Memory::direct(&on("OTHER"), None).unwrap().is_none()
        );
    }

    #[test]
    fn only_a_cuda_aware_ucx_claims_the_gpu() {
        let [host, cuda] = [sys::UCS_MEMORY_TYPE_HOST, sys::UCS_MEMORY_TYPE_CUDA].map(|it| 1 << it);
        assert_eq!(device_types(host), []);
        assert_eq!(device_types(host | cuda), [DeviceType::new("GPU")]);
    }
}
