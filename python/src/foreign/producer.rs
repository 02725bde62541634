//! What is known of an array from its class, and what it means beyond its bytes.

use pyo3::{
    prelude::*,
    types::{PyByteArray, PyBytes, PyMemoryView},
};
use tensorlane::Error;

use super::{numpy, unshared};
use crate::{error::Result, imported};

#[derive(Default)]
pub(super) struct Producer<'py> {
    pub(super) has_dlpack: bool,
    /// Its table of DLPack functions.
    pub(super) table: Option<Bound<'py, PyAny>>,
    pub(super) is_torch: bool,
    pub(super) is_immutable: bool,
    /// Whether no instance means more than its bytes, dtype and shape.
    pub(super) is_plain: bool,
}

impl<'py> Producer<'py> {
    pub(super) fn of(object: &Bound<'py, PyAny>) -> Result<Self> {
        if object.is_exact_instance_of::<PyBytes>()
            || object.is_exact_instance_of::<PyByteArray>()
            || object.is_exact_instance_of::<PyMemoryView>()
        {
            return Ok(Self { is_plain: true, ..Self::default() });
        }
        let py = object.py();
        let known = imported!(py, "_frameworks", "producer")?.call1((object.get_type(),));
        let (has_dlpack, table, is_torch, is_numpy, is_immutable, is_plain) =
            known.map_err(|cause| unshared(object, cause))?.extract()?;
        if is_numpy {
            numpy::recognise(py)?;
        }
        Ok(Self { has_dlpack, table, is_torch, is_immutable, is_plain })
    }
}

/// Refuses `object` if `check`, a function of `_meaning`, gives a reason and a remedy.
pub(crate) fn refuse_by(check: &Bound<'_, PyAny>, object: &Bound<'_, PyAny>) -> Result<()> {
    let refusal = check.call1((object,)).map_err(|cause| unshared(object, cause))?;
    match refusal.extract::<Option<(String, String)>>()? {
        Some((reason, remedy)) => Err(Error::invalid(reason).with_remedy(remedy).into()),
        None => Ok(()),
    }
}
