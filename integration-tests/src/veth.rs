//! Two hosts, made of network namespaces and a veth pair whose ends are both named `veth`.

use std::process::Command;

/// The second process's address. The first has 192.0.2.1.
pub(crate) const SECOND: &str = "192.0.2.2";

/// The second host makes the pair, and moves one end to its parent's namespace.
const CONNECT: &str = r#"
    ip link add name veth type veth peer name veth netns $PPID
    nsenter --net --target $PPID sh -ec 'ip address add 192.0.2.1/24 dev veth; ip link set dev veth up'
    ip address add 192.0.2.2/24 dev veth; ip link set dev veth up
    for at in $$ $PPID; do
        until nsenter --net --target $at ip link show dev veth | grep -q 'state UP'; do sleep 0.02; done
    done"#;

fn with_tools(program: &str) -> Command {
    let (mut command, path) = (Command::new(program), std::env::var("PATH").unwrap_or_default());
    command.env("PATH", format!("{path}:/usr/sbin:/sbin"));
    command
}

/// `program`, on a host of its own.
pub(crate) fn on_new_host(program: &Command, second: bool) -> Command {
    let mut command = with_tools("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    // UCX finds interfaces in sysfs, which shows the namespace that mounted it.
    let connect = if second { CONNECT } else { "" };
    let script = format!("mount -t sysfs sysfs /sys; ip link set lo up; {connect}\nexec \"$@\"");
    command.args(["--net", "--mount", "sh", "-ec", &script, "sh"]);
    command.arg(program.get_program()).args(program.get_args());
    command
}

/// Why hosts cannot be made here.
pub(crate) fn skip_reason() -> Option<String> {
    let mut check = Command::new("sh");
    check.args(["-ec", "for tool in nft tc ss ethtool; do command -v $tool; done"]);
    let works = on_new_host(&check, false).output().is_ok_and(|output| output.status.success());
    (!works).then(|| "it needs network namespaces, iproute2, nftables and ethtool".into())
}

/// Runs `script` on the host of a process, and returns what it prints.
#[track_caller]
pub(crate) fn run(process: u32, script: &str) -> String {
    let mut command = with_tools("nsenter");
    command.args(["--net", "--target", &process.to_string(), "sh", "-ec", script]);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}
