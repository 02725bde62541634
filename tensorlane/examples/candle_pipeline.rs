//! A small candle model as two pipeline stages in two processes:
//! `cargo run --example candle_pipeline --features candle`.
//!
//! The first process starts the second, and hands it the weights of the later layers. Then
//! microbatches of tokens go through both, and the logits come back. They are checked against the
//! whole model in one process. No tensor is copied on its way between candle and tensorlane.

#![forbid(unsafe_code)]

use std::{env, process::Command, time::Duration};

use candle_core::{D, Device, Tensor};
use tensorlane::{Bundle, CandleExt, Receive, Value, Worker};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const VOCABULARY: usize = 96;
const HIDDEN: usize = 128;
/// The tokens in each microbatch. Shapes travel with the activations.
const MICROBATCHES: [usize; 4] = [1, 17, 200, 40];
const TIMEOUT: Duration = Duration::from_secs(60);
/// Set for the second process, to the address of the first.
const FIRST_STAGE: &str = "CANDLE_PIPELINE_FIRST_STAGE";

/// The weights of half of the model: a residual block, and the embedding before or the head after it.
struct Stage {
    up: Tensor,
    down: Tensor,
    vocabulary: Tensor,
}

impl Stage {
    fn random() -> Result<Self> {
        let matrix = |rows, columns| Tensor::randn(0f32, 0.1, (rows, columns), &Device::Cpu);
        let (up, down) = (matrix(HIDDEN, 2 * HIDDEN)?, matrix(2 * HIDDEN, HIDDEN)?);
        Ok(Self { up, down, vocabulary: matrix(VOCABULARY, HIDDEN)? })
    }

    fn block(&self, hidden: &Tensor) -> Result<Tensor> {
        let scale = (hidden.sqr()?.mean_keepdim(D::Minus1)? + 1e-6)?.sqrt()?;
        Ok((hidden
            + hidden.broadcast_div(&scale)?.matmul(&self.up)?.silu()?.matmul(&self.down)?)?)
    }

    fn tokens_to_hidden(&self, tokens: &Tensor) -> Result<Tensor> {
        self.block(&self.vocabulary.embedding(tokens)?)
    }

    fn hidden_to_logits(&self, hidden: &Tensor) -> Result<Tensor> {
        Ok(self.block(hidden)?.matmul(&self.vocabulary.t()?)?)
    }

    fn to_bundle(&self) -> Result<Bundle> {
        let [up, down, vocabulary] =
            [&self.up, &self.down, &self.vocabulary].map(tensorlane::Tensor::from_candle);
        Ok(Bundle::list([up?, down?, vocabulary?]))
    }

    fn from_bundle(bundle: Bundle) -> Result<Self> {
        let mut members = bundle.into_members().into_iter();
        let mut next = || to_candle(members.next().ok_or("a weight is missing")?);
        Ok(Self { up: next()?, down: next()?, vocabulary: next()? })
    }
}

/// A receive whose tensors candle can take over.
fn recv(worker: &Worker, peer: &str, name: &str) -> Receive {
    worker.recv(peer, name).in_vecs().timeout(TIMEOUT)
}

fn to_candle(value: Value) -> Result<Tensor> {
    Ok(value.into_tensor()?.into_candle()?)
}

fn first_stage(worker: &Worker) -> Result {
    // The second stage knows this worker's address, and so it speaks first.
    recv(worker, "stage:1", "ready").wait()?;
    let (first, second) = (Stage::random()?, Stage::random()?);
    worker.send("stage:1", "weights", second.to_bundle()?)?;

    let mut in_flight = Vec::new();
    for count in MICROBATCHES {
        let tokens = (0..count).map(|at| ((7 * at + count) % VOCABULARY) as u32);
        let tokens = Tensor::from_iter(tokens, &Device::Cpu)?;
        let hidden = first.tokens_to_hidden(&tokens)?;
        // This does not wait, so the second stage works on one microbatch while this starts the next.
        worker.send("stage:1", "hidden", tensorlane::Tensor::from_candle(&hidden)?)?;
        in_flight.push((tokens, recv(worker, "stage:1", "logits").start()?));
    }
    worker.send("stage:1", "hidden", Value::Dead)?;

    for (tokens, logits) in in_flight {
        let logits = to_candle(logits.wait()?)?;
        let expected = second.hidden_to_logits(&first.tokens_to_hidden(&tokens)?)?;
        let error = (&logits - expected)?.abs()?.sum_all()?.to_scalar::<f32>()?;
        println!("logits {:?} differ from those of one process by {error}", logits.dims());
        assert!(error < 1e-3);
    }
    Ok(())
}

fn second_stage(address: &str) -> Result {
    let worker = tensorlane::worker("stage:1").start()?;
    worker.add_peer("stage:0", address)?;
    worker.send("stage:0", "ready", Value::Dead)?;
    let stage = Stage::from_bundle(recv(&worker, "stage:0", "weights").wait()?.into_bundle()?)?;

    let mut next = recv(&worker, "stage:0", "hidden").start()?;
    while let Value::Tensor(hidden) = next.wait()? {
        // Posted before the work, so that the next microbatch arrives meanwhile.
        next = recv(&worker, "stage:0", "hidden").start()?;
        let logits = stage.hidden_to_logits(&hidden.into_candle()?)?;
        worker.send("stage:0", "logits", tensorlane::Tensor::from_candle(&logits)?)?;
    }
    Ok(tensorlane::block_on(worker.close(Some(TIMEOUT)))?)
}

fn main() -> Result {
    if let Ok(address) = env::var(FIRST_STAGE) {
        return second_stage(&address);
    }
    let worker = tensorlane::worker("stage:0").start()?;
    let mut second =
        Command::new(env::current_exe()?).env(FIRST_STAGE, worker.address()).spawn()?;
    // If this process fails, the other's receive does too, and it ends.
    first_stage(&worker)?;
    tensorlane::block_on(worker.close(Some(TIMEOUT)))?;
    if second.wait()?.success() { Ok(()) } else { Err("the second stage has failed".into()) }
}

#[test]
fn two_processes_give_the_logits_of_one() -> Result {
    main()
}
