//! From an address to a connection: dialling, the handshake, and the choice of transports.

mod dial;
mod handshake;
mod negotiation;
mod routing;
mod transport_list;

pub(super) use self::{dial::Dialers, handshake::HandshakeLocks, routing::FallbackLog};
