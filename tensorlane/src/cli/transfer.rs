//! `send` and `recv`.
//!
//! The file goes as its header and then its data, in pieces through a few reused buffers, so memory
//! does not grow with it and the copy is the same to the byte. Either side reports a failure by
//! aborting the step, and the sender is done only once the receiver has saved the file.

use std::{
    collections::VecDeque,
    path::PathBuf,
    time::{Duration, Instant},
};

use clap::Args;
use indicatif::ProgressBar;
use tensorlane::{
    Code, DType, Delivery, DeviceId, Error, Result, Tensor, Value, Worker, WorkerName, block_on,
};

use super::{
    Failure,
    model::{Header, Model},
    options::{self, Options},
    output::Output,
    progress,
    report::print_line,
};

const STEP: u64 = 1;
const RECEIVER: &str = "recv";
const PIECE: u64 = 8 << 20;
const PIECES_IN_FLIGHT: usize = 4;

#[derive(Args)]
pub(super) struct Send {
    /// The safetensors file
    file: PathBuf,
    /// The address that `recv` printed
    #[arg(long, value_name = "ADDR")]
    to: String,
}

#[derive(Args)]
pub(super) struct Recv {
    /// Where to save it
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// HOST:PORT; beyond loopback it needs a secret
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    listen: String,
}

/// The name and the length of each piece. Having names of their own lets them overlap.
fn pieces(header: &Header) -> impl Iterator<Item = (String, usize)> + use<> {
    let len = header.data_len;
    (0..len)
        .step_by(PIECE as usize)
        .map(move |at| (format!("bytes from {at}"), PIECE.min(len - at) as usize))
}

/// `spare` if it has this length, and otherwise a new buffer.
fn buffer(
    spare: Option<Tensor>,
    len: usize,
    create: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    spare.filter(|spare| spare.nbytes() == len).map_or_else(create, Ok)
}

impl Send {
    pub(super) fn run(self, options: &Options) -> Result<(), Failure> {
        let worker = options.start(options.builder(&options::unique("send")?))?.in_step(STEP);
        let mut model = Model::open(&self.file)?;
        let peer = options::connect(&worker, &self.to)?;
        let sent = match peer.job() {
            RECEIVER => send(&worker, &peer, &mut model),
            _ => Err(Error::new(
                Code::FailedPrecondition,
                format!("{} is {peer}, not a `tensorlane recv`", self.to),
            )),
        };
        Ok(finish(&worker, sent)?.print("sent", &self.file, options)?)
    }
}

fn send(worker: &Worker, peer: &WorkerName, model: &mut Model) -> Result<Progress> {
    // Posted first, so that it gets the receiver's error if the step is aborted.
    let saved = worker.recv(peer, "saved").start()?;
    let progress = Progress::start(worker, peer, &model.header)?;
    let header = model.header.bytes.clone();
    worker.send(peer, "header", Tensor::from_vec(&[header.len()], header)?)?.wait()?;
    let mut in_flight = VecDeque::<(Delivery, Tensor)>::new();
    let wait_for = |(delivery, piece): (Delivery, Tensor)| {
        delivery.wait().inspect(|()| progress.bar.inc(piece.nbytes() as u64)).map(|()| piece)
    };
    let mut send_pieces = || {
        for (name, len) in pieces(&model.header) {
            let oldest =
                if in_flight.len() == PIECES_IN_FLIGHT { in_flight.pop_front() } else { None };
            let piece = buffer(oldest.map(wait_for).transpose()?, len, || {
                worker.empty(DType::U8, &[len], &DeviceId::CPU)
            })?;
            model.read(&mut piece.write()?)?;
            in_flight.push_back((worker.send(peer, &name, &piece)?, piece));
        }
        model.finish()?;
        in_flight.drain(..).try_for_each(|oldest| wait_for(oldest).map(drop))?;
        worker.send(peer, "end", Value::Dead).map(drop)
    };
    match send_pieces() {
        Err(error) if !saved.is_done() => Err(error),
        _ => saved.wait().map(|_| progress),
    }
}

impl Recv {
    pub(super) fn run(self, options: &Options) -> Result<(), Failure> {
        let worker = options.start(options.builder(RECEIVER).listen(&self.listen))?.in_step(STEP);
        let output = Output::create(&self.output)?;
        print_line(format_args!("listening on {}", worker.address()))?;
        Ok(finish(&worker, receive(&worker, output))?.print("received", &self.output, options)?)
    }
}

fn receive(worker: &Worker, mut output: Output) -> Result<Progress> {
    let (peer, header) = worker.recv_any("header").wait()?;
    let header = Header::read(&*header.into_tensor()?.read::<u8>()?)?;
    let progress = Progress::start(worker, &peer, &header)?;
    output.reserve(header.file_len())?;
    output.write(&header.bytes)?;
    let (mut pieces, mut in_flight, mut spare) = (pieces(&header), VecDeque::new(), None);
    loop {
        for (name, len) in pieces.by_ref().take(PIECES_IN_FLIGHT - in_flight.len()) {
            let piece = buffer(spare.take(), len, || Tensor::zeros(DType::U8, &[len]))?;
            in_flight.push_back(worker.recv(&peer, &name).out(piece).start()?);
        }
        let Some(oldest) = in_flight.pop_front() else { break };
        let piece = spare.insert(oldest.wait()?.into_tensor()?);
        output.write(&piece.read()?)?;
        progress.bar.inc(piece.nbytes() as u64);
    }
    worker.recv(&peer, "end").wait()?;
    output.commit()?;
    // The file is saved, whether or not the sender is still there to be told.
    let _ = worker.send(&peer, "saved", Value::Dead);
    Ok(progress)
}

/// Tells the peer of a failure, and closes.
fn finish(worker: &Worker, outcome: Result<Progress>) -> Result<Progress> {
    let outcome = outcome.map(|progress| Progress { took: progress.started.elapsed(), ..progress });
    if let Err(error) = &outcome {
        worker.abort(STEP, error.clone().context(format_args!("{} failed", worker.name())))?;
    }
    let _ = block_on(worker.close(None));
    outcome
}

struct Progress {
    bar: ProgressBar,
    transport: String,
    tensors: usize,
    bytes: u64,
    started: Instant,
    took: Duration,
}

impl Progress {
    fn start(worker: &Worker, peer: &WorkerName, header: &Header) -> Result<Self> {
        let transport = block_on(worker.route(peer, &DeviceId::CPU, &DeviceId::CPU))?.transport;
        let bar = progress::bar(header.data_len).with_message(transport.clone());
        let (tensors, bytes) = (header.tensors.len(), header.file_len());
        Ok(Self { bar, transport, tensors, bytes, started: Instant::now(), took: Duration::ZERO })
    }

    fn print(self, verb: &str, file: &std::path::Path, options: &Options) -> Result<()> {
        let Self { bar, transport, tensors, bytes, took, .. } = self;
        bar.finish_and_clear();
        let (file, seconds) = (file.display().to_string(), took.as_secs_f64());
        if options.json {
            return print_line(serde_json::json!({
                "file": file, "tensors": tensors, "bytes": bytes, "seconds": seconds, "transport": transport,
            }));
        }
        let (size, rate) = (indicatif::DecimalBytes(bytes), bytes as f64 / seconds / 1e9);
        print_line(format_args!(
            "{verb} {file}: {tensors} tensors, {size} in {seconds:.2} s ({rate:.2} GB/s) over {transport}"
        ))
    }
}
