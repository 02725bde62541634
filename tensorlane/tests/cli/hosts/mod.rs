//! The command between hosts and containers, made of namespaces, and with a real model. These need
//! `unshare`, `nsenter`, `ip` and root, so plain `cargo test` lists them as ignored, and
//! `scripts/test` runs them.

mod pull;

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use crate::command::{Listener, Scratch, assert_fails, json_lines, model, run, tensorlane};

const UCX: Option<&str> = if cfg!(feature = "ucx") { Some("ucx") } else { None };

/// A network and a mount namespace, which last as long as the process that holds them.
struct Host(Child);

impl Host {
    fn new() -> Self {
        let mut holder = Command::new("unshare");
        holder.args([
            "--net",
            "--mount",
            "sh",
            "-c",
            // UCX finds interfaces in sysfs, which shows the namespace that mounted it.
            "mount -t sysfs sysfs /sys; ip link set lo up && echo ready && exec cat",
        ]);
        let mut host = Self(holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let ready = BufReader::new(host.0.stdout.take().unwrap()).lines().next();
        assert!(ready.is_some(), "cannot make namespaces");
        host
    }

    /// Two hosts joined by a veth pair, with these addresses.
    fn pair(addresses: [&str; 2]) -> [Self; 2] {
        let hosts = [Self::new(), Self::new()];
        hosts[0].shell(&format!(
            "ip link add name veth type veth peer name veth netns {}",
            hosts[1].0.id()
        ));
        for (host, address) in hosts.iter().zip(addresses) {
            let at_once = if address.contains(':') { "nodad" } else { "" };
            host.shell(&format!(
                "ip address add {address} dev veth {at_once} && ip link set dev veth up"
            ));
        }
        // The kernel takes up to a second to say so, and until then UCX passes the interface over.
        let running = "until ip link show dev veth | grep -q 'state UP'; do sleep 0.02; done";
        hosts.iter().for_each(|host| drop(host.shell(&format!("timeout 30 sh -c \"{running}\""))));
        hosts
    }

    /// `command`, to be run here behind `wrapper`.
    fn inside(&self, wrapper: &[&str], command: &Command) -> Command {
        let mut inside = Command::new("nsenter");
        inside.args(["--net", "--mount", "--target", &self.0.id().to_string()]).args(wrapper);
        inside
            .arg(command.get_program())
            .args(command.get_args())
            .env("TENSORLANE_SECRET", "sixteen or more bytes");
        inside.stdout(Stdio::piped()).stderr(Stdio::piped());
        inside
    }

    #[track_caller]
    fn shell(&self, script: &str) -> String {
        let output = run(&mut self.inside(&[], Command::new("sh").args(["-ec", script])));
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Moves the scratch file, and returns the receiver's address and the route that `doctor` saw.
#[track_caller]
fn copy(
    scratch: &Scratch,
    [from, to]: [&Host; 2],
    wrapper: &[&str],
    listen: &str,
    options: &[&str],
) -> (String, serde_json::Value) {
    // Each side has to ask for UCX itself.
    let ours = if options.contains(&"ucx") { options } else { &[] };
    let receiver = Listener::start(
        &mut to.inside(wrapper, scratch.recv().args(["--listen", listen]).args(ours)),
    );
    let doctor = tensorlane(&[&["doctor", "--json", "--to", &receiver.address], options].concat());
    let route = json_lines(&run(&mut from.inside(wrapper, &doctor))).pop().unwrap();
    let sent = json_lines(&run(
        &mut from.inside(wrapper, scratch.send(&receiver).arg("--json").args(options))
    ));
    assert_eq!(sent[0]["transport"], route["transport"]);
    let address = receiver.address.clone();
    assert!(receiver.finish().status.success());
    scratch.assert_copied();
    fs::remove_file(&scratch.output).unwrap();
    (address, route)
}

fn gpt2() -> Vec<u8> {
    let path = std::env::var("TENSORLANE_TEST_MODEL")
        .expect("scripts/test sets this to GPT-2's model.safetensors");
    let bytes = fs::read(path).unwrap();
    assert_eq!(safetensors::SafeTensors::deserialize(&bytes).unwrap().len(), 160);
    bytes
}

#[test]
#[ignore = "needs namespaces and a download; scripts/test runs it"]
fn gpt2_moves_between_two_hosts_over_each_transport() {
    let (scratch, [a, b]) = (Scratch::new(&gpt2()), Host::pair(["192.0.2.1/24", "192.0.2.2/24"]));
    for transport in ["shm", "tcp", "quic"].into_iter().chain(UCX) {
        let (_, route) = copy(&scratch, [&a, &b], &[], "192.0.2.2:0", &["--transport", transport]);
        assert_eq!(route["transport"], transport);
    }
}

#[test]
#[ignore = "needs a download; scripts/test runs it"]
fn gpt2_moves_through_the_c_plugin() {
    let (scratch, plugin) =
        (Scratch::new(&gpt2()), std::env::var("TENSORLANE_TEST_C_PLUGIN").unwrap());
    let receiver = Listener::start(scratch.recv().args(["--plugin", &plugin]));
    let sent = json_lines(&run(scratch.send(&receiver).args(["--json", "--plugin", &plugin])));
    assert!(sent[0]["transport"] == "c-tcp" && receiver.finish().status.success());
    scratch.assert_copied();
}

#[test]
#[ignore = "needs namespaces; scripts/test runs it"]
fn a_wildcard_listener_advertises_an_address_that_the_peer_reaches() {
    let scratch = Scratch::new(&model(1 << 20));
    for (addresses, wildcard, expected) in [
        (["192.0.2.1/24", "192.0.2.2/24"], "0.0.0.0:0", "192.0.2.2:"),
        (["192.0.2.1/24", "192.0.2.2/24"], "[::]:0", "192.0.2.2:"),
        (["2001:db8::1/64", "2001:db8::2/64"], "[::]:0", "[2001:db8::2]:"),
    ] {
        let [a, b] = Host::pair(addresses);
        for host in [&a, &b] {
            // As a container engine leaves it: the same address on both, and leading nowhere.
            host.shell("ip link add bridge0 index 1000 type veth peer name stub0; ip address add 198.51.100.1/24 dev bridge0; ip link set bridge0 up");
            // As Debian's installer leaves it.
            host.shell("mount -t tmpfs private /dev/shm; echo 127.0.1.1 $(uname -n) >/dev/shm/hosts; mount --bind /dev/shm/hosts /etc/hosts");
        }
        for transport in ["tcp", "quic"].into_iter().chain(UCX) {
            let (address, _) = copy(&scratch, [&a, &b], &[], wildcard, &["--transport", transport]);
            assert!(address.starts_with(expected), "{address}");
        }
    }
}

#[test]
#[ignore = "needs namespaces; scripts/test runs it"]
fn link_local_addresses_work_with_a_zone_and_are_refused_without_brackets() {
    let (scratch, [a, b]) =
        (Scratch::new(&model(1 << 20)), Host::pair(["fe80::1/64", "fe80::2/64"]));
    for transport in ["tcp", "quic"] {
        let listen = ["--listen", "[fe80::2%veth]:0"];
        let mut receiver = Listener::start(&mut b.inside(&[], scratch.recv().args(listen)));
        let (zoned, port) = receiver.address.split_once("]:").unwrap();
        assert!(zoned.starts_with("[fe80::2%"), "{zoned}");
        let [bare, ours] = [format!("fe80::2%veth:{port}"), format!("[fe80::2%veth]:{port}")];
        receiver.address = bare;
        assert_fails(&run(&mut a.inside(&[], &scratch.send(&receiver))), 2, &["brackets"]);
        receiver.address = ours;
        let options = ["--json", "--transport", transport];
        let sent = json_lines(&run(&mut a.inside(&[], scratch.send(&receiver).args(options))));
        assert!(sent[0]["transport"] == transport && receiver.finish().status.success());
        scratch.assert_copied();
    }
}

#[test]
#[ignore = "needs namespaces; scripts/test runs it"]
fn hosts_that_share_only_a_kernel_fall_back_to_the_network_and_say_why() {
    let (scratch, [a, b]) =
        (Scratch::new(&model(1 << 20)), Host::pair(["192.0.2.1/24", "192.0.2.2/24"]));
    b.shell("mount -t tmpfs private /dev/shm");
    let (_, route) = copy(&scratch, [&a, &b], &[], "192.0.2.2:0", &[]);
    assert_eq!(route["transport"], "tcp");
    assert!(route["rejected"]["shm"].as_str().unwrap().contains("share neither"), "{route}");
    let (_, route) = copy(&scratch, [&a, &b], &["env", "UCX_TLS=sm"], "192.0.2.2:0", &[]);
    let why = if UCX.is_some() { "another host or network namespace" } else { "not compiled in" };
    assert!(
        route["transport"] == "tcp" && route["rejected"]["ucx"].as_str().unwrap().contains(why),
        "{route}"
    );
    assert_eq!(b.shell("ls -A /dev/shm"), "");

    let receiver =
        Listener::start(&mut b.inside(&[], scratch.recv().args(["--listen", "192.0.2.2:0"])));
    let only_shm = run(&mut a.inside(&[], scratch.send(&receiver).args(["--transport", "shm"])));
    assert_fails(&only_shm, 1, &["no transport works", "share neither"]);
}

#[test]
#[ignore = "needs namespaces; scripts/test runs it"]
fn shm_takes_the_ring_when_the_kernel_denies_cross_memory_attach() {
    let (scratch, host) = (Scratch::new(&model(20 << 20)), Host::new());
    // Sibling user namespaces may not trace each other, and sibling PID namespaces cannot see each other.
    for (namespace, why) in [("--map-root-user", "not permitted"), ("--pid", "PID namespaces")] {
        let wrapper = ["unshare", namespace, "--fork", "--kill-child"];
        let (_, route) = copy(&scratch, [&host, &host], &wrapper, "127.0.0.1:0", &[]);
        let detail = route["detail"].as_str().unwrap();
        assert!(
            route["transport"] == "shm" && detail.contains("two copies") && detail.contains(why),
            "{route}"
        );
    }
}

#[test]
#[ignore = "needs namespaces; scripts/test runs it"]
fn a_tiny_dev_shm_does_no_harm_and_fifty_pairs_of_killed_workers_leave_nothing() {
    let (scratch, host) = (Scratch::new(&model(128 << 20)), Host::new());
    host.shell("mount -t tmpfs -o size=4k tiny /dev/shm");
    assert_eq!(copy(&scratch, [&host, &host], &[], "127.0.0.1:0", &[]).1["transport"], "shm");

    let file = model(128 << 20);
    for _ in 0..50 {
        let mut receiver = Listener::start(&mut host.inside(&[], &scratch.recv()));
        let mut send =
            host.inside(&[], &tensorlane(&["send", "/dev/stdin", "--to", &receiver.address]));
        let mut sender = send.stdin(Stdio::piped()).spawn().unwrap();
        std::io::Write::write_all(sender.stdin.as_mut().unwrap(), &file[..50 << 20]).unwrap();
        assert_ne!(host.shell("grep -c tensorlane /proc/net/unix || :"), "0\n");
        sender.kill().and_then(|()| sender.wait()).unwrap();
        receiver.kill();
    }
    assert_eq!(host.shell("ls -A /dev/shm; grep tensorlane /proc/net/unix || :"), "");
    assert_eq!(scratch.files(), 1);
    copy(&scratch, [&host, &host], &[], "127.0.0.1:0", &[]);
}

#[test]
#[ignore = "needs namespaces; scripts/test runs it"]
fn a_full_disk_fails_both_sides_and_keeps_the_old_file() {
    let (scratch, host) = (Scratch::new(&model(20 << 20)), Host::new());
    host.shell("mount -t tmpfs -o size=1m small /dev/shm; echo old >/dev/shm/out");
    let receiver =
        Listener::start(&mut host.inside(&[], &tensorlane(&["recv", "-o", "/dev/shm/out"])));
    assert_fails(&run(&mut host.inside(&[], &scratch.send(&receiver))), 1, &["No space left"]);
    assert_fails(&receiver.finish(), 1, &["/dev/shm/out", "No space left"]);
    assert_eq!(host.shell("ls -A /dev/shm; cat /dev/shm/out"), "out\nold\n");
}

#[test]
#[cfg(feature = "ucx")]
#[ignore = "needs namespaces; scripts/test runs it"]
fn ucx_listens_only_on_the_interface_of_the_handshake() {
    let (scratch, [a, b]) = (Scratch::new(b""), Host::pair(["192.0.2.1/24", "192.0.2.2/24"]));
    b.shell("ip link add other type veth peer name stub; ip address add 198.51.100.1/24 dev other; ip link set other up; ip link set stub up");
    for (from, ip) in [(&a, "192.0.2.2"), (&b, "127.0.0.1")] {
        let listen = format!("{ip}:0");
        let options = ["--listen", &listen, "--transport", "ucx"];
        let receiver = Listener::start(&mut b.inside(&[], scratch.recv().args(options)));
        let send = ["send", "/dev/stdin", "--transport", "ucx", "--to", &receiver.address];
        let mut sender =
            from.inside(&[], &tensorlane(&send)).stdin(Stdio::piped()).spawn().unwrap();
        // More than the sender buffers, so the link stands by the time this returns.
        std::io::Write::write_all(sender.stdin.as_mut().unwrap(), &model(64 << 20)[..50 << 20])
            .unwrap();
        let sockets = b.shell("ss --no-header --listening --numeric --tcp");
        sender.kill().and_then(|()| sender.wait()).unwrap();
        let confined = sockets.lines().all(|line| line.contains(&format!(" {ip}:")));
        assert!(sockets.lines().count() >= 3 && confined, "{sockets}");
    }

    // The user's own choice of device does not widen that.
    let wrapper = ["env", "UCX_TLS=tcp", "UCX_NET_DEVICES=other"];
    let receiver =
        Listener::start(&mut b.inside(&wrapper, scratch.recv().args(["--transport", "ucx"])));
    let doctor = tensorlane(&["doctor", "--transport", "ucx", "--to", &receiver.address]);
    assert_fails(&run(&mut b.inside(&wrapper, &doctor)), 1, &["confined to lo"]);
}

#[test]
#[cfg(feature = "ucx")]
#[ignore = "needs namespaces; scripts/test runs it"]
fn ucx_loses_with_a_reason_when_the_kernel_denies_the_attach_that_it_chose() {
    let (scratch, host) = (Scratch::new(&model(1 << 20)), Host::new());
    let options = ["--transport", "ucx", "--transport", "tcp"];
    let sibling = |tls| ["env", tls, "unshare", "--map-root-user", "--fork", "--kill-child"];
    let (_, route) =
        copy(&scratch, [&host, &host], &sibling("UCX_TLS=sysv,cma"), "127.0.0.1:0", &options);
    let why = route["rejected"]["ucx"].as_str().unwrap_or_default();
    assert!(route["transport"] == "tcp" && why.contains("trial transfer failed"), "{route}");
    let (_, route) =
        copy(&scratch, [&host, &host], &sibling("UCX_TLS=sysv"), "127.0.0.1:0", &options);
    assert_eq!(route["transport"], "ucx");
}

#[test]
#[cfg(feature = "ucx")]
#[ignore = "needs namespaces, as ucx_perftest listens on every interface; scripts/test runs it"]
fn bench_holds_ucx_against_ucx_perftest() {
    let bench = "bench --json --ucx-perftest --transport ucx --seconds 0.01 --workload pingpong --workload stream";
    let (host, bench) = (Host::new(), tensorlane(&Vec::from_iter(bench.split(' '))));
    let lines = json_lines(&run(&mut host.inside(&["env", "UCX_TLS=sm"], &bench)));
    for workload in ["pingpong_p50", "stream_64MiB"] {
        let row =
            |name| lines.iter().find(|it| it["workload"] == workload && it["transport"] == name);
        let [ours, theirs] =
            ["ucx", "ucx_perftest"].map(|it| row(it).unwrap()["value"].as_f64().unwrap());
        let faster = if workload == "stream_64MiB" { ours / theirs } else { theirs / ours };
        let printed = row("ucx").unwrap()["speed_against"]["ucx_perftest"].as_f64().unwrap();
        assert!(faster > 0.0 && (printed / faster - 1.0).abs() < 1e-9, "{lines:?}");
    }
}

#[test]
#[ignore = "needs namespaces; scripts/test runs it"]
fn the_benchmarks_long_link_carries_a_value_and_no_faster_than_its_cap() {
    let far = ["bench", "--json", "--seconds", "1", "--workload", "far", "--transport", "tcp"];
    let share = json_lines(&run(&mut tensorlane(&far)))[0]["value"].as_f64().unwrap();
    assert!(share > 0.0 && share < 100.0, "{share}");
}
