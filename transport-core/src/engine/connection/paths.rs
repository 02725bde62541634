//! The transports that are connected to one peer, and which of them an edge uses.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use hashbrown::HashMap;
use parking_lot::Mutex;

use crate::{
    Code, DeviceType, Error, Region, Result, Route,
    engine::transfer::Quota,
    protocol::{BulkPath, Capabilities, Choice},
    transport::{Direction, Link, MemoryManager, cannot_reach},
};

/// One end of a link.
#[derive(Clone, Copy)]
pub enum Side {
    Here,
    There,
}

/// For each type of accelerator that one side has, whether a transport reaches it.
pub type Reach = HashMap<DeviceType, Result<()>>;

/// A peer chooses the names of its device types, so it could name any number.
const MAX_REFUSALS: usize = 64;

/// One connected transport.
pub struct Path {
    transport: Arc<str>,
    link: Arc<dyn Link>,
    memory: Option<Arc<dyn MemoryManager>>,
    /// By [`Side`].
    reach: [Reach; 2],
    /// By [`Side`] and type: why the latest memory was refused, if it was.
    refusals: Mutex<[HashMap<DeviceType, Error>; 2]>,
    logged: AtomicBool,
}

/// What a link with this bulk path can do.
pub fn capabilities(memory: Option<&dyn MemoryManager>) -> Capabilities {
    memory.map_or(Capabilities::FRAMES_ONLY, |memory| Capabilities {
        bulk_path: match memory.direction() {
            Direction::Pull => BulkPath::Pull,
            Direction::Push => BulkPath::Push,
        },
        exposes_ahead: memory.exposes_ahead(),
        mixes_types: memory.mixes_types(),
    })
}

impl Path {
    pub fn new(transport: &str, link: Arc<dyn Link>, mut reach: [Reach; 2]) -> Self {
        let (memory, before) = (link.memory(), reach.clone());
        for (side, other) in reach.iter_mut().zip(before.iter().rev()) {
            for (device_type, reached) in side.iter_mut().filter(|(_, it)| it.is_ok()) {
                let paired = other.get(device_type).is_some_and(Result::is_ok);
                *reached = match &memory {
                    None => Err(cannot_reach(device_type)),
                    Some(memory) if !memory.mixes_types() && !paired => Err(unmixed()),
                    Some(_) => Ok(()),
                };
            }
        }
        let (refusals, logged) = Default::default();
        Self { transport: transport.into(), link, memory, reach, refusals, logged }
    }

    pub fn transport(&self) -> &Arc<str> {
        &self.transport
    }

    pub fn link(&self) -> &Arc<dyn Link> {
        &self.link
    }

    pub fn memory(&self) -> Option<&dyn MemoryManager> {
        self.memory.as_deref()
    }

    pub fn capabilities(&self) -> Capabilities {
        capabilities(self.memory())
    }

    fn check_type(&self, side: Side, device_type: &DeviceType) -> Result<()> {
        match self.reach[side as usize].get(device_type) {
            Some(reached) => reached.clone(),
            None if *device_type == DeviceType::CPU => Ok(()),
            None => Err(cannot_reach(device_type)),
        }
    }

    /// Whether it reaches this side's memory of that type.
    pub fn reaches_type(&self, device_type: &DeviceType) -> bool {
        *device_type == DeviceType::CPU
            || self.reach[Side::Here as usize].get(device_type).is_some_and(Result::is_ok)
    }

    pub fn reaches(&self, region: &Region) -> bool {
        region.is_host()
            || region.parts().all(|(it, _)| self.reaches_type(it.device().device_type()))
    }

    fn check_edge(&self, [here, there]: &[DeviceType; 2]) -> Result<()> {
        self.check_type(Side::Here, here).and(self.check_type(Side::There, there))
    }

    /// Keeps what became of the latest memory of a type, and says whether that is a change.
    pub fn record(&self, side: Side, device_type: &DeviceType, why: Option<Error>) -> bool {
        if let Some(why) = why.as_ref().filter(|_| !self.logged.swap(true, Relaxed)) {
            let (transport, reason, remedy) = (&*self.transport, why.message(), why.remedy());
            tracing::warn!(target: "tensorlane", transport, reason, remedy, "staging refused memory");
        }
        let refusals = &mut self.refusals.lock()[side as usize];
        match why {
            Some(_) if refusals.len() >= MAX_REFUSALS => false,
            Some(why) => refusals.insert(device_type.clone(), why).is_none(),
            None => !refusals.is_empty() && refusals.remove(device_type).is_some(),
        }
    }

