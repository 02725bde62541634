//! Operations of every kind behind one trait, and their results as Python objects.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use pyo3::{prelude::*, types::PyString};
use tensorlane::{Ending, Spec, Value, WorkerName};

use crate::{
    error::Result, imported, like::Like, offer::Offer, publication, value, wait, worker::Worker,
};

/// What an operation yields.
#[derive(Clone)]
pub(crate) enum Outcome {
    Done,
    Value(Value),
    FromPeer(WorkerName, Value),
    Latest(u64, Value),
    /// With the step, if it was not asked for.
    Described(Option<u64>, Spec),
    Offered(Arc<tensorlane::Offer>),
    Ended(Ending),
}

macro_rules! outcomes {
    ($($result:ty: $pattern:pat => $outcome:expr,)*) => {
        $(impl From<$result> for Outcome {
            #[inline]
            fn from($pattern: $result) -> Self {
                $outcome
            }
        })*
    };
}

outcomes! {
    (): () => Self::Done,
    Value: value => Self::Value(value),
    (WorkerName, Value): (peer, value) => Self::FromPeer(peer, value),
    (u64, Value): (step, value) => Self::Latest(step, value),
    Spec: spec => Self::Described(None, spec),
    (u64, Spec): (step, spec) => Self::Described(Some(step), spec),
    tensorlane::Offer: offer => Self::Offered(Arc::new(offer)),
}

impl Outcome {
    /// The step that a request for the latest has found.
    pub(crate) fn step(&self) -> Option<u64> {
        match self {
            Self::Latest(step, _) | Self::Described(Some(step), _) => Some(*step),
            _ => None,
        }
    }

    /// What the call returns, given what it was made with.
    #[inline]
    pub(crate) fn to_python<'py>(
        &self,
        worker: &Bound<'py, Worker>,
        step: Option<u64>,
        (out, like): (Option<&Bound<'py, PyAny>>, Option<Like>),
    ) -> Result<Bound<'py, PyAny>> {
        let py = worker.py();
        let received = |value| match out {
            Some(out) => value::filled(value, out),
            None => value::to_python(py, value, like),
        };
        match self {
            Self::Done => Ok(py.None().into_bound(py)),
            Self::Value(value) | Self::Latest(_, value) => received(value),
            Self::FromPeer(peer, value) => {
                Ok((peer.to_string(), received(value)?).into_pyobject(py)?.into_any())
            }
            Self::Offered(offer) => {
                Ok(Bound::new(py, Offer::new(offer.clone(), worker))?.into_any())
            }
            Self::Ended(ending) => Ok(PyString::new(py, publication::word_for(*ending)).into_any()),
            Self::Described(latest, spec) => {
                let fields = (latest.or(step), value::spec_to_python(py, spec)?, spec.nbytes());
                Ok(imported!(py, "_values", "Description")?.call1(fields)?)
            }
        }
    }
}

/// A [`tensorlane::Handle`] of any result.
pub(crate) trait Operation: Send + 'static {
    /// Polls for the end. A receive that is dropped after this still consumes nothing.
    fn poll_ended(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    fn is_done(&self) -> bool;

    fn cancel(&self);

    /// Takes the result, once it has ended.
    fn take(&mut self) -> tensorlane::Result<Outcome>;
}

impl<T: Into<Outcome> + 'static> Operation for tensorlane::Handle<T> {
    #[inline]
    fn poll_ended(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        tensorlane::Handle::poll_ended(self, cx)
    }

    #[inline]
    fn is_done(&self) -> bool {
        tensorlane::Handle::is_done(self)
    }

    fn cancel(&self) {
        tensorlane::Handle::cancel(self);
    }

    #[inline]
    fn take(&mut self) -> tensorlane::Result<Outcome> {
        let cx = &mut Context::from_waker(std::task::Waker::noop());
        match std::pin::Pin::new(self).poll(cx) {
            Poll::Ready(result) => result.map(Into::into),
            Poll::Pending => unreachable!("the operation has ended"),
        }
    }
}

/// Cancels a receive and waits for its fence. If it has won the race, its value goes back.
#[cold]
pub(crate) fn abandon(py: Python<'_>, mut receive: Box<dyn Operation>) {
    py.detach(move || {
        receive.cancel();
        wait::park(None, &mut |cx| receive.poll_ended(cx));
    });
}
