//! Verbs RDMA for tensorlane, on InfiniBand and RoCE, with GPUDirect.
//!
//! Frames, and the small values in them, go as SENDs. A large value is pulled by RDMA READ, or
//! pushed by RDMA WRITE, straight between the two tensors, over every card that is near them.
//!
//! ```
//! use transport_core::transport::{Direction, Transport};
//!
//! let rdma = transport_rdma::Rdma::default().devices(["mlx5_0", "mlx5_1"]).mode(Direction::Push);
//! match rdma.probe() {
//!     Ok(found) => println!("{found}"),
//!     Err(why) => println!("not here: {why}"),
//! }
//! ```

mod bring_up;
mod bulk;
mod card;
mod connect;
mod control;
mod descriptor;
mod exposure;
mod frames;
mod gpudirect;
mod interfaces;
mod nccl;
mod openings;
mod options;
mod pairing;
mod pins;
mod ports;
mod rail;
mod rails;
mod registration;
mod send_queue;
mod topology;
mod verbs;

use std::sync::Arc;

use parking_lot::Mutex;
use transport_core::{
    Code, Device, Error, HandleKind, Result, async_trait,
    transport::{Direction, Link, Pairing, Transport},
};

pub use self::card::CardStats;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use self::descriptor::fuzz;
use self::{
    card::Card,
    options::{Given, Number, Options},
    registration::{DEFAULT_CACHE_BYTES, Registrar},
    topology::{Location, Topology},
    verbs::{Nic, QueuePair},
};

/// The transport `rdma`. What is not set here is read from the variable that each method names, or
/// else from NCCL's settings, or else chosen automatically. A bad value fails the [probe](Transport::probe), which names it.
///
/// Clones share their cards, registrations and [counters](Self::stats).
#[derive(Clone, Default)]
pub struct Rdma {
    options: Options,
    fabric: Arc<Mutex<Option<Arc<Fabric>>>>,
}

/// The open cards, and what is registered with them.
struct Fabric {
    options: Options,
    cards: Vec<Arc<Card>>,
    registrar: Arc<Registrar>,
}

