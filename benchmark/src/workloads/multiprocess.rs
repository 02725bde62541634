//! The workloads that need fresh processes, or more than two. All run on the sender's host.

use std::time::{Duration, Instant};

use transport_core::{Code, Error, Result};

use crate::{
    Context,
    group::{Group, Request},
    table::Label,
    timing::{ROUNDS, percentile},
    usage::{KIB, MIB, Usage},
};

const MESH: usize = 64;
const READERS: usize = 8;
const PUBLISHED: usize = 128 * MIB;
/// Long enough for a link to free the buffers that it needs only during transfers.
const SETTLE: Duration = Duration::from_secs(3);

/// How the workers of a group are set up.
#[derive(Clone, Copy)]
pub(super) struct Setup<'a> {
    pub(super) context: &'a Context<'a>,
    pub(super) label: &'a Label,
    pub(super) encrypt: bool,
}

impl Setup<'_> {
    /// Starts `count` workers, and connects each to the rank that `peer_of` gives, if any. Also
    /// returns their addresses.
    fn group(
        self,
        count: usize,
        peer_of: fn(usize) -> Option<usize>,
    ) -> Result<(Group, Vec<String>)> {
        let Self { context, label, encrypt } = self;
        let mut group = Group::start(context, count)?;
        let start = |rank| (rank, Request::Start { rank, label: label.clone(), encrypt });
        let addresses: Vec<String> = group.call((0..count).map(start))?;
        let connect = |rank| (rank, connect_to(peer_of(rank), &addresses));
        group.run((0..count).map(connect)).map(|()| (group, addresses))
    }

    /// Ten times the keys, first with the receives waiting and then with the sends.
    pub(super) fn keys(self) -> Result<[f64; 2]> {
        self.growth(|group, count| {
            let receive = (1, Request::ReceiveKeys { from: 0, count });
            let send = (0, Request::SendKeys { to: 1, count });
            for [first, second] in [[&receive, &send], [&send, &receive]] {
                group.run([first.clone()])?;
                group.run([second.clone(), (0, Request::Finish), (1, Request::Finish)])?;
            }
            Ok(())
        })
    }

    pub(super) fn members(self) -> Result<[f64; 2]> {
        self.growth(|group, count| {
            let (send, receive) =
                (Request::SendMap { to: 1, count }, Request::ReceiveMap { from: 0, count });
            group.run([(0, send), (1, receive), (0, Request::Finish)])
        })
    }

    /// How many times the time and the memory of 10,000 it takes for 100,000. Each sample has fresh
    /// processes, as freed memory would hide what the next one needs.
    fn growth(self, work: impl Fn(&mut Group, usize) -> Result<()>) -> Result<[f64; 2]> {
        let mut samples = <[[Vec<f64>; 2]; 2]>::default();
        for _ in 0..ROUNDS {
            for (size, count) in [10_000, 100_000].into_iter().enumerate() {
                let (mut group, _) = self.group(2, |rank| (rank == 1).then_some(0))?;
                // So that what any first use costs does not count as that of 10,000.
                work(&mut group, 100)?;
                let before: f64 = group.call_all::<f64>(&Request::ResetPeak)?.iter().sum();
                let started = Instant::now();
                work(&mut group, count)?;
                samples[0][size].push(started.elapsed().as_secs_f64());
                let after = group.call_all::<Usage>(&Request::Usage)?;
                samples[1][size].push(after.iter().map(|it| it.peak).sum::<f64>() - before);
            }
        }
        Ok(samples.map(|[mut few, mut many]| percentile(&mut many, 50) / percentile(&mut few, 50)))
    }

    /// From one peer each to all-to-all: the most threads that a worker gains, and the KiB that
    /// each further peer takes of a worker, on average, once they have exchanged values and gone idle.
    pub(super) fn mesh(self) -> Result<[f64; 2]> {
        let (mut group, addresses) = self.group(MESH, |rank| (rank % 2 == 1).then(|| rank - 1))?;
        let exchange = |group: &mut Group, peers: fn(usize) -> Vec<usize>| {
            group.run((0..MESH).map(|rank| (rank, Request::Exchange(peers(rank)))))?;
            std::thread::sleep(SETTLE);
            group.call_all::<Usage>(&Request::Usage)
        };
        let before = exchange(&mut group, |rank| vec![rank ^ 1])?;
        group.run((0..MESH).map(|rank| (rank, connect_to(0..rank & !1, &addresses))))?;
        let after =
            exchange(&mut group, |rank| (1..MESH).map(|step| (rank + step) % MESH).collect())?;
        let pairs = || before.iter().zip(&after);
        let threads = pairs().map(|(before, after)| after.threads - before.threads);
        let memory: f64 = pairs().map(|(before, after)| after.resident - before.resident).sum();
        Ok([threads.fold(0.0, f64::max), memory / (MESH * (MESH - 2) * KIB) as f64])
    }

    /// The total rate of eight readers, as a percentage of one's, and the MiB by which the
    /// publisher grows meanwhile.
    pub(super) fn readers(self, seconds: Duration) -> Result<[f64; 2]> {
        let (mut group, _) = self.group(1 + READERS, |rank| (rank > 0).then_some(0))?;
        let allocate = |rank| (rank, Request::Allocate { len: PUBLISHED, publishes: rank == 0 });
        group.run((0..=READERS).map(allocate))?;
        let before: Vec<f64> = group.call([(0, Request::ResetPeak)])?;
        let mut time = |readers, times| {
            // New, empty destinations, so that only timed fetches can pass the check.
            group.run((1..=readers).map(allocate))?;
            let started = Instant::now();
            group.run((1..=readers).map(|rank| (rank, Request::Fetch { from: 0, times })))?;
            Ok::<_, Error>(started.elapsed().as_secs_f64())
        };
        let times = ((seconds / ROUNDS).as_secs_f64() / time(READERS, 1)?).ceil() as usize;
        let share = |_| Ok(100.0 * time(1, READERS * times)? / time(READERS, times)?);
        let mut shares = (0..ROUNDS).map(share).collect::<Result<Vec<_>>>()?;
        let sums = group.call_all::<Vec<u32>>(&Request::Checksums)?;
        if sums.iter().any(|it| *it != sums[0]) {
            return Err(Error::new(Code::DataLoss, "what was fetched differs from its source"));
        }
        let after: Vec<Usage> = group.call([(0, Request::Usage)])?;
        Ok([percentile(&mut shares, 50), (after[0].peak - before[0]).max(0.0) / MIB as f64])
    }
}

fn connect_to(ranks: impl IntoIterator<Item = usize>, addresses: &[String]) -> Request {
    Request::Connect(ranks.into_iter().map(|rank| (rank, addresses[rank].clone())).collect())
}
