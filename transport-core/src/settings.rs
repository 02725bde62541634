//! A worker's time limits, size limits and tuning.

use std::time::Duration;

use crate::{Error, Result};

/// Time limits, size limits and tuning. Start from `default()` and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// How long work waits for a peer that is not up yet. Default 30 s.
    pub connect_limit: Duration,
    /// How long a peer may stay silent before it counts as lost. Default 10 s.
    pub silence_limit: Duration,
    /// How long closing waits for pending deliveries. Default 5 s.
    pub linger: Duration,
    /// Whether each value is checked against a checksum of its source once it is in its
    /// destination. A mismatch is `DataLoss`. One side asking is enough. Default off.
    pub checksum: bool,
    /// How long a waiting caller polls the link before it parks; zero turns that off.
    /// Default 150 µs, or zero on one CPU.
    pub spin: Duration,
    /// Threads that move bulk data, for all peers together. Default: the CPUs, at most 8.
    pub bulk_threads: usize,
    /// The largest value that is sent without waiting for a receive. Default 64 KiB.
    pub eager_bytes: usize,
    /// The largest value that is streamed: moved between the frames, by the callers that wait for it.
    /// Larger ones take the bulk path. By default each transport has a limit of its own.
    pub stream_bytes: Option<usize>,
    /// How much one peer may send here eagerly before receives take it; the rest waits at the
    /// sender. Default 4 MiB.
    pub eager_window: usize,
    /// Memory for values, offers and fetches from all peers that nothing has claimed yet.
    /// Default 1 GiB.
    pub max_unclaimed_bytes: usize,
    /// Host memory through which transfers stage what their transport cannot reach. One
    /// peer may use half of it. Default 32 MiB.
    pub staging_bytes: usize,
    /// Dimensions of a tensor. Default 254.
    pub max_rank: usize,
    /// Bytes in the name of a key, a publication or a member. Default 4 KiB.
    pub max_name_bytes: usize,
    /// Nesting of bundles. Default 32.
    pub max_depth: usize,
    /// Members of a value, nested ones included. Default 2^20.
    pub max_members: usize,
    /// Page indices in a value. Default 2^24.
    pub max_pages: usize,
    /// Operations pending on this worker. Default 2^20.
    pub max_pending: usize,
    /// Bytes allocated for one receive without `out`. Default 64 GiB.
    pub max_receive_bytes: usize,
}

impl Default for Settings {
    fn default() -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            connect_limit: Duration::from_secs(30),
            silence_limit: Duration::from_secs(10),
            linger: Duration::from_secs(5),
            checksum: false,
            spin: Duration::from_micros(if cpus > 1 { 150 } else { 0 }),
            bulk_threads: cpus.min(8),
            eager_bytes: 64 << 10,
            stream_bytes: None,
            eager_window: 4 << 20,
            max_unclaimed_bytes: 1 << 30,
            staging_bytes: 32 << 20,
            max_rank: 254,
            max_name_bytes: 4 << 10,
            max_depth: 32,
            max_members: 1 << 20,
            max_pages: 1 << 24,
            max_pending: 1 << 20,
            max_receive_bytes: 64 << 30,
        }
    }
}

/// Longer times are cut to this, so that adding one to a clock reading cannot overflow.
pub(crate) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

impl Settings {
    pub(crate) fn checked(mut self) -> Result<Self> {
        let rules = [
            (self.silence_limit.as_millis() >= 100, "`silence_limit` must be at least 100 ms"),
            (self.spin.as_millis() <= 1000, "`spin` must be at most 1 s"),
            ((1..=256).contains(&self.bulk_threads), "`bulk_threads` must be from 1 to 256"),
            (self.eager_bytes <= 16 << 20, "`eager_bytes` must be at most 16 MiB"),
            (self.stream_bytes <= Some(1 << 30), "`stream_bytes` must be at most 1 GiB"),
            (self.staging_bytes >= 64 << 10, "`staging_bytes` must be at least 64 KiB"),
            (self.max_depth <= 256, "`max_depth` must be at most 256"),
        ];
        if let Some((_, rule)) = rules.iter().find(|(holds, _)| !holds) {
            return Err(Error::invalid(*rule));
        }
        for time in [&mut self.connect_limit, &mut self.silence_limit, &mut self.linger] {
            *time = FOREVER.min(*time);
        }
        Ok(self)
    }

    /// What stands for the silence limit where only a link is judged, and not its peer. A worker that
    /// is patient with paused peers still leaves a dead path soon.
    pub fn link_limit(&self) -> Duration {
        self.silence_limit.min(Duration::from_secs(60))
    }

    pub(crate) fn check_name(&self, name: &str) -> Result<()> {
        within(name.len(), self.max_name_bytes, "max_name_bytes", "a name's length")
    }

    pub(crate) fn check_rank(&self, rank: usize) -> Result<()> {
        within(rank, self.max_rank, "max_rank", "a tensor's rank")
    }

    pub(crate) fn check_depth(&self, depth: usize) -> Result<()> {
        within(depth, self.max_depth, "max_depth", "a bundle's depth")
    }

    pub(crate) fn check_members(&self, members: usize) -> Result<()> {
        within(members, self.max_members, "max_members", "the number of members")
    }

    pub(crate) fn check_pages(&self, pages: usize) -> Result<()> {
        within(pages, self.max_pages, "max_pages", "the number of pages")
    }

    pub(crate) fn check_pending(&self, pending: usize) -> Result<()> {
        within(pending, self.max_pending, "max_pending", "the number of pending operations")
    }

    pub(crate) fn check_unclaimed(&self, bytes: usize) -> Result<()> {
        within(bytes, self.max_unclaimed_bytes, "max_unclaimed_bytes", "unclaimed memory")
    }

    pub(crate) fn check_allocation(&self, bytes: usize) -> Result<()> {
        within(bytes, self.max_receive_bytes, "max_receive_bytes", "the size to allocate")
    }
}

#[inline]
fn within(amount: usize, limit: usize, setting: &str, what: &str) -> Result<()> {
    if amount > limit {
        return Err(Error::limit(format_args!("{what}, {amount},"), setting, limit));
    }
    Ok(())
}
