//! An open device with its protection domain, and what its ports report.

use std::{ffi::CStr, io, mem::zeroed, net::Ipv6Addr, ptr::NonNull, sync::atomic::AtomicU32};

use serde::{Deserialize, Serialize};
use transport_core::{Code, Error, Result};

use super::{
    Verbs, done,
    inline::{ibv_alloc_mw, ibv_dealloc_mw},
    made,
    sys::*,
    verbs,
};

const LINK_LAYER_ETHERNET: u8 = 2;
const GRH_REQUIRED: u8 = 1;
const GID_TYPE_ROCE_V2: u32 = 2;
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

pub(crate) struct Nic {
    pub(crate) name: String,
    pub(crate) attributes: ibv_device_attr,
    /// Whether it has type 2 memory windows, which are bound to one queue pair.
    pub(crate) has_windows: bool,
    /// Whether only a connection manager can connect its queue pairs.
    pub(super) is_iwarp: bool,
    pub(super) queues_made: AtomicU32,
    pub(super) verbs: &'static Verbs,
    pub(super) domain: NonNull<ibv_pd>,
    pub(super) context: Context,
}

pub(super) struct Context(pub(super) NonNull<ibv_context>, &'static Verbs);

// SAFETY: libibverbs makes every call on a context and a domain safe from any thread.
unsafe impl Send for Nic {}
// SAFETY: as above.
unsafe impl Sync for Nic {}

/// A port that is up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    pub(crate) is_ethernet: bool,
    pub(crate) needs_route_header: bool,
    pub(crate) lid: u16,
    pub(crate) partitions: Vec<Partition>,
    pub(crate) gids: Vec<Gid>,
    /// In bytes, as is `max_message`.
    pub(crate) mtu: u32,
    pub(crate) max_message: u32,
    pub(crate) gigabits: u32,
    /// How many READs it can have outstanding, in either role.
    pub(crate) max_reads: u8,
    pub(crate) has_windows: bool,
    /// Whether it is Soft-RoCE.
    pub(crate) is_software: bool,
}

/// An entry of a port's P_Key table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Partition {
    pub(crate) index: u16,
    pub(crate) number: u16,
    /// Two limited members cannot talk to each other.
    pub(crate) is_full_member: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gid {
    pub(crate) index: u8,
    pub(crate) address: Ipv6Addr,
    pub(crate) is_roce_v2: bool,
}

impl Nic {
    /// Every device whose name is `wanted`, or why it does not open.
    pub(crate) fn open_all(wanted: impl Fn(&str) -> bool) -> Result<Vec<Result<Self>>> {
        let (verbs, mut count) = (verbs()?, 0);
        // SAFETY: `count` is valid for a write.
        let list = made(unsafe { (verbs.ibv_get_device_list)(&mut count) }).map_err(|cause| {
            Error::new(Code::FailedPrecondition, format!("there is no RDMA device: {cause}"))
                .with_remedy("load the card's driver and ib_uverbs, and check `ibv_devinfo`")
        })?;
        let open = |at| {
            // SAFETY: the list has `count` devices, whose names live as long as it does.
            let (device, name) = unsafe {
                let device = *list.as_ptr().add(at);
                (device, CStr::from_ptr((verbs.ibv_get_device_name)(device)).to_string_lossy())
            };
            // SAFETY: the device is from the list, which is still there.
            let opened = wanted(&name).then(|| unsafe { Self::open(verbs, device, &name) })?;
            Some(opened.map_err(|cause| {
                Error::io(format_args!("cannot open {name}"), cause)
                    .with_remedy("give this user or container access to /dev/infiniband")
            }))
        };
        let nics = (0..count as usize).filter_map(open).collect();
        // SAFETY: devices that were opened stay valid without the list.
        unsafe { (verbs.ibv_free_device_list)(list.as_ptr()) };
        Ok(nics)
    }

    /// # Safety
    /// `device` must be in a list that has not been freed.
    unsafe fn open(verbs: &'static Verbs, device: *mut ibv_device, name: &str) -> io::Result<Self> {
        // SAFETY: the caller vouches for `device`, and zeros are valid attributes.
        unsafe {
            let context = Context(made((verbs.ibv_open_device)(device))?, verbs);
            let mut attributes = zeroed();
            done((verbs.ibv_query_device)(context.0.as_ptr(), &mut attributes))?;
            let domain = made((verbs.ibv_alloc_pd)(context.0.as_ptr()))?;
            // Some providers lack the windows that their kernel drivers report.
            let window = ibv_alloc_mw(domain.as_ptr(), ibv_mw_type::IBV_MW_TYPE_2);
            let has_windows = window.is_ok_and(|it| ibv_dealloc_mw(it.as_ptr()) == 0);
            let is_iwarp = (*device).transport_type == ibv_transport_type::IBV_TRANSPORT_IWARP;
            Ok(Self {
                name: name.to_owned(),
                attributes,
                has_windows,
                is_iwarp,
                queues_made: 0.into(),
                verbs,
                domain,
                context,
            })
        }
    }

