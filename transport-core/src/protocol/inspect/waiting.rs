//! What waits, for an observer. There may be millions, so it takes their ids and then a few at a time.

use std::time::Instant;

use super::View;
use crate::{
    key,
    monitor::{Kind, Stage, Waiting, clip},
    protocol::{PeerId, ids::Id, inbound::Wanted, operation::Operation},
};

/// The default of `max_name_bytes`, so only a worker that raises that has names cut short.
const MAX_NAME_BYTES: usize = 4 << 10;

/// A table of things that wait. Each [`Kind`] is in one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Table {
    Receives,
    Arrivals,
    Sends,
    Requests,
    Publications,
}

fn kind_of_receive(wanted: &Wanted) -> Option<Kind> {
    match wanted {
        Wanted::Key | Wanted::Any | Wanted::Offer(_) => Some(Kind::Recv),
        Wanted::Inbox => Some(Kind::Inbox),
        Wanted::Fetch { .. } => Some(Kind::Fetch),
        Wanted::Link => None,
    }
}

impl View<'_> {
    pub fn len_of(&self, table: Table) -> usize {
        match table {
            Table::Receives => self.inbound.count(),
            Table::Arrivals => self.inbound.arrival_ids().len(),
            Table::Sends => self.outbound.count(),
            Table::Requests => self.catalog.request_ids().len(),
            Table::Publications => self.catalog.count(),
        }
    }

    /// Appends the table's ids, of which the lowest is the oldest. It follows no pointer.
    pub fn copy_ids(&self, table: Table, ids: &mut Vec<u64>) {
        match table {
            Table::Receives => self.inbound.receive_ids().for_each(|id| ids.push(id.number())),
            Table::Arrivals => self.inbound.arrival_ids().for_each(|id| ids.push(id.number())),
            Table::Sends => self.outbound.ids().for_each(|id| ids.push(id.number())),
            Table::Requests => self.catalog.request_ids().for_each(|id| ids.push(id.number())),
            Table::Publications => self.catalog.ids().for_each(|id| ids.push(id.number())),
        }
    }

    /// `None` if it has ended since, or is not one to show.
    pub fn kind_of(&self, table: Table, id: u64) -> Option<Kind> {
        match table {
            Table::Receives => kind_of_receive(self.inbound.inspect_receive(Id::new(id))?.1),
            Table::Arrivals => self.inbound.inspect_unclaimed(Id::new(id)).map(|_| Kind::Unclaimed),
            Table::Sends => {
                let (operation, ..) = self.outbound.inspect(Id::new(id))?;
                Some(if operation.slot().is_some() { Kind::Send } else { Kind::Answer })
            }
            Table::Requests => self.catalog.inspect_request(Id::new(id)).map(|_| Kind::Requested),
            Table::Publications => self.catalog.inspect(Id::new(id)).map(|_| Kind::Published),
        }
    }

    /// Likewise.
    pub fn describe(&self, table: Table, id: u64) -> Option<Waiting> {
        let kind = self.kind_of(table, id)?;
        Some(match table {
            Table::Receives => {
                let (operation, wanted, stage, nbytes) =
                    self.inbound.inspect_receive(Id::new(id))?;
                let peer = operation.peer().and_then(|peer| self.cx.peers.get(peer));
                let is_bound = peer.is_none_or(|peer| peer.is_bound(operation.id()));
                let any_step = matches!(wanted, Wanted::Inbox | Wanted::Fetch { latest: true, .. });
                Waiting {
                    stage: if is_bound { stage } else { Stage::Connecting },
                    step: Some(operation.step()).filter(|_| !any_step),
                    nbytes,
                    ..self.operation_row(kind, operation)
                }
            }
            Table::Arrivals => {
                let (place, edge, nbytes, since) = self.inbound.inspect_unclaimed(Id::new(id))?;
                let row = self.row(kind, Some(place.peer), key::split(edge), since);
                Waiting { step: Some(place.step), nbytes: Some(nbytes), ..row }
            }
            Table::Sends => {
                let (operation, stage, nbytes) = self.outbound.inspect(Id::new(id))?;
                Waiting { stage, nbytes: Some(nbytes), ..self.operation_row(kind, operation) }
            }
            Table::Requests => {
                let it = self.catalog.inspect_request(Id::new(id))?;
                Waiting {
                    step: it.version,
                    ..self.row(kind, Some(it.peer), (&it.name, ""), it.since)
                }
            }
            Table::Publications => {
                let (operation, stage, nbytes, readers_left) = self.catalog.inspect(Id::new(id))?;
                let row = self.operation_row(kind, operation);
                Waiting { stage, peer: None, nbytes: Some(nbytes), readers_left, ..row }
            }
        })
    }

    fn operation_row(&self, kind: Kind, it: &Operation) -> Waiting {
        Waiting {
            step: Some(it.step()),
            time_left: it.deadline().map(|at| at.saturating_duration_since(self.cx.env.now())),
            ..self.row(kind, it.peer(), key::split(it.key().edge()), it.since())
        }
    }

    fn row(
        &self,
        kind: Kind,
        peer: Option<PeerId>,
        (name, devices): (&str, &str),
        since: Instant,
    ) -> Waiting {
        Waiting {
            kind,
            stage: Stage::Waiting,
            peer: peer.and_then(|it| self.cx.peers.get(it)).map(|it| it.name().to_string()),
            name: clip(name, MAX_NAME_BYTES),
            devices: clip(devices, MAX_NAME_BYTES),
            step: None,
            nbytes: None,
            age: self.cx.env.now().saturating_duration_since(since),
            time_left: None,
            readers_left: None,
        }
    }
}