    /// Why an edge that uses this path stages, if it does.
    fn staging_reason(&self, ends: &[DeviceType; 2]) -> Option<Error> {
        let mixes = self.memory.as_ref().is_none_or(|memory| memory.mixes_types());
        let refusals = self.refusals.lock();
        let refused = refusals.iter().zip(ends).find_map(|(refusals, end)| refusals.get(end));
        let apart = || (!mixes && ends[0] != ends[1]).then(unmixed);
        self.check_edge(ends).err().or_else(apart).or(refused.cloned())
    }
}

fn unmixed() -> Error {
    let why = "it moves device memory directly only between two devices of one type";
    Error::new(Code::FailedPrecondition, why)
}

/// The best transport that connected, which carries the frames, and after it those that reach
/// devices which no better one does.
pub struct Paths {
    connected: Vec<Path>,
    /// Why each other transport is not connected.
    rejected: Vec<(String, Error)>,
    /// As [`Choice::missed`].
    missed: Vec<(Arc<str>, bool)>,
    /// This peer's share of the staging ring.
    share: Quota,
}

impl Paths {
    pub fn new(share: Quota) -> Self {
        Self { connected: Vec::new(), rejected: Vec::new(), missed: Vec::new(), share }
    }

    pub fn push(&mut self, path: Path) {
        self.connected.push(path);
    }

    /// This transport is not connected, for this reason.
    pub fn reject(&mut self, transport: &str, why: Error) {
        self.rejected.push((transport.to_owned(), why));
    }

    pub fn rejected(&self) -> &[(String, Error)] {
        &self.rejected
    }

    /// This transport would have been used if it worked.
    pub fn miss(&mut self, transport: &str, may_pass: bool) {
        self.missed.push((transport.into(), may_pass));
    }

    pub fn share(&self) -> &Quota {
        &self.share
    }

    /// Keeps what the peer's end of `transport` has said of its memory of a type.
    pub fn record_peers_admission(&self, transport: &str, of: &DeviceType, refusal: Option<Error>) {
        let path = self.connected.iter().find(|path| *path.transport == *transport);
        path.map(|path| path.record(Side::There, of, refusal));
    }

    pub fn all(&self) -> &[Path] {
        &self.connected
    }

    pub fn choice(&self) -> Choice {
        let connected = self.connected.iter().map(|path| path.transport.clone()).collect();
        Choice { connected, missed: self.missed.clone() }
    }

    /// The best path that reaches, on both sides, all that `reach` does.
    pub fn covering(&self, reach: &[Reach; 2]) -> Option<&Path> {
        self.connected.iter().find(|path| {
            [Side::Here, Side::There].into_iter().all(|side| {
                let mut reached = reach[side as usize].iter().filter(|(_, it)| it.is_ok());
                reached.all(|(device_type, _)| path.check_type(side, device_type).is_ok())
            })
        })
    }

    /// The route between host memories, and that for each type of accelerator that both sides have.
    pub fn routes_by_type(&self) -> Vec<(DeviceType, Route)> {
        let mut types = vec![DeviceType::CPU];
        for [here, there] in self.connected.iter().map(|path| &path.reach) {
            let new = here.keys().filter(|it| there.contains_key(*it) && !types.contains(it));
            types.extend(Vec::from_iter(new.cloned()));
        }
        types.into_iter().map(|it| (it.clone(), self.route(&[it.clone(), it]))).collect()
    }

    /// The route of an edge from a type here to a type there. There must be a path.
    pub fn route(&self, ends: &[DeviceType; 2]) -> Route {
        let direct = self.connected.iter().find(|path| path.check_edge(ends).is_ok());
        let chosen = direct.unwrap_or(&self.connected[0]);
        let others = self.connected.iter().filter(|path| path.transport != chosen.transport);
        let others = others.map(|path| {
            let why = path.check_edge(ends).err().unwrap_or_else(|| outranked_by(chosen));
            (path.transport.to_string(), why)
        });
        let staging_reason = chosen.staging_reason(ends);
        Route {
            transport: chosen.transport.to_string(),
            detail: chosen.link.detail(),
            staged: staging_reason.is_some(),
            staging_reason,
            rejected: others.chain(self.rejected.iter().cloned()).collect(),
        }
    }
}

pub fn outranked_by(better: &Path) -> Error {
    Error::new(Code::FailedPrecondition, format!("{} comes before it", better.transport))
}
