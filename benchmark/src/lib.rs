//! The workloads and references of `tensorlane bench`.
