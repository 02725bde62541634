//! Each file in `machines` describes a real host, and says where its facts are from. Indented
//! lines are the PCI tree.
//!
//! | Line | Meaning |
//! |---|---|
//! | `node N` | What follows is on that NUMA node |
//! | `switch` | A PCI switch |
//! | `card ADDRESS NAME GIGABITS` | An RDMA device |
//! | `gpu ADDRESS CARDS` | An accelerator, and the cards that should serve it |
//! | `sockets A,B C,D` | The nodes of each socket |
//! | `virtual` | The kernel sees no switches |
//! | `listed` | There is a topology file, and the kernel knows no nodes |

use std::{fmt::Write, fs, os::unix::fs::symlink, path::PathBuf};

use super::*;
use crate::nccl::tests::set;

struct Machine {
    topology: Topology,
    cards: Vec<(String, Location)>,
    /// Each GPU's address, and the cards that the description expects.
    gpus: Vec<(String, String)>,
    _sysfs: tempfile::TempDir,
}

fn write(path: PathBuf, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{text}\n")).unwrap();
}

fn link(at: PathBuf, to: &Path) {
    fs::create_dir_all(at.parent().unwrap()).unwrap();
    symlink(to, at).unwrap();
}

fn write_distances(root: &Path, sockets: &[&str]) {
    let nodes = sockets.iter().flat_map(|socket| socket.split(',').map(move |node| (node, socket)));
    for from in nodes.clone() {
        let distance = |to: (_, _)| {
            if to == from {
                "10"
            } else if to.1 == from.1 {
                "12"
            } else {
                "32"
            }
        };
        let row = Vec::from_iter(nodes.clone().map(distance)).join(" ");
        write(root.join(format!("devices/system/node/node{}/distance", from.0)), &row);
    }
}

impl Machine {
    fn named(name: &str) -> Self {
        Self::new(&description(name))
    }

