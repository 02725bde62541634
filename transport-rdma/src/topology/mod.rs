//! Where cards, accelerators and host memory are in the machine, and which cards are nearest.

mod file;
mod numa;
mod sysfs;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::HashMap,
    path::Path,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use transport_core::{Buffer, Device, Result};

use self::{file::TopologyFile, sysfs::Sysfs};
use crate::nccl::Variables;

/// What Linux gives as the distance from a NUMA node to itself, and by default to another.
const LOCAL: u8 = 10;
const REMOTE: u8 = 20;

/// Nearness is worth half the speed, but no more: a slower card is for management or storage.
pub(crate) fn is_fast_enough(gigabits: u32, fastest: u32) -> bool {
    gigabits.saturating_mul(2) >= fastest
}

/// A PCI function, such as `0000:3b:00.0`: its domain, bus, device and function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Address([u32; 4]);

impl Address {
    fn parse(text: &str) -> Option<Self> {
        let numbers = text.split([':', '.']).map(|it| u32::from_str_radix(it, 16).ok());
        numbers.collect::<Option<Vec<_>>>()?.try_into().ok().map(Self)
    }
}

/// A place in the PCI tree. Host memory has only a node.
#[derive(Clone, Debug, Default)]
struct Place {
    node: Option<u32>,
    /// The domain and bus of the host bridge.
    root: Option<[u32; 2]>,
    /// The bridges from there down, and last the device itself.
    path: Vec<Address>,
}

/// Where a card or some memory is, as far as that is known.
#[derive(Clone, Debug, Default)]
pub(crate) struct Location(Arc<Known>);

#[derive(Debug, Default)]
struct Known {
    place: Place,
    /// Between two NUMA nodes.
    distances: Arc<HashMap<[u32; 2], u8>>,
    /// For an accelerator, the host's others of its kind.
    siblings: Vec<Place>,
    /// For a card, the speed of its fastest port.
    gigabits: AtomicU32,
}

impl Location {
    pub(crate) fn of_card(name: &str) -> Self {
        Topology::of_host().map(|host| host.card(name)).unwrap_or_default()
    }

    pub(crate) fn of_device(device: &dyn Device) -> Self {
        let Some(address) = device.pci_address() else { return Self::default() };
        Topology::of_host().map(|host| host.accelerator(&address)).unwrap_or_default()
    }

    pub(crate) fn of_host_memory(buffer: &Buffer) -> Self {
        Topology::of_host().map(|host| host.memory(numa::node_of(buffer))).unwrap_or_default()
    }

    /// Records the speed of a card, which is known only while a port is up.
    pub(crate) fn set_gigabits(&self, gigabits: u32) {
        self.0.gigabits.store(gigabits, Relaxed);
    }

