//! The bulk path: chunks, pushed over whichever lane is free.
//!
//! A chunk that has been started is always finished, or the lane would lose its framing. If its
//! transfer is cancelled, the writer pads it with zeros and the reader skips it, so neither holds
//! the memory for as long as the peer may stall.

use std::{
    future::poll_fn,
    io,
    sync::Arc,
    task::{Context, Poll},
};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::{JoinSet, yield_now},
};
use tokio_util::sync::CancellationToken;
use transport_core::{
    Error, Region, Result, async_trait,
    transport::{Chunk, Direction, Exposure, Inbound, MemoryManager, Pushed, offer_core},
};

use crate::{broken, splice::SplicedPages};

/// Transfers take turns by the chunk, so a small one waits behind no more than this.
const MAX_CHUNK: usize = 4 << 20;
const MIN_CHUNK: usize = 256 << 10;
/// Shorter runs are packed into a buffer first: the kernel spends more on each than a copy does.
const PACK_BELOW: usize = 512;
const PACK_BYTES: usize = 128 << 10;
/// Lending pays from these sizes on, of the whole push and of its runs.
const LEND_FROM: usize = 512 << 10;
const LEND_RUNS_FROM: usize = 4096;

/// The writing half of a lane.
pub(crate) trait Sink: Send + 'static {
    fn poll_bytes(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[u8],
        more: bool,
    ) -> Poll<io::Result<usize>>;

    /// Takes some of a host region. With `lend`, it may keep reading those pages afterwards.
    fn poll_region(
        &mut self,
        cx: &mut Context<'_>,
        src: &Region,
        lend: bool,
    ) -> Poll<io::Result<usize>>;

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    fn can_lend(&self) -> bool {
        false
    }

    /// Its record of spliced pages, if they may have to be recalled.
    fn spliced(&self) -> Option<Arc<SplicedPages>> {
        None
    }
}

