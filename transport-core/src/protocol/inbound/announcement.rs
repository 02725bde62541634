//! Reading the frame that announces a value.

use super::{arrivals::Body, stream::Stream};
use crate::{
    Code, Error, Result, Settings, Value,
    protocol::{
        Epoch, PeerId, TransferId,
        env::{Env, Phase},
        ids::SendId,
        wire::TransferMode,
    },
    value::{DESCRIBED, Form, HELD, codec},
};

/// A `Value` or a `Reply` frame.
pub struct Announcement<'a> {
    pub peer: PeerId,
    pub id: SendId,
    pub step: u64,
    pub mode: TransferMode,
    pub tail: &'a [u8],
    /// Whether the bytes at the end of the tail fail their checksum.
    pub damaged: bool,
    /// The value itself, if this worker has sent it and has not revoked it.
    pub local: Option<Value>,
}

/// What the tail of an announcement holds.
pub enum Contents<'a> {
    Local,
    Eager(Form, &'a [u8]),
    OnRequest(Form),
    Bulk(Form),
}

impl<'a> Announcement<'a> {
    #[inline]
    pub fn read(&self, env: &Env) -> Result<Contents<'a>> {
        if env.phase() == Phase::Closed {
            return Err(Error::unavailable("the peer has closed"));
        }
        if self.mode == TransferMode::Local && self.peer == PeerId::LOCAL {
            return Ok(Contents::Local);
        }
        let mut bytes = self.tail;
        let form = codec::take_form(&mut bytes, env.settings())?;
        match self.mode {
            TransferMode::Eager if bytes.len() == form.nbytes() => Ok(Contents::Eager(form, bytes)),
            TransferMode::OnRequest if bytes.is_empty() => Ok(Contents::OnRequest(form)),
            TransferMode::Bulk
            | TransferMode::Asked(_)
            | TransferMode::Streamable
            | TransferMode::Streaming(_)
                if bytes.is_empty() && form.nbytes() > 0 =>
            {
                Ok(Contents::Bulk(form))
            }
            _ => Err(Error::protocol("a value's bytes do not fit its description")),
        }
    }

    /// The prefetch in which the sender is already pushing the value.
    pub fn prefetch(&self) -> Option<TransferId> {
        if let TransferMode::Asked(transfer) = self.mode { Some(transfer) } else { None }
    }

    /// How far it is from being streamed, over a link with this epoch.
    pub fn stream(&self, link: Option<Epoch>) -> Stream {
        match self.mode {
            TransferMode::Streaming(epoch) if link == Some(epoch) => Stream::Requested(epoch),
            TransferMode::Streaming(_) | TransferMode::Streamable => Stream::Offered,
            _ => Stream::No,
        }
    }

    pub fn body(&mut self, contents: Contents<'_>) -> Result<Body> {
        let revoked = || Error::new(Code::Cancelled, "the value was revoked");
        Ok(match contents {
            Contents::Local => Body::Held(self.local.take().ok_or_else(revoked)?),
            Contents::Eager(form, bytes) => Body::Held(form.with_bytes(bytes)?),
            Contents::OnRequest(form) => Body::Offered(form.into()),
            Contents::Bulk(form) => Body::Bulk(form.into(), self.prefetch()),
        })
    }
}

impl Contents<'_> {
    /// An estimate of the memory that it takes while it waits.
    pub fn cost(&self) -> usize {
        match self {
            Self::Local => 0,
            Self::Eager(form, bytes) => HELD.of_spec(&form.spec) + bytes.len(),
            Self::OnRequest(form) | Self::Bulk(form) => DESCRIBED.of_spec(&form.spec),
        }
    }
}

/// An edge is a name and one short line.
#[inline]
pub fn check_edge(settings: &Settings, edge: &str) -> Result<()> {
    if edge.len() > settings.max_name_bytes {
        settings.check_name(edge.rsplit_once('\n').map_or(edge, |(name, _)| name))?;
        settings.check_name(&edge[edge.rfind('\n').unwrap_or(0)..])?;
    }
    Ok(())
}
