//! Published values, and the fetches that wait for them. Each answer is an ordinary send.

mod publications;
mod requests;
mod selection;
mod versions;

pub use self::{
    publications::Catalog,
    requests::Request,
    selection::{Selected, Selection},
};
