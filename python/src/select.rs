//! Index expressions, which mean what they do in NumPy and PyTorch or else are refused.

use pyo3::{
    exceptions::PyOverflowError,
    intern,
    prelude::*,
    types::{PyDict, PyEllipsis, PySlice, PyString, PyTuple},
};
use tensorlane::{Error, Index, Select};

use crate::{
    error::{Result, in_argument, invalid},
    limits::Limits,
    rows::{self, Rows},
};

/// An index expression, or a dict from members to selections. `None` is all of a member.
pub(crate) fn parse(select: &Bound<'_, PyAny>, limits: &Limits) -> Result<Select> {
    Parser::new(limits, false).select(select, 0)
}

/// The index of `tensor[index]`. `for_torch` is whether that tensor is a view of one of PyTorch's.
pub(crate) fn expression(
    index: &Bound<'_, PyAny>,
    limits: &Limits,
    for_torch: bool,
) -> Result<Vec<Index>> {
    Parser::new(limits, for_torch).expression(index)
}

struct Parser<'a> {
    limits: &'a Limits,
    rows: rows::Reader,
    members: usize,
    text: usize,
}

impl<'a> Parser<'a> {
    fn new(limits: &'a Limits, for_torch: bool) -> Self {
        Self { limits, rows: rows::Reader::new(limits, for_torch), members: 0, text: 0 }
    }

    fn select(&mut self, select: &Bound<'_, PyAny>, depth: usize) -> Result<Select> {
        if select.is_none() {
            return Ok(Select::All);
        }
        let Ok(members) = select.cast::<PyDict>() else {
            return self.expression(select).map(Select::Index);
        };
        let limits = self.limits;
        limits.depth.check(depth + 1)?;
        limits.members.add(&mut self.members, members.len())?;
        let member = |item: Result<Bound<'_, PyAny>>| {
            let (name, part): (Bound<'_, PyAny>, Bound<'_, PyAny>) = item?.extract()?;
            let name = match name.cast::<PyString>() {
                Ok(name) => limits.name.text(name)?.to_owned(),
                Err(_) => rows::integer(&name)?.to_string(),
            };
            limits.text.add(&mut self.text, name.len())?;
            self.select(&part, depth + 1).map(|part| (name, part))
        };
        // A subclass such as `OrderedDict` has an order of its own.
        let items = members.as_any().call_method0("items")?.try_iter()?.take(members.len());
        items.map(|it| Ok(it?)).map(member).collect::<Result<_>>().map(Select::Members)
    }

    fn expression(&mut self, expression: &Bound<'_, PyAny>) -> Result<Vec<Index>> {
        let items = match expression.cast::<PyTuple>() {
            Ok(items) => {
                // One more than the rank, for an ellipsis.
                self.limits.rank.check(items.len().saturating_sub(1))?;
                items.iter().collect()
            }
            Err(_) => vec![expression.clone()],
        };
        let (mut indices, mut shapes) = (Vec::with_capacity(items.len()), Vec::new());
        for item in &items {
            indices.push(if item.is_instance_of::<PyEllipsis>() {
                Index::Ellipsis
            } else if item.is_instance_of::<PySlice>() {
                slice(item)?
            } else if item.is_none() {
                let error = Error::invalid("`None` adds an axis, which is not supported");
                return Err(error.with_remedy("add it to the result").into());
            } else {
                match self.rows.index(item)? {
                    Rows::One(at) => Index::At(at),
                    Rows::Many(rows, shape) => {
                        shapes.push(shape);
                        Index::Pages(rows)
                    }
                }
            });
        }
        check_outer(&shapes)?;
        check_in_place(&indices).map(|()| indices)
    }
}

fn slice(slice: &Bound<'_, PyAny>) -> Result<Index> {
    let py = slice.py();
    let bound = |name| -> Result<Option<i64>> {
        let bound = slice.getattr(name)?;
        match bound.extract() {
            Ok(bound) => Ok(bound),
            // A bound is clipped to its axis, however large it is.
            Err(huge) if huge.is_instance_of::<PyOverflowError>(py) => {
                Ok(Some(if bound.lt(0)? { -i64::MAX } else { i64::MAX }))
            }
            Err(cause) => Err(in_argument(py, "not an index", cause)),
        }
    };
    let (start, stop) = (bound(intern!(py, "start"))?, bound(intern!(py, "stop"))?);
    Ok(Index::Slice { start, stop, step: bound(intern!(py, "step"))?.unwrap_or(1) })
}

/// The engine applies each list to its own axis. The frameworks broadcast lists against each other,
/// which comes to the same only for one list, or for those of `numpy.ix_`.
fn check_outer(shapes: &[Vec<usize>]) -> Result<()> {
    let is_outer = |(own, shape): (usize, &Vec<usize>)| {
        shape.len() == shapes.len()
            && shape.iter().enumerate().all(|(axis, &len)| axis == own || len == 1)
    };
    match shapes {
        _ if shapes.iter().enumerate().all(is_outer) => Ok(()),
        [shape] => invalid(format!("a list of indices is one row of integers, not {shape:?}")),
        _ => Err(Error::invalid("several lists index element by element, which is not supported")
            .with_remedy("for all their combinations, use `numpy.ix_` on neighbouring axes")
            .into()),
    }
}

/// The engine leaves a list's axis in its place. NumPy moves it to the front if a slice parts the
/// list from another or from an integer, and PyTorch does so only for another list.
fn check_in_place(indices: &[Index]) -> Result<()> {
    let is_range = |index: &Index| matches!(index, Index::Slice { .. } | Index::Ellipsis);
    let Some(last_list) = indices.iter().rposition(|it| matches!(it, Index::Pages(_))) else {
        return Ok(());
    };
    let groups = indices.split(is_range).filter(|group| !group.is_empty()).count();
    if groups == 1 || !indices[..last_list].iter().any(is_range) {
        return Ok(());
    }
    let message =
        "a slice parts a list from an integer or another list, so NumPy would move its axis";
    Err(Error::invalid(message).with_remedy("write the integer `i` as the slice `i:i+1`").into())
}
