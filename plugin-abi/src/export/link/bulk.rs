//! The bulk path of an exported link. Each operation is a task, which posts events.

use std::{
    ffi::c_void,
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};
use transport_core::{
    Error, Region, Result,
    transport::{Exposure, MemoryManager, Pushed},
};

use super::{EventQueue, Exported, exported, on};
use crate::{
    abi::*,
    marshal::{catching, panicked},
};

type Source = Mutex<Box<dyn Exposure>>;

/// Dropping this ends the operation.
pub(super) struct Operation {
    _released: DropGuard,
    /// An exposed source, which its task owns.
    source: Arc<Mutex<Weak<Source>>>,
}

/// What an operation's task works with.
struct Work {
    memory: Arc<dyn MemoryManager>,
    queue: Arc<EventQueue>,
    op: u64,
    source: Arc<Mutex<Weak<Source>>>,
}

impl Work {
    fn post(&self, kind: u32, bytes: &[u8]) {
        self.queue.post(kind, self.op, Ok(bytes.to_vec()));
    }
}

impl Exported {
    fn memory(&self) -> Result<&Arc<dyn MemoryManager>> {
        self.memory.as_ref().ok_or_else(|| Error::invalid("the link has no bulk path"))
    }

    /// Starts an operation. `work` runs until it ends or is released, and posts its own success.
    ///
    /// # Safety
    /// `region` and its memory must be valid until the operation is reported as released.
    unsafe fn begin<F: Future<Output = Result<()>> + Send>(
        &self,
        op: u64,
        region: *const tl_region,
        work: impl FnOnce(Work, Region) -> F + Send + 'static,
    ) -> Result<()> {
        let (memory, queue) = (self.memory()?.clone(), self.queue.clone());
        // SAFETY: the caller's promise.
        let (value, writable) =
            unsafe { (self.instance.value(&*region)?, (*region).writable != 0) };
        // SAFETY: the host keeps its claim until `TL_EVENT_RELEASED` or `close`, which both wait for
        // the fence.
        let (region, recall) = unsafe { Region::lend(value, writable) };
        let (released, source) = (CancellationToken::new(), Arc::<Mutex<_>>::default());
        let operation =
            Operation { _released: released.clone().drop_guard(), source: source.clone() };
        self.operations.lock().insert(op, operation);
        let task = async move {
            // Dropping the work runs the transport's code too, so that is inside the catch.
            let work = work(Work { memory, queue: queue.clone(), op, source }, region);
            match AssertUnwindSafe(released.run_until_cancelled(work)).catch_unwind().await {
                Ok(Some(Err(error))) => queue.post(TL_EVENT_DONE, op, Err(error)),
                Ok(_) => {}
                Err(panic) => queue.fail(panicked(panic)),
            }
            released.cancelled().await;
            recall.await;
            queue.post(TL_EVENT_RELEASED, op, Ok(Vec::new()));
        };
        self.tasks.spawn_on(task, &self.bulk);
        Ok(())
    }
}

pub(super) unsafe extern "C" fn register_buffer(
    link: *mut c_void,
    buffer: *const tl_buffer,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: the host passes an open link and valid pointers.
    unsafe {
        on(link, error, |it| {
            let _context = it.bulk.enter();
            it.memory()?.register(&it.instance.buffer(&*buffer)?).map(|()| TL_OK)
        })
    }
}

pub(super) unsafe extern "C" fn admit(
    link: *mut c_void,
    op: u64,
    descriptor: *const tl_bytes,
    region: *const tl_region,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: the descriptor is null, or valid during the call.
    let descriptor = unsafe { descriptor.as_ref().map(|it| it.get().to_vec()) };
    let work = move |work: Work, region: Region| async move {
        match descriptor {
            Some(descriptor) => work.memory.admit_exposed(&descriptor, &region).await?,
            None => work.memory.admit(&region).await?,
        }
        work.post(TL_EVENT_DONE, &[]);
        Ok(())
    };
    // SAFETY: the host passes an open link and valid pointers, and keeps the region.
    unsafe { on(link, error, |it| it.begin(op, region, work).map(|()| TL_OK)) }
}

pub(super) unsafe extern "C" fn expose(
    link: *mut c_void,
    op: u64,
    region: *const tl_region,
    _: *mut tl_bytes,
    error: *mut tl_text,
) -> tl_status {
    let work = |work: Work, region: Region| async move {
        let (is_destination, mut exposure) =
            (region.is_writable(), work.memory.expose(region).await?);
        if is_destination {
            work.post(TL_EVENT_EXPOSED, exposure.descriptor());
            exposure.filled().await?;
            work.post(TL_EVENT_DONE, &[]);
            return std::future::pending().await;
        }
        let source = Arc::new(Mutex::new(exposure));
        *work.source.lock() = Arc::downgrade(&source);
        work.post(TL_EVENT_EXPOSED, source.lock().descriptor());
        std::future::pending().await
    };
    // SAFETY: as in `admit`.
    unsafe { on(link, error, |it| it.begin(op, region, work).map(|()| TL_AGAIN)) }
}

pub(super) unsafe extern "C" fn pulled(
    link: *mut c_void,
    op: u64,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: the host passes an open link and a buffer.
    unsafe {
        on(link, error, |it| {
            let source = it.operations.lock().get(&op).and_then(|it| it.source.lock().upgrade());
            let source = source.ok_or_else(|| Error::unavailable("the source is not exposed"))?;
            let _context = it.bulk.enter();
            let verdict = catching(|| source.lock().pulled()).unwrap_or_else(|panic| {
                it.queue.fail(panic.clone());
                Err(Error::unavailable(panic.message()))
            });
            verdict.map(|()| TL_OK)
        })
    }
}

pub(super) unsafe extern "C" fn transfer(
    link: *mut c_void,
    op: u64,
    descriptor: tl_bytes,
    offset: u64,
    region: *const tl_region,
    may_lend: u32,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: the descriptor is valid during the call.
    let (descriptor, offset) = (unsafe { descriptor.get() }.to_vec(), offset as usize);
    let work = move |work: Work, region: Region| async move {
        let pushed = match region.is_writable() {
            true => work.memory.pull(&descriptor, offset, region).await.map(|()| Pushed::Copied)?,
            false => work.memory.push(&descriptor, offset, region, may_lend != 0).await?,
        };
        work.post(if pushed == Pushed::Lent { TL_EVENT_LENT } else { TL_EVENT_DONE }, &[]);
        Ok(())
    };
    // SAFETY: as in `admit`.
    unsafe { on(link, error, |it| it.begin(op, region, work).map(|()| TL_OK)) }
}

pub(super) unsafe extern "C" fn recall(link: *mut c_void) {
    // SAFETY: the host passes an open link.
    let it = unsafe { exported(link) };
    if let Some(memory) = &it.memory
        && let Err(panic) = catching(|| it.bulk.block_on(memory.recall()))
    {
        it.queue.fail(panic);
    }
}

pub(super) unsafe extern "C" fn release(link: *mut c_void, op: u64) -> tl_status {
    // SAFETY: the host passes an open link.
    let operation = unsafe { exported(link) }.operations.lock().remove(&op);
    operation.map_or(TL_OK, |_| TL_AGAIN)
}
