//! A receive or a fetch that has yet to start.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Handle,
    handle::{Convert, OnDrop},
};
use crate::{
    Attributes, DType, DeviceId, Error, Key, Result, Select, Value,
    engine::Engine,
    protocol::{FetchPurpose, Placement, ReceiveRequest, Wanted},
    value::{Claimed, Out, codec},
};

/// A receive or a fetch that has yet to start: set its options, then await it,
/// [`wait`](Self::wait) for it or [`start`](Self::start) it.
#[must_use = "a receive does nothing until it is awaited, waited for or started"]
pub struct Receive<T = Value> {
    engine: Arc<Engine>,
    step: u64,
    key: Result<Key>,
    wanted: Wanted,
    select: Select,
    out: Option<Value>,
    placement: Placement,
    timeout: Option<Duration>,
    convert: Convert<T>,
}

impl<T> Receive<T> {
    #[inline]
    pub(super) fn new(
        engine: &Arc<Engine>,
        step: u64,
        key: Result<Key>,
        wanted: Wanted,
        convert: Convert<T>,
    ) -> Self {
        let (engine, (select, placement)) = (engine.clone(), Default::default());
        Self { engine, step, key, wanted, select, out: None, placement, timeout: None, convert }
    }

    /// Receives into this memory, which must have the value's structure, dtypes and shapes; a map
    /// may have another order, and members without tensors may be anything else without, or missing.
    /// If it does not, nothing is written and the value stays receivable.
    /// Where the value is dead, `out` is left alone, and the result is dead.
    ///
    /// It may hold one tensor twice, as tied weights do, if the value has the same bytes for both.
    /// It must not overlap the source of a pending send or publication. If the receive fails while a
    /// large value is on its way, what it has written is overwritten with zeros.
    pub fn out(self, out: impl Into<Value>) -> Self {
        Self { out: Some(out.into()), ..self }
    }

    /// Allocates the result on this device. The default is the key's destination, or the host.
    pub fn device(mut self, device: DeviceId) -> Self {
        self.placement.device = Some(device);
        self
    }

    /// Allocates the result with these attributes.
    pub fn attributes(mut self, attributes: Attributes) -> Self {
        self.placement.attributes = attributes;
        self
    }

    /// Maps the sender's memory read-only, with no copy. This is a lease: the delivery resolves
    /// when the last view of the result drops, and until then the sender's writes show through.
    ///
    /// It needs a same-host route and contiguous tensors from [`Worker::empty`]; otherwise it fails
    /// and the value stays receivable. Small values arrive as a copy all the same.
    ///
    /// [`Worker::empty`]: super::Worker::empty
    pub fn mapped(mut self) -> Self {
        self.placement.mapped = true;
        self
    }

    /// Allocates each tensor as a `Vec` of its elements, so that [`Tensor::into_vec`] copies nothing,
    /// and neither does a conversion to a framework that keeps its tensors in vectors.
    ///
    /// Such memory is only as aligned as its elements, and comes from the global allocator and not
    /// from the worker's pool. A small value that has arrived before its receive is copied once more.
    ///
    /// [`Tensor::into_vec`]: crate::Tensor::into_vec
    pub fn in_vecs(mut self) -> Self {
        self.placement.in_vecs = true;
        self
    }

    /// Has a mid-size value take its transport's bulk path, where it would be streamed. That takes
    /// longer to begin, and on one host saves a copy, so it suits many receives at once.
    pub fn bulk(mut self) -> Self {
        self.placement.bulk = true;
        self
    }

    /// Takes only this part. For fetches only.
    pub fn select(self, select: Select) -> Self {
        Self { select, ..self }
    }

    /// Fails with `NotFound` if the version is not published now, where it would wait for that. For
    /// what asks a publisher only.
    pub fn without_waiting(mut self) -> Self {
        match &mut self.wanted {
            Wanted::Fetch { waits, .. } => *waits = false,
            _ => self.key = Err(Error::invalid("only a fetch can refuse to wait; give a timeout")),
        }
        self
    }

