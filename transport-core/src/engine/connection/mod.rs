//! A link in use: its transports, its frames, and how callers and the control thread poll it.

mod burst;
mod fd_parker;
mod link;
mod paths;
mod poll_timer;
mod reader;
mod spin;
mod writer;

pub(super) use self::{
    link::Connection,
    paths::{Path, Paths, Reach, Side, capabilities, outranked_by},
    poll_timer::PollTimer,
    spin::{MayBlock, spin},
};
