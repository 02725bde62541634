//! `like=`: results as a framework's own tensors.

use pyo3::{prelude::*, sync::PyOnceLock};
use tensorlane::{DType, DeviceId, Receive, Tensor};

use crate::{
    error::{Result, in_argument, invalid},
    exit, imported,
    tensor::PyTensor,
};

/// The most axes of an array, in each of the frameworks.
const MAX_RANK: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Like {
    Numpy,
    Torch,
    Jax,
}

struct Framework {
    convert: Py<PyAny>,
    /// Those that it takes, which depends on its version.
    dtypes: Vec<DType>,
}

impl FromPyObject<'_, '_> for Like {
    type Error = PyErr;

    fn extract(like: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        exit::guard_thread();
        let name = like.extract::<&str>().ok();
        match [Self::Numpy, Self::Torch, Self::Jax].into_iter().find(|it| Some(it.name()) == name) {
            Some(found) => Ok(found),
            None => Ok(invalid(format!(r#"`like` is "torch", "numpy" or "jax", not {like:?}"#))?),
        }
    }
}

impl Like {
    fn name(self) -> &'static str {
        ["numpy", "torch", "jax"][self as usize]
    }

    fn framework(self, py: Python<'_>) -> Result<&'static Framework> {
        static KNOWN: [PyOnceLock<Framework>; 3] = [const { PyOnceLock::new() }; 3];
        KNOWN[self as usize].get_or_try_init(py, || {
            let convert = imported!(py, "_frameworks", "converter")?.call1((self.name(),));
            let (convert, mut dtypes) =
                (convert.map_err(|it| in_argument(py, "`like`", it))?, Vec::new());
            let takes = imported!(py, "_frameworks", "takes")?;
            for &dtype in DType::ALL {
                if let Ok(sample) = Tensor::zeros(dtype, &[8])
                    && takes.call1((&convert, PyTensor::new(sample)))?.is_truthy()?
                {
                    dtypes.push(dtype);
                }
            }
            Ok(Framework { convert: convert.unbind(), dtypes })
        })
    }

    /// Has `receive` leave a value that could not be converted, so that none is lost over that.
    pub(crate) fn restrict<T>(
        self,
        py: Python<'_>,
        receive: Receive<T>,
        (device, mapped): (Option<&DeviceId>, bool),
    ) -> Result<Receive<T>> {
        let receive = match (self, device) {
            (Self::Jax, _) if mapped => {
                return invalid("JAX cannot take the read-only memory of a `mapped` receive");
            }
            (Self::Numpy, Some(device)) if !device.is_host() => {
                return invalid("NumPy's arrays are on the host, so `device` must be too");
            }
            (Self::Numpy, None) if !mapped => receive.device(DeviceId::CPU),
            _ => receive,
        };
        Ok(receive.only(&self.framework(py)?.dtypes, MAX_RANK))
    }

    pub(crate) fn convert<'py>(self, tensor: Bound<'py, PyTensor>) -> Result<Bound<'py, PyAny>> {
        let py = tensor.py();
        Ok(self.framework(py)?.convert.bind(py).call1((tensor,))?)
    }
}
