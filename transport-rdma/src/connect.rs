//! Making a link: agreeing on the mode and the rails, and proving that each rail works.
//!
//! Everything that opens a queue pair goes through the authenticated handshake, so there is no
//! listener and no connection manager. Verbs that make or connect things take milliseconds, which
//! the control thread cannot spare.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use transport_core::{
    Code, Error, Result,
    transport::{Direction, FirstError, Link, MemoryManager, Pairing, blocking},
};

use crate::{
    Fabric,
    bulk::{Bulk, MAX_WINDOWS},
    card::Card,
    closed,
    frames::{Frames, MAX_SLOTS},
    options::Number,
    pairing,
    pins::Pinner,
    ports::{self, MAX_RAILS},
    rail::Rail,
    verbs::{Path, Port, QueueId},
};

/// Under a locked-memory limit below this, a link takes a quarter of the memory for frames.
const LOW_MEMORY_LIMIT: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
struct Hello {
    /// Whether it pushes, if the user has said.
    pushes: Option<bool>,
    /// Whether anything of this side's can be pushed to: that takes windows, which the dma-buf of
    /// an accelerator cannot have.
    suits_push: bool,
    slots: usize,
    ports: Vec<Port>,
}

/// What is needed to make one rail.
struct Plan {
    card: Arc<Card>,
    path: Path,
    /// As for [`Rail::new`].
    sizes: [usize; 3],
    gigabits: u32,
    text: String,
}

/// Stops the task of a rail or of the frames when dropped, which destroys its queue pairs.
#[derive(Default)]
struct CloseOnDrop(FirstError);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.set(closed());
    }
}

struct RdmaLink {
    frames: Arc<Frames>,
    bulk: Arc<Bulk>,
    detail: String,
    _closers: Vec<CloseOnDrop>,
}

pub(crate) async fn connect(
    fabric: Arc<Fabric>,
    pairing: &mut Pairing<'_>,
) -> Result<Arc<dyn Link>> {
    let (runtime, ours) = (pairing.bulk_runtime().clone(), fabric.clone());
    let offered = blocking(&runtime, move || ports::offer(&ours.cards, &ours.options)).await?;
    let (cards, ports): (Vec<_>, Vec<_>) = offered.into_iter().unzip();
    let depth = fabric.options.get(Number::QueueDepth) as usize;
    let is_limit_low =
        fabric.registrar.locked_memory_limit().is_some_and(|limit| limit < LOW_MEMORY_LIMIT);
    let suits_push = pairing.devices().is_empty() && ports.iter().all(|port| port.has_windows);
    let pushes = fabric.options.mode.map(|mode| mode == Direction::Push);
    let ours = Hello {
        pushes,
        suits_push,
        slots: depth.min(if is_limit_low { MAX_SLOTS / 4 } else { MAX_SLOTS }),
        ports,
    };
    let theirs = pairing.exchange_message(&ours).await?;
    let direction = direction(&ours, &theirs)?;
    let plans = plans(&fabric, &cards, [&ours, &theirs], (direction, pairing.is_dialer()))?;

    let (mut plans, rails, mut closers): (Vec<_>, Vec<_>, Vec<_>) =
        connect_rails(pairing, plans, direction).await?.into_iter().collect();
    let detail = Vec::from_iter(plans.iter().map(|plan| plan.text.as_str())).join(" and ");
    let (Plan { card, path, .. }, slots) =
        (plans.swap_remove(0), ours.slots.min(theirs.slots).max(2));
    let (registrar, frames_path, closer) =
        (fabric.registrar.clone(), path.clone(), CloseOnDrop::default());
    let failure = closer.0.clone();
    closers.push(closer);
    let frames =
        blocking(&runtime, move || Frames::new(&card, &frames_path, slots, (&registrar, &failure)))
            .await;
    let frames = Arc::new(frames?);
    let (peer, unconnected) = (pairing.exchange_message(&frames.id()).await?, frames.clone());
    let failed = |cause| Error::io("cannot connect the queue pair", cause);
    blocking(&runtime, move || unconnected.connect(&path, peer).map_err(failed)).await?;
    tokio::spawn(frames.clone().watch());

    let cards = rails.iter().map(|rail: &Arc<Rail>| rail.card.clone()).collect();
    let (registrar, devices) = (fabric.registrar.clone(), pairing.devices().into());
    let bulk = Arc::new(Bulk {
        rails,
        pinner: Pinner { registrar, cards, devices, direction },
        windows: Arc::new(Semaphore::new(MAX_WINDOWS)),
        tickets: 0.into(),
    });
    let mode = if direction == Direction::Push { "push" } else { "pull" };
    Ok(Arc::new(RdmaLink {
        frames,
        bulk,
        detail: format!("{mode} over {detail}"),
        _closers: closers,
    }))
}

