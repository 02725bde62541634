//! The public handle on a worker.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Delivery, Handle, Offer, Publication, Receive,
    handle::{Convert, OnDrop, done, received},
};
use crate::{
    Attributes, Code, DType, DeviceId, Error, Key, PendingKey, PublishOptions, RemoteRendezvous,
    Result, Route, Settings, Spec, Stats, Tensor, ToWorkerName, Value, WorkerName,
    engine::{Config, Engine, state::Frames},
    net,
    protocol::{FetchPurpose, Outcome, Wanted},
    rendezvous::Step,
    value::{Claimed, Outgoing},
};

/// Of small sends with no wait between them, one in so many reads the link.
const READ_EVERY: usize = 4;

/// One end of any number of edges. Cheap to clone, and usable from any thread or runtime: it runs
/// on threads of its own.
///
/// Its transfers are in step 0; [`in_step`](Self::in_step) gives a handle whose transfers are in
/// another. Dropping the last handle closes it in the background, and the exit of the process waits
/// for that. Await [`close`](Self::close) to learn whether every delivery made it.
#[derive(Clone)]
pub struct Worker {
    owner: Arc<Owner>,
    step: u64,
}

struct Owner(Arc<Engine>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close(None);
    }
}

fn described(outcome: Outcome) -> Option<(u64, Spec)> {
    if let Outcome::Described(described) = outcome { Some(*described) } else { None }
}

impl Worker {
    /// For the `tensorlane` crate's builder.
    #[doc(hidden)]
    pub fn start(config: Config) -> Result<Self> {
        Ok(Self { owner: Arc::new(Owner(Engine::start(config)?)), step: 0 })
    }

    #[inline]
    pub(super) fn engine(&self) -> &Arc<Engine> {
        &self.owner.0
    }

    /// The name that peers know it by.
    pub fn name(&self) -> &WorkerName {
        &self.engine().config.name
    }

    /// `HOST:PORT`, for the other side's [`add_peer`](Self::add_peer).
    pub fn address(&self) -> &str {
        &self.engine().address
    }

    /// The random number that tells this run of the worker from any other with its name.
    pub fn incarnation(&self) -> u64 {
        self.engine().incarnation
    }

    /// The limits and tuning that it was started with.
    pub fn settings(&self) -> &Settings {
        &self.engine().config.settings
    }

    /// The step of this handle's transfers.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// A handle on the same worker whose transfers are in `step`.
    pub fn in_step(&self, step: u64) -> Self {
        Self { owner: self.owner.clone(), step }
    }

    /// The operations of `step`, behind the trait that frameworks program against.
    pub fn rendezvous(&self, step: u64) -> Arc<dyn RemoteRendezvous> {
        Arc::new(Step(self.in_step(step)))
    }

    /// Says where a peer listens, or replaces that, and starts connecting. Only one of the two
    /// sides needs to. Until it is up, work for it waits for the connect limit.
    ///
    /// # Errors
    /// `InvalidArgument` for a bad name or address.
    pub fn add_peer(&self, peer: impl ToWorkerName, address: &str) -> Result<()> {
        let peer = peer.to_worker_name()?;
        net::check_address(address)?;
        self.engine().with(|machine| machine.add_peer(&peer, address.to_owned()))
    }

    /// Adds whichever worker listens at `address`, and returns its name once it is connected.
    ///
    /// # Errors
    /// Why it could not be reached within the connect limit.
    pub async fn connect(&self, address: &str) -> Result<WorkerName> {
        self.engine().connect(address).await
    }

    /// Fails all work with a peer, discards what it sent that is unclaimed, and forgets it, its
    /// [`stats`](Self::stats) included. The peer may have gone already.
    ///
    /// # Errors
    /// `NotFound` if the worker knows nothing of it.
    pub fn remove_peer(&self, peer: impl ToWorkerName) -> Result<()> {
        let peer = peer.to_worker_name()?;
        self.engine().with(|machine| machine.remove_peer(&peer))
    }

    /// The peers that were added or are connected, in order.
    pub fn peers(&self) -> Vec<WorkerName> {
        self.engine().state.read(|machine| machine.view().peer_names())
    }

