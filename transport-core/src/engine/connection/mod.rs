//! A link in use: its transports, its frames, and how callers and the control thread poll it.

mod fd_parker;
mod frames;
mod paths;
mod poll_timer;
mod spin;

pub(super) use self::{
    frames::Connection,
    paths::{Path, Paths, Reach, Side, capabilities, outranked_by},
    poll_timer::PollTimer,
    spin::{MayBlock, spin},
};
