//! How the machine's commands reach a task.

use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::protocol::{Command, Job};

/// A job, with what its task listens to.
pub struct Task {
    pub job: Box<Job>,
    pub stopped: CancellationToken,
    /// The exchange gives no more commands than it has parts in flight, so this needs no bound.
    pub commands: mpsc::UnboundedReceiver<Command>,
}

/// Dropping it stops the task.
pub struct TaskHandle {
    commands: mpsc::UnboundedSender<Command>,
    _stop: DropGuard,
}

impl TaskHandle {
    pub fn new(job: Box<Job>) -> (Self, Task) {
        let (stopped, (sender, commands)) = (CancellationToken::new(), mpsc::unbounded_channel());
        let handle = Self { commands: sender, _stop: stopped.clone().drop_guard() };
        (handle, Task { job, stopped, commands })
    }

    pub fn send(&self, command: Command) {
        // A task that has failed no longer listens.
        let _ = self.commands.send(command);
    }
}
