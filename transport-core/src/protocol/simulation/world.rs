//! Machines joined by links and tasks that move only when a seeded generator says so.

use std::{
    collections::VecDeque,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use super::{
    fabric::Fabric,
    random::Random,
    stream::{self, Half, Item, Reader},
    task::{Coverage, Surroundings, Task},
};
use crate::{
    Error, Result, Settings, Value, WorkerName,
    protocol::{
        Action, Attachment, BulkPath, Capabilities, Choice, Destination, DialFailure, Effect,
        Epoch, Greeting, Job, Machine, Marker, Outcome, PeerId, Selection, Slot, Source, TaskId,
        TransferId, Urgency, Work, ids::Id,
    },
};

pub const WORKERS: usize = 3;

/// Its number is also its epoch.
struct Link {
    ends: [End; 2],
    paths: usize,
}

#[derive(Clone)]
struct End {
    worker: usize,
    /// That worker's id for the other one.
    peer: PeerId,
    /// The frames on their way to it.
    incoming: Vec<u8>,
    /// What goes between those, each with how many of their bytes come before it.
    items: VecDeque<(usize, Item)>,
    is_open: bool,
    /// Whether its machine has said that it has streams to write.
    has_streams: bool,
}

/// A stream's half at one end of a link, and whether it has been told to stop.
struct Stream {
    end: (usize, usize),
    half: Half,
    is_stopped: bool,
}

pub struct World {
    pub random: Random,
    /// Whether sessions have checksums.
    pub checked: bool,
    /// Whether most links push, and so prefetch.
    pub mostly_pushes: bool,
    /// Whether most links stream.
    pub streams_values: bool,
    pub machines: Vec<Machine>,
    /// What has completed, in order.
    pub completions: Vec<(Arc<Slot>, Result<Outcome>)>,
    pub coverage: Coverage,
    now: Instant,
    links: Vec<Link>,
    /// The ends that are open, as a link and a side.
    open_ends: Vec<(usize, usize)>,
    tasks: Vec<(usize, Task)>,
    streams: Vec<Stream>,
    selections: Vec<(usize, Selection)>,
    fabric: Fabric,
    /// Those of mapped receives, by where their callers wait.
    leases: Vec<(Arc<Slot>, PeerId, TransferId)>,
}

pub fn name(worker: usize) -> WorkerName {
    static NAMES: LazyLock<[WorkerName; WORKERS]> =
        LazyLock::new(|| std::array::from_fn(|at| WorkerName::new("w", 0, at as u32).unwrap()));
    NAMES[worker].clone()
}

pub fn incarnation(machine: &Machine) -> u64 {
    machine.view().owners().0.env.incarnation()
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (machines, completions, coverage, links, open_ends, tasks, fabric, leases) =
            Default::default();
        let (random, checked, now) = (Random::new(seed), seed % 4 == 3, Instant::now());
        let mut world = Self {
            random,
            checked,
            mostly_pushes: false,
            streams_values: false,
            streams: Vec::new(),
            machines,
            completions,
            coverage,
            now,
            links,
            open_ends,
            tasks,
            selections: Vec::new(),
            fabric,
            leases,
        };
        world.machines = (0..WORKERS).map(|worker| world.new_machine(worker, |_| {})).collect();
        world
    }

    pub fn pick(&mut self, bound: usize) -> usize {
        self.random.pick(bound)
    }

    pub fn new_machine(&mut self, worker: usize, tune: fn(&mut Settings)) -> Machine {
        static SETTINGS: LazyLock<Settings> = LazyLock::new(Settings::default);
        let mut settings = Settings { eager_bytes: 16, ..SETTINGS.clone() };
        tune(&mut settings);
        Machine::new(name(worker), 1 + self.pick(1 << 40) as u64, settings.into(), self.now)
    }

    /// The link that `worker` has to `peer`, and its side of that.
    fn link_to(
        links: &[Link],
        open: &[(usize, usize)],
        worker: usize,
        peer: PeerId,
    ) -> (usize, usize) {
        let is_it = |&(link, side): &(usize, usize)| {
            (links[link].ends[side].worker, links[link].ends[side].peer) == (worker, peer)
        };
        open.iter().copied().find(is_it).expect("the machine uses a link that it does not have")
    }

    /// Gives a machine an input, and carries out what follows.
    pub fn with<R>(&mut self, worker: usize, input: impl FnOnce(&mut Machine) -> R) -> R {
        let Self { machines, links, open_ends, tasks, streams, .. } = self;
        let (machine, mut effects) = (&mut machines[worker], Vec::new());
        machine.set_time(self.now);
        let result = input(machine);
        machine.flush(|peer, journal, urgency| {
            let (link, side) = Self::link_to(links, open_ends, worker, peer);
            links[link].ends[side].has_streams |= urgency == Urgency::Streams;
            journal.send_to(&mut links[link].ends[1 - side].incoming, usize::MAX);
        });
        for action in machine.take_actions() {
            let find = |id| tasks.iter().position(|it| (it.0, it.1.id()) == (worker, id));
            let stream = streams.iter_mut().find(|it| {
                let is_ours = links[it.end.0].ends[it.end.1].worker == worker;
                is_ours && matches!(&action, Action::Command(id, _) | Action::Stop(id) if *id == it.half.id())
            });
            match (stream, &action) {
                (Some(Stream { half: Half::Source(it), .. }), Action::Command(..)) => it.settle(),
                (Some(stream), _) => stream.is_stopped = true,
                (None, _) => {}
            }
            match action {
                Action::Start(job) => {
                    let link =
                        job.peer().map(|peer| Self::link_to(links, open_ends, worker, peer).0);
                    if let Job::Receive(job) = &*job
                        && matches!(&job.destination, Destination::New(_, it) if it.mapped)
                    {
                        let peer =
                            if let Source::Link(peer) = job.source { peer } else { PeerId::LOCAL };
                        self.leases.push((job.slot.clone().unwrap(), peer, job.id));
                    }
                    tasks.push((worker, Task::new(*job, link.map_or(0, |link| links[link].paths))));
                }
                Action::Command(id, command) => _ = find(id).map(|at| tasks[at].1.command(command)),
                Action::Stop(id) => _ = find(id).map(|at| tasks[at].1.stop()),
                Action::CloseLink(peer, last_bytes) => {
                    let end @ (link, side) = Self::link_to(links, open_ends, worker, peer);
                    open_ends.retain(|open| *open != end);
                    links[link].ends[side].is_open = false;
                    links[link].ends[1 - side].incoming.extend(last_bytes);
                }
                Action::Admission { .. } => {}
            }
        }
        machine.take_effects(&mut effects);
        for effect in effects {
            match effect {
                Effect::Complete(slot, result) => self.completions.push((slot, result)),
                Effect::Select(selection) => self.selections.push((worker, *selection)),
                _ => {}
            }
        }
        result
    }

    /// The caller of a receive drops its views, if it has any.
    pub fn end_leases(&mut self, worker: usize, slot: &Arc<Slot>) {
        let leases = Vec::from_iter(self.leases.extract_if(.., |it| Arc::ptr_eq(&it.0, slot)));
        for (_, peer, lease) in leases {
            self.with(worker, |machine| machine.end_lease(peer, lease));
        }
    }

    /// Whether a task of `worker` could still read or write `memory`.
    pub fn is_in_use(&self, worker: usize, memory: &Value) -> bool {
        self.tasks.iter().any(|(owner, task)| *owner == worker && task.touches(memory))
            || self
                .streams
                .iter()
                .any(|it| self.end(it.end).worker == worker && it.half.touches(memory))
    }

    fn end(&self, (link, side): (usize, usize)) -> &End {
        &self.links[link].ends[side]
    }

    pub fn holds_a_staging_slot(&self) -> bool {
        self.tasks.iter().any(|(_, task)| task.holds_a_slot())
    }

    pub fn greeting(&self, of: usize) -> Greeting {
        Greeting {
            name: name(of),
            incarnation: incarnation(&self.machines[of]),
            silence_limit: Duration::from_secs(10),
            // Room for two eager values.
            eager_window: 1400,
            checksum: self.checked,
            advertised: None,
            we_dialled: true,
        }
    }

    fn new_path(&mut self) -> Capabilities {
        use BulkPath::{None, Pull, Push};
        let is_any = !self.mostly_pushes || self.random.one_in(8);
        let bulk_path = if is_any { [Push, Push, Pull, Pull, None][self.pick(5)] } else { Push };
        Capabilities { bulk_path, exposes_ahead: bulk_path == Push, mixes_types: true }
    }

    pub fn handshake(&mut self, a: usize, b: usize) {
        let sides = [(a, self.greeting(b)), (b, self.greeting(a))];
        let [Ok((ours, _)), Ok((theirs, _))] =
            sides.each_ref().map(|(at, peer)| self.with(*at, |machine| machine.standing(peer)))
        else {
            return;
        };
        if ours == theirs && ours.epoch.is_some() {
            return;
        }
        let (link, resumed) =
            (self.links.len(), ours.session.filter(|_| ours.session == theirs.session));
        let epoch = Epoch::new(link as u64);
        let (session, resumed) = (resumed.unwrap_or(epoch.first_of_session()), resumed.is_some());
        let handled =
            sides.each_ref().map(|(at, peer)| self.with(*at, |it| it.prepare(peer, session)));
        let ends = sides.each_ref().map(|&(worker, ref peer)| {
            let peer = self.machines[worker].peer_id(&peer.name);
            End {
                worker,
                peer,
                incoming: Vec::new(),
                items: VecDeque::new(),
                is_open: true,
                has_streams: false,
            }
        });
        let paths: Arc<[_]> = (0..[1, 1, 2][self.pick(3)]).map(|_| self.new_path()).collect();
        self.links.push(Link { ends, paths: paths.len() });
        self.open_ends.extend([(link, 0), (link, 1)]);
        for ((at, peer), offset) in sides.iter().zip(handled.into_iter().rev()) {
            let choice = Choice { connected: vec!["sim".into()], missed: Vec::new() };
            // The two ends need not agree, and the middle limit parts the two larger sizes.
            let max_streamed =
                if self.streams_values { [0, 64, 99, 99, 99, 99][self.pick(6)] } else { 0 };
            let paths = paths.clone();
            let link = Attachment { session, resumed, epoch, offset, choice, paths, max_streamed };
            self.with(*at, |machine| machine.attach(peer, link)).unwrap();
        }
    }

    /// Hands one end of a link some of its bytes, or the news that the other end has gone.
    fn deliver(&mut self, end @ (link, side): (usize, usize), all: bool) -> bool {
        let End { worker, peer, incoming, items, is_open, .. } = self.end(end).clone();
        let is_empty = incoming.is_empty() && items.is_empty();
        if !is_open || is_empty && self.end((link, 1 - side)).is_open {
            return false;
        }
        let (epoch, frames) =
            (Epoch::new(link as u64), items.front().map_or(incoming.len(), |it| it.0));
        if frames == 0 && !is_empty {
            self.read_item(end, !all);
            return true;
        }
        let len = if all { frames } else { self.pick(frames + 1) };
        // A reader hands over the marker that follows, and the machine has to stop there.
        let marker = Marker::End { id: Id::new(0), checksum: 0 }.encode();
        let after = if len == frames && !items.is_empty() { &marker[..] } else { &[] };
        let bytes = [&incoming[..len], after].concat();
        let handled = self.with(worker, |it| it.ingest(peer, epoch, &bytes, !all));
        assert!(handled <= len || !self.end(end).is_open, "a marker was taken for a frame");
        let (End { incoming, items, .. }, handled) =
            (&mut self.links[link].ends[side], handled.min(len));
        incoming.drain(..handled);
        items.iter_mut().for_each(|(before, _)| *before -= handled);
        if is_empty {
            self.with(worker, |it| it.link_lost(peer, epoch, Error::unavailable("closed")));
        }
        true
    }

    fn read_item(&mut self, end @ (link, side): (usize, usize), has_faults: bool) {
        let Self { machines, links, streams, random, coverage, .. } = self;
        let End { worker, peer, items, .. } = &mut links[link].ends[side];
        let (worker, (_, item)) = (*worker, items.pop_front().unwrap());
        let old =
            streams.extract_if(.., |it| it.end == end && matches!(it.half, Half::Sink(_))).next();
        let stopped = old.as_ref().filter(|it| it.is_stopped).map(|it| it.half.id());
        let sink =
            old.and_then(|it| if let Half::Sink(sink) = it.half { Some(sink) } else { None });
        let (machine, link) = (&mut machines[worker], (*peer, Epoch::new(link as u64)));
        machine.set_time(self.now);
        let sink = Reader { machine, link, random, coverage, has_faults }.read(item, sink);
        streams.extend(sink.map(Half::Sink).map(|half| Stream {
            end,
            is_stopped: stopped == Some(half.id()),
            half,
        }));
        self.with(worker, |_| {});
    }

    /// Has the writer of one end begin a stream, or write the next part of one.
    fn write_item(&mut self, end @ (link, side): (usize, usize)) -> bool {
        let (&End { worker, peer, has_streams, .. }, epoch) =
            (self.end(end), Epoch::new(link as u64));
        let at =
            self.streams.iter().position(|it| it.end == end && matches!(it.half, Half::Source(_)));
        let Some(at) = at else {
            let job = has_streams.then(|| self.machines[worker].next_stream(peer, epoch)).flatten();
            self.links[link].ends[side].has_streams = job.is_some();
            let source = job.map(|job| Half::Source(stream::Source::new(job, &mut self.random)));
            self.streams.extend(source.map(|half| Stream { end, half, is_stopped: false }));
            self.with(worker, |_| {});
            return has_streams;
        };
        let (id, Half::Source(source)) = (self.streams[at].half.id(), &mut self.streams[at].half)
        else {
            unreachable!()
        };
        if source.is_waiting() {
            return false;
        }
        let (item, other) = (source.next(&mut self.random), &mut self.links[link].ends[1 - side]);
        let is_over = matches!(item, Item::Marker(Marker::End { .. }));
        other.items.push_back((other.incoming.len(), item));
        if let (true, TaskId::Serve(id)) = (is_over, id) {
            self.streams.remove(at);
            // The peer may take the value, and say so, before the writer has reported.
            if self.random.one_in(4) {
                while self.deliver((link, 1 - side), true) || self.deliver(end, true) {}
            }
            self.with(worker, |machine| machine.served(id, Ok(()), Work::default()));
        }
        true
    }

    /// Ends a stream that has been told to stop. Until then it may get further.
    fn stop_a_stream(&mut self) -> bool {
        let stopped = self.streams.extract_if(.., |it| it.is_stopped).next();
        stopped
            .map(|it| self.with(self.end(it.end).worker, |machine| it.half.stop(machine)))
            .is_some()
    }

    /// Has one end find its link broken. What was on its way there is lost.
    pub fn break_a_link(&mut self) {
        let at = self.pick(self.open_ends.len().max(1));
        if let Some(&(link, side)) = self.open_ends.get(at) {
            let (End { worker, peer, .. }, epoch) =
                (&self.links[link].ends[side], Epoch::new(link as u64));
            let (worker, peer) = (*worker, *peer);
            self.with(worker, |it| it.link_lost(peer, epoch, Error::unavailable("reset")));
        }
    }

    /// Flips one bit of what is on its way to one end, where a checksum can find that.
    pub fn flip_a_bit(&mut self) {
        let mut ends = self.open_ends.clone();
        ends.retain(|&end| self.checked && !self.end(end).incoming.is_empty());
        if let Some(&(link, side)) = ends.get(self.pick(ends.len().max(1))) {
            let bytes = &mut self.links[link].ends[side].incoming;
            let bit = self.random.pick(8 * bytes.len());
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
    }

    pub fn restart(&mut self, worker: usize) {
        self.machines[worker] = self.new_machine(worker, |_| {});
        self.selections.retain(|(owner, _)| *owner != worker);
        for (_, task) in self.tasks.extract_if(.., |(owner, _)| *owner == worker) {
            task.close_exposures(&mut self.fabric);
        }
        self.streams.retain(|it| self.links[it.end.0].ends[it.end.1].worker != worker);
        for end in self.links.iter_mut().flat_map(|link| &mut link.ends) {
            end.is_open &= end.worker != worker;
        }
        self.open_ends.retain(|&(link, side)| self.links[link].ends[side].is_open);
    }

    pub fn refuse_dial(&mut self, worker: usize, other: usize) {
        let now = self.now;
        self.with(worker, |machine| {
            let peer = machine.peer_id(&name(other));
            machine.dial_failed(peer, now, DialFailure::Refused, Error::unavailable("refused"));
        });
    }

    pub fn pass_time(&mut self, time: Duration) {
        self.now += time;
        (0..WORKERS).for_each(|worker| _ = self.with(worker, Machine::tick));
    }

    /// Lets a task take one step, if it can.
    fn work(&mut self, at: usize, has_faults: bool) -> bool {
        let Self { machines, tasks, fabric, random, coverage, .. } = self;
        let Some((worker, task)) = tasks.get_mut(at).filter(|(_, task)| task.can_step(fabric))
        else {
            return false;
        };
        let (worker, machine) = (*worker, &mut machines[*worker]);
        match task.step(&mut Surroundings { machine, fabric, random, coverage, has_faults }) {
            None => self.with(worker, |_| {}),
            Some(result) => {
                let (_, task) = tasks.remove(at);
                task.close_exposures(fabric);
                self.with(worker, |machine| task.end(machine, result));
            }
        }
        true
    }

    /// Runs the latest selection, if there is one.
    fn select(&mut self) -> bool {
        let Some((worker, selection)) = self.selections.pop() else { return false };
        let selected = selection.run();
        self.with(worker, |machine| machine.selected(selected));
        true
    }

    /// Lets one selection, one link, one task or one lent push make some progress.
    pub fn nudge(&mut self) {
        if !self.selections.is_empty() && self.random.one_in(8) {
            self.select();
            return;
        }
        let (ends, tasks) = (self.open_ends.len(), self.tasks.len());
        let choice = self.pick((ends + tasks + self.fabric.lent_count()).max(1));
        if choice < ends {
            let (end, all) = (self.open_ends[choice], self.pick(2) == 0);
            self.deliver(end, all);
            if self.streams_values {
                (0..self.pick(4)).for_each(|_| _ = self.write_item(end));
                (0..self.pick(2)).for_each(|_| _ = self.stop_a_stream());
            }
        } else if choice < ends + tasks {
            (0..=self.pick(4)).for_each(|_| _ = self.work(choice - ends, true));
        } else if self.fabric.lent_count() > 0 {
            self.fabric.finish_push(choice - ends - tasks);
        }
    }

    /// Runs every link and task until none can move.
    pub fn settle(&mut self) {
        loop {
            let delivered =
                (0..self.open_ends.len()).any(|at| self.deliver(self.open_ends[at], true));
            let streamed = self.stop_a_stream()
                || (0..self.open_ends.len()).any(|at| self.write_item(self.open_ends[at]));
            if delivered
                || streamed
                || self.select()
                || (0..self.tasks.len()).any(|at| self.work(at, false))
            {
                continue;
            }
            if self.fabric.lent_count() == 0 {
                return;
            }
            self.fabric.finish_push(0);
        }
    }
}
