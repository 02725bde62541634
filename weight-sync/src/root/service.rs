//! Answers the calls of publishers and subscribers.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use futures::{
    FutureExt, StreamExt,
    future::{AbortHandle, BoxFuture, abortable, ready},
    stream::FuturesUnordered,
};
use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout_at};
use transport_core::{Code, Error, Publication, Result};

use super::{
    Call, Detail, Notice, Reply, Search,
    directory::{Directory, taken_over},
    holders::Holders,
    protocol::{Down, Up, beacon},
};
use crate::{
    task::Stop,
    wire::{Channel, Channels, STALL_LIMIT, to_tensor},
};

/// How long a search with no timeout waits for a connected rank, once others have published. It is
/// what PyTorch's collectives allow.
const STRAGGLER_LIMIT: Duration = Duration::from_secs(600);

/// The root runs until this is dropped.
pub struct Root {
    service: Arc<Service>,
    beacon: Option<Publication>,
}

struct Service {
    tables: Mutex<Tables>,
    /// Notified when a waiting call may have its answer.
    changed: Notify,
    stop: Stop,
    connect_limit: Duration,
}

struct Tables {
    directory: Directory,
    holders: Holders,
    /// What ends each connection.
    clients: HashMap<u64, Stop>,
}

impl Root {
    pub fn start(channels: &Channels, name: &str, size: u32) -> Result<Self> {
        let (worker, mut listener) = (channels.worker(), channels.listen()?);
        // Far above any step of the user's, and above that of any earlier root.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let contact = to_tensor(listener.contact())?;
        let beacon = Some(worker.in_step(now | 1 << 63).publish(&beacon(name), contact)?);
        let (holders, clients, changed, stop) = Default::default();
        let tables = Mutex::new(Tables { directory: Directory::new(size), holders, clients });
        let connect_limit = worker.settings().connect_limit;
        let service = Arc::new(Service { tables, changed, stop, connect_limit });
        let accepting = service.clone();
        worker.runtime().spawn(async move {
            for client in 0.. {
                let Ok((channel, _)) = accepting.stop.unless(listener.accept()).await else {
                    break;
                };
                tokio::spawn(accepting.clone().serve(client, channel));
            }
        });
        Ok(Self { service, beacon })
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        self.service.stop.set(Error::unavailable("the publisher of rank 0 has closed"));
        self.beacon.take().map(|beacon| beacon.withdraw(Some(STALL_LIMIT)));
    }
}

