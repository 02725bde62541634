//! Numbers, truth values and text, which travel with a value's structure and not among its bytes.

use std::{fmt, sync::Arc};

use crate::{Code, Error, Result, Value};

/// A value that is no tensor. Cheap to clone.
///
/// It is part of its value's [`Spec`](crate::Spec), so a receiver sees it before it takes the
/// tensors, and needs no `out` for it.
#[derive(Clone)]
#[non_exhaustive]
pub enum Plain {
    /// True or false.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// An integer that `i64` cannot hold, in two's complement with the lowest byte first.
    BigInt(Arc<[u8]>),
    /// A float, with all its bits.
    Float(f64),
    /// A string.
    Text(Arc<str>),
    /// A list or a tuple of one kind of number. It counts as one member, however long it is.
    Numbers {
        /// The items.
        items: Numbers,
        /// Whether Python takes it as a tuple.
        is_tuple: bool,
    },
}

/// The items of [`Plain::Numbers`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Numbers {
    /// Truth values.
    Bools(Arc<[bool]>),
    /// Integers. They travel in as few bytes as the largest needs.
    Ints(Arc<[i64]>),
    /// Floats.
    Floats(Arc<[f64]>),
}

impl Numbers {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Bools(items) => items.len(),
            Self::Ints(items) => items.len(),
            Self::Floats(items) => items.len(),
        }
    }

    pub(super) fn get(&self, at: usize) -> Option<Plain> {
        match self {
            Self::Bools(items) => items.get(at).copied().map(Plain::Bool),
            Self::Ints(items) => items.get(at).copied().map(Plain::Int),
            Self::Floats(items) => items.get(at).copied().map(Plain::Float),
        }
    }
}

impl Plain {
    /// Refuses the plain values of one value if they take more than 128 MiB together, at 8 bytes for a
    /// number in a list. They travel in one message, and the receiver holds them before it asks.
    ///
    /// # Errors
    /// `ResourceExhausted`.
    #[inline]
    pub fn check_total(bytes: usize) -> Result<()> {
        const MAX: usize = 128 << 20;
        if bytes <= MAX {
            return Ok(());
        }
        let message = format!("the size of the plain values, {bytes}, is over the limit of {MAX}");
        Err(Error::new(Code::ResourceExhausted, message)
            .with_remedy("send the large ones as tensors"))
    }

    /// The memory that it points to.
    pub(super) fn heap_bytes(&self) -> usize {
        match self {
            Self::Bool(_) | Self::Int(_) | Self::Float(_) => 0,
            Self::BigInt(bytes) => bytes.len(),
            Self::Text(text) => text.len(),
            Self::Numbers { items: Numbers::Bools(items), .. } => items.len(),
            Self::Numbers { items, .. } => 8 * items.len(),
        }
    }
}

/// Floats are equal if their bits are, so a NaN equals itself.
impl PartialEq for Numbers {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Bools(a), Self::Bools(b)) => a == b,
            (Self::Ints(a), Self::Ints(b)) => a == b,
            (Self::Floats(a), Self::Floats(b)) => {
                a.iter().map(|it| it.to_bits()).eq(b.iter().map(|it| it.to_bits()))
            }
            _ => false,
        }
    }
}

/// Floats are equal if their bits are, so a NaN equals itself.
impl PartialEq for Plain {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::BigInt(a), Self::BigInt(b)) => a == b,
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::Text(a), Self::Text(b)) => a == b,
            (Self::Numbers { items, is_tuple }, Self::Numbers { items: b, is_tuple: b_is }) => {
                (items, is_tuple) == (b, b_is)
            }
            _ => false,
        }
    }
}

impl Eq for Plain {}

/// What kind it is, for messages. The contents may be long, and come from a peer.
impl fmt::Display for Plain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(_) => f.write_str("a boolean"),
            Self::Int(_) | Self::BigInt(_) => f.write_str("an integer"),
            Self::Float(_) => f.write_str("a float"),
            Self::Text(_) => f.write_str("a string"),
            Self::Numbers { items, is_tuple } => {
                let kind = if *is_tuple { "tuple" } else { "list" };
                write!(f, "a {kind} of {} plain numbers", items.len())
            }
        }
    }
}

