//! Setting a worker up.

use std::sync::Arc;

use transport_core::{
    Config, CopyRegistry, Device, Resolver, Result, Secret, Settings, ToWorkerName, Worker,
    transport::Transport,
};

use crate::{
    Copier, Registry,
    backends::{built_in_transports, built_in_when_named},
};

/// Begins to set up the worker with this name: `JOB`, `JOB:TASK` or `/job:J/replica:R/task:T`.
pub fn worker(name: impl ToWorkerName) -> Builder {
    let config = name.to_worker_name().map(|name| {
        let mut config = Config::new(name, Arc::new(Registry::new()));
        config.transports = built_in_transports();
        config.when_named = built_in_when_named();
        config
    });
    let builder = Builder {
        config,
        #[cfg(feature = "cuda")]
        cuda: None,
        #[cfg(feature = "plugins")]
        plugins: Default::default(),
    };
    #[cfg(feature = "plugins")]
    let builder = builder.plugins_from_environment();
    builder
}

/// A worker's options. By default it listens on a free port of loopback, and may use every
/// built-in transport. Mistakes are reported by [`start`](Self::start).
#[must_use = "call `start` to get the worker"]
pub struct Builder {
    pub(crate) config: Result<Config>,
    /// The user's choice, if there is one.
    #[cfg(feature = "cuda")]
    pub(crate) cuda: Option<Option<crate::cuda::Gpus>>,
    #[cfg(feature = "plugins")]
    pub(crate) plugins: crate::plugins::Plugins,
}

impl Builder {
    fn set(mut self, change: impl FnOnce(&mut Config)) -> Self {
        self.config.iter_mut().next().map(change);
        self
    }

    /// Listens on this `HOST:PORT`. Beyond loopback, that needs a [`secret`](Self::secret) or
    /// [`insecure`](Self::insecure).
    pub fn listen(self, address: impl Into<String>) -> Self {
        self.set(|config| config.listen = address.into())
    }

    /// Has [`Worker::address`] give this, where peers reach the worker under another address than
    /// it can find out for itself.
    pub fn advertise(self, address: impl Into<String>) -> Self {
        self.set(|config| config.advertise = Some(address.into()))
    }

    /// Talks only to workers with this secret, of 16 random bytes or more. It is never sent. The
    /// default is `TENSORLANE_SECRET`, unless that is empty or the program is set-user-ID.
    ///
    /// Text is the same secret however it was saved: its encoding (UTF-8 or UTF-16), its line ends
    /// and the white space around it do not count. Other bytes count as they are.
    pub fn secret(mut self, secret: impl AsRef<[u8]>) -> Self {
        match Secret::new(secret) {
            Ok(secret) => self.set(|config| config.secret = Some(secret)),
            Err(error) => {
                self.config = Err(error);
                self
            }
        }
    }

    /// Allows listening beyond loopback with no secret. Anyone who reaches the port is a peer. A
    /// secret, if there is one, still applies.
    pub fn insecure(self, insecure: bool) -> Self {
        self.set(|config| config.insecure = insecure)
    }

    /// Lets no name or tensor byte cross a network in the clear. One side asking is enough.
    pub fn encrypt(self, encrypt: bool) -> Self {
        self.set(|config| config.encrypt = encrypt)
    }

    /// Checks each value in its destination against a checksum of its source. A mismatch fails the
    /// receive and the delivery with `DataLoss`. One side asking is enough.
    pub fn checksum(self, checksum: bool) -> Self {
        self.settings(|settings| settings.checksum = checksum)
    }

    /// Uses only these transports, best first. Each must be usable on this host. Naming `ucx` also
    /// lets UCX use its own TCP and loosen the ptrace policy.
    pub fn transports(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.set(|config| config.allowed = Some(names.into_iter().map(Into::into).collect()))
    }

    /// Adds a transport ahead of the others, or replaces the one with its name where that stands.
    pub fn transport(self, transport: Arc<dyn Transport>) -> Self {
        self.set(|config| {
            config.when_named.retain(|it| it.name() != transport.name());
            match config.transports.iter_mut().find(|it| it.name() == transport.name()) {
                Some(known) => *known = transport,
                None => config.transports.insert(0, transport),
            }
        })
    }

    /// Adds an accelerator, or replaces the one with its id. Its copies to and from the host go in
    /// the [registry](Self::copies).
    pub fn device(self, device: Arc<dyn Device>) -> Self {
        self.set(|config| {
            config.devices.retain(|known| known.id() != device.id());
            config.devices.push(device);
        })
    }

    /// Uses these local copies, in place of [`Registry::new`].
    pub fn copies(self, registry: impl CopyRegistry) -> Self {
        self.set(|config| config.copies = Arc::new(registry))
    }

    /// Asks this for peers' addresses.
    pub fn resolver(self, resolver: impl Resolver) -> Self {
        self.set(|config| config.resolver = Some(Arc::new(resolver)))
    }

    /// Changes limits and tuning.
    pub fn settings(self, change: impl FnOnce(&mut Settings)) -> Self {
        self.set(|config| change(&mut config.settings))
    }

    /// Every transport that the worker would have, best first, including those that turn out to be
    /// unusable when they are [probed](Transport::probe).
    ///
    /// # Errors
    /// A mistake in the options so far.
    #[doc(hidden)]
    pub fn known_transports(&self) -> Result<&[Arc<dyn Transport>]> {
        self.config.as_ref().map(|config| &config.transports[..]).map_err(Clone::clone)
    }

    /// Treats exactly `names` as asked for by name, whatever lists are given later.
    #[cfg(feature = "cli")]
    pub(crate) fn fix_named_transports(mut self, names: &[String]) -> Self {
        let Ok(config) = &mut self.config else { return self };
        let all = std::mem::take(&mut config.when_named).into_iter();
        all.filter(|it| names.iter().any(|name| name == it.name())).fold(self, Self::transport)
    }

    /// Starts listening. It needs no runtime, and works inside one of either flavour.
    ///
    /// # Errors
    /// `InvalidArgument` for a bad name, secret, setting or address, an unknown transport, or an
    /// address beyond loopback with no secret; `FailedPrecondition` for a transport that was asked
    /// for and is unavailable; `AlreadyExists` if the port is in use; and why a plugin cannot be
    /// loaded.
    pub fn start(self) -> Result<Worker> {
        let mut config = self.config?;
        if config.secret.is_none() {
            config.secret = Secret::from_environment()?;
        }
        #[cfg(feature = "plugins")]
        {
            config.copies = self.plugins.add_to(config.copies)?;
        }
        #[cfg(feature = "cuda")]
        crate::cuda::add_to(&mut config, self.cuda);
        if !config.devices.is_empty() {
            config.copies = Arc::new(Copier::new(config.copies, config.devices.clone()));
        }
        Worker::start(config)
    }
}
