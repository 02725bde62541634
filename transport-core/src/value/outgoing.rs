//! A value that is being sent or published.

use std::sync::Arc;

use super::{Claimed, Holder, Purpose, Reservation, SourceId, Ties, codec, source::Stake};
use crate::{Code, Error, Result, Value};

pub(crate) struct Outgoing {
    /// What moves: the value, dead where it repeats itself.
    pub(crate) distinct: Claimed,
    /// The value as it was given, if that is another.
    tied: Option<Box<(Value, Ties)>>,
    reservation: Option<Reservation>,
    /// `None` unless that is by address.
    stake: Option<Arc<Stake>>,
}

impl Outgoing {
    #[inline]
    pub(crate) fn new(value: Claimed) -> Result<Self> {
        let ties = Ties::of(value.value());
        if ties.is_empty() {
            return Ok(Self { distinct: value, tied: None, reservation: None, stake: None });
        }
        let distinct = Claimed::source(ties.distinct(value.value()))?;
        Ok(Self {
            distinct,
            tied: Some(Box::new((value.value().clone(), ties))),
            reservation: None,
            stake: None,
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

    /// Keeps copies from writing to it, for the worker with this incarnation.
    #[inline]
    pub(crate) fn reserve(&mut self, incarnation: u64) -> Result<()> {
        let mut stake = None;
        let holder = || Holder::Source(stake.insert(Arc::new(Stake::new(incarnation))).clone());
        self.reservation = Some(Reservation::new(self.whole(), Purpose::Source, holder)?);
        self.stake = stake;
        Ok(())
    }

    /// It is not copied at once, so receives have to keep off it too.
    pub(crate) fn keep(&mut self, id: SourceId) {
        if self.stake.is_none() {
            let stake = Arc::new(Stake::new(id.incarnation));
            stake.name(id);
            let holder = Holder::Source(stake.clone());
            // That fails only if foreign memory is being copied to through another buffer.
            if let Ok(reserved) = Reservation::by_address(self.whole(), Purpose::Source, holder) {
                (self.reservation, self.stake) = (Some(reserved), Some(stake));
            }
        }
        self.name(id);
    }

    /// Lets a receive in this process tell that its `out` is the source of its own value.
    #[inline]
    pub(crate) fn name(&self, id: SourceId) {
        self.stake.iter().for_each(|stake| stake.name(id));
    }

    /// It has been copied, and will not be read again.
    #[inline]
    pub(crate) fn unreserve(&mut self) {
        (self.reservation, self.stake) = (None, None);
    }

    /// A transfer has read it. A reply that comes because of that may go where it is.
    pub(crate) fn note_read(&self) {
        self.stake.iter().for_each(|stake| stake.note_read());
    }

    /// A transfer is about to read it.
    ///
    /// # Errors
    /// `DataLoss` if one has before, and it has been overwritten since.
    pub(crate) fn check_intact(&self) -> Result<()> {
        if self.stake.as_ref().is_none_or(|stake| stake.read_again()) {
            return Ok(());
        }
        let error =
            Error::new(Code::DataLoss, "the source was overwritten before a receive had taken it");
        Err(error.with_remedy("leave it unchanged until its delivery has resolved"))
    }
}
