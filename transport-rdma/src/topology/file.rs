//! NCCL's topology file. A virtual machine's PCI tree is often flat, and its image then has the
//! real one in such a file.

use std::fs;

use roxmltree::{Document, Node};
use transport_core::Result;

use super::{Address, Place};
use crate::{nccl::Variables, options::Given};

/// Where NCCL looks if no file is named.
const DEFAULT_PATH: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

#[derive(Default)]
pub(super) struct TopologyFile(Vec<Device>);

struct Device {
    place: Place,
    class: Option<String>,
    /// The RDMA devices that the file puts on it. Most files name none.
    cards: Vec<String>,
}

impl TopologyFile {
    /// Empty if the file is, or cannot be read. A container often gets the variable without the file,
    /// and `/dev/null` is a way to turn an image's file off.
    pub(super) fn find(variables: &Variables) -> Result<Self> {
        let named = variables.path("NCCL_TOPO_FILE");
        let path = named.clone().unwrap_or(Given::new(DEFAULT_PATH, DEFAULT_PATH.to_owned()));
        let why = match fs::read(&path.value) {
            Ok(bytes) => {
                let text = String::from_utf8_lossy(&bytes);
                if !without_comments(&text).trim().is_empty() {
                    let wrong =
                        |why| path.refuse(format_args!("cannot read {}: {why}", path.value));
                    return Self::parse(&text).map_err(wrong);
                }
                "it is empty".to_owned()
            }
            Err(cause) => cause.to_string(),
        };
        if named.is_some() {
            tracing::warn!(target: "tensorlane", path = path.value, reason = why, "passing over NCCL_TOPO_FILE");
        }
        Ok(Self::default())
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let text = without_comments(text);
        let document = Document::parse(text.trim_start()).map_err(|cause| cause.to_string())?;
        if !document.root_element().has_tag_name("system") {
            return Err("it does not describe a <system>".into());
        }
        let devices = document.descendants().filter(|it| it.has_tag_name("pci"));
        devices.map(Device::parse).collect::<Result<_, _>>().map(Self)
    }

    fn at(&self, address: Address) -> Option<&Device> {
        self.0.iter().find(|it| it.place.path.last() == Some(&address))
    }

    pub(super) fn device(&self, address: Address) -> Option<Place> {
        self.at(address).map(|it| it.place.clone())
    }

    pub(super) fn card(&self, name: &str) -> Option<Place> {
        let found = self.0.iter().find(|it| it.cards.iter().any(|card| card == name));
        found.map(|it| it.place.clone())
    }

    /// Every device of the same PCI class as this one.
    pub(super) fn devices_like(&self, address: Address) -> Vec<Place> {
        let class = self.at(address).and_then(|it| it.class.as_ref());
        let alike = self.0.iter().filter(|it| class.is_some() && it.class.as_ref() == class);
        alike.map(|it| it.place.clone()).collect()
    }
}

impl Device {
    fn parse(element: Node<'_, '_>) -> Result<Self, String> {
        let mut place = Place::default();
        for step in element.ancestors() {
            if step.has_tag_name("pci") {
                let text = step.attribute("busid").unwrap_or_default();
                let address = Address::parse(text);
                place.path.insert(0, address.ok_or(format!("{text:?} is not a PCI address"))?);
            } else if step.has_tag_name("cpu") {
                place.node = step.attribute("numaid").and_then(|it| it.parse().ok());
            }
        }
        let nets =
            element.children().filter(|it| it.has_tag_name("nic")).flat_map(|it| it.children());
        let cards = nets.filter_map(|net| net.attribute("name")).map(str::to_owned).collect();
        Ok(Self { place, class: element.attribute("class").map(str::to_owned), cards })
    }
}

/// NCCL allows `--` in a comment, and XML does not. Lines keep their numbers.
fn without_comments(mut text: &str) -> String {
    let mut kept = String::new();
    while let Some((before, rest)) = text.split_once("<!--")
        && let Some((comment, after)) = rest.split_once("-->")
    {
        kept.push_str(before);
        kept.extend(comment.matches('\n'));
        text = after;
    }
    kept + text
}
