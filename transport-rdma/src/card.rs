//! A network card: where it sits in the machine, and what it has done.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use crate::verbs::Nic;

/// What this side has done with one card. The peer's READs and WRITEs count at the peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CardStats {
    /// Its name, such as `mlx5_0`.
    pub device: String,
    /// Bytes of frames sent, which hold the values that go inline.
    pub frame_bytes: u64,
    /// Bytes pulled by RDMA READ.
    pub bytes_read: u64,
    /// Bytes pushed by RDMA WRITE.
    pub bytes_written: u64,
    /// The work requests that moved those.
    pub work_requests: u64,
    /// How often memory of a transfer had to be registered.
    pub registrations: u64,
    /// The bytes that are registered for transfers now.
    pub registered_bytes: u64,
}

pub(crate) struct Card {
    pub(crate) nic: Arc<Nic>,
    /// Its domain in the registration cache.
    pub(crate) id: u64,
    pub(crate) location: Location,
    pub(crate) stats: Mutex<CardStats>,
}

impl Card {
    pub(crate) fn new(nic: Nic) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let location =
            Location::of_sysfs(&Path::new("/sys/class/infiniband").join(&nic.name).join("device"));
        let stats = Mutex::new(CardStats { device: nic.name.clone(), ..CardStats::default() });
        Self { nic: Arc::new(nic), id: IDS.fetch_add(1, Relaxed), location, stats }
    }
}

/// Where a card or some memory is, as far as that is known.
#[derive(Clone, Debug, Default)]
pub(crate) struct Location {
    node: Option<u32>,
    /// Under `/sys/devices`, which mirrors the PCI tree.
    path: Option<PathBuf>,
}

impl Location {
    fn of_sysfs(device: &Path) -> Self {
        let node = fs::read_to_string(device.join("numa_node")).ok();
        Self { node: node.and_then(|it| it.trim().parse().ok()), path: device.canonicalize().ok() }
    }

    pub(crate) fn of_pci(address: &str) -> Self {
        Self::of_sysfs(&Path::new("/sys/bus/pci/devices").join(address))
    }

    pub(crate) fn of_host_memory(address: usize) -> Self {
        const NODE_OF_ADDRESS: usize = 1 | 2;
        let (mut node, none) = (0i32, 0usize);
        // SAFETY: the kernel writes only `node`, and merely looks the address up.
        let status = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut node,
                none,
                none,
                address,
                NODE_OF_ADDRESS,
            )
        };
        Self { node: u32::try_from(node).ok().filter(|_| status == 0), path: None }
    }

    /// The indices among `cards` of those that are nearest: on its NUMA node, and then under the most
    /// of its PCI bridges. If none is nearer than another, that is all of them.
    pub(crate) fn nearest<'a>(&self, cards: impl Iterator<Item = &'a Self> + Clone) -> Vec<usize> {
        let nearness = |card: &Self| {
            let paths = self.path.iter().zip(&card.path);
            let steps = paths.flat_map(|(a, b)| a.components().zip(b.components()));
            (
                self.node.is_some() && self.node == card.node,
                steps.take_while(|(a, b)| a == b).count(),
            )
        };
        let best = cards.clone().map(nearness).max();
        cards.enumerate().filter(|(_, it)| Some(nearness(it)) == best).map(|(at, _)| at).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_cards_share_a_pci_bridge_or_else_a_numa_node() {
        let at = |node, path: &str| Location { node: Some(node), path: Some(path.into()) };
        let cards = [at(0, "/p0/a/1"), at(0, "/p0/b/1"), at(1, "/p1/a/1"), at(1, "/p1/a/2")];
        let on_node = |node| Location { node, path: None }.nearest(cards.iter());
        assert_eq!(on_node(Some(0)), [0, 1]);
        assert_eq!(on_node(Some(1)), [2, 3]);
        assert_eq!(on_node(Some(2)), [0, 1, 2, 3]);
        assert_eq!(on_node(None), [0, 1, 2, 3]);
        assert_eq!(at(0, "/p0/b/2").nearest(cards.iter()), [1]);
        assert_eq!(at(1, "/p2/a/1").nearest(cards.iter()), [2, 3]);
    }
}
