//! `pull`.

use std::{
    net::{SocketAddr, ToSocketAddrs, UdpSocket},
    path::PathBuf,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use clap::Args;
use indicatif::{DecimalBytes, ProgressBar};
use tensorlane::{Code, DeviceId, Error, Result, Worker, block_on, weights::broadcast::Download};

use super::{
    Failure,
    files::{Destination, Listing},
    options::{self, Options},
    progress,
    report::print_line,
    serve::{self, SERVER},
};

const REDRAW: Duration = Duration::from_millis(100);
/// How often the new files that are whole get their names.
const COMMIT: Duration = Duration::from_millis(100);
/// The characters of a name that the bar has room for.
const NAME_WIDTH: usize = 28;

#[derive(Args)]
pub(super) struct Pull {
    /// The address that `serve` printed
    #[arg(value_name = "ADDR")]
    address: String,
    /// The folder to fill. For one file, its path or a folder that exists
    #[arg(value_name = "DEST")]
    destination: PathBuf,
    /// HOST:PORT where other pulls take from this one [default: any port, on the address that leads to ADDR]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Take from the server alone, and serve no other pull
    #[arg(long, conflicts_with = "listen")]
    no_relay: bool,
}

impl Pull {
    pub(super) fn run(self, options: &Options) -> Result<(), Failure> {
        // SAFETY: no handler is installed. A file past `ulimit -f` then fails its write, by name.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        let (worker, download, listing) = self.open(options, options.encrypt)?;
        let pulled = self.pull(&worker, &download, listing, options);
        close(&worker, download);
        Ok(pulled.map_err(|error| match (error.code(), error.remedy()) {
            (Code::Unavailable | Code::DeadlineExceeded, None) => {
                error.with_remedy("pull again, which resumes")
            }
            _ => error,
        })?)
    }

    fn open(
        &self,
        options: &Options,
        encrypt: bool,
    ) -> Result<(Worker, Download, Listing), Failure> {
        let name = options::unique("pull")?;
        let start = |listen: Option<&str>| {
            let builder = options.builder(&name).encrypt(encrypt);
            let builder = builder.settings(|it| it.max_receive_bytes = Listing::MAX_ENCODED + 4096);
            options.start(listen.into_iter().fold(builder, |it, address| it.listen(address)))
        };
        let worker = match (&self.listen, self.no_relay) {
            // That is refused without a secret, and the server then says whether it needs one.
            (None, false) => start(way_to(&self.address).as_deref()).or_else(|_| start(None)),
            (listen, _) => start(listen.as_deref()),
        }?;
        let server = options::connect(&worker, &self.address)?;
        if server.job() != SERVER {
            let message = format!("{} is {server}, not a `tensorlane serve`", self.address);
            return Err(Error::new(Code::FailedPrecondition, message).into());
        }
        let (download, description) = Download::open(&worker, &server, !self.no_relay).wait()?;
        let listing = Listing::decode(&description).map_err(|error| error.with_peer(&server))?;
        if listing.encrypts && !encrypt {
            // Or the files would go from relay to relay in the clear.
            close(&worker, download);
            return self.open(options, true);
        }
        Ok((worker, download, listing))
    }

    fn pull(
        &self,
        worker: &Worker,
        download: &Download,
        listing: Listing,
        options: &Options,
    ) -> Result<()> {
        let (files, bytes, began) = (listing.file_count(), listing.bytes(), Instant::now());
        let transport = block_on(worker.route(SERVER, &DeviceId::CPU, &DeviceId::CPU))?.transport;
        download.check().wait()?;
        let destination = Arc::new(Destination::prepare(&self.destination, listing)?);
        let bar = progress::bar(bytes);
        fill(download, &destination, &bar)?;
        download.check().wait()?;
        bar.set_message("saving");
        destination.commit_all()?;
        drop(bar);

        let (counters, seconds) = (download.counters(), began.elapsed().as_secs_f64());
        let (relayed, skipped) = (counters.from_relays, counters.saved);
        let (path, moved) =
            (self.destination.display().to_string(), counters.from_trainers + relayed);
        if options.json {
            return print_line(serde_json::json!({
                "path": path, "files": files, "bytes": bytes, "moved": moved, "relayed": relayed,
                "skipped": skipped, "seconds": seconds, "transport": transport,
            }));
        }
        let rate = moved as f64 / seconds / 1e9;
        let part = |bytes, what| (bytes > 0).then(|| format!("; {} {what}", DecimalBytes(bytes)));
        let parts = [part(relayed, "came from other pulls"), part(skipped, "were here already")];
        print_line(format_args!(
            "pulled {path}: {}, {} moved in {seconds:.2} s ({rate:.2} GB/s) over {transport}{}",
            serve::files(files),
            DecimalBytes(moved),
            String::from_iter(parts.into_iter().flatten()),
        ))
    }
}

/// Lets other pulls finish what they take from this one.
fn close(worker: &Worker, download: Download) {
    let _ = download.close().wait();
    let _ = block_on(worker.close(None));
}

/// Any port on the address of this host from which `server` is reached. No packet is sent.
fn way_to(server: &str) -> Option<String> {
    let mut from = server.to_socket_addrs().ok()?.find_map(|to| {
        let any = if let SocketAddr::V4(_) = to { "0.0.0.0:0" } else { "[::]:0" };
        let socket = UdpSocket::bind(any).ok()?;
        socket.connect(to).and_then(|()| socket.local_addr()).ok()
    })?;
    from.set_port(0);
    Some(from.to_string())
}

/// Brings every chunk, and meanwhile shows how far that is, and commits new files.
fn fill(download: &Download, destination: &Arc<Destination>, bar: &ProgressBar) -> Result<()> {
    let redraw = || {
        let counters = download.counters();
        bar.set_position(counters.from_trainers + counters.from_relays + counters.saved);
        let name = destination.latest().and_then(|it| it.file_name()).unwrap_or_default();
        let name = name.to_string_lossy().escape_debug().take(NAME_WIDTH).collect::<String>();
        bar.set_message(format!("{name:NAME_WIDTH$}"));
    };
    std::thread::scope(|scope| {
        let every = |period, work: Box<dyn Fn() + Send>| {
            let (running, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(period) == Err(mpsc::RecvTimeoutError::Timeout) {
                    work();
                }
            });
            running
        };
        let _redrawing = every(REDRAW, Box::new(redraw));
        let _committing = every(COMMIT, Box::new(|| _ = destination.commit_new()));
        let filled = download.fill(destination.clone()).wait();
        redraw();
        filled
    })
}
