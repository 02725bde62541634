//! Machines joined by links and tasks that move only when a seeded generator says so.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{
    Code, Error, Result, Settings, Value, WorkerName,
    protocol::{
        Choice, Destination, DialFailure, Effect, Greeting, Machine, Outcome, PeerId, Slot, Source,
        Task, Work, Written,
    },
    value::Claimed,
};

pub(super) const WORKERS: usize = 3;

/// A link's number, which is also its epoch.
type LinkId = u64;

struct Link {
    /// For each end: its worker, its id for the other, the bytes on their way to it, and whether it
    /// still has the link.
    ends: [(usize, PeerId, Vec<u8>, bool); 2],
    /// Whether receivers speak first, and ask ahead.
    pushes: bool,
}

enum Job {
    /// `awaits_word` and `owes_word` are about the receiver's first note, on a link that pushes.
    Serve {
        value: Value,
        said: bool,
        awaits_word: bool,
    },
    Receive {
        local: Option<Value>,
        destination: Destination,
        owes_word: bool,
    },
    Erase(Vec<Written>),
}

pub(super) struct World {
    state: u64,
    /// Whether sessions have checksums.
    pub(super) checked: bool,
    now: Arc<Mutex<Instant>>,
    pub(super) machines: Vec<Machine<LinkId>>,
    links: Vec<Link>,
    tasks: Vec<(usize, Task, Job)>,
    /// What has completed, in order.
    pub(super) completions: Vec<(Arc<Slot>, Result<Outcome>)>,
}

