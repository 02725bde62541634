//! Work requests for a send queue.

use smallvec::SmallVec;

use super::sys::{ibv_send_flags as Flags, ibv_wr_opcode::*, *};

pub(crate) type Segment = ibv_sge;

// The header gives these no names.
pub(super) type Binding = ibv_send_wr__bindgen_ty_4__bindgen_ty_1;
type Remote = ibv_send_wr__bindgen_ty_2__bindgen_ty_1;

pub(crate) struct Request {
    pub(super) raw: ibv_send_wr,
    pub(crate) segments: SmallVec<[Segment; 1]>,
}

// SAFETY: its pointers are only followed while it is posted, which is unsafe itself.
unsafe impl Send for Request {}

impl Request {
    fn new(opcode: ibv_wr_opcode::Type) -> Self {
        // SAFETY: zeros are a valid request.
        let raw = ibv_send_wr { opcode, ..unsafe { std::mem::zeroed() } };
        Self { raw, segments: SmallVec::new() }
    }

    /// A WRITE to the peer's memory or a READ from it, to which segments are then added.
    pub(crate) fn transfer(writes: bool, remote_addr: u64, rkey: u32) -> Self {
        let mut request = Self::new(if writes { IBV_WR_RDMA_WRITE } else { IBV_WR_RDMA_READ });
        request.raw.wr.rdma = Remote { remote_addr, rkey };
        request
    }

    /// A SEND that wakes the peer, with this immediate and any segments that are added.
    pub(crate) fn message(immediate: u32) -> Self {
        let mut request = Self::new(IBV_WR_SEND_WITH_IMM);
        request.set_immediate(immediate);
        request
    }

    pub(super) fn bind(binding: Binding) -> Self {
        let mut request = Self::new(IBV_WR_BIND_MW);
        request.raw.__bindgen_anon_2.bind_mw = binding;
        request
    }

    pub(super) fn invalidate(key: u32) -> Self {
        let mut request = Self::new(IBV_WR_LOCAL_INV);
        request.raw.__bindgen_anon_1.invalidate_rkey = key;
        request
    }

    /// Has a WRITE or a SEND complete a receive of the peer's, with this immediate.
    pub(crate) fn set_immediate(&mut self, immediate: u32) {
        if self.raw.opcode == IBV_WR_RDMA_WRITE {
            self.raw.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
        }
        self.raw.__bindgen_anon_1.imm_data = immediate.to_be();
        self.raw.send_flags |= Flags::IBV_SEND_SOLICITED.0;
    }

    /// Has it wait for the READs before it, which it could otherwise overtake.
    pub(crate) fn after_reads(mut self) -> Self {
        self.raw.send_flags |= Flags::IBV_SEND_FENCE.0;
        self
    }

    /// Has its bytes copied into the queue, which saves the card a fetch.
    pub(crate) fn inline(&mut self) {
        self.raw.send_flags |= Flags::IBV_SEND_INLINE.0;
    }

    pub(crate) fn bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.length as usize).sum()
    }
}
