//! The root: the directory of versions and of who holds them, kept by rank 0. No weights pass it.

mod client;
mod directory;
mod holders;
mod protocol;
mod service;

pub(crate) use self::{
    client::Client,
    protocol::{Call, Detail, Found, Group, Joiner, Notice, Relay, Reply, Search, Want},
    service::Root,
};
