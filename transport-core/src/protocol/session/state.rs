//! One session: its frames, its link, and whether the peer is still there.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Attachment, Greeting, Journal, Standing,
    announcements::{Announcements, hash_key},
    credit::Credit,
    failover::Failover,
    heartbeat::{Beat, Heartbeat, Load},
    pings::Pings,
    prefetch::Prefetches,
    streams::Streams,
};
use crate::{
    Error, Result,
    protocol::{
        Action, Capabilities, Epoch, IdMap, PeerId, SessionId, TransferId,
        env::Env,
        ids::{Id, SendId},
        steps::Tombstones,
        wire::{Frame, Framing, GoodbyeReason, Marker, RawFrame},
    },
};

/// Dead steps of each kind that go ahead of a goodbye, after which no `Watch` gets its answer.
const LAST_STEPS: usize = 16;
/// Waiting for a slower reply would cost a blocked sender more than a write of its own costs us.
const QUICK_REPLY: Duration = Duration::from_micros(15);

pub struct Session {
    id: SessionId,
    peer: PeerId,
    incarnation: u64,
    journal: Journal,
    link: Link,
    /// The steps that the peer has aborted or ended, as far as it has told us.
    dead_steps: Tombstones,
    /// The step of our last `Watch`.
    watched: u64,

    /// The furthest that the peer's stream has come, whole frames or not. Replays do not count.
    position: u64,
    /// How often the bytes of a stream have been seen to come.
    stream_reports: u64,
    /// Whether either has grown since `checked_at`, and when it last had before that.
    has_new_bytes: bool,
    checked_at: Instant,
    alive_at: Instant,
    heartbeat: Heartbeat,

    /// The send behind each value that is mapped here.
    leases: IdMap<TransferId, SendId>,
    credit: Credit,
    announcements: Announcements,
    prefetches: Prefetches,
    streams: Streams,
    /// Whether we have announced a value just after a receive last took one of the peer's.
    has_replied: bool,
    /// Until when a value of ours counts as such a reply.
    reply_by: Option<Instant>,
    failover: Failover,
    pings: Pings,
}

enum Link {
    /// The worker's session with itself needs none.
    Local,
    /// `position` is that of the peer's stream when the link was made.
    Up {
        epoch: Epoch,
        since: Instant,
        position: u64,
        paths: Arc<[Capabilities]>,
    },
    Down {
        since: Instant,
    },
}

/// What a tick finds.
pub enum Liveness {
    /// With when to look again.
    Alive(Instant),
    /// The link has been silent for half its limit. The path may be dead, and not the peer.
    LinkSilent(Instant),
    /// The silence limit has passed.
    Dead,
}

impl Session {
    fn blank(env: &Env, (id, peer): (SessionId, PeerId), incarnation: u64, link: Link) -> Self {
        Self {
            id,
            peer,
            incarnation,
            journal: Journal::new(Framing::Plain),
            link,
            dead_steps: Tombstones::default(),
            watched: 0,
            position: 0,
            stream_reports: 0,
            has_new_bytes: false,
            checked_at: env.now(),
            alive_at: env.now(),
            heartbeat: Heartbeat::default(),
            leases: IdMap::default(),
            credit: Credit::new(0),
            announcements: Announcements::default(),
            prefetches: Prefetches::default(),
            streams: Streams::default(),
            has_replied: false,
            reply_by: None,
            failover: Failover::default(),
            pings: Pings::default(),
        }
    }

    pub fn local(env: &Env) -> Self {
        Self::blank(env, (SessionId::MIN, PeerId::LOCAL), env.incarnation(), Link::Local)
    }

    pub fn new(env: &Env, id: SessionId, peer: PeerId, greeting: &Greeting) -> Self {
        let checked = env.settings().checksum || greeting.checksum;
        let journal = Journal::new(if checked { Framing::Checked } else { Framing::Plain });
        let (credit, link) = (Credit::new(greeting.eager_window), Link::Down { since: env.now() });
        Self { journal, credit, ..Self::blank(env, (id, peer), greeting.incarnation, link) }
    }

    pub fn id(&self) -> SessionId {
        self.id
    }

    /// The peer's.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }

    pub fn is_checked(&self) -> bool {
        self.journal.framing() == Framing::Checked
    }

    pub fn journal(&mut self) -> &mut Journal {
        &mut self.journal
    }

