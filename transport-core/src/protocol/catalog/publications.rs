//! The table of publications, and answering fetches from it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    Request, Selected, Selection,
    requests::Requests,
    selection::{Chosen, Ticket},
    versions::Versions,
};
use crate::{
    Code, Error, Key, Result,
    protocol::{
        Context, Effect, IdMap, OperationId, Outcome, PeerId, PublicationId, Slot,
        env::{Env, Phase},
        ids::{ReceiveId, SendId, ids_where},
        inbound::Inbound,
        operation::Operation,
        outbound::Outbound,
        steps::StepIndex,
        wire::Frame,
    },
    value::{Outgoing, SourceId},
};

#[derive(Default)]
pub struct Catalog {
    publications: IdMap<PublicationId, Publication>,
    by_step: StepIndex<PublicationId>,
    versions: Versions,
    requests: Requests,
    /// The memory of the fetches whose selections the driver has.
    selecting_bytes: usize,
}

struct Publication {
    operation: Operation,
    value: Outgoing,
    /// The answers that may still read the value.
    readers: BTreeSet<SendId>,
    /// The selections that may.
    selections: usize,
    /// Why its readers are to fail, once it has been fenced.
    fenced: Option<Error>,
    state: State,
}

#[derive(PartialEq, Eq)]
enum State {
    Published,
    /// It ends when its last reader has.
    Withdrawn,
}

fn refuse(cx: &mut Context, peer: PeerId, fetch: ReceiveId, error: &Error) {
    cx.peers.send(&mut cx.env, peer, &Frame::Refuse { fetch, status: error.into() });
}

impl Publication {
    fn answer(
        &mut self,
        cx: &mut Context,
        outbound: &mut Outbound,
        Ticket { peer, fetch, publication: id, .. }: Ticket,
        chosen: Chosen,
    ) -> Result<()> {
        let version = self.operation.step();
        let allowed = match (&self.fenced, cx.env.phase()) {
            (Some(error), _) => Err(error.clone()),
            (_, Phase::Closed) => Err(Error::unavailable(format!("{} was closed", cx.env.name()))),
            _ => Ok(()),
        };
        let part = match chosen {
            Chosen::Part(part) => part,
            Chosen::Description(spec) => {
                allowed?;
                let frame = Frame::Description { fetch, version };
                return cx.peers.send_with(&mut cx.env, peer, &frame, |tail| tail.extend(spec));
            }
        };
        if let Err(error) = allowed.and(cx.env.settings().check_pending(outbound.count() + 1)) {
            cx.env.release(part);
            return Err(error);
        }
        // An answer leaves no gap, so its reader need not hear of the step's end.
        cx.peers.begin_send(peer, 0);
        let source = (id, version, self.operation.key().clone());
        self.readers.insert(outbound.answer(cx, (peer, fetch), source, part));
        Ok(())
    }
}

impl Catalog {
    /// Whether this version may be published.
    pub fn check_new(&self, name: &str, version: u64) -> Result<()> {
        if self.versions.find(name, Some(version)).is_none()
            && !self.versions.is_withdrawn(name, version)
        {
            return Ok(());
        }
        let error =
            Error::new(Code::AlreadyExists, format!("version {version} was published before"));
        Err(error.with_remedy("publish each version in a step of its own"))
    }

    /// Publishes `value` under the key's name. The slot completes once the memory is free again.
    pub fn publish(
        &mut self,
        cx: &mut Context,
        (version, key): (u64, &Key),
        mut value: Outgoing,
    ) -> (PublicationId, Arc<Slot>) {
        value.keep(SourceId::publication(cx.env.incarnation(), key.name(), version));
        let (id, slot) = (cx.env.new_id(), Arc::<Slot>::default());
        let operation = Operation::new(
            OperationId::Publication(id),
            "publish",
            (version, key.clone()),
            Some(PeerId::LOCAL),
            Some(slot.clone()),
        );
        let (readers, state) = (BTreeSet::new(), State::Published);
        let (selections, fenced) = (0, None);
        self.publications
            .insert(id, Publication { operation, value, readers, selections, fenced, state });
        self.by_step.insert(version, id);
        self.versions.publish(key.name(), version, id);
        for request in self.requests.take_answered_by(&mut cx.env, key.name(), version) {
            self.select(cx, request, id);
        }
        (id, slot)
    }

    /// A fetch that has to wait takes its memory from the same budget as `inbound`'s values.
    pub fn on_fetch(&mut self, cx: &mut Context, inbound: &mut Inbound, request: Request) {
        let Request { peer, fetch, .. } = request;
        let result = match self.versions.find(&request.name, request.version) {
            Some(publication) => return self.select(cx, request, publication),
            None => self
                .check_may_wait(&cx.env, &request)
                .and_then(|()| inbound.make_room(cx, request.cost()))
                .map(|()| self.requests.insert(&mut cx.env, request)),
        };
        result.unwrap_or_else(|error| refuse(cx, peer, fetch, &error));
    }

    fn check_may_wait(&self, env: &Env, request: &Request) -> Result<()> {
        if let Some(version) = request.version {
            env.dead_steps().check(version)?;
            if self.versions.is_withdrawn(&request.name, version) {
                return Err(Error::new(Code::NotFound, format!("version {version} was withdrawn")));
            }
        }
        env.check_open().map_err(|error| error.with_code(Code::Unavailable))?;
        env.settings().check_name(&request.name)
    }

