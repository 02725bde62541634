//! What users call: the worker, and the handles of its operations.

mod handle;
mod local;
mod receive;
mod worker;

pub use self::{
    handle::{Delivery, Handle, Publication},
    receive::Receive,
    worker::Worker,
};