    pub fn dead_steps(&mut self) -> &mut Tombstones {
        &mut self.dead_steps
    }

    /// Asks the peer to say when `step` is over. That holds for the whole session.
    #[inline]
    pub fn watch(&mut self, env: &mut Env, step: u64) {
        if step != 0 && self.peer != PeerId::LOCAL && self.watched != step {
            self.watched = step;
            self.send_lazily(env, &Frame::Watch { step });
        }
    }

    /// Tells the peer of `step` if that is over here, and says whether it is.
    pub fn report_step(&mut self, env: &mut Env, step: u64) -> bool {
        let is_over =
            env.dead_steps().frame(step).map(|it| self.journal.push(&it, |_| {})).is_some();
        if is_over {
            env.mark_unflushed(self.peer, true);
        }
        is_over
    }

    pub fn credit(&mut self) -> &mut Credit {
        &mut self.credit
    }

    pub fn prefetches(&mut self) -> &mut Prefetches {
        &mut self.prefetches
    }

    #[inline]
    pub fn streams(&mut self) -> &mut Streams {
        &mut self.streams
    }

    pub fn failover(&mut self) -> &mut Failover {
        &mut self.failover
    }

    pub fn is_retry_due(&self, now: Instant) -> bool {
        self.failover.is_retry_due(now)
    }

    pub fn standing(&self) -> Standing {
        Standing { session: Some(self.id), epoch: self.epoch() }
    }

    /// That of the link, if there is one.
    #[inline]
    pub fn epoch(&self) -> Option<Epoch> {
        if let Link::Up { epoch, .. } = self.link { Some(epoch) } else { None }
    }

    /// The transports of the link, if there is one.
    pub fn paths(&self) -> Option<&Arc<[Capabilities]>> {
        if let Link::Up { paths, .. } = &self.link { Some(paths) } else { None }
    }

    pub fn unlinked_since(&self) -> Option<Instant> {
        if let Link::Down { since } = self.link { Some(since) } else { None }
    }

    /// Carries on over a new link. A handshake does not show that the peer is alive, since the link
    /// may carry nothing.
    pub fn attach(&mut self, env: &mut Env, greeting: &Greeting, link: Attachment) -> Result<()> {
        let Attachment { epoch, offset, choice, paths, max_streamed, .. } = link;
        let (now, settings) = (env.now(), env.settings());
        self.journal.rewind(offset)?;
        self.prefetches.relink(paths.first().is_some_and(|path| path.exposes_ahead));
        self.streams.relink(settings.stream_bytes.unwrap_or(max_streamed));
        self.link = Link::Up { epoch, since: now, position: self.position, paths };
        self.failover.linked(choice, now, settings.link_limit());
        self.heartbeat = Heartbeat::new(greeting.silence_limit.min(settings.silence_limit));
        env.tick_peer_by(self.peer, self.heartbeat.after(env, now));
        self.acknowledge(env);
        Ok(())
    }

    /// Closes the link, and says whether there was one.
    pub fn detach(&mut self, env: &mut Env) -> bool {
        let Link::Up { since, position, .. } = self.link else { return false };
        self.link = Link::Down { since: env.now() };
        self.date_new_bytes();
        let carried_data = self.position > position;
        self.failover.unlinked(env.now() - since, carried_data, env.settings().link_limit());
        self.prefetches.relink(false);
        self.streams.relink(0);
        env.act(Action::CloseLink(self.peer, Vec::new()));
        true
    }

    /// Sends the last frame, and closes the link behind it.
    pub fn say_goodbye(&mut self, env: &mut Env, why: GoodbyeReason) {
        // A value that is still mapped here has been taken, but is not free: its fate stays open.
        // And after damage, values that have fully arrived are kept, and may yet be taken.
        let settled = self.leases.is_empty() && why != GoodbyeReason::Damaged;
        env.dead_steps()
            .latest_frames(LAST_STEPS)
            .for_each(|it| _ = self.journal.push(&it, |_| {}));
        // Lazily, so that it follows every other frame that is held back.
        self.send_lazily(env, &Frame::Goodbye { why, settled });
        if self.epoch().is_some() {
            self.link = Link::Down { since: env.now() };
            env.act(Action::CloseLink(self.peer, self.journal.take_unsent()));
        }
    }