impl Service {
    async fn serve(self: Arc<Self>, client: u64, mut channel: Channel<Up, Down>) {
        let evicted = self.tables.lock().clients.entry(client).or_default().clone();
        let (mut calls, mut aborts) = (FuturesUnordered::new(), HashMap::<u64, AbortHandle>::new());
        let reason = loop {
            let step = tokio::select! {
                biased;
                reason = self.stop.wait() => Err(reason),
                reason = evicted.wait() => Err(reason),
                Some(ended) = calls.next() => match ended {
                    Ok(down @ (number, _)) => {
                        aborts.remove(&number);
                        channel.send(&down)
                    }
                    Err(futures::future::Aborted) => Ok(()),
                },
                message = channel.next() => message.map(|message| match message {
                    Up::Call(number, call) => {
                        let down = move |reply: Result<_>| (number, reply.map_err(Into::into));
                        let (reply, abort) = abortable(self.call(client, call).map(down));
                        calls.push(reply);
                        aborts.insert(number, abort);
                    }
                    Up::Cancel(number) => aborts.remove(&number).iter().for_each(AbortHandle::abort),
                    Up::Notice(notice) => self.notice(client, notice),
                }),
            };
            if let Err(reason) = step {
                break reason;
            }
        };
        channel.close(reason);
        self.change(|Tables { directory, holders, clients }| {
            directory.disconnect(client);
            holders.leave(client);
            holders.end_update(client);
            clients.remove(&client);
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut Tables) -> T) -> T {
        let result = change(&mut self.tables.lock());
        self.changed.notify_waiters();
        result
    }

    fn notice(&self, client: u64, notice: Notice) {
        match notice {
            Notice::Retired(version) => self.change(|it| it.directory.retire(client, version)),
            Notice::Alive => self.tables.lock().holders.heard(client, Instant::now()),
            Notice::Holds(chunks) => self.tables.lock().holders.holds(client, chunks),
            Notice::Complete => self.tables.lock().holders.complete(client),
            Notice::Released => self.tables.lock().holders.leave(client),
        }
    }

    /// Makes the call's change at once, so that calls take effect in order.
    fn call(&self, client: u64, call: Call) -> BoxFuture<'_, Result<Reply>> {
        let now = Instant::now();
        let done = |result: Result<()>| ready(result.map(|()| Reply::Done)).boxed();
        let source = |relay| ready(Ok(Reply::Source(relay))).boxed();
        match call {
            Call::Hello => done(Ok(())),
            Call::Join(joiner) => done(self.change(|tables| {
                let rank = joiner.rank;
                let replaced = tables.directory.join(client, joiner, now)?;
                replaced.and_then(|it| tables.clients.get(&it)).map(|it| it.set(taken_over(rank)));
                Ok(())
            })),
            Call::Leave => {
                self.change(|it| it.directory.leave(client));
                done(Ok(()))
            }
            Call::Announce { holds, layout } => {
                let is_news = self.tables.lock().directory.announce(client, &holds, layout, now);
                if !matches!(is_news, Ok(false)) {
                    self.changed.notify_waiters();
                }
                done(is_news.map(drop))
            }
            Call::Unread(version) => {
                let unread =
                    move |it: &mut Tables| match it.holders.read_until(version, Instant::now()) {
                        None => Ok(Ok(Reply::Done)),
                        until => Err(until),
                    };
                self.until(unread).boxed()
            }
            Call::Belongs => self
                .until(move |it| {
                    it.directory.belongs(client).then_some(Ok(Reply::Done)).ok_or(None)
                })
                .boxed(),
            Call::Find(search) => self.find(client, search).boxed(),
            Call::Begin(version) => {
                self.tables.lock().holders.begin_update(client, version, now);
                done(Ok(()))
            }
            Call::Watch(departures) => {
                let updating = Updating(self, client);
                let gone = move |it: &mut Tables| {
                    let _updating = &updating;
                    it.directory.check_departures(departures).err().map(Err).ok_or(None)
                };
                self.until(gone).boxed()
            }
            Call::Enter { group, contact, topic } => {
                source(self.tables.lock().holders.enter(client, group, (contact, topic), now))
            }
            Call::Replace { ticket, is_slow } => {
                source(self.tables.lock().holders.replace(client, ticket, is_slow, now))
            }
            Call::Alternative => source(self.tables.lock().holders.alternative(client, now)),
        }
    }

    /// Asks `poll` after each change, and at the time that it names, until it has an answer.
    async fn until<T>(&self, mut poll: impl FnMut(&mut Tables) -> Result<T, Option<Instant>>) -> T {
        loop {
            let changed = self.changed.notified();
            let polled = poll(&mut self.tables.lock());
            match polled {
                Ok(answer) => return answer,
                Err(Some(again)) => _ = timeout_at(again.into(), changed).await,
                Err(None) => changed.await,
            }
        }
    }

    async fn find(&self, client: u64, search: Search) -> Result<Reply> {
        let (began, mut lacking_since) = (Instant::now(), None);
        self.until(|Tables { directory, holders, .. }| {
            let now = Instant::now();
            if let Some(found) = directory.find(&search) {
                if let (Ok(found), Detail::Update) = (&found, search.detail) {
                    holders.begin_update(client, found.version, now);
                }
                return Ok(found.map(Reply::Found));
            }
            let lack = directory.lacks_a_rank(search.want);
            lacking_since = lack.map(|lack| {
                lacking_since.filter(|it: &(bool, _)| it.0 == lack).unwrap_or((lack, now))
            });
            let (code, deadline) = match (search.timeout, lacking_since) {
                (Some(timeout), _) => (Code::DeadlineExceeded, began.checked_add(timeout)),
                (None, Some((true, since))) => {
                    (Code::Unavailable, Some(since + self.connect_limit))
                }
                (None, other) => (Code::DeadlineExceeded, other.map(|it| it.1 + STRAGGLER_LIMIT)),
            };
            match deadline {
                Some(deadline) if deadline <= now => {
                    Ok(Err(Error::new(code, directory.explain(search.want))))
                }
                later => Err(later),
            }
        })
        .await
    }
}

/// Counts a client as updating until it is dropped.
struct Updating<'a>(&'a Service, u64);

impl Drop for Updating<'_> {
    fn drop(&mut self) {
        self.0.change(|it| it.holders.end_update(self.1));
    }
}
