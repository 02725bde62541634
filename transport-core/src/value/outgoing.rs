//! A value that is being sent or published.

use super::{Claimed, Holder, Purpose, Reservation, Ties, codec};
use crate::{Result, Value};

pub(crate) struct Outgoing {
    /// What moves: the value, dead where it repeats itself.
    pub(crate) distinct: Claimed,
    /// The value as it was given, if that is another.
    tied: Option<Box<(Value, Ties)>>,
    reservation: Option<Reservation>,
}

impl Outgoing {
    #[inline]
    pub(crate) fn new(value: Claimed) -> Result<Self> {
        let ties = Ties::of(value.value());
        if ties.is_empty() {
            return Ok(Self { distinct: value, tied: None, reservation: None });
        }
        let distinct = Claimed::source(ties.distinct(value.value()))?;
        Ok(Self {
            distinct,
            tied: Some(Box::new((value.value().clone(), ties))),
            reservation: None,
        })
    }

    #[inline]
    pub(crate) fn whole(&self) -> &Value {
        self.tied.as_ref().map_or(self.distinct.value(), |tied| &tied.0)
    }

    /// The bytes that move.
    #[inline]
    pub(crate) fn nbytes(&self) -> usize {
        self.distinct.nbytes()
    }

    #[inline]
    pub(crate) fn put_form(&self, bytes: &mut Vec<u8>) {
        let untied = Ties::default();
        codec::put_form(bytes, self.whole(), self.tied.as_ref().map_or(&untied, |tied| &tied.1));
    }

    /// Keeps copies and receives from writing to it, for the worker with this incarnation.
    #[inline]
    pub(crate) fn reserve(&mut self, worker: u64) -> Result<()> {
        if self.reservation.is_none() {
            let reserved = Reservation::new(self.whole(), Purpose::Source, Holder::Worker(worker));
            self.reservation = Some(reserved?);
        }
        Ok(())
    }

    /// Its bytes have been read. A reply that comes because of them may go where they are.
    #[inline]
    pub(crate) fn unreserve(&mut self) {
        self.reservation = None;
    }
}
