//! What a worker takes from its host without being told: GIDs, partitions, NCCL's settings, and the
//! card beside each GPU.

use std::{fs, path::Path, process::Command, sync::Arc};

use integration_tests::data::bulk_worker;
use libtest_mimic::Trial;
use serde_json::{Value, json};
use tensorlane::{
    Builder, DeviceId, Rdma, Route, block_on,
    transport::{Direction, Transport},
};

use crate::{
    command::tensorlane,
    guest_trial, in_copy,
    pair::{MIB, Pair, run},
    stand_in::{get, on_card, on_card_under, set},
};

pub fn trials() -> Vec<Trial> {
    const TURNED_OFF: &str = "nccls_switch_turns_rdma_off_unless_it_is_asked_for";
    let with = |variables: &'static [&str]| {
        move || {
            let mut command = Command::new("env");
            command.args(variables);
            command
        }
    };
    let cluster = &[
        "NCCL_IB_HCA=^=rxe0",
        "NCCL_IB_TC=106",
        "NCCL_IB_SL=3",
        "NCCL_IB_TIMEOUT=22",
        "NCCL_IB_GID_INDEX=-1",
    ];
    vec![
        on_card("mlx5,neighbours=20", "the_gids_of_other_containers_are_not_used", || {
            let pair = Pair::new(Direction::Pull);
            assert!(pair.route().detail.contains("192.0.2.1,"), "{:?}", pair.route());
            pair.check(MIB, 1);
        }),
        on_card("rxe,pkeys=128", "two_ports_use_the_partition_that_they_share", partitions),
        on_card_under(with(cluster), "mlx5", "nccls_settings_reach_the_queue_pairs", nccl),
        guest_trial(TURNED_OFF, in_copy(TURNED_OFF, with(&["NCCL_IB_DISABLE=1"]), turned_off)),
        on_card(
            "mlx5,cards=10,speed=64,speed:card8=4",
            "doctor_shows_the_card_of_each_gpu",
            doctor,
        ),
    ]
}

/// Between two workers that `side` sets up, given 0 and 1.
fn route(side: impl Fn(usize, Builder) -> Builder) -> Route {
    let [a, b] =
        [(0, "a"), (1, "b")].map(|(at, name)| side(at, bulk_worker(name)).start().unwrap());
    a.add_peer("b", b.address()).unwrap();
    block_on(a.route("b", &DeviceId::CPU, &DeviceId::CPU)).unwrap()
}

fn partitions() {
    // Both are limited members of the default partition, as is usual where a fabric has tenants.
    for (name, key) in
        [("pkey0", 0x7fff), ("pkey1:rxe0", 0x8005), ("pkey2:rxe0", 0x8007), ("pkey90:rxe1", 0x8007)]
    {
        set(name, key);
    }
    Pair::new(Direction::Pull).check(MIB, 1);
    assert_eq!(["rxe0", "rxe1"].map(|it| get(&format!("last:pkey_index:{it}"))), [2, 90]);
    assert_eq!([get("last:timeout"), get("last:retry_cnt")], [14, 6]);

    set("pkey90:rxe1", 0x8009);
    let route = route(|at, builder| {
        let rdma = Rdma::default().devices([&crate::devices()[at]]);
        builder.transport(Arc::new(rdma)).transports(["rdma", "tcp"])
    });
    let (_, why) = route.rejected.iter().find(|(name, _)| name == "rdma").unwrap();
    assert!(route.transport == "tcp" && why.message().contains("partition"), "{route:?}");
}

fn nccl() {
    let found = Rdma::default().probe().unwrap();
    assert!(found.contains("rxe1") && !found.contains("rxe0"), "{found}");
    // The pair names its devices, rxe0 too.
    Pair::new(Direction::Pull).check(MIB, 1);
    let last =
        || ["traffic_class", "sl", "timeout", "retry_cnt"].map(|it| get(&format!("last:{it}")));
    assert_eq!(last(), [106, 3, 18, 7]);
    Pair::with(Direction::Pull, |it| it.traffic_class(8).timeout(20), |it| it).check(MIB, 1);
    assert_eq!(last(), [8, 3, 20, 7]);
}

fn turned_off() {
    let found = run(tensorlane().arg("doctor"));
    assert!(found.contains("NCCL_IB_DISABLE turns RDMA off"), "{found}");
    let found = run(tensorlane().arg("doctor").env("RDMA_DEVICE", "rxe1"));
    assert!(found.contains("rxe1:1"), "{found}");
    assert_eq!(route(|_, builder| builder.transports(["rdma"])).transport, "rdma");
}

/// A virtual machine with two GPUs and two cards on each of four switches. The slow card 8 is on the
/// first switch too, and card 9 is beside no GPU.
fn write_topology(path: &Path) {
    let card = |at: usize| {
        format!(
            r#"<pci busid="0000:1{at}:00.0" class="0x020700"><nic><net name="card{at}"/></nic></pci>"#
        )
    };
    let gpu = |at: usize| format!(r#"<pci busid="0000:{:x}:00.0" class="0x030200"/>"#, 0x3b + at);
    let cpus = (0..4).map(|at| {
        let slow = if at == 0 { card(8) } else { String::new() };
        let devices =
            [gpu(2 * at), gpu(2 * at + 1), slow, card(6 - 2 * at), card(7 - 2 * at)].concat();
        format!(r#"<cpu numaid="{at}"><pci busid="ffff:ff:0{at}.0">{devices}</pci></cpu>"#)
    });
    fs::write(path, format!("<system>{}</system>", String::from_iter(cpus))).unwrap();
}

fn doctor() {
    let folder = tempfile::tempdir().unwrap();
    let [topology, settings] = ["topology.xml", ".nccl.conf"].map(|it| folder.path().join(it));
    write_topology(&topology);
    fs::write(settings, format!("NCCL_TOPO_FILE={}\n", topology.display())).unwrap();
    let doctor = |arguments: &[&str]| {
        let mut command = tensorlane();
        command.args(["doctor", "--transport", "rdma"]).args(arguments).env("HOME", folder.path());
        run(command
            .env("LD_LIBRARY_PATH", cuda_stand_in::DIRECTORY)
            .env("CUDA_STAND_IN", "devices=8"))
    };
    let report = doctor(&["--json"]);
    let rows = report.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let rows =
        rows.filter(|row| row["kind"] == "cards").map(|row| json!([row["name"], row["cards"]]));
    let cards = [6, 7, 4, 5, 2, 3, 0, 1].into_iter().enumerate();
    let expected = cards.map(|(gpu, card)| json!([format!("GPU:{gpu}"), [format!("card{card}")]]));
    assert_eq!(Vec::from_iter(rows), Vec::from_iter(expected), "{report}");
    let report = doctor(&[]);
    let says_so = |line: &str| line.split_whitespace().eq(["cards", "GPU:2", "ok", "card4"]);
    assert!(report.lines().any(says_so), "{report}");
}
