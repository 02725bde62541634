//! The first bytes on a connection, and the authenticated, encrypted channel that they set up.
//!
//! Each side sends a preamble in the clear. Then Noise's `NNpsk0` pattern proves that both hold the
//! secret, without sending it; both preambles are its prologue, so they cannot be altered either.

use std::{io, net::SocketAddr};

use bytes::{Buf, BytesMut};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Counterpart, Secret, Token};
use crate::{Code, Error, Result, value::codec};

const MAGIC: &[u8; 10] = b"tensorlane";
/// The one version of the wire protocol that this release speaks. Raise it with any change.
const VERSION: u16 = 6;
const NOISE: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
const MAX_MESSAGE: usize = u16::MAX as usize;
const TAG: usize = 16;
const WORKERS_SECRET: &str = "give the worker's secret in TENSORLANE_SECRET or --secret-file";

/// Who may be a peer.
#[derive(Clone, Copy)]
pub(crate) enum Admission<'a> {
    /// Whoever holds this secret.
    Secret(&'a Secret),
    /// On this host, only this process's user. A worker elsewhere can only be one that we have dialled.
    SameUser,
    Anyone,
}

impl<'a> Admission<'a> {
    fn secret(self) -> Option<&'a Secret> {
        if let Self::Secret(secret) = self { Some(secret) } else { None }
    }

    fn check(self, stream: &TcpStream, is_dialer: bool) -> Result<()> {
        let Self::SameUser = self else { return Ok(()) };
        match Counterpart::of(
            stream.local_addr().map_err(broken)?,
            stream.peer_addr().map_err(broken)?,
        ) {
            Counterpart::SameUser => Ok(()),
            Counterpart::Remote if is_dialer => Ok(()),
            Counterpart::Gone => Err(Error::unavailable(
                "the peer's user is unknown: its connection has closed, or is translated",
            )
            .with_remedy("behind address translation, give both the same secret")),
            _ => Err(other_user("the peer is not a process of this user")),
        }
    }
}

/// What a connection is for: the last but one byte of the dialler's preamble.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Peer = 0,
    /// One more socket for a handshake that is under way.
    Join = 1,
    /// An observer's request for the worker's status.
    Status = 2,
}

/// The last byte of a preamble: whether its side has a secret, or refuses the other side's user.
const NO_SECRET: u8 = 0;
const HAS_SECRET: u8 = 1;
const OTHER_USER: u8 = 2;

/// The magic, the version twice as a little-endian `u16`, and two more bytes. Its layout is the same
/// in every version, so that any two releases can name each other's.
pub(super) struct Preamble([u8; 16]);

impl Preamble {
    pub(super) fn new(purpose: Purpose, has_secret: bool) -> Self {
        let mut bytes = [0; 16];
        bytes[..10].copy_from_slice(MAGIC);
        bytes[10..14].copy_from_slice([VERSION.to_le_bytes(); 2].as_flattened());
        (bytes[14], bytes[15]) = (purpose as u8, has_secret.into());
        Self(bytes)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }

    async fn read(stream: &mut TcpStream) -> Result<Self> {
        let mut bytes = [0; 16];
        stream.read_exact(&mut bytes).await.map_err(broken)?;
        if !bytes.starts_with(MAGIC) {
            return Err(Error::new(
                Code::FailedPrecondition,
                "the other side is not a tensorlane worker",
            ));
        }
        Ok(Self(bytes))
    }

    /// A purpose that is unknown may be another version's, which [`check`](Self::check) then reports.
    fn purpose(&self) -> Purpose {
        let known = [Purpose::Join, Purpose::Status].into_iter().find(|it| *it as u8 == self.0[14]);
        known.unwrap_or(Purpose::Peer)
    }

    /// Why the worker that sent this shows nothing to an observer, in words for that observer.
    fn check_shows_status(&self, has_secret: bool) -> Result<()> {
        let (why, remedy) = match (has_secret, self.0[15]) {
            (_, OTHER_USER) => (
                "the worker has no secret, so only its own user on its own host may see its status",
                "run this there as that user, or start the worker with a secret",
            ),
            (false, HAS_SECRET) => ("the worker has a secret, and none was given", WORKERS_SECRET),
            (true, NO_SECRET) => (
                "a secret was given, but the worker has none",
                "unset TENSORLANE_SECRET, and leave out --secret-file",
            ),
            _ => return Ok(()),
        };
        Err(Error::new(Code::Unauthenticated, why).with_remedy(remedy))
    }

