//! The elements in which a chunk differs from the same chunk of an earlier version.
//!
//! Each is the number of unchanged elements before it, as a varint, and then its new bytes. So
//! applying a delta twice does no harm, and with 2% of `bfloat16` changed it takes 3.1% of the bytes.

use transport_core::{DType, Error, Result};
use twox_hash::XxHash3_128;

use super::{Digest, Elements, elements::Block, width};
use crate::wire::append;

/// Bytes that are compared at once. Every element's width divides it.
const WORD: usize = 16;

/// The delta between two host arrays as elements of type `wire`, and the digest of `new`. There is
/// none if it would take over three quarters of the bytes.
pub fn encode(base: &Elements, new: &Elements, wire: DType) -> Option<(Vec<u8>, Digest)> {
    let (width, mut hasher) = (width(wire), XxHash3_128::new());
    let (mut delta, mut next) = (Vec::new(), 0);
    let [mut old_block, mut new_block] = [(); 2].map(|()| Block::default());
    for range in new.blocks() {
        let old = &*base.read(range.clone(), wire, &mut old_block);
        let bytes = &*new.read(range.clone(), wire, &mut new_block);
        hasher.write(bytes);
        for_each_change(old, bytes, width, |at| {
            let skipped = range.start + at - std::mem::replace(&mut next, range.start + at + 1);
            append(&mut delta, &skipped);
            delta.extend_from_slice(&bytes[at * width..][..width]);
        });
        if delta.len() > new.count() * width / 4 * 3 {
            return None;
        }
    }
    Some((delta, hasher.finish_128()))
}

fn for_each_change(old: &[u8], new: &[u8], width: usize, mut changed: impl FnMut(usize)) {
    let ((old_words, _), (new_words, _)) = (old.as_chunks::<WORD>(), new.as_chunks::<WORD>());
    let (shift, element) = (width.ilog2(), u128::MAX >> (128 - 8 * width));
    for (word, (old, new)) in old_words.iter().zip(new_words).enumerate() {
        let mut differs = u128::from_le_bytes(*old) ^ u128::from_le_bytes(*new);
        while differs != 0 {
            let at = differs.trailing_zeros() as usize >> (3 + shift);
            differs &= !(element << (8 * width * at));
            changed(((word * WORD) >> shift) + at);
        }
    }
    let differs = |at: &usize| old[at * width..][..width] != new[at * width..][..width];
    (old_words.len() * WORD / width..old.len() / width).filter(differs).for_each(changed);
}

/// Applies a delta to a host array, and returns the digest of the result.
pub fn apply(mut delta: &[u8], target: &Elements, wire: DType) -> Result<Digest> {
    let (width, mut hasher, mut block) = (width(wire), XxHash3_128::new(), Block::default());
    let mut next = 0usize;
    for range in target.blocks() {
        let bytes = target.read(range.clone(), wire, &mut block);
        while !delta.is_empty() {
            let (skipped, rest) = postcard::take_from_bytes(delta).map_err(Error::protocol)?;
            let at = next.saturating_add(skipped);
            let Some((element, rest)) = rest.split_at_checked(width).filter(|_| at < range.end)
            else {
                break;
            };
            bytes[(at - range.start) * width..][..width].copy_from_slice(element);
            (delta, next) = (rest, at + 1);
        }
        hasher.write(bytes);
        // Even with no change: a wider type may have bits that the digest does not show.
        target.write_back(range, wire, &mut block);
    }
    match delta.is_empty() {
        true => Ok(hasher.finish_128()),
        false => Err(Error::protocol("a delta does not fit its chunk")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use transport_core::Tensor;

    use super::*;
    use crate::bytes::digest_of;

    fn elements(bytes: &[u8], dtype: DType) -> (Elements, Tensor) {
        let tensor = Tensor::from_vec(&[bytes.len()], bytes.to_vec()).unwrap();
        (Elements::destination(vec![tensor.clone()], dtype).unwrap(), tensor)
    }

    proptest! {
        #[test]
        fn a_delta_turns_its_base_into_the_new_bytes(
            dtype in prop::sample::select(vec![DType::U8, DType::BF16, DType::F32, DType::I64, DType::C128]),
            count in 200..20_000usize,
            changes in prop::collection::vec(any::<prop::sample::Index>(), 0..40),
        ) {
            let old = Vec::from_iter((0..count * width(dtype)).map(|at| at as u8));
            let mut new = old.clone();
            changes.iter().for_each(|at| *at.get_mut(&mut new) ^= 0x81);
            let (base, memory) = elements(&old, dtype);
            let (delta, digest) = encode(&base, &elements(&new, dtype).0, dtype).unwrap();
            assert!(delta.len() <= changes.len() * (3 + width(dtype)));
            assert_eq!([apply(&delta, &base, dtype).unwrap(), digest], [digest_of(&new); 2]);
            assert!(memory.to_vec::<u8>().unwrap() == new);
        }

        #[test]
        fn no_bytes_make_it_panic(delta in prop::collection::vec(any::<u8>(), 0..64)) {
            let _ = apply(&delta, &elements(&[0; 400], DType::BF16).0, DType::BF16);
        }
    }
}
