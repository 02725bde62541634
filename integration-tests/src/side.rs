//! One of a case's two processes. They keep in step over pipes, apart from what is being tested.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, Stdio},
    sync::Arc,
    time::Duration,
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use tensorlane::{Builder, DeviceId, Settings, Worker, block_on};

use crate::{
    Accelerator, Backend, DeviceRoute,
    cases::Case,
    device::{SIM, Simulated},
    runner::this_program,
    veth,
};

/// The variables that make a process the second of its case.
const LISTEN: &str = "TENSORLANE_CONFORMANCE_LISTEN";
const LIFE: &str = "TENSORLANE_CONFORMANCE_LIFE";

/// Whether this is the second of a case's two processes, for a backend that sets them up unalike.
pub fn is_second_process() -> bool {
    std::env::var_os(LISTEN).is_some()
}

pub(crate) struct Side {
    pub(crate) worker: Worker,
    pub(crate) device: Arc<dyn Accelerator>,
    /// The other worker's name.
    pub(crate) peer: &'static str,
    /// How often the second process has been restarted.
    pub(crate) life: usize,
    backend: Backend,
    case: Case,
    pipes: (Box<dyn BufRead>, Box<dyn Write>),
    second: Option<Second>,
}

struct Second {
    process: Child,
    address: String,
    killed: bool,
}

impl Drop for Second {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn accelerator(backend: &Backend, second: bool) -> Arc<dyn Accelerator> {
    backend.accelerator.as_ref().map_or_else(|| Arc::new(Simulated(SIM)) as _, |new| new(second))
}

fn builder(backend: &Backend, case: &Case, device: &dyn Accelerator, name: &str) -> Builder {
    let builder = tensorlane::worker(name)
        .secret("the secret of the case")
        .settings(|settings| case.tune(backend, settings));
    (backend.configure)(device.add_to(builder)).transports([&backend.transport])
}

impl Side {
    pub(crate) fn play(backend: Backend, case: Case) {
        let mut side = match std::env::var(LISTEN) {
            Ok(listen) => Self::second(backend, case, &listen),
            Err(_) => Self::first(backend, case),
        };
        (if side.second.is_some() { case.first } else { case.second })(&mut side);
        // The second side's own assertions count too, unless it was killed on purpose.
        if !side.second.as_ref().is_some_and(|second| second.killed) {
            side.barrier("finished");
        }
        let _ = block_on(side.worker.close(Some(Duration::ZERO)));
        if let Some(second) = side.second.as_mut().filter(|second| !second.killed) {
            let status = second.process.wait().unwrap();
            assert!(status.success(), "the second process ended with {status}");
        }
    }

    fn first(backend: Backend, case: Case) -> Self {
        let device = accelerator(&backend, false);
        // The veth pair is made with the second host, so the first has no address yet.
        let [ours, theirs] =
            if case.two_hosts { ["0.0.0.0", veth::SECOND] } else { ["127.0.0.1"; 2] };
        let worker = builder(&backend, &case, &*device, "first").listen(format!("{ours}:0"));
        let worker = worker.start().unwrap();
        let pipes = (Box::new(std::io::empty()) as _, Box::new(std::io::sink()) as _);
        let mut side =
            Self { worker, device, peer: "second", life: 0, backend, case, pipes, second: None };
        let address = side.spawn(&format!("{theirs}:0"));
        side.worker.add_peer(side.peer, &address).unwrap();
        let route = block_on(side.worker.route(side.peer, &DeviceId::CPU, &DeviceId::CPU)).unwrap();
        assert_eq!(route.transport, side.transport());
        side
    }

    fn second(backend: Backend, case: Case, listen: &str) -> Self {
        // Whatever a transport prints must not be taken for our lines.
        let ours = rustix::io::fcntl_dupfd_cloexec(std::io::stdout(), 0).unwrap();
        rustix::stdio::dup2_stdout(std::io::stderr()).unwrap();
        let pipes =
            (Box::new(std::io::stdin().lock()) as _, Box::new(std::fs::File::from(ours)) as _);
        let device = accelerator(&backend, true);
        let worker = builder(&backend, &case, &*device, "second").listen(listen).start().unwrap();
        let (life, address) =
            (std::env::var(LIFE).unwrap().parse().unwrap(), worker.address().to_owned());
        let mut side =
            Self { worker, device, peer: "first", life, backend, case, pipes, second: None };
        side.send_line(&address);
        side
    }

