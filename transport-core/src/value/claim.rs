//! Values that the engine is reading or writing.

use super::{Holder, Purpose, Reservation};
use crate::{Error, Result, Tensor, Value, tensor::Use};

/// A value whose buffers are marked as in use, so that no Rust reference conflicts with a transfer.
pub(crate) struct Claimed {
    value: Value,
    usage: Use,
    /// What its buffer [counts](Self::count) it as.
    counted: Option<Purpose>,
    nbytes: usize,
    streams: Streams,
}

/// How far a value depends on the streams of a device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Streams {
    None,
    /// It is on the host, and the streams that it names were idle.
    Idle,
    /// It is on a device, or one may still be using it.
    Busy,
}

impl Streams {
    #[inline]
    fn of(tensor: &Tensor) -> Self {
        match (tensor.is_ready_on_host(), tensor.stream()) {
            (true, None) => Self::None,
            (true, Some(_)) => Self::Idle,
            (false, _) => Self::Busy,
        }
    }
}

impl Claimed {
    #[inline]
    pub(crate) fn source(value: Value) -> Result<Self> {
        Self::new(value, Use::RawRead)
    }

    #[inline]
    pub(crate) fn destination(value: Value) -> Result<Self> {
        Self::new(value, Use::RawWrite)
    }

    #[inline(always)]
    fn new(value: Value, usage: Use) -> Result<Self> {
        let Value::Tensor(tensor) = &value else { return Self::many(value, usage) };
        let (nbytes, streams) = (tensor.nbytes(), Streams::of(tensor));
        tensor.buffer().begin_use(usage).map(|()| Self {
            value,
            usage,
            counted: None,
            nbytes,
            streams,
        })
    }

    fn many(value: Value, usage: Use) -> Result<Self> {
        let (mut nbytes, mut streams) = (0usize, Streams::None);
        for (done, tensor) in value.tensors().enumerate() {
            let sum = nbytes.checked_add(tensor.nbytes());
            let sum = sum.ok_or_else(|| Error::invalid("the value is too large"));
            match sum.and_then(|sum| tensor.buffer().begin_use(usage).map(|()| sum)) {
                Ok(sum) => (nbytes, streams) = (sum, streams.max(Streams::of(tensor))),
                Err(error) => {
                    value.tensors().take(done).for_each(|tensor| tensor.buffer().end_use(usage));
                    return Err(error);
                }
            }
        }
        Ok(Self { value, usage, counted: None, nbytes, streams })
    }

    /// A value that the host of a plugin has claimed.
    pub(crate) fn lent(value: Value, writable: bool) -> Self {
        let usage = if writable { Use::RawWrite } else { Use::RawRead };
        value.for_each_tensor(|tensor| tensor.buffer().begin_lent_use(usage));
        let nbytes = value.tensors().map(|tensor| tensor.nbytes()).sum();
        let streams = value.tensors().map(Streams::of).max().unwrap_or(Streams::None);
        Self { value, usage, counted: None, nbytes, streams }
    }

    /// Keeps copies off a small tensor that fills its buffer. For any other value it returns false:
    /// that takes a [`Reservation`].
    ///
    /// # Errors
    /// `FailedPrecondition` while a copy conflicts with it.
    #[inline]
    pub(super) fn count(&mut self, purpose: Purpose) -> Result<bool> {
        match &self.value {
            Value::Tensor(tensor) if tensor.is_small_and_whole() => {
                self.counted = Some(purpose);
                tensor.buffer().counts().begin(purpose).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    #[inline]
    pub(super) fn uncount(&mut self) {
        if let (Some(purpose), Value::Tensor(tensor)) = (self.counted.take(), &self.value) {
            tensor.buffer().counts().end(purpose);
        }
    }

    pub(crate) fn value(&self) -> &Value {
        &self.value
    }

    pub(crate) fn nbytes(&self) -> usize {
        self.nbytes
    }

    /// Whether all of it is on the host, with no device's work to wait for.
    #[inline]
    pub(crate) fn on_host(&self) -> bool {
        self.streams != Streams::Busy
    }

    /// Whether any of it is on a device, or names a stream.
    #[inline]
    pub(crate) fn has_streams(&self) -> bool {
        self.streams != Streams::None
    }

    pub(crate) fn is_destination(&self) -> bool {
        self.usage == Use::RawWrite
    }

    /// Appends the bytes of a host value to `bytes`.
    #[inline]
    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        assert!(self.on_host());
        self.value.for_each_tensor(|tensor| {
            // SAFETY: the tensor is on the host, and claimed.
            unsafe { tensor.append_to(0..tensor.nbytes(), bytes) };
        });
    }

    /// Overwrites a host destination with exactly its number of `bytes`.
    #[inline]
    pub(crate) fn fill(&self, mut bytes: &[u8]) {
        assert!(self.on_host() && self.is_destination() && bytes.len() == self.nbytes);
        self.value.for_each_tensor(|tensor| {
            let (part, rest) = bytes.split_at(tensor.nbytes());
            // SAFETY: the tensor is on the host, and claimed for writing.
            unsafe { tensor.scatter(0, part) };
            bytes = rest;
        });
    }

    /// Overwrites a host destination with a host value whose tensors have the same sizes.
    pub(crate) fn copy_from(&self, source: &Self) {
        assert!(self.on_host() && self.is_destination() && source.on_host());
        let mut bounce = Vec::new();
        for (to, from) in self.value.tensors().zip(source.value.tensors()) {
            // SAFETY: both tensors are on the host, and claimed.
            unsafe { from.copy_into(0..to.nbytes(), (to, 0), &mut bounce) };
        }
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.uncount();
        self.value.for_each_tensor(|tensor| tensor.buffer().end_use(self.usage));
    }
}

/// The `out` of a receive.
pub(crate) struct Out {
    pub(crate) claimed: Claimed,
    _reservation: Option<Box<Reservation>>,
}

impl Out {
    /// # Errors
    /// If it overlaps itself, other than by repeating a whole tensor, or a copy is using it.
    #[inline(always)]
    pub(crate) fn new(mut claimed: Claimed) -> Result<Self> {
        let is_counted = claimed.count(Purpose::Destination)?;
        let _reservation = (!is_counted).then(|| Self::reserve(claimed.value())).transpose()?;
        Ok(Self { claimed, _reservation })
    }

    fn reserve(value: &Value) -> Result<Box<Reservation>> {
        match super::Ties::of(value) {
            ties if ties.is_empty() => value.check_disjoint(),
            ties => ties.distinct(value).check_disjoint(),
        }?;
        Reservation::by_address(value, Purpose::Destination, Holder::Caller).map(Box::new)
    }

    #[inline]
    pub(crate) fn value(&self) -> &Value {
        self.claimed.value()
    }
}
