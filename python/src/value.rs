//! The engine's values, as tensors, lists, dicts and `None`.

use pyo3::{
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};
use tensorlane::{Bundle, Spec, Value};

use crate::{error::Result, imported, tensor::PyTensor};

pub(crate) fn to_python<'py>(py: Python<'py>, value: &Value) -> Result<Bound<'py, PyAny>> {
    match value {
        Value::Tensor(tensor) => Ok(Bound::new(py, PyTensor::new(tensor.clone()))?.into_any()),
        Value::Bundle(bundle) => {
            assemble(py, bundle, bundle.members().iter().map(|member| to_python(py, member)))
        }
        Value::Dead => Ok(py.None().into_bound(py)),
        _ => Err(unknown_kind().into()),
    }
}

pub(crate) fn spec_to_python<'py>(py: Python<'py>, spec: &Spec) -> Result<Bound<'py, PyAny>> {
    match spec {
        Spec::Tensor(spec) => {
            let fields = (spec.dtype().name(), PyTuple::new(py, spec.shape())?, spec.nbytes());
            Ok(imported!(py, "_values", "TensorSpec")?.call1(fields)?)
        }
        Spec::Bundle(bundle) => {
            assemble(py, bundle, bundle.members().iter().map(|member| spec_to_python(py, member)))
        }
        Spec::Dead => Ok(py.None().into_bound(py)),
        _ => Err(unknown_kind().into()),
    }
}

fn unknown_kind() -> tensorlane::Error {
    tensorlane::Error::new(
        tensorlane::Code::Unimplemented,
        "Python has no form for this kind of value",
    )
}

/// A list or dict of `members`, with the names and metadata of `bundle`.
fn assemble<'py, T>(
    py: Python<'py>,
    bundle: &Bundle<T>,
    members: impl Iterator<Item = Result<Bound<'py, PyAny>>>,
) -> Result<Bound<'py, PyAny>> {
    let plain = if bundle.is_map() {
        let dict = PyDict::new(py);
        for (name, member) in bundle.names().zip(members) {
            dict.set_item(name, member?)?;
        }
        dict.into_any()
    } else {
        PyList::new(py, members.collect::<Result<Vec<_>>>()?)?.into_any()
    };
    if bundle.metadata().is_empty() {
        return Ok(plain);
    }
    Ok(imported!(py, "_values", "with_metadata")?.call1((plain, bundle.metadata()))?)
}

/// What a receive into `out` returns: `out` itself, but with `None` wherever the value is dead, so
/// that stale contents never pass for new ones, and with a `Bundle` wherever metadata needs one.
#[inline]
pub(crate) fn filled<'py>(value: &Value, out: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
    match value {
        Value::Tensor(_) => Ok(out.clone()),
        Value::Bundle(bundle) => filled_bundle(bundle, out),
        Value::Dead => Ok(out.py().None().into_bound(out.py())),
        _ => Err(unknown_kind().into()),
    }
}

fn filled_bundle<'py>(bundle: &Bundle, out: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
    let is_builtin = out.is_exact_instance_of::<PyList>() || out.is_exact_instance_of::<PyDict>();
    let has_metadata = is_builtin && bundle.metadata().is_empty()
        || imported!(out.py(), "_values", "takes_metadata")?
            .call1((out, bundle.metadata()))?
            .is_truthy()?;
    if has_metadata && bundle.members().iter().all(|member| matches!(member, Value::Tensor(_))) {
        return Ok(out.clone());
    }
    let (mut names, mut unchanged, mut members) = (bundle.names(), has_metadata, Vec::new());
    for (at, member) in bundle.members().iter().enumerate() {
        let name = names.next();
        let given = name.map_or_else(|| out.get_item(at), |name| out.get_item(name))?;
        let result = filled(member, &given)?;
        if !result.is(&given) {
            // A `Bundle` takes its members' metadata too, but keeps its memory for the next value.
            if has_dead(member) || !out.is_instance(imported!(out.py(), "_values", "Bundle")?)? {
                unchanged = false;
            } else {
                name.map_or_else(|| out.set_item(at, &result), |it| out.set_item(it, &result))?;
            }
        }
        members.push(Ok(result));
    }
    if unchanged { Ok(out.clone()) } else { assemble(out.py(), bundle, members.into_iter()) }
}

fn has_dead(value: &Value) -> bool {
    match value {
        Value::Bundle(bundle) => bundle.members().iter().any(has_dead),
        _ => value.is_dead(),
    }
}
