//! A receive whose transfer has begun before its value was announced.

use std::sync::Arc;

use super::{
    arrivals::{Arrival, Body},
    target::Target,
};
use crate::{
    Error,
    protocol::{
        Context, PeerId, ReceiveJob, Source, TransferId, ids::ReceiveId, operation::Operation,
        transfer::ReceivingTransfers, wire::Frame,
    },
    value::{Form, Landing, SourceId, codec},
};

pub struct Prefetch {
    peer: PeerId,
    /// That of the last value on its edge.
    form: Arc<Form>,
    landing: Option<Arc<Landing>>,
    stage: Stage,
}

enum Stage {
    Running(TransferId),
    /// Its task has yet to end. The receive then fails with this error, or else waits on.
    Stopping(Option<Error>),
}

/// What becomes of a prefetch when a value comes for its receive.
pub enum Handover {
    /// It carries on as the value's transfer. It is `warm` if the sender had begun unasked.
    Running {
        transfer: TransferId,
        landing: Option<Arc<Landing>>,
        warm: bool,
    },
    /// The value has to wait for its task to end. The receive may have failed already.
    Stopping(Option<Error>),
    Over,
}

impl Prefetch {
    /// Asks the receive's peer for its next value, if the edge is warm and the limits allow it.
    pub fn start(
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        (id, operation, target): (ReceiveId, &Operation, &Target),
    ) -> Option<Box<Self>> {
        let (peer, step, edge) = (operation.peer()?, operation.step(), operation.key().edge());
        let session = cx.peers.session(peer)?;
        let (epoch, checked) = (session.epoch()?, session.is_checked());
        let (encoded, seen) = (session.prefetches().expected(edge)?.to_vec(), session.seen());
        let form = Arc::new(codec::take_form(&mut &*encoded, cx.env.settings()).ok()?);
        let given = target.arrange(&form).ok()?;
        let allocated = if given.is_some() { 0 } else { form.nbytes() };
        transfers.may_prefetch(&cx.env, allocated).then_some(())?;

        let transfer = cx.env.new_id();
        let ask = Frame::Ask { transfer, epoch, step, edge, seen };
        session.send_with(&mut cx.env, &ask, |tail| tail.extend(encoded)).ok()?;
        let landing = given.map(|out| Landing::for_prefetch(out, form.clone()));
        let job = ReceiveJob {
            id: transfer,
            source: Source::Link(peer),
            destination: target.destination(landing.as_ref(), &form, (false, false)),
            checked,
            source_id: None,
            slot: operation.slot().cloned(),
            span: operation.span().clone(),
        };
        operation.mark_slow();
        transfers.start(cx, (id, peer), job, Some(allocated));
        Some(Box::new(Self { peer, form, landing, stage: Stage::Running(transfer) }))
    }

    pub fn peer(&self) -> PeerId {
        self.peer
    }

    /// Stops it, and says whether it is over already. The first failure wins.
    pub fn stop(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        failure: Option<Error>,
    ) -> bool {
        match &mut self.stage {
            &mut Stage::Running(transfer) => {
                self.stage = Stage::Stopping(failure);
                // Its value never came, so there is nothing to erase.
                transfers.stop(cx, transfer).map(|work| cx.env.release(Box::new(work))).is_some()
            }
            Stage::Stopping(first) => {
                *first = first.take().or(failure);
                false
            }
        }
    }

    /// The error with which its receive is to fail, if there is one.
    pub fn take_failure(&mut self) -> Option<Error> {
        if let Stage::Stopping(failure) = &mut self.stage { failure.take() } else { None }
    }

    /// Its receive has been given `arrival`, whose source has this id.
    pub fn hand_over(
        &mut self,
        cx: &mut Context,
        transfers: &mut ReceivingTransfers,
        (arrival, source_id): (&Arrival, Option<SourceId>),
    ) -> Handover {
        if let (&Stage::Running(transfer), Body::Bulk(form, asked)) = (&self.stage, arrival.body())
            && let Some(send) = arrival.send()
            && *form == self.form
            && asked.is_none_or(|asked| asked == transfer)
            && self.landing.as_ref().is_none_or(|landing| landing.catch_up(source_id))
        {
            if asked.is_none() {
                // The value and the request have crossed.
                transfers.request(cx, transfer, send);
            }
            transfers.on_announced(cx, transfer);
            return Handover::Running {
                transfer,
                landing: self.landing.take(),
                warm: asked.is_some(),
            };
        }
        match self.stop(cx, transfers, None) {
            true => Handover::Over,
            false => Handover::Stopping(self.take_failure()),
        }
    }
}
