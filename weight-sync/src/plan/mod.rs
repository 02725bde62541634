//! From a reader's boxes and the trainers' layout to the chunks that it fetches.
//!
//! A plan does not depend on the order of the reader's names, nor on its memory. So readers with
//! the same boxes have the same chunks, and can serve them to each other.

mod chunks;
#[cfg(test)]
mod tests;
mod wanted;

use std::cmp::Ordering;

use hashbrown::HashMap;
use transport_core::{DType, Error, Result};
use twox_hash::XxHash3_128;

use self::chunks::{Chunker, Types};
pub(crate) use self::{
    chunks::{Chunk, MAX_CHUNK_BYTES},
    wanted::Wanted,
};
use crate::{
    Shard,
    boxes::{Area, BoxIndex, Show, Span},
    bytes::{Digest, is_castable, width},
    layout::{GlobalTensor, Layout},
    state::in_tensor,
    wire::encode,
};

pub(crate) struct Plan {
    /// The same for two readers just if their chunks are.
    pub(crate) id: Digest,
    pub(crate) chunks: Vec<Chunk>,
    /// Targets that take the bytes of another: that one, and then itself.
    pub(crate) copies: Vec<(usize, usize)>,
    pub(crate) checks: Vec<Check>,
}

/// Memory that has two names in `out`, whose tensors the trainers keep apart. It is filled under
/// the first, and must then be the same as these chunks of the second.
pub(crate) struct Check {
    pub(crate) names: [String; 2],
    pub(crate) chunks: Vec<Chunk>,
}

/// A box of the reader's.
struct Target<'a> {
    /// The first global tensor that its own is tied to, or else that one.
    tensor: u32,
    /// Its place in [`Wanted::tensors`].
    number: u32,
    name: &'a str,
    shard: &'a Shard,
}

impl Target<'_> {
    /// Equal targets get the same bytes.
    fn order(&self, other: &Self) -> Ordering {
        let [ours, theirs] = [self, other].map(|it| &it.shard.tensor);
        (self.tensor, &self.shard.offset).cmp(&(other.tensor, &other.shard.offset)).then_with(
            || (ours.shape(), ours.dtype() as u8).cmp(&(theirs.shape(), theirs.dtype() as u8)),
        )
    }
}

impl Plan {
    /// A reader that `is_near` the trainers, on their host, has no slow link to keep busy, and gains
    /// more from few chunks.
    ///
    /// # Errors
    /// `InvalidArgument`, naming the tensor, if `wanted` does not fit `layout`.
    pub(crate) fn new(
        (layout_id, layout): (Digest, &Layout),
        wanted: &Wanted,
        is_near: bool,
    ) -> Result<Self> {
        let mut targets = targets(layout, wanted)?;
        targets.sort_by(Target::order);
        let wire_bytes = |it: &Target<'_>| {
            let Types { wire, local, .. } = types(&layout.0[it.tensor as usize], it.shard);
            it.shard.tensor.nbytes() / width(local) * width(wire)
        };
        let mut chunker = match is_near {
            true => Chunker::for_total(usize::MAX),
            false => Chunker::for_total(targets.iter().map(wire_bytes).sum()),
        };
        let (mut copies, mut checks) = (Vec::new(), Vec::new());
        let mut filled = HashMap::<usize, &Target<'_>>::new();

        for of_tensor in targets.chunk_by(|a, b| a.tensor == b.tensor) {
            let tensor = &layout.0[of_tensor[0].tensor as usize];
            let index = BoxIndex::new(&tensor.shape, &tensor.holders)?;
            let mut last: Option<&Target<'_>> = None;
            for target in of_tensor {
                let number = target.number as usize;
                let first = wanted.tie(number).map(|tie| *filled.entry(tie).or_insert(target));
                match (first.filter(|it| it.number != target.number), last) {
                    (Some(first), _) if first.order(target).is_eq() => {}
                    (Some(first), _) => {
                        let mut chunker = Chunker::for_total(usize::MAX);
                        cut(&mut chunker, (tensor, &index), target)?;
                        let names = [first.name, target.name].map(String::from);
                        checks.push(Check { names, chunks: chunker.finish() });
                    }
                    (None, Some(last)) if last.order(target).is_eq() => {
                        copies.push((last.number as usize, number));
                    }
                    (None, _) => {
                        cut(&mut chunker, (tensor, &index), target)?;
                        last = Some(target);
                    }
                }
            }
        }
        let chunks = chunker.finish();
        let mut hasher = XxHash3_128::new();
        hasher.write(&layout_id.to_le_bytes());
        for Chunk { owner, remote, wire, .. } in &chunks {
            hasher.write(&encode(&(owner, remote.as_bytes().len(), wire.name())));
            hasher.write(remote.as_bytes());
        }
        Ok(Self { id: hasher.finish_128(), chunks, copies, checks })
    }
}

