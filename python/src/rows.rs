//! Positions along an axis: integers, and lists and arrays of them.

use pyo3::{
    prelude::*,
    types::{PyBool, PyBytes, PyFrozenSet, PyInt, PyList, PyMapping, PySequence, PySet, PyString},
};
use tensorlane::{DType, Element, Error, Tensor};

use crate::{
    error::{Result, in_argument, invalid, type_name},
    foreign::{self, Borrowed, Role},
    limits::{self, Limit, Limits},
};

/// What one item of an index expression chooses.
pub(crate) enum Rows {
    One(i64),
    /// With the shape of the array that they came in.
    Many(Vec<i64>, Vec<usize>),
}

/// Reads positions, and counts them against `max_pages`.
pub(crate) struct Reader {
    limit: Limit,
    total: usize,
    /// Whether they index a PyTorch tensor.
    for_torch: bool,
}

impl Reader {
    pub(crate) fn new(limits: &Limits, for_torch: bool) -> Self {
        Self { limit: limits.pages, total: 0, for_torch }
    }

    /// The argument of `pages`: one row of integers, or an iterable of them.
    pub(crate) fn pages(&mut self, indices: &Bound<'_, PyAny>) -> Result<Vec<i64>> {
        match self.array(indices)? {
            Some(Rows::Many(rows, shape)) if shape.len() == 1 => Ok(rows),
            Some(_) => invalid("a list of pages is one row of integers"),
            None if has_no_order(indices) || indices.try_iter().is_err() => not_an_index(indices),
            None => self.items(indices, true),
        }
    }

    /// An item of an index expression that is not a slice or an ellipsis.
    pub(crate) fn index(&mut self, index: &Bound<'_, PyAny>) -> Result<Rows> {
        if index.is_instance_of::<PyInt>() {
            return integer(index).map(Rows::One);
        }
        if let Some(rows) = self.array(index)? {
            return Ok(rows);
        }
        if index.cast::<PySequence>().is_err() {
            return integer(index).map(Rows::One);
        }
        let rows = self.items(index, false)?;
        let shape = vec![rows.len()];
        Ok(Rows::Many(rows, shape))
    }

    fn items(&mut self, items: &Bound<'_, PyAny>, may_be_tensors: bool) -> Result<Vec<i64>> {
        let (limit, for_torch, mut rows) = (self.limit, self.for_torch, Vec::new());
        limit.for_each(&mut self.total, items, |item| {
            if !item.is_instance_of::<PyInt>()
                && let Some(array) = foreign::borrow(&item, Role::Source, None)?
            {
                check_dtype(&array, for_torch)?;
                if !array.tensor.shape().is_empty() {
                    return invalid("a list of indices holds integers, not arrays");
                }
                if is_torch(&array) && !may_be_tensors {
                    let error =
                        Error::invalid("to PyTorch a list of tensors is a tuple of indices");
                    return Err(error.with_remedy("give a tuple, or `torch.stack` them").into());
                }
            }
            integer(&item).map(|row| rows.push(row))
        })?;
        Ok(rows)
    }

    /// `None` if it is not an array.
    fn array(&mut self, object: &Bound<'_, PyAny>) -> Result<Option<Rows>> {
        fn widen<T: Element + TryInto<i64>>(array: &Tensor) -> Result<Vec<i64>> {
            let rows = array.to_vec::<T>()?.into_iter();
            Ok(rows.map(|it| it.try_into().unwrap_or(i64::MAX)).collect())
        }
        if object.is_instance_of::<PyList>() {
            return Ok(None);
        }
        if object.is_instance_of::<PyBytes>() || object.is_instance_of::<PyString>() {
            return not_an_index(object);
        }
        let Some(borrowed) = foreign::borrow(object, Role::Source, None)? else { return Ok(None) };
        check_dtype(&borrowed, self.for_torch)?;
        let (array, shape) = (&borrowed.tensor, borrowed.tensor.shape());
        if shape.is_empty() && object.hasattr("__index__")? {
            return Ok(Some(Rows::One(integer(object)?)));
        }
        let count = shape.iter().fold(1, |count: usize, &len| count.saturating_mul(len));
        self.limit.add(&mut self.total, count)?;
        limits::room_for::<i64>(count)?;
        let rows = match array.dtype() {
            _ if shape == [0] => Vec::new(),
            DType::I64 => array.to_vec()?,
            DType::I32 => widen::<i32>(array)?,
            DType::I16 => widen::<i16>(array)?,
            DType::I8 => widen::<i8>(array)?,
            DType::U64 => widen::<u64>(array)?,
            DType::U32 => widen::<u32>(array)?,
            DType::U16 => widen::<u16>(array)?,
            DType::U8 => widen::<u8>(array)?,
            _ => return invalid(format!("indices are integers, not {array:?}")),
        };
        Ok(Some(if shape.is_empty() { Rows::One(rows[0]) } else { Rows::Many(rows, shape.into()) }))
    }
}

fn is_torch(array: &Borrowed) -> bool {
    array.origin.as_ref().is_some_and(|it| it.tensor().is_some())
}

/// Refuses masks. Only the owner of a published tensor could tell whether one has the right length.
fn check_dtype(array: &Borrowed, for_torch: bool) -> Result<()> {
    let error = match array.tensor.dtype() {
        DType::Bool => Error::invalid("a bool array is a mask, which is not supported"),
        DType::U8 if for_torch || is_torch(array) => {
            Error::invalid("to PyTorch a uint8 index is a mask, which is not supported")
        }
        _ => return Ok(()),
    };
    Err(error.with_remedy("give the positions as int64, as from `nonzero`").into())
}

fn has_no_order(object: &Bound<'_, PyAny>) -> bool {
    !object.is_instance_of::<PyList>()
        && (object.is_instance_of::<PySet>()
            || object.is_instance_of::<PyFrozenSet>()
            || object.cast::<PyMapping>().is_ok())
}

fn not_an_index<T>(object: &Bound<'_, PyAny>) -> Result<T> {
    invalid(format!("a {} is not a list of indices", type_name(object)))
}

#[inline]
pub(crate) fn integer(number: &Bound<'_, PyAny>) -> Result<i64> {
    if number.is_instance_of::<PyBool>() {
        return invalid("an index is an integer, not a bool, which would be a mask");
    }
    number.extract().map_err(|cause| in_argument(number.py(), "not an index", cause))
}
