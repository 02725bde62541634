//! Keeps Rust references to a buffer apart from the transfers that use it.
//!
//! Transfers use raw pointers and do not exclude each other, because many of them use different
//! pages of one pool at once. A reference promises more, so it excludes whatever could break that.

use std::{
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicU64, Ordering},
};

use super::{Buffer, Tensor};
use crate::{Code, Error, Result, Scalar, value::Landing};

/// A way of using a buffer. The value is its unit in the count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum Use {
    RawRead = 1,
    RawWrite = 1 << 24,
    Slice = 1 << 48,
    SliceMut = 1 << 63,
}

impl Use {
    fn field(self) -> u64 {
        match self {
            Self::RawRead | Self::RawWrite => 0xff_ffff * self as u64,
            Self::Slice => 0x7fff * self as u64,
            Self::SliceMut => self as u64,
        }
    }

    fn excluded_by(self) -> u64 {
        Self::SliceMut.field()
            | match self {
                Self::RawRead => 0,
                Self::RawWrite => Self::Slice.field(),
                Self::Slice => Self::RawWrite.field(),
                Self::SliceMut => u64::MAX,
            }
    }
}

/// No uses add up to this, and it excludes them all.
const FOREIGN: u64 = Use::SliceMut as u64 | Use::Slice as u64;

#[derive(Default)]
pub(super) struct Borrows(AtomicU64);

impl Buffer {
    /// Starts a use, which [`end_use`](Self::end_use) must end.
    #[inline]
    pub(crate) fn begin_use(&self, usage: Use) -> Result<()> {
        if matches!(usage, Use::RawWrite | Use::SliceMut) && !self.is_writable() {
            return Err(Error::invalid("the tensor is read-only"));
        }
        let begin = |count: u64| {
            let free = count & usage.excluded_by() == 0 && count & usage.field() != usage.field();
            free.then(|| count + usage as u64)
        };
        let Err(count) = self.borrows().0.fetch_update(Ordering::Acquire, Ordering::Relaxed, begin)
        else {
            return Ok(());
        };
        let (state, remedy) = match count & (Use::Slice.field() | Use::SliceMut.field()) {
            0 => (
                "in use by a transfer or a DLPack export",
                "wait for that to end, or use `to_vec` or `copy_from`",
            ),
            FOREIGN => ("the plugin host's", "use the `Region` that it came in"),
            _ => ("borrowed", "drop the guard that `read` or `write` returned"),
        };
        let message = format!("the tensor's memory is {state}");
        Err(Error::new(Code::FailedPrecondition, message).with_remedy(remedy))
    }

    /// For the plugin ABI: a new buffer whose memory the host may use or free without notice. Only
    /// a [lent region](crate::Region::lend) then reaches its bytes, however long a clone is kept.
    #[doc(hidden)]
    pub fn into_foreign(self) -> Self {
        self.borrows().0.fetch_or(FOREIGN, Ordering::Relaxed);
        self
    }

    /// Like [`begin_use`](Self::begin_use), for a use that the memory's real owner has allowed.
    pub(crate) fn begin_lent_use(&self, usage: Use) {
        self.borrows().0.fetch_add(usage as u64, Ordering::Acquire);
    }

    pub(crate) fn end_use(&self, usage: Use) {
        self.borrows().0.fetch_sub(usage as u64, Ordering::Release);
    }
}

/// A use of a buffer that lasts as long as this does.
pub(super) struct InUse<'a>(&'a Buffer, Use);

impl<'a> InUse<'a> {
    pub(super) fn begin(buffer: &'a Buffer, usage: Use) -> Result<Self> {
        buffer.begin_use(usage).map(|()| Self(buffer, usage))
    }
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        self.0.end_use(self.1);
    }
}

/// Keeps Rust references to a buffer's memory from conflicting with raw access, for as long as it
/// lives. See [`Buffer::raw_access`].
pub struct RawAccess(Buffer, Use);

impl Buffer {
    /// Declares that other code may read the memory through its [address](Self::address), and write
    /// it unless it is read-only. Until the result drops, [`Tensor::write`] fails, and so does
    /// [`Tensor::read`] on writable memory. Transfers and copies go on.
    ///
    /// # Errors
    /// `FailedPrecondition` while such a borrow is alive.
    pub fn raw_access(&self) -> Result<RawAccess> {
        let usage = if self.is_writable() { Use::RawWrite } else { Use::RawRead };
        self.begin_use(usage).map(|()| RawAccess(self.clone(), usage))
    }
}

impl Drop for RawAccess {
    fn drop(&mut self) {
        self.0.end_use(self.1);
    }
}

/// A tensor's elements, borrowed by [`Tensor::read`].
pub struct ReadGuard<'a, T> {
    elements: *const [T],
    /// What `elements` points to, if the tensor's own memory could change or is not valid for `T`.
    _copy: Vec<T>,
    _in_use: InUse<'a>,
}

/// A tensor's elements, borrowed by [`Tensor::write`].
pub struct WriteGuard<'a, T> {
    elements: *mut [T],
    _in_use: InUse<'a>,
}

// SAFETY: a guard is a slice reference, perhaps a vector, and an atomic count.
unsafe impl<T: Send + Sync> Send for ReadGuard<'_, T> {}
// SAFETY: as above.
unsafe impl<T: Send> Send for WriteGuard<'_, T> {}

