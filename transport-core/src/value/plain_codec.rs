//! Plain values as bytes.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{
    Numbers, Plain,
    codec::{put, take},
};
use crate::{Error, Result};

#[derive(Serialize, Deserialize)]
enum Node<'a> {
    Bool(bool),
    Int(i64),
    BigInt(&'a [u8]),
    Float(f64),
    Text(&'a str),
    /// Followed by this many items, each little-endian and of its fixed width.
    Numbers {
        item: Item,
        count: usize,
        is_tuple: bool,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Item {
    Bool,
    I8,
    I16,
    I32,
    I64,
    F64,
}

impl Item {
    fn of(items: &Numbers) -> Self {
        let ints = match items {
            Numbers::Bools(_) => return Self::Bool,
            Numbers::Floats(_) => return Self::F64,
            Numbers::Ints(ints) => ints,
        };
        // The bits that differ from the sign, in any of them.
        match ints.iter().fold(0, |bits, it| bits | (it ^ (it >> 63))) {
            ..0x80 => Self::I8,
            0x80..0x8000 => Self::I16,
            0x8000..0x8000_0000 => Self::I32,
            _ => Self::I64,
        }
    }

    fn width(self) -> usize {
        match self {
            Self::Bool | Self::I8 => 1,
            Self::I16 => 2,
            Self::I32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }
}

fn put_items<T: Copy, const N: usize>(bytes: &mut Vec<u8>, items: &[T], of: impl Fn(T) -> [u8; N]) {
    let start = bytes.len();
    bytes.resize(start + N * items.len(), 0);
    bytes[start..].as_chunks_mut().0.iter_mut().zip(items).for_each(|(to, it)| *to = of(*it));
}

fn items<T, const N: usize>(bytes: &[u8], of: impl Fn([u8; N]) -> T) -> Arc<[T]> {
    bytes.as_chunks().0.iter().map(|it| of(*it)).collect()
}

pub(super) fn put_plain(bytes: &mut Vec<u8>, plain: &Plain) {
    let (items, is_tuple) = match plain {
        Plain::Bool(it) => return put(bytes, &Node::Bool(*it)),
        Plain::Int(it) => return put(bytes, &Node::Int(*it)),
        Plain::BigInt(it) => return put(bytes, &Node::BigInt(it)),
        Plain::Float(it) => return put(bytes, &Node::Float(*it)),
        Plain::Text(it) => return put(bytes, &Node::Text(it)),
        Plain::Numbers { items, is_tuple } => (items, *is_tuple),
    };
    let item = Item::of(items);
    put(bytes, &Node::Numbers { item, count: items.len(), is_tuple });
    match (items, item) {
        (Numbers::Bools(all), _) => put_items(bytes, all, |it| [u8::from(it)]),
        (Numbers::Floats(all), _) => put_items(bytes, all, f64::to_le_bytes),
        (Numbers::Ints(all), Item::I8) => put_items(bytes, all, |it| (it as i8).to_le_bytes()),
        (Numbers::Ints(all), Item::I16) => put_items(bytes, all, |it| (it as i16).to_le_bytes()),
        (Numbers::Ints(all), Item::I32) => put_items(bytes, all, |it| (it as i32).to_le_bytes()),
        (Numbers::Ints(all), _) => put_items(bytes, all, i64::to_le_bytes),
    }
}

/// `admit` is asked for the memory first.
pub(super) fn take_plain(
    bytes: &mut &[u8],
    admit: impl FnOnce(usize) -> Result<()>,
) -> Result<Plain> {
    let (item, count, is_tuple) = match take(bytes)? {
        Node::Bool(it) => return Ok(Plain::Bool(it)),
        Node::Int(it) => return Ok(Plain::Int(it)),
        Node::BigInt(it) => return admit(it.len()).map(|()| Plain::BigInt(it.into())),
        Node::Float(it) => return Ok(Plain::Float(it)),
        Node::Text(it) => return admit(it.len()).map(|()| Plain::Text(it.into())),
        Node::Numbers { item, count, is_tuple } => (item, count, is_tuple),
    };
    let packed = count.checked_mul(item.width()).and_then(|len| bytes.split_off(..len));
    let packed = packed.ok_or_else(|| Error::protocol("a list of numbers is cut short"))?;
    admit(if let Item::Bool = item { count } else { 8 * count })?;
    let items = match item {
        Item::Bool => Numbers::Bools(items(packed, |[it]| it != 0)),
        Item::I8 => Numbers::Ints(items(packed, |it| i8::from_le_bytes(it).into())),
        Item::I16 => Numbers::Ints(items(packed, |it| i16::from_le_bytes(it).into())),
        Item::I32 => Numbers::Ints(items(packed, |it| i32::from_le_bytes(it).into())),
        Item::I64 => Numbers::Ints(items(packed, i64::from_le_bytes)),
        Item::F64 => Numbers::Floats(items(packed, f64::from_le_bytes)),
    };
    Ok(Plain::Numbers { items, is_tuple })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encoded(plain: &Plain) -> Vec<u8> {
        let mut bytes = Vec::new();
        put_plain(&mut bytes, plain);
        bytes
    }

    #[test]
    fn integers_take_the_width_of_the_largest() {
        for (width, bits) in [(1, 7), (2, 15), (4, 31)] {
            let (low, high) = (-1i64 << bits, (1i64 << bits) - 1);
            let len = |a, b| encoded(&vec![0, a, b].into()).len() - 4;
            assert_eq!(len(low, high), 3 * width);
            assert_eq!([len(low - 1, high), len(low, high + 1)], [6 * width; 2]);
        }
    }

    proptest! {
        #[test]
        fn numbers_come_back_whole_or_not_at_all(
            ints in prop::collection::vec(any::<i64>(), 1..9),
            shift in 0..64u32,
        ) {
            let floats = Vec::from_iter(ints.iter().map(|it| f64::from_bits(*it as u64)));
            let bools = Vec::from_iter(ints.iter().map(|it| it % 2 == 0));
            let ints = Vec::from_iter(ints.iter().map(|it| it >> shift));
            for plain in [Plain::from(ints), floats.into(), bools.into()] {
                let bytes = encoded(&plain);
                let is_its_size = |len| { assert_eq!(len, plain.heap_bytes()); Ok(()) };
                assert_eq!(take_plain(&mut &*bytes, is_its_size).unwrap(), plain);
                assert!(take_plain(&mut &bytes[..bytes.len() - 1], |_| Ok(())).is_err());
            }
        }
    }
}
