//! The PCI tree and the NUMA nodes, as the kernel shows them.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use super::{Address, Place};

pub(super) struct Sysfs(PathBuf);

impl Sysfs {
    pub(super) fn at(root: &Path) -> Self {
        Self(root.to_owned())
    }

    pub(super) fn card(&self, name: &str) -> Place {
        place(&self.0.join("class/infiniband").join(name).join("device"))
    }

    pub(super) fn device(&self, address: Address) -> Place {
        place(&self.folder(address))
    }

    /// Every device of the same vendor and model as this one.
    pub(super) fn devices_like(&self, address: Address) -> Vec<Place> {
        let model = |folder: &Path| read(folder, "vendor").zip(read(folder, "device"));
        let Some(wanted) = model(&self.folder(address)) else { return Vec::new() };
        let all = fs::read_dir(self.0.join("bus/pci/devices")).into_iter().flatten().flatten();
        let alike = all.map(|entry| entry.path()).filter(|it| model(it).as_ref() == Some(&wanted));
        alike.map(|folder| place(&folder)).collect()
    }

    fn folder(&self, Address([domain, bus, device, function]): Address) -> PathBuf {
        self.0.join(format!("bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.{function:x}"))
    }

    /// From each node to each. A node's row has a column for each node that exists, and their
    /// numbers may have gaps.
    pub(super) fn distances(&self) -> HashMap<[u32; 2], u8> {
        let folder = self.0.join("devices/system/node");
        let number = |it: fs::DirEntry| it.file_name().to_str()?.strip_prefix("node")?.parse().ok();
        let mut nodes: Vec<u32> =
            fs::read_dir(&folder).into_iter().flatten().flatten().filter_map(number).collect();
        nodes.sort_unstable();
        let mut distances = HashMap::new();
        for &from in &nodes {
            let row = read(&folder, &format!("node{from}/distance")).unwrap_or_default();
            let row = nodes.iter().zip(row.split_whitespace());
            distances
                .extend(row.filter_map(|(&to, text)| Some(([from, to], text.parse::<u8>().ok()?))));
        }
        distances
    }
}

fn read(folder: &Path, name: &str) -> Option<String> {
    fs::read_to_string(folder.join(name)).ok()
}

/// A device's real folder lies under those of its bridges, as in
/// `pci0000:16/0000:16:01.0/0000:17:00.0`. Steps that are not PCI may come before and after: a
/// hypervisor's bus, or a card's subfunction.
fn place(link: &Path) -> Place {
    let (folder, mut place) = (link.canonicalize().unwrap_or_default(), Place::default());
    for step in folder.ancestors() {
        let Some(name) = step.file_name().and_then(|it| it.to_str()) else { break };
        if let Some(address) = Address::parse(name) {
            place.path.insert(0, address);
            // It is -1 where the firmware does not say.
            place.node = place.node.or_else(|| read(step, "numa_node")?.trim().parse().ok());
        } else if let Some(Address([domain, bus, ..])) =
            name.strip_prefix("pci").and_then(|root| Address::parse(&format!("{root}:0.0")))
        {
            place.root = Some([domain, bus]);
            break;
        }
    }
    place
}
