//! The Rust types that a tensor's elements are read and written as.

use std::mem::ManuallyDrop;

use super::{DType, Element};

/// An [`Element`], or `bool`.
///
/// `bool` is no `Element`, since most bytes are not valid for it, and a peer may send any. Every
/// byte but 0 reads as `true`.
pub trait Scalar: Stored {
    /// The dtype of a tensor of these.
    const TYPE: DType;
}

/// How a [`Scalar`] lies in memory. No other crate can name this, so unsafe code may rely on it.
pub trait Stored: bytemuck::NoUninit + Send + Sync {
    /// A type of the same size and alignment, for which all bytes are valid.
    type Raw: Element;

    /// Whether each is a valid `Self`.
    fn all_valid(raw: &[Self::Raw]) -> bool;

    /// Makes each a valid `Self` of the same meaning.
    fn make_valid(raw: &mut [Self::Raw]);

    /// The same allocation, made valid.
    fn from_raw_vec(raw: Vec<Self::Raw>) -> Vec<Self>;

    /// The same allocation.
    fn into_raw_vec(elements: Vec<Self>) -> Vec<Self::Raw>;
}

impl<T: Element> Scalar for T {
    const TYPE: DType = T::DTYPE;
}

impl<T: Element> Stored for T {
    type Raw = T;

    fn all_valid(_: &[T]) -> bool {
        true
    }

    fn make_valid(_: &mut [T]) {}

    fn from_raw_vec(raw: Vec<T>) -> Vec<T> {
        raw
    }

    fn into_raw_vec(elements: Vec<T>) -> Vec<T> {
        elements
    }
}

impl Scalar for bool {
    const TYPE: DType = DType::Bool;
}

impl Stored for bool {
    type Raw = u8;

    fn all_valid(raw: &[u8]) -> bool {
        raw.iter().fold(0, |bits, byte| bits | byte) <= 1
    }

    fn make_valid(raw: &mut [u8]) {
        if !Self::all_valid(raw) {
            raw.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
    }

    fn from_raw_vec(raw: Vec<u8>) -> Vec<bool> {
        let mut raw = ManuallyDrop::new(raw);
        Self::make_valid(&mut raw);
        // SAFETY: `bool` has the layout of `u8`, each byte is now 0 or 1, and `raw` is not dropped.
        unsafe { Vec::from_raw_parts(raw.as_mut_ptr().cast(), raw.len(), raw.capacity()) }
    }

    fn into_raw_vec(elements: Vec<bool>) -> Vec<u8> {
        bytemuck::cast_vec(elements)
    }
}
