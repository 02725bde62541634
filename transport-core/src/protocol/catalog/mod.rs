//! Published values, and the fetches that wait for them. Each answer is an ordinary send.

mod publications;
mod readers;
mod requests;
mod selection;
mod versions;

pub use self::{
    publications::{Catalog, Published},
    requests::Request,
    selection::{Selected, Selection},
};
