//! Published values, and the fetches that wait for them. Each answer is an ordinary send.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use hashbrown::{HashMap, HashSet};

use super::{
    Head, Id, LOCAL, Machine, Outcome, PeerId, Slot, Started, effect::Litter, frame::Frame,
    send::Send,
};
use crate::{
    Code, Error, Key, Result, key,
    value::{Claimed, Outgoing, SourceId, codec},
};

/// Withdrawn versions that are remembered. A fetch of an older one waits, as for a future one.
const MAX_WITHDRAWN: usize = 1 << 16;
/// An estimate of the memory for a waiting fetch, beyond its name and selection.
const REQUEST: usize = 256;

pub(super) struct Publication {
    pub(super) head: Head,
    pub(super) value: Outgoing,
    /// The answers that may still read the value.
    readers: BTreeSet<Id>,
    withdrawn: bool,
}

/// A peer's fetch.
pub(super) struct Request {
    peer: PeerId,
    fetch: u64,
    name: Box<str>,
    version: Option<u64>,
    describe: bool,
    selection: Box<[u8]>,
}

impl Request {
    fn cost(&self) -> usize {
        REQUEST + 2 * self.name.len() + self.selection.len()
    }
}

#[derive(Default)]
pub(super) struct Catalog {
    names: HashMap<Box<str>, Listing>,
    withdrawn: HashSet<(Arc<str>, u64)>,
    withdrawn_order: VecDeque<(Arc<str>, u64)>,
}

#[derive(Default)]
struct Listing {
    versions: BTreeMap<u64, Id>,
    /// Requests by the version that they wait for; `None` is the latest.
    waiting: BTreeSet<(Option<u64>, Id)>,
}

impl Catalog {
    fn find(&self, name: &str, version: Option<u64>) -> Option<Id> {
        let versions = &self.names.get(name)?.versions;
        version.map_or(versions.values().next_back(), |version| versions.get(&version)).copied()
    }

    fn is_withdrawn(&self, name: &str, version: u64) -> bool {
        self.withdrawn.contains(&(name.into(), version))
    }

    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Listing)) {
        let listing = self.names.entry_ref(name).or_default();
        change(listing);
        if listing.versions.is_empty() && listing.waiting.is_empty() {
            self.names.remove(name);
        }
    }

    fn withdraw(&mut self, name: &str, version: u64) {
        self.edit(name, |listing| _ = listing.versions.remove(&version));
        let entry: (Arc<str>, _) = (name.into(), version);
        self.withdrawn.insert(entry.clone());
        self.withdrawn_order.push_back(entry);
        if self.withdrawn_order.len() > MAX_WITHDRAWN {
            self.withdrawn_order.pop_front().map(|oldest| self.withdrawn.remove(&oldest));
        }
    }
}

impl<L: Clone> Machine<L> {
    /// Publishes `value` as version `step`. The slot completes once the memory is free again.
    pub(crate) fn publish(
        &mut self,
        step: u64,
        name: &str,
        mut value: Outgoing,
    ) -> Result<Started> {
        let key = Key::new(self.name.clone(), self.name.clone(), name);
        let admitted = self.admit(step, &key).and_then(|()| {
            if self.catalog.find(name, Some(step)).is_none()
                && !self.catalog.is_withdrawn(name, step)
            {
                return Ok(());
            }
            let error =
                Error::new(Code::AlreadyExists, format!("version {step} was published before"));
            Err(error.with_remedy("publish each version in a step of its own"))
        });
        if let Err(error) = admitted {
            self.release(Litter::Outgoing(value));
            return Err(error.with_key(key::label(key.edge(), step)));
        }
        value.keep(SourceId::publication(self.incarnation, name, step));
        let id = self.new_id();
        let slot = Arc::<Slot>::default();
        let head = self.head(id, "publish", step, LOCAL, key, Some(slot.clone()));
        self.publications
            .insert(id, Publication { head, value, readers: BTreeSet::new(), withdrawn: false });
        let mut waiting = Vec::new();
        self.catalog.edit(name, |listing| {
            listing.versions.insert(step, id);
            for version in [None, Some(step)] {
                waiting.extend(
                    listing.waiting.range((version, 0)..=(version, Id::MAX)).map(|it| it.1),
                );
            }
        });
        for request in waiting {
            self.remove_request(request).into_iter().for_each(|request| self.answer(&request, id));
        }
        Ok(Started { id, peer: LOCAL, slot })
    }

    pub(super) fn on_fetch(
        &mut self,
        peer: PeerId,
        fetch: u64,
        name: &str,
        version: Option<u64>,
        describe: bool,
        selection: &[u8],
    ) {
        let request = Request {
            peer,
            fetch,
            name: name.into(),
            version,
            describe,
            selection: selection.into(),
        };
        match self.catalog.find(name, version) {
            Some(publication) => self.answer(&request, publication),
            None => self.park(request).unwrap_or_else(|error| self.refuse(peer, fetch, &error)),
        }
    }

