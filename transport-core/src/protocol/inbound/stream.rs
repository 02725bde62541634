//! How far a value is from coming as a stream, between the frames.

use crate::protocol::{Epoch, env::Env, ids::SendId, session::Session, wire::Frame};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// It is not that kind of value, or a transfer has been started for it.
    No,
    Offered,
    /// Its bytes will come on the link with this epoch.
    Requested(Epoch),
    /// Its bytes have come too early, and were skipped. Only its own receive asks again.
    Skipped,
    /// A receive has begun to read it. If that does not get to the end, a transfer takes over.
    Begun,
}

impl Stream {
    /// Asks the sender, unless that has been done on this link. Says whether the bytes will come.
    pub fn request(&mut self, env: &mut Env, session: &mut Session, id: SendId) -> bool {
        let Some(epoch) = session.epoch().filter(|_| !matches!(self, Self::No | Self::Begun))
        else {
            return false;
        };
        if std::mem::replace(self, Self::Requested(epoch)) != Self::Requested(epoch) {
            session.send(env, &Frame::Stream { id, epoch });
        }
        true
    }
}
