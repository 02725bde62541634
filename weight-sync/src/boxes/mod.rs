//! Boxes of a tensor: their arithmetic, lists of them, and an index over many.

mod area;
mod index;
mod pieces;

pub(crate) use self::{
    area::{Area, Show, Span, area_at, relative, split_off, volume},
    index::{BoxIndex, Holder},
    pieces::{Pieces, PiecesWriter},
};
