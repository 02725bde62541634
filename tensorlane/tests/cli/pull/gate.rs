//! A proxy that counts what a server sends, and holds it up after so many bytes.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    path::Path,
    process::Child,
    sync::Arc,
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use super::pull;
use crate::command::Listener;

pub struct Gate {
    address: String,
    /// The bytes that have passed, and those that may.
    state: Arc<(Mutex<(usize, usize)>, Condvar)>,
}

impl Gate {
    pub fn new(server: &Listener, limit: usize) -> Self {
        let (listener, to) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.address.clone());
        let state = Arc::new((Mutex::new((0, limit)), Condvar::new()));
        let gate =
            Self { address: listener.local_addr().unwrap().to_string(), state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&to) else { return };
                let (up, state) =
                    ([&client, &server].map(|it| it.try_clone().unwrap()), state.clone());
                thread::spawn(move || forward(up, |_| ()));
                thread::spawn(move || {
                    forward([server, client], |len| {
                        let mut counts = state.0.lock();
                        state.1.wait_while(&mut counts, |(passed, limit)| passed >= limit);
                        counts.0 += len;
                        state.1.notify_all();
                    })
                });
            }
        });
        gate
    }

    /// A pull whose every byte passes here.
    pub fn pull(&self, to: &Path) -> std::process::Command {
        let mut pull = pull(&self.address, to);
        pull.args(["--transport", "tcp"]);
        pull
    }

    /// Starts such a pull, and returns once the gate has closed on it.
    pub fn hold(&self, to: &Path) -> Child {
        let (child, mut counts) = (self.pull(to).spawn().unwrap(), self.state.0.lock());
        let is_open = |(passed, limit): &mut (usize, usize)| passed < limit;
        assert!(
            !self.state.1.wait_while_for(&mut counts, is_open, Duration::from_secs(60)).timed_out()
        );
        child
    }

    pub fn open(&self) {
        self.state.0.lock().1 = usize::MAX;
        self.state.1.notify_all();
    }

    pub fn passed(&self) -> usize {
        self.state.0.lock().0
    }
}

fn forward([mut from, mut to]: [TcpStream; 2], mut before: impl FnMut(usize)) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    to.set_nodelay(true)?;
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        before(len);
        if to.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
    to.shutdown(Shutdown::Both)
}
