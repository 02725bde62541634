//! Links that go down, and ports that are set up in other ways.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use integration_tests::{
    data::{assert_pattern, assert_same, blank, bytes, eventually, has_landed},
    tiers::Tier,
};
use libtest_mimic::Trial;
use tensorlane::{
    Code, Delivery, Handle, Rdma, Tensor, Value,
    transport::{Direction, Transport},
};

use crate::{
    MODES, guest_trial,
    pair::{MIB, Pair, run},
    trial,
};

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        trial("a_setting_that_the_device_does_not_have_is_an_error_that_names_it", wrong_settings),
        guest_trial("two_ports_use_the_smaller_mtu", unequal_mtu),
        guest_trial("the_routable_gid_is_found_wherever_it_is_in_the_table", moved_gid),
        guest_trial("a_rail_that_carries_nothing_is_left_out", dead_rail),
    ];
    for (label, mode) in MODES {
        let name = format!("{label}::a_link_set_down_in_mid_transfer");
        let tier = if mode == Direction::Push { Tier::Default } else { Tier::Long };
        let link_down = [
            guest_trial(&format!("{name}_fails_both_sides_and_heals"), move || down(mode)),
            guest_trial(&format!("{name}_falls_back_to_tcp_and_returns"), move || {
                down_with_tcp(mode)
            }),
        ];
        trials.extend(link_down.map(|trial| tier.require(trial)));
    }
    trials
}

fn ip(arguments: &str) {
    run(Command::new("ip").args(arguments.split(' ')));
}

/// A change to the guest's links, which is undone on drop.
struct Changed(&'static [&'static str]);

fn change(commands: &[&str], undo: &'static [&'static str]) -> Changed {
    commands.iter().copied().for_each(ip);
    Changed(undo)
}

impl Drop for Changed {
    fn drop(&mut self) {
        self.0.iter().copied().for_each(ip);
        let is_whole = |found: String| {
            found.contains("192.0.2.1, MTU 4096") && found.contains("192.0.2.2, MTU 4096")
        };
        eventually(|| Rdma::default().probe().is_ok_and(is_whole));
    }
}

const LONG: usize = 12 * MIB;

fn set_down_in_mid_transfer(pair: &Pair) -> (Delivery, Handle<Value>, Tensor, Changed) {
    // Starting a program takes the guest as long as the transfer, so this one waits for its cue.
    let mut command = Command::new("ip");
    let command = command.args(["-batch", "-"]).stdin(std::process::Stdio::piped());
    let mut command = command.stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut tell =
        |line: &str| std::io::Write::write_all(command.stdin.as_mut().unwrap(), line.as_bytes());
    let (source, out) = (bytes(LONG, 1), blank(LONG));
    std::thread::sleep(Duration::from_millis(500));
    let delivery = pair.sender.send("receiver", "k", source).unwrap();
    let receive = pair.receiver.recv("sender", "k").out(&out).start().unwrap();
    eventually(|| has_landed(&out, 0));
    tell("link set roce0 down\n").unwrap();
    assert!(command.wait().unwrap().success());
    (delivery, receive, out, Changed(&["link set roce0 up"]))
}

fn down(mode: Direction) {
    const SILENCE: Duration = Duration::from_secs(5);
    let pair = Pair::with(mode, |it| it, |it| it.settings(|it| it.silence_limit = SILENCE));
    let (delivery, receive, out, down) = set_down_in_mid_transfer(&pair);
    let started = Instant::now();
    let errors = [receive.wait().unwrap_err(), delivery.wait().unwrap_err()];
    assert!(started.elapsed() < SILENCE + Duration::from_secs(1), "{:?}", started.elapsed());
    for error in errors {
        assert!(error.code() == Code::Unavailable && error.peer().is_some(), "{error}");
    }
    let why = Rdma::default().probe().unwrap_err();
    assert!(why.message().contains("no RDMA port is up"), "{why}");

    out.write::<u8>().unwrap().fill(0);
    drop(down);
    assert_eq!(pair.route().transport, "rdma");
    pair.check(MIB, 2);
    assert_same(out, blank(LONG));
}