    /// Uses only these transports with one peer, best first, in place of the worker's own list.
    /// Transfers under way move to the new route.
    ///
    /// # Errors
    /// If one is unknown or unavailable. The error lists the usable ones.
    pub fn set_transports(
        &self,
        peer: impl ToWorkerName,
        transports: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<()> {
        let (peer, names) =
            (peer.to_worker_name()?, Vec::from_iter(transports.into_iter().map(Into::into)));
        self.engine().backends.check_choice(&names)?;
        self.engine().with(|machine| machine.set_transports(&peer, names))
    }

    /// Starts to deliver `value` to one receive of `name` at `peer`. It does not wait, and does
    /// not copy a large value: leave that unchanged until the delivery has resolved.
    ///
    /// # Errors
    /// `InvalidArgument` for a bad name, `ResourceExhausted` past a limit, the step's status if it
    /// is over, and `FailedPrecondition` if the value is mutably borrowed or the worker is closed.
    pub fn send(
        &self,
        peer: impl ToWorkerName,
        name: &str,
        value: impl Into<Value>,
    ) -> Result<Delivery> {
        self.post(&Key::between(self.name(), peer, name)?, value.into())
    }

    /// Like [`send`](Self::send), on a full key.
    ///
    /// # Errors
    /// Also `InvalidArgument` unless the key's source is this worker or one of its devices, and
    /// `Aborted` if it names another incarnation.
    pub fn send_key(&self, key: &Key, value: impl Into<Value>) -> Result<Delivery> {
        self.engine().check_device(key.src().device.as_ref())?;
        self.post(key, value.into())
    }

    fn post(&self, key: &Key, value: Value) -> Result<Delivery> {
        let (engine, value) = (self.engine(), self.claim(value)?);
        let is_large = value.nbytes() > engine.config.settings.eager_bytes;
        let connection = is_large.then(|| engine.state.connection_to(&key.dst().worker)).flatten();
        // A receive may be waiting for it already.
        connection.iter().for_each(|connection| connection.catch_up(engine));
        let (started, frames, in_a_row) =
            engine.with_state(|state| state.send(self.step, key, value))?;
        let awaits_request = is_large && !started.slot.is_under_way();
        // A caller that only sends has to read too, or the control thread would compete with it.
        let reads = !is_large && in_a_row.is_multiple_of(READ_EVERY);
        if let (true, Frames::On(connection)) = (awaits_request || reads, &frames)
            && let Some(connection) = connection.upgrade()
        {
            if reads {
                connection.catch_up(engine);
            }
            connection.poll_soon(Instant::now());
        }
        Ok(Handle::new(engine.clone(), started, frames, OnDrop::CarryOn, done))
    }

    #[inline(always)]
    fn claim(&self, value: Value) -> Result<Outgoing> {
        value.check_limits(&self.engine().config.settings)?;
        let mut value = Outgoing::new(self.engine().claim(value, Claimed::source)?)?;
        value.reserve(self.incarnation())?;
        Ok(value)
    }

    /// Takes the next value that `peer` sends as `name`. Either side may come first.
    pub fn recv(&self, peer: impl ToWorkerName, name: &str) -> Receive {
        let key = Key::between(peer, self.name(), name);
        Receive::new(self.engine(), self.step, key, Wanted::Key, |it, _| Some(received(it)?.value))
    }

    /// Like [`recv`](Self::recv), on a full key whose destination is this worker.
    pub fn recv_key(&self, key: &Key) -> Receive {
        Receive::new(self.engine(), self.step, Ok(key.clone()), Wanted::Key, |it, _| {
            Some(received(it)?.value)
        })
    }

    /// Takes the next value that any peer sends as `name`, and says whose it was. It waits for no
    /// peer in particular, so losing one fails it only in the middle of that peer's value, or where
    /// it would skip a value that was lost.
    ///
    /// No sender holds up the others. One that stalls is passed over, and so is a value that has
    /// failed such a receive by not fitting it.
    pub fn recv_any(&self, name: &str) -> Receive<(WorkerName, Value)> {
        let key = Key::between(self.name(), self.name(), name);
        Receive::new(self.engine(), self.step, key, Wanted::Any, |outcome, _| {
            received(outcome).and_then(|it| Some((it.sender?, it.value)))
        })
    }

    /// Waits for a value whose name begins with `prefix`, from any peer and in any step, and shows it
    /// without taking it. Of the options, only `timeout` applies. Call it again for the next.
    ///
    /// Senders take turns, and each one's values come in the order in which it sent them. Names that
    /// begin with `tensorlane.` belong to libraries on the worker, and need a prefix that does too.
    pub fn incoming(&self, prefix: &str) -> Receive<Offer> {
        let key = Key::between(self.name(), self.name(), prefix);
        Receive::new(self.engine(), 0, key, Wanted::Inbox, Offer::of)
    }

    /// Lets any number of readers [`fetch`](Self::fetch) `value`, with this handle's step as its
    /// version. Leave it unchanged until it has been withdrawn.
    ///
    /// # Errors
    /// As [`send`](Self::send), and `AlreadyExists` if this version was ever published before.
    pub fn publish(&self, name: &str, value: impl Into<Value>) -> Result<Publication> {
        self.publish_with(name, value, PublishOptions::default())
    }

    /// Like [`publish`](Self::publish), for a publication that may [end](Publication::end) by itself.
    ///
    /// # Errors
    /// Also `InvalidArgument` for readers of which there are none.
    pub fn publish_with(
        &self,
        name: &str,
        value: impl Into<Value>,
        options: PublishOptions,
    ) -> Result<Publication> {
        options.check()?;
        let (engine, value) = (self.engine().clone(), self.claim(value.into())?);
        let published = engine.with(|machine| machine.publish(self.step, name, value, options))?;
        Ok(Publication::of_worker(engine, published))
    }

    fn ask<T>(
        &self,
        peer: impl ToWorkerName,
        name: &str,
        (latest, purpose): (bool, FetchPurpose),
        convert: Convert<T>,
    ) -> Receive<T> {
        let (key, step) =
            (Key::between(peer, self.name(), name), if latest { 0 } else { self.step });
        let wanted = Wanted::Fetch { selection: Vec::new(), latest, purpose, waits: true };
        Receive::new(self.engine(), step, key, wanted, convert)
    }

    /// Takes all or [part](Receive::select) of the version of `name` that `peer` publishes in this
    /// step. It waits for one that is yet to come, and a withdrawn one is `NotFound`.
    pub fn fetch(&self, peer: impl ToWorkerName, name: &str) -> Receive {
        self.ask(peer, name, (false, FetchPurpose::Read), |it, _| Some(received(it)?.value))
    }

    /// Like [`fetch`](Self::fetch), for the highest version that is published, or else the next.
    pub fn fetch_latest(&self, peer: impl ToWorkerName, name: &str) -> Receive<(u64, Value)> {
        self.ask(peer, name, (true, FetchPurpose::Read), |it, _| {
            received(it).map(|it| (it.step, it.value))
        })
    }

    /// What [`fetch`](Self::fetch) would return, without its bytes.
    pub fn describe(&self, peer: impl ToWorkerName, name: &str) -> Receive<Spec> {
        self.ask(peer, name, (false, FetchPurpose::Describe), |it, _| Some(described(it)?.1))
    }

    /// What [`fetch_latest`](Self::fetch_latest) would return, without its bytes.
    pub fn describe_latest(&self, peer: impl ToWorkerName, name: &str) -> Receive<(u64, Spec)> {
        self.ask(peer, name, (true, FetchPurpose::Describe), |it, _| described(it))
    }

    /// Counts this worker as one of the [readers](PublishOptions::readers) of what `peer` publishes
    /// as `name` in this step, without fetching it. Like a fetch, it waits for a version that is yet
    /// to come. One that has ended needs no release. Dropping its handle does not cancel it, and
    /// closing waits for it as for a delivery.
    pub fn release(&self, peer: impl ToWorkerName, name: &str) -> Receive<()> {
        self.ask(peer, name, (false, FetchPurpose::Release), done)
    }

    /// Like [`release`](Self::release), but has the publication's [lease](PublishOptions::lease) run
    /// anew. One that is not published now is `NotFound`.
    pub fn renew(&self, peer: impl ToWorkerName, name: &str) -> Receive<()> {
        self.ask(peer, name, (false, FetchPurpose::Renew), done).without_waiting()
    }

    /// Fails this worker's operations in `step`, present and future, and the peers' operations
    /// that wait on them, with `status`. The first status wins.
    ///
    /// # Errors
    /// `InvalidArgument` for step 0.
    pub fn abort(&self, step: u64, status: Error) -> Result<()> {
        self.engine().with(|machine| machine.abort(step, Some(status)))
    }

    /// Frees all state of `step`, and fails what is left in it with `Aborted`. It never comes back.
    ///
    /// # Errors
    /// `InvalidArgument` for step 0.
    pub fn end_step(&self, step: u64) -> Result<()> {
        self.engine().with(|machine| machine.abort(step, None))
    }

    /// A tensor in the fastest kind of memory: shareable with peers on this host, and registered.
    /// Its contents are unspecified.
    ///
    /// # Errors
    /// `InvalidArgument` for an unknown device, and `ResourceExhausted` when memory is short.
    pub fn empty(&self, dtype: DType, shape: &[usize], device: &DeviceId) -> Result<Tensor> {
        let attributes =
            Attributes { shareable: true, nic_compatible: true, ..Attributes::default() };
        let buffer = self.engine().allocate(Some(device), dtype.size_of(shape)?, attributes)?;
        let tensor = Tensor::from_buffer(buffer, dtype, shape)?;
        // Memory that a transport refuses is staged, and the route says so then.
        let _ = self.register(&tensor);
        Ok(tensor)
    }

    /// Has transports register the whole buffer of `pool` once, and keep it so while it lives.
    /// A peer on this host keeps a device's pool mapped. Other transports ignore this.
    ///
    /// # Errors
    /// A connected transport's, if it refuses the memory.
    pub fn register(&self, pool: &Tensor) -> Result<()> {
        let connections: Vec<_> = self.engine().state.connections(usize::MAX);
        pool.buffer().mark_registered();
        // A transfer reports what is wrong with the memory. It may be mapped by then.
        let _ = self.engine().check_backing([pool.buffer()]);
        let paths = connections.iter().flat_map(|connection| connection.paths().all());
        let reaching = paths.filter(|path| path.reaches_type(pool.device().device_type()));
        reaching
            .flat_map(|path| path.memory())
            .try_for_each(|memory| memory.register(pool.buffer()))
    }

    /// How values go from `src` here to `dst` at `peer`. It connects first, if need be.
    ///
    /// # Errors
    /// Why the peer cannot be reached.
    pub async fn route(
        &self,
        peer: impl ToWorkerName,
        src: &DeviceId,
        dst: &DeviceId,
    ) -> Result<Route> {
        let (engine, peer) = (self.engine(), peer.to_worker_name()?);
        engine.check_device(Some(src))?;
        if peer == *self.name() {
            let detail = "copies within the process".into();
            return Ok(Route {
                transport: "local".into(),
                detail,
                staged: false,
                staging_reason: None,
                rejected: Vec::new(),
            });
        }
        loop {
            Receive::new(engine, 0, Key::between(&peer, self.name(), "route"), Wanted::Link, done)
                .await?;
            let id = engine.with(|machine| machine.peer_id(&peer));
            if let Some(connection) = engine.state.connection(id) {
                return Ok(connection
                    .paths()
                    .route(&[src, dst].map(|end| end.device_type().clone())));
            }
        }
    }

    /// Counters for each peer and transport that has seen any work.
    pub fn stats(&self) -> Vec<Stats> {
        self.engine().state.read(|machine| machine.view().stats())
    }

    /// Brings the process's metrics up to date with this worker, which otherwise takes up to a second.
    #[doc(hidden)]
    pub fn report_metrics(&self) {
        self.engine().report_metrics();
    }

    /// Every key that is waiting here, oldest first.
    pub fn pending(&self) -> Vec<PendingKey> {
        self.engine().state.read(|machine| machine.view().pending()).into_keys()
    }

    /// Refuses new work at once, waits out pending deliveries for `timeout` or else the `linger`
    /// setting, fails what is left, and stops the worker's threads. It carries on if the future is
    /// dropped, and may be called again.
    ///
    /// # Errors
    /// `DeadlineExceeded` if deliveries had to be failed. The worker is closed all the same.
    pub fn close(
        &self,
        timeout: Option<Duration>,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let engine = self.engine().clone();
        engine.close(timeout);
        async move {
            let _ = engine.closed.subscribe().wait_for(|closed| *closed).await;
            match engine.state.read(|machine| machine.view().cut_short()) {
                0 => Ok(()),
                count => Err(Error::new(
                    Code::DeadlineExceeded,
                    format!(
                        "{} closed with deliveries pending: {count} failed",
                        engine.config.name
                    ),
                )),
            }
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({} at {}, step {})", self.name(), self.address(), self.step)
    }
}
