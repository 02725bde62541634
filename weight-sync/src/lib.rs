//! Keeps the weights of many readers up to date with a sharded trainer.
//!
//! Each trainer rank has a [`Publisher`], and each reader a [`Subscriber`]. Both describe their
//! memory as boxes of global tensors, and the two layouts need have nothing in common. The
//! `tensorlane` crate has this one as its module `weights`.
//!
//! ```
//! use tensorlane::weights::{Publisher, PublisherOptions, Shard, State, Subscriber};
//! use tensorlane::{DType, Tensor};
//!
//! let trainer = tensorlane::worker("trainer").start()?;
//! let publisher = Publisher::new(&trainer, "policy", "trainer", PublisherOptions::default())?;
//! let w = Tensor::from_vec(&[2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
//! publisher.publish(State::from_iter([("w", w)]), 7).wait()?;
//!
//! let reader = tensorlane::worker("reader").start()?;
//! reader.add_peer("trainer", trainer.address())?;
//! let subscriber = Subscriber::new(&reader, "policy", "trainer", Default::default())?;
//! let column = Tensor::zeros(DType::F32, &[2, 1])?;
//! let out = State::from_iter([("w", Shard::new(column.clone(), &[0, 1]))]);
//! assert_eq!(subscriber.update(out, None, None).wait()?, 7);
//! assert_eq!(column.to_vec::<f32>()?, [2.0, 4.0]);
//! # Ok::<(), tensorlane::Error>(())
//! ```
#![forbid(unsafe_code)]

mod boxes;
#[doc(hidden)]
pub mod broadcast;
mod bytes;
mod counters;
mod layout;
mod plan;
mod publisher;
mod relay;
mod root;
mod state;
mod subscriber;
mod task;
mod wire;

pub use self::{
    counters::{Counters, Progress},
    layout::{Description, TensorInfo},
    publisher::{Publisher, PublisherOptions},
    state::{Shard, State},
    subscriber::{Subscriber, SubscriberOptions, is_mixed},
    task::Task,
};
