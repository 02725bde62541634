//! Moves tensors between devices, processes and hosts. One side sends under a name, the other
//! receives by that name, and the fastest transport that works between the two is chosen for them.
//!
//! ```
//! use tensorlane::Tensor;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> tensorlane::Result<()> {
//! let prefill = tensorlane::worker("prefill").start()?;
//! let decode = tensorlane::worker("decode").start()?;
//! prefill.add_peer("decode", decode.address())?;
//!
//! let delivery = prefill.send("decode", "kv", Tensor::from_vec(&[2], vec![1.0f32, 2.0])?)?;
//! let kv = decode.recv("prefill", "kv").await?.into_tensor()?;
//! delivery.await?;
//! assert_eq!(kv.to_vec::<f32>()?, [1.0, 2.0]);
//! # Ok(())
//! # }
//! ```
//!
//! Start with [`worker`] and [`Worker`]. A framework sets a worker up with those, and then moves its
//! values through [`RemoteRendezvous`], which it can wrap or mock. [`weights`] keeps readers up to
//! date with a sharded trainer.
//!
//! Each backend is a feature. `shm`, `tcp` with `tls`, `quic` and `plugins` are on by default;
//! `rdma`, `ucx` and `cuda` are not. A library should turn off `cli`.
//!
//! The features `ndarray` and `candle` add `NdarrayExt` and `CandleExt`, which convert those crates'
//! tensors with no copy. [`dlpack`] does so for any other library.

// The command uses the library as any other program would.
#[cfg(feature = "cli")]
extern crate self as tensorlane;

#[cfg(doctest)]
mod manual;
#[cfg(all(test, feature = "shm"))]
mod rendezvous_tests;

mod backends;
mod builder;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cuda")]
mod cuda;
pub mod dlpack;
mod frameworks;
#[cfg(feature = "plugins")]
mod plugins;

pub use copy_registry::{Copier, HostCopy, Registry};
#[cfg(feature = "cuda")]
pub use device_cuda::Cuda;
#[cfg(feature = "cuda")]
#[doc(hidden)]
pub use device_cuda::LazyCuda;
#[doc(hidden)]
pub use transport_core::monitor;
pub use transport_core::{
    Attributes, Buffer, Bundle, Code, Completion, CopyFunction, CopyOptions, CopyRegistry,
    Counters, DType, Delivery, Device, DeviceId, DeviceName, DeviceType, Element, Ending, Endpoint,
    Error, F8E4M3, F8E5M2, Fate, Handle, HandleKind, Index, Key, MemberKey, MemoryHandle, Numbers,
    Offer, PendingKey, PendingKind, PieceHandle, Pieces, Plain, Publication, PublicationEnd,
    PublishOptions, RawAccess, ReadGuard, Readers, Receive, RecvFuture, RecvOptions, Region,
    RemoteRendezvous, Resolver, Result, Route, Run, Scalar, Select, Settings, Spec, Stats, Stream,
    Tensor, TensorSpec, ToWorkerName, Value, Worker, WorkerName, WriteGuard, async_trait, bf16,
    block_on, f16, transport,
};
#[doc(hidden)]
pub use transport_core::{RawView, Secret};
#[cfg(feature = "rdma")]
pub use transport_rdma::{CardStats, Rdma};
#[cfg(feature = "shm")]
pub use transport_shm::Shm;
#[cfg(feature = "quic")]
pub use transport_tcp::Quic;
#[cfg(feature = "tcp")]
pub use transport_tcp::Tcp;
#[cfg(feature = "ucx")]
pub use transport_ucx::Ucx;
pub use weight_sync as weights;

pub use self::builder::{Builder, worker};
#[cfg(feature = "candle")]
pub use self::frameworks::candle::{CANDLE_DTYPES, CandleExt};
#[cfg(feature = "ndarray")]
pub use self::frameworks::ndarray::{ArrayReadGuard, ArrayWriteGuard, NdarrayExt};
