//! What this process takes of the machine.

use std::{fs, time::Duration};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use transport_core::{Error, Result};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;

/// Sizes are in bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub(crate) threads: f64,
    /// Resident memory that is no file's. Shared memory counts in full, on both sides.
    pub(crate) resident: f64,
    /// The most that was resident since [`reset_peak`], files included.
    pub(crate) peak: f64,
}

impl Usage {
    pub(crate) fn now() -> Result<Self> {
        const PATH: &str = "/proc/self/status";
        let status = fs::read_to_string(PATH).map_err(|cause| Error::io(PATH, cause))?;
        let field = |name: &str| {
            let text = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
            let number = text.and_then(|text| text.split_whitespace().next()?.parse::<f64>().ok());
            number.ok_or_else(|| Error::unavailable(format!("the kernel does not report {name}")))
        };
        Ok(Self {
            threads: field("Threads")?,
            resident: (field("RssAnon")? + field("RssShmem")?) * KIB as f64,
            peak: field("VmHWM")? * KIB as f64,
        })
    }
}

/// Lowers the peak to the present, and returns that.
pub(crate) fn reset_peak() -> Result<f64> {
    const PATH: &str = "/proc/self/clear_refs";
    fs::write(PATH, "5").map_err(|cause| Error::io(PATH, cause))?;
    Ok(Usage::now()?.peak)
}

pub(crate) fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}
