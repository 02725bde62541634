//! The tasks that carry out transfers. The protocol decides each step, and these touch the memory.

mod admission;
mod checksum;
mod destination;
mod staging;
mod steps;
mod stream;
mod task;
mod task_handle;

pub(super) use self::{
    destination::UnseenValues,
    staging::{Quota, Staging},
    stream::{Sink, Source, end_source, stopped},
    task::spawn,
    task_handle::{Task, TaskHandle},
};
