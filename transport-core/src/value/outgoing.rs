//! A value that is being sent or published.

use std::sync::Arc;

use super::{
    Claimed, Holder, Purpose, Reading, Reservation, SourceId, Ties, codec, source::SourceState,
};
use crate::{Code, Error, Result, Value};

pub(crate) struct Outgoing {
    /// What moves: the value, dead where it repeats itself.
    pub(crate) distinct: Claimed,
    /// The value as it was given, if that is another.
    tied: Option<Box<(Value, Ties)>>,
    /// `None` unless it is reserved by address.
    filed: Option<Box<(Reservation, Arc<SourceState>)>>,
}

impl Outgoing {
    #[inline]
    pub(crate) fn new(value: Claimed) -> Result<Self> {
        match value.value() {
            Value::Bundle(_) => Self::of_bundle(value),
            _ => Ok(Self { distinct: value, tied: None, filed: None }),
        }
    }

    fn of_bundle(value: Claimed) -> Result<Self> {
        let ties = Ties::of(value.value());
        if ties.is_empty() {
            return Ok(Self { distinct: value, tied: None, filed: None });
        }
        let distinct = Claimed::source(ties.distinct(value.value()))?;
        Ok(Self { distinct, tied: Some(Box::new((value.value().clone(), ties))), filed: None })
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
        const UNTIED: &Ties = &Ties(Vec::new());
        codec::put_form(bytes, self.whole(), self.tied.as_ref().map_or(UNTIED, |tied| &tied.1));
    }

    /// Keeps copies from writing to it, for the worker with this incarnation.
    #[inline]
    pub(crate) fn reserve(&mut self, incarnation: u64) -> Result<()> {
        if self.distinct.count(Purpose::Source)? {
            Ok(())
        } else {
            self.file(SourceState::new(incarnation))
        }
    }

    fn file(&mut self, source_state: SourceState) -> Result<()> {
        let source_state = Arc::new(source_state);
        let holder = Holder::Source(source_state.clone());
        let reservation = Reservation::by_address(self.whole(), Purpose::Source, holder)?;
        self.filed = Some(Box::new((reservation, source_state)));
        self.distinct.uncount();
        Ok(())
    }

    #[inline]
    fn source_state(&self) -> Option<&SourceState> {
        self.filed.as_ref().map(|filed| &*filed.1)
    }

    /// It is not copied at once, so receives have to keep off it too.
    pub(crate) fn keep(&mut self, id: SourceId) {
        if self.filed.is_some() {
            return self.name(id);
        }
        let source_state = SourceState::new(id.incarnation);
        source_state.name(id);
        // That fails only if foreign memory is being copied to through another buffer.
        let _ = self.file(source_state);
    }

    /// Lets a receive in this process tell that its `out` is the source of its own value.
    #[inline]
    pub(crate) fn name(&self, id: SourceId) {
        self.source_state().iter().for_each(|source_state| source_state.name(id));
    }

    /// It has been copied, and will not be read again.
    #[inline]
    pub(crate) fn unreserve(&mut self) {
        self.distinct.uncount();
        self.filed = None;
    }

    /// A transfer has read it. A reply that comes because of that may go where it is.
    pub(crate) fn record_read(&self) {
        self.source_state().iter().for_each(|source_state| source_state.record_read());
    }

    /// A transfer is about to read it.
    ///
    /// # Errors
    /// `DataLoss` if one has before, and it has been overwritten since.
    pub(crate) fn read_again(&self) -> Result<Reading> {
        let Some(filed) = &self.filed else { return Ok(Reading::default()) };
        if let Some(reading) = filed.1.read_again() {
            return Ok(reading);
        }
        let error =
            Error::new(Code::DataLoss, "the source was overwritten before a receive had taken it");
        Err(error.with_remedy("leave it unchanged until its delivery has resolved"))
    }
}
