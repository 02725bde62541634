//! Making a link: agreeing on the mode and on the first rails.
//!
//! Every queue pair is connected through the authenticated handshake, or through one that was, so
//! there is no listener and no connection manager.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use serde::{Deserialize, Serialize};
use transport_core::{
    Code, Error, Result,
    transport::{
        Direction::{self, Pull, Push},
        Link, MemoryManager, Pairing, blocking,
    },
};

use crate::{
    Fabric,
    bring_up::{CloseOnDrop, Maker, Plan, Working},
    bulk::Bulk,
    card::Card,
    control::Control,
    frames::{Frames, MAX_SLOTS},
    openings::Openings,
    options::Number,
    pairing::{self, Matching},
    pins::Pinner,
    ports::{self, MAX_RAILS},
    rails::Rails,
    verbs::{Port, refusal},
};

/// The depth of a frugal link's queues.
const FRUGAL_DEPTH: usize = 64;
const CONTROL_SLOTS: usize = 4;

#[derive(Serialize, Deserialize)]
struct Hello {
    /// Whether it pushes, if the user has said.
    pushes: Option<bool>,
    /// Whether anything of this side's can be pushed to: that takes windows, which the dma-buf of
    /// an accelerator cannot have.
    suits_push: bool,
    /// Whether locked memory is short, so that the link is to have one rail and small queues.
    is_frugal: bool,
    slots: usize,
    /// For [`Rails::new`], unless locked memory is limited.
    spread: Option<u8>,
    ports: Vec<Port>,
}

struct RdmaLink {
    frames: Arc<Frames>,
    bulk: Arc<Bulk>,
    _closer: CloseOnDrop,
}

pub(crate) async fn connect(
    fabric: Arc<Fabric>,
    pairing: &mut Pairing<'_>,
) -> Result<Arc<dyn Link>> {
    let (runtime, registrar) = (pairing.bulk_runtime().clone(), fabric.registrar.clone());
    registrar.check_limit()?;
    let (is_frugal, ours) = (registrar.is_short_of_locked_memory(), fabric.clone());
    let offered = blocking(&runtime, move || ports::offer(&ours.cards, &ours.options)).await?;
    let (cards, ports): (Vec<_>, Vec<_>) = offered.into_iter().unzip();
    let depth = fabric.options.get(Number::QueueDepth) as usize;
    let ours = Hello {
        pushes: fabric.options.mode.map(|mode| mode == Push),
        suits_push: pairing.devices().is_empty() && ports.iter().all(|port| port.has_windows),
        is_frugal,
        slots: depth.min(if is_frugal { MAX_SLOTS / 4 } else { MAX_SLOTS }),
        spread: getrandom::u32()
            .ok()
            .filter(|_| registrar.locked_memory_limit().is_none())
            .map(|it| it as u8),
        ports,
    };
    let theirs = pairing.exchange_message(&ours).await?;
    let (directions, is_frugal) = (directions(&ours, &theirs)?, is_frugal || theirs.is_frugal);
    let (plans, mut matching) =
        plans(&fabric, &cards, [&ours, &theirs], (directions[0], pairing.is_dialer()))?;

    let (closer, link_limit) = (CloseOnDrop::default(), pairing.settings().link_limit());
    let maker = Maker { registrar, directions, runtime, link_limit, failure: closer.0.clone() };
    let working = first_rails(pairing, &maker, (&plans, &mut matching), is_frugal).await?;
    let first = plans[working[0].0].clone();
    let up = Vec::from_iter(working.into_iter().map(|(_, rail)| maker.join(rail)));
    let usable = matching.usable().into_iter().map(|at| plans[at].clone());
    let plans = Vec::from_iter(usable.filter(|plan| !is_frugal || plan.ends == first.ends));

    let slots = ours.slots.min(theirs.slots).max(2);
    let frames = connect_frames(pairing, &maker, &first, slots).await?;
    tokio::spawn(frames.clone().watch());
    let mut control = None;
    if plans.len() > 1 || directions.len() > 1 {
        let frames = connect_frames(pairing, &maker, &first, CONTROL_SLOTS).await?;
        control = Some(Control::new(frames, maker.failure.clone(), &maker.runtime));
    }
    let (registrar, devices) = (maker.registrar.clone(), pairing.devices().into());
    let pinner = Pinner { registrar, devices, lacks_windows: Default::default() };
    let spread = ours.spread.zip(theirs.spread).map_or(0, |(a, b)| a ^ b);
    let rails = Rails::new((maker, control), cards, (up, plans), spread.into());
    let bulk = Bulk::start(Openings::new(Arc::new(rails), pinner), directions[0]);
    Ok(Arc::new(RdmaLink { frames, bulk, _closer: closer }))
}

