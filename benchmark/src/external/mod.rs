//! Baselines that other programs measure: `ucx_perftest` and `ib_read_bw`.

mod perftest;

use rustix::thread::{CpuSet, sched_getaffinity};
use transport_core::{Error, Result};

use self::perftest::Perftest;
use crate::table::Label;

/// Another program's benchmark, named after the transport that it is compared with.
#[derive(Clone, Copy)]
pub(crate) enum External {
    /// `ucx_perftest` over shared memory.
    Shm,
    /// `ucx_perftest` with the user's settings.
    Ucx,
    /// `ib_read_bw`.
    Rdma,
}

impl External {
    pub(crate) fn compared_with(self) -> Label {
        Label::new(match self {
            Self::Shm => "shm",
            Self::Ucx => "ucx",
            Self::Rdma => "rdma",
        })
    }

    pub(crate) fn label(self) -> Label {
        let name = if matches!(self, Self::Rdma) { "ib_read_bw" } else { "ucx_perftest" };
        Label { variant: self.tls().map(Into::into), ..Label::new(name) }
    }

    fn tls(self) -> Option<&'static str> {
        matches!(self, Self::Shm).then_some("sm")
    }

    pub(crate) fn runs_in(self, workload: &str) -> bool {
        match self {
            Self::Shm => workload == "pingpong",
            Self::Ucx => ["pingpong", "stream_64MiB"].contains(&workload),
            Self::Rdma => workload == "stream_1MiB",
        }
    }

    /// Twice the median of `tag_lat`, in seconds.
    pub(crate) fn round_trip(self, bytes: usize, count: usize) -> Result<f64> {
        ucx_perftest(self.tls(), "tag_lat", bytes, count, 1).map(|micros| 2e-6 * micros)
    }

    /// The seconds that each message of a stream takes, over a whole run.
    pub(crate) fn message_time(self, bytes: usize, count: usize) -> Result<f64> {
        match self {
            Self::Rdma => ib_read_bw(bytes, count).map(|rate| bytes as f64 / rate),
            _ => ucx_perftest(self.tls(), "tag_bw", bytes, count, 3).map(|micros| 1e-6 * micros),
        }
    }
}

/// Its mean bytes a second, on the first device and the GID that the transport's variables name.
fn ib_read_bw(bytes: usize, count: usize) -> Result<f64> {
    let (bytes, count) = (bytes.to_string(), count.max(5).to_string());
    let mut arguments = vec!["-F", "--output=bandwidth", "-s", &bytes, "-n", &count];
    let [devices, gid] =
        ["RDMA_DEVICE", "RDMA_GID_INDEX"].map(|it| std::env::var(it).unwrap_or_default());
    let first = devices.split(',').next().unwrap_or_default();
    let (device, port) = first.split_once(':').unwrap_or((first, ""));
    let chosen = [["-d", device], ["-i", port], ["-x", &gid]].map(|it| it.map(str::trim));
    arguments.extend(chosen.into_iter().filter(|[_, value]| !value.is_empty()).flatten());
    let (server, client) = (&arguments, &arguments);
    let perftest =
        Perftest { program: "ib_read_bw", package: "perftest", environment: &[], server, client };
    perftest
        .run(|report| Some(report.split_whitespace().next_back()?.parse::<f64>().ok()? * 1048576.0))
}

/// One of the figures after `Final:`, which are the count, and then the median, latest and
/// overall time.
fn ucx_perftest(
    tls: Option<&str>,
    test: &str,
    bytes: usize,
    count: usize,
    column: usize,
) -> Result<f64> {
    // It warms up for at most a tenth of the count.
    let (bytes, count) = (bytes.to_string(), count.max(20).to_string());
    // Both sides poll, so each needs a CPU to itself.
    let allowed = sched_getaffinity(None).map_err(|cause| Error::io("list the CPUs", cause))?;
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    let (Some(first), Some(second)) = (cpus.next(), cpus.next()) else {
        return Err(Error::unavailable("ucx_perftest needs two CPUs"));
    };
    let perftest = Perftest {
        program: "ucx_perftest",
        package: "ucx-utils",
        environment: &Vec::from_iter(tls.map(|tls| ("UCX_TLS", tls))),
        server: &["-c", &first.to_string()],
        client: &["-c", &second.to_string(), "-t", test, "-s", &bytes, "-n", &count],
    };
    perftest.run(|report| {
        let figures = report.lines().find_map(|line| line.strip_prefix("Final:"))?;
        figures.split_whitespace().nth(column)?.parse().ok()
    })
}
