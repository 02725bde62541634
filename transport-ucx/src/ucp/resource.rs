//! What UCX has found and what it has chosen, read from its own reports.

use std::fmt;

/// One of UCX's transports on one device.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Resource {
    pub(crate) transport: String,
    pub(crate) device: String,
    /// Whether it may only help other transports to connect.
    pub(crate) is_auxiliary: bool,
}

impl Resource {
    /// Whether it is an RDMA device. Those are named with their port, as `mlx5_0:1`.
    pub(crate) fn is_fabric(&self) -> bool {
        self.transport != "tcp" && self.device.contains(':')
    }

    fn parse(word: &str) -> Option<Self> {
        let (transport, device) = word.split_once('/')?;
        Some(Self { transport: transport.into(), device: device.into(), is_auxiliary: false })
    }

    /// Reads a line such as `#  resource 2 :  md 1  dev 1  flags a- ud_verbs/mlx5_0:1`.
    pub(crate) fn parse_listed(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        words.nth(1).filter(|word| *word == "resource")?;
        let flags = words.clone().skip_while(|word| *word != "flags").nth(1);
        let is_auxiliary = flags.is_some_and(|flags| flags.starts_with('a'));
        Some(Self { is_auxiliary, ..words.find_map(Self::parse)? })
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.transport, self.device)
    }
}

/// A transport that the endpoint uses.
pub(crate) struct Lane {
    pub(crate) resource: Resource,
    pub(crate) carries_messages: bool,
    /// Whether it reads the peer's memory, with no help from the peer's CPU.
    pub(crate) reads: bool,
    /// Whether the two ends find each other through it.
    pub(super) wires_up: bool,
    /// Whether messages, or parts of large ones, go through it to a socket.
    sends_over_tcp: bool,
}

impl Lane {
    /// Reads a line such as `lane[1]:  2:cma/memory.0 md[2] -> md[2]/cma/sysdev[255] rma_bw#0`.
    pub(crate) fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_once("lane[")?.1.split_once("]:")?.1.split_whitespace();
        let resource = Resource::parse(words.next()?.split_once(':')?.1.rsplit_once('.')?.0)?;
        let carries_messages = words.clone().any(|word| word == "am");
        let wires_up = words.clone().any(|word| word == "wireup");
        let reads = words.clone().any(|word| word.starts_with("rma_bw"));
        let sends_over_tcp = resource.transport == "tcp" && words.any(|it| it.starts_with("am"));
        Some(Self { resource, carries_messages, reads, wires_up, sends_over_tcp })
    }

    /// Whether an endpoint with these lanes sends messages over TCP.
    pub(crate) fn any_over_tcp(lanes: &[Self]) -> bool {
        lanes.iter().any(|lane| lane.sends_over_tcp)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lanes_are_read_from_old_and_new_releases() {
        let read = |line| {
            Lane::parse(line).map(|it| (it.resource.to_string(), it.carries_messages, it.reads))
        };
        let old =
            "#   lane[0]:  1:rc_verbs/rxe0:1.0 md[1]  -> md[1]/ib/sysdev[255] rma_bw#0 am am_bw#0";
        let new =
            "#   lane[1]: 12:tcp/eth0.100.0 md[0] -> md[0]/tcp/sysdev[255] seg 4294967295 am_bw#1";
        assert_eq!(read(old), Some(("rc_verbs/rxe0:1".into(), true, true)));
        assert_eq!(read(new), Some(("tcp/eth0.100".into(), false, false)));
        assert_eq!([old, new].map(|line| Lane::parse(line).unwrap().sends_over_tcp), [false, true]);
        assert_eq!(read("#   rma_bw: mds rndv_rkey_size 9"), None);
    }
}
