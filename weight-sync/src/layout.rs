//! Which rank holds which box of which tensor.

use std::sync::Arc;

use indexmap::{IndexMap, map::Entry};
use serde::{Deserialize, Serialize};
use transport_core::{DType, Error, Result};

use crate::{boxes::Pieces, state::in_tensor, wire::dtype_name};

/// The tensors of one rank, or of all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout(pub(crate) Vec<GlobalTensor>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GlobalTensor {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    #[serde(with = "dtype_name")]
    pub(crate) dtype: DType,
    /// The type in the trainers' memory. It is narrower than `dtype` where that loses nothing.
    #[serde(with = "dtype_name")]
    pub(crate) stored: DType,
    /// Each rank's boxes, numbered by its distinct shards.
    pub(crate) holders: Vec<(u32, Pieces)>,
}

impl Layout {
    /// The layout of a whole version, from those of its ranks.
    pub(crate) fn merge(ranks: &[Arc<Self>]) -> Result<Self> {
        let mut merged = IndexMap::<&str, (usize, GlobalTensor)>::new();
        for (rank, layout) in ranks.iter().enumerate() {
            for tensor in &layout.0 {
                match merged.entry(&tensor.name) {
                    Entry::Vacant(new) => _ = new.insert((rank, tensor.clone())),
                    Entry::Occupied(known) => {
                        let (first, known) = known.into_mut();
                        check_agreement([(*first, known), (rank, tensor)])
                            .map_err(in_tensor(&tensor.name))?;
                        known.holders.extend(tensor.holders.iter().cloned());
                    }
                }
            }
        }
        Ok(Self(merged.into_values().map(|it| it.1).collect()))
    }

    pub(crate) fn describe(&self, version: u64) -> Description {
        let info = |it: &GlobalTensor| TensorInfo {
            name: it.name.clone(),
            dtype: it.dtype,
            shape: it.shape.clone(),
        };
        Description { version, tensors: self.0.iter().map(info).collect() }
    }
}

fn check_agreement([(first, a), (second, b)]: [(usize, &GlobalTensor); 2]) -> Result<()> {
    let [ours, theirs] = match () {
        () if a.shape != b.shape => [a, b].map(|it| format!("shape {:?}", it.shape)),
        () if a.dtype != b.dtype => [a, b].map(|it| format!("dtype {}", it.dtype)),
        () if a.stored != b.stored => [a, b].map(|it| format!("dtype {}", it.stored)),
        () => return Ok(()),
    };
    Err(Error::invalid(format!("rank {first} has it with {ours}, and rank {second} with {theirs}")))
}

/// The tensors of a version.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The version.
    pub version: u64,
    /// Its tensors, in the order of the lowest rank that has each.
    pub tensors: Vec<TensorInfo>,
}

/// A global tensor without its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its name.
    pub name: String,
    /// Its type, after the publishers' cast.
    pub dtype: DType,
    /// Its global shape.
    pub shape: Vec<usize>,
}
