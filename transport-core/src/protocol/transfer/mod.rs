//! Bulk transfers: how the two halves of one work together, with no I/O.
//!
//! Each half is an [`Exchange`](exchange::Exchange) here and a task in the driver. The exchange
//! decides: it reads and writes every bulk message, and gives the task [`Command`]s. The task
//! touches memory and the transport, and reports its [`Progress`].
//!
//! One half exposes its memory, in parts if it has to stage, and the other moves the bytes. Which is
//! which follows from the transport's [`BulkPath`]. Without one, the bytes travel in the messages.

mod capabilities;
mod exchange;
mod exposer;
mod in_band;
mod mover;
mod port;
mod receiving;
mod sending;
mod task;

pub use self::{
    capabilities::{BulkPath, Capabilities},
    exposer::PARTS_IN_FLIGHT,
    receiving::{Ended, ReceivingTransfers, TransferOutcome},
    sending::{SendingTransfers, Served},
    task::{
        Answer, Command, Destination, Job, Part, Placement, Progress, ReceiveJob, ServeJob, Source,
        StreamJob, Work, Written,
    },
};
