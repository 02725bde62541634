//! Which parts of a transfer the transport takes as they are, and which are staged.

use super::steps::Transfer;
use crate::{
    DeviceType, Error, Region, Result,
    engine::connection::Side,
    protocol::{PARTS_IN_FLIGHT, Part, Progress},
    transport::MemoryManager,
};

/// The most runs of a destination that a prefetch exposes before its value is announced.
const MAX_PREFETCHED_RUNS: usize = 16;

impl Transfer<'_> {
    /// Decides on each stretch of `region`. With `only`, memory of any other type is staged.
    pub(super) async fn plan(
        &self,
        memory: &dyn MemoryManager,
        region: &Region,
        only: Option<&DeviceType>,
    ) -> Vec<Part> {
        let reaches = |device_type: &DeviceType| {
            only.is_none_or(|only| only == device_type) && self.path().reaches_type(device_type)
        };
        let (mut parts, mut at, on_host) = (Vec::<Part>::new(), 0, region.is_host());
        while at < region.len() {
            let rest = region.slice(at..region.len());
            let first = if on_host { None } else { rest.first_device() };
            let (device_type, len) = match first {
                Some((device, len)) => (device.device_type(), len),
                None => (&DeviceType::CPU, rest.len()),
            };
            let follows_staged = parts.last().is_some_and(|last| last.staged);
            // A little host memory shares a slot with its neighbour, and saves an exchange.
            let joins_slot = follows_staged
                && *device_type == DeviceType::CPU
                && len < self.engine().staging.slot();
            let staged = joins_slot
                || !reaches(device_type)
                || !self.admit(memory, device_type, &rest.slice(0..len)).await;
            match parts.last_mut().filter(|_| staged && follows_staged) {
                Some(last) => last.range.end += len,
                None => parts.push(Part { range: at..at + len, staged }),
            }
            at += len;
        }
        parts
    }

    /// Asks the backend, unless it has refused that type in this transfer, and lets both sides'
    /// routes know.
    async fn admit(
        &self,
        memory: &dyn MemoryManager,
        device_type: &DeviceType,
        stretch: &Region,
    ) -> bool {
        let before = self.admitted().get(device_type).copied();
        if before == Some(false) {
            return false;
        }
        let why = memory.admit(stretch).await.err();
        let (admitted, on_device) = (why.is_none(), *device_type != DeviceType::CPU);
        if on_device || !admitted {
            self.admitted().insert(device_type.clone(), admitted);
        }
        let changed = self.path().record(Side::Here, device_type, why.clone());
        // The peer may have refused this type by itself, so a device's is reported once in each transfer.
        if changed || !admitted || (on_device && before.is_none()) {
            let link = (self.connection().peer(), self.connection().epoch());
            let of = (&**self.path().transport(), device_type);
            self.engine().with(|machine| machine.report_admission(link, of, why.as_ref()));
        }
        admitted
    }

    /// The plan for moving bytes between `local` and what the peer has exposed, which is of type
    /// `theirs`. The error says that the peer has to stage that instead, and why, if its route
    /// should show a reason.
    pub(super) async fn plan_against(
        &self,
        memory: &dyn MemoryManager,
        (descriptor, theirs): (&[u8], &DeviceType),
        local: &Region,
    ) -> Result<Vec<Part>, Option<Error>> {
        let only = Some(theirs).filter(|_| !memory.mixes_types());
        let plan = self.plan(memory, local, only).await;
        if *theirs == DeviceType::CPU {
            return Ok(plan);
        }
        // The route already shows that two types do not mix.
        if only.is_some() && plan.iter().any(|part| part.staged) {
            return Err(None);
        }
        memory.admit_exposed(descriptor, local).await.map(|()| plan).map_err(|why| {
            self.path().record(Side::There, theirs, Some(why.clone()));
            Some(why)
        })
    }

    /// The most bytes that are staged at a time.
    pub(super) fn max_staged(&self, memory: &dyn MemoryManager) -> usize {
        self.engine().staging.slot().min(memory.max_staged().max(1))
    }
}

/// Cuts the memory of an exposing half into parts as they are needed. That walks every run, which
/// for a whole strided tensor would take seconds, and could not be cancelled.
pub struct Planner {
    parts: Box<dyn Iterator<Item = Part> + Send>,
    len: usize,
    is_light: bool,
}

impl Planner {
    pub fn new(region: &Region, plan: Vec<Part>, max_runs: usize) -> Self {
        let is_light = plan.iter().all(|part| !part.staged)
            && region.list_runs().nth(MAX_PREFETCHED_RUNS).is_none();
        let parts = cut(region, plan, (max_runs, usize::MAX)).map(|(part, _)| part);
        Self { parts: Box::new(parts), len: region.len(), is_light }
    }

    pub fn next_parts(&mut self, max_staged: usize) -> Progress<'static> {
        let parts = Vec::from_iter(self.parts.by_ref().take(PARTS_IN_FLIGHT));
        let is_last = parts.last().is_none_or(|last| last.range.end == self.len);
        Progress::Planned { parts, is_last, max_staged, is_light: self.is_light }
    }
}

/// Cuts each part of `plan` into as few pieces as the transport takes, or if it is staged, into
/// pieces of `max_staged` bytes.
pub fn cut(
    region: &Region,
    plan: Vec<Part>,
    (max_runs, max_staged): (usize, usize),
) -> impl Iterator<Item = (Part, Region)> + Send + use<> {
    let region = region.clone();
    plan.into_iter().flat_map(move |Part { range, staged }| {
        let whole = region.slice(range.clone());
        let pieces: Box<dyn Iterator<Item = _> + Send> = match staged {
            true => Box::new(whole.chunks(max_staged)),
            false => Box::new(whole.chunks_of_runs(max_runs)),
        };
        pieces.map(move |(at, piece)| {
            let start = range.start + at;
            (Part { range: start..start + piece.len(), staged }, piece)
        })
    })
}
