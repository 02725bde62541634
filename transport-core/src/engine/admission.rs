//! Which stretches of a transfer the transport takes as they are, and which are staged.

use std::ops::Range;

use super::{
    bulk::{Half, device_type},
    note::Note,
    paths::{Paths, Side},
};
use crate::{
    DeviceType, Error, Region, Result, protocol::Status, transport::MemoryManager, value::codec,
};

/// Some bytes of a region. Unless they are staged, they lie on one device.
pub(super) struct Stretch {
    pub(super) range: Range<usize>,
    pub(super) staged: bool,
}

/// A piece of a region, its offset there, and whether it is staged.
pub(super) type Part = (usize, Region, bool);

/// Appends why memory was refused, if it was, to a note.
pub(super) fn put_reason(tail: &mut Vec<u8>, why: Option<&Error>) {
    codec::put(tail, &why.map(Status::from));
}

pub(super) fn take_reason(mut tail: &[u8]) -> Result<Option<Error>> {
    let why: Option<Status<'_>> = codec::take(&mut tail)?;
    Ok(why.map(|why| why.into_error().context("at the peer")))
}

/// The tail of a `ToLink`.
fn put_admission(tail: &mut Vec<u8>, transport: &str, of: &DeviceType, why: Option<&Error>) {
    codec::put(tail, &(transport, of.as_str()));
    put_reason(tail, why);
}

impl Paths {
    /// Records what the peer's backend has said of its memory: a transport, a device type, and why
    /// that was refused, if it was.
    pub(super) fn hear_admission(&self, mut note: &[u8]) -> Result<()> {
        let (transport, name): (&str, &str) = codec::take(&mut note)?;
        let (device_type, why) = (device_type(name)?, take_reason(note)?);
        let path = self.all().iter().find(|path| *path.transport == *transport);
        path.map(|path| path.record(Side::There, &device_type, why));
        Ok(())
    }
}

impl Half<'_> {
    /// Decides on each stretch of `region`. With `only`, memory of any other type is staged.
    pub(super) async fn plan(
        &self,
        memory: &dyn MemoryManager,
        region: &Region,
        only: Option<&DeviceType>,
    ) -> Result<Vec<Stretch>> {
        let reaches = |device_type: &DeviceType| {
            only.is_none_or(|only| only == device_type) && self.path().reaches_type(device_type)
        };
        let (mut stretches, mut at, on_host) = (Vec::<Stretch>::new(), 0, region.is_host());
        while at < region.len() {
            let rest = region.slice(at..region.len());
            let first = if on_host { None } else { rest.first_device() };
            let (device_type, len) = match first {
                Some((device, len)) => (device.device_type(), len),
                None => (&DeviceType::CPU, rest.len()),
            };
            let follows_staged = stretches.last().is_some_and(|last| last.staged);
            // A little host memory shares a slot with its neighbour, and saves an exchange.
            let tags_along =
                follows_staged && *device_type == DeviceType::CPU && len < self.engine.staging.slot;
            let staged = tags_along
                || !reaches(device_type)
                || !self.admit(memory, device_type, &rest.slice(0..len)).await?;
            match stretches.last_mut().filter(|_| staged && follows_staged) {
                Some(last) => last.range.end += len,
                None => stretches.push(Stretch { range: at..at + len, staged }),
            }
            at += len;
        }
        Ok(stretches)
    }

    /// Asks the backend, unless it has refused that type in this transfer, and lets both sides'
    /// routes know.
    async fn admit(
        &self,
        memory: &dyn MemoryManager,
        device_type: &DeviceType,
        stretch: &Region,
    ) -> Result<bool> {
        let before = self.admitted.lock().get(device_type).copied();
        if before == Some(false) {
            return Ok(false);
        }
        let why = memory.admit(stretch).await.err();
        let (admitted, on_device) = (why.is_none(), *device_type != DeviceType::CPU);
        if on_device || !admitted {
            self.admitted.lock().insert(device_type.clone(), admitted);
        }
        let news = self.path().record(Side::Here, device_type, why.clone());
        // The peer may have refused this type by itself, so a device's is said once in each transfer.
        if news || !admitted || (on_device && before.is_none()) {
            let note = |tail: &mut Vec<u8>| {
                put_admission(tail, &self.path().transport, device_type, why.as_ref());
            };
            self.engine.with(|it| it.note_to_link((self.line.peer, self.line.epoch), note))?;
        }
        Ok(admitted)
    }

    /// The plan for moving bytes between `local` and what the peer has exposed, which is of type
    /// `theirs`. If the peer has to stage that instead, it is told so, and there is no plan.
    pub(super) async fn plan_against(
        &self,
        memory: &dyn MemoryManager,
        (offset, descriptor, theirs): (usize, &[u8], &DeviceType),
        local: &Region,
    ) -> Result<Option<Vec<Stretch>>> {
        let only = Some(theirs).filter(|_| !memory.mixes_types());
        let plan = self.plan(memory, local, only).await?;
        if *theirs == DeviceType::CPU {
            return Ok(Some(plan));
        }
        // The route needs no telling that two types do not mix.
        let mut why = None;
        if only.is_none() || plan.iter().all(|stretch| !stretch.staged) {
            why = memory.admit_exposed(descriptor, local).await.err();
            if why.is_none() {
                return Ok(Some(plan));
            }
            self.path().record(Side::There, theirs, why.clone());
        }
        self.say(&Note::Refused { offset }, |tail| put_reason(tail, why.as_ref())).map(|()| None)
    }

    /// `region` in as few pieces as the transport takes, and in pieces that fit a slot where it is
    /// staged.
    pub(super) fn parts(
        &self,
        region: &Region,
        plan: Vec<Stretch>,
    ) -> impl Iterator<Item = Part> + Send + use<> {
        let memory = self.path().memory.as_ref();
        let (max_runs, max_staged) =
            memory.map_or((usize::MAX, usize::MAX), |it| (it.max_runs(), it.max_staged()));
        let (region, slot) = (region.clone(), self.engine.staging.slot.min(max_staged.max(1)));
        plan.into_iter().flat_map(move |Stretch { range, staged }| {
            let stretch = region.slice(range.clone());
            let pieces: Box<dyn Iterator<Item = _> + Send> = match staged {
                true => Box::new(stretch.chunks(slot)),
                false => Box::new(stretch.chunks_of_runs(max_runs)),
            };
            pieces.map(move |(at, piece)| (range.start + at, piece, staged))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Code;

    #[test]
    fn refusals_and_admissions_keep_their_bytes_on_the_wire() {
        let error = Error::new(Code::Aborted, "no").with_remedy("go");
        for (why, reason) in [(None, &b"\x00"[..]), (Some(&error), b"\x01\x0a\x00\x02no\x02go")] {
            let (mut refusal, mut admission) = (Vec::new(), Vec::new());
            put_reason(&mut refusal, why);
            put_admission(&mut admission, "tcp", &DeviceType::CPU, why);
            assert_eq!(refusal, reason);
            assert_eq!(admission, [b"\x03tcp\x03CPU", reason].concat());
            assert_eq!(take_reason(reason).unwrap().map(|it| it.code()), why.map(Error::code));
        }
    }
}
