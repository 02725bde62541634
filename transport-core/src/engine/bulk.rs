//! How the two halves of a transfer work together, by notes that the protocol carries for them.
//!
//! One half exposes its memory, in parts if it has to stage, and the other moves the bytes. Which
//! is which follows from the link's [`Direction`]. A link with no bulk path carries the bytes in
//! the notes themselves.

use std::{
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use hashbrown::HashMap;
use rangemap::RangeSet;
use tokio::sync::{Mutex, mpsc};
use tokio_util::sync::CancellationToken;

use super::{
    Engine, Line,
    admission::{Part, Stretch, take_reason},
    note::Note,
    paths::{Path, Side},
    staging::Staged,
};
use crate::{
    Buffer, DeviceType, Error, Region, Result,
    protocol::{Id, PeerId, Work},
    transport::{Direction, MemoryManager, Pushed, cannot_map},
    value::codec,
};

/// Staged parts of one transfer in flight, so that copies overlap the wire.
const PARTS_IN_FLIGHT: usize = 4;
/// Without a bulk path: the bytes in a note, and the notes in flight. A small message waits behind
/// at most their product for each transfer.
const NOTE_BYTES: usize = 64 << 10;
const NOTES_IN_FLIGHT: usize = 8;
/// The most runs of a destination that is exposed ahead of its value.
const RUNS_AHEAD: usize = 16;

/// One half of a transfer.
pub(super) struct Half<'a> {
    pub(super) engine: &'a Arc<Engine>,
    pub(super) line: &'a Line,
    task: Id,
    sends: bool,
    stopped: &'a CancellationToken,
    /// With the answers that were read while waiting for another part's.
    notes: Mutex<(mpsc::Receiver<Bytes>, Answers)>,
    /// What the backend last said of each type of memory.
    pub(super) admitted: parking_lot::Mutex<HashMap<DeviceType, bool>>,
    path: AtomicUsize,
    /// As for [`Task::matched`](crate::protocol::Task::matched).
    matched: Option<CancellationToken>,
    /// Copies, and their bytes.
    staged: [AtomicU64; 2],
    /// The sender's, which may come before this half is done.
    checksum: OnceLock<u32>,
}

/// What the peer has done with an exposed part.
enum Answer {
    Moved,
    Refused(Option<Error>),
}

/// Each with its part's offset.
type Answers = Vec<(usize, Answer)>;

pub(super) fn device_type(name: &str) -> Result<DeviceType> {
    name.parse().map_err(|_| Error::protocol("a note names no device type"))
}

fn unexpected(note: &Note) -> Error {
    Error::protocol(format_args!("an unexpected note, {note:?}"))
}

impl<'a> Half<'a> {
    pub(super) fn new(
        engine: &'a Arc<Engine>,
        line: &'a Line,
        task: Id,
        sends: bool,
        (notes, matched): (mpsc::Receiver<Bytes>, Option<CancellationToken>),
        stopped: &'a CancellationToken,
    ) -> Self {
        // Nobody spins for a transfer's notes.
        line.arm();
        let notes = Mutex::new((notes, Vec::new()));
        let (admitted, path, staged, checksum) = Default::default();
        Self {
            engine,
            line,
            task,
            sends,
            stopped,
            notes,
            admitted,
            path,
            matched,
            staged,
            checksum,
        }
    }

    pub(super) fn peer(&self) -> PeerId {
        self.line.peer
    }

    pub(super) fn work(&self) -> Work {
        Work {
            transport: Some(self.path().transport.clone()),
            staging_copies: self.staged[0].load(Relaxed),
            staged_bytes: self.staged[1].load(Relaxed),
            ..Work::default()
        }
    }

    /// For a source, ends once it will not be read again; for a destination, once it is full.
    pub(super) async fn run(&self, region: Region) -> Result<()> {
        self.agree_on_path(|path| path.reaches(&region)).await?;
        match self.path().memory.as_deref() {
            None if self.sends => self.send_notes(region).await,
            None => self.take_notes(region).await,
            Some(memory) if self.sends == (memory.direction() == Direction::Pull) => {
                self.expose(memory, region).await
            }
            Some(memory) => self.drive(memory, region).await,
        }
    }

    pub(super) fn say(&self, note: &Note, tail: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let write = |bytes: &mut Vec<u8>| {
            codec::put(bytes, note);
            tail(bytes);
        };
        self.engine.with(|machine| match self.sends {
            true => machine.note_to_receiver(self.task, write),
            false => machine.note_to_sender(self.task, write),
        })
    }

    async fn hear(&self) -> Result<(Note, Bytes)> {
        self.next_note(&mut self.notes.lock().await.0).await
    }

    /// The next note that is about moving the bytes.
    async fn next_note(&self, notes: &mut mpsc::Receiver<Bytes>) -> Result<(Note, Bytes)> {
        loop {
            if let Some(note) = self.sort_note(notes).await? {
                return Ok(note);
            }
        }
    }