    /// The indices among `cards` of those that are nearest, in order. If nothing is known, that is
    /// all of them. A card may be listed several times.
    ///
    /// Accelerators that have the same nearest cards divide those among themselves, in the order of
    /// their PCI addresses.
    pub(crate) fn nearest<'a>(&self, cards: impl Iterator<Item = &'a Self> + Clone) -> Vec<usize> {
        let cards =
            Vec::from_iter(cards.map(|card| (&card.0.place, card.0.gigabits.load(Relaxed))));
        let Known { place, siblings, .. } = &*self.0;
        let mut nearest = self.best_for(place, &cards);
        let address_of = |index: &usize| cards[*index].0.path.last().copied();
        let Some(mut addresses) = nearest.iter().map(address_of).collect::<Option<Vec<_>>>() else {
            return nearest;
        };
        addresses.sort_unstable();
        addresses.dedup();
        if addresses.len() < 2 {
            return nearest;
        }
        let others = siblings.iter().map(|it| (it, self.best_for(it, &cards)));
        let (rivals, others): (Vec<_>, Vec<_>) = others.partition(|(_, best)| *best == nearest);
        // Leave a card to a sibling that has fewer to choose from, if the rest go round.
        let bound = others.iter().filter(|(_, best)| best.len() < nearest.len());
        let taken = Vec::from_iter(bound.flat_map(|(_, best)| best).filter_map(address_of));
        if addresses.iter().filter(|it| !taken.contains(it)).count() > rivals.len() {
            addresses.retain(|it| !taken.contains(it));
        }
        let rank = rivals.iter().filter(|(it, _)| it.path.last() < place.path.last()).count();
        let [start, end] = [rank, rank + 1].map(|it| it * addresses.len() / (rivals.len() + 1));
        let share = &addresses[start..end.max(start + 1)];
        nearest.retain(|index| address_of(index).is_some_and(|it| share.contains(&it)));
        nearest
    }

    /// The best of `cards`, which each have a speed, for something at `from`.
    fn best_for(&self, from: &Place, cards: &[(&Place, u32)]) -> Vec<usize> {
        let fastest = cards.iter().map(|(_, gigabits)| *gigabits).max().unwrap_or(0);
        let merit = |&(card, gigabits): &(&Place, u32)| {
            let is_fast = is_fast_enough(gigabits, fastest);
            let bridges = from.path.iter().zip(&card.path).take_while(|(a, b)| a == b).count();
            let distance = from.node.zip(card.node).map_or(REMOTE, |(from, to)| {
                let unlisted = if from == to { LOCAL } else { REMOTE };
                self.0.distances.get(&[from, to]).copied().unwrap_or(unlisted)
            });
            let shares_root = from.root.is_some() && from.root == card.root;
            (is_fast, bridges, Reverse(distance), gigabits, shares_root)
        };
        let best = cards.iter().map(merit).max();
        (0..cards.len()).filter(|&index| Some(merit(&cards[index])) == best).collect()
    }
}

/// A host's layout: from NCCL's topology file for what that lists, and otherwise from the kernel.
pub(crate) struct Topology {
    sysfs: Sysfs,
    file: TopologyFile,
    distances: Arc<HashMap<[u32; 2], u8>>,
    /// By address. Each link asks, and the answer takes a search of all PCI devices.
    accelerators: Mutex<HashMap<String, Location>>,
}

impl Topology {
    /// It is read once. It fails only for a topology file that makes no sense.
    pub(crate) fn of_host() -> Result<&'static Self> {
        static HOST: LazyLock<Result<Topology>> = LazyLock::new(|| {
            Ok(Topology::new(Path::new("/sys"), TopologyFile::find(&Variables::read())?))
        });
        HOST.as_ref().map_err(Clone::clone)
    }

    fn new(sysfs: &Path, file: TopologyFile) -> Self {
        let sysfs = Sysfs::at(sysfs);
        Self { distances: Arc::new(sysfs.distances()), sysfs, file, accelerators: Mutex::default() }
    }

    fn locate(&self, place: Place, siblings: Vec<Place>) -> Location {
        let distances = self.distances.clone();
        Location(Arc::new(Known { place, distances, siblings, gigabits: 0.into() }))
    }

    fn memory(&self, node: Option<u32>) -> Location {
        self.locate(Place { node, ..Place::default() }, Vec::new())
    }

    fn card(&self, name: &str) -> Location {
        let seen = self.sysfs.card(name);
        let listed = self.file.card(name).or_else(|| self.file.device(*seen.path.last()?));
        self.locate(listed.unwrap_or(seen), Vec::new())
    }

    fn accelerator(&self, text: &str) -> Location {
        let find = || {
            let address = Address::parse(text)?;
            let (place, mut siblings) = match self.file.device(address) {
                Some(place) => (place, self.file.devices_like(address)),
                None => (self.sysfs.device(address), self.sysfs.devices_like(address)),
            };
            siblings.retain(|it| it.path.last() != Some(&address));
            Some(self.locate(place, siblings))
        };
        let mut known = self.accelerators.lock();
        known.entry(text.to_owned()).or_insert_with(|| find().unwrap_or_default()).clone()
    }
}
