//! A reliable connection.

use std::{
    io,
    mem::zeroed,
    ptr::{NonNull, null_mut},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use transport_core::{Code, Error, Result, transport::Direction};

use super::{
    CompletionQueue, Gid, Nic, Request, Segment, done,
    inline::{ibv_post_recv, ibv_post_send},
    is_lasting, made,
    sys::{ibv_qp_attr_mask as Mask, *},
};

/// **Dropping it is the fence**: afterwards the card touches no memory on its behalf.
pub(crate) struct QueuePair {
    pair: NonNull<ibv_qp>,
    completions: Arc<CompletionQueue>,
    pub(crate) id: QueueId,
    pub(crate) capacity: Capacity,
}

// SAFETY: it may be used and destroyed on any thread.
unsafe impl Send for QueuePair {}

/// What the other end needs in order to connect. The first sequence number is random, and only
/// told through the handshake, so nobody else's packets fit in.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct QueueId {
    number: u32,
    first_packet: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub(crate) sends: usize,
    pub(crate) receives: usize,
    pub(crate) segments: usize,
    pub(crate) inline_bytes: usize,
}

impl Capacity {
    /// What a card pins for such a pair. These are mlx5's sizes: each request has room for a bind.
    pub(crate) fn pinned_bytes(self) -> usize {
        let request = (192 + (16 * self.segments).max(self.inline_bytes + 4)).next_multiple_of(64);
        let rings = [self.sends * request, self.receives * 16].map(usize::next_power_of_two);
        (rings[0] + rings[1]).next_multiple_of(4096)
    }
}

/// The attributes of the path from a port here to one of the peer's.
#[derive(Clone, Debug)]
pub(crate) struct Path {
    pub(crate) port: u8,
    /// Ours and theirs, where packets need a route header.
    pub(crate) gids: Option<[Gid; 2]>,
    pub(crate) remote_lid: u16,
    pub(crate) mtu: u32,
    pub(crate) max_reads: u8,
    pub(crate) pkey_index: u16,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) timeout: u8,
    pub(crate) retry_count: u8,
}

impl QueuePair {
    /// A pair that takes receives, but is not connected. The peer may read or write
    /// through it, as the directions in `target_of` need.
    pub(crate) fn new(
        completions: &Arc<CompletionQueue>,
        capacity: Capacity,
        path: &Path,
        target_of: &[Direction],
    ) -> io::Result<Self> {
        let mut this = Self::create(completions, capacity)?;
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        this.modify(ibv_qp_state::IBV_QPS_INIT, mask, |it| {
            (it.pkey_index, it.port_num) = (path.pkey_index, path.port);
            it.qp_access_flags = target_of.iter().fold(0, |flags, direction| {
                flags
                    | match direction {
                        Direction::Pull => ibv_access_flags::IBV_ACCESS_REMOTE_READ.0,
                        Direction::Push => ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0,
                    }
            });
        })?;
        Ok(this)
    }

    /// Refuses a device that can never have one.
    pub(crate) fn check_support(nic: &Arc<Nic>) -> Result<()> {
        let refuse = |why: &str, remedy| {
            let error = Error::new(Code::FailedPrecondition, format!("{} {why}", nic.name));
            Err(error.with_remedy(remedy))
        };
        if nic.is_iwarp {
            return refuse("is an iWARP device", "set the card to RoCE v2, if it has that");
        }
        let least = Capacity { sends: 1, receives: 1, segments: 1, inline_bytes: 0 };
        match CompletionQueue::new(nic, 2).and_then(|queue| Self::create(&queue, least)) {
            Err(cause) if is_lasting(&cause) => refuse(
                &format!("has no reliable-connected queue pairs ({cause})"),
                "on such a card, as on AWS EFA, use `ucx` or `tcp`",
            ),
            // A shortage may pass, and connecting reports it.
            _ => Ok(()),
        }
    }

    fn create(completions: &Arc<CompletionQueue>, mut capacity: Capacity) -> io::Result<Self> {
        let first_packet = getrandom::u32().map_err(|cause| io::Error::other(cause.to_string()))?;
        let nic = completions.nic();
        let create = |capacity: Capacity| {
            let cap = ibv_qp_cap {
                max_send_wr: capacity.sends as u32,
                max_recv_wr: capacity.receives as u32,
                max_send_sge: capacity.segments as u32,
                max_recv_sge: 1,
                max_inline_data: capacity.inline_bytes as u32,
            };
            let (queue, qp_type) = (completions.queue.as_ptr(), ibv_qp_type::IBV_QPT_RC);
            // SAFETY: zeros are valid attributes, and the queue is of the domain's context.
            made(unsafe {
                let mut wanted =
                    ibv_qp_init_attr { send_cq: queue, recv_cq: queue, cap, qp_type, ..zeroed() };
                (nic.verbs.ibv_create_qp)(nic.domain.as_ptr(), &mut wanted)
            })
        };
        // No query tells how much a card can inline. Intel's and Broadcom's take 96 bytes.
        let mut pair = create(capacity);
        for less in [96, 0] {
            if pair.is_err() && less < capacity.inline_bytes {
                capacity.inline_bytes = less;
                pair = create(capacity);
            }
        }
        let pair = pair?;
        // SAFETY: the pair has just been made.
        let number = unsafe { pair.as_ref() }.qp_num;
        let id = QueueId { number, first_packet: first_packet >> 8 };
        Ok(Self { pair, completions: completions.clone(), id, capacity })
    }

