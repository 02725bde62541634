//! A stand-in for the driver's tasks. It carries out the exchange's commands in any order, and
//! checks that they are safe.

use std::ops::Range;

use super::{
    fabric::{Fabric, Ticket, bytes_of, write},
    random::Random,
};
use crate::{
    Code, DeviceType, Error, Result, Value,
    protocol::{
        Answer, Command, Destination, Job, Machine, PARTS_IN_FLIGHT, Part, Progress, Source,
        TaskId, Work,
    },
};

/// The size of a staging slot. Values have up to 72 bytes.
const SLOT: usize = 7;

/// How often each branch of the exchange was taken, to show that the histories reach it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coverage {
    pub pulled: usize,
    pub pushed: usize,
    pub lent: usize,
    pub in_band: usize,
    pub refused: usize,
    pub mapped: usize,
    pub on_second_path: usize,
    pub damaged: usize,
    pub streamed: usize,
    pub streams_lent: usize,
    pub skipped: usize,
}

/// What a task works with.
pub struct Surroundings<'a> {
    pub machine: &'a mut Machine,
    pub fabric: &'a mut Fabric,
    pub random: &'a mut Random,
    pub coverage: &'a mut Coverage,
    /// Whether a step may fail, or damage its bytes.
    pub has_faults: bool,
}

pub struct Task {
    job: Job,
    /// Its source or its destination.
    memory: Value,
    /// How many paths its link has, and the one in use.
    paths: usize,
    path: usize,
    is_ready: bool,
    is_stopped: bool,
    commands: Vec<Command>,
    /// The parts that it has yet to report, and whether the value is light.
    plan: Option<(Vec<Part>, bool)>,
    /// Its open exposures, each with whether it is staged.
    exposed: Vec<(Ticket, bool)>,
    lent: Vec<Ticket>,
    /// How often each byte has been moved.
    moves: Vec<u8>,
}

fn ticket(descriptor: &[u8]) -> Ticket {
    Ticket::from_le_bytes(descriptor.try_into().unwrap())
}

fn gpu() -> DeviceType {
    "GPU".parse().unwrap()
}

impl Task {
    pub fn new(job: Job, paths: usize) -> Self {
        let memory = match &job {
            Job::Serve(job) => job.value.clone(),
            Job::Receive(job) => match &job.destination {
                Destination::Given(landing) => landing.out.clone(),
                Destination::New(form, _) => form.zeros().unwrap(),
            },
            Job::Erase(..) => Value::Dead,
        };
        let (moves, (commands, exposed, lent)) = (vec![0; memory.nbytes()], Default::default());
        Self {
            job,
            memory,
            paths,
            path: 0,
            is_ready: false,
            is_stopped: false,
            commands,
            plan: None,
            exposed,
            lent,
            moves,
        }
    }

    pub fn id(&self) -> TaskId {
        self.job.task()
    }

    fn is_sender(&self) -> bool {
        matches!(self.job, Job::Serve(_))
    }

    fn is_checked(&self) -> bool {
        match &self.job {
            Job::Serve(job) => job.checked,
            Job::Receive(job) => job.checked,
            Job::Erase(..) => false,
        }
    }

    pub fn command(&mut self, command: Command) {
        match command {
            Command::UsePath(path) => self.path = path,
            command => self.commands.push(command),
        }
    }

    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    /// Whether it could still read or write `memory`.
    pub fn touches(&self, memory: &Value) -> bool {
        match &self.job {
            Job::Erase(_, written) => written.iter().any(|(value, _)| value.overlaps(memory)),
            _ => self.memory.overlaps(memory),
        }
    }

    pub fn holds_a_slot(&self) -> bool {
        self.exposed.iter().any(|(_, staged)| *staged)
    }

    fn filled(&self, fabric: &Fabric) -> Option<usize> {
        self.exposed.iter().position(|(ticket, _)| fabric.exposures[*ticket].is_filled)
    }

    pub fn can_step(&self, fabric: &Fabric) -> bool {
        !self.is_ready
            || self.is_stopped
            || !self.commands.is_empty()
            || self.filled(fabric).is_some()
    }

