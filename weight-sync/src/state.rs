//! What a rank publishes, or a reader fills.

use indexmap::IndexMap;
use smallvec::SmallVec;
use transport_core::{DType, Error, Result, Tensor};

use crate::boxes::{Area, Show, area_at};

type Dims = SmallVec<[usize; 2]>;

/// A box of a global tensor. A plain [`Tensor`] converts to the box that is all of one.
#[derive(Clone, Debug)]
pub struct Shard {
    pub(crate) tensor: Tensor,
    pub(crate) offset: Dims,
    pub(crate) shape: Option<Dims>,
}

impl Shard {
    /// The box that `tensor` holds, whose first element is at `offset` in the global tensor.
    pub fn new(tensor: Tensor, offset: &[usize]) -> Self {
        Self { tensor, offset: offset.into(), shape: None }
    }

    /// With the shape of the global tensor. A publisher must give it, and a reader has it checked.
    pub fn of(self, shape: &[usize]) -> Self {
        Self { shape: Some(shape.into()), ..self }
    }

    pub(crate) fn area(&self) -> Area {
        area_at(&self.offset, self.tensor.shape())
    }

    /// Refuses a box that does not lie within a tensor of this shape.
    pub(crate) fn check_within(&self, shape: &[usize]) -> Result<()> {
        let (tensor, offset) = (&self.tensor, &self.offset[..]);
        let fault = if tensor.dtype() == DType::Bytes {
            "byte strings are not weights".into()
        } else if let Some(own) = self.shape.as_deref().filter(|own| *own != shape) {
            format!("its shape is {shape:?}, not {own:?}")
        } else if [offset.len(), tensor.shape().len()] != [shape.len(); 2] {
            let own = tensor.shape();
            format!("a box of shape {own:?} at {offset:?} has other axes than its shape {shape:?}")
        } else if tensor.nbytes() > 0
            && self.area().iter().zip(shape).any(|(it, len)| it.end > *len)
        {
            format!("the box {} lies outside its shape {shape:?}", Show(&self.area()))
        } else {
            return Ok(());
        };
        Err(Error::invalid(fault))
    }
}

impl From<Tensor> for Shard {
    fn from(tensor: Tensor) -> Self {
        let (offset, shape) = (Dims::from_elem(0, tensor.shape().len()), tensor.shape().into());
        Self { tensor, offset, shape: Some(shape) }
    }
}

impl From<&Tensor> for Shard {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

/// Boxes of global tensors, by the tensors' names. A name may have any number of boxes.
#[derive(Clone, Debug, Default)]
pub struct State(IndexMap<String, Vec<Shard>>);

impl State {
    /// Adds these boxes to those that `name` has.
    pub fn add(&mut self, name: impl Into<String>, shards: impl IntoIterator<Item = Shard>) {
        // Collecting takes over a vector's memory, and a million boxes are not copied.
        let mut shards = Vec::from_iter(shards);
        let known = self.0.entry(name.into()).or_default();
        if known.is_empty() { *known = shards } else { known.append(&mut shards) }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &[Shard])> {
        self.0.iter().map(|(name, shards)| (name.as_str(), &shards[..]))
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.0.values().flatten().map(|shard| &shard.tensor)
    }
}

impl<N: Into<String>, S: Into<Shard>> FromIterator<(N, S)> for State {
    fn from_iter<I: IntoIterator<Item = (N, S)>>(shards: I) -> Self {
        let mut state = Self::default();
        shards.into_iter().for_each(|(name, shard)| state.add(name, [shard.into()]));
        state
    }
}

/// Names the tensor that an error is about.
pub(crate) fn in_tensor(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("tensor {name:?}"))
}