    fn park(&mut self, request: Request) -> Result<()> {
        let Request { peer, fetch, version, .. } = request;
        if let Some(version) = version {
            self.dead_steps.check(version)?;
            if self.catalog.is_withdrawn(&request.name, version) {
                return Err(Error::new(Code::NotFound, format!("version {version} was withdrawn")));
            }
        }
        self.check_open().map_err(|error| error.with_code(Code::Unavailable))?;
        self.settings.check_name(&request.name)?;
        self.make_room(request.cost())?;
        let id = self.new_id();
        if self.session(peer).is_none_or(|session| session.requests.try_insert(fetch, id).is_err())
        {
            // A repeated request is still just the one.
            return Ok(());
        }
        self.by_step.extend(version.filter(|&step| step != 0).map(|step| (step, id)));
        self.catalog.edit(&request.name, |listing| _ = listing.waiting.insert((version, id)));
        self.unclaimed += request.cost();
        self.requests.insert(id, request);
        Ok(())
    }

    pub(super) fn remove_request(&mut self, id: Id) -> Option<Request> {
        let request = self.requests.remove(&id)?;
        self.unclaimed -= request.cost();
        self.by_step.remove(&(request.version.unwrap_or(0), id));
        self.session(request.peer).map(|session| session.requests.remove(&request.fetch));
        self.catalog
            .edit(&request.name, |listing| _ = listing.waiting.remove(&(request.version, id)));
        Some(request)
    }

    pub(super) fn on_unfetch(&mut self, peer: PeerId, fetch: u64) {
        if let Some(&id) = self.session(peer).and_then(|session| session.requests.get(&fetch)) {
            self.remove_request(id);
        }
    }

    pub(super) fn refuse_request(&mut self, id: Id, error: &Error) {
        if let Some(request) = self.remove_request(id) {
            self.refuse(request.peer, request.fetch, error);
        }
    }

    fn refuse(&mut self, peer: PeerId, fetch: u64, error: &Error) {
        self.tell(peer, &Frame::Refuse { fetch, status: error.into() });
    }

    fn answer(&mut self, request: &Request, publication: Id) {
        if let Err(error) = self.try_answer(request, publication) {
            self.refuse(request.peer, request.fetch, &error);
        }
    }

    fn try_answer(&mut self, request: &Request, publication: Id) -> Result<()> {
        let &Request { peer, fetch, .. } = request;
        let Publication { head, value, .. } = &self.publications[&publication];
        let select = codec::take_select(&mut &*request.selection, &self.settings)?;
        let (version, key) = (head.step, head.key.clone());
        let part = select.apply(value.whole(), &self.settings)?;
        if request.describe {
            let frame = Frame::Description { fetch, version };
            return self.tell_with(peer, &frame, |tail| codec::put_spec(tail, &part));
        }
        self.settings.check_pending(self.sends.len() + 1)?;
        let part = Outgoing::new(Claimed::source(part)?)?;
        let id = self.new_id();
        let head = self.head(id, "answer", version, peer, key, None);
        self.announce(Send::new(head, part, Some((fetch, publication))));
        if self.sends.contains_key(&id) {
            self.publications.get_mut(&publication).map(|it| it.readers.insert(id));
        }
        Ok(())
    }

    /// Refuses new readers, lets the active ones finish, and fences those left after `timeout`.
    pub(crate) fn withdraw(&mut self, id: Id, timeout: Option<Duration>) {
        let Some(publication) = self.publications.get_mut(&id) else { return };
        if !std::mem::replace(&mut publication.withdrawn, true) {
            self.catalog.withdraw(publication.head.key.name(), publication.head.step);
        }
        timeout.into_iter().for_each(|timeout| self.set_timeout(id, timeout));
        self.reader_left(id, 0);
    }

    /// Withdraws at once: active readers fail with `error`.
    pub(super) fn fence_publication(&mut self, id: Id, error: &Error) {
        self.withdraw(id, None);
        let readers = self.publications.get(&id).map(|it| it.readers.clone());
        readers.into_iter().flatten().for_each(|reader| self.revoke(reader, error.clone()));
    }

    pub(super) fn reader_left(&mut self, id: Id, reader: Id) {
        let Some(publication) = self.publications.get_mut(&id) else { return };
        publication.readers.remove(&reader);
        if publication.withdrawn
            && publication.readers.is_empty()
            && let Some(mut publication) = self.publications.remove(&id)
        {
            self.finish(&mut publication.head, Ok(Outcome::Done));
            self.release(Litter::Outgoing(publication.value));
        }
    }
}
