//! Answering an observer.
//!
//! The status is gathered on a thread that lives only for that, one request at a time. It takes the
//! worker's lock for a few rows at a time, so it is not of one instant.

use std::{collections::BTreeMap, sync::Arc};

use tokio::{sync::oneshot, time::timeout};

use super::Engine;
use crate::{
    Error, Result,
    monitor::{
        self, ANSWER_LIMIT, Hint, Kind, Matcher, PeerStatus, Query, RouteStatus, Status, Waiting,
        merge_hints,
    },
    net::Channel,
    protocol::Table,
    value::codec,
};

const MAX_PEERS: usize = 256;
const MAX_OF_A_KIND: usize = 256;
/// The rows that are read under one hold of the lock.
const SLICE: usize = 128;

const TABLES: [Table; 5] =
    [Table::Receives, Table::Arrivals, Table::Sends, Table::Requests, Table::Publications];

/// Taken while a status is gathered, so that observers together use one core at most.
#[derive(Default)]
pub(super) struct StatusTurn(Arc<tokio::sync::Mutex<()>>);

impl Engine {
    /// An observer that goes away or misbehaves is nothing to warn of.
    pub(super) async fn answer_observer(self: Arc<Self>, mut channel: Channel) {
        let exchange = async {
            let query = channel.recv().await?;
            let status = self.encode_status(query).await?;
            monitor::answer(&mut channel, status.into()).await
        };
        if let Ok(Err(error)) = timeout(ANSWER_LIMIT, exchange).await {
            tracing::debug!(target: "tensorlane", %error, "cannot answer an observer");
        }
    }

    async fn encode_status(self: Arc<Self>, query: Query) -> Result<Vec<u8>> {
        let turn = self.status_turn.0.clone().lock_owned().await;
        let (sender, status) = oneshot::channel();
        let thread = std::thread::Builder::new().name("tensorlane-stat".into()).spawn(move || {
            let mut bytes = Vec::new();
            codec::put(&mut bytes, &self.status(query));
            drop((turn, self));
            let _ = sender.send(bytes);
        });
        thread.map_err(|cause| Error::io("cannot start a thread", cause))?;
        status.await.map_err(|_| Error::unavailable("its thread has ended"))
    }

    fn status(&self, query: Query) -> Status {
        let (uptime, is_closing, totals, mut ranks) = self.state.read(|machine| {
            let view = machine.view();
            (view.uptime(), view.check_open().is_err(), view.totals(), view.rank_peers())
        });
        ranks.sort_unstable();
        let peers = ranks.iter().take(MAX_PEERS).filter_map(|&(.., id)| {
            let peer = self.state.read(|machine| machine.view().describe_peer(id))?;
            let routes = self.state.connection(id).map(|it| it.paths().routes_by_type());
            let routes = routes.into_iter().flatten().map(|(of, it)| RouteStatus::new(&of, it));
            Some(PeerStatus { routes: routes.collect(), ..peer })
        });
        let mut status = Status {
            name: self.config.name.to_string(),
            address: self.address.clone(),
            incarnation: self.incarnation,
            process: std::process::id(),
            uptime,
            is_closing,
            totals,
            peers: peers.collect(),
            peers_left_out: ranks.len().saturating_sub(MAX_PEERS),
            waiting: Vec::new(),
            counts: Vec::new(),
            hints: Vec::new(),
            hints_cut_short: false,
        };
        if query == Query::Everything {
            let ids = TABLES.map(|table| (table, self.ids(table)));
            (status.waiting, status.counts) = self.oldest(&ids);
            (status.hints, status.hints_cut_short) = self.hints(&ids, &status.waiting);
        }
        status
    }

    /// Oldest first.
    fn ids(&self, table: Table) -> Vec<u64> {
        // Filled first, so that its pages are not faulted in under the lock.
        let mut ids = vec![1; self.state.read(|machine| machine.view().len_of(table)) + SLICE];
        ids.clear();
        self.state.read(|machine| machine.view().copy_ids(table, &mut ids));
        ids.sort_unstable();
        ids
    }

    /// The oldest of each kind, and how many there are.
    fn oldest(&self, ids: &[(Table, Vec<u64>)]) -> (Vec<Waiting>, Vec<(Kind, usize)>) {
        let (mut rows, mut counts) = (Vec::new(), BTreeMap::<Kind, usize>::new());
        for (table, ids) in ids {
            for slice in ids.chunks(SLICE) {
                self.state.read_in_turn(|machine| {
                    let view = machine.view();
                    for &id in slice {
                        let Some(kind) = view.kind_of(*table, id) else { continue };
                        let count = counts.entry(kind).or_default();
                        *count += 1;
                        if *count <= MAX_OF_A_KIND {
                            rows.extend(view.describe(*table, id).map(|row| (id, row)));
                        }
                    }
                });
            }
        }
        rows.sort_unstable_by_key(|(id, _)| *id);
        (rows.into_iter().map(|(_, row)| row).collect(), counts.into_iter().collect())
    }

    /// Compares each of the `listed` with all of the opposite kind. Says whether it gave up.
    fn hints(&self, ids: &[(Table, Vec<u64>)], listed: &[Waiting]) -> (Vec<Hint>, bool) {
        let (mut hints, mut is_cut_short) = (Vec::new(), false);
        for (anchors, others, table) in [
            (Kind::Recv, Kind::Unclaimed, Table::Arrivals),
            (Kind::Unclaimed, Kind::Recv, Table::Receives),
            (Kind::Requested, Kind::Published, Table::Publications),
            (Kind::Published, Kind::Requested, Table::Requests),
        ] {
            let mut matcher = Matcher::new(listed.iter().filter(|it| it.kind == anchors));
            let ids = ids.iter().filter(|it| it.0 == table && !matcher.is_empty());
            for slice in Vec::from_iter(ids.flat_map(|(_, ids)| ids.chunks(SLICE))) {
                if matcher.is_exhausted() {
                    is_cut_short = true;
                    break;
                }
                let rows = self.state.read_in_turn(|machine| {
                    Vec::from_iter(
                        slice.iter().filter_map(|&id| machine.view().describe(table, id)),
                    )
                });
                rows.iter().filter(|it| it.kind == others).for_each(|it| matcher.offer(it));
            }
            hints.extend(matcher.into_hints());
        }
        (merge_hints(&hints), is_cut_short)
    }
}
