//! A reader's `out`, checked for all that does not depend on the trainers.

use std::sync::Arc;

use hashbrown::HashMap;
use transport_core::{Bundle, Error, Result, Tensor, Value};
use twox_hash::XxHash3_128;

use crate::{
    State,
    bytes::Digest,
    state::in_tensor,
    wire::{append, encode},
};

pub struct Wanted {
    state: State,
    tensors: Arc<[Tensor]>,
    /// For each tensor that shares its memory with another, the first of them.
    ties: HashMap<usize, usize>,
    signature: Digest,
}

impl Wanted {
    /// The caller waits for the streams of `state` before it uses the tensors.
    ///
    /// # Errors
    /// `InvalidArgument`, naming the tensor, if one is read-only or overlaps any.
    pub fn new(state: State) -> Result<Self> {
        let is_read_only = |it: &Tensor| it.nbytes() > 0 && !it.buffer().is_writable();
        if let Some(at) = state.tensors().position(is_read_only) {
            return Err(in_tensor(name_of(&state, at))(Error::invalid("it is read-only")));
        }
        let tensors: Arc<[_]> = state.tensors().map(|it| it.clone().settled()).collect();
        let all = list(&tensors, |_| true);
        // Most states have no ties, and then need no search for them.
        let repeats = if all.check_disjoint().is_ok() { None } else { Some(all.ties()) };
        let pairs = repeats.iter().flatten().flat_map(|&(at, first)| [(at, first), (first, first)]);
        let ties: HashMap<_, _> = pairs.collect();
        if repeats.is_some() {
            check_disjoint(&state, &tensors, |at| ties.get(&at).is_none_or(|first| *first == at))?;
        }
        let signature = signature(&state, &repeats.unwrap_or_default());
        Ok(Self { state, tensors, ties, signature })
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// The tensors of all boxes, in order.
    pub fn tensors(&self) -> &Arc<[Tensor]> {
        &self.tensors
    }

    /// If this tensor is the same view as another, the first of them.
    pub fn tie(&self, number: usize) -> Option<usize> {
        self.ties.get(&number).copied()
    }

    /// The same for two `out`s if one plan serves both.
    pub fn signature(&self) -> Digest {
        self.signature
    }
}

fn list(tensors: &[Tensor], includes: impl Fn(usize) -> bool) -> Value {
    Bundle::list(tensors.iter().enumerate().filter(|it| includes(it.0)).map(|it| it.1)).into()
}

fn name_of(state: &State, number: usize) -> &str {
    let mut names = state.iter().flat_map(|(name, shards)| shards.iter().map(move |_| name));
    names.nth(number).unwrap_or_default()
}

fn check_disjoint(
    state: &State,
    tensors: &[Tensor],
    is_distinct: impl Fn(usize) -> bool,
) -> Result<()> {
    let check = |count: usize| list(&tensors[..count], &is_distinct).check_disjoint();
    check(tensors.len()).map_err(|error| {
        let culprit = Vec::from_iter(1..=tensors.len()).partition_point(|&it| check(it).is_ok());
        in_tensor(name_of(state, culprit))(error)
    })
}

fn signature(state: &State, ties: &[(usize, usize)]) -> Digest {
    let (mut hasher, mut bytes) = (XxHash3_128::new(), encode(&ties));
    for (name, shards) in state.iter() {
        append(&mut bytes, &(name, shards.len()));
        for it in shards {
            let fields = (it.tensor.dtype() as u8, it.tensor.shape(), &it.offset, &it.shape);
            append(&mut bytes, &fields);
        }
        hasher.write(&bytes);
        bytes.clear();
    }
    hasher.finish_128()
}