    fn check(&self, has_secret: bool) -> Result<()> {
        let theirs = u16::from_le_bytes([self.0[10], self.0[11]]);
        if theirs != VERSION {
            let message = format!(
                "the peer speaks wire protocol {theirs}, and this worker speaks wire protocol {VERSION}"
            );
            let remedy = "run the same release of tensorlane on both";
            return Err(Error::new(Code::FailedPrecondition, message).with_remedy(remedy));
        }
        match (has_secret, self.0[15]) {
            (true, NO_SECRET | OTHER_USER) => {
                Err(unauthenticated("this worker has a secret, but the peer has none"))
            }
            (false, OTHER_USER) => {
                Err(other_user("the peer admits only processes of its own user"))
            }
            (false, HAS_SECRET) => {
                Err(unauthenticated("the peer has a secret, but this worker has none"))
            }
            _ => Ok(()),
        }
    }
}

/// Who has connected to the listener.
pub(crate) enum Caller {
    Worker(Box<Channel>),
    Observer(Box<Channel>),
    /// One more socket for a handshake that is under way.
    Join(TcpStream, Token),
}

/// Carries the messages of a handshake.
pub(crate) struct Channel {
    wire: Wire,
    noise: snow::TransportState,
    plain: Vec<u8>,
    pub(crate) is_dialer: bool,
    pub(crate) local_addr: SocketAddr,
    pub(crate) peer_addr: SocketAddr,
}

impl Channel {
    pub(crate) async fn dial(
        mut stream: TcpStream,
        admission: Admission<'_>,
        purpose: Purpose,
    ) -> Result<Self> {
        let secret = admission.secret();
        let ours = Preamble::new(purpose, secret.is_some());
        stream.set_nodelay(true).map_err(broken)?;
        stream.write_all(&ours.0).await.map_err(broken)?;
        let theirs = Preamble::read(&mut stream).await?;
        let checked = theirs.check(secret.is_some());
        if purpose == Purpose::Status && checked.as_ref().is_err_and(is_unauthenticated) {
            theirs.check_shows_status(secret.is_some())?;
        }
        checked?;
        // Only now has the other end been accepted, and so got its owner.
        admission.check(&stream, true)?;
        let channel =
            Self::authenticate(stream, secret, [ours.0, theirs.0].as_flattened(), true).await;
        channel.map_err(|error| match purpose == Purpose::Status && is_unauthenticated(&error) {
            true => {
                unauthenticated("the worker has a different secret").with_remedy(WORKERS_SECRET)
            }
            false => error,
        })
    }

    pub(crate) async fn accept(mut stream: TcpStream, admission: Admission<'_>) -> Result<Caller> {
        stream.set_nodelay(true).map_err(broken)?;
        let theirs = Preamble::read(&mut stream).await?;
        if theirs.purpose() == Purpose::Join {
            let mut token = Token::default();
            stream.read_exact(&mut token).await.map_err(broken)?;
            return Ok(Caller::Join(stream, token));
        }
        // `insecure` lets anyone be a peer, but not see what all other peers are doing.
        let admission = match (theirs.purpose(), admission) {
            (Purpose::Status, Admission::Anyone) => Admission::SameUser,
            _ => admission,
        };
        let (secret, admitted) = (admission.secret(), admission.check(&stream, false));
        let mut ours = Preamble::new(Purpose::Peer, secret.is_some());
        if admitted.as_ref().is_err_and(is_unauthenticated) {
            ours.0[15] = OTHER_USER;
        }
        stream.write_all(&ours.0).await.map_err(broken)?;
        theirs.check(secret.is_some()).and(admitted).map_err(|error| {
            match theirs.purpose() == Purpose::Status && is_unauthenticated(&error) {
                true => error.context("an observer").with_remedy("give both the same secret"),
                false => error,
            }
        })?;
        let channel =
            Self::authenticate(stream, secret, [theirs.0, ours.0].as_flattened(), false).await?;
        Ok(match theirs.purpose() {
            Purpose::Status => Caller::Observer(Box::new(channel)),
            _ => Caller::Worker(Box::new(channel)),
        })
    }