    /// Queues a frame, with whatever `tail` writes.
    pub fn send_with(
        &mut self,
        env: &mut Env,
        frame: &Frame<'_>,
        tail: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        self.journal.push(frame, tail)?;
        env.mark_unflushed(self.peer, true);
        Ok(())
    }

    /// Queues a frame that has no tail, and so cannot be too large.
    pub fn send(&mut self, env: &mut Env, frame: &Frame<'_>) {
        let _ = self.send_with(env, frame, |_| {});
    }

    /// Like [`send`](Self::send), for a frame that may wait a moment to share a write with the next.
    #[inline]
    pub fn send_lazily(&mut self, env: &mut Env, frame: &Frame<'_>) {
        self.journal.hold(frame);
        env.mark_unflushed(self.peer, false);
    }

    /// We have announced a value on this key.
    #[inline]
    pub fn record_announced(&mut self, now: Instant, step: u64, edge: &str) {
        self.has_replied |= self.reply_by.is_some_and(|by| now < by);
        self.prefetches.record_announced(step, edge);
        let key = hash_key(step, edge);
        self.announcements.record_ours(key);
        self.streams.set_ready(key, false);
    }

    /// The peer has announced a value. `bulk_form` is its encoded form if it takes the bulk path.
    #[inline]
    pub fn record_seen(&mut self, edge: &str, is_streamable: bool, bulk_form: &[u8]) {
        self.announcements.record_theirs();
        self.prefetches.record_seen(edge, bulk_form);
        self.streams.record_seen(edge, is_streamable);
    }

    /// How many values the peer has announced.
    pub fn seen(&self) -> u64 {
        self.announcements.seen()
    }

    /// Whether a request from a peer that had `seen` this many of our values is for the next one on its
    /// key. Otherwise it may be for one that is on its way.
    pub fn is_for_next(&self, (step, edge): (u64, &str), seen: u64) -> bool {
        self.announcements.were_seen(hash_key(step, edge), seen)
    }

    /// A receive of the peer's waits on this key, or without `seen`, no longer does.
    pub fn on_ready(&mut self, (step, edge): (u64, &str), seen: Option<u64>) {
        let key = hash_key(step, edge);
        let is_ready = seen.is_some_and(|seen| self.announcements.were_seen(key, seen));
        self.streams.set_ready(key, is_ready);
    }

    /// Tells the peer that a receive has taken a small value. That waits for another frame only if
    /// one is likely to come soon: the last take had a quick reply, or `more` values are there to take.
    #[inline]
    pub fn send_taken(&mut self, env: &mut Env, id: SendId, more: bool) {
        let may_wait = std::mem::take(&mut self.has_replied) || more;
        self.reply_by = Some(env.now() + QUICK_REPLY);
        self.journal.hold(&Frame::Taken { id });
        env.mark_unflushed(self.peer, !may_wait);
    }

    /// Bytes of a stream have come, which shows that the peer is alive.
    pub fn record_streamed(&mut self) {
        (self.stream_reports, self.has_new_bytes) = (self.stream_reports + 1, true);
    }

    /// A number that grows with anything new from the peer.
    fn activity(&self) -> u64 {
        self.position + self.stream_reports
    }

