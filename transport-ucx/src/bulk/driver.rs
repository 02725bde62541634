//! The task that drives the bulk worker: it keeps a window of pieces on offer, and receives the peer's.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{mpsc, oneshot},
    task::yield_now,
    time::sleep_until,
};
use transport_core::{
    Code, Error, Region, Result,
    transport::{Chunk, Inbound, Landing},
};

use super::{
    Refusals, Ticket,
    cuts::{Cuts, Walk},
};
use crate::{
    broken,
    shared_worker::SharedWorker,
    ucp::{Memory, Offer, Registrar, Worker},
};

/// Transfers take turns by the piece. A cancel waits for no more than the window.
const MAX_PIECE: usize = 2 << 20;
const WINDOW_BYTES: usize = 16 << 20;
const WINDOW_PIECES: usize = 64;
/// How long the reads of a cancelled receive may stall, before the worker is closed to end them.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the task works between yields.
const YIELD_EVERY: Duration = Duration::from_micros(500);

pub(super) enum Command {
    Push(u64, Job),
    /// The push with this number was dropped.
    Abandon(u64),
    /// This destination is wanted back.
    Revoke(Ticket),
}

/// One push.
pub(super) struct Job {
    ticket: Ticket,
    /// Where `src` starts in the destination.
    offset: usize,
    src: Region,
    /// Those of the source, and those of the destination.
    cuts: [Walk; 2],
    offered: usize,
    missing: usize,
    done: oneshot::Sender<Result<()>>,
}

impl Job {
    pub(super) fn new(
        ticket: Ticket,
        offset: usize,
        src: Region,
        cuts: [Cuts; 2],
        done: oneshot::Sender<Result<()>>,
    ) -> Self {
        let (missing, cuts) = (src.len(), cuts.map(Cuts::walk));
        Self { ticket, offset, src, cuts, offered: 0, missing, done }
    }

    /// Offers the next piece, and returns its length. The header is a [`Chunk`], and then whether
    /// the piece can be read where it lies.
    fn offer(
        &mut self,
        worker: &mut Worker,
        tag: u64,
        registrar: Option<&Registrar>,
        reads: bool,
    ) -> Result<usize> {
        let (at, [ours, theirs]) = (self.offered, &mut self.cuts);
        let room = ours.room(at).min(theirs.room(self.offset + at));
        let piece = self.src.slice(at..at + room.min(MAX_PIECE).min(self.src.len() - at));
        let chunk = Chunk::new(&self.ticket, self.offset + at, piece.len())?.encode();
        let (direct, mut sent) = match Memory::source(&piece, registrar, reads) {
            Ok(direct) => (direct, Err(cannot_reach())),
            Err(error) => (None, Err(error)),
        };
        // Memory that the worker refuses, as a read-only mapping on a fabric, can still be packed.
        let packed = std::iter::once_with(|| Memory::packed(&piece)).flatten();
        for memory in direct.into_iter().chain(packed) {
            let header = [&chunk[..], &[memory.is_direct().into()]].concat();
            sent = worker.send_piece(tag, header, memory);
            if sent.is_ok() {
                self.offered += piece.len();
                break;
            }
        }
        // Packing asks nothing of the memory, so if that has failed too, the link is broken.
        sent.map(|()| piece.len())
            .map_err(|error| if piece.is_host() { broken(error.message()) } else { error })
    }
}

fn cannot_reach() -> Error {
    Error::new(Code::Internal, "UCX was given memory that it cannot reach")
}

struct Incoming {
    ticket: Ticket,
    direct: bool,
    /// `None` once revoked.
    landing: Option<Landing>,
    deadline: Option<Instant>,
}

pub(super) struct Driver {
    inbound: Inbound,
    refusals: Refusals,
    reads: bool,
    registrar: Option<Arc<Registrar>>,
    jobs: HashMap<u64, Job>,
    /// The jobs that have more to offer.
    turns: VecDeque<u64>,
    next_tag: u64,
    /// By the tag of its request: the job and the length of each piece on offer.
    outgoing: HashMap<u64, (u64, usize)>,
    outgoing_bytes: usize,
    incoming: HashMap<u64, Incoming>,
}

impl Driver {
    pub(super) fn new(
        inbound: Inbound,
        refusals: Refusals,
        reads: bool,
        registrar: Option<Arc<Registrar>>,
    ) -> Self {
        let (jobs, turns, next_tag, outgoing, outgoing_bytes, incoming) = Default::default();
        Self {
            inbound,
            refusals,
            reads,
            registrar,
            jobs,
            turns,
            next_tag,
            outgoing,
            outgoing_bytes,
            incoming,
        }
    }

    /// Ends when the link has broken. Dropping `shared_worker` then fences whatever is left.
    pub(super) async fn run(
        mut self,
        shared_worker: SharedWorker,
        mut commands: mpsc::UnboundedReceiver<Command>,
        spin: Duration,
    ) -> Result<Infallible> {
        let (mut watch, mut command) = (shared_worker.watch(), None);
        let (mut last_yield, mut last_work) = (Instant::now(), Instant::now());
        loop {
            let (armed, now) = {
                let (worker, mut worked) = (&mut *shared_worker.lock()?, false);
                while let Some(command) = command.take().or_else(|| commands.try_recv().ok()) {
                    self.handle(worker, command);
                    worked = true;
                }
                worked |= self.step(worker)?;
                let now = Instant::now();
                if worked {
                    last_work = now;
                    watch.note_progress();
                }
                // The next fragment of a piece that is coming in is never far behind.
                let spins = worked || !self.incoming.is_empty() && now - last_work < spin;
                ((!spins).then(|| worker.arm()).transpose()?, now)
            };
            let deadline = self.incoming.values().filter_map(|piece| piece.deadline).min();
            if deadline.is_some_and(|deadline| deadline <= now) {
                return Err(Error::unavailable("it was closed to end a cancelled receive"));
            }
            match armed {
                None if now - last_yield < YIELD_EVERY => continue,
                None => yield_now().await,
                Some(armed) => tokio::select! {
                    biased;
                    Some(next) = commands.recv() => command = Some(next),
                    woken = watch.wait(armed) => woken?,
                    () = sleep_until(deadline.unwrap_or(now).into()), if deadline.is_some() => {}
                },
            }
            last_yield = Instant::now();
        }
    }