fn down_with_tcp(mode: Direction) {
    let pair = Pair::with(mode, |it| it, |it| it.transports(["rdma", "tcp"]));
    assert_eq!(pair.route().transport, "rdma");
    let (delivery, receive, _, down) = set_down_in_mid_transfer(&pair);
    assert_pattern(receive.wait().unwrap(), LONG, 1);
    delivery.wait().unwrap();
    assert_eq!(pair.route().transport, "tcp");
    let rows = pair.receiver.stats().into_iter().filter(|row| row.counters.received > 0);
    assert_eq!(
        Vec::from_iter(rows.map(|row| (row.transport, row.counters.received))),
        [("tcp".into(), 1)]
    );

    drop(down);
    eventually(|| {
        std::thread::sleep(Duration::from_millis(100));
        pair.route().transport == "rdma"
    });
    pair.check(MIB, 2);
    assert_eq!(pair.counters()[1].received, 1);
}

fn wrong_settings() {
    let [device, _] = crate::devices();
    let rdma = || Rdma::default().devices([&device]);
    let wrong = [
        (rdma().port(200), "`Rdma::port`"),
        (rdma().pkey_index(60_000), "`Rdma::pkey_index`"),
        (rdma().devices(["absent0"]), "`Rdma::devices`"),
        (rdma().devices([format!("{device}:200")]), "`Rdma::devices`"),
    ];
    for (rdma, name) in wrong {
        let error = rdma.probe().unwrap_err();
        assert!(
            error.code() == Code::InvalidArgument && error.message().starts_with(name),
            "{error}"
        );
    }
}

fn unequal_mtu() {
    let _smaller = change(&["link set roce1 mtu 1500"], &["link set roce1 mtu 9000"]);
    for (_, mode) in MODES {
        let pair = Pair::new(mode);
        assert!(pair.route().detail.contains("MTU 1024"), "{}", pair.route().detail);
        pair.check(64, 1);
        pair.check(MIB, 2);
    }
    let second = |mtu| Rdma::default().devices(["rxe1"]).mtu(mtu).probe();
    assert!(second(1024).is_ok() && second(512).unwrap().contains("MTU 512"));
    assert!(second(2048).unwrap_err().message().contains("the active MTU of rxe1:1 is 1024"));
}

fn moved_gid() {
    // This leaves a hole at 1, a link-local IPv4 address at 2, and the real one at 3.
    let moves = [
        "address del 192.0.2.1/24 dev roce0",
        "address add 198.51.100.1/32 dev roce0",
        "address add 169.254.7.1/32 dev roce0",
        "address add 192.0.2.1/24 dev roce0",
    ];
    let _moved = change(&moves, &["address del 169.254.7.1/32 dev roce0"]);
    let at = |index| Rdma::default().devices(["rxe0"]).gid_index(index).probe();
    eventually(|| at(3).is_ok_and(|found| found.contains("192.0.2.1")));
    ip("address del 198.51.100.1/32 dev roce0");
    eventually(|| at(1).is_err_and(|why| why.message().starts_with("`Rdma::gid_index`")));
    // The other device has no such entry, and is left out.
    assert!(!Rdma::default().gid_index(3).probe().unwrap().contains("rxe1"));
    assert!(at(0).unwrap().contains("fe80::"));
    let pair = Pair::new(Direction::Pull);
    assert!(pair.route().detail.contains("RoCE v2, 192.0.2.1"), "{}", pair.route().detail);
    pair.check(MIB, 1);
}

fn dead_rail() {
    // Each end then drops what comes from the other, and each device still reaches itself.
    let accept = |value| {
        for link in ["roce0", "roce1"] {
            std::fs::write(format!("/proc/sys/net/ipv4/conf/{link}/accept_local"), value).unwrap();
        }
    };
    accept("0");
    let outcome = std::panic::catch_unwind(|| {
        let pair = Pair::with(Direction::Pull, |it| it, |it| it.transports(["rdma", "tcp"]));
        pair.check(MIB, 1);
        pair.route()
    });
    accept("1");
    let route = outcome.unwrap();
    let (_, why) = route.rejected.iter().find(|(name, _)| name == "rdma").unwrap();
    assert!(route.transport == "tcp" && why.message().contains("no rail works"), "{why}");
}
