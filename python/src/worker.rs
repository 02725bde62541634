//! The worker's methods that move values. `tensorlane.Worker` derives from this, and adds the rest.
#![expect(clippy::too_many_arguments, reason = "they are keyword arguments")]

use std::{
    pin::pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use pyo3::{
    prelude::*,
    types::{PyDict, PyString},
};
use tensorlane::{Code, Error, PublishOptions, Settings};

use crate::{
    arguments::{CudaStream, Seconds, Step, Version},
    deferred::ReleaseOnDrop,
    device::Device,
    error::{Result, in_argument},
    exit,
    fork::Owned,
    handle::{Call, Handle, Kind},
    import,
    like::Like,
    limits::Limits,
    live_workers, logs,
    publication::{Publication, Readers},
    setup,
    tensor::PyTensor,
    transfer::{Mode, Request, Target},
    wait,
};

/// Releasing the interpreter costs a smaller send more than it lets other threads gain.
const DETACH_ABOVE: usize = 256 << 10;

/// The part of `tensorlane.Worker` that is written in Rust.
#[pyclass(frozen, subclass, weakref, module = "tensorlane._native")]
pub(crate) struct Worker {
    engine: Owned<tensorlane::Worker>,
    pub(crate) limits: Limits,
    closed: AtomicBool,
}

type Route = (String, String, bool, Option<String>, Vec<(String, String)>);
type Stats = (String, String, u64, u64, u64, u64, u64, u64, u64, u64, u64, usize);
type PendingKey = (String, Option<String>, String, u64, Option<usize>, f64);

impl Worker {
    #[inline]
    fn open(&self) -> tensorlane::Result<&tensorlane::Worker> {
        let engine = self.engine.get()?;
        if self.closed.load(Relaxed) {
            let message = format!("{} is closed", engine.name());
            return Err(Error::new(Code::FailedPrecondition, message));
        }
        Ok(engine)
    }

    #[inline]
    pub(crate) fn in_step(&self, step: u64) -> tensorlane::Result<tensorlane::Worker> {
        Ok(self.open()?.in_step(step))
    }
}

#[pymethods]
impl Worker {
    #[new]
    #[pyo3(signature = (name, **options))]
    fn new(py: Python<'_>, name: &str, options: Option<&Bound<'_, PyDict>>) -> Result<Self> {
        exit::guard_thread();
        logs::collect();
        let mut settings = Settings::default();
        let builder = setup::builder(py, name, options)?.settings(|it| settings = it.clone());
        let engine = py.detach(|| builder.start())?;
        live_workers::add(&engine);
        let limits = Limits::of_worker(&settings);
        Ok(Self { engine: Owned::new(engine), limits, closed: AtomicBool::new(false) })
    }

    /// The name that peers know it by, in its shortest form.
    #[getter]
    pub(crate) fn name(&self) -> String {
        self.engine.peek().name().to_string()
    }

    /// `HOST:PORT`, for the other side's `add_peer`.
    #[getter]
    fn address(&self) -> &str {
        self.engine.peek().address()
    }

    /// Whether it refuses work: `close` has been called, or this is a forked child.
    #[getter]
    fn closed(&self) -> bool {
        self.open().is_err()
    }

    /// Says where a peer listens, or replaces that, and starts connecting.
    ///
    /// Only one of the two sides needs to. Work for the peer waits up to `connect_limit` for it.
    fn add_peer(&self, peer: &str, address: &str) -> Result<()> {
        Ok(self.open()?.add_peer(peer, address)?)
    }

    /// Fails all work with a peer, discards what it sent that is unclaimed, and forgets it.
    fn remove_peer(&self, peer: &str) -> Result<()> {
        Ok(self.open()?.remove_peer(peer)?)
    }

    /// The names of the peers that were added or have dialled in.
    fn peers(&self) -> Result<Vec<String>> {
        Ok(self.engine.get()?.peers().iter().map(ToString::to_string).collect())
    }

    /// Uses only these transports with one peer, best first, in place of the worker's own list.
    fn set_transports(&self, peer: &str, transports: &Bound<'_, PyAny>) -> Result<()> {
        let (engine, names) = (self.open()?, setup::names(transports));
        let names = names.map_err(|cause| in_argument(transports.py(), "`transports`", cause))?;
        Ok(engine.set_transports(peer, names)?)
    }

    /// Starts to deliver `value` to one receive of `name` at `peer`, and returns a handle at once.
    ///
    /// A value is anything with DLPack or the buffer protocol, a number, a string, a list, tuple or
    /// dict of values, or `None`.
    ///
    /// Leave it unchanged until the handle is done, which is when a receive has taken it. After
    /// `timeout` seconds the delivery fails. CUDA memory is read after the work now on `stream`,
    /// which defaults to its framework's current one.
    #[pyo3(signature = (peer, name, value, step=Step(0), timeout=None, *, stream=None))]
    fn send(
        slf: Bound<'_, Self>,
        peer: Bound<'_, PyString>,
        name: Bound<'_, PyString>,
        value: &Bound<'_, PyAny>,
        step: Step,
        timeout: Option<Seconds>,
        stream: Option<CudaStream>,
    ) -> Result<Handle> {
        let (_release, engine) = (ReleaseOnDrop, slf.get().in_step(step.0)?);
        let limits = &slf.get().limits;
        let (key, value) = (limits.name.text(&name)?, import::source(value, limits, stream)?);
        let to = peer.to_str()?;
        // The call may write such a value itself, which other threads need not wait for.
        let mut delivery = match value.nbytes() > DETACH_ABOVE {
            true => slf.py().detach(|| engine.send(to, key, value)),
            false => engine.send(to, key, value),
        }?;
        if let Some(Seconds(timeout)) = timeout {
            delivery = delivery.timeout(timeout);
        }
        let (worker, peer, name) = (slf.unbind(), Some(peer.unbind()), name.unbind());
        let call = Call {
            kind: Kind::Send,
            worker,
            peer,
            name,
            step: Some(step.0),
            out: None,
            like: None,
        };
        Ok(Handle::new(delivery, call))
    }

    /// Blocks for the next value that `peer` sends as `name`. Either side may come first.
    ///
    /// It fills and returns `out`, which must have the value's structure, dtypes and shapes.
    /// Without one it returns that structure of new `Tensor`s on `device`; with `mapped`, of
    /// read-only views of the sender's memory; with `like`, of the tensors of "torch", "numpy" or
    /// "jax". A dead value is `None`. A receive that ends by `timeout`,
    /// Ctrl-C or a mismatched `out` consumes nothing.
    #[pyo3(signature = (
        peer, name, step=Step(0), out=None, device=None, timeout=None, *, like=None,
        stream=None, mapped=false
    ))]
    fn recv<'py>(
        slf: &Bound<'py, Self>,
        peer: &Bound<'py, PyString>,
        name: &Bound<'py, PyString>,
        step: Step,
        out: Option<&Bound<'py, PyAny>>,
        device: Option<Device>,
        timeout: Option<Seconds>,
        like: Option<Like>,
        stream: Option<CudaStream>,
        mapped: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let target = Target { out, device, like, stream, mapped, ..Target::default() };
        let (kind, peer, step) = (Kind::Recv, Some(peer), Some(step.0));
        Request { kind, worker: slf, peer, name, step, timeout, target }.run(Mode::Block)
    }

    /// Like `recv`, but returns a handle at once. Keep the handle: dropping it cancels.
    #[pyo3(signature = (
        peer, name, step=Step(0), out=None, device=None, timeout=None, *, like=None,
        stream=None, mapped=false
    ))]
    fn start_recv<'py>(
        slf: &Bound<'py, Self>,
        peer: &Bound<'py, PyString>,
        name: &Bound<'py, PyString>,
        step: Step,
        out: Option<&Bound<'py, PyAny>>,
        device: Option<Device>,
        timeout: Option<Seconds>,
        like: Option<Like>,
        stream: Option<CudaStream>,
        mapped: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let target = Target { out, device, like, stream, mapped, ..Target::default() };
        let (kind, peer, step) = (Kind::Recv, Some(peer), Some(step.0));
        Request { kind, worker: slf, peer, name, step, timeout, target }.run(Mode::Start)
    }

    /// Like `recv`, from whichever peer sends `name`. Returns that peer's name and the value.
    #[pyo3(signature = (
        name, step=Step(0), out=None, device=None, timeout=None, *, like=None,
        stream=None, mapped=false
    ))]
    fn recv_any<'py>(
        slf: &Bound<'py, Self>,
        name: &Bound<'py, PyString>,
        step: Step,
        out: Option<&Bound<'py, PyAny>>,
        device: Option<Device>,
        timeout: Option<Seconds>,
        like: Option<Like>,
        stream: Option<CudaStream>,
        mapped: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let target = Target { out, device, like, stream, mapped, ..Target::default() };
        let (kind, step) = (Kind::Recv, Some(step.0));
        Request { kind, worker: slf, peer: None, name, step, timeout, target }.run(Mode::Block)
    }

    /// Like `recv_any`, but returns a handle at once. Keep the handle: dropping it cancels.
    #[pyo3(signature = (
        name, step=Step(0), out=None, device=None, timeout=None, *, like=None,
        stream=None, mapped=false
    ))]
    fn start_recv_any<'py>(
        slf: &Bound<'py, Self>,
        name: &Bound<'py, PyString>,
        step: Step,
        out: Option<&Bound<'py, PyAny>>,
        device: Option<Device>,
        timeout: Option<Seconds>,
        like: Option<Like>,
        stream: Option<CudaStream>,
        mapped: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let target = Target { out, device, like, stream, mapped, ..Target::default() };
        let (kind, step) = (Kind::Recv, Some(step.0));
        Request { kind, worker: slf, peer: None, name, step, timeout, target }.run(Mode::Start)
    }

    fn _start_offer<'py>(
        slf: &Bound<'py, Self>,
        prefix: &Bound<'py, PyString>,
        timeout: Option<Seconds>,
    ) -> Result<Bound<'py, PyAny>> {
        let (kind, step, target) = (Kind::Offer, Some(0), Target::default());
        Request { kind, worker: slf, peer: None, name: prefix, step, timeout, target }
            .run(Mode::Start)
    }

    /// Lets any number of readers `fetch` `value`, with `step` as its version.
    ///
    /// Leave it unchanged until the publication has ended. It ends by itself once `readers`, a number
    /// of workers or their names, have fetched or released it, or `lease` seconds after it was last
    /// renewed. A version can be published only once.
    #[pyo3(signature = (name, value, step=Step(0), *, readers=None, lease=None, stream=None))]
    fn publish(
        slf: Bound<'_, Self>,
        name: Bound<'_, PyString>,
        value: &Bound<'_, PyAny>,
        step: Step,
        readers: Option<Readers>,
        lease: Option<Seconds>,
        stream: Option<CudaStream>,
    ) -> Result<Publication> {
        let (_release, engine) = (ReleaseOnDrop, slf.get().in_step(step.0)?);
        let limits = &slf.get().limits;
        let (key, value) = (limits.name.text(&name)?, import::source(value, limits, stream)?);
        let mut options = PublishOptions::default();
        (options.readers, options.lease) = (readers.map(|it| it.0), lease.map(|it| it.0));
        let publication = engine.publish_with(key, value, options)?;
        Publication::new(publication, slf.unbind(), name.unbind(), step.0)
    }

    /// Blocks for all or part of version `step` of what `peer` publishes as `name`.
    ///
    /// `step` may be `LATEST`. A version that is yet to come is waited for, or with `wait=False` is
    /// `NotFound`, as a withdrawn one is. `select` is an index expression, or a dict from the wanted
    /// members' names to one each. With `release=False`, this worker does not count as one of the
    /// publication's `readers` yet. The other arguments are those of `recv`.
    #[pyo3(signature = (
        peer, name, step=Version(Some(0)), select=None, out=None, device=None, timeout=None, *,
        wait=true, release=true, like=None, stream=None, mapped=false
    ))]
    fn fetch<'py>(
        slf: &Bound<'py, Self>,
        peer: &Bound<'py, PyString>,
        name: &Bound<'py, PyString>,
        step: Version,
        select: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyAny>>,
        device: Option<Device>,
        timeout: Option<Seconds>,
        wait: bool,
        release: bool,
        like: Option<Like>,
        stream: Option<CudaStream>,
        mapped: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let (no_wait, no_release) = (!wait, !release);
        let target = Target { select, out, device, like, stream, mapped, no_wait, no_release };
        let (kind, peer, step) = (Kind::Fetch, Some(peer), step.0);
        Request { kind, worker: slf, peer, name, step, timeout, target }.run(Mode::Block)
    }

    /// Like `fetch`, but returns a handle at once. Keep the handle: dropping it cancels.
    #[pyo3(signature = (
        peer, name, step=Version(Some(0)), select=None, out=None, device=None, timeout=None, *,
        wait=true, release=true, like=None, stream=None, mapped=false
    ))]
    fn start_fetch<'py>(
        slf: &Bound<'py, Self>,
        peer: &Bound<'py, PyString>,
        name: &Bound<'py, PyString>,
        step: Version,
        select: Option<&Bound<'py, PyAny>>,
        out: Option<&Bound<'py, PyAny>>,
        device: Option<Device>,
        timeout: Option<Seconds>,
        wait: bool,
        release: bool,
        like: Option<Like>,
        stream: Option<CudaStream>,
        mapped: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let (no_wait, no_release) = (!wait, !release);
        let target = Target { select, out, device, like, stream, mapped, no_wait, no_release };
        let (kind, peer, step) = (Kind::Fetch, Some(peer), step.0);
        Request { kind, worker: slf, peer, name, step, timeout, target }.run(Mode::Start)
    }

    /// Blocks for the `Description` of what `fetch` would return, without its bytes.
    #[pyo3(signature = (peer, name, step=Version(Some(0)), select=None, timeout=None, *, wait=true))]
    fn describe<'py>(
        slf: &Bound<'py, Self>,
        peer: &Bound<'py, PyString>,
        name: &Bound<'py, PyString>,
        step: Version,
        select: Option<&Bound<'py, PyAny>>,
        timeout: Option<Seconds>,
        wait: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let (kind, target) =
            (Kind::Describe, Target { select, no_wait: !wait, ..Target::default() });
        Request { kind, worker: slf, peer: Some(peer), name, step: step.0, timeout, target }
            .run(Mode::Block)
    }

    /// Like `describe`, but returns a handle at once.
    #[pyo3(signature = (peer, name, step=Version(Some(0)), select=None, timeout=None, *, wait=true))]
    fn start_describe<'py>(
        slf: &Bound<'py, Self>,
        peer: &Bound<'py, PyString>,
        name: &Bound<'py, PyString>,
        step: Version,
        select: Option<&Bound<'py, PyAny>>,
        timeout: Option<Seconds>,
        wait: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let (kind, target) =
            (Kind::Describe, Target { select, no_wait: !wait, ..Target::default() });
        Request { kind, worker: slf, peer: Some(peer), name, step: step.0, timeout, target }
            .run(Mode::Start)
    }

    /// Counts this worker as one of the `readers` of a publication, without fetching it.
    ///
    /// It returns a handle at once, which may be dropped. Like a fetch, it waits for a version that
    /// is yet to come, unless `wait=False`.
    #[pyo3(signature = (peer, name, step=Step(0), timeout=None, *, wait=true))]
    fn release<'py>(
        slf: &Bound<'py, Self>,
        peer: &Bound<'py, PyString>,
        name: &Bound<'py, PyString>,
        step: Step,
        timeout: Option<Seconds>,
        wait: bool,
    ) -> Result<Bound<'py, PyAny>> {
        let (kind, target) = (Kind::Release, Target { no_wait: !wait, ..Target::default() });
        Request { kind, worker: slf, peer: Some(peer), name, step: Some(step.0), timeout, target }
            .run(Mode::Start)
    }

    /// Like `release`, but has the publication's `lease` run anew. One that is not
    /// published now is `NotFound`.
    #[pyo3(signature = (peer, name, step=Step(0), timeout=None))]
    fn renew<'py>(
        slf: &Bound<'py, Self>,
        peer: &Bound<'py, PyString>,
        name: &Bound<'py, PyString>,
        step: Step,
        timeout: Option<Seconds>,
    ) -> Result<Bound<'py, PyAny>> {
        let (kind, target) = (Kind::Renew, Target::default());
        Request { kind, worker: slf, peer: Some(peer), name, step: Some(step.0), timeout, target }
            .run(Mode::Start)
    }

    /// A `Tensor` over the memory of `pool`, which transports keep registered while it lives.
    ///
    /// Until then, every view of that memory counts as registered, whichever framework made it.
    fn register(&self, pool: &Bound<'_, PyAny>) -> Result<PyTensor> {
        let (_release, engine) = (ReleaseOnDrop, self.open()?);
        let view = PyTensor::over(pool)?;
        pool.py().detach(|| engine.register(view.tensor()))?;
        Ok(view.listed())
    }

    /// Fails this worker's operations in `step`, present and future, and the peers' operations
    /// that wait on them, with `Aborted` and this message. Step 0 cannot be aborted.
    #[pyo3(signature = (step, message="the step was aborted"))]
    fn abort(&self, step: Step, message: &str) -> Result<()> {
        Ok(self.open()?.abort(step.0, Error::new(Code::Aborted, message))?)
    }

    /// Frees all state of `step`, and fails what is left in it. The step never comes back.
    fn end_step(&self, step: Step) -> Result<()> {
        Ok(self.open()?.end_step(step.0)?)
    }

    fn _route(&self, py: Python<'_>, peer: &str, src: Device, dst: Device) -> Result<Route> {
        let route = wait::finish(py, pin!(self.open()?.route(peer, &src.0, &dst.0)))??;
        let reason = |why: Error| match why.remedy() {
            Some(remedy) => format!("{}; {remedy}", why.message()),
            None => why.message().to_owned(),
        };
        let rejected = route.rejected.into_iter().map(|(name, why)| (name, reason(why)));
        Ok((
            route.transport,
            route.detail,
            route.staged,
            route.staging_reason.map(reason),
            rejected.collect(),
        ))
    }

    fn _stats(&self) -> Result<Vec<Stats>> {
        let row = |tensorlane::Stats { peer, transport, counters: it, pending, .. }| {
            (
                peer.to_string(),
                transport,
                it.sent,
                it.sent_bytes,
                it.dead_sent,
                it.received,
                it.received_bytes,
                it.staging_copies,
                it.staged_bytes,
                it.received_warm,
                it.errors,
                pending,
            )
        };
        Ok(self.engine.get()?.stats().into_iter().map(row).collect())
    }

    fn _pending(&self) -> Result<Vec<PendingKey>> {
        let row = |it: tensorlane::PendingKey| {
            let kind = format!("{:?}", it.kind).to_lowercase();
            let peer = it.peer.map(|peer| peer.to_string());
            (kind, peer, it.name, it.step, it.nbytes, it.age.as_secs_f64())
        };
        Ok(self.engine.get()?.pending().into_iter().map(row).collect())
    }

    /// Unlike `closed`, this is false in a forked child.
    fn _is_closing(&self) -> bool {
        self.closed.load(Relaxed)
    }

    fn _close(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        let _release = ReleaseOnDrop;
        self.closed.store(true, Relaxed);
        // A forked child has nothing of its own to close.
        self.engine.get().map_or(Ok(()), |engine| live_workers::close(py, engine, timeout))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.engine.get().into_iter().for_each(live_workers::close_later);
    }
}
