//! The table of publications, and answering fetches from it.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::{
    Request, Selected, Selection,
    readers::Awaited,
    requests::Requests,
    selection::{Chosen, Ticket},
    versions::Versions,
};
use crate::{
    Code, Ending, Error, Key, PublishOptions, Result, Value,
    monitor::Stage,
    protocol::{
        Context, Effect, FetchPurpose, IdMap, OperationId, Outcome, PeerId, PublicationId, Slot,
        env::{Env, Phase},
        ids::{ReceiveId, RequestId, SendId, ids_where},
        inbound::Inbound,
        operation::Operation,
        outbound::Outbound,
        steps::StepIndex,
        wire::Frame,
    },
    value::{Outgoing, SourceId, codec},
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
    /// The answers that may still read the value, each with the reader that is done if it is taken.
    answers: BTreeMap<SendId, Option<PeerId>>,
    /// The selections that may.
    selections: usize,
    /// Why its readers are to fail, once it has been fenced.
    fenced: Option<Error>,
    awaited: Option<Awaited>,
    /// The length of its lease, whose end is the operation's deadline.
    lease: Option<Duration>,
    /// Set once it is withdrawn. It then ends when its last answer has.
    ending: Arc<OnceLock<Ending>>,
}

/// A new publication. The slot completes once the memory is free again, and `ending` says why.
pub struct Published {
    pub id: PublicationId,
    pub slot: Arc<Slot>,
    pub ending: Arc<OnceLock<Ending>>,
}

fn refuse(cx: &mut Context, peer: PeerId, fetch: ReceiveId, error: &Error) {
    cx.peers.send(&mut cx.env, peer, &Frame::Refuse { fetch, status: error.into() });
}

/// Answers a fetch that was after nothing but its effect.
fn confirm(cx: &mut Context, request: &Request, version: u64) {
    let frame = Frame::Description { fetch: request.fetch, version };
    let spec = |tail: &mut Vec<u8>| codec::put_spec(tail, &Value::Dead);
    let sent = cx.peers.send_with(&mut cx.env, request.peer, &frame, spec);
    sent.unwrap_or_else(|error| refuse(cx, request.peer, request.fetch, &error));
}

impl Publication {
    fn renew(&mut self, env: &mut Env) {
        if let Some(lease) = self.lease {
            self.operation.clear_deadline(env);
            self.operation.set_timeout(env, lease);
        }
    }

