//! Steps, times and streams, as callers give them.

use std::time::Duration;

use pyo3::{prelude::*, types::PyBool};
use tensorlane::{Cuda, Stream};

use crate::{error::invalid, exit, imported};

/// A step.
#[derive(Clone, Copy)]
pub(crate) struct Step(pub(crate) u64);

/// A step, or `None` for the latest that is published.
#[derive(Clone, Copy)]
pub(crate) struct Version(pub(crate) Option<u64>);

#[derive(Clone, Copy)]
pub(crate) struct Seconds(pub(crate) Duration);

#[derive(Clone, Copy)]
pub(crate) struct CudaStream(pub(crate) Stream);

impl FromPyObject<'_, '_> for Step {
    type Error = PyErr;

    #[inline]
    fn extract(step: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        exit::guard_thread();
        match step.extract() {
            Ok(step) => Ok(Self(step)),
            Err(_) => {
                Ok(invalid(format!("a step is an integer from 0 to 2**64 - 1, not {step:?}"))?)
            }
        }
    }
}

impl FromPyObject<'_, '_> for Version {
    type Error = PyErr;

    fn extract(step: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if step.is(imported!(step.py(), "_values", "LATEST")?) {
            return Ok(Self(None));
        }
        step.extract().map(|Step(step)| Self(Some(step)))
    }
}

impl FromPyObject<'_, '_> for Seconds {
    type Error = PyErr;

    #[inline]
    fn extract(time: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        exit::guard_thread();
        match time.extract::<f64>() {
            Ok(seconds) if seconds >= 0.0 => {
                Ok(Self(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)))
            }
            _ => Ok(invalid(format!("a time is a number of seconds, 0 or more, not {time:?}"))?),
        }
    }
}

impl CudaStream {
    /// 0 is the legacy default stream, as 1 is, but DLPack forbids it. -1 waits for nothing.
    pub(crate) fn new(handle: i64) -> Self {
        Self(match handle {
            -1 => Cuda::NO_STREAM,
            0 => Cuda::LEGACY_STREAM,
            // SAFETY: Python code has said that this is a stream, as it says what is an array.
            _ => unsafe { Stream::from_raw(handle as u64) },
        })
    }
}

impl FromPyObject<'_, '_> for CudaStream {
    type Error = PyErr;

    fn extract(stream: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let handle = imported!(stream.py(), "_frameworks", "stream_handle")?.call1((stream,))?;
        match handle.extract() {
            Ok(number @ -1..) if !handle.is_instance_of::<PyBool>() => Ok(Self::new(number)),
            _ => Ok(invalid(format!("`stream` is a CUDA stream or its handle, not {stream:?}"))?),
        }
    }
}
