//! A worker's keyword arguments.

use std::path::PathBuf;

use pyo3::{
    exceptions::PyTypeError,
    prelude::*,
    pybacked::PyBackedBytes,
    types::{PyDict, PyString},
};
use tensorlane::{Builder, Settings};

use crate::{
    arguments::Seconds,
    device,
    error::{Result, in_argument},
    resolver::Callback,
};

/// The builder that `options` describe. An option that is `None` keeps its default.
pub(crate) fn builder(
    py: Python<'_>,
    name: &str,
    options: Option<&Bound<'_, PyDict>>,
) -> Result<Builder> {
    let (mut builder, mut cuda) = (tensorlane::worker(name), None);
    for (option, value) in options.into_iter().flatten() {
        let option = option.str()?.to_string();
        if option == "cuda" {
            cuda = value.extract().map_err(|cause| in_argument(py, "`cuda`", cause))?;
            continue;
        }
        let Some(apply) = setter(&option) else {
            let message = format!("Worker() got an unexpected keyword argument '{option}'");
            return Err(PyTypeError::new_err(message).into());
        };
        if !value.is_none() {
            let mistaken = |cause| in_argument(py, format_args!("`{option}`"), cause);
            builder = apply(builder, &value).map_err(mistaken)?;
        }
    }
    let gpus = py.detach(|| match cuda {
        None => Ok(device::gpus().ok()),
        Some(true) => device::gpus().and_then(|gpus| gpus.get().cloned().map(|_| Some(gpus))),
        Some(false) => Ok(None),
    })?;
    Ok(gpus.into_iter().fold(builder.cuda(None), Builder::lazy_cuda))
}

type Setter = fn(Builder, &Bound<'_, PyAny>) -> PyResult<Builder>;

fn setter(option: &str) -> Option<Setter> {
    macro_rules! settings {
        (times: $($time:ident)*; counts: $($count:ident)*) => {
            match option {
                $(stringify!($time) => |builder, value| {
                    let Seconds(time) = value.extract()?;
                    Ok(builder.settings(|it: &mut Settings| it.$time = time))
                },)*
                $(stringify!($count) => |builder, value| {
                    let count = value.extract()?;
                    Ok(builder.settings(|it: &mut Settings| it.$count = count))
                },)*
                _ => return None,
            }
        };
    }
    Some(match option {
        "listen" => |builder, value| Ok(builder.listen(value.extract::<String>()?)),
        "advertise" => |builder, value| Ok(builder.advertise(value.extract::<String>()?)),
        "insecure" => |builder, value| Ok(builder.insecure(value.extract()?)),
        "encrypt" => |builder, value| Ok(builder.encrypt(value.extract()?)),
        "checksum" => |builder, value| Ok(builder.checksum(value.extract()?)),
        "transports" => |builder, value| Ok(builder.transports(names(value)?)),
        "secret" => |builder, value| Ok(builder.secret(secret(value)?)),
        "resolver" => |builder, value| match value.is_callable() {
            true => Ok(builder.resolver(Callback::new(value.clone().unbind()))),
            false => Err(PyTypeError::new_err("it must be callable")),
        },
        "plugins" => |builder, value| {
            let paths: Vec<PathBuf> = value.extract()?;
            // SAFETY: the caller has asked for these libraries to be run, as by importing them.
            Ok(paths.iter().fold(builder, |builder, path| unsafe { builder.plugin(path) }))
        },
        _ => settings! {
            times: connect_limit silence_limit linger spin;
            counts: bulk_threads eager_bytes stream_bytes eager_window staging_bytes
                max_unclaimed_bytes max_rank
                max_name_bytes max_depth max_members max_pages max_pending max_receive_bytes
        },
    })
}

/// The bytes that a file or a variable with this secret would hold.
fn secret(value: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    let bytes = match value.cast::<PyString>() {
        // `os.environ` shows bytes that are not UTF-8 as surrogates.
        Ok(text) => text.call_method1("encode", ("utf-8", "surrogateescape"))?,
        Err(_) => value.clone(),
    };
    Ok(bytes.extract::<PyBackedBytes>()?.to_vec())
}

/// A sequence of transports' names, or just one.
pub(crate) fn names(transports: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    match transports.cast::<PyString>() {
        Ok(name) => Ok(vec![name.to_string()]),
        Err(_) => transports.extract(),
    }
}

/// A key for `purpose`, from the secret in `TENSORLANE_SECRET` as a worker reads it.
#[pyfunction]
pub(crate) fn derive_key(purpose: &str) -> Result<Option<[u8; 32]>> {
    Ok(tensorlane::Secret::from_environment()?.map(|secret| secret.derive(purpose)))
}
