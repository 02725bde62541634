//! Prefetching: asking for a value before it is sent.
//!
//! On a link that pushes, a receive whose key has carried a bulk value before starts its transfer at
//! once, for a value of that same form. The sender keeps the request, and if its next value on the
//! key has that form, writes it without another message from the receiver. Any other value stops the
//! transfer, and goes the usual way.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use hashbrown::HashMap;

use crate::{Error, Result, protocol::ids::TransferId, value::Outgoing};

/// Receives of one worker that may prefetch at once. Each holds an exposure, and perhaps memory.
pub const MAX_PREFETCHES: usize = 256;
/// The bulk messages that a receiver may send before the sender has begun the transfer.
const MAX_MESSAGES: usize = 16;
const MAX_MESSAGE_BYTES: usize = 128 << 10;
/// The memory for one peer's forms, and the most that one of them may take.
const CACHE_BYTES: usize = 1 << 20;
const MAX_FORM: usize = 32 << 10;
const ENTRY: usize = 96;

/// What one session keeps for prefetches in both directions.
#[derive(Default)]
pub struct Prefetches {
    /// Whether the link wants receives to ask ahead.
    is_enabled: bool,
    asks: Vec<Ask>,
    forms: Forms,
}

/// The peer's request for a value that has not been sent.
struct Ask {
    transfer: TransferId,
    /// The step, the edge and the encoded form. `None` once another value is on its way to that key:
    /// only the receiver knows then which one the transfer is for.
    wanted: Option<(u64, Box<str>, Box<[u8]>)>,
    messages: Vec<Bytes>,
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

impl Prefetches {
    /// Requests last as long as their link.
    pub fn relink(&mut self, enabled: bool) {
        self.asks.clear();
        self.is_enabled = enabled;
    }

    /// The transfer that is waiting for just this value, if there is one.
    #[inline]
    pub fn asked_for(&self, step: u64, edge: &str, value: &Outgoing) -> Option<TransferId> {
        let (ask, form) = self.asks.iter().find_map(|ask| {
            let (_, _, form) = ask.wanted.as_ref().filter(|it| it.0 == step && *it.1 == *edge)?;
            Some((ask, form))
        })?;
        let mut ours = Vec::with_capacity(form.len());
        value.put_form(&mut ours);
        (*ours == **form).then_some(ask.transfer)
    }

    #[inline]
    pub fn record_announced(&mut self, step: u64, edge: &str) {
        for ask in &mut self.asks {
            ask.wanted.take_if(|it| it.0 == step && *it.1 == *edge);
        }
    }

    /// `form` is the value's encoded form if it takes the bulk path, and else empty.
    #[inline]
    pub fn record_seen(&mut self, edge: &str, form: &[u8]) {
        if self.is_enabled {
            self.forms.set(edge, form);
        }
    }

    /// Forgets a request, and returns the bulk messages that came for its transfer.
    pub fn take(&mut self, transfer: TransferId) -> Vec<Bytes> {
        let at = self.asks.iter().position(|ask| ask.transfer == transfer);
        at.map(|at| self.asks.swap_remove(at).messages).unwrap_or_default()
    }

    pub fn keep_message(&mut self, transfer: TransferId, message: &[u8]) -> Result<()> {
        let Some(ask) = self.asks.iter_mut().find(|ask| ask.transfer == transfer) else {
            return Ok(());
        };
        let kept: usize = ask.messages.iter().map(Bytes::len).sum();
        if ask.messages.len() == MAX_MESSAGES || kept + message.len() > MAX_MESSAGE_BYTES {
            return Err(Error::protocol("too many bulk messages"));
        }
        ask.messages.push(Bytes::copy_from_slice(message));
        Ok(())
    }

    /// The encoded form that the next value on `edge` is expected to have. `None` unless the edge is
    /// warm and the link prefetches.
    pub fn expected(&self, edge: &str) -> Option<&[u8]> {
        self.forms.by_edge.get(edge).filter(|it| self.is_enabled && !it.is_empty()).map(|it| &**it)
    }

    /// Keeps the peer's request. `edge` is `None` if that cannot be for the next value on any key.
    pub fn on_ask(
        &mut self,
        transfer: TransferId,
        (step, edge): (u64, Option<&str>),
        form: &[u8],
    ) -> Result<()> {
        if !self.is_enabled {
            return Err(Error::protocol("it asks ahead on a link that does not push"));
        }
        if self.asks.len() == MAX_PREFETCHES {
            return Err(Error::protocol("it asks ahead for too much"));
        }
        let edge = edge.filter(|_| form.len() <= MAX_FORM);
        let wanted = edge.map(|edge| (step, edge.into(), form.into()));
        self.asks.push(Ask { transfer, wanted, messages: Vec::new() });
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
