//! The part of `infiniband/verbs.h` that this crate uses. `scripts/generate-bindings` writes the
//! types and constants, and `scripts/test-bindings` compares them with the installed headers.

#![allow(dead_code, nonstandard_style, reason = "generated; see rdma-core's own header")]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]

use std::ffi::c_void;

// Their sizes depend on the architecture.
use libc::{pthread_cond_t, pthread_mutex_t};

// These are only pointed to.
pub type ibv_ah = c_void;
pub type ibv_mw_bind = c_void;
pub type ibv_srq = c_void;
pub type _compat_ibv_port_attr = c_void;

include!("generated.rs");
