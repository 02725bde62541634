//! QUIC, on quinn: one stream for frames, and one of lower priority for bulk data.
//!
//! A worker has one endpoint on each address, for all peers, as an endpoint takes 13 MB. It is on
//! the UDP port with the number of the TCP port, and listens only once that address has been dialled.
//! The dialler pins its certificate, and proves itself with a token; both come through the handshake.

use std::{
    collections::HashMap,
    net::{SocketAddr, UdpSocket},
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use quinn::{
    Connection, Endpoint, EndpointConfig, MtuDiscoveryConfig, RecvStream, SendStream,
    TransportConfig, VarInt,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use socket2::SockRef;
use tokio::sync::oneshot;
use transport_core::{
    Error, Result, async_trait, random,
    transport::{Link, Pairing, StreamLink, Transport},
};

use crate::{
    broken,
    congestion::ShortQueue,
    lanes::Lanes,
    stream,
    tls::{Identity, LazyIdentity, SERVER_NAME, failed},
};

/// quinn hands the kernel up to ten packets in one datagram of at most 65,507 bytes.
const MAX_PACKET: u16 = 6500;
/// Enough for 6 Gbit/s over a 20 ms round trip.
const WINDOW: u32 = 16 << 20;
const SOCKET_BUFFER: usize = 16 << 20;
/// How long a connection has to show its token.
const PROOF_LIMIT: Duration = Duration::from_secs(5);

type Token = [u8; 32];
type Stream = (SendStream, RecvStream);

/// The transport named `quic`. It is always encrypted.
#[derive(Debug, Default)]
pub struct Quic {
    window: Option<u32>,
    identity: LazyIdentity,
    /// By local address. Each lives as long as its worker's runtime.
    listeners: Mutex<HashMap<SocketAddr, Weak<Listener>>>,
}

#[derive(Debug)]
struct Listener {
    endpoint: Endpoint,
    port: u16,
    expected: Mutex<HashMap<Token, oneshot::Sender<(Connection, Stream)>>>,
}

#[async_trait]
impl Transport for Quic {
    fn name(&self) -> &str {
        "quic"
    }

    fn probe(&self) -> Result<String> {
        let limit = std::fs::read_to_string("/proc/sys/net/core/rmem_max").unwrap_or_default();
        Ok(match limit.trim().parse::<usize>() {
            Ok(limit) if limit < 4 << 20 => format!(
                "always encrypted; UDP buffers stop at {limit} bytes, which drops packets under load: \
                 run `sysctl -w net.core.rmem_max={SOCKET_BUFFER} net.core.wmem_max={SOCKET_BUFFER}`"
            ),
            _ => "always encrypted".into(),
        })
    }

    fn is_confidential(&self) -> bool {
        true
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        let identity = self.identity.get()?;
        let (frames, (sink, source)) = match pairing.is_dialer() {
            true => self.dial(identity, pairing).await?,
            false => self.answer(identity, pairing).await?,
        };
        frames.0.set_priority(1).map_err(broken)?;
        let _context = pairing.bulk_runtime().enter();
        let lanes = Lanes::start(vec![stream::lane_ends(sink, source)]);
        let link = StreamLink::new(tokio::io::join(frames.1, frames.0));
        Ok(Arc::new(link.with_memory(lanes).with_detail("1 bulk stream, TLS 1.3")))
    }
}

impl Quic {
    /// Lets this many bulk bytes be on their way, from 64 KiB to 1 GiB. To fill a link, both sides
    /// need its rate times its round trip. The default is 16 MiB.
    pub fn window(self, bytes: usize) -> Self {
        Self { window: Some(bytes.clamp(64 << 10, 1 << 30) as u32), ..self }
    }

    async fn dial(
        &self,
        identity: &Identity,
        pairing: &mut Pairing<'_>,
    ) -> Result<(Stream, Stream)> {
        let server_info = pairing.exchange(&[]).await?;
        let malformed = || Error::protocol("a malformed QUIC invitation");
        let (port, rest) = server_info.split_first_chunk().ok_or_else(malformed)?;
        let (token, certificate): (&Token, _) = rest.split_first_chunk().ok_or_else(malformed)?;
        let (ours, mut server) = (self.listener(pairing)?, pairing.peer_addr());
        // Zero stands for the port that we dialled, which may have been translated on the way.
        server.set_port(
            Some(u16::from_le_bytes(*port)).filter(|&port| port != 0).unwrap_or(server.port()),
        );
        let connecting = {
            let _context = pairing.bulk_runtime().enter();
            connect(&ours.endpoint, (identity, certificate), server, self.window)?
        };
        let connection = connecting.await.map_err(broken)?;
        let mut streams = (
            connection.open_bi().await.map_err(broken)?,
            connection.open_bi().await.map_err(broken)?,
        );
        // A stream is invisible to the peer until something is written to it.
        streams.0.0.write_all(token).await.map_err(broken)?;
        streams.1.0.write_all(&[0]).await.map_err(broken)?;
        Ok(streams)
    }

    async fn answer(
        &self,
        identity: &Identity,
        pairing: &mut Pairing<'_>,
    ) -> Result<(Stream, Stream)> {
        let listener = self.listener(pairing)?;
        listener.endpoint.set_server_config(Some(serving(
            identity,
            pairing.local_addr(),
            self.window,
        )?));
        let (token, (sender, arrival)) = (random()?, oneshot::channel());
        {
            let mut expected = listener.expected.lock();
            expected.retain(|_, waiting| !waiting.is_closed());
            expected.insert(token, sender);
        }
        let port = if listener.port == pairing.local_addr().port() { 0 } else { listener.port };
        pairing
            .exchange(&[&port.to_le_bytes()[..], &token, &identity.certificate].concat())
            .await?;
        let (connection, frames) = arrival.await.map_err(broken)?;
        let mut bulk = connection.accept_bi().await.map_err(broken)?;
        bulk.1.read_exact(&mut [0]).await.map_err(broken)?;
        Ok((frames, bulk))
    }

    fn listener(&self, pairing: &Pairing<'_>) -> Result<Arc<Listener>> {
        let (mut address, mut listeners) = (pairing.local_addr(), self.listeners.lock());
        address.set_port(pairing.listening_port());
        if let Some(listener) = listeners.get(&address).and_then(Weak::upgrade) {
            return Ok(listener);
        }
        let (mut any_port, _context) = (address, pairing.bulk_runtime().enter());
        any_port.set_port(0);
        let endpoint = endpoint(address).or_else(|_| endpoint(any_port))?;
        let port = endpoint.local_addr().map_err(broken)?.port();
        let listener = Arc::new(Listener { endpoint, port, expected: Mutex::default() });
        listeners.insert(address, Arc::downgrade(&listener));
        tokio::spawn(listener.clone().serve());
        Ok(listener)
    }
}

impl Listener {
    async fn serve(self: Arc<Self>) {
        while let Some(incoming) = self.endpoint.accept().await {
            if self.expected.lock().values().all(oneshot::Sender::is_closed) {
                incoming.ignore();
                continue;
            }
            let listener = self.clone();
            tokio::spawn(tokio::time::timeout(PROOF_LIMIT, async move {
                let connection = incoming.await.ok()?;
                let (mut frames, mut token) =
                    (connection.accept_bi().await.ok()?, Token::default());
                frames.1.read_exact(&mut token).await.ok()?;
                listener.expected.lock().remove(&token)?.send((connection, frames)).ok()
            }));
        }
    }
}

fn tuning(address: SocketAddr, window: Option<u32>) -> Arc<TransportConfig> {
    let window = window.unwrap_or(WINDOW);
    let (mut config, mut discovery) = (TransportConfig::default(), MtuDiscoveryConfig::default());
    discovery.upper_bound(MAX_PACKET);
    config
        .max_concurrent_bidi_streams(2u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .stream_receive_window(window.into())
        // Twice the bulk stream's window, so that frames always have room.
        .receive_window((2 * window).into())
        .send_window(2 * u64::from(window))
        .congestion_controller_factory(Arc::new(ShortQueue))
        .mtu_discovery_config(Some(discovery))
        .enable_segmentation_offload(true)
        // The engine's heartbeat decides whether the peer lives. This only frees a dead connection.
        .max_idle_timeout(Some(VarInt::from_u32(120_000).into()))
        .keep_alive_interval(Some(Duration::from_secs(10)));
    if address.ip().is_loopback() {
        config.initial_mtu(MAX_PACKET);
    }
    Arc::new(config)
}

fn endpoint(address: SocketAddr) -> Result<Endpoint> {
    let unbound = |cause| Error::io(format_args!("cannot bind UDP at {address}"), cause);
    let socket = UdpSocket::bind(address).map_err(unbound)?;
    // The kernel cuts these down to its limits, which the probe reports.
    let _ = SockRef::from(&socket).set_recv_buffer_size(SOCKET_BUFFER);
    let _ = SockRef::from(&socket).set_send_buffer_size(SOCKET_BUFFER);
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_PACKET).map_err(failed)?;
    Endpoint::new(config, None, socket, Arc::new(quinn::TokioRuntime)).map_err(unbound)
}

fn serving(
    identity: &Identity,
    address: SocketAddr,
    window: Option<u32>,
) -> Result<quinn::ServerConfig> {
    let crypto = QuicServerConfig::try_from(identity.server(None)?).map_err(failed)?;
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(crypto));
    config.transport_config(tuning(address, window)).max_incoming(256).migration(false);
    Ok(config)
}

fn connect(
    endpoint: &Endpoint,
    (identity, certificate): (&Identity, &[u8]),
    server: SocketAddr,
    window: Option<u32>,
) -> Result<quinn::Connecting> {
    let crypto = QuicClientConfig::try_from(identity.client(certificate)?).map_err(failed)?;
    let mut config = quinn::ClientConfig::new(Arc::new(crypto));
    config.transport_config(tuning(server, window));
    endpoint.connect_with(config, server, SERVER_NAME).map_err(broken)
}

/// Bare quinn with this transport's tuning, for the benchmark to compare it with.
#[doc(hidden)]
pub mod bare {
    pub use quinn::{Connecting, Connection, Endpoint, RecvStream, SendStream};

    use super::{LazyIdentity, Result, SocketAddr};

    /// A server, and its certificate. Call this in the context of a runtime.
    pub fn listen(address: SocketAddr) -> Result<(Endpoint, Vec<u8>)> {
        let (identity, endpoint) = (LazyIdentity::default(), super::endpoint(address)?);
        endpoint.set_server_config(Some(super::serving(identity.get()?, address, None)?));
        Ok((endpoint, identity.get()?.certificate.to_vec()))
    }

    /// A connection to such a server. Call this in the context of a runtime.
    pub fn connect(
        local: SocketAddr,
        server: SocketAddr,
        certificate: &[u8],
    ) -> Result<Connecting> {
        let (identity, endpoint) = (LazyIdentity::default(), super::endpoint(local)?);
        super::connect(&endpoint, (identity.get()?, certificate), server, None)
    }
}
