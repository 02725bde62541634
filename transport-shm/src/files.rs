//! Shareable buffers: each is sent to a peer once, and stays mapped there until it is freed here.

use std::{
    collections::{HashMap, HashSet},
    sync::atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc::WeakUnboundedSender, watch};
use transport_core::{Buffer, Bundle, DType, Region, Result, Tensor, transport::views_of_runs};

use crate::{
    message::{Files, Message, Outbox, Outgoing},
    segment,
};

/// The most that the small tensors beside shareable ones may add to a descriptor.
const MAX_INLINE: usize = 32 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) enum FileRun {
    /// A stretch of a shared file.
    Shared { file: u64, offset: usize, len: usize },
    /// The bytes themselves, of a tensor too [small](Buffer::SMALL) to have a file.
    Inline(Bytes),
}

/// Attached to a shareable buffer: the links on which it has been sent.
struct Shared {
    id: u64,
    links: Mutex<Vec<WeakUnboundedSender<Outgoing>>>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        for link in self.links.get_mut().iter().filter_map(WeakUnboundedSender::upgrade) {
            let _ = link.send((Message::Forget { file: self.id }, None));
        }
    }
}

/// Whether `region` is in shareable memory, but for some small tensors.
pub(crate) fn are_shareable(region: &Region) -> bool {
    let mut private = region.runs().filter(|run| run.buffer.shared_file().is_none());
    let inline = private.try_fold(0, |sum, run| {
        Some(sum + run.len).filter(|&sum| sum <= MAX_INLINE && run.buffer.len() <= Buffer::SMALL)
    });
    inline.is_some_and(|inline| inline < region.len())
}

/// Our files that the peer has been sent.
#[derive(Default)]
pub(crate) struct Sent(Mutex<HashSet<u64>>);

impl Sent {
    /// The runs of a [shareable](are_shareable) region. New files are sent through `outbox`.
    pub(crate) fn share(&self, region: &Region, outbox: &Outbox) -> Result<Vec<FileRun>> {
        let (mut runs, mut last, mut at) = (Vec::new(), None::<(&Buffer, u64)>, 0);
        for run in region.runs() {
            let (offset, len) = (run.offset, run.len);
            runs.push(match last.filter(|(buffer, _)| buffer.ptr_eq(run.buffer)) {
                Some((_, file)) => FileRun::Shared { file, offset, len },
                None if run.buffer.shared_file().is_some() => {
                    let file = last.insert((run.buffer, self.send(run.buffer, outbox)?)).1;
                    FileRun::Shared { file, offset, len }
                }
                None => {
                    let mut bytes = vec![0; len];
                    region.slice(at..at + len).copy_to(&mut bytes);
                    FileRun::Inline(bytes.into())
                }
            });
            at += len;
        }
        Ok(runs)
    }

    fn send(&self, buffer: &Buffer, outbox: &Outbox) -> Result<u64> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = || NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let shared = buffer.attachment(0, || Ok(Shared { id: id(), links: Mutex::default() }))?;
        if self.0.lock().insert(shared.id) {
            let _ = outbox
                .send((Message::File { file: shared.id }, Some(Files::Shared(buffer.clone()))));
            let mut links = shared.links.lock();
            links.retain(|link| link.upgrade().is_some_and(|link| !link.same_channel(outbox)));
            links.push(outbox.downgrade());
        }
        Ok(shared.id)
    }

    pub(crate) fn forget(&self, file: u64) {
        self.0.lock().remove(&file);
    }
}

/// The peer's files that are mapped here.
#[derive(Default)]
pub(crate) struct Mapped(watch::Sender<HashMap<u64, Result<Buffer>>>);

impl Mapped {
    pub(crate) fn insert(&self, file: u64, mapped: Result<Buffer>) {
        self.0.send_modify(|files| _ = files.insert(file, mapped));
    }

    pub(crate) fn remove(&self, file: u64) {
        self.0.send_modify(|files| _ = files.remove(&file));
    }

    /// A file travels apart from the descriptor that names it, and may come second.
    async fn get(&self, file: u64) -> Result<Buffer> {
        let mut files = self.0.subscribe();
        let files = files.wait_for(|files| files.contains_key(&file)).await;
        files.map_err(crate::broken)?[&file].clone()
    }

    /// The bytes of one run, as a buffer.
    pub(crate) async fn buffer(&self, run: &FileRun) -> Result<Buffer> {
        match *run {
            FileRun::Shared { file, offset, len } => {
                segment::part(&self.get(file).await?, offset..offset.saturating_add(len))
            }
            FileRun::Inline(ref bytes) => {
                let copy = Tensor::zeros(DType::U8, &[bytes.len()])?;
                copy.copy_from(bytes).map(|()| copy.buffer().clone())
            }
        }
    }

    /// The bytes of `runs`, as a region of this process.
    pub(crate) async fn region(&self, runs: &[FileRun]) -> Result<Region> {
        let mut tensors = Vec::new();
        for alike in runs.chunk_by(|a, b| a.kind().is_some() && a.kind() == b.kind()) {
            match alike[0].kind() {
                Some((file, len)) => {
                    let offsets = alike.iter().map(FileRun::offset);
                    tensors.extend(views_of_runs(&self.get(file).await?, len, offsets)?);
                }
                None => {
                    let bytes = self.buffer(&alike[0]).await?;
                    tensors.push(Tensor::from_buffer(bytes, DType::U8, &[alike[0].len()])?);
                }
            }
        }
        Region::source(Bundle::list(tensors))
    }
}

impl FileRun {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Shared { len, .. } => *len,
            Self::Inline(bytes) => bytes.len(),
        }
    }

    fn offset(&self) -> usize {
        if let Self::Shared { offset, .. } = *self { offset } else { 0 }
    }

    /// The file and the length.
    fn kind(&self) -> Option<(u64, usize)> {
        if let Self::Shared { file, len, .. } = *self { Some((file, len)) } else { None }
    }
}
