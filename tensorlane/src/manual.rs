//! Runs the samples in the README and the manual as doctests.

#[doc = include_str!("../../README.md")]
struct Readme;

#[doc = include_str!("../../docs/rust.md")]
struct Rust;

#[cfg(all(feature = "candle", feature = "ndarray"))]
#[doc = include_str!("../../docs/frameworks.md")]
struct Frameworks;

#[doc = include_str!("../../docs/serving.md")]
struct Serving;

#[doc = include_str!("../../docs/weights.md")]
struct Weights;

#[doc = include_str!("../../docs/settings.md")]
struct Settings;

#[cfg(feature = "cuda")]
#[doc = include_str!("../../docs/devices.md")]
struct Devices;

#[cfg(feature = "rdma")]
#[doc = include_str!("../../docs/rdma.md")]
struct Rdma;
