//! Choosing how a value travels, and writing the frame that announces it.

use crate::{
    Result,
    protocol::{
        PeerId,
        env::Env,
        ids::{ReceiveId, SendId},
        session::Session,
        wire::{Frame, TransferMode},
    },
    value::{HELD, Outgoing},
};

/// What a value is announced to.
#[derive(Clone, Copy)]
pub enum Addressee<'a> {
    Edge(&'a str),
    Fetch(ReceiveId),
}

pub struct Announcement<'a> {
    pub id: SendId,
    pub step: u64,
    pub peer: PeerId,
    pub to: Addressee<'a>,
    pub value: &'a Outgoing,
}

impl Announcement<'_> {
    /// Adds the frame to the session's journal. `written` runs as soon as it is there, unless the
    /// value's bytes are to share a write with it.
    #[inline]
    pub fn write(
        self,
        session: &mut Session,
        env: &Env,
        written: impl FnOnce(&mut Session),
    ) -> Result<TransferMode> {
        let Self { id, step, peer, to, value } = self;
        // A reader that has ended a step of its own may still ask for the latest version.
        if let Addressee::Edge(_) = to {
            session.dead_steps().check(step)?;
        }
        session.journal().check_room()?;
        let small = value.nbytes() == 0
            || value.nbytes() <= env.settings().eager_bytes && value.distinct.on_host();
        // About the memory that it needs at the receiver.
        let cost = if small { HELD.of_value(value.whole()) + value.nbytes() } else { 0 };
        let is_streamable = value.nbytes() <= session.streams().limit() && value.distinct.on_host();
        let mode = match (peer, to) {
            (PeerId::LOCAL, _) => TransferMode::Local,
            (_, Addressee::Edge(edge)) if !small && is_streamable => {
                let epoch = session.epoch().filter(|_| session.streams().is_ready(step, edge));
                epoch.map_or(TransferMode::Streamable, TransferMode::Streaming)
            }
            _ if !small && is_streamable => TransferMode::Streamable,
            (_, Addressee::Edge(edge)) if !small => session
                .prefetches()
                .asked_for(step, edge, value)
                .map_or(TransferMode::Bulk, TransferMode::Asked),
            _ if !small => TransferMode::Bulk,
            _ if session.credit().covers(cost) => TransferMode::Eager,
            _ => TransferMode::OnRequest,
        };
        let frame = match to {
            Addressee::Edge(edge) => Frame::Value { id, step, edge, mode },
            Addressee::Fetch(fetch) => Frame::Reply { id, fetch, version: step, mode },
        };
        let payload = if mode == TransferMode::Eager { value.nbytes() } else { 0 };
        session.journal().push_value(&frame, payload, |tail| {
            if mode != TransferMode::Local {
                value.put_form(tail);
            }
            if payload > 0 {
                value.distinct.append_to(tail);
            }
        })?;
        match mode {
            TransferMode::Streaming(_) => session.streams().request(id),
            _ => written(session),
        }
        if let Addressee::Edge(edge) = to {
            session.record_announced(env.now(), step, edge);
        }
        if mode == TransferMode::Eager {
            session.credit().take(id, cost);
        }
        Ok(mode)
    }
}