macro_rules! numbers {
    ($($(#[$doc:meta])* $method:ident($type:ty) => $number:ident,)*) => {$(
        $(#[$doc])*
        pub fn $method(self, value: $type) -> Self {
            self.set(|options| options.set(Number::$number, value.into()))
        }
    )*};
}

impl Rdma {
    fn set(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.options);
        Self { options: self.options, fabric: Arc::default() }
    }

    /// Whether the receiver pulls or the sender pushes. It is enough for one side to say.
    /// `TENSORLANE_RDMA_MODE`. Default: push, unless either worker has an accelerator or a card
    /// without memory windows. A default push link pulls into destinations of many short runs.
    pub fn mode(self, mode: Direction) -> Self {
        self.set(|options| options.mode = Some(mode))
    }

    /// Uses only these, each `DEVICE` or `DEVICE:PORT`, and pairs them with the peer's in this order.
    /// `RDMA_DEVICE`, with commas between. Default: every port that is up, and that `NCCL_IB_HCA` allows.
    pub fn devices(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names = names.into_iter().map(Into::into).collect();
        self.set(|options| options.devices = Given::by_method("devices", names))
    }

    /// The most memory that stays registered for tensors outside registered pools, counted once for
    /// each card. What does not fit is staged. Default 32 GiB.
    pub fn cache_bytes(self, bytes: usize) -> Self {
        self.set(|options| options.cache_bytes = Some(bytes))
    }

    numbers! {
        /// Uses only this port of each device. `RDMA_DEVICE_PORT`.
        port(u8) => Port,
        /// The entry of the GID table. `RDMA_GID_INDEX`, or else `NCCL_IB_GID_INDEX`. Default: a
        /// routable RoCE v2 address of this network namespace.
        gid_index(u8) => GidIndex,
        /// The largest packet. `RDMA_MTU` or `RDMA_QP_MTU`. Default: the smaller of the two ports'.
        mtu(u16) => Mtu,
        /// The entry of the partition table. `RDMA_PKEY` or `RDMA_QP_PKEY_INDEX`, or else
        /// `NCCL_IB_PKEY`. Default: a partition in which the two ports can talk.
        pkey_index(u16) => PkeyIndex,
        /// Work requests in flight on a queue pair, at least 4. `RDMA_QUEUE_DEPTH` or
        /// `RDMA_QP_QUEUE_DEPTH`. Default 256.
        queue_depth(u16) => QueueDepth,
        /// A packet is sent again after 4.096 µs times two to this power. `RDMA_TIMEOUT` or
        /// `RDMA_QP_TIMEOUT`. Default 18, or 14 on Soft-RoCE, or `NCCL_IB_TIMEOUT` if that is less.
        timeout(u8) => Timeout,
        /// How often that happens, up to 7. `RDMA_RETRY_CNT` or `RDMA_QP_RETRY_COUNT`. Default 7,
        /// or 6 on Soft-RoCE, or `NCCL_IB_RETRY_CNT` if that is less.
        retry_count(u8) => RetryCount,
        /// `RDMA_SL` or `RDMA_QP_SL`, or else `NCCL_IB_SL`. Default 0.
        service_level(u8) => ServiceLevel,
        /// On RoCE v2, the DSCP and ECN bits. `RDMA_TRAFFIC_CLASS`, or else `NCCL_IB_TC`. Default 0.
        traffic_class(u8) => TrafficClass,
    }

    /// What each card has done so far.
    pub fn stats(&self) -> Vec<CardStats> {
        let fabric = self.fabric.lock().clone();
        fabric.iter().flat_map(|it| &it.cards).map(|card| card.stats.lock().clone()).collect()
    }

    /// The names of the cards that are nearest to `device`, among those that are up and allowed. They
    /// carry its transfers to any peer that they can reach.
    ///
    /// # Errors
    /// Those of the [probe](Transport::probe).
    pub fn cards_for(&self, device: &dyn Device) -> Result<Vec<String>> {
        let fabric = self.fabric()?;
        let ports = ports::offer(&fabric.cards, &fabric.options)?;
        let location = Location::of_device(device);
        let nearest = location.nearest(ports.iter().map(|(card, _)| &card.location));
        let mut names = Vec::from_iter(nearest.into_iter().map(|it| ports[it].1.device.clone()));
        names.dedup();
        Ok(names)
    }

    /// Why no link can be made although the probe passes. A worker that names this transport still
    /// starts then, and falls back to the others that it names.
    #[doc(hidden)]
    pub fn check_locked_memory(&self) -> Result<()> {
        self.fabric()?.registrar.check_limit()
    }

    /// Why a worker whose user has not asked for RDMA leaves it alone, if NCCL has been told to.
    #[doc(hidden)]
    pub fn turned_off() -> Option<Error> {
        let has_devices = std::env::var_os("RDMA_DEVICE").is_some_and(|it| !it.is_empty());
        let name = nccl::Variables::read().disabled_by().filter(|_| !has_devices)?;
        let error = Error::new(Code::FailedPrecondition, format!("{name} turns RDMA off"));
        Some(error.with_remedy("name `rdma` among the transports, or set RDMA_DEVICE"))
    }

    fn fabric(&self) -> Result<Arc<Fabric>> {
        let fabric = &mut *self.fabric.lock();
        match fabric {
            Some(open) => Ok(open.clone()),
            None => Ok(fabric.insert(Arc::new(Fabric::open(self.options.clone())?)).clone()),
        }
    }
}

impl Fabric {
    fn open(options: Options) -> Result<Self> {
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        let options = options.completed(variable)?.with_nccl(&nccl::Variables::read())?;
        let named = options.devices.as_ref().map(|named| &named.value);
        let wanted = |name: &str| {
            named.is_none_or(|all| all.iter().any(|entry| ports::split_name(entry).0 == name))
        };
        let (mut cards, mut last_error) = (Vec::new(), None);
        for nic in Nic::open_all(wanted)? {
            let card = nic.map(Card::new);
            match card.and_then(|card| QueuePair::check_support(&card.nic).map(|()| card)) {
                Ok(card) => cards.push(Arc::new(card)),
                Err(why) if named.is_some() => return Err(why),
                Err(why) => last_error = Some(why),
            }
        }
        if cards.is_empty() && named.is_none() {
            let none = Error::new(Code::FailedPrecondition, "there is no RDMA device");
            return Err(last_error.unwrap_or(none.with_remedy("check `ibv_devinfo`")));
        }
        Topology::of_host()?;
        cards.sort_by(|a, b| a.nic.name.cmp(&b.nic.name));
        let registrar = Registrar::new(
            options.cache_bytes.unwrap_or(DEFAULT_CACHE_BYTES),
            verbs::prepare_for_forks()?,
        );
        Ok(Self { options, cards, registrar: Arc::new(registrar) })
    }
}

#[async_trait]
impl Transport for Rdma {
    fn name(&self) -> &str {
        "rdma"
    }

    fn probe(&self) -> Result<String> {
        let ports = self.fabric().and_then(|fabric| ports::offer(&fabric.cards, &fabric.options));
        let ports = ports.inspect_err(|why| {
            // Routing moves on, but whoever set it meant RDMA to be used.
            if why.code() == Code::InvalidArgument {
                tracing::warn!(target: "tensorlane", reason = why.message(), "RDMA is unusable");
            }
        })?;
        let found = ports.iter().map(|(_, port)| ports::describe(port, &port.gids[0], port.mtu));
        Ok(Vec::from_iter(found).join(", "))
    }

    fn reaches(&self, device: &dyn Device) -> Result<()> {
        device.exports(HandleKind::DmaBuf).or_else(|_| device.exports(HandleKind::Address))
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        connect::connect(self.fabric()?, pairing).await
    }
}

/// `why` as the failure of a link, which the engine then replaces.
fn broken(why: Error) -> Error {
    Error::unavailable(why.message())
}

fn closed() -> Error {
    Error::unavailable("the link has closed")
}
