//! Synchronous training with a parameter server: `cargo run --example parameter_server`.
//!
//! In each step the server publishes the weights, every trainer fetches them and sends back a
//! gradient, and the server applies their mean. The workers are tasks here, and would be the same
//! in processes of their own.
//!
//! Only the setup knows `Worker`. The work of a step is written against `RemoteRendezvous`.

use std::time::Duration;

use tensorlane::{DType, Key, RecvOptions, RemoteRendezvous, Result, Select, Tensor, WorkerName};

const TRAINERS: usize = 3;
const STEPS: u64 = 40;
const LEARNING_RATE: f32 = 0.5;
/// How long a worker waits for another before it fails the step.
const TIMEOUT: Duration = Duration::from_secs(60);
/// What the model has to find. Each trainer has one example of it.
const TRUTH: [f32; 3] = [2.0, -1.0, 0.5];
const EXAMPLES: [[f32; 3]; TRAINERS] = [[2.0, 0.0, 0.5], [0.0, 2.0, -0.5], [0.5, 0.5, 2.0]];

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The server's part of one step.
async fn serve(step: &dyn RemoteRendezvous, weights: &Tensor) -> Result<()> {
    let publication = step.publish("weights", weights.into())?;
    let mut gradients = Vec::new();
    for _ in 0..TRAINERS {
        let (_trainer, gradient) =
            step.recv_any("gradient", RecvOptions::new().timeout(TIMEOUT)).await?;
        gradients.push(gradient.into_tensor()?.to_vec::<f32>()?);
    }
    // The weights may change only once no reader can see them.
    publication.withdraw(Some(TIMEOUT)).await?;
    for (at, weight) in weights.write::<f32>()?.iter_mut().enumerate() {
        let sum: f32 = gradients.iter().map(|gradient| gradient[at]).sum();
        *weight -= LEARNING_RATE * sum / TRAINERS as f32;
    }
    Ok(())
}

/// A trainer's part of one step.
async fn train(step: &dyn RemoteRendezvous, weights: &Tensor, example: [f32; 3]) -> Result<()> {
    let server = WorkerName::new("server", 0, 0)?;
    // This waits until the server has published the step.
    let options = RecvOptions::new().out(weights).timeout(TIMEOUT);
    step.fetch_with(&server, "weights", Select::All, options).await?;
    let error = dot(&weights.read()?, &example) - dot(&TRUTH, &example);
    let gradient = Tensor::from_vec(&[3], example.map(|input| error * input).to_vec())?;
    let key = Key::between(step.worker_name()?, server, "gradient")?;
    step.send_timeout(&key, gradient.into(), TIMEOUT)?.await
}

/// Frees a step that has succeeded. A failure is passed on to the peers that wait for this worker.
fn finish(step: &dyn RemoteRendezvous, outcome: Result<()>) -> Result<()> {
    match outcome {
        Ok(()) => step.end_step(),
        Err(error) => step.abort(error.clone()).and(Err(error)),
    }
}

async fn run_trainer(task: usize, server_address: String) -> Result<()> {
    let trainer = tensorlane::worker(format!("trainer:{task}")).start()?;
    trainer.add_peer("server", &server_address)?;
    let weights = Tensor::zeros(DType::F32, &[3])?;
    for number in 1..=STEPS {
        let step = trainer.rendezvous(number);
        finish(&*step, train(&*step, &weights, EXAMPLES[task]).await)?;
    }
    trainer.close(None).await
}

#[tokio::main]
async fn main() -> Result<()> {
    let server = tensorlane::worker("server").start()?;
    let trainers: Vec<_> = (0..TRAINERS)
        .map(|task| tokio::spawn(run_trainer(task, server.address().into())))
        .collect();
    let weights = Tensor::zeros(DType::F32, &[3])?;
    for number in 1..=STEPS {
        let step = server.rendezvous(number);
        finish(&*step, serve(&*step, &weights).await)?;
    }
    let weights = weights.to_vec::<f32>()?;
    for trainer in trainers {
        trainer.await.expect("a trainer panicked")?;
    }
    println!("weights after {STEPS} steps: {weights:.3?}");
    assert!(weights.iter().zip(TRUTH).all(|(found, truth)| (found - truth).abs() < 1e-3));
    server.close(None).await
}

#[test]
fn the_weights_converge() -> Result<()> {
    main()
}
