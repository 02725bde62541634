//! Lists of numbered boxes, packed as they travel. A million of them take about 12 MB.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use transport_core::{Error, Index, Result, Tensor};

use super::{Area, Span};
use crate::wire::append;

/// Boxes, each with the number of a tensor in some list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pieces(Bytes);

#[derive(Default)]
pub struct PiecesWriter(Vec<u8>);

impl PiecesWriter {
    pub fn push(&mut self, number: usize, area: &[Span]) {
        append(&mut self.0, &(number, area));
    }

    pub fn finish(self) -> Pieces {
        Pieces(self.0.into_boxed_slice().into())
    }
}

impl Pieces {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn iter(&self) -> impl Iterator<Item = Result<(usize, Area)>> {
        let mut rest = self.as_bytes();
        std::iter::from_fn(move || {
            let bytes = Some(std::mem::take(&mut rest)).filter(|it| !it.is_empty())?;
            let taken = postcard::take_from_bytes(bytes).map_err(Error::protocol);
            Some(taken.map(|(piece, after)| {
                rest = after;
                piece
            }))
        })
    }

    /// Each box, as a view of its tensor.
    pub fn views(&self, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
        let view = |piece: Result<(usize, Area)>| {
            let (number, area) = piece?;
            let tensor = tensors.get(number).filter(|tensor| holds(tensor.shape(), &area));
            view(tensor.ok_or_else(|| Error::protocol("it named a box that is not here"))?, &area)
        };
        self.iter().map(view).collect()
    }
}

/// Whether a tensor of this shape contains `area`, which has elements.
pub(super) fn holds(shape: &[usize], area: &[Span]) -> bool {
    shape.len() == area.len()
        && area.iter().zip(shape).all(|(span, &len)| span.start < span.end && span.end <= len)
}

fn view(tensor: &Tensor, area: &[Span]) -> Result<Tensor> {
    if area.iter().zip(tensor.shape()).all(|(span, &len)| span.len() == len) {
        return Ok(tensor.clone());
    }
    let slice = |span: &Span| Index::from(span.start as i64..span.end as i64);
    tensor.select(&area.iter().map(slice).collect::<SmallVec<[_; 4]>>())
}