    fn answer(
        &mut self,
        cx: &mut Context,
        outbound: &mut Outbound,
        Ticket { peer, fetch, publication: id, purpose, .. }: Ticket,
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
                cx.peers.session(peer).map_or(Ok(()), |session| session.journal().check_room())?;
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
        let reader = (purpose == FetchPurpose::Read).then_some(peer);
        self.answers.insert(outbound.answer(cx, (peer, fetch), source, part), reader);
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

    /// Publishes `value` under the key's name.
    pub fn publish(
        &mut self,
        cx: &mut Context,
        (version, key): (u64, &Key),
        mut value: Outgoing,
        PublishOptions { readers, lease }: PublishOptions,
    ) -> Published {
        value.keep(SourceId::publication(cx.env.incarnation(), key.name(), version));
        let (id, slot) = (cx.env.new_id(), Arc::<Slot>::default());
        let operation = Operation::new(
            &cx.env,
            OperationId::Publication(id),
            "publish",
            (version, key.clone()),
            Some(PeerId::LOCAL),
            Some(slot.clone()),
        );
        let ending = Arc::<OnceLock<_>>::default();
        let mut publication = Publication {
            operation,
            value,
            answers: BTreeMap::new(),
            selections: 0,
            fenced: None,
            awaited: readers.map(Awaited::new),
            lease,
            ending: ending.clone(),
        };
        publication.renew(&mut cx.env);
        self.publications.insert(id, publication);
        self.by_step.insert(version, id);
        self.versions.publish(key.name(), version, id);
        let mut waiting = self.requests.take_answered_by(&mut cx.env, key.name(), version);
        // A release may end it, and those that have waited for it come first.
        waiting.sort_by_key(|request| request.purpose == FetchPurpose::Release);
        waiting.into_iter().for_each(|request| self.serve(cx, request, (id, version)));
        Published { id, slot, ending }
    }

    /// A fetch that has to wait takes its memory from the same budget as `inbound`'s values.
    pub fn on_fetch(&mut self, cx: &mut Context, inbound: &mut Inbound, request: Request) {
        let Request { peer, fetch, .. } = request;
        if let Some(found) = self.versions.find(&request.name, request.version) {
            return self.serve(cx, request, found);
        }
        let result = match self.check_may_wait(&cx.env, &request) {
            // What is not published needs no release.
            Err(error)
                if (request.purpose, error.code()) == (FetchPurpose::Release, Code::NotFound) =>
            {
                return confirm(cx, &request, request.version.unwrap_or(0));
            }
            checked => checked
                .and_then(|()| self.requests.check_room(&cx.env, &request))
                .and_then(|()| {
                    inbound.make_room(cx, (peer, self.requests.bytes_of(peer)), request.cost())
                })
                .map(|()| self.requests.insert(&mut cx.env, request)),
        };
        result.unwrap_or_else(|error| refuse(cx, peer, fetch, &error));
    }

    fn serve(&mut self, cx: &mut Context, request: Request, (id, version): (PublicationId, u64)) {
        match request.purpose {
            FetchPurpose::Release => self.record_reader(cx, id, request.peer),
            FetchPurpose::Renew => _ = self.renew(&mut cx.env, id, None),
            _ => return self.select(cx, request, id),
        }
        confirm(cx, &request, version);
    }

    /// `peer` is done with a publication.
    fn record_reader(&mut self, cx: &mut Context, id: PublicationId, peer: PeerId) {
        let awaited = self.publications.get_mut(&id).and_then(|it| it.awaited.as_mut());
        if awaited.zip(cx.peers.get(peer)).is_some_and(|(it, peer)| it.record(peer.name())) {
            self.withdraw(cx, id, Ending::Read);
        }
    }

    /// Starts a publication's lease anew, with this length if there is one.
    pub fn renew(
        &mut self,
        env: &mut Env,
        id: PublicationId,
        lease: Option<Duration>,
    ) -> Result<()> {
        let publication = self.publications.get_mut(&id).filter(|it| it.ending.get().is_none());
        let publication =
            publication.ok_or_else(|| Error::new(Code::NotFound, "the publication has ended"))?;
        publication.lease = lease.or(publication.lease);
        publication.renew(env);
        Ok(())
    }

    /// A publication's deadline has come: that of its lease, or of its withdrawal.
    pub fn expire(&mut self, cx: &mut Context, outbound: &mut Outbound, id: PublicationId) {
        let is_leased = self.publications.get(&id).is_some_and(|it| it.ending.get().is_none());
        let why = if is_leased { "the lease ran out" } else { "the version was withdrawn" };
        self.withdraw(cx, id, Ending::Expired);
        self.fence(
            cx,
            outbound,
            id,
            &Error::new(Code::NotFound, format!("{why} during the fetch")),
        );
    }

    fn check_may_wait(&self, env: &Env, request: &Request) -> Result<()> {
        if let Some(version) = request.version {
            env.dead_steps().check(version)?;
            if self.versions.is_withdrawn(&request.name, version) {
                return Err(Error::new(
                    Code::NotFound,
                    format!("version {version} was withdrawn, or has ended by itself"),
                ));
            }
        }
        env.check_open().map_err(|error| error.with_code(Code::Unavailable))?;
        if !request.waits {
            let which =
                request.version.map_or("no version is".into(), |it| format!("version {it} is not"));
            return Err(Error::new(Code::NotFound, format!("{which} published")));
        }
        env.settings().check_name(&request.name)
    }

    /// Has the driver find the part that `request` asks for.
    fn select(&mut self, cx: &mut Context, request: Request, id: PublicationId) {
        let (Request { peer, fetch, purpose, .. }, cost) = (&request, request.cost());
        let (Some(publication), Some(session)) =
            (self.publications.get_mut(&id), cx.peers.session(*peer))
        else {
            return;
        };
        let ticket = Ticket {
            peer: *peer,
            session: session.id(),
            fetch: *fetch,
            publication: id,
            purpose: *purpose,
            cost,
        };
        publication.selections += 1;
        self.selecting_bytes += cost;
        let may_queue = cx.env.settings().check_unclaimed(self.selecting_bytes).is_ok();
        let (value, settings) = (publication.value.whole().clone(), cx.env.shared_settings());
        cx.env.emit(Effect::Select(Selection::new((request, ticket), value, settings, may_queue)));
    }

    pub fn on_selected(&mut self, cx: &mut Context, outbound: &mut Outbound, selected: Selected) {
        let (ticket, chosen) = selected.into_parts();
        let Ticket { peer, session, fetch, publication: id, cost, .. } = ticket;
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

    pub fn on_answer_ended(
        &mut self,
        cx: &mut Context,
        id: PublicationId,
        answer: SendId,
        was_taken: bool,
    ) {
        let reader = self.publications.get_mut(&id).and_then(|it| it.answers.remove(&answer)?);
        reader.filter(|_| was_taken).into_iter().for_each(|peer| self.record_reader(cx, id, peer));
        self.end_if_unread(cx, id);
    }

    pub fn set_timeout(&mut self, env: &mut Env, id: PublicationId, timeout: Duration) {
        if let Some(publication) = self.publications.get_mut(&id) {
            publication.operation.set_timeout(env, timeout);
        }
    }

    /// Refuses new readers, and lets the active ones finish. The first reason wins.
    pub fn withdraw(&mut self, cx: &mut Context, id: PublicationId, why: Ending) {
        let Some(Publication { operation, ending, .. }) = self.publications.get_mut(&id) else {
            return;
        };
        if ending.set(why).is_ok() {
            self.versions.withdraw(operation.key().name(), operation.step());
        }
        self.end_if_unread(cx, id);
    }

    pub fn withdraw_all(&mut self, cx: &mut Context) {
        ids_where(&self.publications, |_| true)
            .into_iter()
            .for_each(|id| self.withdraw(cx, id, Ending::Withdrawn));
    }

    /// Withdraws at once: active readers fail with `error`.
    pub fn fence(
        &mut self,
        cx: &mut Context,
        outbound: &mut Outbound,
        id: PublicationId,
        error: &Error,
    ) {
        self.withdraw(cx, id, Ending::Withdrawn);
        self.publications.get_mut(&id).map(|it| it.fenced.get_or_insert_with(|| error.clone()));
        for &reader in self.publications.get(&id).iter().flat_map(|it| it.answers.keys()) {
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
            it.ending.get().is_some() && it.answers.is_empty() && it.selections == 0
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

    pub fn ids(&self) -> impl Iterator<Item = PublicationId> {
        self.publications.keys().copied()
    }

    /// One publication, whether it is being read, its size, and the readers that it waits for.
    pub fn inspect(&self, id: PublicationId) -> Option<(&Operation, Stage, usize, Option<usize>)> {
        let it = self.publications.get(&id)?;
        let stage = match it.ending.get() {
            Some(_) => Stage::Ending,
            None if it.answers.is_empty() => Stage::Waiting,
            None => Stage::Moving,
        };
        Some((&it.operation, stage, it.value.nbytes(), it.awaited.as_ref().map(Awaited::left)))
    }

    pub fn request_ids(&self) -> impl ExactSizeIterator<Item = RequestId> {
        self.requests.ids()
    }

    pub fn inspect_request(&self, id: RequestId) -> Option<&Request> {
        self.requests.get(id)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.publications.is_empty()
            && self.by_step.is_empty()
            && self.requests.is_empty()
            && self.selecting_bytes == 0
    }
}
