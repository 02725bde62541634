//! Making a link: two UCX workers on each side, proved by a token and a real transfer.
//!
//! Workers are not shared between peers. Destroying one is the only sure way to stop what UCX has
//! begun, and a peer that dies while writing to a shared-memory queue blocks that queue for good.

use std::{
    future::poll_fn,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::{runtime::Handle, time::timeout};
use transport_core::{
    Code, DType, Error, Region, Result, Tensor, random,
    transport::{Exposure, Link, MemoryManager, Pairing, blocking},
};

use crate::{
    bulk::{Bulk, Protocols},
    confine::{Listeners, Scope, close_on_exec, close_wakeups_on_exec, namespace_id},
    frames::Frames,
    installation::{Installation, list, unusable},
    restriction, settings,
    shared_worker::SharedWorker,
    ucp::{Context, Lane, Resource, Role, Worker},
};

/// Large enough that UCX moves it as it will move tensors.
const TRIAL_BYTES: usize = 64 << 10;

/// Opening devices may take much longer than this. Reaching the peer should not, and the next
/// transport is waiting.
const TRIAL_LIMIT: Duration = Duration::from_secs(3);

type Token = [u8; 16];

#[derive(Serialize, Deserialize)]
struct Hello {
    namespace_id: Option<(String, u64)>,
    only_reads: bool,
    token: Token,
}

struct End {
    shared_worker: SharedWorker,
    address: Vec<u8>,
    listeners: Listeners,
}

pub(crate) async fn connect(
    installation: Arc<Installation>,
    pairing: &mut Pairing<'_>,
) -> Result<Arc<dyn Link>> {
    let (runtime, spin) = (pairing.bulk_runtime().clone(), pairing.settings().spin);
    let started = Instant::now();
    let (namespace_id, only_reads) = (namespace_id(), settings::only_reads());
    let ours = Hello { namespace_id, only_reads, token: random()? };
    let theirs = pairing.exchange_message(&ours).await?;
    let near = ours.namespace_id.is_some() && ours.namespace_id == theirs.namespace_id;
    if installation.is_restricted && !near {
        restriction::check_fabric()?;
    }
    let (scope, closer) = (Scope::new(pairing.local_addr().ip(), near)?, runtime.clone());
    let opening = installation.clone();
    let registrar = blocking(&runtime, move || opening.registrar(&scope)).await?;
    // Workers listen for anybody, so neither side has any while the other still opens its devices.
    pairing.exchange(&[]).await?;
    let context = registrar.context().clone();
    let (frames, bulk) = blocking(&runtime, move || {
        let frames = End::open(&context, Role::Frames, &closer)?;
        let bulk = End::open(&context, Role::Bulk, &closer)?;
        Ok((frames, bulk))
    })
    .await?;

    let addresses = pairing.exchange_message(&[frames.address, bulk.address]).await?;
    let (frames_worker, bulk_worker) = (frames.shared_worker, bulk.shared_worker);
    let (frames_worker, bulk_worker, lanes) = blocking(&runtime, move || {
        let unreachable = |error| installation.explain(unusable(error));
        frames_worker.lock()?.connect(&addresses[0]).map_err(unreachable)?;
        let lanes = bulk_worker.lock()?.connect(&addresses[1]).map_err(unreachable)?;
        Ok((frames_worker, bulk_worker, lanes))
    })
    .await?;
    // A side that cannot reach the other says why, where that one would only wait.
    pairing.exchange(&[]).await?;

    let fenced = ours.only_reads && theirs.only_reads;
    let reads = fenced && lanes.iter().any(|lane| lane.reads) && !Lane::any_over_tcp(&lanes);
    // A handle pins its memory on every fabric of the context, whichever lanes the link has.
    let context = registrar.context();
    let pins = lanes.iter().any(|it| it.resource.is_fabric())
        || context.needs_handles() && context.resources()?.iter().any(Resource::is_fabric);
    let registrar = pins.then_some(registrar);
    let memory =
        Arc::new(Bulk::start(registrar, bulk_worker, Protocols { fenced, reads }, spin, &runtime));
    let link = Frames::start(frames_worker, memory.clone(), describe(&lanes, fenced));
    let (tokens, opened) = ([ours.token, theirs.token], started.elapsed());
    let trial = Trial::expose(&memory, pairing).await?;
    let tried = async { tokio::try_join!(try_frames(&link, tokens), trial.run(&memory, tokens)) };
    // A peer whose own trial has failed answers nothing more.
    let tried = async {
        tokio::select! {
            biased;
            tried = tried => tried,
            error = pairing.failure() => Err(error),
        }
    };
    timeout(TRIAL_LIMIT, tried).await.map_err(|_| {
        Error::unavailable(format!("UCX did not reach the peer ({})", link.detail()))
            .with_remedy("check the fabric and the firewall, or choose others with UCX_TLS")
    })??;
    let mut listeners =
        Vec::from_iter(frames.listeners.addresses().chain(bulk.listeners.addresses()));
    let their_listeners = pairing.exchange_message(&listeners).await?;
    frames.listeners.seal()?;
    bulk.listeners.seal()?;
    if !listeners.is_empty() {
        listeners.extend(their_listeners);
        blocking(&runtime, move || close_on_exec(&listeners)).await?;
    }
    tracing::debug!(target: "tensorlane", ?opened, proved = ?started.elapsed(), "UCX connected");
    Ok(Arc::new(link))
}

impl End {
    fn open(context: &Arc<Context>, role: Role, closer: &Handle) -> Result<Self> {
        let create = || close_wakeups_on_exec(|| Worker::new(context.clone(), role));
        let (worker, address, listeners) =
            match context.resources()?.iter().any(|it| it.transport == "tcp") {
                true => Listeners::of(create)?,
                false => create().map(|(worker, address)| (worker, address, Listeners::none()))?,
            };
        Ok(Self { shared_worker: SharedWorker::new(worker, closer.clone())?, address, listeners })
    }
}

fn wrong_peer() -> Error {
    Error::new(Code::Unauthenticated, "UCX reached something other than the peer")
}

async fn try_frames(link: &Frames, [ours, theirs]: [Token; 2]) -> Result<()> {
    poll_fn(|cx| link.poll_send(cx, &ours)).await?;
    let mut received = Token::default();
    poll_fn(|cx| link.poll_recv(cx, &mut received)).await?;
    if received == theirs { Ok(()) } else { Err(wrong_peer()) }
}

/// A transfer each way. UCX may choose a protocol that then fails, as cross-memory attach does
/// where the kernel denies it.
struct Trial {
    dst: Tensor,
    exposure: Box<dyn Exposure>,
    their_descriptor: Vec<u8>,
}

impl Trial {
    async fn expose(bulk: &Bulk, pairing: &mut Pairing<'_>) -> Result<Self> {
        let dst = Tensor::zeros(DType::U8, &[TRIAL_BYTES])?;
        let exposure = bulk.expose(Region::destination(&dst)?).await?;
        let their_descriptor = pairing.exchange(exposure.descriptor()).await?;
        Ok(Self { dst, exposure, their_descriptor })
    }

    async fn run(mut self, bulk: &Bulk, tokens: [Token; 2]) -> Result<()> {
        let [ours, theirs] = tokens.map(|token| token.repeat(TRIAL_BYTES / token.len()));
        let src = Region::source(Tensor::from_vec(&[TRIAL_BYTES], ours)?)?;
        let push = bulk.push(&self.their_descriptor, 0, src, false);
        tokio::try_join!(push, self.exposure.filled()).map_err(|error| {
            error.context("a trial transfer failed").with_remedy(
                "leave the failing transport out of UCX_TLS; between containers that is often `^cma`",
            )
        })?;
        if self.dst.to_vec::<u8>()? == theirs { Ok(()) } else { Err(wrong_peer()) }
    }
}

fn describe(lanes: &[Lane], fenced: bool) -> String {
    let those = |wanted: fn(&Lane) -> bool| {
        list(lanes.iter().filter(|lane| wanted(lane)).map(|lane| &lane.resource))
    };
    let bulk = match (lanes.iter().any(|lane| lane.reads), fenced) {
        (true, true) if Lane::any_over_tcp(lanes) => "bulk from host memory in messages too".into(),
        (true, true) => format!("zero-copy reads over {}", those(|lane| lane.reads)),
        (true, false) => "bulk in messages too, as UCX_RNDV_SCHEME lets senders write".into(),
        (false, _) => "bulk in messages too".into(),
    };
    format!("messages over {}; {bulk}", those(|lane| lane.carries_messages))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hello_keeps_its_bytes_on_the_wire() {
        let hello = Hello { namespace_id: Some(("h".into(), 5)), only_reads: true, token: [7; 16] };
        assert_eq!(
            postcard::to_stdvec(&hello).unwrap(),
            [&[1, 1, b'h', 5, 1][..], &[7; 16]].concat()
        );
    }
}
