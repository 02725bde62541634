//! What UCX may use where nobody has asked for it.

use std::path::Path;

use transport_core::{Code, Error, Result, transport::is_privileged};

use crate::{settings::Options, ucp::Resource};

/// `tcp` takes writes from whoever connects, `sysv` segments are open to the user's whole group,
/// and `cma` loosens the ptrace policy.
const WITHHELD: [&str; 3] = ["tcp", "sysv", "cma"];

/// Ends each description of a restricted UCX.
pub(crate) const NOTE: &str = "its tcp, sysv and cma are used only where `ucx` is named";
pub(crate) const REMEDY: &str = "to use all of UCX, name `ucx` among the transports on both sides";

pub(crate) fn allows(resource: &Resource) -> bool {
    !WITHHELD.contains(&&*resource.transport)
}

/// The option that leaves only the transports of `allowed`, each in the role that it has.
pub(crate) fn options(allowed: &[Resource]) -> Options {
    let role = |it: &Resource| if it.is_auxiliary { ":aux" } else { "" };
    let mut names =
        Vec::from_iter(allowed.iter().map(|it| format!("{}{}", it.transport, role(it))));
    names.sort_unstable();
    names.dedup();
    vec![(&["TLS"], names.join(","))]
}

pub(crate) fn refusal(why: impl Into<String>) -> Error {
    Error::new(Code::FailedPrecondition, why).with_remedy(REMEDY)
}

/// UCX's own variables choose modules to load and files to write.
pub(crate) fn check_program() -> Result<()> {
    match is_privileged() {
        true => Err(refusal("a set-user-ID program loads UCX only where `ucx` is named")),
        false => Ok(()),
    }
}

/// Only a fabric is left to reach another host, which can be told without loading UCX.
pub(crate) fn check_fabric() -> Result<()> {
    match Path::new("/dev/infiniband").exists() {
        true => Ok(()),
        false => Err(refusal(format!(
            "the peer is on another host or network namespace, UCX has no RDMA device, and {NOTE}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fabrics_and_gpus_stay_in_the_roles_that_they_had() {
        let found = [
            "-- tcp/eth0",
            "-- sysv/memory",
            "-- posix/memory",
            "-- rc_mlx5/mlx5_0:1",
            "-- rc_mlx5/mlx5_1:1",
            "a- ud_mlx5/mlx5_0:1",
            "-- cuda_copy/cuda",
            "-- cma/memory",
        ];
        let found = found.map(|it| format!("#      resource 0  :  md 0  dev 0  flags {it}"));
        let allowed = found.iter().filter_map(|line| Resource::parse_listed(line)).filter(allows);
        let options = options(&Vec::from_iter(allowed));
        assert_eq!(options, [(&["TLS"][..], "cuda_copy,posix,rc_mlx5,ud_mlx5:aux".to_owned())]);
    }
}