    async fn authenticate(
        stream: TcpStream,
        secret: Option<&Secret>,
        prologue: &[u8],
        is_dialer: bool,
    ) -> Result<Self> {
        let key = secret.map_or([0; 32], |secret| secret.0);
        let builder = snow::Builder::new(NOISE.parse().map_err(noise_failed)?);
        let builder =
            builder.prologue(prologue).and_then(|it| it.psk(0, &key)).map_err(noise_failed)?;
        let state = if is_dialer { builder.build_initiator() } else { builder.build_responder() };
        let mut state = state.map_err(noise_failed)?;
        let [local_addr, peer_addr] = [stream.local_addr(), stream.peer_addr()].map(|address| {
            // A dual-stack listener shows IPv4 peers as `::ffff:a.b.c.d`.
            address.map(|at| {
                if at.ip().to_canonical().is_ipv4() {
                    (at.ip().to_canonical(), at.port()).into()
                } else {
                    at
                }
            })
        });
        let (local_addr, peer_addr) = (local_addr.map_err(broken)?, peer_addr.map_err(broken)?);
        let (mut wire, mut scratch) =
            (Wire { stream, incoming: BytesMut::new(), outgoing: BytesMut::new() }, [0; 128]);
        while !state.is_handshake_finished() {
            if state.is_my_turn() {
                let len = state.write_message(&[], &mut scratch).map_err(noise_failed)?;
                wire.send(&scratch[..len]).await?;
            } else if state.read_message(&wire.recv().await?, &mut scratch).is_err() {
                // An empty message fails on the other side too, so that it learns the cause.
                let _ = wire.send(&[]).await;
                return Err(unauthenticated("the two workers have different secrets"));
            }
        }
        let noise = state.into_transport_mode().map_err(noise_failed)?;
        Ok(Self { wire, noise, plain: Vec::new(), is_dialer, local_addr, peer_addr })
    }

    /// # Cancel safety
    /// Once polled, the message goes out whole, before the next.
    pub(crate) async fn send(&mut self, message: &(impl Serialize + Sync)) -> Result<()> {
        let mut plain = Vec::new();
        codec::put(&mut plain, message);
        if plain.len() + TAG > MAX_MESSAGE {
            return Err(Error::invalid(format!(
                "{} bytes do not fit a handshake message",
                plain.len()
            )));
        }
        let mut sealed = vec![0; plain.len() + TAG];
        self.noise.write_message(&plain, &mut sealed).map_err(noise_failed)?;
        self.wire.send(&sealed).await
    }

    /// # Cancel safety
    /// Nothing is lost.
    pub(crate) async fn recv<'a, T: Deserialize<'a>>(&'a mut self) -> Result<T> {
        let sealed = self.wire.recv().await?;
        self.plain.resize(sealed.len(), 0);
        let len = self.noise.read_message(&sealed, &mut self.plain);
        let len =
            len.map_err(|_| unauthenticated("a handshake message was altered or replayed"))?;
        codec::take(&mut &self.plain[..len])
    }

    /// The connection, which stays open so that its closing tells of the peer's death.
    pub(crate) fn into_stream(self) -> TcpStream {
        self.wire.stream
    }
}

/// Messages behind a big-endian `u16` length.
struct Wire {
    stream: TcpStream,
    incoming: BytesMut,
    outgoing: BytesMut,
}

impl Wire {
    async fn send(&mut self, message: &[u8]) -> Result<()> {
        self.outgoing.extend_from_slice(&(message.len() as u16).to_be_bytes());
        self.outgoing.extend_from_slice(message);
        self.stream.write_all_buf(&mut self.outgoing).await.map_err(broken)
    }

    async fn recv(&mut self) -> Result<BytesMut> {
        loop {
            if let Some((len, rest)) = self.incoming.split_first_chunk()
                && let len = usize::from(u16::from_be_bytes(*len))
                && rest.len() >= len
            {
                self.incoming.advance(2);
                return Ok(self.incoming.split_to(len));
            }
            self.incoming.reserve(1024);
            if self.stream.read_buf(&mut self.incoming).await.map_err(broken)? == 0 {
                return Err(Error::unavailable("the connection closed during the handshake"));
            }
        }
    }
}

pub(super) fn broken(cause: io::Error) -> Error {
    Error::unavailable(format!("the connection broke during the handshake: {cause}"))
}

fn unauthenticated(why: &str) -> Error {
    Error::new(Code::Unauthenticated, why).with_remedy("give both the same secret")
}

fn is_unauthenticated(error: &Error) -> bool {
    error.code() == Code::Unauthenticated
}

fn other_user(why: &str) -> Error {
    Error::new(Code::Unauthenticated, why)
        .with_remedy("give both the same secret, or both `insecure`")
}

fn noise_failed(cause: snow::Error) -> Error {
    Error::new(Code::Internal, format!("the handshake's cryptography failed: {cause}"))
}
