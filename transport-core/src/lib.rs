//! The types, traits and protocol engine of tensorlane.
//!
//! Programs that move tensors depend on the `tensorlane` crate, which adds the backends. This crate
//! is for those who write a [transport], a [`Device`] or a [`CopyFunction`].
//!
//! ```
//! use transport_core::{Region, Tensor};
//!
//! // A backend sees a value as bytes, scattered over runs of memory.
//! let pool = Tensor::from_vec(&[4, 2], (0..8u8).collect())?;
//! let region = Region::source(pool.pages(0, [2, 3, 0])?)?;
//! let runs: Vec<_> = region.runs().map(|run| (run.offset, run.len)).collect();
//! assert_eq!(runs, [(4, 4), (0, 2)]);
//! # Ok::<(), transport_core::Error>(())
//! ```

mod copy;
mod device;
mod engine;
mod error;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod key;
#[doc(hidden)]
pub mod monitor;
mod name;
mod net;
mod park;
mod protocol;
mod publishing;
mod region;
mod rendezvous;
mod report;
mod settings;
mod tensor;
pub mod transport;
mod value;

pub use async_trait::async_trait;
pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};

pub use crate::{
    copy::{CopyFunction, CopyOptions, CopyRegistry},
    device::{
        Attributes, Completion, Device, DeviceId, DeviceType, HandleKind, MemoryHandle,
        PieceHandle, Pieces, Stream, mark_for_host,
    },
    engine::{
        Config, Delivery, Handle, Offer, Publication, PublicationEnd, Receive, Resolver, Worker,
        is_moving_traffic,
    },
    error::{Code, Error, Fate, Result},
    key::{Endpoint, Key},
    name::{DeviceName, ToWorkerName, WorkerName},
    net::{Secret, random},
    park::block_on,
    publishing::{Ending, PublishOptions, Readers},
    region::{Region, Run},
    rendezvous::{RecvFuture, RecvOptions, RemoteRendezvous},
    report::{Counters, PendingKey, PendingKind, Route, Stats},
    settings::Settings,
    tensor::{
        Buffer, DType, Element, Index, RawAccess, RawView, ReadGuard, Scalar, Tensor, WriteGuard,
    },
    value::{Bundle, MemberKey, Numbers, Plain, Select, Spec, TensorSpec, Value},
};
