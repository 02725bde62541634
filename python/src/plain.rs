//! Python's numbers and strings, and lists of numbers, as the engine's plain values and back.

use pyo3::{
    IntoPyObjectExt,
    conversion::IntoPyObject,
    intern,
    prelude::*,
    types::{IntoPyDict, PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple},
};
use tensorlane::{Numbers, Plain};

use crate::{
    error::{Result, in_argument},
    foreign, imported,
    value::unknown_kind,
};

/// Reads the plain values of one value, and keeps their total within its limit.
#[derive(Default)]
pub(crate) struct Reader {
    bytes: usize,
}

impl Reader {
    fn count(&mut self, bytes: usize) -> Result<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        Ok(Plain::check_total(self.bytes)?)
    }

    /// `object`, if it is a number or a string. NumPy's numbers are tensors.
    #[inline]
    pub(crate) fn scalar(&mut self, object: &Bound<'_, PyAny>) -> Result<Option<Plain>> {
        let is_float = object.is_instance_of::<PyFloat>() && !foreign::is_array(object)?;
        if is_float || object.is_instance_of::<PyInt>() || object.is_instance_of::<PyString>() {
            return self.read(object).map(Some);
        }
        Ok(None)
    }

    fn read(&mut self, object: &Bound<'_, PyAny>) -> Result<Plain> {
        let py = object.py();
        if let Ok(truth) = object.cast::<PyBool>() {
            return Ok(truth.is_true().into());
        }
        let is_builtin = object.is_exact_instance_of::<PyInt>()
            || object.is_exact_instance_of::<PyString>()
            || object.is_exact_instance_of::<PyFloat>();
        if !is_builtin {
            foreign::refuse_by(imported!(py, "_meaning", "of_scalar")?, object)?;
        }
        if let Ok(float) = object.cast::<PyFloat>() {
            return Ok(float.value().into());
        }
        if let Ok(text) = object.cast::<PyString>() {
            // Each character takes a byte or more, and that is checked before Python encodes them.
            let chars = text.len()?;
            self.count(chars)?;
            let text =
                text.to_str().map_err(|it| in_argument(py, "a string is not Unicode", it))?;
            return self.count(text.len().saturating_sub(chars)).map(|()| text.into());
        }
        if let Ok(integer) = object.extract::<i64>() {
            return Ok(integer.into());
        }
        let len = object.call_method0(intern!(py, "bit_length"))?.extract::<usize>()? / 8 + 1;
        self.count(len)?;
        let bytes = object.call_method("to_bytes", (len, "little"), Some(&signed(py)?))?;
        Ok(Plain::BigInt(bytes.extract::<&[u8]>().map_err(PyErr::from)?.into()))
    }

    /// `object`, if it is a list or a tuple whose items are all one kind of number.
    pub(crate) fn numbers(&mut self, object: &Bound<'_, PyAny>) -> Result<Option<Plain>> {
        let (items, is_tuple) =
            match (object.cast_exact::<PyList>(), object.cast_exact::<PyTuple>()) {
                (Ok(list), _) => (self.items(list.iter())?, false),
                (_, Ok(tuple)) => (self.items(tuple.iter())?, true),
                _ => return Ok(None),
            };
        Ok(items.map(|items| Plain::Numbers { items, is_tuple }))
    }

    fn items<'py>(
        &mut self,
        items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
    ) -> Result<Option<Numbers>> {
        let mut items = items.peekable();
        Ok(match items.peek() {
            Some(first) if first.is_exact_instance_of::<PyInt>() => self
                .pack(items, |it| it.cast_exact::<PyInt>().ok()?.extract().ok())?
                .map(|it| Numbers::Ints(it.into())),
            Some(first) if first.is_exact_instance_of::<PyFloat>() => self
                .pack(items, |it| Some(it.cast_exact::<PyFloat>().ok()?.value()))?
                .map(|it| Numbers::Floats(it.into())),
            Some(first) if first.is_instance_of::<PyBool>() => self
                .pack(items, |it| Some(it.cast::<PyBool>().ok()?.is_true()))?
                .map(|it| Numbers::Bools(it.into())),
            _ => None,
        })
    }

    fn pack<'py, T>(
        &mut self,
        items: impl ExactSizeIterator<Item = Bound<'py, PyAny>>,
        read: impl Fn(&Bound<'py, PyAny>) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        let before = self.bytes;
        self.count(items.len().saturating_mul(size_of::<T>()))?;
        let mut packed = Vec::with_capacity(items.len());
        for item in items {
            let Some(number) = read(&item) else {
                self.bytes = before;
                return Ok(None);
            };
            packed.push(number);
        }
        Ok(Some(packed))
    }
}

fn signed(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    [("signed", true)].into_py_dict(py)
}

pub(crate) fn to_python<'py>(py: Python<'py>, plain: &Plain) -> Result<Bound<'py, PyAny>> {
    Ok(match plain {
        Plain::Bool(it) => it.into_bound_py_any(py),
        Plain::Int(it) => it.into_bound_py_any(py),
        Plain::BigInt(bytes) => {
            let arguments = (PyBytes::new(py, bytes), "little");
            py.get_type::<PyInt>().call_method("from_bytes", arguments, Some(&signed(py)?))
        }
        Plain::Float(it) => it.into_bound_py_any(py),
        Plain::Text(it) => it.into_bound_py_any(py),
        Plain::Numbers { items: Numbers::Bools(it), is_tuple } => sequence(py, it, *is_tuple),
        Plain::Numbers { items: Numbers::Ints(it), is_tuple } => sequence(py, it, *is_tuple),
        Plain::Numbers { items: Numbers::Floats(it), is_tuple } => sequence(py, it, *is_tuple),
        _ => return Err(unknown_kind().into()),
    }?)
}

pub(crate) fn sequence<'py, T: IntoPyObject<'py> + Clone>(
    py: Python<'py>,
    items: &[T],
    is_tuple: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let items = items.iter().cloned();
    match is_tuple {
        true => PyTuple::new(py, items).map(Bound::into_any),
        false => PyList::new(py, items).map(Bound::into_any),
    }
}
