//! Finding the part of a publication that a fetch asks for.
//!
//! A selection may name millions of pages or members, so the driver does this without the machine.
//! Until it reports back, the selection counts as a reader of the publication.

use std::sync::Arc;

use super::Request;
use crate::{
    Result, Settings, Value,
    protocol::{FetchPurpose, PeerId, PublicationId, SessionId, ids::ReceiveId},
    value::{Claimed, Outgoing, codec},
};

/// The bytes of a selection, and the members, pages and strings of its part, up to which handing it
/// to another thread costs more than it saves.
const LIGHT: usize = 1 << 10;

pub struct Selection {
    request: Request,
    ticket: Ticket,
    value: Value,
    settings: Arc<Settings>,
    may_queue: bool,
}

/// Whom a selection answers, and from what.
#[derive(Clone, Copy)]
pub struct Ticket {
    pub peer: PeerId,
    /// A fetch's id means nothing in a later session.
    pub session: SessionId,
    pub fetch: ReceiveId,
    pub publication: PublicationId,
    pub purpose: FetchPurpose,
    pub cost: usize,
}

/// What `Machine::selected` takes.
pub struct Selected(Ticket, Result<Chosen>);

pub enum Chosen {
    Part(Outgoing),
    /// The encoded spec of the part.
    Description(Vec<u8>),
}

impl Selection {
    /// Unless it `may_queue`, too many others are waiting already.
    pub(super) fn new(
        (request, ticket): (Request, Ticket),
        value: Value,
        settings: Arc<Settings>,
        may_queue: bool,
    ) -> Box<Self> {
        Box::new(Self { request, ticket, value, settings, may_queue })
    }

    /// Whether to run it on a thread that reads no frames.
    pub fn is_for_another_thread(&self) -> bool {
        let (mut bytes, mut budget) = (&*self.request.selection, LIGHT);
        self.may_queue
            && (bytes.len() > LIGHT
                || codec::take_select(&mut bytes, &self.settings)
                    .is_ok_and(|select| select.spend(&self.value, &mut budget).is_none()))
    }

    /// Lets go of the publication's value before it returns.
    pub fn run(self) -> Selected {
        Selected(self.ticket, self.choose())
    }

    fn choose(&self) -> Result<Chosen> {
        let select = codec::take_select(&mut &*self.request.selection, &self.settings)?;
        let part = select.apply(&self.value, &self.settings)?;
        if self.request.purpose != FetchPurpose::Describe {
            return Claimed::source(part).and_then(Outgoing::new).map(Chosen::Part);
        }
        let mut spec = Vec::new();
        codec::put_spec(&mut spec, &part);
        Ok(Chosen::Description(spec))
    }
}

impl Selected {
    pub(super) fn into_parts(self) -> (Ticket, Result<Chosen>) {
        (self.0, self.1)
    }
}