    /// Has the driver find the part that `request` asks for.
    fn select(&mut self, cx: &mut Context, request: Request, id: PublicationId) {
        let (Request { peer, fetch, .. }, cost) = (&request, request.cost());
        let (Some(publication), Some(session)) =
            (self.publications.get_mut(&id), cx.peers.session(*peer))
        else {
            return;
        };
        let ticket =
            Ticket { peer: *peer, session: session.id(), fetch: *fetch, publication: id, cost };
        publication.selections += 1;
        self.selecting_bytes += cost;
        let may_queue = cx.env.settings().check_unclaimed(self.selecting_bytes).is_ok();
        let (value, settings) = (publication.value.whole().clone(), cx.env.shared_settings());
        cx.env.emit(Effect::Select(Selection::new((request, ticket), value, settings, may_queue)));
    }

    pub fn on_selected(&mut self, cx: &mut Context, outbound: &mut Outbound, selected: Selected) {
        let (ticket, chosen) = selected.into_parts();
        let Ticket { peer, session, fetch, publication: id, cost } = ticket;
        self.selecting_bytes -= cost;
        let Some(publication) = self.publications.get_mut(&id) else {
            return cx.env.release(Box::new(chosen));
        };
        publication.selections = publication.selections.saturating_sub(1);
        if cx.peers.session(peer).is_some_and(|it| it.id() == session) {
            let answered = chosen.and_then(|it| publication.answer(cx, outbound, ticket, it));
            answered.unwrap_or_else(|error| refuse(cx, peer, fetch, &error));
        } else {
            cx.env.release(Box::new(chosen));
        }
        self.end_if_unread(cx, id);
    }

    pub fn on_unfetch(&mut self, env: &mut Env, peer: PeerId, fetch: ReceiveId) {
        self.requests.cancel(env, peer, fetch);
    }

    pub fn on_session_ended(&mut self, env: &mut Env, peer: PeerId) {
        self.requests.cancel_all_of(env, peer);
    }

    pub fn on_answer_ended(&mut self, cx: &mut Context, id: PublicationId, reader: SendId) {
        self.publications.get_mut(&id).map(|publication| publication.readers.remove(&reader));
        self.end_if_unread(cx, id);
    }

    pub fn set_timeout(&mut self, env: &mut Env, id: PublicationId, timeout: Duration) {
        if let Some(publication) = self.publications.get_mut(&id) {
            publication.operation.set_timeout(env, timeout);
        }
    }

    /// Refuses new readers, and lets the active ones finish.
    pub fn withdraw(&mut self, cx: &mut Context, id: PublicationId) {
        let Some(Publication { operation, state, .. }) = self.publications.get_mut(&id) else {
            return;
        };
        if std::mem::replace(state, State::Withdrawn) == State::Published {
            self.versions.withdraw(operation.key().name(), operation.step());
        }
        self.end_if_unread(cx, id);
    }

    pub fn withdraw_all(&mut self, cx: &mut Context) {
        ids_where(&self.publications, |_| true).into_iter().for_each(|id| self.withdraw(cx, id));
    }

    /// Withdraws at once: active readers fail with `error`.
    pub fn fence(
        &mut self,
        cx: &mut Context,
        outbound: &mut Outbound,
        id: PublicationId,
        error: &Error,
    ) {
        self.withdraw(cx, id);
        self.publications.get_mut(&id).map(|it| it.fenced.get_or_insert_with(|| error.clone()));
        for &reader in self.publications.get(&id).iter().flat_map(|it| &it.readers) {
            outbound.revoke(cx, reader, error.clone());
        }
    }

    pub fn abort_step(
        &mut self,
        cx: &mut Context,
        outbound: &mut Outbound,
        step: u64,
        error: &Error,
    ) {
        for id in self.by_step.within(step..=step) {
            self.fence(cx, outbound, id, error);
        }
        for request in self.requests.take_in_step(&mut cx.env, step) {
            refuse(cx, request.peer, request.fetch, error);
        }
    }

    pub fn refuse_all(&mut self, cx: &mut Context, error: &Error) {
        for request in self.requests.take_all(&mut cx.env) {
            refuse(cx, request.peer, request.fetch, error);
        }
    }

    /// Stops waiting for the selections that went down with the driver.
    pub fn abandon_selections(&mut self, cx: &mut Context) {
        for id in ids_where(&self.publications, |it| it.selections > 0) {
            self.publications.entry(id).and_modify(|it| it.selections = 0);
            self.end_if_unread(cx, id);
        }
    }

    fn end_if_unread(&mut self, cx: &mut Context, id: PublicationId) {
        let is_over = |it: &Publication| {
            it.state == State::Withdrawn && it.readers.is_empty() && it.selections == 0
        };
        if self.publications.get(&id).is_some_and(is_over)
            && let Some(Publication { mut operation, value, .. }) = self.publications.remove(&id)
        {
            self.by_step.remove(operation.step(), id);
            operation.finish(cx, Ok(Outcome::Done));
            cx.env.release(value);
        }
    }

    pub fn count(&self) -> usize {
        self.publications.len()
    }

    /// Each publication with its size.
    pub fn operations(&self) -> impl Iterator<Item = (&Operation, usize)> {
        self.publications.values().map(|it| (&it.operation, it.value.nbytes()))
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.publications.is_empty()
            && self.by_step.is_empty()
            && self.requests.is_empty()
            && self.selecting_bytes == 0
    }
}
