//! The engine's errors, as the exceptions of `tensorlane._errors`.

use pyo3::{exceptions::PyException, prelude::*};
use tensorlane::{Error, Fate};

use crate::imported;

pub(crate) type Result<T> = std::result::Result<T, Fault>;

/// Why a call fails.
pub(crate) enum Fault {
    Engine(Error),
    Python(PyErr),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

impl From<PyErr> for Fault {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<Fault> for PyErr {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Engine(error) => Python::attach(|py| exception(py, &error)),
            Fault::Python(error) => error,
        }
    }
}

impl Fault {
    pub(crate) fn context(self, context: impl std::fmt::Display) -> Self {
        match self {
            Self::Engine(error) => Self::Engine(error.context(context)),
            other => other,
        }
    }
}

fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let fate = error.fate().map(|fate| match fate {
        Fate::NotDelivered => "not delivered",
        _ => "unknown",
    });
    let (code, peer) = (format!("{:?}", error.code()), error.peer().map(ToString::to_string));
    let fields = (code, error.to_string(), peer, error.key(), error.remedy(), fate);
    let made = imported!(py, "_errors", "from_engine").and_then(|make| make.call1(fields));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) fn invalid<T>(message: impl Into<String>) -> Result<T> {
    Err(Error::invalid(message).into())
}

/// Names the argument that raised an exception. `KeyboardInterrupt` and the like pass unchanged.
pub(crate) fn in_argument(py: Python<'_>, what: impl std::fmt::Display, cause: PyErr) -> Fault {
    if !cause.is_instance_of::<PyException>(py) {
        return cause.into();
    }
    Error::invalid(format!("{what}: {}", brief(cause.value(py)))).into()
}

/// The start of the first line of `text`. A framework's message may go on with a stack trace.
fn brief(text: impl std::fmt::Display) -> String {
    const MAX_CHARS: usize = 160;
    text.to_string().lines().next().unwrap_or_default().chars().take(MAX_CHARS).collect()
}

/// Runs Python code from a destructor, which may have been called while an exception is pending.
pub(crate) fn keeping_exception(py: Python<'_>, run: impl FnOnce()) {
    let raised = PyErr::take(py);
    run();
    raised.into_iter().for_each(|raised| raised.restore(py));
}

/// The name of an object's type, for messages.
pub(crate) fn type_name(object: &Bound<'_, PyAny>) -> String {
    object.get_type().fully_qualified_name().map_or("object".into(), |name| name.to_string())
}
