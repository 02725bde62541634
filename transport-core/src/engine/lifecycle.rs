//! The control thread: starting, ticking and closing.

use std::{
    net::TcpListener,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Runtime},
    sync::watch,
    time::{sleep, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Backends, Config, Engine, SharedState, Staging};
use crate::{Error, Result, net, protocol::Machine, settings::FOREVER, transport::request_slice};

/// How long closing waits for fences, and then for peers to hear its goodbye.
pub(super) const WIND_DOWN: Duration = Duration::from_secs(2);
/// Both are shorter than the kernel's default, so that frames never wait long behind bulk work.
const CONTROL_SLICE: Duration = Duration::from_micros(100);
const BULK_SLICE: Duration = Duration::from_micros(400);

/// The request to close.
#[derive(Default)]
pub(super) struct Closing {
    asked: CancellationToken,
    /// The earliest end of the linger that anyone has asked for.
    deadline: Mutex<Option<Instant>>,
}

impl Engine {
    pub(super) fn start(mut config: Config) -> Result<Arc<Self>> {
        config.settings = config.settings.checked()?;
        let backends = Backends::probe(&config)?;
        config.allowed.iter().try_for_each(|names| backends.check_choice(names))?;
        config.advertise.iter().try_for_each(|address| net::check_address(address))?;
        let listener = net::bind(&config.listen, config.secret.is_some() || config.insecure)?;

        // The runtimes are made and dropped on their own thread: neither may happen in a caller's.
        let (started, outcome) = std::sync::mpsc::channel();
        let thread = std::thread::Builder::new().name("tensorlane".into()).spawn(move || {
            block_sigpipe();
            request_slice(CONTROL_SLICE);
            match Self::assemble(config, backends, listener) {
                Ok((engine, listener, [control, bulk])) => {
                    super::exit::close_at_exit(&engine);
                    let _ = started.send(Ok(engine.clone()));
                    control.block_on(engine.serve(listener));
                    bulk.shutdown_timeout(WIND_DOWN);
                    control.shutdown_background();
                    engine.with(Machine::abandon_tasks);
                    engine.report_metrics();
                    engine.closed.send_replace(true);
                }
                Err(error) => _ = started.send(Err(error)),
            }
        });
        thread.map_err(|cause| Error::io("cannot start the worker's thread", cause))?;
        outcome.recv().map_err(|_| Error::unavailable("the worker's threads failed to start"))?
    }

    fn assemble(
        config: Config,
        backends: Backends,
        listener: TcpListener,
    ) -> Result<(Arc<Self>, tokio::net::TcpListener, [Runtime; 2])> {
        let failed = |cause| Error::io("cannot start the worker", cause);
        let control = Builder::new_current_thread().enable_all().build().map_err(failed)?;
        // Bulk tasks work for long between yields, so look for I/O after every few. The threads
        // inherit this one's signal mask.
        let mut bulk = Builder::new_multi_thread();
        bulk.worker_threads(config.settings.bulk_threads).thread_name("tensorlane-bulk");
        bulk.on_thread_start(|| request_slice(BULK_SLICE));
        let bulk = bulk.event_interval(3).enable_all().build().map_err(failed)?;
        let listening = listener.local_addr().map_err(failed)?;
        let listener = {
            let _context = control.enter();
            tokio::net::TcpListener::from_std(listener).map_err(failed)?
        };
        let incarnation = u64::from_le_bytes(net::random()?).max(1);
        let settings = Arc::new(config.settings.clone());
        let machine = Machine::new(config.name.clone(), incarnation, settings, Instant::now());
        let engine = Self {
            state: SharedState::new(machine),
            incarnation,
            listening,
            address: config
                .advertise
                .clone()
                .unwrap_or_else(|| net::advertise(listening).to_string()),
            backends,
            control: control.handle().clone(),
            bulk: bulk.handle().clone(),
            timer: Default::default(),
            closing: Closing::default(),
            closed: watch::Sender::new(false),
            connection_tasks: Default::default(),
            staging: Staging::new(config.settings.staging_bytes),
            recycler: Default::default(),
            unseen: Default::default(),
            joins: Default::default(),
            dialers: Default::default(),
            handshakes: Default::default(),
            fallbacks: Default::default(),
            reporter: Default::default(),
            status_turn: Default::default(),
            config,
        };
        Ok((Arc::new(engine), listener, [control, bulk]))
    }

    async fn serve(self: &Arc<Self>, listener: tokio::net::TcpListener) {
        tokio::select! {
            () = self.listen(listener) => {}
            () = self.keep_time() => {}
            () = self.keep_reporting() => {}
            () = self.linger() => {}
        }
        self.with(Machine::say_goodbye);
        self.connection_tasks.close();
        let _ = timeout(WIND_DOWN, self.connection_tasks.wait()).await;
    }

    async fn keep_time(self: &Arc<Self>) {
        loop {
            let next = self.with(Machine::tick);
            tokio::select! {
                () = sleep_until(next.into()) => {}
                () = self.timer.notified() => {}
            }
        }
    }

    /// Refuses new work from now on, and has the control thread close within `linger`.
    pub(super) fn close(self: &Arc<Self>, linger: Option<Duration>) {
        self.with(Machine::start_closing);
        self.ask_to_close(linger);
    }

    /// The part of [`close`](Self::close) that does not take the worker's lock. Returns the linger's end.
    pub(super) fn ask_to_close(&self, linger: Option<Duration>) -> Instant {
        let deadline = Instant::now() + linger.unwrap_or(self.config.settings.linger).min(FOREVER);
        let mut earliest = self.closing.deadline.lock();
        let deadline = earliest.map_or(deadline, |earlier| earlier.min(deadline));
        *earliest = Some(deadline);
        drop(earliest);
        self.closing.asked.cancel();
        deadline
    }

    /// Ends once closing was asked for and every operation has ended.
    async fn linger(self: &Arc<Self>) {
        const POLL: Duration = Duration::from_millis(2);
        self.closing.asked.cancelled().await;
        self.with(Machine::start_closing);
        let in_time =
            || self.closing.deadline.lock().is_some_and(|deadline| Instant::now() < deadline);
        while self.state.read(|machine| machine.view().is_delivering()) && in_time() {
            sleep(POLL).await;
        }
        self.with(Machine::fail_everything);
        let give_up = Instant::now() + WIND_DOWN;
        while self.state.read(|machine| machine.view().is_busy()) && Instant::now() < give_up {
            sleep(POLL).await;
        }
    }
}

/// `splice` to a closed socket raises `SIGPIPE`, which would end a host program that has not
/// ignored it. Blocking it on our own threads leaves the program's handlers alone.
fn block_sigpipe() {
    let mut set = std::mem::MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set, and only this thread's mask changes.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        libc::sigaddset(set.as_mut_ptr(), libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
    }
}
