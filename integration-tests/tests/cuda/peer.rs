//! A receiver in a process of its own, which does as it is told line by line.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStderr, ChildStdin, Command, Stdio},
};

use integration_tests::{Accelerator, cuda::Gpu};
use rustix::process::{Resource, getrlimit, setrlimit};
use tensorlane::{Tensor, Value, Worker, block_on};

use crate::{Driver, GPU, hold};

const IS_PEER: &str = "TENSORLANE_TEST_CUDA_PEER";

pub(crate) fn start(name: &str) -> Worker {
    tensorlane::worker(name).transports(["shm"]).start().unwrap()
}

pub(crate) fn digest(host: &Tensor) -> String {
    use std::hash::{DefaultHasher, Hasher};
    let mut hasher = DefaultHasher::new();
    hasher.write(&host.to_vec::<u8>().unwrap());
    format!("{} bytes, {:x}", host.nbytes(), hasher.finish())
}

/// Lets this process open only so many more files, until the result drops.
pub(crate) fn limit_files(more: u64) -> impl Drop {
    struct Restore(rustix::process::Rlimit);
    impl Drop for Restore {
        fn drop(&mut self) {
            setrlimit(Resource::Nofile, self.0).unwrap();
        }
    }
    let (before, open) = (getrlimit(Resource::Nofile), std::fs::read_dir("/proc/self/fd").unwrap());
    let current = Some(open.count() as u64 + more);
    setrlimit(Resource::Nofile, rustix::process::Rlimit { current, ..before }).unwrap();
    Restore(before)
}

/// Not a test: the peer's program.
#[test]
#[ignore = "it is the child process of other tests"]
fn serve() {
    if std::env::var_os(IS_PEER).is_none() {
        return eprintln!("skipped: only other tests run it");
    }
    let driver = Driver::new();
    let (gpu, worker, mut busy, mut limits) = (Gpu::new(0), start("b"), None, Vec::new());
    // Nothing is freed here, since that would wait for a stream that is held.
    let (mut kept, host) = (Vec::new(), tensorlane::DeviceId::CPU);
    eprintln!("{}", worker.address());
    for line in std::io::stdin().lines() {
        let mut answer = String::new();
        match Vec::from_iter(line.unwrap().split(' '))[..] {
            ["receive"] => {
                let value = worker.recv("a", "k").device(GPU).wait().unwrap();
                worker.send("b", "down", &value).unwrap();
                let down = worker.recv("b", "down").device(host.clone()).wait().unwrap();
                answer = Vec::from_iter(down.tensors().map(digest)).join("; ");
                kept.push(value);
            }
            ["try", micros] => {
                let (out, limit) = (gpu.blank(crate::MIB), micros.parse().unwrap());
                let receive = worker.recv("a", "k").out(&out);
                let _ = receive.timeout(std::time::Duration::from_micros(limit)).wait();
            }
            // The child has this process's sockets, and lasts as long as its input.
            ["fork"] => {
                // SAFETY: the child makes only calls that are safe after a fork.
                unsafe {
                    if libc::fork() == 0 {
                        libc::close(2);
                        libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, -1);
                        libc::_exit(0);
                    }
                }
            }
            ["hold"] => busy = Some(hold(&gpu, gpu.stream(1))),
            ["release"] => drop(busy.take()),
            ["limit", more] => limits.push(limit_files(more.parse().unwrap())),
            ["get", name] => answer = driver.stand_in.get(name).to_string(),
            ["set", name, value] => driver.set(name, value.parse().unwrap()),
            _ => panic!("an unknown command"),
        }
        eprintln!("{answer}");
    }
    block_on(worker.close(None)).unwrap();
}

pub(crate) struct Peer {
    child: Child,
    answers: BufReader<ChildStderr>,
    input_after_kill: Option<ChildStdin>,
}

impl Peer {
    /// It is `b` to `worker`, which must be `a`.
    pub(crate) fn of(worker: &Worker) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "peer::serve", "--ignored", "--nocapture"]).env(IS_PEER, "1");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut this = Self {
            answers: BufReader::new(child.stderr.take().unwrap()),
            child,
            input_after_kill: None,
        };
        worker.add_peer("b", &this.answer()).unwrap();
        block_on(worker.route("b", &GPU, &GPU)).unwrap();
        this
    }

    fn answer(&mut self) -> String {
        let mut line = String::new();
        assert_ne!(self.answers.read_line(&mut line).unwrap(), 0, "the peer has ended");
        line.trim_end().to_owned()
    }

    fn ask(&mut self, command: &str) -> String {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
        self.answer()
    }

    #[track_caller]
    pub(crate) fn tell(&mut self, command: &str) {
        assert_eq!(self.ask(command), "");
    }

    /// One of its stand-in's values.
    pub(crate) fn get(&mut self, name: &str) -> i64 {
        self.ask(&format!("get {name}")).parse().unwrap()
    }

    /// Sends it `value`, which must arrive on its GPU with the bytes of `expected`. It gives the
    /// reason if that was staged.
    #[track_caller]
    pub(crate) fn receive(
        &mut self,
        worker: &Worker,
        value: impl Into<Value>,
        expected: impl Into<Value>,
    ) -> Option<String> {
        let staged = || worker.stats().iter().map(|it| it.counters.staging_copies).sum::<u64>();
        let (before, delivery) = (staged(), worker.send("b", "k", value).unwrap());
        let expected = Vec::from_iter(expected.into().tensors().map(digest)).join("; ");
        assert_eq!(self.ask("receive"), expected);
        delivery.wait().unwrap();
        let reason = block_on(worker.route("b", &GPU, &GPU)).unwrap().staging_reason;
        assert_eq!(reason.is_some(), staged() > before, "{reason:?}");
        reason.map(|it| it.to_string())
    }

    pub(crate) fn kill(&mut self) {
        // Waiting would close its input.
        self.input_after_kill = self.child.stdin.take();
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

/// It must end well, having given everything back to its driver.
impl Drop for Peer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = self.child.kill();
        }
        let was_killed = self.child.stdin.take().is_none();
        let (said, status) = (std::io::read_to_string(&mut self.answers), self.child.wait());
        if std::thread::panicking() {
            return eprintln!("the peer said: {said:?}");
        }
        assert!(was_killed || status.unwrap().success(), "{said:?}");
    }
}