    /// Takes the first frame of `bytes`, if it is all there.
    ///
    /// # Errors
    /// `DataLoss` if it is damaged. Any other error means that the peer has broken the protocol.
    #[inline]
    pub fn next_frame<'a>(
        &mut self,
        env: &mut Env,
        bytes: &'a [u8],
    ) -> Result<Option<RawFrame<'a>>> {
        if self.journal.is_overfull() {
            return Err(Error::protocol("it asks for more and more, but acknowledges nothing"));
        }
        let frame = self.journal.framing().first(bytes)?;
        // What follows a frame may be a marker, which is no part of this stream of bytes.
        let len = match &frame {
            Some(frame) => frame.len,
            None if Marker::starts(bytes) || bytes.len() < size_of::<u32>() => 0,
            None => bytes.len(),
        };
        let reached = self.journal.received() + len as u64;
        self.has_new_bytes |= reached > self.position;
        self.position = self.position.max(reached);
        if frame.as_ref().is_some_and(|frame| self.journal.count_received(frame.len)) {
            let ack = self.ack();
            self.send_lazily(env, &ack);
        }
        Ok(frame)
    }

    fn ack(&mut self) -> Frame<'static> {
        self.heartbeat.record_sent_ack();
        self.journal.ack()
    }

    pub fn acknowledge(&mut self, env: &mut Env) {
        let ack = self.ack();
        self.send(env, &ack);
    }

    /// Heartbeats are timed exactly, so that an outage is not taken for longer than it is.
    pub fn on_ack(&mut self, env: &Env, offset: u64, load: Option<Load>) -> Result<()> {
        self.heartbeat.record_heard(env.now(), load);
        if self.has_new_bytes {
            self.alive_at = env.now();
        }
        self.journal.acknowledge(offset)
    }

    /// New bytes came at some time since the last check. Assuming the earliest keeps the limit.
    fn date_new_bytes(&mut self) {
        if std::mem::take(&mut self.has_new_bytes) {
            self.alive_at = self.alive_at.max(self.checked_at);
        }
    }

    fn beat(&mut self, env: &mut Env, load: Load) {
        let (needs_ping, offset) = (self.heartbeat.needs_ping(load), self.journal.received());
        match self.heartbeat.beat(env, load) {
            Beat::Nothing => {}
            Beat::Ack => self.acknowledge(env),
            Beat::WithLoad => self.send(env, &Frame::Beat { offset, idle: load == Load::Idle }),
        }
        if needs_ping {
            self.send(env, &Frame::Ping);
        }
    }

    /// Sends a heartbeat if one is due. If `we_stalled`, the silence so far is our own.
    pub fn tick(&mut self, env: &mut Env, load: Load, we_stalled: bool) -> Liveness {
        let (now, is_linked) = (env.now(), self.epoch().is_some());
        if now >= self.heartbeat.after(env, self.checked_at) || self.has_new_bytes && !is_linked {
            self.date_new_bytes();
            self.checked_at = now;
            self.journal.shrink();
            if is_linked {
                self.beat(env, load);
            }
        }
        if let Some(until) = self.heartbeat.excused_until(load).filter(|_| is_linked) {
            self.alive_at = self.alive_at.max(until.min(now));
        }
        if we_stalled {
            self.alive_at = now;
        }
        let (next_beat, link_limit) =
            (self.heartbeat.after(env, self.checked_at), env.settings().link_limit());
        let give_up = self.alive_at + env.settings().silence_limit;
        let next = if give_up > now { next_beat.min(give_up) } else { next_beat };
        match self.link {
            _ if self.has_new_bytes => Liveness::Alive(next),
            _ if now >= give_up => Liveness::Dead,
            Link::Up { since, .. }
                if now >= self.alive_at + link_limit / 2 && now >= since + link_limit / 4 =>
            {
                Liveness::LinkSilent(next)
            }
            _ => Liveness::Alive(next),
        }
    }

    /// How much of the silence limit has passed.
    pub fn silence(&self, now: Instant) -> Duration {
        if self.has_new_bytes {
            Duration::ZERO
        } else {
            now.saturating_duration_since(self.alive_at)
        }
    }

    /// Asks for an acknowledgement, unless the last request has had none.
    pub fn ping(&mut self, env: &mut Env) {
        if self.peer != PeerId::LOCAL && !self.owes_a_ping() {
            self.pings.record_sent(self.activity(), env.now());
            self.send(env, &Frame::Ping);
        }
    }

    pub fn owes_a_ping(&self) -> bool {
        self.pings.unanswered(self.activity()).is_some()
    }

    pub fn is_stalled(&self, now: Instant) -> bool {
        self.pings.is_stalled(self.activity(), now)
    }

    /// A receive from any peer has given up this one's value.
    pub fn record_preempted(&mut self) {
        self.pings.record_preempted();
    }

    /// A value has come on request, so the peer works, and so does the bulk path if it `was_bulk`.
    pub fn record_receive(&mut self, was_bulk: bool) {
        if was_bulk {
            self.failover.reset_failures();
        }
        self.pings = Pings::default();
    }

    pub fn begin_lease(&mut self, lease: TransferId, send: SendId) {
        self.leases.insert(lease, send);
    }

    /// The last view of a mapped value is gone, so its delivery may resolve.
    pub fn end_lease(&mut self, env: &mut Env, lease: TransferId) {
        if let Some(id) = self.leases.remove(&lease) {
            self.send(env, &Frame::Taken { id });
        }
    }
}
