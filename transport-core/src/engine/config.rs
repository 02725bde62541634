//! What a worker is started from.

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;

use crate::{
    CopyRegistry, Device, Error, Result, Secret, Settings, WorkerName, transport::Transport,
};

/// Turns a worker's name into its address, so that a cluster's own store does discovery.
#[async_trait]
pub trait Resolver: Send + Sync + 'static {
    /// The `HOST:PORT` of `worker`, or `None` if that is not known yet.
    ///
    /// It is asked before every attempt to reach a peer, so again after each failure, and its answer
    /// goes before an address from `add_peer`. It runs on the worker's bulk runtime; use
    /// `spawn_blocking` for a blocking client.
    ///
    /// # Errors
    /// An error counts as a failed attempt, and is shown if the peer is never reached.
    async fn resolve(&self, worker: &WorkerName) -> Result<Option<String>>;
}

/// Everything that [`Worker::start`](super::Worker::start) needs. The `tensorlane` crate's builder
/// fills it in with the backends that were compiled in.
#[non_exhaustive]
#[doc(hidden)]
pub struct Config {
    /// The worker's name.
    pub name: WorkerName,
    /// `HOST:PORT` to listen on. Default `127.0.0.1:0`.
    pub listen: String,
    /// The address that [`Worker::address`](super::Worker::address) gives, if not the listener's.
    pub advertise: Option<String>,
    /// What peers must know. Listening beyond loopback needs it, or `insecure`.
    pub secret: Option<Secret>,
    /// Allows listening beyond loopback with no secret, so that anyone can be a peer.
    pub insecure: bool,
    /// Lets no name or tensor byte cross a network in the clear.
    pub encrypt: bool,
    /// Every transport, in the default order of preference.
    pub transports: Vec<Arc<dyn Transport>>,
    /// Each replaces the transport with its name wherever the user names that. It may do what is
    /// not safe enough for a default.
    pub when_named: Vec<Arc<dyn Transport>>,
    /// The only transports to use, best first.
    pub allowed: Option<Vec<String>>,
    /// The accelerators.
    pub devices: Vec<Arc<dyn Device>>,
    /// The local copies.
    pub copies: Arc<dyn CopyRegistry>,
    /// Finds peers' addresses.
    pub resolver: Option<Arc<dyn Resolver>>,
    /// Limits and tuning.
    pub settings: Settings,
}

impl Config {
    /// A worker on loopback with no transports and no devices.
    pub fn new(name: WorkerName, copies: Arc<dyn CopyRegistry>) -> Self {
        Self {
            name,
            listen: "127.0.0.1:0".into(),
            advertise: None,
            secret: None,
            insecure: false,
            encrypt: false,
            transports: Vec::new(),
            when_named: Vec::new(),
            allowed: None,
            devices: Vec::new(),
            copies,
            resolver: None,
            settings: Settings::default(),
        }
    }
}

/// One of a worker's transports, with what its probe said.
pub(super) struct Backend {
    transport: Arc<dyn Transport>,
    encrypt: bool,
    probe: OnceLock<Result<()>>,
    /// From [`Config::when_named`].
    when_named: Option<Box<Self>>,
}

impl Backend {
    fn new(transport: &Arc<dyn Transport>, encrypt: bool, when_named: Option<Box<Self>>) -> Self {
        Self { transport: transport.clone(), encrypt, probe: OnceLock::new(), when_named }
    }

    pub(super) fn transport(&self) -> &Arc<dyn Transport> {
        &self.transport
    }

    /// What serves under this name, by whether this side's user has named it. A peer has no say.
    pub(super) fn serving(&self, is_named: bool) -> &Self {
        self.when_named.as_deref().filter(|_| is_named).unwrap_or(self)
    }

    fn probe(&self) -> &Result<()> {
        self.probe.get_or_init(|| {
            self.transport.probe().and_then(|_| {
                match self.encrypt && !self.transport.is_confidential() {
                    true => Err(cannot_encrypt()),
                    false => Ok(()),
                }
            })
        })
    }

    /// `None` while a costly probe has not been needed.
    pub(super) fn probed(&self) -> Option<&Result<()>> {
        self.probe.get()
    }
}

pub(super) struct Backends(Vec<Backend>);

impl Backends {
    pub(super) fn probe(config: &Config) -> Result<Self> {
        let (mut all, encrypt) = (Self(Vec::new()), config.encrypt);
        let for_devices = Self::are_needed_for_devices(config);
        for transport in &config.transports {
            if all.find(transport.name()).is_some() {
                return Err(Error::invalid(format!(
                    "two transports are named {:?}",
                    transport.name()
                )));
            }
            let named = config.when_named.iter().find(|it| it.name() == transport.name());
            let named = named.map(|named| Box::new(Backend::new(named, encrypt, None)));
            let backend = Backend::new(transport, encrypt, named);
            if for_devices || !transport.is_costly_to_probe() {
                backend.probe();
            }
            all.0.push(backend);
        }
        Ok(all)
    }

    /// Whether costly transports have to be probed, to learn if they reach the worker's accelerators.
    /// That may start a device's driver, so it waits until something else has.
    fn are_needed_for_devices(config: &Config) -> bool {
        config.allowed.is_none() && config.devices.iter().any(|device| device.is_started())
    }

    /// Whether a device has started since [`probe`](Self::probe), and left work for [`probe_rest`](Self::probe_rest).
    pub(super) fn are_due(&self, config: &Config) -> bool {
        self.0.iter().any(|it| it.probed().is_none()) && Self::are_needed_for_devices(config)
    }

    /// It blocks.
    pub(super) fn probe_rest(&self) {
        self.0.iter().for_each(|backend| _ = backend.probe());
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Backend> {
        self.0.iter()
    }

    pub(super) fn find(&self, name: &str) -> Option<&Backend> {
        self.0.iter().find(|backend| backend.transport.name() == name)
    }

    /// Refuses a user's choice unless every transport in it can be used.
    pub(super) fn check_choice(&self, names: &[String]) -> Result<()> {
        let usable = || {
            let usable = self.0.iter().filter(|backend| backend.probe().is_ok());
            let usable = Vec::from_iter(usable.map(|backend| backend.transport.name())).join(", ");
            format!(
                "the usable transports are: {}",
                if usable.is_empty() { "none" } else { &usable }
            )
        };
        if names.is_empty() {
            return Err(Error::invalid("the list of transports is empty").with_remedy(usable()));
        }
        let probe = |name: &str| self.find(name).map(|backend| backend.serving(true).probe());
        names.iter().try_for_each(|name| match probe(name) {
            None => {
                Err(Error::invalid(format!("there is no transport {name:?}")).with_remedy(usable()))
            }
            Some(Err(why)) => {
                let remedy =
                    why.remedy().map_or_else(usable, |remedy| format!("{remedy}; {}", usable()));
                let error = Error::new(crate::Code::FailedPrecondition, why.message());
                Err(error
                    .context(format_args!("the transport {name:?} is unavailable"))
                    .with_remedy(remedy))
            }
            Some(_) => Ok(()),
        })
    }
}

pub(super) fn cannot_encrypt() -> Error {
    Error::new(crate::Code::FailedPrecondition, "it cannot encrypt, and `encrypt` is set")
}