    fn handle(&mut self, worker: &mut Worker, command: Command) {
        match command {
            Command::Push(_, job) if job.missing == 0 => _ = job.done.send(Ok(())),
            Command::Push(id, job) => {
                self.jobs.insert(id, job);
                self.turns.push_back(id);
            }
            Command::Abandon(id) => {
                self.jobs.remove(&id);
                self.turns.retain(|&other| other != id);
                let pieces = self.outgoing.iter().filter(|(_, (job, _))| *job == id);
                pieces.for_each(|(&tag, _)| worker.revoke(tag));
            }
            Command::Revoke(ticket) => {
                for (&tag, piece) in self.incoming.iter_mut().filter(|(_, it)| it.ticket == ticket)
                {
                    worker.revoke(tag);
                    piece.landing = None;
                    piece.deadline = piece.direct.then(|| Instant::now() + DRAIN_TIMEOUT);
                }
            }
        }
    }

    /// Says whether anything happened.
    fn step(&mut self, worker: &mut Worker) -> Result<bool> {
        let (mut worked, mut failure) = (worker.progress(), Ok(()));
        worker.check()?;
        worker.reap(|tag, outcome| {
            worked = true;
            match outcome {
                Ok(()) => self.complete(tag),
                Err(error) => failure = Err(error),
            }
        });
        failure?;
        while let Some(offer) = worker.next_offer() {
            self.land(worker, offer)?;
            worked = true;
        }
        while self.outgoing.len() < WINDOW_PIECES
            && self.outgoing_bytes < WINDOW_BYTES
            && let Some(id) = self.turns.pop_front()
        {
            self.offer(worker, id);
            worked = true;
        }
        Ok(worked)
    }

    fn offer(&mut self, worker: &mut Worker, id: u64) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        self.next_tag += 1;
        match job.offer(worker, self.next_tag, self.registrar.as_deref(), self.reads) {
            Ok(len) => {
                self.outgoing.insert(self.next_tag, (id, len));
                self.outgoing_bytes += len;
                if job.offered < job.src.len() {
                    self.turns.push_back(id);
                }
            }
            Err(error) => _ = self.jobs.remove(&id).map(|job| job.done.send(Err(error))),
        }
    }

    fn land(&mut self, worker: &mut Worker, offer: Offer) -> Result<()> {
        let (ticket, landing, memory) = match self.place(&offer) {
            Ok(Some(place)) => place,
            nowhere => {
                worker.decline(offer);
                return nowhere.map(drop);
            }
        };
        self.next_tag += 1;
        let (direct, landing) = (memory.is_direct(), Some(landing));
        self.incoming.insert(self.next_tag, Incoming { ticket, direct, landing, deadline: None });
        worker.accept(offer, self.next_tag, memory)
    }

    /// Where a piece goes, unless its transfer is over or has to fail.
    fn place(&self, offer: &Offer) -> Result<Option<(Ticket, Landing, Memory)>> {
        let malformed = || Error::protocol("a malformed piece");
        let Some((&chunk, &[readable])) = offer.header.split_first_chunk() else {
            return Err(malformed());
        };
        let (ticket, chunk) = (*chunk.first_chunk().ok_or_else(malformed)?, Chunk::decode(chunk)?);
        // The sender's window can run ahead of our reaping, but not by more than itself.
        if chunk.size() != offer.len || self.incoming.len() >= 2 * WINDOW_PIECES {
            return Err(malformed());
        }
        let Some(landing) = self.inbound.land(chunk)? else { return Ok(None) };
        let region = landing.region();
        let direct = self.reads && readable == 1 || !region.is_host();
        let memory = match direct.then(|| Memory::destination(region, self.registrar.as_deref())) {
            Some(Err(error)) if !region.is_host() => {
                self.refusals.report(ticket, error);
                return Ok(None);
            }
            tried => tried.and_then(Result::ok).flatten(),
        };
        let memory = memory.or_else(|| Memory::packed(region)).ok_or_else(malformed)?;
        Ok(Some((ticket, landing, memory)))
    }

    fn complete(&mut self, tag: u64) {
        if let Some((id, len)) = self.outgoing.remove(&tag) {
            self.outgoing_bytes -= len;
            let Some(job) = self.jobs.get_mut(&id) else { return };
            job.missing -= len;
            if job.missing == 0 {
                self.jobs.remove(&id).map(|job| job.done.send(Ok(())));
            }
        } else if let Some(piece) = self.incoming.remove(&tag) {
            piece.landing.into_iter().for_each(Landing::finish);
            // A link that is only slow is not worth closing.
            let waiting = self.incoming.values_mut().filter_map(|it| it.deadline.as_mut());
            waiting.for_each(|deadline| *deadline = Instant::now() + DRAIN_TIMEOUT);
        }
    }
}
