//! What a caller has asked of a receive, and where its value is to go.

use std::sync::Arc;

use super::{OfferId, arrivals::Arrival};
use crate::{
    Key, Result, Settings, Spec, Value,
    protocol::{Context, Destination, FetchPurpose, PeerId, Placement},
    value::{Claimed, Form, Landing, Out, Ties},
};

/// What a receive is after.
pub enum Wanted {
    /// The next value on its key.
    Key,
    /// The next value on its key from any peer; the key's source means nothing.
    Any,
    /// An offer of a value from any peer whose name begins with its key's.
    Inbox,
    /// The value of this offer.
    Offer(Box<OfferId>),
    /// Part of a publication, or something else of its publisher's.
    Fetch { selection: Vec<u8>, latest: bool, purpose: FetchPurpose, waits: bool },
    /// Only a link to the peer.
    Link,
}

impl Wanted {
    /// Whether it waits in the queue of a key.
    pub fn is_keyed(&self) -> bool {
        matches!(self, Self::Key | Self::Any)
    }

    /// Whether its value comes from a key, and so can go back there.
    pub fn takes_from_key(&self) -> bool {
        matches!(self, Self::Key | Self::Any | Self::Offer(_))
    }

    /// Whether its key's source is a peer that it needs.
    pub fn names_peer(&self) -> bool {
        !matches!(self, Self::Any | Self::Inbox)
    }

    pub fn is_release(&self) -> bool {
        matches!(self, Self::Fetch { purpose: FetchPurpose::Release, .. })
    }
}

pub struct ReceiveRequest {
    pub step: u64,
    pub key: Key,
    pub wanted: Wanted,
    pub out: Option<Out>,
    pub placement: Placement,
}

/// Where a receive's value goes: into `out`, or else into new memory.
pub struct Target {
    out: Option<Out>,
    placement: Placement,
}

impl Target {
    #[inline]
    pub fn new(out: Option<Out>, placement: Placement) -> Self {
        Self { out, placement }
    }

    pub fn placement(&self) -> &Placement {
        &self.placement
    }

    /// The size of `out`, if there is one.
    pub fn nbytes(&self) -> Option<usize> {
        self.out.as_ref().map(|out| out.claimed.nbytes())
    }

    /// Whether the link's reader can put a value there by itself.
    pub fn can_stream(&self) -> bool {
        let is_ordinary = || self.placement.is_plain() && !self.placement.mapped;
        !self.placement.bulk
            && self.out.as_ref().map_or_else(is_ordinary, |out| out.claimed.on_host())
    }

    /// Whether the value from `peer` on this edge is likely to be one that is streamed.
    pub fn expects_stream(&self, cx: &mut Context, peer: PeerId, edge: &str) -> bool {
        let eager_bytes = cx.env.settings().eager_bytes;
        self.can_stream()
            && cx.peers.session(peer).is_some_and(|session| match self.nbytes() {
                Some(nbytes) => nbytes > eager_bytes && nbytes <= session.streams().limit(),
                None => session.streams().is_warm(edge),
            })
    }

    /// `out`, if there is one, as arranged for a value of this form.
    pub fn arrange(&self, form: &Form) -> Result<Option<Value>> {
        self.out.as_ref().map(|out| form.spec.arrange(out.value())).transpose()
    }

    /// Like [`arrange`](Self::arrange), and checks that new memory would be within its limit.
    pub fn fit(
        &self,
        arrival: &Arrival,
        form: &Form,
        settings: &Settings,
    ) -> Result<Option<Value>> {
        self.placement.check_tensors(&form.spec)?;
        // A value that has been put back has its memory already.
        if self.out.is_none() && !self.placement.mapped && arrival.send().is_some() {
            settings.check_allocation(form.nbytes())?;
        }
        self.arrange(form)
    }

    /// Writes a small value straight from its frame. If anything is unusual, it writes nothing.
    #[inline]
    pub fn fill_at_once(&self, form: &Form, bytes: &[u8], settings: &Settings) -> Option<Value> {
        let is_free = |out: &Out| out.claimed.on_host() && Landing::is_clear(out.value());
        let filled = match (&self.out, &form.spec) {
            _ if !self.placement.is_plain() => return None,
            (_, spec) if self.placement.check_tensors(spec).is_err() => return None,
            (None, _) => settings
                .check_allocation(bytes.len())
                .and_then(|()| self.placement.value_of(form, bytes)),
            (Some(out), spec @ Spec::Tensor(_)) if is_free(out) => {
                spec.arrange(out.value()).inspect(|_| out.claimed.fill(bytes))
            }
            (Some(out), spec)
                if is_free(out) && form.ties.is_empty() && Ties::of(out.value()).is_empty() =>
            {
                spec.arrange(out.value()).and_then(|value| {
                    Claimed::destination(value.clone())?.fill(bytes);
                    Ok(value)
                })
            }
            _ => return None,
        };
        filled.ok()
    }

    /// Where a task is to put a value of this form: in `landing`, or else in new memory.
    pub fn destination(
        &self,
        landing: Option<&Arc<Landing>>,
        form: &Arc<Form>,
        (mapped, like_source): (bool, bool),
    ) -> Destination {
        match landing {
            Some(landing) => Destination::Given(landing.clone()),
            None => {
                let placement = Placement { mapped, like_source, ..self.placement.clone() };
                Destination::New(form.clone(), placement)
            }
        }
    }
}
