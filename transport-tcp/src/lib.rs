//! TCP for tensorlane, with TLS behind the `tls` feature and QUIC behind `quic`.
//!
//! Frames share one connection with the values that are streamed. Larger values are cut into chunks
//! and spread over a few more connections, the *lanes*, so frames never wait behind those.
//!
//! ```
//! use transport_core::transport::Transport;
//!
//! let tcp = transport_tcp::Tcp::default().lanes(8).splice(false);
//! assert_eq!(tcp.name(), "tcp");
//! ```

#[cfg(feature = "quic")]
mod congestion;
mod frames;
mod iovecs;
mod lanes;
mod pipe;
#[cfg(feature = "quic")]
#[doc(hidden)]
pub mod quic;
mod socket;
mod splice;
#[cfg(feature = "tls")]
mod stream;
#[cfg(feature = "tls")]
mod tls;

use std::{net::TcpStream, sync::Arc, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use transport_core::{
    Error, Result, async_trait,
    transport::{Link, Pairing, Transport},
};

#[cfg(feature = "quic")]
#[doc(inline)]
pub use self::quic::Quic;
use self::{frames::FrameSocket, lanes::Lanes, splice::SpliceMode};

const MAX_LANES: usize = 64;
/// Frames wait behind no more of a stream than this, and what is on the wire.
const MAX_UNSENT: u32 = 512 << 10;

/// The transport named `tcp`.
#[derive(Debug)]
pub struct Tcp {
    lanes: Option<usize>,
    splice: bool,
    #[cfg(feature = "tls")]
    identity: tls::LazyIdentity,
}

impl Default for Tcp {
    fn default() -> Self {
        Self {
            lanes: None,
            splice: true,
            #[cfg(feature = "tls")]
            identity: Default::default(),
        }
    }
}

impl Tcp {
    /// Uses this many connections for bulk data with each peer, from 1 to 64, or as many as the
    /// peer does if that is fewer. The default is one for each bulk thread, up to four.
    pub fn lanes(self, lanes: usize) -> Self {
        Self { lanes: Some(lanes.clamp(1, MAX_LANES)), ..self }
    }

    /// Whether large sends hand their pages to the kernel in place of copying them. On by default,
    /// except towards a relay or another user on this host, who could read them after a cancel.
    pub fn splice(self, splice: bool) -> Self {
        Self { splice, ..self }
    }
}

#[async_trait]
impl Transport for Tcp {
    fn name(&self) -> &str {
        "tcp"
    }

    fn probe(&self) -> Result<String> {
        let tls = if cfg!(feature = "tls") {
            "TLS on request"
        } else {
            "built without the `tls` feature"
        };
        Ok(format!("IPv4 and IPv6; {tls}"))
    }

    fn is_confidential(&self) -> bool {
        cfg!(feature = "tls")
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        let ours = self.lanes.unwrap_or(pairing.settings().bulk_threads.min(4));
        let ends @ [local, peer] = [pairing.local_addr(), pairing.peer_addr()];
        let (theirs, claimed) = pairing.exchange_message(&(ours as u8, ends)).await?;
        let count = usize::from(theirs).clamp(1, ours);
        let mut lanes = pairing.sockets(count + 1).await?;
        lanes.iter().for_each(|socket| tune(socket, pairing));
        let frames = lanes.remove(0);
        let _ = SockRef::from(&frames).set_tcp_notsent_lowat(MAX_UNSENT);
        #[cfg(feature = "tls")]
        if pairing.encrypt() {
            return tls::secure(self.identity.get()?, pairing, frames, lanes).await;
        }
        let _context = pairing.bulk_runtime().enter();
        let splice_mode =
            if self.splice { SpliceMode::over(local, peer, claimed) } else { SpliceMode::Off };
        let lane_ends = lanes.into_iter().map(|lane| socket::split(lane, splice_mode));
        let lane_ends = lane_ends.collect::<std::io::Result<_>>().map_err(broken)?;
        let detail = format!(
            "{count} bulk connections{}",
            if splice_mode == SpliceMode::Off { "" } else { ", spliced" }
        );
        let lends = splice_mode == SpliceMode::Trusted;
        Ok(Arc::new(FrameSocket::new(frames, lends, Lanes::start(lane_ends), detail)))
    }
}

/// All of this only makes things better, so a refusal is no error.
fn tune(socket: &TcpStream, pairing: &Pairing<'_>) {
    let socket = SockRef::from(socket);
    // Heartbeats watch only the frames' connection. This notices a lane that has gone dead alone.
    let _ = socket.set_tcp_user_timeout(Some(pairing.settings().link_limit() / 2));
    // And this keeps an idle one known to firewalls.
    let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(30)));
    if pairing.local_addr().ip() == pairing.peer_addr().ip()
        || pairing.peer_addr().ip().is_loopback()
    {
        // There is no network to be careful of. Only sockets on a loopback address start out with this.
        let _ = socket.set_tcp_congestion(b"reno");
    }
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the connection broke: {cause}"))
}
