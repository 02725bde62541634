//! The side that has the chunks.

use std::sync::Arc;

use transport_core::{Publication, Result, Worker};

use super::{
    Announcement, CHECK, CHUNKS, NAME, Original,
    store::{CheckStore, Digested, OriginStore},
};
use crate::{
    Counters,
    counters::Meter,
    root::Root,
    wire::{Channels, Server, to_tensor},
};

/// Serves an [`Original`], and tells downloads whom to take it from, until it is dropped.
pub struct Origin {
    meter: Arc<Meter>,
    _announced: Publication,
    _root: Root,
    _server: Server,
}

impl Origin {
    /// Each download gets the `description` first. A worker can have one origin in its life.
    pub fn start(
        worker: &Worker,
        description: Vec<u8>,
        original: Arc<dyn Original>,
    ) -> Result<Self> {
        let (channels, meter) = (Channels::new(worker), Arc::new(Meter::new(worker, NAME)));
        let server = Server::start(&channels, meter.clone())?;
        server.offer(CHECK, Arc::new(CheckStore(original.clone())));
        server.offer(CHUNKS, Arc::new(OriginStore(Arc::new(Digested::new(worker, original)))));
        let announcement =
            Announcement { server: server.contact().clone(), description: description.into() };
        Ok(Self {
            meter,
            _root: Root::start(&channels, NAME, 1)?,
            _announced: channels
                .worker()
                .publish(&Announcement::name(), to_tensor(&announcement)?)?,
            _server: server,
        })
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        self.meter.read()
    }
}
