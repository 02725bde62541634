//! One worker and its peers, on links that deliver at once, for tests of what is written and when.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    Code, Error, Key, Result, Select, Settings, Value, WorkerName,
    protocol::{
        Attachment, Choice, Effect, Epoch, Greeting, Journal, Machine, Outcome, PeerId,
        ReceiveRequest, Selection, Slot, Urgency, Wanted, ids::Id,
    },
    value::{Claimed, Outgoing, codec},
};

pub const HUB: usize = 0;
pub const TICK: Duration = Duration::from_millis(100);

/// Worker 0 and its peers.
pub struct Star {
    pub machines: Vec<Machine>,
    /// For each peer: the epoch of its link, and whether that delivers.
    pub links: Vec<(Epoch, bool)>,
    pub now: Instant,
    /// Bytes on their way, from one worker to another.
    pub in_flight: Vec<(usize, usize, Vec<u8>)>,
    /// The receiver and the size of each write.
    pub writes: Vec<(usize, usize)>,
    /// How soon the last write was wanted.
    pub urgency: Option<Urgency>,
    pub ended: Vec<(Arc<Slot>, Result<Outcome>)>,
    pub selections: Vec<Selection>,
}

pub fn name(worker: usize) -> WorkerName {
    WorkerName::new("w", 0, worker as u32).unwrap()
}

pub fn outgoing(value: impl Into<Value>) -> Outgoing {
    Claimed::source(value.into()).and_then(Outgoing::new).unwrap()
}

impl Star {
    pub fn new(peers: usize) -> Self {
        let (now, settings) = (Instant::now(), Arc::new(Settings::default()));
        let machine = |at| Machine::new(name(at), 1 + at as u64, settings.clone(), now);
        let (machines, links) =
            ((0..=peers).map(machine).collect(), vec![(Epoch::MIN, true); peers + 1]);
        let (in_flight, writes, urgency, ended, selections) = Default::default();
        let mut star = Self { machines, links, now, in_flight, writes, urgency, ended, selections };
        (1..=peers).for_each(|peer| star.link(peer, false));
        star.writes.clear();
        star
    }

    /// Gives `peer` a new link, in its old session or a new one.
    pub fn link(&mut self, peer: usize, resumed: bool) {
        let greeting = |of: usize| Greeting {
            name: name(of),
            incarnation: 1 + of as u64,
            silence_limit: Duration::from_secs(10),
            eager_window: 1 << 20,
            checksum: false,
            advertised: None,
            we_dialled: true,
        };
        let epoch = Epoch::new(self.links[peer].0.number() + 1);
        let old = self.machines[HUB].standing(&greeting(peer)).unwrap().0.session;
        let session = old.filter(|_| resumed).unwrap_or(epoch.first_of_session());
        self.in_flight.retain(|&(from, to, _)| from + to != peer);
        self.links[peer] = (epoch, true);
        let sides = [(HUB, greeting(peer)), (peer, greeting(HUB))];
        let handled =
            sides.each_ref().map(|(at, other)| self.machines[*at].prepare(other, session));
        for ((at, other), offset) in sides.iter().zip(handled.into_iter().rev()) {
            let (choice, paths) = (Choice::default(), [].into());
            let link =
                Attachment { session, resumed, epoch, offset, choice, paths, max_streamed: 0 };
            self.input(*at, |machine| machine.attach(other, link)).unwrap();
        }
        self.settle();
    }

    pub fn input<R>(&mut self, worker: usize, input: impl FnOnce(&mut Machine) -> R) -> R {
        let (machine, mut written) = (&mut self.machines[worker], Vec::new());
        machine.set_time(self.now);
        let result = input(machine);
        machine.flush(|peer, journal, urgency| {
            self.urgency = Some(urgency);
            written.push((peer, take_unsent(journal)));
        });
        for (peer, bytes) in written {
            let to = machine.view().owners().0.peers.get(peer).unwrap().name().clone();
            let to = (0..self.links.len()).find(|at| name(*at) == to).unwrap();
            self.writes.push((to, bytes.len()));
            self.in_flight.push((worker, to, bytes));
        }
        machine.take_actions().for_each(drop);
        let mut effects = Vec::new();
        machine.take_effects(&mut effects);
        for effect in effects {
            match effect {
                Effect::Complete(slot, result) => self.ended.push((slot, result)),
                Effect::Select(selection) => self.selections.push(*selection),
                _ => {}
            }
        }
        result
    }

    pub fn settle(&mut self) {
        while let Some(at) = self.in_flight.iter().position(|it| self.links[it.0 + it.1].1) {
            let (from, to, bytes) = self.in_flight.remove(at);
            let (peer, epoch) = (self.id(to, from), self.links[from + to].0);
            self.input(to, |machine| machine.ingest(peer, epoch, &bytes, false));
        }
    }

    pub fn with<R>(&mut self, worker: usize, input: impl FnOnce(&mut Machine) -> R) -> R {
        let result = self.input(worker, input);
        self.settle();
        result
    }

    pub fn id(&mut self, at: usize, of: usize) -> PeerId {
        self.machines[at].peer_id(&name(of))
    }

    pub fn pass(&mut self, ticks: u32) {
        for _ in 0..ticks {
            self.now += TICK;
            (0..self.machines.len()).for_each(|worker| _ = self.with(worker, Machine::tick));
        }
    }

    pub fn send(&mut self, from: usize, to: usize, step: u64) -> Arc<Slot> {
        let (peer, key) = (self.id(from, to), Key::new(name(from), name(to), "k"));
        let sent = self.with(from, |machine| {
            machine.mark_unflushed(peer);
            machine.send(peer, (step, &key), outgoing(Value::Dead), |_| {})
        });
        sent.unwrap().slot
    }

    pub fn request(
        &mut self,
        at: usize,
        from: usize,
        step: u64,
        wanted: Wanted,
    ) -> (Option<PeerId>, ReceiveRequest) {
        let peer = wanted.names_peer().then(|| self.id(at, from));
        let (key, placement) = (Key::new(name(from), name(at), "k"), Default::default());
        (peer, ReceiveRequest { step, key, wanted, out: None, placement })
    }

    pub fn receive(&mut self, at: usize, from: usize, step: u64, wanted: Wanted) -> Arc<Slot> {
        let (peer, request) = self.request(at, from, step, wanted);
        self.with(at, |machine| machine.receive(peer, request)).unwrap().slot
    }

    pub fn fetch(&mut self, version: u64, select: &Select) -> Arc<Slot> {
        let selection = codec::select_to_bytes(select, &Settings::default()).unwrap();
        let (latest, purpose, waits) = (false, crate::protocol::FetchPurpose::Read, true);
        self.receive(1, HUB, version, Wanted::Fetch { selection, latest, purpose, waits })
    }

    pub fn abort(&mut self, step: u64) {
        self.with(HUB, |it| it.abort(step, Some(Error::new(Code::Internal, "no")))).unwrap();
    }

    /// `None` while it is pending.
    pub fn result(&self, slot: &Arc<Slot>) -> Option<Result<(), Code>> {
        let (_, result) = self.ended.iter().find(|it| Arc::ptr_eq(&it.0, slot))?;
        Some(result.as_ref().map(drop).map_err(Error::code))
    }

    /// Who has been written to since the last call.
    pub fn take_receivers(&mut self) -> Vec<usize> {
        self.writes.drain(..).map(|(to, _)| to).collect()
    }
}

fn take_unsent(journal: &mut Journal) -> Vec<u8> {
    let mut bytes = Vec::new();
    journal.send_to(&mut bytes, usize::MAX);
    bytes
}
