//! What a transport may use while it connects.

use std::{
    net::{SocketAddr, TcpStream},
    sync::Arc,
};

use async_trait::async_trait;
use serde::{Serialize, de::DeserializeOwned};
use tokio::runtime::Handle;

use crate::{CopyRegistry, Device, Error, Result, Settings, value::codec};

/// The authenticated, encrypted handshake with one peer, lent to [`Transport::connect`].
///
/// Both sides must make the same calls in the same order. What they exchange here is known to
/// nobody else, so a random token sent through it ties any other connection to this handshake.
///
/// [`Transport::connect`]: super::Transport::connect
pub struct Pairing<'a> {
    handshake: &'a mut dyn Handshake,
    terms: Terms,
}

/// What is behind a [`Pairing`]: the engine, or the plugin ABI on its behalf.
#[doc(hidden)]
#[async_trait]
pub trait Handshake: Send + Sync {
    async fn exchange(&mut self, ours: &[u8]) -> Result<Vec<u8>>;
    async fn sockets(&mut self, count: usize) -> Result<Vec<TcpStream>>;
    async fn failure(&mut self) -> Error {
        std::future::pending().await
    }
}

/// What a [`Pairing`] reports. Its methods describe the fields.
#[doc(hidden)]
pub struct Terms {
    pub is_dialer: bool,
    pub local_addr: SocketAddr,
    pub peer_addr: SocketAddr,
    pub listening_port: u16,
    pub encrypt: bool,
    pub bulk: Handle,
    pub settings: Settings,
    pub copies: Arc<dyn CopyRegistry>,
    pub devices: Vec<Arc<dyn Device>>,
}

impl<'a> Pairing<'a> {
    #[doc(hidden)]
    pub fn new(handshake: &'a mut dyn Handshake, terms: Terms) -> Self {
        Self { handshake, terms }
    }

    /// Whether this side dialled. Only the other side is known to be reachable.
    pub fn is_dialer(&self) -> bool {
        self.terms.is_dialer
    }

    /// This end of the handshake. Bind anything that listens to its IP address, and no wider.
    pub fn local_addr(&self) -> SocketAddr {
        self.terms.local_addr
    }

    /// The other end of the handshake.
    pub fn peer_addr(&self) -> SocketAddr {
        self.terms.peer_addr
    }

    /// The port that this worker listens on. Behind the C ABI, it is zero for the side that dialled.
    pub fn listening_port(&self) -> u16 {
        self.terms.listening_port
    }

    /// Whether either worker demands that nothing crosses a network in the clear.
    pub fn encrypt(&self) -> bool {
        self.terms.encrypt
    }

    /// The runtime for bulk work. Its threads have `SIGPIPE` blocked.
    pub fn bulk_runtime(&self) -> &Handle {
        &self.terms.bulk
    }

    /// This worker's settings. Behind the C ABI, all but `bulk_threads` and `silence_limit` have
    /// their defaults.
    pub fn settings(&self) -> &Settings {
        &self.terms.settings
    }

    /// This worker's local copies, which are tuned for large sizes. Behind the C ABI, only the host
    /// copy is there.
    pub fn copies(&self) -> &Arc<dyn CopyRegistry> {
        &self.terms.copies
    }

    /// This worker's accelerators. Behind the C ABI, there are none.
    pub fn devices(&self) -> &[Arc<dyn Device>] {
        &self.terms.devices
    }

    /// Sends up to 60,000 bytes, and returns what the peer's matching call sent.
    ///
    /// # Errors
    /// The peer's own error if its `connect` has failed, or `Unavailable` if it is gone.
    pub async fn exchange(&mut self, ours: &[u8]) -> Result<Vec<u8>> {
        self.handshake.exchange(ours).await
    }

    /// Like [`exchange`](Self::exchange), for a `serde` value. It travels in the
    /// [postcard](https://docs.rs/postcard) format, which names no fields, so both sides must use the
    /// same type.
    ///
    /// # Errors
    /// As `exchange`, or if the peer's message does not decode as a `T`.
    pub async fn exchange_message<T: Serialize + DeserializeOwned + Sync>(
        &mut self,
        ours: &T,
    ) -> Result<T> {
        let mut bytes = Vec::new();
        codec::put(&mut bytes, ours);
        codec::take(&mut &*self.exchange(&bytes).await?)
    }

    /// Opens `count` more TCP connections to the peer, through the port of the handshake and each
    /// tied to it by a one-time token. They are non-blocking, have `TCP_NODELAY` set, and come in
    /// the same order on both sides.
    ///
    /// # Errors
    /// As [`exchange`](Self::exchange), or why a connection failed.
    pub async fn sockets(&mut self, count: usize) -> Result<Vec<TcpStream>> {
        self.handshake.sockets(count).await
    }

    /// Ends if the peer gives this transport up before its next exchange, with its reason. Race it
    /// against a step that needs the peer's help. In a plugin it never ends.
    ///
    /// # Cancel safety
    /// Dropping it loses no message.
    pub async fn failure(&mut self) -> Error {
        self.handshake.failure().await
    }
}
