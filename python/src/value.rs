//! The engine's values, as tensors, plain values, lists, dicts and `None`.

use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyDict, PyList, PyMapping, PyTuple},
};
use tensorlane::{Bundle, MemberKey, Spec, Value};

use crate::{error::Result, imported, like::Like, plain, tensor::PyTensor};

pub(crate) fn to_python<'py>(
    py: Python<'py>,
    value: &Value,
    like: Option<Like>,
) -> Result<Bound<'py, PyAny>> {
    match value {
        Value::Tensor(tensor) => {
            let tensor = Bound::new(py, PyTensor::new(tensor.clone()))?;
            if let Some(like) = like { like.convert(tensor) } else { Ok(tensor.into_any()) }
        }
        Value::Plain(it) => plain::to_python(py, it),
        Value::Bundle(bundle) => {
            assemble(py, bundle, bundle.members().iter().map(|member| to_python(py, member, like)))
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
        Spec::Plain(it) => plain::to_python(py, it),
        Spec::Dead => Ok(py.None().into_bound(py)),
        _ => Err(unknown_kind().into()),
    }
}

pub(crate) fn unknown_kind() -> tensorlane::Error {
    tensorlane::Error::new(
        tensorlane::Code::Unimplemented,
        "Python has no form for this kind of value",
    )
}

fn key_to_python<'py>(py: Python<'py>, key: MemberKey<'_>) -> PyResult<Bound<'py, PyAny>> {
    match key {
        MemberKey::Name(name) => name.into_bound_py_any(py),
        MemberKey::Integer(integer) => integer.into_bound_py_any(py),
    }
}

/// A list, tuple or dict of `members`, with the keys and metadata of `bundle`.
fn assemble<'py, T>(
    py: Python<'py>,
    bundle: &Bundle<T>,
    members: impl Iterator<Item = Result<Bound<'py, PyAny>>>,
) -> Result<Bound<'py, PyAny>> {
    let plain = if bundle.is_map() {
        let dict = PyDict::new(py);
        for (key, member) in bundle.keys().zip(members) {
            dict.set_item(key_to_python(py, key)?, member?)?;
        }
        dict.into_any()
    } else {
        plain::sequence(py, &members.collect::<Result<Vec<_>>>()?, bundle.is_tuple())?
    };
    if bundle.metadata().is_empty() {
        return Ok(plain);
    }
    Ok(imported!(py, "_values", "with_metadata")?.call1((plain, bundle.metadata()))?)
}

/// What a receive into `out` returns: `out` itself, but with the value's own members wherever it
/// has no tensor, so that stale contents never pass for new ones, and with a `Bundle` wherever
/// metadata needs one.
#[inline]
pub(crate) fn filled<'py>(value: &Value, out: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
    match value {
        Value::Tensor(_) => Ok(out.clone()),
        Value::Bundle(bundle) if is_same_kind(bundle, out) => filled_bundle(bundle, out),
        _ => to_python(out.py(), value, None),
    }
}

fn is_same_kind(bundle: &Bundle, out: &Bound<'_, PyAny>) -> bool {
    match bundle.is_map() {
        true => out.cast::<PyMapping>().is_ok(),
        false if bundle.members().iter().any(|it| it.tensors().next().is_some()) => true,
        false if bundle.is_tuple() => out.is_instance_of::<PyTuple>(),
        false => out.is_instance_of::<PyList>(),
    }
}

fn filled_bundle<'py>(bundle: &Bundle, out: &Bound<'py, PyAny>) -> Result<Bound<'py, PyAny>> {
    let (py, len) = (out.py(), out.len()?);
    let is_builtin = out.is_exact_instance_of::<PyList>() || out.is_exact_instance_of::<PyDict>();
    let has_metadata = is_builtin && bundle.metadata().is_empty()
        || imported!(py, "_values", "takes_metadata")?
            .call1((out, bundle.metadata()))?
            .is_truthy()?;
    let mut unchanged = has_metadata && len == bundle.members().len();
    if unchanged && bundle.members().iter().all(|member| matches!(member, Value::Tensor(_))) {
        return Ok(out.clone());
    }
    let (mut keys, mut members) = (bundle.keys(), Vec::new());
    for (at, member) in bundle.members().iter().enumerate() {
        let key = key_to_python(py, keys.next().unwrap_or(MemberKey::Integer(at as i128)))?;
        let is_given = member.tensors().next().is_some()
            || if bundle.is_map() { out.contains(&key)? } else { at < len };
        let given = is_given.then(|| out.get_item(&key)).transpose()?;
        let result =
            given.as_ref().map_or_else(|| to_python(py, member, None), |it| filled(member, it))?;
        if !given.is_some_and(|given| result.is(&given)) {
            // A `Bundle` takes its members' metadata too, but keeps its memory for the next value.
            if is_given
                && has_only_tensors(member)
                && out.is_instance(imported!(py, "_values", "Bundle")?)?
            {
                out.set_item(&key, &result)?;
            } else {
                unchanged = false;
            }
        }
        members.push(Ok(result));
    }
    if unchanged { Ok(out.clone()) } else { assemble(py, bundle, members.into_iter()) }
}

fn has_only_tensors(value: &Value) -> bool {
    match value {
        Value::Bundle(bundle) => bundle.members().iter().all(has_only_tensors),
        _ => matches!(value, Value::Tensor(_)),
    }
}
