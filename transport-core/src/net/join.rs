//! Extra sockets, tied to a handshake by one-time tokens.

use std::net::{SocketAddr, TcpStream};

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::{io::AsyncWriteExt, sync::oneshot};

use super::{
    address::dial,
    channel::{Preamble, Purpose, broken},
    random,
};
use crate::{Error, Result};

pub(crate) type Token = [u8; 32];

/// The sockets that the listener expects. They are filed by the hash of their token, so that the
/// time a look-up takes says nothing about the token.
#[derive(Default)]
pub(crate) struct Joins(Mutex<HashMap<blake3::Hash, oneshot::Sender<TcpStream>>>);

pub(crate) struct Expected<'a> {
    pub(crate) token: Token,
    joins: &'a Joins,
    socket: oneshot::Receiver<TcpStream>,
}

impl Joins {
    pub(crate) fn expect(&self) -> Result<Expected<'_>> {
        let (token, (sender, socket)) = (random()?, oneshot::channel());
        self.0.lock().insert(blake3::hash(&token), sender);
        Ok(Expected { token, joins: self, socket })
    }

    /// Hands `socket` to the handshake that expects it, or closes it.
    pub(crate) fn admit(&self, socket: tokio::net::TcpStream, token: &Token) {
        if let Some((sender, socket)) =
            self.0.lock().remove(&blake3::hash(token)).zip(socket.into_std().ok())
        {
            let _ = sender.send(socket);
        }
    }
}

impl Expected<'_> {
    pub(crate) async fn arrival(mut self) -> Result<TcpStream> {
        (&mut self.socket).await.map_err(|_| Error::unavailable("a socket failed to join"))
    }
}

impl Drop for Expected<'_> {
    fn drop(&mut self) {
        self.joins.0.lock().remove(&blake3::hash(&self.token));
    }
}

/// Opens the socket that the listener at `address` expects under `token`.
pub(crate) async fn join(address: SocketAddr, token: &Token) -> Result<TcpStream> {
    let mut socket = dial(address).await.map_err(broken)?;
    socket.set_nodelay(true).map_err(broken)?;
    socket
        .write_all(&[Preamble::new(Purpose::Join, false).bytes(), token].concat())
        .await
        .map_err(broken)?;
    socket.into_std().map_err(broken)
}
