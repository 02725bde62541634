//! Warm edges: asking for a value before it is sent.
//!
//! On a link that pushes, a receive whose key has carried a bulk value before starts its transfer at
//! once, for a value of that same form. The sender keeps the request, and if its next value on the
//! key has that form, writes it without another word from the receiver. Any other value stops the
//! transfer, and goes the usual way.

use std::{
    collections::VecDeque,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use bytes::Bytes;
use hashbrown::HashMap;

use super::{Machine, PeerId, Wanted, frame::Frame};
use crate::{
    Error, Result,
    value::{Outgoing, codec},
};

/// Receives of one worker that may be ahead at once. Each holds an exposure, and perhaps memory.
const MAX_ASKS: usize = 256;
/// What a receiver may say of a transfer before the sender has begun it.
const MAX_NOTES: usize = 16;
const MAX_NOTE_BYTES: usize = 128 << 10;
/// The memory for one peer's forms, and the most that one of them may take.
const CACHE_BYTES: usize = 1 << 20;
const MAX_FORM: usize = 32 << 10;
const ENTRY: usize = 96;
const BUCKETS: usize = 64;

/// One session's part in this.
#[derive(Default)]
pub(super) struct Ahead {
    /// Values that we have announced, and that the peer has.
    announced: u64,
    seen: u64,
    /// For keys by hash, the count of announcements up to their latest. Empty unless the link wants
    /// receives to ask ahead.
    latest: Vec<u64>,
    asks: Vec<Ask>,
    forms: Forms,
}

/// The peer's request for a value that has not been sent.
struct Ask {
    transfer: u64,
    /// The step, the edge and the encoded form. `None` once another value is on its way to that key:
    /// only the receiver knows then which one the transfer is for.
    wanted: Option<(u64, Box<str>, Box<[u8]>)>,
    notes: Vec<Bytes>,
}

/// The encoded form of the last value on each edge, whatever its step. When it is full, the edges
/// that came first go first.
#[derive(Default)]
struct Forms {
    by_edge: HashMap<Arc<str>, Box<[u8]>>,
    order: VecDeque<Arc<str>>,
    bytes: usize,
}

impl Forms {
    /// An empty form stands for a value that did not take the bulk path.
    fn set(&mut self, edge: &str, form: &[u8]) {
        let form = if form.len() > MAX_FORM { &[] } else { form };
        match self.by_edge.get_mut(edge) {
            Some(known) if **known == *form => return,
            Some(known) => self.bytes -= std::mem::replace(known, form.into()).len(),
            None if form.is_empty() => return,
            None => {
                let edge = Arc::<str>::from(edge);
                self.bytes += ENTRY + edge.len();
                self.order.push_back(edge.clone());
                self.by_edge.insert(edge, form.into());
            }
        }
        self.bytes += form.len();
        while self.bytes > CACHE_BYTES
            && let Some(oldest) = self.order.pop_front()
        {
            self.bytes -=
                ENTRY + oldest.len() + self.by_edge.remove(&oldest).map_or(0, |it| it.len());
        }
    }
}

fn bucket(step: u64, edge: &str) -> usize {
    let mut hasher = DefaultHasher::new();
    (step, edge).hash(&mut hasher);
    hasher.finish() as usize % BUCKETS
}

impl Ahead {
    /// Requests last as long as their link.
    pub(super) fn relink(&mut self, enabled: bool) {
        self.asks.clear();
        self.latest = vec![self.announced; if enabled { BUCKETS } else { 0 }];
    }

    /// The transfer that is waiting for just this value, if there is one.
    #[inline]
    pub(super) fn asked_for(&self, step: u64, edge: &str, value: &Outgoing) -> Option<u64> {
        let (ask, form) = self.asks.iter().find_map(|ask| {
            let (_, _, form) = ask.wanted.as_ref().filter(|it| it.0 == step && *it.1 == *edge)?;
            Some((ask, form))
        })?;
        let mut ours = Vec::with_capacity(form.len());
        value.put_form(&mut ours);
        (*ours == **form).then_some(ask.transfer)
    }

    #[inline]
    pub(super) fn note_announced(&mut self, step: u64, edge: &str) {
        self.announced += 1;
        if !self.latest.is_empty() {
            self.latest[bucket(step, edge)] = self.announced;
            for ask in &mut self.asks {
                ask.wanted.take_if(|it| it.0 == step && *it.1 == *edge);
            }
        }
    }

    /// `form` is the value's encoded form if it takes the bulk path, and else empty.
    #[inline]
    pub(super) fn note_seen(&mut self, edge: &str, form: &[u8]) {
        self.seen += 1;
        if !self.latest.is_empty() {
            self.forms.set(edge, form);
        }
    }

    /// Forgets a request, and returns what the receiver has said of its transfer so far.
    pub(super) fn take(&mut self, transfer: u64) -> Vec<Bytes> {
        let at = self.asks.iter().position(|ask| ask.transfer == transfer);
        at.map(|at| self.asks.swap_remove(at).notes).unwrap_or_default()
    }

    pub(super) fn keep_note(&mut self, transfer: u64, note: &[u8]) -> Result<()> {
        let Some(ask) = self.asks.iter_mut().find(|ask| ask.transfer == transfer) else {
            return Ok(());
        };
        let kept: usize = ask.notes.iter().map(Bytes::len).sum();
        if ask.notes.len() == MAX_NOTES || kept + note.len() > MAX_NOTE_BYTES {
            return Err(Error::protocol("too many notes"));
        }
        ask.notes.push(Bytes::copy_from_slice(note));
        Ok(())
    }
}

impl<L: Clone> Machine<L> {
    /// Starts the transfer of the receive that is next in line for `peer` on this key, if the edge
    /// is warm and nothing has arrived on it.
    #[inline]
    pub(super) fn ask_ahead(&mut self, step: u64, edge: &str, peer: PeerId) {
        if self.warm_links {
            self.try_to_ask(step, edge, peer);
        }
    }

    fn try_to_ask(&mut self, step: u64, edge: &str, peer: PeerId) -> Option<()> {
        let session = self.peers.get(&peer)?.session.as_ref()?;
        let link = session.link.clone().filter(|_| !session.ahead.latest.is_empty())?;
        let form = session.ahead.forms.by_edge.get(edge).filter(|form| !form.is_empty())?.clone();
        let (epoch, seen) = (session.epoch, session.ahead.seen);
        let channel = self.channels.get(step, edge)?;
        let (_, id) = channel.next_waiter(peer)?;
        let receive = self.receives.get(&id)?;
        let plain = matches!(receive.wanted, Wanted::Key) && !receive.placement.mapped;
        if !plain
            || receive.taking.is_some()
            || channel.queued(peer).next().is_some()
            || self.asking.len() == MAX_ASKS
        {
            return None;
        }
        let expected = codec::take_form(&mut &*form, &self.settings).ok()?;
        let given =
            receive.out.as_ref().map(|out| expected.spec.arrange(out.value())).transpose().ok()?;
        let allocated = if given.is_some() { 0 } else { expected.nbytes() };
        self.settings.check_allocation(allocated).ok()?;
        let all = self.asking.values().fold(allocated, |all, more| all.saturating_add(*more));
        self.settings.check_unclaimed(all).ok()?;

        let transfer = self.start_ahead(id, peer, (Arc::new(expected), given), link)?;
        self.asking.insert(transfer, allocated);
        let ask = Frame::Ask { transfer, epoch, step, edge, seen };
        self.tell_with(peer, &ask, |tail| tail.extend_from_slice(&form)).ok()
    }

    pub(super) fn on_ask(
        &mut self,
        peer: PeerId,
        (transfer, epoch, seen): (u64, u64, u64),
        (step, edge): (u64, &str),
        form: &[u8],
    ) -> Result<()> {
        let too_long = form.len() > MAX_FORM || self.check_edge(edge).is_err();
        // One that is replayed from an earlier link has been given up.
        let Some(ahead) = self.linked(peer, epoch).map(|it| &mut it.ahead) else { return Ok(()) };
        let Some(&latest) = ahead.latest.get(bucket(step, edge)) else {
            return Err(Error::protocol("it asks ahead on a link that does not push"));
        };
        if ahead.asks.len() == MAX_ASKS {
            return Err(Error::protocol("it asks ahead for too much"));
        }
        let wanted = (latest <= seen && !too_long).then(|| (step, edge.into(), form.into()));
        ahead.asks.push(Ask { transfer, wanted, notes: Vec::new() });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_of_forms_is_bounded_and_keeps_the_newest() {
        let mut forms = Forms::default();
        for iteration in 0..100_000 {
            forms.set(&format!("loop {iteration}"), &[1; 20]);
            forms.set("steady", &[2; 30][..10 + iteration % 20]);
        }
        let bytes = forms.by_edge.iter().map(|(edge, form)| ENTRY + edge.len() + form.len());
        assert_eq!((bytes.sum::<usize>(), forms.order.len()), (forms.bytes, forms.by_edge.len()));
        assert!((CACHE_BYTES / 2..=CACHE_BYTES).contains(&forms.bytes));
        assert!(forms.by_edge.contains_key("loop 99999") && !forms.by_edge.contains_key("loop 0"));
    }
}