    /// On Ethernet this blocks while the kernel resolves the neighbour.
    pub(crate) fn connect(&mut self, path: &Path, peer: QueueId) -> io::Result<()> {
        let mask = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.modify(ibv_qp_state::IBV_QPS_RTR, mask, |it| {
            (it.dest_qp_num, it.rq_psn) = (peer.number, peer.first_packet);
            (it.path_mtu, it.max_dest_rd_atomic) = ((path.mtu / 128).ilog2(), path.max_reads);
            // 0.64 ms.
            it.min_rnr_timer = 12;
            let address = &mut it.ah_attr;
            (address.dlid, address.sl) = (path.remote_lid, path.service_level);
            address.port_num = path.port;
            if let Some([ours, theirs]) = path.gids {
                (address.is_global, address.grh.hop_limit) = (1, 255);
                (address.grh.sgid_index, address.grh.dgid.raw) =
                    (ours.index, theirs.address.octets());
                address.grh.traffic_class = path.traffic_class;
            }
        })?;
        let mask = Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        let first_packet = self.id.first_packet;
        self.modify(ibv_qp_state::IBV_QPS_RTS, mask, |it| {
            (it.timeout, it.retry_cnt) = (path.timeout, path.retry_count);
            (it.sq_psn, it.max_rd_atomic) = (first_packet, path.max_reads);
            // Without limit: a peer that is slow to post receives is not a dead one.
            it.rnr_retry = 7;
        })
    }

    /// Has the card give up all its requests, and answer the peer's no more.
    pub(crate) fn fail(&mut self) {
        // Only a card that is gone refuses this.
        let _ = self.modify(ibv_qp_state::IBV_QPS_ERR, Mask(0), |_| {});
    }

    fn modify(
        &mut self,
        qp_state: ibv_qp_state::Type,
        mask: Mask,
        set: impl FnOnce(&mut ibv_qp_attr),
    ) -> io::Result<()> {
        // SAFETY: zeros are valid attributes.
        let mut attributes = ibv_qp_attr { qp_state, ..unsafe { zeroed() } };
        set(&mut attributes);
        let (verbs, mask) = (self.completions.nic().verbs, (mask | Mask::IBV_QP_STATE).0);
        // SAFETY: the pair is open.
        done(unsafe { (verbs.ibv_modify_qp)(self.pair.as_ptr(), &mut attributes, mask as _) })
    }

    /// Posts `batch` with one doorbell. Only its last request completes, as `id`, and so tells of
    /// all. After an error the first few may be running, so drop the pair.
    ///
    /// # Safety
    /// Until that completion, or until the pair is dropped, the memory, registrations and windows
    /// that the requests name must live, and the card must be free to use them as they say.
    pub(crate) unsafe fn post(&mut self, batch: &mut [Request], id: u64) -> Result<()> {
        let mut next = null_mut::<ibv_send_wr>();
        for Request { raw, segments } in batch.iter_mut().rev() {
            (raw.sg_list, raw.num_sge) = segment_list(segments);
            (raw.wr_id, raw.next) = (id, next);
            if next.is_null() {
                raw.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            next = raw;
        }
        // SAFETY: the list lives for the call, and the caller vouches for what it names.
        self.posted(unsafe { ibv_post_send(self.pair.as_ptr(), next, &mut null_mut()) })?;
        for bind in batch.iter().filter(|it| it.raw.opcode == ibv_wr_opcode::IBV_WR_BIND_MW) {
            // SAFETY: the opcode says which field is set, and the window lives. Providers name it
            // by this key in the next bind, but leave it to us to keep that current.
            unsafe {
                let binding = bind.raw.__bindgen_anon_2.bind_mw;
                (*binding.mw).rkey = binding.rkey;
            }
        }
        Ok(())
    }

    /// Posts a receive for a message with no bytes.
    pub(crate) fn post_signal_receive(&mut self, id: u64) -> Result<()> {
        // SAFETY: it names no memory.
        unsafe { self.post_receive(&mut [], id) }
    }

    /// Posts a receive.
    ///
    /// # Safety
    /// Until it completes, or the pair is dropped, `room` must live, and be the card's to write.
    pub(crate) unsafe fn post_receive(&mut self, room: &mut [Segment], id: u64) -> Result<()> {
        let (sg_list, num_sge) = segment_list(room);
        let mut request = ibv_recv_wr { wr_id: id, next: null_mut(), sg_list, num_sge };
        // SAFETY: the request lives for the call, and the caller vouches for what it names.
        self.posted(unsafe { ibv_post_recv(self.pair.as_ptr(), &mut request, &mut null_mut()) })
    }

    fn posted(&self, status: i32) -> Result<()> {
        let name = &self.completions.nic().name;
        done(status).map_err(|cause| Error::unavailable(format!("cannot post to {name}: {cause}")))
    }
}

/// Intel's provider reads the first segment unless the list is null, whatever its length.
fn segment_list(segments: &mut [Segment]) -> (*mut Segment, i32) {
    (if segments.is_empty() { null_mut() } else { segments.as_mut_ptr() }, segments.len() as _)
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.fail();
        // SAFETY: the pair is ours, and we take no asynchronous events that this could wait for.
        unsafe { (self.completions.nic().verbs.ibv_destroy_qp)(self.pair.as_ptr()) };
    }
}
