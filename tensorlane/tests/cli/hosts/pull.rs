//! `serve` and `pull` between hosts, and on small disks.

use std::{path::Path, process::Output};

use super::Host;
use crate::{
    command::{Listener, assert_fails, json_lines, run, tensorlane},
    pull::{Folders, MIB, moved, pull, tree},
};

const LEN: usize = 16 * MIB;

/// A server's host and three more on one switch, which is the last. The server's link is slow.
fn network() -> [Host; 5] {
    let hosts: [Host; 5] = std::array::from_fn(|_| Host::new());
    let [ends @ .., switch] = &hosts;
    switch.shell("ip link add switch type bridge && ip link set switch up");
    for (number, host) in (1..).zip(ends) {
        let (port, at) = (format!("port{number}"), host.0.id());
        switch.shell(&format!("ip link add {port} type veth peer name veth netns {at}; ip link set {port} master switch up"));
        host.shell(&format!(
            "ip address add 192.0.2.{number}/24 dev veth; ip link set dev veth up"
        ));
        // Or they would meet there, and share memory.
        host.shell("mount -t tmpfs own /dev/shm");
    }
    hosts[0].shell("tc qdisc add dev veth root tbf rate 80mbit burst 256kb latency 20ms");
    hosts
}

/// Three pulls at once. Returns their outputs, and the bytes that left the server's host.
fn pull_together(serving: &[&str], pulling: &[&str]) -> (Vec<Output>, usize) {
    let (folders, [origin, hosts @ .., _switch]) = (Folders::with_model(LEN), network());
    let mut serve = tensorlane(&["serve", "--listen", "0.0.0.0:0"]);
    let server = Listener::start(&mut origin.inside(&[], serve.arg(&folders.from).args(serving)));
    let to = |host: &Host| folders.to.join(host.0.id().to_string());
    let start =
        |host: &Host| host.inside(&[], pull(&server.address, &to(host)).args(pulling)).spawn();
    let pulls = hosts.each_ref().map(start).map(|it| it.unwrap().wait_with_output().unwrap());
    hosts.iter().for_each(|host| assert_eq!(tree(&to(host)), tree(&folders.from), "{pulls:?}"));
    let sent = origin.shell("cat /sys/class/net/veth/statistics/tx_bytes");
    (pulls.into(), sent.trim().parse().unwrap())
}

#[test]
#[ignore = "needs namespaces; scripts/test runs it"]
fn hosts_that_pull_together_relay_unless_they_are_told_not_to() {
    let (_, sent) = pull_together(&[], &[]);
    assert!(sent < LEN * 3 / 2, "{sent}");
    let (outputs, sent) = pull_together(&[], &["--no-relay"]);
    assert!(sent > 3 * LEN && outputs.iter().all(|it| json_lines(it)[0]["relayed"] == 0), "{sent}");
}

#[test]
#[ignore = "needs namespaces; scripts/test runs it"]
fn relays_encrypt_where_only_the_server_asks_for_it() {
    // It counts the packets between the other hosts that are full of one letter.
    let counted = |options: &[&str]| {
        let (folders, [origin, a, b, _, switch]) = (Folders::new(), network());
        crate::pull::write(folders.from.join("letters"), vec![b'A'; LEN]);
        let rule = "ip saddr != 192.0.2.1 @th,4096,64 0x4141414141414141 counter";
        let chain = "type filter hook input priority 0";
        for host in [&a, &b] {
            host.shell(&format!(
                "nft 'add table ip t; add chain ip t c {{ {chain}; }}; add rule ip t c {rule}'"
            ));
        }
        let mut serve = tensorlane(&["serve", "--listen", "192.0.2.1:0"]);
        let server =
            Listener::start(&mut origin.inside(&[], serve.arg(&folders.from).args(options)));
        let start = |host: &Host| {
            host.inside(&[], &pull(&server.address, &folders.to.join(host.0.id().to_string())))
                .spawn()
        };
        let reports =
            [&a, &b].map(start).map(|it| json_lines(&it.unwrap().wait_with_output().unwrap()));
        assert!(reports.iter().any(|it| it[0]["relayed"] != 0));
        drop(switch);
        [a, b].iter().any(|host| !host.shell("nft list ruleset").contains("packets 0 "))
    };
    assert_eq!([counted(&[]), counted(&["--encrypt"])], [true, false]);
}

#[test]
#[ignore = "needs namespaces; scripts/test runs it"]
fn a_full_disk_fails_a_pull_which_loses_nothing_and_resumes_once_there_is_room() {
    let (folders, host) = (Folders::with_model(LEN), Host::new());
    let resize = |mebibytes| host.shell(&format!("mount -o remount,size={mebibytes}m /dev/shm"));
    let serve =
        || Listener::start(&mut host.inside(&[], tensorlane(&["serve"]).arg(&folders.from)));
    let pull =
        |server: &Listener| host.inside(&[], &pull(&server.address, Path::new("/dev/shm/to")));
    let copy = || tree(format!("/proc/{}/root/dev/shm/to", host.0.id()).as_ref());
    host.shell("mount -t tmpfs -o size=8m small /dev/shm");

    let server = serve();
    assert_fails(&run(&mut pull(&server)), 1, &["No space left", "16.78 MB", "8.39 MB free"]);
    assert_eq!(copy().len(), 0);
    // As a pull of another version has left it.
    host.shell(&format!("head -c 8M /dev/zero >/dev/shm/to/.tensorlane-{:016}.part", 0));
    resize(17);
    moved(&mut pull(&server));
    let old = copy();

    resize(28);
    folders.write_model(LEN, 1);
    let server = serve();
    assert_fails(&run(&mut pull(&server)), 1, &["/dev/shm/to/model-", "No space left", "resumes"]);
    let left = copy();
    assert!(old.iter().all(|(name, digest)| left[name] == *digest));
    resize(33);
    assert!(moved(&mut pull(&server)) < LEN / 2);
    assert_eq!(copy(), tree(&folders.from));
}