/// The reading half of a lane.
pub(crate) trait Source: Send + 'static {
    fn poll_bytes(&mut self, cx: &mut Context<'_>, bytes: &mut [u8]) -> Poll<io::Result<usize>>;

    /// Fills some of a host destination.
    fn poll_region(&mut self, cx: &mut Context<'_>, dst: &Region) -> Poll<io::Result<usize>>;
}

pub(crate) type LaneEnds = (Box<dyn Sink>, Box<dyn Source>);

pub(crate) struct Lanes {
    inbound: Inbound,
    idle: Arc<Mutex<Vec<Box<dyn Sink>>>>,
    /// One permit for each idle sink. It is fair, and closed once a lane has broken.
    turns: Arc<Semaphore>,
    count: usize,
    can_lend: bool,
    spliced: Vec<Arc<SplicedPages>>,
    closed: CancellationToken,
}

impl Lanes {
    /// Call this in the context of the bulk runtime.
    pub(crate) fn start(lane_ends: Vec<LaneEnds>) -> Arc<Self> {
        let (inbound, closed) = (Inbound::default(), CancellationToken::new());
        let (sinks, sources): (Vec<_>, Vec<_>) = lane_ends.into_iter().unzip();
        for mut source in sources {
            let inbound = inbound.clone();
            tokio::spawn(closed.clone().run_until_cancelled_owned(async move {
                let Err(error) = read_chunks(&mut *source, &inbound).await;
                inbound.fail(error);
            }));
        }
        let (count, can_lend) = (sinks.len(), sinks.iter().any(|sink| sink.can_lend()));
        let turns = Arc::new(Semaphore::new(count));
        Arc::new(Self {
            inbound,
            spliced: sinks.iter().filter_map(|sink| sink.spliced()).collect(),
            idle: Arc::new(Mutex::new(sinks)),
            turns,
            count,
            can_lend,
            closed,
        })
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

#[async_trait]
impl MemoryManager for Lanes {
    fn direction(&self) -> Direction {
        Direction::Push
    }

    async fn failure(&self) -> Error {
        self.inbound.failure().await
    }

    async fn recall(&self) {
        let recalls =
            self.spliced.iter().cloned().map(|spliced| async move { spliced.recall().await });
        JoinSet::from_iter(recalls).join_all().await;
    }

    async fn expose(&self, region: Region) -> Result<Box<dyn Exposure>> {
        self.inbound.expose(region)
    }

    async fn push(
        &self,
        descriptor: &[u8],
        offset: usize,
        src: Region,
        may_lend: bool,
    ) -> Result<Pushed> {
        let lend = may_lend
            && self.can_lend
            && src.len() >= LEND_FROM
            && src.mean_run_len() >= LEND_RUNS_FROM;
        let step = src.len().div_ceil(self.count).clamp(MIN_CHUNK, MAX_CHUNK);
        let mut writers = Writers(JoinSet::new());
        for (at, chunk) in src.chunks(step) {
            let header = Chunk::new(descriptor, offset + at, chunk.len())?;
            let turn = self
                .turns
                .clone()
                .acquire_owned()
                .await
                .map_err(|_| broken("a lane has failed"))?;
            let lane = Lane { sink: self.idle.lock().pop(), idle: self.idle.clone(), turn };
            writers.0.spawn(
                self.closed.clone().run_until_cancelled_owned(lane.write(header, chunk, lend)),
            );
            while let Some(done) = writers.0.try_join_next() {
                flatten(done)?;
            }
        }
        while let Some(done) = writers.0.join_next().await {
            flatten(done)?;
        }
        Ok(if lend { Pushed::Lent } else { Pushed::Copied })
    }
}

/// The tasks that write a push's chunks. They finish them even if the push is dropped.
struct Writers(JoinSet<Option<Result<()>>>);

impl Drop for Writers {
    fn drop(&mut self) {
        self.0.detach_all();
    }
}

fn flatten(done: Result<Option<Result<()>>, tokio::task::JoinError>) -> Result<()> {
    done.map_err(broken)?.unwrap_or_else(|| Err(broken("the link closed")))
}

/// A sink, taken for one chunk.
struct Lane {
    sink: Option<Box<dyn Sink>>,
    idle: Arc<Mutex<Vec<Box<dyn Sink>>>>,
    turn: OwnedSemaphorePermit,
}

impl Lane {
    async fn write(mut self, header: Chunk, src: Region, lend: bool) -> Result<()> {
        let mut sink = self.sink.take().ok_or_else(|| broken("a lane has failed"))?;
        match write_chunk(&mut *sink, header, src, lend).await {
            Ok(read) => {
                self.idle.lock().push(sink);
                read.map_err(|cause| Error::io("cannot read the value", cause))
            }
            Err(cause) => {
                self.turn.semaphore().close();
                Err(broken(cause))
            }
        }
    }
}

/// Whether the error came from an imported tensor's memory, and not from the lane.
fn is_bad_memory(cause: &io::Error) -> bool {
    cause.raw_os_error() == Some(libc::EFAULT)
}

/// Refuses the zero that means a closed stream.
fn progress(len: usize) -> io::Result<usize> {
    if len == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(len) }
}

/// The outer error is the lane's, and the inner one the source's.
async fn write_chunk(
    sink: &mut dyn Sink,
    header: Chunk,
    src: Region,
    lend: bool,
) -> io::Result<io::Result<()>> {
    let (head, cancelled) = (header.encode(), src.cancelled());
    let (mut head, mut sent) = (&head[..], 0);
    // This owns `src`, so that a cancel lets go of it at once.
    let write = async {
        let src = src;
        write_all(sink, &mut head, true).await?;
        if src.mean_run_len() < PACK_BELOW {
            let mut packed = vec![0; PACK_BYTES.min(src.len())];
            for (_, piece) in src.chunks(PACK_BYTES) {
                piece.copy_to(&mut packed[..piece.len()]);
                let (start, end) = (sent, sent + piece.len());
                while sent < end {
                    let bytes = &packed[sent - start..piece.len()];
                    sent += progress(poll_fn(|cx| sink.poll_bytes(cx, bytes, false)).await?)?;
                }
                yield_now().await;
            }
        }
        while sent < src.len() {
            let rest = src.slice(sent..src.len());
            sent += progress(poll_fn(|cx| sink.poll_region(cx, &rest, lend)).await?)?;
            offer_core();
        }
        io::Result::Ok(())
    };
    let read = tokio::select! {
        biased;
        () = cancelled => Ok(()),
        written = write => match written {
            Err(cause) if !is_bad_memory(&cause) => return Err(cause),
            read => read,
        },
    };
    if head.len() < Chunk::HEADER {
        write_all(sink, &mut head, true).await?;
        while sent < header.size() {
            static ZEROS: [u8; 16 << 10] = [0; 16 << 10];
            let len = ZEROS.len().min(header.size() - sent);
            write_all(sink, &mut &ZEROS[..len], false).await?;
            sent += len;
        }
    }
    poll_fn(|cx| sink.poll_flush(cx)).await.map(|()| read)
}

async fn write_all(sink: &mut dyn Sink, bytes: &mut &[u8], more: bool) -> io::Result<()> {
    while !bytes.is_empty() {
        *bytes = &bytes[progress(poll_fn(|cx| sink.poll_bytes(cx, bytes, more)).await?)?..];
    }
    Ok(())
}

async fn read_chunks(
    source: &mut dyn Source,
    inbound: &Inbound,
) -> Result<std::convert::Infallible> {
    loop {
        let (mut head, mut filled) = ([0; Chunk::HEADER], 0);
        while filled < head.len() {
            let read = poll_fn(|cx| source.poll_bytes(cx, &mut head[filled..])).await;
            filled += read.and_then(progress).map_err(broken)?;
        }
        let (chunk, mut landed) = (Chunk::decode(head)?, 0);
        if let Some(landing) = inbound.land(chunk).map_err(broken)? {
            let read = tokio::select! {
                biased;
                () = landing.region().cancelled() => None,
                read = read_region(source, landing.region(), &mut landed) => Some(read),
            };
            match read {
                Some(Ok(())) => landing.finish(),
                Some(Err(cause)) if is_bad_memory(&cause) => {
                    landing.fail(Error::io("cannot write to `out`", cause))
                }
                Some(Err(cause)) => return Err(broken(cause)),
                None => {}
            }
        }
        let mut skipped = vec![0; PACK_BYTES.min(chunk.size() - landed)];
        while landed < chunk.size() {
            let room = &mut skipped[..PACK_BYTES.min(chunk.size() - landed)];
            landed += poll_fn(|cx| source.poll_bytes(cx, room))
                .await
                .and_then(progress)
                .map_err(broken)?;
        }
        yield_now().await;
    }
}

async fn read_region(source: &mut dyn Source, dst: &Region, landed: &mut usize) -> io::Result<()> {
    let mut packed = vec![0; if dst.mean_run_len() < PACK_BELOW { PACK_BYTES } else { 0 }];
    while *landed < dst.len() {
        let rest = dst.slice(*landed..dst.len());
        if packed.is_empty() {
            *landed += progress(poll_fn(|cx| source.poll_region(cx, &rest)).await?)?;
        } else {
            let room = &mut packed[..PACK_BYTES.min(rest.len())];
            let len = progress(poll_fn(|cx| source.poll_bytes(cx, room)).await?)?;
            rest.slice(0..len).copy_from(&room[..len]);
            *landed += len;
            yield_now().await;
        }
        offer_core();
    }
    Ok(())
}