    /// Does not count this worker as one of the publication's [readers](crate::PublishOptions) yet,
    /// so that it can fetch again. For fetches only.
    pub fn without_release(mut self) -> Self {
        match &mut self.wanted {
            Wanted::Fetch {
                purpose: it @ (FetchPurpose::Read | FetchPurpose::ReadAndKeep),
                ..
            } => {
                *it = FetchPurpose::ReadAndKeep;
            }
            _ => self.key = Err(Error::invalid("only a fetch releases a publication")),
        }
        self
    }

    /// Takes only a value whose tensors have these dtypes and at most this rank, as for a framework
    /// that has no others. Any other fails it with `InvalidArgument`, and stays receivable.
    pub fn only(mut self, dtypes: &'static [DType], max_rank: usize) -> Self {
        self.placement.only = Some((dtypes, max_rank));
        self
    }

    /// Fails with `DeadlineExceeded` this long after it starts, and then has consumed nothing.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Starts it, and blocks this thread until it ends.
    ///
    /// # Errors
    /// Those of [`start`](Self::start), or the operation's.
    pub fn wait(self) -> Result<T> {
        self.start()?.wait()
    }

    /// Starts it. Receives on a key complete in the order in which they started.
    ///
    /// # Errors
    /// `InvalidArgument` for a bad name or key, an unknown device, or an `out` that is read-only or
    /// overlaps itself; `ResourceExhausted` past a limit; the step's status if it is over; and
    /// `FailedPrecondition` if `out` is borrowed or the worker is closed.
    pub fn start(self) -> Result<Handle<T>> {
        let Self { engine, step, key, mut wanted, select, out, mut placement, timeout, convert } =
            self;
        let (key, settings) = (key?, &engine.config.settings);
        match &mut wanted {
            Wanted::Fetch { selection, .. } => {
                *selection = codec::select_to_bytes(&select, settings)?
            }
            _ if matches!(select, Select::All) => {}
            _ => {
                return Err(Error::invalid(
                    "only a fetch can select; a receive takes the whole value",
                ));
            }
        }
        if out.is_some() && (placement.mapped || placement.device.is_some()) {
            return Err(Error::invalid("`out` cannot be combined with `device` or `mapped`"));
        }
        placement.device = placement.device.or_else(|| key.dst().device.clone());
        engine.check_device(placement.device.as_ref())?;
        if placement.mapped && !placement.is_plain() {
            return Err(Error::invalid("`mapped` cannot be combined with a device or attributes"));
        }
        if placement.in_vecs && (out.is_some() || placement.mapped || !placement.is_plain()) {
            return Err(Error::invalid(
                "`in_vecs` cannot be combined with `out`, `mapped`, a device or attributes",
            ));
        }
        let claim = |out: Value| {
            out.check_limits(settings)?;
            let out = engine.claim(out, Claimed::destination).map_err(|it| it.context("`out`"))?;
            Out::new(out)
        };
        let out = out.map(claim).transpose()?;
        let on_drop = match wanted {
            Wanted::Fetch { purpose: FetchPurpose::Release | FetchPurpose::Renew, .. } => {
                OnDrop::CarryOn
            }
            _ if out.is_some() || placement.mapped => OnDrop::Fence,
            _ => OnDrop::Cancel,
        };
        let (started, frames) = engine.with_state(|state| {
            let (started, frames) =
                state.receive(ReceiveRequest { step, key, wanted, out, placement })?;
            if let Some(timeout) = timeout {
                state.machine(Instant::now()).set_timeout(started.id, timeout);
            }
            Ok::<_, Error>((started, frames))
        })?;
        Ok(Handle::new(engine, started, frames, on_drop, convert))
    }
}

impl<T> IntoFuture for Receive<T> {
    type Output = Result<T>;
    type IntoFuture = Handle<T>;

    fn into_future(self) -> Handle<T> {
        let convert = self.convert;
        self.start().unwrap_or_else(|error| Handle::failed(error, convert))
    }
}
