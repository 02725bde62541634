//! The workloads and baselines of `tensorlane bench`. Only that command is meant to use this crate.
//!
//! Two processes run the same code in lockstep: one calls [`run_sender`], which also prints the
//! results, and the other [`run_receiver`]. Some workloads start more, which call [`run_rank`].
//! The command owns the flags and the backends, and supplies workers and processes through
//! [`Environment`].
//!
//! ```
//! use tensorlane_benchmark::Workload;
//!
//! // The command checks the user's choices before it starts a second process.
//! let transports = ["tcp".to_owned()];
//! assert!(Workload::check(&[Workload::Pingpong], &transports).is_ok());
//! assert!(Workload::check(&[Workload::Mapped], &transports).is_err());
//! ```
//!
//! To add a workload, name it in [`Workload`] and measure it in the `workloads` module. To add a
//! baseline, implement `Adapter` in the `adapters` module.

mod adapters;
mod batch;
mod control;
mod environment;
mod external;
mod group;
mod memcpy;
mod plan;
mod process;
mod session;
mod table;
mod timing;
mod usage;
mod workloads;

pub use crate::{
    control::{RECEIVER, SENDER},
    environment::{Context, Environment, Role, Variant, WorkerOptions},
    group::run_rank,
    plan::{Job, Model, Workload},
    session::{LocalReceiver, run_receiver, run_sender},
};