    /// Takes one step, and returns its result if that was the last.
    pub fn step(&mut self, around: &mut Surroundings<'_>) -> Option<Result<()>> {
        let Surroundings { random, fabric, has_faults, .. } = around;
        match &self.job {
            Job::Erase(_, written) => {
                written.iter().for_each(|(value, len)| write(value, 0, &vec![0; *len]));
                return Some(Err(Error::unavailable("erased")));
            }
            // A task may get a little further before it notices.
            _ if self.is_stopped && (self.commands.is_empty() || random.one_in(2)) => {
                return Some(Err(Error::new(Code::Cancelled, "stopped")));
            }
            Job::Receive(job) => {
                if let Source::Local(source) = &job.source {
                    write(&self.memory, 0, &bytes_of(source));
                    return Some(Ok(()));
                }
            }
            Job::Serve(_) => {}
        }
        if *has_faults && random.one_in(300) {
            return Some(Err(Error::new(
                [Code::Unavailable, Code::Internal][random.pick(2)],
                "a fault",
            )));
        }
        if !std::mem::replace(&mut self.is_ready, true) {
            let reaches = (0..self.paths).map(|_| !random.one_in(3)).collect();
            let ready = Progress::Ready { len: self.moves.len(), reaches, slot: SLOT };
            around.machine.progress(self.id(), ready);
        } else if let Some(at) =
            self.filled(fabric).filter(|_| self.commands.is_empty() || random.one_in(2))
        {
            self.release(around, at, true);
        } else {
            let command = self.commands.remove(random.pick(self.commands.len()));
            return self.carry_out(around, command);
        }
        None
    }

    fn carry_out(&mut self, around: &mut Surroundings<'_>, command: Command) -> Option<Result<()>> {
        let id = self.id();
        match command {
            Command::Plan => self.plan(around),
            Command::Expose(Part { range, staged }) => {
                assert!(!staged || range.len() <= SLOT, "a staged part does not fit its slot");
                let (offset, ticket) =
                    (range.start, around.fabric.expose(&self.memory, range, self.path));
                self.exposed.push((ticket, staged));
                assert!(self.exposed.len() <= PARTS_IN_FLIGHT, "too many parts are exposed");
                let on = (!staged && around.random.one_in(3)).then(gpu);
                let (device_type, descriptor) = (on.as_ref(), &ticket.to_le_bytes());
                around.machine.progress(id, Progress::Exposed { offset, device_type, descriptor });
            }
            Command::Release(offset, answer) => {
                let starts_there =
                    |it: &(Ticket, _)| around.fabric.exposures[it.0].range.start == offset;
                let at = self.exposed.iter().position(starts_there).expect("it is not exposed");
                self.release(around, at, matches!(answer, Answer::Pulled));
            }
            Command::Move { range, device_type, .. }
                if device_type == gpu() && around.random.one_in(2) =>
            {
                around.coverage.refused += 1;
                around.machine.progress(id, Progress::Refused { range, why: None });
            }
            Command::Move { range, descriptor, .. } => {
                let lent = self.move_part(around, range.clone(), ticket(&descriptor));
                around.machine.progress(id, Progress::Moved { range, lent });
            }
            Command::Map(descriptor) => {
                around.coverage.mapped += 1;
                self.move_part(around, 0..self.moves.len(), ticket(&descriptor));
                around.machine.progress(id, Progress::Mapped);
            }
            Command::Read(range) => {
                let bytes = bytes_of(&self.memory)[range.clone()].to_vec();
                self.count(range);
                around.machine.progress(id, Progress::Read(&|tail| tail.extend(&bytes)));
            }
            Command::Write(offset, bytes) => {
                around.coverage.in_band += usize::from(offset == 0);
                write(&self.memory, offset, &bytes);
                self.count(offset..offset + bytes.len());
                around.machine.progress(id, Progress::Written);
            }
            Command::Finish(Ok(())) => {
                assert!(self.moves.iter().all(|it| *it == 1), "a byte moved twice, or never");
                assert!(
                    self.commands.is_empty() && self.exposed.is_empty(),
                    "it ended in mid-step"
                );
                let is_lent = self.lent.iter().any(|ticket| around.fabric.is_lent(*ticket));
                assert!(!is_lent, "it ended while its source may still be read");
                around.coverage.on_second_path += self.path;
                return Some(Ok(()));
            }
            Command::Finish(Err(error)) => {
                assert!(!error.message().contains("broke the protocol"), "{error}");
                assert_ne!(error.code(), Code::Internal, "{error}");
                return Some(Err(error));
            }
            Command::UsePath(_) => unreachable!("it is carried out as it comes"),
        }
        None
    }