    /// Builds the sysfs tree and the topology file that such a host has.
    fn new(description: &str) -> Self {
        let sysfs = tempfile::tempdir().unwrap();
        let has = |flag| description.lines().any(|line| line == flag);
        let (root, is_virtual, is_listed) = (sysfs.path(), has("virtual"), has("listed"));
        let (mut cards, mut gpus, mut node) = (Vec::new(), Vec::new(), "-1");
        // The elements that are open, and for a switch its folder.
        let (mut xml, mut open) =
            (String::from("<!-- A comment -->\n<system>"), Vec::<(&str, PathBuf)>::new());
        for (number, line) in description.lines().enumerate() {
            let depth = (line.len() - line.trim_start().len()) / 2;
            open.drain(depth..).rev().for_each(|(tag, _)| write!(xml, "</{tag}>").unwrap());
            // Bridges get addresses in a domain of their own.
            let folder = |address: &str| match open.get(1..).and_then(<[_]>::last) {
                _ if is_virtual => {
                    root.join(format!("devices/VMBUS:01/{number}/pci{}/{address}", &address[..7]))
                }
                Some((_, switch)) => switch.join(format!("00fe:{number:02x}:00.0/{address}")),
                None => root
                    .join(format!("devices/pci00fe:{number:02x}/00fe:{number:02x}:01.0/{address}")),
            };
            let mut add = |address: &str, class: &str| {
                let folder = folder(address);
                write(folder.join("numa_node"), if is_listed { "-1" } else { node });
                write(folder.join("vendor"), "0x1234");
                write(folder.join("device"), class);
                link(root.join("bus/pci/devices").join(address), &folder);
                write!(xml, r#"<pci busid="{address}" class="{class}"/>"#).unwrap();
                folder
            };
            match *Vec::from_iter(line.split_whitespace()) {
                ["#", ..] | ["virtual" | "listed"] => {}
                ["sockets", ref sockets @ ..] => write_distances(root, sockets),
                ["node", number] => {
                    node = number;
                    write!(xml, r#"<cpu numaid="{node}">"#).unwrap();
                    open.push(("cpu", PathBuf::new()));
                }
                ["switch"] => {
                    let address = format!("ffff:{number:02x}:00.0");
                    write!(xml, r#"<pci busid="{address}" class="0x060400">"#).unwrap();
                    open.push(("pci", folder(&address)));
                }
                ["gpu", address, expected] => {
                    add(address, "0x030200");
                    gpus.push((address.to_owned(), expected.to_owned()));
                }
                ["card", address, name, gigabits] => {
                    link(
                        root.join(format!("class/infiniband/{name}/device")),
                        &add(address, "0x020700"),
                    );
                    cards.push((name.to_owned(), gigabits.parse().unwrap()));
                }
                _ => panic!("{line:?}"),
            }
        }
        open.iter().rev().for_each(|(tag, _)| write!(xml, "</{tag}>").unwrap());
        let file = is_listed.then(|| TopologyFile::parse(&(xml + "</system>")).unwrap());
        let topology = Topology::new(root, file.unwrap_or_default());
        cards.sort();
        let locate = |(name, gigabits): (String, u32)| {
            let location = topology.card(&name);
            location.set_gigabits(gigabits);
            (name, location)
        };
        Self { cards: cards.into_iter().map(locate).collect(), topology, gpus, _sysfs: sysfs }
    }

    fn nearest(&self, from: &Location) -> String {
        let nearest = from.nearest(self.cards.iter().map(|(_, location)| location));
        Vec::from_iter(nearest.into_iter().map(|index| &*self.cards[index].0)).join(",")
    }

    fn near_gpu(&self, address: &str) -> String {
        self.nearest(&self.topology.accelerator(address))
    }

    fn near_node(&self, node: Option<u32>) -> String {
        self.nearest(&self.topology.memory(node))
    }

    #[track_caller]
    fn check_gpus(&self) {
        let found = self.gpus.iter().map(|(address, _)| (address.clone(), self.near_gpu(address)));
        assert_eq!(Vec::from_iter(found), self.gpus);
    }
}

fn description(name: &str) -> String {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/topology/machines");
    fs::read_to_string(format!("{folder}/{name}.txt")).unwrap()
}

#[test]
fn each_gpu_of_a_real_machine_gets_the_card_beside_it() {
    for name in [
        "amd-gfx940",
        "amd-gfx940-virtual",
        "aws-p4d",
        "azure-nd-a100-v4",
        "azure-nd-h100-v5",
        "nvidia-dgx-a100",
        "nvidia-dgx-h100",
    ] {
        eprintln!("{name}");
        let machine = Machine::named(name);
        assert_eq!(machine.gpus.len(), 8);
        machine.check_gpus();
    }
}

#[test]
fn switches_decide_where_the_firmware_names_no_nodes() {
    let text =
        description("nvidia-dgx-h100").replace("node 0", "node -1").replace("node 1", "node -1");
    let machine = Machine::new(&text);
    machine.check_gpus();
    assert_eq!(machine.near_node(Some(0)).split(',').count(), 8);
}

#[test]
fn host_memory_gets_the_fastest_cards_of_its_node_or_else_of_its_socket() {
    let machine = Machine::named("nvidia-dgx-h100");
    assert_eq!(machine.near_node(Some(0)), "mlx5_0,mlx5_3,mlx5_4,mlx5_5");
    assert_eq!(machine.near_node(Some(1)), "mlx5_10,mlx5_11,mlx5_6,mlx5_9");
    assert_eq!(machine.near_node(None).split(',').count(), 8);
    let machine = Machine::named("nvidia-dgx-a100");
    assert_eq!(machine.near_node(Some(3)), "mlx5_0,mlx5_1");
    assert_eq!(machine.near_node(Some(6)), "mlx5_6,mlx5_7,mlx5_8,mlx5_9");
    assert_eq!(Machine::named("azure-nd-a100-v4").near_node(Some(2)), "ib6,ib7");

    let sparse =
        "sockets 0,8 16\nnode 8\n  card 0000:01:00.0 a 100\nnode 16\n  card 0000:02:00.0 b 100";
    assert_eq!(Machine::new(sparse).near_node(Some(0)), "a");
}

#[test]
fn gpus_whose_card_is_down_or_left_out_stay_on_their_socket() {
    let mut machine = Machine::named("nvidia-dgx-h100");
    machine.cards.retain(|(name, _)| name != "mlx5_3");
    assert_eq!(machine.near_gpu("0000:43:00.0"), "mlx5_0,mlx5_4,mlx5_5");
    machine.cards.retain(|(name, _)| name != "mlx5_4" && name != "mlx5_5");
    assert_eq!(machine.near_gpu("0000:43:00.0"), "mlx5_0");
    let mut machine = Machine::named("nvidia-dgx-a100");
    machine.cards.retain(|(name, _)| name != "mlx5_6" && name != "mlx5_7");
    for gpu in ["0000:87:00.0", "0000:90:00.0"] {
        assert!(["mlx5_8", "mlx5_9"].contains(&&*machine.near_gpu(gpu)));
    }
}

#[test]
fn a_slower_card_on_a_gpus_switch_serves_it_only_if_it_is_alone_there_and_half_as_fast() {
    let text = "\
node 0
  switch
    gpu 0000:01:00.0 compute
    card 0000:02:00.0 compute 400
    card 0000:03:00.0 storage 200
  switch
    card 0000:04:00.0 farther 400
    switch
      gpu 0000:05:00.0 farther
      card 0000:06:00.0 management 25
  switch
    gpu 0000:07:00.0 degraded
    card 0000:08:00.0 degraded 200";
    Machine::new(text).check_gpus();
}

#[test]
fn gpus_divide_equally_near_cards_whatever_their_numbers() {
    for (gpus, cards) in (1..=8usize).flat_map(|gpus| (1..=8usize).map(move |cards| (gpus, cards)))
    {
        let mut text = String::from("node -1\n");
        (0..gpus).for_each(|it| writeln!(text, "  gpu 0000:1{it}:00.0 any").unwrap());
        (0..cards).for_each(|it| writeln!(text, "  card 0000:2{it}:00.0 {it} 100").unwrap());
        let (machine, mut users) = (Machine::new(&text), vec![0; cards]);
        for (address, _) in &machine.gpus {
            machine
                .near_gpu(address)
                .split(',')
                .for_each(|it| users[it.parse::<usize>().unwrap()] += 1);
        }
        let fair = (gpus / cards).max(1)..=gpus.div_ceil(cards);
        assert!(users.iter().all(|it| fair.contains(it)), "{gpus} GPUs: {users:?}");
    }
}

#[test]
fn a_card_that_is_listed_twice_is_found_twice_and_an_unknown_place_is_near_all() {
    let mut machine = Machine::named("azure-nd-a100-v4");
    machine.cards.extend_from_within(..);
    assert_eq!(machine.near_gpu("0000000B:00:00.0"), "ib4,ib4");
    for unknown in ["0999:00:00.0", "", "../.."] {
        assert_eq!(machine.near_gpu(unknown).split(',').count(), 16);
    }
    assert_eq!(machine.topology.accelerator("000b:00:00.0").nearest([].iter()), []);
}

#[test]
fn a_topology_file_may_be_missing_but_not_wrong() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("topology.xml");
    let find = || TopologyFile::find(&set(&[("NCCL_TOPO_FILE", path.to_str().unwrap())]));
    assert!(find().is_ok());
    for wrong in
        ["<system><cpu>", "<!-- <system/>", "<graphs/>", r#"<system><pci busid="3b"/></system>"#]
    {
        fs::write(&path, wrong).unwrap();
        let error = find().err().unwrap();
        assert!(error.message().starts_with("NCCL_TOPO_FILE is wrong: cannot read /"), "{error}");
    }
    let nic = r#"<pci busid="0000:3B:00.0"><nic><net name="mlx5_0"/></nic></pci>"#;
    fs::write(&path, format!(r#"<system><cpu numaid="1">{nic}</cpu></system>"#)).unwrap();
    assert_eq!(find().unwrap().card("mlx5_0").unwrap().node, Some(1));
}

#[test]
fn an_empty_or_unreadable_topology_file_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    let [blank, comment] = ["blank", "comment"].map(|it| folder.path().join(it));
    write(blank.clone(), " ");
    write(comment.clone(), "<!-- none -->");
    for path in [Path::new("/dev/null"), folder.path(), &blank, &comment] {
        let found = TopologyFile::find(&set(&[("NCCL_TOPO_FILE", path.to_str().unwrap())]));
        assert_eq!(found.err().map(|why| why.to_string()), None);
    }
}

#[test]
fn a_comment_in_a_topology_file_may_have_dashes() {
    let nic = |name| format!(r#"<pci busid="0000:3b:00.0"><nic><net name="{name}"/></nic></pci>"#);
    let (a, b) = (nic("a"), nic("b"));
    let text = format!("<!-- made with --dump -->\n<system><!----- {a} ----->{b}</system>");
    let file = TopologyFile::parse(&text).unwrap();
    assert!(file.card("a").is_none() && file.card("b").is_some());
}

#[test]
fn untouched_memory_gets_a_page_of_its_own_before_its_node_is_read() {
    use std::os::unix::fs::FileExt;
    let has_own_page = |buffer: &Buffer| {
        let (mut entry, page) =
            ([0; 8], buffer.address().addr() / crate::registration::page_size());
        let pages = fs::File::open("/proc/self/pagemap").unwrap();
        pages.read_exact_at(&mut entry, 8 * page as u64).unwrap();
        // Present, and mapped only here, which the shared page of zeros is not.
        [63, 56].iter().all(|bit| u64::from_ne_bytes(entry) >> bit & 1 == 1)
    };
    let fresh = Buffer::zeroed(4 << 20).unwrap();
    assert!(!has_own_page(&fresh));
    Location::of_host_memory(&fresh);
    assert!(has_own_page(&fresh));

    let used = Buffer::from_vec(vec![7u8; 100]);
    Location::of_host_memory(&used);
    // SAFETY: the buffer has these bytes, and nothing writes to them.
    assert_eq!(unsafe { std::slice::from_raw_parts(used.address(), 100) }, [7; 100]);
}