    /// How this port is now, or `None` if it is not up.
    pub(crate) fn port(&self, number: u8) -> Result<Option<Port>> {
        let failed = |cause| Error::io(format_args!("cannot query {}:{number}", self.name), cause);
        let port = self.query_port(number).map_err(failed)?;
        if port.state != ibv_port_state::IBV_PORT_ACTIVE {
            return Ok(None);
        }
        let ibv_device_attr { max_qp_rd_atom, max_qp_init_rd_atom, .. } = self.attributes;
        let lanes = match port.active_width {
            16 => 2,
            2 => 4,
            4 => 8,
            8 => 12,
            _ => 1,
        };
        // One bit for each generation, from SDR on.
        let per_lane = [2, 4, 8, 10, 14, 25, 50, 100, 200];
        let per_lane = per_lane[usize::from(port.active_speed).trailing_zeros().min(8) as usize];
        Ok(Some(Port {
            device: self.name.clone(),
            number,
            is_ethernet: port.link_layer == LINK_LAYER_ETHERNET,
            needs_route_header: port.flags & GRH_REQUIRED != 0 || port.lid == 0,
            lid: port.lid,
            partitions: self.partitions(number, port.pkey_tbl_len),
            gids: self.gids(number).map_err(failed)?,
            mtu: 128 << port.active_mtu.clamp(1, 5),
            max_message: port.max_msg_sz,
            gigabits: lanes * per_lane,
            max_reads: max_qp_rd_atom.min(max_qp_init_rd_atom).clamp(1, 64) as u8,
            has_windows: self.has_windows,
            // Older kernels give it no vendor.
            is_software: matches!(self.attributes.vendor_id, 0 | SOFT_ROCE_VENDOR),
        }))
    }

    fn query_port(&self, number: u8) -> io::Result<ibv_port_attr> {
        // SAFETY: the context is open, and zeros are valid attributes.
        unsafe {
            let mut port = zeroed();
            done((self.verbs.ibv_query_port)(self.context.0.as_ptr(), number, &mut port))
                .map(|()| port)
        }
    }

    /// The partitions that the port is in. An entry that cannot be read ends the table, and if that
    /// is the first, it is taken for the default partition.
    fn partitions(&self, number: u8, len: u16) -> Vec<Partition> {
        let read = |index: u16| {
            let (query, mut key) = (self.verbs.ibv_query_pkey, 0);
            // SAFETY: the context is open, and `key` is valid for a write.
            let status = unsafe { query(self.context.0.as_ptr(), number, index.into(), &mut key) };
            let key =
                (status == 0).then_some(u16::from_be(key)).or((index == 0).then_some(0xffff))?;
            Some(Partition { index, number: key & 0x7fff, is_full_member: key >> 15 == 1 })
        };
        (0..len.max(1)).map_while(read).filter(|it| it.number != 0).collect()
    }

    /// The entries of the port's table that are in use. The table may have holes.
    fn gids(&self, number: u8) -> io::Result<Vec<Gid>> {
        let lens = (1..=self.attributes.phys_port_cnt)
            .map(|port| self.query_port(port).map(|port| port.gid_tbl_len.max(1) as usize));
        let mut entries = Vec::<ibv_gid_entry>::with_capacity(lens.sum::<io::Result<_>>()?);
        // SAFETY: the call fills no more entries than there is room for, and says how many.
        unsafe {
            let (room, size) = (entries.capacity(), size_of::<ibv_gid_entry>());
            let query = self.verbs._ibv_query_gid_table;
            let count = query(self.context.0.as_ptr(), entries.as_mut_ptr(), room, 0, size);
            done(count.min(0) as i32).map(|()| entries.set_len(count as usize))?;
        }
        let gid = |entry: &ibv_gid_entry| {
            Some(Gid {
                // An address handle has only eight bits for it.
                index: entry.gid_index.try_into().ok()?,
                // SAFETY: any bytes are a valid GID.
                address: unsafe { entry.gid.raw }.into(),
                is_roce_v2: entry.gid_type == GID_TYPE_ROCE_V2,
            })
        };
        Ok(entries.iter().filter(|it| it.port_num == u32::from(number)).filter_map(gid).collect())
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain holds this `Nic`, and so is gone.
        unsafe { (self.verbs.ibv_dealloc_pd)(self.domain.as_ptr()) };
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the domain is gone, and nothing else was made from the context.
        unsafe { (self.1.ibv_close_device)(self.0.as_ptr()) };
    }
}