fn direction(ours: &Hello, theirs: &Hello) -> Result<Direction> {
    match (ours.pushes, theirs.pushes) {
        (Some(here), Some(there)) if here != there => {
            Err(Error::invalid("one side is set to pull and the other to push")
                .with_remedy("set the RDMA mode on one side only, or alike on both"))
        }
        (here, there) => Ok(match here.or(there).unwrap_or(ours.suits_push && theirs.suits_push) {
            true => Direction::Push,
            false => Direction::Pull,
        }),
    }
}

fn plans(
    fabric: &Fabric,
    cards: &[Arc<Card>],
    [ours, theirs]: [&Hello; 2],
    (direction, is_dialer): (Direction, bool),
) -> Result<Vec<Plan>> {
    let is_invalid =
        |port: &Port| port.gids.len() > 256 || port.max_message < 4096 || port.max_reads == 0;
    if theirs.ports.len() > MAX_RAILS || theirs.ports.iter().any(is_invalid) {
        return Err(Error::protocol("it offers RDMA ports that cannot be"));
    }
    let pairs = match is_dialer {
        true => pairing::pair(&ours.ports, &theirs.ports),
        false => {
            let pairs = pairing::pair(&theirs.ports, &ours.ports).into_iter();
            pairs.map(|([a, b], [x, y])| ([b, a], [y, x])).collect()
        }
    };
    let refuse = |why: &str| Error::new(Code::FailedPrecondition, why);
    if pairs.is_empty() {
        return Err(refuse(
            "no port here has the link layer, address family and partition of one at the peer",
        ));
    }
    let plan = |([here, there], gids): ([usize; 2], _)| {
        let (card, ends) = (&cards[here], [&ours.ports[here], &theirs.ports[there]]);
        let path = pairing::path(ends, gids, &fabric.options);
        let deepest = card.nic.attributes.max_qp_wr.min(card.nic.attributes.max_cqe / 4);
        let depth = (fabric.options.get(Number::QueueDepth) as i32).min(deepest);
        // What the port moves in 250 µs: enough to cover a round trip and a wake-up, and soon
        // drained after a cancel.
        let gigabits = ends[0].gigabits.min(ends[1].gigabits);
        let window = (gigabits as usize * 31_250).clamp(1 << 20, 16 << 20);
        let sizes = [depth as usize, window, ends[0].max_message.min(ends[1].max_message) as usize];
        let text = ports::describe(ends[0], &gids[0], path.mtu);
        let usable = direction == Direction::Pull || ends.iter().all(|port| port.has_windows);
        usable.then(|| Plan { card: card.clone(), path, sizes, gigabits, text })
    };
    let plans = Vec::from_iter(pairs.into_iter().filter_map(plan));
    if plans.is_empty() {
        let error = refuse("push needs type 2 memory windows on both sides");
        return Err(error.with_remedy("use the pull mode"));
    }
    Ok(plans)
}