impl fmt::Debug for Plain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(it) => it.fmt(f),
            Self::Int(it) => it.fmt(f),
            Self::BigInt(bytes) => write!(f, "BigInt({bytes:?})"),
            Self::Float(it) => it.fmt(f),
            Self::Text(it) => it.fmt(f),
            Self::Numbers { items, .. } => items.fmt(f),
        }
    }
}

macro_rules! conversions {
    ($($from:ty: $it:ident => $plain:expr,)*) => {$(
        impl From<$from> for Plain {
            fn from($it: $from) -> Self {
                $plain
            }
        }

        impl From<$from> for Value {
            fn from(plain: $from) -> Self {
                Self::Plain(plain.into())
            }
        }
    )*};
}

conversions! {
    bool: it => Self::Bool(it),
    i32: it => Self::Int(it.into()),
    u32: it => Self::Int(it.into()),
    i64: it => Self::Int(it),
    u64: it => it.try_into().map_or_else(
        |_| Self::BigInt(u128::from(it).to_le_bytes()[..9].into()),
        Self::Int,
    ),
    f64: it => Self::Float(it),
    &str: it => Self::Text(it.into()),
    String: it => Self::Text(it.into()),
    Numbers: items => Self::Numbers { items, is_tuple: false },
    Vec<bool>: it => Numbers::Bools(it.into()).into(),
    Vec<i64>: it => Numbers::Ints(it.into()).into(),
    Vec<f64>: it => Numbers::Floats(it.into()).into(),
}

impl From<Plain> for Value {
    fn from(plain: Plain) -> Self {
        Self::Plain(plain)
    }
}

/// The accessors that a value and a spec share.
macro_rules! accessors {
    ($owner:ty) => {
        impl $owner {
            /// The member of a map with this name.
            pub fn get(&self, name: &str) -> Option<&Self> {
                if let Self::Bundle(bundle) = self { bundle.get(name) } else { None }
            }

            /// The truth value that this is.
            pub fn as_bool(&self) -> Option<bool> {
                if let Self::Plain(Plain::Bool(it)) = self { Some(*it) } else { None }
            }

            /// The integer that this is.
            pub fn as_int(&self) -> Option<i64> {
                if let Self::Plain(Plain::Int(it)) = self { Some(*it) } else { None }
            }

            /// The float that this is.
            pub fn as_float(&self) -> Option<f64> {
                if let Self::Plain(Plain::Float(it)) = self { Some(*it) } else { None }
            }

            /// The string that this is.
            pub fn as_str(&self) -> Option<&str> {
                if let Self::Plain(Plain::Text(it)) = self { Some(it) } else { None }
            }

            /// The [list of integers](Plain::Numbers) that this is. Any empty list is one.
            pub fn as_ints(&self) -> Option<&[i64]> {
                match self {
                    Self::Plain(Plain::Numbers { items: Numbers::Ints(it), .. }) => Some(it),
                    _ => self.is_empty_list().then_some(&[]),
                }
            }

            /// The [list of floats](Plain::Numbers) that this is. Any empty list is one.
            pub fn as_floats(&self) -> Option<&[f64]> {
                match self {
                    Self::Plain(Plain::Numbers { items: Numbers::Floats(it), .. }) => Some(it),
                    _ => self.is_empty_list().then_some(&[]),
                }
            }

            fn is_empty_list(&self) -> bool {
                match self {
                    Self::Bundle(it) => !it.is_map() && it.members().is_empty(),
                    Self::Plain(Plain::Numbers { items, .. }) => items.len() == 0,
                    _ => false,
                }
            }

            pub(super) fn has_tensors(&self) -> bool {
                match self {
                    Self::Tensor(_) => true,
                    Self::Bundle(bundle) => bundle.members().iter().any(Self::has_tensors),
                    Self::Plain(_) | Self::Dead => false,
                }
            }
        }
    };
}

accessors!(Value);
accessors!(crate::Spec);