pub(super) fn name(worker: usize) -> WorkerName {
    WorkerName::new("w", 0, worker as u32).unwrap()
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let now = Arc::new(Mutex::new(Instant::now()));
        let (machines, links, tasks, completions) = Default::default();
        let mut world =
            Self { state: seed, checked: seed % 4 == 3, now, machines, links, tasks, completions };
        world.machines = (0..WORKERS).map(|worker| world.new_machine(worker)).collect();
        world
    }

    /// A number below `bound`, from SplitMix64.
    pub(super) fn pick(&mut self, bound: usize) -> usize {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 16) as usize % bound
    }

    fn new_machine(&mut self, worker: usize) -> Machine<LinkId> {
        static SETTINGS: std::sync::LazyLock<Settings> =
            std::sync::LazyLock::new(Settings::default);
        let (settings, now) = (Settings { eager_bytes: 16, ..SETTINGS.clone() }, self.now.clone());
        Machine::new(
            name(worker),
            1 + self.pick(1 << 40) as u64,
            settings.into(),
            Box::new(move || *now.lock()),
        )
    }

    pub(super) fn with<R>(
        &mut self,
        worker: usize,
        input: impl FnOnce(&mut Machine<LinkId>) -> R,
    ) -> R {
        let (result, links) = (input(&mut self.machines[worker]), &mut self.links);
        let mut effects = Vec::new();
        self.machines[worker].drain(&mut effects, |&link, journal, _| {
            links[link as usize]
                .ends
                .iter_mut()
                .find(|end| end.0 != worker)
                .unwrap()
                .2
                .extend(journal.unsent());
            journal.mark_sent(usize::MAX);
        });
        for effect in effects {
            match effect {
                Effect::Complete(slot, result) => self.completions.push((slot, result)),
                Effect::Serve(job) => {
                    let (value, awaits_word) = (job.2, self.links[job.1 as usize].pushes);
                    self.tasks.push((worker, job.0, Job::Serve { value, said: false, awaits_word }))
                }
                Effect::Receive(job) => {
                    let (local, owes_word) = match job.1 {
                        Source::Local(value) => (Some(value), false),
                        Source::Link(link) => (None, self.links[link as usize].pushes),
                    };
                    self.tasks.push((
                        worker,
                        job.0,
                        Job::Receive { local, destination: job.2, owes_word },
                    ));
                }
                Effect::Erase(id, written) => {
                    let (task, _) = Task::new(id, false, &tracing::Span::none());
                    self.tasks.push((worker, task, Job::Erase(written)));
                }
                Effect::Unlink(link, last_words) => {
                    for end in &mut self.links[link as usize].ends {
                        if end.0 == worker { end.3 = false } else { end.2.extend(&last_words) }
                    }
                }
                _ => {}
            }
        }
        result
    }

    /// Whether a task could still write to `out`.
    pub(super) fn is_being_written(&self, out: &crate::Tensor) -> bool {
        self.tasks.iter().any(|(.., job)| match job {
            Job::Receive { destination: Destination::Given(landing), .. } => {
                landing.out.overlaps(&out.into())
            }
            Job::Erase(written) => written.iter().any(|(value, _)| value.overlaps(&out.into())),
            _ => false,
        })
    }

    pub(super) fn greeting(&self, of: usize) -> Greeting {
        Greeting {
            name: name(of),
            incarnation: self.machines[of].incarnation,
            silence_limit: Duration::from_secs(10),
            // Room for two eager values.
            eager_window: 1400,
            checksum: self.checked,
            advertised: None,
            we_dialled: true,
        }
    }

    pub(super) fn shake_hands(&mut self, a: usize, b: usize) {
        let sides = [(a, self.greeting(b)), (b, self.greeting(a))];
        let [Ok((ours, _)), Ok((theirs, _))] =
            sides.each_ref().map(|(at, peer)| self.machines[*at].standing(peer))
        else {
            return;
        };
        if ours == theirs && ours.epoch.is_some() {
            return;
        }
        let (link, resumed) =
            (self.links.len() as u64, ours.session.filter(|_| ours.session == theirs.session));
        let (session, pushes) = (resumed.unwrap_or(link), self.pick(4) > 0);
        let prepared = sides
            .each_ref()
            .map(|(at, peer)| self.with(*at, |machine| machine.prepare(peer, session)));
        self.links.push(Link {
            ends: [(a, prepared[0].0, Vec::new(), true), (b, prepared[1].0, Vec::new(), true)],
            pushes,
        });
        for ((at, peer), (_, offset)) in sides.iter().zip(prepared.into_iter().rev()) {
            self.with(*at, |it| {
                it.attach(
                    peer,
                    (session, resumed.is_some()),
                    (
                        link,
                        link,
                        Choice { connected: vec!["sim".into()], missed: Vec::new() },
                        pushes,
                    ),
                    offset,
                )
            })
            .unwrap();
        }
    }

    /// Hands one end of a link some of its bytes, or the news that the other end has gone.
    fn deliver(&mut self, link: usize, end: usize, all: bool) -> bool {
        let ((worker, peer, ref bytes, open), other_open) =
            (self.links[link].ends[end].clone(), self.links[link].ends[1 - end].3);
        let len = if all { bytes.len() } else { self.pick(bytes.len() + 1) };
        if !open || bytes.is_empty() && other_open {
            return false;
        }
        let handled =
            self.with(worker, |machine| machine.ingest(peer, link as u64, &bytes[..len], !all));
        self.links[link].ends[end].2.drain(..handled);
        if bytes.is_empty() {
            self.with(worker, |machine| {
                machine.link_lost(peer, link as u64, Error::unavailable("closed"))
            });
        }
        true
    }

    fn open_ends(&self) -> Vec<(usize, usize)> {
        let ends = (0..self.links.len()).flat_map(|link| [(link, 0), (link, 1)]);
        ends.filter(|&(link, end)| self.links[link].ends[end].3).collect()
    }

    /// Has one end find its link broken. What was on its way there is lost.
    pub(super) fn break_a_link(&mut self) {
        let ends = self.open_ends();
        if let Some(&(link, end)) = ends.get(self.pick(ends.len().max(1))) {
            let (worker, peer, ..) = self.links[link].ends[end];
            self.with(worker, |machine| {
                machine.link_lost(peer, link as u64, Error::unavailable("reset"))
            });
        }
    }

    /// Flips one bit of what is on its way to one end, where a checksum can find that.
    pub(super) fn flip_a_bit(&mut self) {
        let mut ends = self.open_ends();
        ends.retain(|&(link, end)| self.checked && !self.links[link].ends[end].2.is_empty());
        if let Some(&(link, end)) = ends.get(self.pick(ends.len().max(1))) {
            let bit = self.pick(8 * self.links[link].ends[end].2.len());
            self.links[link].ends[end].2[bit / 8] ^= 1 << (bit % 8);
        }
    }

    pub(super) fn restart(&mut self, worker: usize) {
        self.machines[worker] = self.new_machine(worker);
        self.tasks.retain(|(owner, ..)| *owner != worker);
        self.links
            .iter_mut()
            .flat_map(|link| &mut link.ends)
            .for_each(|end| end.3 &= end.0 != worker);
    }

    pub(super) fn refuse_dial(&mut self, worker: usize, other: usize) {
        let now = *self.now.lock();
        self.with(worker, |machine| {
            let peer = machine.peer_id(&name(other));
            machine.dial_failed(peer, now, DialFailure::Refused, Error::unavailable("refused"));
        });
    }

    pub(super) fn pass_time(&mut self, time: Duration) {
        *self.now.lock() += time;
        (0..WORKERS).for_each(|worker| _ = self.with(worker, Machine::tick));
    }

    /// Lets a task take one step: the sender's says the bytes in a note, and ends on the answer.
    fn work(&mut self, at: usize) -> bool {
        let (worker, mut task, job) = self.tasks.remove(at);
        let (id, note, stopped) =
            (task.id, task.notes.try_recv().ok(), task.stopped.is_cancelled());
        let error = || Error::new(Code::Cancelled, "stopped");
        let bytes_of = |value: &Value| {
            let mut bytes = Vec::new();
            Claimed::source(value.clone()).unwrap().append_to(&mut bytes);
            bytes
        };
        match (job, note) {
            (Job::Serve { value, said, awaits_word: true }, Some(_)) => {
                self.tasks.push((worker, task, Job::Serve { value, said, awaits_word: false }))
            }
            (Job::Receive { local, destination, owes_word: true }, None) if !stopped => {
                self.with(worker, |it| it.note_to_sender(id, |_| {})).unwrap();
                self.tasks.push((
                    worker,
                    task,
                    Job::Receive { local, destination, owes_word: false },
                ));
            }
            (Job::Serve { .. }, Some(_)) => {
                self.with(worker, |it| it.served(id, Ok(()), Work::default()))
            }
            (Job::Serve { .. }, None) if stopped => {
                self.with(worker, |it| it.served(id, Err(error()), Work::default()))
            }
            (Job::Serve { value, said: false, awaits_word: false }, None) => {
                self.with(worker, |it| {
                    it.note_to_receiver(id, |tail| tail.extend(bytes_of(&value)))
                })
                .unwrap();
                self.tasks.push((
                    worker,
                    task,
                    Job::Serve { value, said: true, awaits_word: false },
                ));
            }
            (Job::Receive { local, destination, .. }, note)
                if local.is_some() || note.is_some() =>
            {
                let value = match destination {
                    Destination::Given(landing) => landing.out.clone(),
                    Destination::New(form, _) => form.zeros().unwrap(),
                };
                let written =
                    Vec::from_iter(local.is_none().then(|| (value.clone(), value.nbytes())));
                let bytes = local.as_ref().map_or_else(|| note.unwrap().to_vec(), bytes_of);
                Claimed::destination(value.clone()).unwrap().fill(&bytes);
                self.with(worker, |it| it.note_to_sender(id, |_| {})).unwrap();
                self.with(worker, |it| {
                    it.received(id, Ok(value), Work { written, ..Work::default() })
                });
            }
            (Job::Erase(written), _) => {
                for (value, len) in written {
                    Claimed::destination(value).unwrap().fill(&vec![0; len]);
                }
                self.with(worker, |it| it.received(id, Err(error()), Work::default()))
            }
            (Job::Receive { .. }, _) if stopped => {
                self.with(worker, |it| it.received(id, Err(error()), Work::default()))
            }
            (job, _) => {
                self.tasks.insert(at, (worker, task, job));
                return false;
            }
        }
        true
    }

    /// Lets one link or one task make some progress.
    pub(super) fn nudge(&mut self) {
        let ends = self.open_ends();
        let choice = self.pick((ends.len() + self.tasks.len()).max(1));
        if let Some(&(link, end)) = ends.get(choice) {
            let all = self.pick(2) == 0;
            self.deliver(link, end, all);
        } else if !self.tasks.is_empty() {
            self.work(choice - ends.len());
        }
    }

    /// Runs every link and task until none can move.
    pub(super) fn settle(&mut self) {
        while self.open_ends().into_iter().any(|(link, end)| self.deliver(link, end, true))
            || (0..self.tasks.len()).any(|at| self.work(at))
        {}
    }
}
