//! One run, from the sender's side and from the receiver's.

use transport_core::{Error, Result, Worker, block_on};

use crate::{
    Context, Job, Model, Role, Workload, control::Control, external::External, plan::Plan,
    process::Subprocess, table::Table, workloads::Run,
};

const LISTENING: &str = "listening on ";

/// Runs `job` with the receiver at `address`, and prints the results. `worker` is named
/// [`SENDER`](crate::SENDER), and is connected to that address.
///
/// # Errors
/// The first failure on either side. It is `DataLoss` if wrong bytes arrived.
pub fn run_sender(context: &Context<'_>, worker: Worker, address: &str, job: Job) -> Result<()> {
    let Job { workloads, seconds, model, ucx_perftest, ib_read_bw } = job;
    let plan = Plan {
        workloads: if workloads.is_empty() { Workload::STANDARD.to_vec() } else { workloads },
        transports: Some(context.transports.to_vec()).filter(|names| !names.is_empty()),
        encrypt: context.encrypt,
        seconds,
        model_sizes: model.as_ref().map(|model| model.sizes.clone()),
    };
    let control = Control::sender(worker, address, &plan)?;
    let ucx = [External::Shm, External::Ucx].into_iter().filter(|_| ucx_perftest);
    let external = ucx.chain(ib_read_bw.then_some(External::Rdma)).collect();
    run_plan(context, &control, plan, model, external)
}

/// Prints the address of `worker`, waits for one sender, and takes part in its job. `worker` is
/// named [`RECEIVER`](crate::RECEIVER), and was told to listen on `listen`.
///
/// # Errors
/// The first failure on either side.
pub fn run_receiver(context: &Context<'_>, worker: Worker, listen: &str) -> Result<()> {
    context.environment.print_line(&format_args!("{LISTENING}{}", worker.address()))?;
    let (control, plan) = Control::receiver(worker, listen)?;
    run_plan(context, &control, plan, None, Vec::new())
}

/// A receiver in a child process. Dropping it kills the process.
pub struct LocalReceiver {
    _process: Subprocess,
}

impl LocalReceiver {
    /// Starts one, and returns it with its address.
    ///
    /// # Errors
    /// If the process does not start, or exits before it listens.
    pub fn start(context: &Context<'_>) -> Result<(Self, String)> {
        let mut process = Subprocess::start(context, Role::Receiver)?;
        let line = process.read_line()?;
        let address = line.strip_prefix(LISTENING).ok_or_else(|| Error::protocol(&line))?;
        Ok((Self { _process: process }, address.to_owned()))
    }
}

fn run_plan(
    context: &Context<'_>,
    control: &Control,
    mut plan: Plan,
    model: Option<Model>,
    external: Vec<External>,
) -> Result<()> {
    let work = || {
        // One side asking is enough.
        plan.encrypt |= context.encrypt | control.exchange(&context.encrypt)?;
        let plan = &plan;
        let mut ours = context.environment.usable_transports(plan.encrypt)?;
        ours.retain(|name| context.transports.is_empty() || context.transports.contains(name));
        let theirs = control.exchange(&ours)?;
        ours.retain(|name| theirs.contains(name));
        let table = Table::new(context, control.is_sender);
        let transports = plan.transports.clone().unwrap_or(ours);
        let mut run = Run { control, plan, context, model, external, table, transports };
        plan.workloads.iter().try_for_each(|&workload| run.workload(workload))?;
        control.barrier()
    };
    let outcome = work().inspect_err(|error| control.abort(error));
    let _ = block_on(control.worker.close(None));
    outcome
}
