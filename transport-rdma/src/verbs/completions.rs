//! A completion queue, and waiting for it without polling.

use std::{
    ffi::CStr,
    io,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd},
    ptr::{NonNull, null_mut},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use tokio::io::{Interest, unix::AsyncFd};
use transport_core::{Error, Result};

use super::{
    Nic, done,
    inline::{ibv_poll_cq, ibv_req_notify_cq},
    made,
    sys::{
        ibv_wc_status::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR},
        *,
    },
};

pub(crate) struct CompletionQueue {
    pub(super) queue: NonNull<ibv_cq>,
    channel: Channel,
}

struct Channel(NonNull<ibv_comp_channel>, Arc<Nic>);

// SAFETY: libibverbs makes every call on a queue and its channel safe from any thread.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

/// A request that succeeded. For a receive, `len` and `immediate` say what came.
#[derive(Clone, Copy)]
pub(crate) struct Completion {
    pub(crate) id: u64,
    pub(crate) len: usize,
    pub(crate) immediate: u32,
}

impl CompletionQueue {
    /// `entries` must cover every request that can be outstanding: an overrun queue is lost.
    pub(crate) fn new(nic: &Arc<Nic>, entries: usize) -> io::Result<Arc<Self>> {
        let (verbs, context) = (nic.verbs, nic.context.0.as_ptr());
        // SAFETY: the context is open.
        let channel =
            Channel(made(unsafe { (verbs.ibv_create_comp_channel)(context) })?, nic.clone());
        rustix::io::ioctl_fionbio(&channel, true)?;
        // SAFETY: the channel is of the same context.
        let queue = made(unsafe {
            (verbs.ibv_create_cq)(
                context,
                entries as _,
                null_mut(),
                channel.0.as_ptr(),
                next_vector(nic),
            )
        })?;
        Ok(Arc::new(Self { queue, channel }))
    }

    /// What a card pins for such a queue.
    pub(crate) fn pinned_bytes(entries: usize) -> usize {
        (64 * (entries + 1).next_power_of_two()).max(4096)
    }

    pub(super) fn nic(&self) -> &Arc<Nic> {
        &self.channel.1
    }

    /// Takes some completions, and says whether there were any.
    ///
    /// # Errors
    /// `Unavailable` if a request has failed, which fails its queue pair. Those taken with it are
    /// not handed on: Soft-RoCE reports success for a READ that the failure cut short.
    pub(crate) fn poll(&self, mut handle: impl FnMut(Completion) -> Result<()>) -> Result<bool> {
        let mut room = [const { MaybeUninit::uninit() }; 16];
        let taken = self.take(&mut room)?;
        if taken.iter().any(|it| it.status != IBV_WC_SUCCESS) {
            return Err(self.failure(taken));
        }
        for taken in taken {
            let has_immediate = taken.wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
            handle(Completion {
                id: taken.wr_id,
                // Providers fill these in for receives only.
                len: if has_immediate { taken.byte_len as usize } else { 0 },
                immediate: match has_immediate {
                    // SAFETY: the flag says that this field is the valid one.
                    true => u32::from_be(unsafe { taken.__bindgen_anon_1.imm_data }),
                    false => 0,
                },
            })?;
        }
        Ok(!taken.is_empty())
    }

    fn take<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>]) -> Result<&'a [ibv_wc]> {
        // SAFETY: the call fills no more entries than there is room for, and says how many.
        unsafe {
            let count = ibv_poll_cq(self.queue.as_ptr(), room.len() as _, room.as_mut_ptr().cast());
            let count = usize::try_from(count).map_err(|_| self.failed("cannot poll it"))?;
            Ok(std::slice::from_raw_parts(room.as_ptr().cast(), count))
        }
    }

    /// What went wrong first may come behind the requests that were flushed because of it.
    fn failure(&self, taken: &[ibv_wc]) -> Error {
        let cause = |taken: &[ibv_wc]| {
            taken
                .iter()
                .map(|it| it.status)
                .find(|it| ![IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR].contains(it))
        };
        let (mut status, mut room) = (cause(taken), [const { MaybeUninit::uninit() }; 16]);
        while status.is_none()
            && let Ok(more @ [_, ..]) = self.take(&mut room)
        {
            status = cause(more);
        }
        let text = self.nic().verbs.ibv_wc_status_str;
        // SAFETY: there is a static text for every number.
        self.failed(
            unsafe { CStr::from_ptr(text(status.unwrap_or(IBV_WC_WR_FLUSH_ERR))) }
                .to_string_lossy(),
        )
    }

    fn failed(&self, why: impl std::fmt::Display) -> Error {
        Error::unavailable(format!("{}: {why}", self.nic().name))
    }

    /// Asks for one event: at the next message or failure, or with `sends_too` at any completion.
    /// Poll once more afterwards, as what came before raises none.
    pub(crate) fn arm(&self, sends_too: bool) -> Result<()> {
        // SAFETY: the queue is open.
        done(unsafe { ibv_req_notify_cq(self.queue.as_ptr(), (!sends_too).into()) })
            .map_err(|cause| self.failed(cause))
    }

    /// Awaits `handle` at once, and again after each event, until it fails.
    pub(crate) async fn on_events<F: Future<Output = Result<()>>>(
        &self,
        mut handle: impl FnMut() -> F,
    ) -> Error {
        let failed = |cause: io::Error| self.failed(cause);
        let work = async {
            // SAFETY: the descriptor is borrowed from the channel, so it stays open and the same.
            let events = unsafe {
                AsyncFd::register_with_interest(self.channel.as_fd(), Interest::READABLE)
            };
            let events = events.map_err(|cause| failed(cause.into()))?;
            loop {
                handle().await?;
                events.readable().await.map_err(failed)?.clear_ready();
                self.take_events().map_err(failed)?;
            }
        };
        let Err(error): Result<std::convert::Infallible> = work.await;
        error
    }

    fn take_events(&self) -> io::Result<()> {
        let (verbs, mut queue, mut context) = (self.nic().verbs, null_mut(), null_mut());
        // SAFETY: the channel has only our queue, whose destruction would block on an event that
        // was not acknowledged.
        unsafe {
            while (verbs.ibv_get_cq_event)(self.channel.0.as_ptr(), &mut queue, &mut context) == 0 {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
        }
        let cause = io::Error::last_os_error();
        if cause.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(cause) }
    }
}

/// Each vector interrupts another core. The workers of a host start from different ones.
fn next_vector(nic: &Nic) -> i32 {
    // SAFETY: the context is open.
    let vectors = unsafe { nic.context.0.as_ref() }.num_comp_vectors.max(1) as u32;
    (nic.queues_made.fetch_add(1, Relaxed).wrapping_add(std::process::id()) % vectors) as i32
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: queue pairs hold their completion queue, and so are gone.
        unsafe { (self.nic().verbs.ibv_destroy_cq)(self.queue.as_ptr()) };
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its queue is gone.
        unsafe { (self.1.verbs.ibv_destroy_comp_channel)(self.0.as_ptr()) };
    }
}