    /// Waits for a note. A checksum may come at any time, and is kept for later.
    async fn sort_note(&self, notes: &mut mpsc::Receiver<Bytes>) -> Result<Option<(Note, Bytes)>> {
        let bytes = notes.recv().await;
        let bytes = bytes.ok_or_else(|| Error::unavailable("the transfer was stopped"))?;
        let mut tail = &*bytes;
        match codec::take(&mut tail)? {
            Note::Checksum(sum) => _ = self.checksum.set(sum),
            note => return Ok(Some((note, bytes.slice(bytes.len() - tail.len()..)))),
        }
        Ok(None)
    }

    /// For a receiving half that has all its bytes: the checksum of the source.
    pub(super) async fn hear_checksum(&self) -> Result<u32> {
        loop {
            if let Some(&sum) = self.checksum.get() {
                return Ok(sum);
            }
            if let Some((note, _)) = self.sort_note(&mut self.notes.lock().await.0).await? {
                return Err(unexpected(&note));
            }
        }
    }

    pub(super) fn path(&self) -> &'a Path {
        &self.line.paths.all()[self.path.load(Relaxed)]
    }

    /// Where there is a choice, takes the best path that reaches the memory on both sides.
    async fn agree_on_path(&self, reaches: impl Fn(&Path) -> bool) -> Result<()> {
        let ours: Vec<_> = self.line.paths.all().iter().map(reaches).collect();
        if ours.len() > 1 {
            self.say(&Note::Reaches(ours.clone()), |_| {})?;
            let theirs = match self.hear().await?.0 {
                Note::Reaches(theirs) => theirs,
                note => return Err(unexpected(&note)),
            };
            let both = ours.iter().zip(theirs).position(|(&here, there)| here && there);
            self.path.store(both.unwrap_or(0), Relaxed);
        }
        Ok(())
    }

    /// The memory that the transport is to use for `part`.
    async fn stand_in(
        &self,
        (part, staged): (Region, bool),
        exposing: bool,
    ) -> Result<(Region, Option<Staged<'a>>)> {
        if !staged {
            return Ok((part, None));
        }
        self.staged[0].fetch_add(1, Relaxed);
        self.staged[1].fetch_add(part.len() as u64, Relaxed);
        let staged =
            self.engine.stage(part, (&self.line.paths.share, exposing), self.stopped).await?;
        Ok((staged.host()?, Some(staged)))
    }

    async fn unstage(&self, staged: Option<Staged<'_>>) -> Result<()> {
        match staged {
            Some(staged) => self.engine.unstage(staged).await,
            None => Ok(()),
        }
    }

    async fn expose(&self, memory: &dyn MemoryManager, region: Region) -> Result<()> {
        let (mut plan, refused) = (self.plan(memory, &region, None).await?, &Default::default());
        // The value may never come, so nothing that others could be waiting for is held until it has.
        if let Some(matched) = &self.matched
            && (plan.iter().any(|it| it.staged) || region.list_runs().nth(RUNS_AHEAD).is_some())
        {
            matched.cancelled().await;
        }
        // The peer cannot refuse host memory, so there are two rounds at the most.
        while !plan.is_empty() {
            let expose_part = |part| self.expose_part(memory, part, refused);
            let parts = stream::iter(self.parts(&region, plan)).map(Ok);
            parts.try_for_each_concurrent(PARTS_IN_FLIGHT, expose_part).await?;
            plan = std::mem::take(&mut refused.lock());
        }
        if self.sends { Ok(()) } else { self.say(&Note::Arrived, |_| {}) }
    }

    async fn expose_part(
        &self,
        memory: &dyn MemoryManager,
        (offset, part, staged): Part,
        refused: &parking_lot::Mutex<Vec<Stretch>>,
    ) -> Result<()> {
        let (part, staged) = self.stand_in((part, staged), true).await?;
        let device = if part.is_host() { None } else { part.first_device() };
        let (len, on) = (part.len(), device.map(|(device, _)| device.device_type().clone()));
        let mut exposure = memory.expose(part).await?;
        let note = Note::Exposed { offset, len, device_type: on.as_ref().map(|it| it.to_string()) };
        self.say(&note, |tail| tail.extend(exposure.descriptor()))?;
        let answer = tokio::select! {
            biased;
            answer = self.await_answer(offset) => answer?,
            filled = async { exposure.filled().await }, if !self.sends => filled.map(|()| Answer::Moved)?,
        };
        if self.sends && matches!(answer, Answer::Moved) {
            exposure.pulled()?;
        }
        drop(exposure);
        if let Answer::Refused(why) = answer {
            let on = on.ok_or_else(|| unexpected(&Note::Refused { offset }))?;
            why.map(|why| self.path().record(Side::Here, &on, Some(why)));
            refused.lock().push(Stretch { range: offset..offset + len, staged: true });
        }
        self.unstage(staged).await
    }

    async fn await_answer(&self, part: usize) -> Result<Answer> {
        loop {
            let (notes, answers) = &mut *self.notes.lock().await;
            if let Some(at) = answers.iter().position(|(offset, _)| *offset == part) {
                return Ok(answers.swap_remove(at).1);
            }
            let room = answers.len() < PARTS_IN_FLIGHT;
            match self.next_note(notes).await? {
                (Note::Pulled { offset }, _) if room && self.sends => {
                    answers.push((offset, Answer::Moved))
                }
                (Note::Refused { offset }, why) if room => {
                    answers.push((offset, Answer::Refused(take_reason(&why)?)))
                }
                (note, _) => return Err(unexpected(&note)),
            }
            if let Some((_, answer)) = answers.pop_if(|(offset, _)| *offset == part) {
                return Ok(answer);
            }
        }
    }

    async fn drive(&self, memory: &dyn MemoryManager, region: Region) -> Result<()> {
        let (region, lent) = (&region, &AtomicBool::new(false));
        let next_part = |mut covered: RangeSet<usize>| async move {
            while covered.gaps(&(0..region.len())).next().is_some() {
                let (note, descriptor) = self.hear().await?;
                let Note::Exposed { offset, len: len @ 1.., device_type: ref on } = note else {
                    return Err(unexpected(&note));
                };
                let range = offset..offset.saturating_add(len);
                if range.end > region.len() || covered.overlaps(&range) {
                    return Err(unexpected(&note));
                }
                let theirs = on.as_deref().map_or(Ok(DeviceType::CPU), device_type)?;
                let (exposed, local) =
                    ((offset, &*descriptor, &theirs), region.slice(range.clone()));
                if let Some(plan) = self.plan_against(memory, exposed, &local).await? {
                    covered.insert(range.clone());
                    return Ok(Some(((range, descriptor, plan), covered)));
                }
            }
            Ok(None)
        };
        let move_part = |(range, descriptor, plan): (Range<usize>, Bytes, _)| async move {
            let descriptor = &*descriptor;
            let move_piece = |(offset, piece, staged): Part| async move {
                let (piece, staged) = self.stand_in((piece, staged), false).await?;
                if !self.sends {
                    memory.pull(descriptor, offset, piece).await?;
                } else if memory.push(descriptor, offset, piece, staged.is_none()).await?
                    == Pushed::Lent
                {
                    lent.store(true, Relaxed);
                }
                self.unstage(staged).await
            };
            let pieces = stream::iter(self.parts(&region.slice(range.clone()), plan)).map(Ok);
            pieces.try_for_each_concurrent(PARTS_IN_FLIGHT, move_piece).await?;
            if self.sends {
                Ok(())
            } else {
                self.say(&Note::Pulled { offset: range.start }, |_| {})
            }
        };
        stream::try_unfold(RangeSet::new(), next_part)
            .try_for_each_concurrent(PARTS_IN_FLIGHT, move_part)
            .await?;
        if !lent.load(Relaxed) {
            return Ok(());
        }
        match self.hear().await?.0 {
            Note::Arrived => Ok(()),
            note => Err(unexpected(&note)),
        }
    }

    /// The receiving half of a mapped receive.
    pub(super) async fn map(&self, lens: &[usize]) -> Result<Vec<Buffer>> {
        self.agree_on_path(|_| true).await?;
        let memory = self.path().memory.as_deref().filter(|it| it.direction() == Direction::Pull);
        let memory = memory.ok_or_else(cannot_map)?;
        match self.hear().await? {
            (Note::Exposed { offset: 0, len, device_type: None }, descriptor)
                if len == lens.iter().fold(0usize, |sum, len| sum.saturating_add(*len)) =>
            {
                let buffers = memory.map(&descriptor, lens).await?;
                self.say(&Note::Pulled { offset: 0 }, |_| {}).map(|()| buffers)
            }
            _ => Err(cannot_map()),
        }
    }

    /// Sends the bytes in notes. A staging slot is taken only once there is credit, and so is never
    /// held while waiting for the peer.
    async fn send_notes(&self, region: Region) -> Result<()> {
        let pieces = region.chunks(NOTE_BYTES.min(self.engine.staging.slot));
        for (number, (_, piece)) in pieces.enumerate() {
            if number >= NOTES_IN_FLIGHT {
                match self.hear().await?.0 {
                    Note::More => {}
                    note => return Err(unexpected(&note)),
                }
            }
            let on_device = !piece.is_host();
            let (piece, staged) = self.stand_in((piece, on_device), false).await?;
            self.say(&Note::Bytes, |tail| {
                let start = tail.len();
                tail.resize(start + piece.len(), 0);
                piece.copy_to(&mut tail[start..]);
            })?;
            self.unstage(staged).await?;
        }
        Ok(())
    }

    async fn take_notes(&self, mut region: Region) -> Result<()> {
        while !region.is_empty() {
            let bytes = match self.hear().await? {
                (Note::Bytes, bytes) if (1..=region.len()).contains(&bytes.len()) => bytes,
                (note, _) => return Err(unexpected(&note)),
            };
            self.say(&Note::More, |_| {})?;
            for (at, piece) in region.slice(0..bytes.len()).chunks(self.engine.staging.slot) {
                let on_device = !piece.is_host();
                let (piece, staged) = self.stand_in((piece, on_device), false).await?;
                piece.copy_from(&bytes[at..at + piece.len()]);
                self.unstage(staged).await?;
            }
            region = region.slice(bytes.len()..region.len());
        }
        Ok(())
    }
}