/// The reader's boxes that have elements, checked against their tensors.
fn targets<'a>(layout: &Layout, wanted: &'a Wanted) -> Result<Vec<Target<'a>>> {
    let (mut by_name, mut by_memory) = (HashMap::new(), HashMap::new());
    for (at, it) in (0..).zip(&layout.0) {
        let first = by_memory.entry((&it.shape, it.stored, &it.holders)).or_insert(at);
        by_name.insert(it.name.as_str(), (*first, it));
    }
    let (mut targets, mut numbers) = (Vec::with_capacity(wanted.tensors().len()), 0..);
    for (name, shards) in wanted.state().iter() {
        let &(tensor, global) = by_name.get(name).ok_or_else(|| unknown(name, layout))?;
        for (shard, number) in shards.iter().zip(&mut numbers) {
            check(shard, global).map_err(in_tensor(name))?;
            if shard.tensor.nbytes() > 0 {
                targets.push(Target { tensor, number, name, shard });
            }
        }
    }
    Ok(targets)
}

fn unknown(name: &str, layout: &Layout) -> Error {
    let error = Error::invalid(format!("no rank has published a tensor {name:?}"));
    // Wrappers such as `torch.compile` and activation checkpointing add parts to names.
    let includes = |long: &str, short: &str| {
        let mut parts = long.split('.');
        short.split('.').all(|wanted| parts.any(|part| part == wanted))
    };
    let is_near = |it: &&GlobalTensor| includes(&it.name, name) || includes(name, &it.name);
    match layout.0.iter().find(is_near) {
        Some(near) => error.with_remedy(format!("there is one named {:?}", near.name)),
        None => error.with_remedy("`describe` lists those that there are"),
    }
}

fn check(shard: &Shard, global: &GlobalTensor) -> Result<()> {
    shard.check_within(&global.shape)?;
    let (ours, theirs) = (shard.tensor.dtype(), global.dtype);
    if ours == theirs || is_castable(ours) && is_castable(theirs) {
        return Ok(());
    }
    Err(Error::invalid(format!("its dtype is {theirs}, which is not cast to {ours}")))
}

/// The trainer casts, unless that would add bytes. A relay can then always undo its own cast.
fn types(tensor: &GlobalTensor, shard: &Shard) -> Types {
    let (stored, local) = (tensor.stored, shard.tensor.dtype());
    Types { stored, wire: if width(local) > width(stored) { stored } else { local }, local }
}

/// Adds the parts of `target` to the chunks of the ranks that hold them.
fn cut(
    chunker: &mut Chunker,
    (tensor, index): (&GlobalTensor, &BoxIndex),
    target: &Target<'_>,
) -> Result<()> {
    let (area, types) = (target.shard.area(), types(tensor, target.shard));
    let mut split_byte = None;
    let is_covered = index.cover(&area, |part, held, holders| {
        if [held, &area].iter().any(|outer| splits_a_byte(&part, outer, types.local)) {
            split_byte.get_or_insert(part);
        } else {
            chunker.add(part, types, (held, holders), (&area, target.number as usize));
        }
    });
    let fault = match split_byte {
        _ if !is_covered => format!("no rank holds the box {}", Show(&index.gap(area))),
        Some(part) => format!("the box {} splits a byte of {}", Show(&part), types.local),
        None => return Ok(()),
    };
    Err(in_tensor(target.name)(Error::invalid(fault)))
}

fn splits_a_byte(part: &Area, outer: &[Span], dtype: DType) -> bool {
    let bits = dtype.bits().unwrap_or(8);
    let Some((part, outer)) = part.last().zip(outer.last()).filter(|_| bits < 8) else {
        return false;
    };
    [part.start - outer.start, part.len(), outer.len()]
        .iter()
        .any(|it| !(it * bits).is_multiple_of(8))
}