    fn count(&mut self, range: Range<usize>) {
        self.moves[range].iter_mut().for_each(|moves| *moves += 1);
    }

    /// In all, one part that is not staged, or a few of any kind. It reports some of them.
    fn plan(&mut self, Surroundings { machine, random, .. }: &mut Surroundings<'_>) {
        let (id, len) = (self.id(), self.moves.len());
        let (unplanned, is_light) = self.plan.get_or_insert_with(|| {
            let count = [1, 1, 1, 1, 1, 1, 2, 2, 3, 6][random.pick(10)].min(len);
            let part = |at| Part {
                range: at * len / count..(at + 1) * len / count,
                staged: count > 1 && random.one_in(3),
            };
            let parts = Vec::from_iter((0..count).map(part));
            let is_light = parts.iter().all(|part| !part.staged);
            (parts, is_light)
        });
        assert!(!unplanned.is_empty(), "it was told to plan past its end");
        let parts = unplanned.drain(..=random.pick(unplanned.len())).collect();
        let (is_last, is_light) = (unplanned.is_empty(), *is_light);
        machine.progress(id, Progress::Planned { parts, is_last, max_staged: SLOT, is_light });
    }

    fn release(&mut self, around: &mut Surroundings<'_>, at: usize, has_moved: bool) {
        let exposure = &mut around.fabric.exposures[self.exposed.swap_remove(at).0];
        exposure.is_open = false;
        if has_moved {
            self.count(exposure.range.clone());
        }
        around.machine.progress(self.id(), Progress::Released { offset: exposure.range.start });
    }

    /// Says whether it has lent its source.
    fn move_part(
        &mut self,
        around: &mut Surroundings<'_>,
        range: Range<usize>,
        ticket: Ticket,
    ) -> bool {
        let Surroundings { fabric, random, coverage, has_faults, .. } = around;
        let exposure = &fabric.exposures[ticket];
        assert_eq!((&exposure.range, exposure.path), (&range, self.path), "the halves disagree");
        self.count(range.clone());
        if self.is_sender() && random.one_in(2) {
            coverage.lent += 1;
            fabric.lend(&self.memory, ticket);
            self.lent.push(ticket);
            return true;
        }
        let mut bytes = if self.is_sender() {
            bytes_of(&self.memory)[range.clone()].to_vec()
        } else {
            fabric.pull(ticket)
        };
        if *has_faults && self.is_checked() && random.one_in(10) {
            coverage.damaged += 1;
            bytes[0] ^= 1;
        }
        if self.is_sender() {
            coverage.pushed += 1;
            fabric.push(ticket, &bytes);
        } else {
            coverage.pulled += 1;
            write(&self.memory, range.start, &bytes);
        }
        false
    }

    pub fn close_exposures(&self, fabric: &mut Fabric) {
        self.exposed.iter().for_each(|(ticket, _)| fabric.exposures[*ticket].is_open = false);
    }

    /// Reports its end.
    pub fn end(self, machine: &mut Machine, result: Result<()>) {
        let checksum = self.is_checked().then(|| crc32fast::hash(&bytes_of(&self.memory)));
        let mut work = Work { checksum, ..Work::default() };
        if let Job::Receive(job) = &self.job
            && matches!((&job.source, &job.destination), (Source::Link(_), Destination::Given(_)))
        {
            work.written.push((self.memory.clone(), self.memory.nbytes()));
        }
        match self.id() {
            TaskId::Serve(id) => machine.served(id, result, work),
            TaskId::Receive(id) => machine.received(id, result.map(|()| self.memory), work),
        }
    }
}
