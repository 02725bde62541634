//! The bootstrap: one TCP port on which workers authenticate each other before any transport runs.

mod address;
mod channel;
mod join;
mod secret;
mod user;

pub(crate) use self::{
    address::{advertise, bind, check_address, connect, reachable_as},
    channel::{Admission, Caller, Channel, Purpose},
    join::{Joins, Token, join},
};
pub use self::{secret::Secret, user::Counterpart};
use crate::{Code, Error, Result};

/// Random bytes from the operating system, fit for tokens.
///
/// # Errors
/// `Internal` if it has none to give.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::new(Code::Internal, format!("no random numbers: {cause}")))?;
    Ok(bytes)
}