impl<T> Deref for ReadGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `Tensor::read_part` checked the slice and its values, and `Use::Slice` excludes
        // every writer; or it is the guard's own copy.
        unsafe { &*self.elements }
    }
}

impl<T> Deref for WriteGuard<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `Tensor::write_part` checked the slice and made its values valid, and
        // `Use::SliceMut` excludes all else.
        unsafe { &*self.elements }
    }
}

impl<T> DerefMut for WriteGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`; `begin_use` also checked that the memory is writable.
        unsafe { &mut *self.elements }
    }
}

impl Tensor {
    /// Borrows the elements in place. `u8` gives the bytes of any dtype.
    ///
    /// A [mapped](crate::Receive::mapped) tensor can change at any time, so for that this is a copy.
    /// So it is for `bool`s among which is a byte other than 0 and 1.
    ///
    /// # Errors
    /// `InvalidArgument` unless the tensor is contiguous, aligned, on the host and of dtype `T`.
    /// `FailedPrecondition` while a receive or a mutable borrow uses any part of its buffer.
    pub fn read<T: Scalar>(&self) -> Result<ReadGuard<'_, T>> {
        self.read_part(self)
    }

    /// Borrows the elements in place, mutably. Every view of the buffer sees the changes. Of `bool`s,
    /// every byte but 0 is first set to 1.
    ///
    /// # Errors
    /// As [`read`](Self::read), but any other use of the buffer excludes it.
    pub fn write<T: Scalar>(&self) -> Result<WriteGuard<'_, T>> {
        self.write_part(self)
    }

    /// Like [`read`](Self::read), for any view: borrows all from its lowest element in memory to its
    /// highest, with what lies between them. It is for code that follows the
    /// [strides](Self::strides) itself.
    ///
    /// # Errors
    /// Those of `read`, except that the tensor need not be contiguous.
    pub fn read_span<T: Scalar>(&self) -> Result<ReadGuard<'_, T>> {
        self.read_part(&self.span_view()?)
    }

    /// Like [`read_span`](Self::read_span), mutably.
    ///
    /// # Errors
    /// Those of [`write`](Self::write), except that the tensor need not be contiguous. For `bool`s,
    /// `InvalidArgument` if a byte between them is neither 0 nor 1.
    pub fn write_span<T: Scalar>(&self) -> Result<WriteGuard<'_, T>> {
        self.write_part(&self.span_view()?)
    }

    fn span_view(&self) -> Result<Self> {
        let Some(bits) = self.dtype().bits().filter(|_| !self.is_contiguous()) else {
            return Ok(self.clone());
        };
        let (extent, buffer) = (self.extent(), self.buffer().clone());
        Self::strided(buffer, self.dtype(), &[extent.len() * 8 / bits], None, extent.start)
    }

    /// `part` is a view of the same buffer.
    fn read_part<T: Scalar>(&self, part: &Self) -> Result<ReadGuard<'_, T>> {
        let (raw, _in_use) = (part.elements::<T>()?, InUse::begin(self.buffer(), Use::Slice)?);
        // SAFETY: `elements` checked the slice, and `Use::Slice` excludes every writer of memory
        // that is not volatile.
        if !self.buffer().is_volatile() && T::all_valid(unsafe { &*raw }) {
            return Ok(ReadGuard { elements: raw as *const [T], _copy: Vec::new(), _in_use });
        }
        let _copy = part.to_vec()?;
        let elements = std::ptr::slice_from_raw_parts(_copy.as_ptr(), _copy.len());
        Ok(ReadGuard { elements, _copy, _in_use })
    }

    /// `part` is a view of the same buffer.
    fn write_part<T: Scalar>(&self, part: &Self) -> Result<WriteGuard<'_, T>> {
        let (raw, _in_use) = (part.elements::<T>()?, InUse::begin(self.buffer(), Use::SliceMut)?);
        Landing::save_all_in(|| part.into());
        // SAFETY: `elements` checked the slice, and `Use::SliceMut` excludes all else and is only
        // given for writable memory.
        self.make_valid::<T>(unsafe { &mut *raw })?;
        Ok(WriteGuard { elements: raw as *mut [T], _in_use })
    }

    /// Makes its elements in `span` valid. What lies between them may be of another dtype, and so has
    /// to be valid as it is.
    fn make_valid<T: Scalar>(&self, span: &mut [T::Raw]) -> Result<()> {
        if T::all_valid(span) {
            return Ok(());
        }
        let start = self.extent().start;
        let at = |byte: usize| (byte - start) / size_of::<T>();
        for run in self.runs(0..self.nbytes()) {
            T::make_valid(&mut span[at(run.start)..at(run.end)]);
        }
        if !T::all_valid(span) {
            let message = format!("between the elements of {self:?} is a byte other than 0 and 1");
            return Err(
                Error::invalid(message).with_remedy("use `copy_from`, or `bitcast` to uint8")
            );
        }
        Ok(())
    }

    fn elements<T: Scalar>(&self) -> Result<*mut [T::Raw]> {
        self.check_host_access::<T>()?;
        let first = self.address().cast::<T::Raw>();
        if !self.is_contiguous() || !first.is_aligned() {
            let error = Error::invalid("the tensor is not contiguous and aligned");
            return Err(error.with_remedy("use `to_vec` or `copy_from`"));
        }
        Ok(std::ptr::slice_from_raw_parts_mut(first, self.nbytes() / size_of::<T>()))
    }
}
