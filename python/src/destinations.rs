//! The frameworks' side of an `out`: whether it is still there, and what autograd must be told.

use pyo3::{prelude::*, sync::PyOnceLock, types::PyTuple};
use smallvec::SmallVec;

use crate::{foreign::Origin, imported};

/// The owners of the memory that a receive writes to.
#[derive(Default)]
pub(crate) struct Destinations(SmallVec<[Origin; 1]>);

impl Destinations {
    #[inline]
    pub(crate) fn push(&mut self, origin: Origin) {
        self.0.push(origin);
    }

    /// Fails if one of them has switched to other memory, and so would not show the value.
    #[inline]
    pub(crate) fn check(&self, py: Python<'_>) -> tensorlane::Result<()> {
        self.0.iter().try_for_each(|it| it.check(py)).map_err(|error| error.context("`out`"))
    }

    /// Counts an in-place change of PyTorch's tensors, so that a graph that has saved one raises
    /// in `backward`. The write comes at any time between a receive's start and its end, so both
    /// count as one.
    #[inline]
    pub(crate) fn mark_changed(&self, py: Python<'_>) -> PyResult<()> {
        let tensors = || self.0.iter().filter_map(Origin::tensor);
        if tensors().next().is_some() {
            let tensors = PyTuple::new(py, tensors().collect::<SmallVec<[_; 1]>>())?;
            static COUNT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
            let find =
                || imported!(py, "_frameworks", "change_counter")?.call0().map(Bound::unbind);
            COUNT.get_or_try_init(py, find)?.call1(py, (tensors,))?;
        }
        Ok(())
    }
}