/// The fastest of the rails that carry a message each way. Stripes are equal, so a slower one would
/// only hold them back.
async fn connect_rails(
    pairing: &mut Pairing<'_>,
    plans: Vec<Plan>,
    direction: Direction,
) -> Result<Vec<(Plan, Arc<Rail>, CloseOnDrop)>> {
    let runtime = pairing.bulk_runtime().clone();
    let link_limit = pairing.settings().link_limit();
    let ping_timeout = (link_limit / 8).min(Duration::from_secs(1));
    let closers = Vec::from_iter(plans.iter().map(|_| CloseOnDrop::default()));
    let make = plans.iter().zip(&closers).map(|(plan, CloseOnDrop(own))| {
        let (card, path, sizes) = (plan.card.clone(), plan.path.clone(), plan.sizes);
        let (own, bulk) = (own.clone(), runtime.clone());
        blocking(&runtime, move || {
            Rail::new(&card, (&path, direction), sizes, (own, bulk, link_limit)).map(Arc::new)
        })
    });
    let rails = join_all(Vec::from_iter(make)).await;
    let ids = Vec::from_iter(rails.iter().map(|rail| rail.as_ref().ok()?.ids().ok()));
    let mut theirs = pairing.exchange_message::<Vec<Option<[QueueId; 2]>>>(&ids).await?.into_iter();
    let at_the_peer = || Error::unavailable("it does not work at the peer");

    let connect = rails.into_iter().zip(&plans).map(|(rail, plan)| {
        let (peer, path) = (theirs.next().flatten(), plan.path.clone());
        blocking(&runtime, move || {
            let rail = rail?;
            rail.connect(&path, peer.ok_or_else(at_the_peer)?).map(|()| rail)
        })
    });
    let rails = join_all(Vec::from_iter(connect)).await;
    pairing.exchange(&[]).await?;
    let ping = rails.into_iter().map(async |rail| {
        let rail = rail?;
        runtime.spawn(rail.clone().drive());
        let silent = || Error::unavailable(format!("no answer within {ping_timeout:?}"));
        tokio::time::timeout(ping_timeout, rail.ping()).await.map_err(|_| silent())?.map(|()| rail)
    });
    let rails = join_all(Vec::from_iter(ping)).await;
    let working = Vec::from_iter(rails.iter().map(Result::is_ok));
    let mut theirs = pairing.exchange_message(&working).await?.into_iter();

    let (mut working_rails, mut reasons) = (Vec::new(), Vec::new());
    for ((plan, rail), closer) in plans.into_iter().zip(rails).zip(closers) {
        let works_there = theirs.next().unwrap_or(false);
        match rail.and_then(|rail| works_there.then_some(rail).ok_or_else(at_the_peer)) {
            Ok(rail) => working_rails.push((plan, rail, closer)),
            Err(why) => reasons.push(format!("{}: {}", plan.text, why.message())),
        }
    }
    let reasons = reasons.join("; ");
    if working_rails.is_empty() {
        let error = Error::unavailable(format!("no rail works ({reasons})"));
        return Err(
            error.with_remedy("check the fabric with `ibv_rc_pingpong`, or set RDMA_DEVICE")
        );
    }
    if !reasons.is_empty() {
        tracing::warn!(target: "tensorlane", reasons, "leaving out RDMA rails");
    }
    let fastest = working_rails[0].0.gigabits;
    working_rails.retain(|(plan, ..)| plan.gigabits == fastest);
    Ok(working_rails)
}

impl Link for RdmaLink {
    fn poll_send(&self, cx: &mut Context<'_>, frames: &[u8]) -> Poll<Result<usize>> {
        self.frames.poll_send(cx, frames)
    }

    fn poll_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.frames.poll_recv(cx, buffer, true)
    }

    fn spin_recv(&self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<Result<usize>> {
        self.frames.poll_recv(cx, buffer, false)
    }

    fn memory(&self) -> Option<Arc<dyn MemoryManager>> {
        Some(self.bulk.clone())
    }

    fn detail(&self) -> String {
        self.detail.clone()
    }
}

#[cfg(test)]
mod golden {
    use super::*;
    use crate::{
        descriptor::{Descriptor, Extent},
        verbs::{Gid, Partition},
    };

    #[test]
    fn the_hello_and_descriptors_keep_their_bytes_on_the_wire() {
        let port = Port {
            device: "d".into(),
            number: 2,
            is_ethernet: true,
            needs_route_header: false,
            lid: 3,
            partitions: vec![Partition { index: 4, number: 11, is_full_member: true }],
            gids: vec![Gid { index: 5, address: [6; 16].into(), is_roce_v2: true }],
            mtu: 7,
            max_message: 8,
            gigabits: 9,
            max_reads: 10,
            has_windows: false,
            is_software: true,
        };
        let hello = Hello { pushes: Some(false), suits_push: true, slots: 32, ports: vec![port] };
        let bytes = [
            &[1, 0, 1, 32, 1, 1, b'd', 2, 1, 0, 3, 1, 4, 11, 1, 1, 5][..],
            &[6; 16],
            &[1, 7, 8, 9, 10, 0, 1],
        ];
        assert_eq!(postcard::to_stdvec(&hello).unwrap(), bytes.concat());
        let extents = vec![Extent { rail: 1, address: 300, key: 6, len: 7 }];
        assert_eq!(
            postcard::to_stdvec(&Descriptor { ticket: 5, extents }).unwrap(),
            [5, 1, 1, 0xac, 2, 6, 7]
        );
    }
}
