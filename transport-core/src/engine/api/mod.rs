//! What users call: the worker, and the handles of its operations.

mod handle;
mod local;
mod offer;
mod publication;
mod receive;
mod worker;

pub use self::{
    handle::{Delivery, Handle},
    offer::Offer,
    publication::{Publication, PublicationEnd},
    receive::Receive,
    worker::Worker,
};
