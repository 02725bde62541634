//! Tensors of byte strings.

use pyo3::{
    prelude::*,
    types::{PyByteArray, PyBytes, PySequence, PyString},
};
use tensorlane::Tensor;

use crate::{
    error::{Result, invalid, type_name},
    limits::{self, Limits},
};

/// What a string takes in a tensor beyond its text.
const END: usize = size_of::<u64>();

/// One row of the strings of a sequence. They are measured before any is copied.
pub(crate) fn to_tensor(strings: &Bound<'_, PyAny>) -> Result<Tensor> {
    let is_sequence = strings.cast::<PySequence>().is_ok() || strings.hasattr("__array__")?;
    let count = limits::length(strings).filter(|_| is_sequence);
    let Some(count) = count.filter(|_| !strings.is_instance_of::<PyString>()) else {
        return invalid(format!("`strings` is a sequence of bytes, not {}", type_name(strings)));
    };
    let (limit, mut total) = (Limits::of_process().strings, 0);
    limit.add(&mut total, count.saturating_mul(END))?;
    let mut items = limits::room_for(count)?;
    for item in strings.try_iter()?.take(count) {
        let item = item?;
        if !item.is_instance_of::<PyBytes>() && !item.is_instance_of::<PyByteArray>() {
            return invalid(format!("`strings` holds bytes, not {}", type_name(&item)));
        }
        limit.add(&mut total, item.len()?)?;
        items.push(item);
    }
    // A `bytearray` could change under the copy.
    let bytes = strings.py().get_type::<PyBytes>();
    for item in items.iter_mut().filter(|it| !it.is_instance_of::<PyBytes>()) {
        *item = bytes.call1((&*item,))?;
    }
    let mut texts = limits::room_for(items.len())?;
    for item in &items {
        texts.push(item.cast::<PyBytes>().map_err(PyErr::from)?.as_bytes());
    }
    Ok(Tensor::from_strings(&[texts.len()], &texts)?)
}