    fn spawn(&mut self, listen: &str) -> String {
        let mut command = this_program(&self.case, true);
        command.env(LISTEN, listen).env(LIFE, self.life.to_string());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        self.pipes = (
            Box::new(BufReader::new(process.stdout.take().unwrap())),
            Box::new(process.stdin.take().unwrap()),
        );
        let second = self.second.insert(Second { process, address: String::new(), killed: false });
        self.pipes.0.read_line(&mut second.address).unwrap();
        second.address.pop().expect("the second process failed to start");
        second.address.clone()
    }

    pub(crate) fn send_line(&mut self, line: &str) {
        // If the other side is gone, the next `recv_line` says so.
        let _ = writeln!(self.pipes.1, "{line}").and_then(|()| self.pipes.1.flush());
    }

    #[track_caller]
    pub(crate) fn recv_line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.pipes.0.read_line(&mut line).unwrap() > 0, "the other process has ended");
        line.trim_end().to_owned()
    }

    /// Waits until both sides have come to this point.
    #[track_caller]
    pub(crate) fn barrier(&mut self, point: &str) {
        self.send_line(point);
        assert_eq!(self.recv_line(), point);
    }

    /// For a second process that is to be killed: waits for that.
    pub(crate) fn await_death(&mut self) {
        panic!("heard {:?} while waiting to be killed", self.recv_line());
    }

    fn started(&self) -> &Second {
        self.second.as_ref().expect("only the first side starts a process")
    }

    pub(crate) fn second_id(&self) -> u32 {
        self.started().process.id()
    }

    pub(crate) fn second_address(&self) -> &str {
        &self.started().address
    }

    /// Runs `script` on both hosts of a case with two, and returns what it prints.
    #[track_caller]
    pub(crate) fn at_both_ends(&self, script: &str) -> String {
        veth::run(std::process::id(), script) + &veth::run(self.second_id(), script)
    }

    fn signal(&mut self, signal: Signal, awaited: WaitIdOptions) {
        let pid = Pid::from_child(&self.started().process);
        rustix::process::kill_process(pid, signal).unwrap();
        rustix::process::waitid(WaitId::Pid(pid), awaited | WaitIdOptions::NOWAIT).unwrap();
    }

    pub(crate) fn kill(&mut self) {
        self.signal(Signal::KILL, WaitIdOptions::EXITED);
        self.second.iter_mut().for_each(|second| second.killed = true);
    }

    pub(crate) fn stop(&mut self) {
        self.signal(Signal::STOP, WaitIdOptions::STOPPED);
    }

    pub(crate) fn resume(&mut self) {
        self.signal(Signal::CONT, WaitIdOptions::CONTINUED);
    }

    /// Kills the second process, and starts another with its name and port.
    pub(crate) fn restart(&mut self) {
        let address = self.second.take().unwrap().address.clone();
        self.life += 1;
        self.spawn(&address);
    }

    pub(crate) fn silence_limit(&self) -> Duration {
        let mut settings = Settings::default();
        self.case.tune(&self.backend, &mut settings);
        settings.silence_limit
    }

    pub(crate) fn transport(&self) -> &str {
        &self.backend.transport
    }

    pub(crate) fn builder(&self, name: &str) -> Builder {
        builder(&self.backend, &self.case, &*self.device, name)
    }

    pub(crate) fn device_route(&self) -> DeviceRoute {
        self.backend.device_route
    }

    /// One more worker on this backend, in this process, that knows this side's.
    pub(crate) fn extra_worker(&self, name: &str) -> Worker {
        let worker = self.builder(name).start().unwrap();
        worker.add_peer(self.worker.name(), self.worker.address()).unwrap();
        worker
    }

    /// `full`, scaled down for a slow backend, but no less than `least`.
    pub(crate) fn scaled(&self, full: usize, least: usize) -> usize {
        least.max(full / self.backend.shrink)
    }

    /// `full` bytes, scaled down for a slow backend, but too many for the kit to stream.
    pub(crate) fn bulk(&self, full: usize) -> usize {
        self.scaled(full, 256 << 10)
    }

    /// A size in bytes that takes the bulk path in several chunks.
    pub(crate) fn large(&self) -> usize {
        self.bulk(10 << 20)
    }

    /// A size in bytes whose transfer is long enough to interfere with.
    pub(crate) fn long(&self) -> usize {
        self.scaled(256 << 20, 2 << 20)
    }
}