/// The link's direction, and then any other that it uses for some transfers.
fn directions(ours: &Hello, theirs: &Hello) -> Result<&'static [Direction]> {
    Ok(match (ours.pushes, theirs.pushes) {
        (Some(here), Some(there)) if here != there => {
            return Err(Error::invalid("one side is set to pull and the other to push")
                .with_remedy("set the RDMA mode on one side only, or alike on both"));
        }
        (Some(true), _) | (_, Some(true)) => &[Push],
        (None, None) if ours.suits_push && theirs.suits_push => {
            if ours.is_frugal || theirs.is_frugal { &[Push] } else { &[Push, Pull] }
        }
        _ => &[Pull],
    })
}

/// A plan for each two ports that might work together, in the same order on both sides.
fn plans(
    fabric: &Fabric,
    cards: &[Arc<Card>],
    [ours, theirs]: [&Hello; 2],
    (direction, is_dialer): (Direction, bool),
) -> Result<(Vec<Plan>, Matching)> {
    let is_invalid =
        |port: &Port| port.gids.len() > 256 || port.max_message < 4096 || port.max_reads == 0;
    if theirs.ports.len() > MAX_RAILS || theirs.ports.iter().any(is_invalid) {
        return Err(Error::protocol("it offers RDMA ports that cannot be"));
    }
    let pairs = match is_dialer {
        true => pairing::candidates(&ours.ports, &theirs.ports),
        false => {
            let pairs = pairing::candidates(&theirs.ports, &ours.ports).into_iter();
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
        let depth = (fabric.options.get(Number::QueueDepth) as i32).min(deepest) as usize;
        let depth = if ours.is_frugal { depth.min(FRUGAL_DEPTH) } else { depth };
        // What the port moves in 250 µs: enough to cover a round trip and a wake-up, and soon
        // drained after a cancel.
        let gigabits = ends[0].gigabits.min(ends[1].gigabits);
        let window = (gigabits as usize * 31_250).clamp(1 << 20, 16 << 20);
        let sizes = [depth, window, ends[0].max_message.min(ends[1].max_message) as usize];
        let text = ports::describe(ends[0], &gids[0], path.mtu);
        let text = format!("{text} to {}:{}", ends[1].device, ends[1].number);
        let usable = direction == Pull || ends.iter().all(|port| port.has_windows);
        let (ends, card) = ([here as u8, there as u8], card.clone());
        usable.then_some(Plan { ends, card, path, sizes, gigabits, text })
    };
    let plans = Vec::from_iter(pairs.into_iter().filter_map(plan));
    if plans.is_empty() {
        let error = refuse("push needs type 2 memory windows on both sides");
        return Err(error.with_remedy("use the pull mode"));
    }
    let matching = Matching::new(plans.iter().map(|plan| (plan.ends, plan.gigabits)));
    Ok((plans, matching))
}

/// The rails that the link starts with, each with the index of its plan.
async fn first_rails(
    pairing: &mut Pairing<'_>,
    maker: &Maker,
    (plans, matching): (&[Plan], &mut Matching),
    is_frugal: bool,
) -> Result<Vec<(usize, Working)>> {
    let (mut working, mut failures) = (Vec::new(), Vec::new());
    for round in [1, 2] {
        let mut tried = if round == 1 { matching.first_round() } else { matching.second_round() };
        tried.truncate([[MAX_RAILS, 2 * MAX_RAILS], [1, 8]][usize::from(is_frugal)][round - 1]);
        if tried.is_empty() {
            break;
        }
        let plans = Vec::from_iter(tried.iter().map(|at| plans[*at].clone()));
        let made = maker.bring_up(&plans, maker.ping_timeout() / round as u32, pairing).await?;
        for (at, rail) in tried.into_iter().zip(made) {
            matching.record(at, rail.is_ok());
            match rail {
                Ok(rail) => working.push((at, rail)),
                Err(why) => failures.push((at, why)),
            }
        }
    }
    let reason = |(at, why): &(usize, Error)| format!("{}: {}", plans[*at].text, why.message());
    let reasons = Vec::from_iter(failures.iter().take(8).map(reason)).join("; ");
    if working.is_empty() {
        // Routing tries again only if some cause may pass.
        let code = failures.iter().find(|(_, why)| why.may_pass()).map(|(_, why)| why.code());
        let remedy = failures.iter().find_map(|(_, why)| why.remedy());
        let why = format!("no rail works ({reasons})");
        return Err(Error::new(code.unwrap_or(Code::FailedPrecondition), why).with_remedy(
            remedy.unwrap_or("check the fabric with `ibv_rc_pingpong`, or set RDMA_DEVICE"),
        ));
    }
    if !reasons.is_empty() {
        tracing::warn!(target: "tensorlane", reasons, "leaving out RDMA rails");
    }
    let kept = matching.kept();
    working.retain(|(at, _)| kept.contains(at));
    working.truncate(if is_frugal { 1 } else { usize::MAX });
    Ok(working)
}

async fn connect_frames(
    pairing: &mut Pairing<'_>,
    maker: &Maker,
    plan: &Plan,
    slots: usize,
) -> Result<Arc<Frames>> {
    let (Maker { registrar, failure, .. }, Plan { card, path, .. }) = (maker.clone(), plan.clone());
    let make = move || Frames::new(&card, &path, slots, (&registrar, &failure));
    let (frames, path) = (Arc::new(blocking(&maker.runtime, make).await?), plan.path.clone());
    let peer = pairing.exchange_message(&frames.id()).await?;
    let failed = |cause| refusal("cannot connect the queue pair", cause);
    blocking(&maker.runtime, move || frames.connect(&path, peer).map(|()| frames).map_err(failed))
        .await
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
        self.bulk.describe()
    }
}

#[cfg(test)]
mod golden {
    use super::*;
    use crate::{
        descriptor::{Access, Descriptor, Extent, Offer},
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
        let hello = Hello {
            pushes: Some(false),
            suits_push: true,
            is_frugal: false,
            slots: 32,
            spread: None,
            ports: vec![port],
        };
        let bytes = [
            &[1, 0, 1, 0, 32, 0, 1, 1, b'd', 2, 1, 0, 3, 1, 4, 11, 1, 1, 5][..],
            &[6; 16],
            &[1, 7, 8, 9, 10, 0, 1],
        ];
        assert_eq!(postcard::to_stdvec(&hello).unwrap(), bytes.concat());
        let extents = vec![Extent { rail: 1, address: 300, key: 6, len: 7 }];
        let access = Access::Open(Descriptor { ticket: 5, rails: vec![[3, 4]], extents });
        assert_eq!(
            postcard::to_stdvec(&Offer { ports: vec![3], access }).unwrap(),
            [1, 3, 0, 5, 1, 3, 4, 1, 1, 0xac, 2, 6, 7]
        );
    }
}
