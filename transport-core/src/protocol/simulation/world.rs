//! Machines joined by links and tasks that move only when a seeded generator says so.

use std::{
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use super::{
    fabric::Fabric,
    random::Random,
    task::{Coverage, Surroundings, Task},
};
use crate::{
    Error, Result, Settings, Value, WorkerName,
    protocol::{
        Action, Attachment, BulkPath, Capabilities, Choice, Destination, DialFailure, Effect,
        Epoch, Greeting, Job, Machine, Outcome, PeerId, Selection, Slot, Source, TransferId,
        ids::Id,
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
    /// The bytes on their way to it.
    incoming: Vec<u8>,
    is_open: bool,
}

pub struct World {
    pub random: Random,
    /// Whether sessions have checksums.
    pub checked: bool,
    /// Whether most links push, and so prefetch.
    pub mostly_pushes: bool,
    pub machines: Vec<Machine>,
    /// What has completed, in order.
    pub completions: Vec<(Arc<Slot>, Result<Outcome>)>,
    pub coverage: Coverage,
    now: Instant,
    links: Vec<Link>,
    /// The ends that are open, as a link and a side.
    open_ends: Vec<(usize, usize)>,
    tasks: Vec<(usize, Task)>,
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
        let Self { machines, links, open_ends, tasks, .. } = self;
        let (machine, mut effects) = (&mut machines[worker], Vec::new());
        machine.set_time(self.now);
        let result = input(machine);
        machine.flush(|peer, journal, _| {
            let (link, side) = Self::link_to(links, open_ends, worker, peer);
            links[link].ends[1 - side].incoming.extend(journal.unsent());
            journal.mark_sent(usize::MAX);
        });
        for action in machine.take_actions() {
            let find = |id| tasks.iter().position(|it| (it.0, it.1.id()) == (worker, id));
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
            End { worker, peer, incoming: Vec::new(), is_open: true }
        });
        let paths: Arc<[_]> = (0..[1, 1, 2][self.pick(3)]).map(|_| self.new_path()).collect();
        self.links.push(Link { ends, paths: paths.len() });
        self.open_ends.extend([(link, 0), (link, 1)]);
        for ((at, peer), offset) in sides.iter().zip(handled.into_iter().rev()) {
            let choice = Choice { connected: vec!["sim".into()], missed: Vec::new() };
            let link = Attachment { session, resumed, epoch, offset, choice, paths: paths.clone() };
            self.with(*at, |machine| machine.attach(peer, link)).unwrap();
        }
    }

    /// Hands one end of a link some of its bytes, or the news that the other end has gone.
    fn deliver(&mut self, (link, side): (usize, usize), all: bool) -> bool {
        let ends = &self.links[link].ends;
        if !ends[side].is_open || ends[side].incoming.is_empty() && ends[1 - side].is_open {
            return false;
        }
        let (End { worker, peer, incoming, .. }, epoch) =
            (ends[side].clone(), Epoch::new(link as u64));
        let len = if all { incoming.len() } else { self.pick(incoming.len() + 1) };
        let handled = self.with(worker, |it| it.ingest(peer, epoch, &incoming[..len], !all));
        self.links[link].ends[side].incoming.drain(..handled);
        if incoming.is_empty() {
            self.with(worker, |it| it.link_lost(peer, epoch, Error::unavailable("closed")));
        }
        true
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
        ends.retain(|&(link, side)| {
            self.checked && !self.links[link].ends[side].incoming.is_empty()
        });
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
            let all = self.pick(2) == 0;
            self.deliver(self.open_ends[choice], all);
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
            if delivered || self.select() || (0..self.tasks.len()).any(|at| self.work(at, false)) {
                continue;
            }
            if self.fabric.lent_count() == 0 {
                return;
            }
            self.fabric.finish_push(0);
        }
    }
}
