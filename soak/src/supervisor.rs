//! Starts the workers, pauses and kills them, and keeps the ledger.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::mpsc::{self, Receiver, Sender},
    time::{Duration, Instant},
};

use integration_tests::usage::Usage;
use rustix::process::{Pid, Signal, kill_process};

use crate::{
    Arguments,
    ledger::Ledger,
    member::slack,
    messages::{Event, Order, now, say},
};

/// Longer than a member waits before it reports a hang itself.
const PATIENCE: Duration = Duration::from_secs(90);

type Result<T> = std::result::Result<T, String>;

struct Member {
    process: Child,
    life: u64,
    address: String,
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A worker, its life, and what it reported. `None` is the end of its process.
type Heard = (usize, u64, Option<Event>);

struct Supervisor {
    members: Vec<Option<Member>>,
    lives: u64,
    events: (Sender<Heard>, Receiver<Heard>),
    ledger: Ledger,
}

impl Supervisor {
    /// Records events until a member answers an order, or until `deadline`.
    fn next_answer(&mut self, deadline: Instant) -> Result<Option<(usize, Event)>> {
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && let Ok((index, life, event)) = self.events.1.recv_timeout(left)
        {
            match event {
                Some(answer @ (Event::Listening(_) | Event::Done(_))) => {
                    return Ok(Some((index, answer)));
                }
                Some(event) => self.ledger.enter(event)?,
                None if self.members[index].as_ref().is_some_and(|it| it.life == life) => {
                    return Err(format!("worker {index} has ended by itself"));
                }
                None => {}
            }
        }
        Ok(None)
    }

    fn answer(&mut self) -> Result<(usize, Event)> {
        let answer = self.next_answer(Instant::now() + PATIENCE)?;
        answer.ok_or_else(|| format!("a worker has not answered in {PATIENCE:?}"))
    }

    fn pass(&mut self, milliseconds: u64) -> Result<()> {
        self.next_answer(Instant::now() + Duration::from_millis(milliseconds)).map(drop)
    }

    fn tell(&mut self, index: usize, order: &Order) {
        let member = self.members[index].as_mut();
        member.and_then(|it| it.process.stdin.as_mut()).into_iter().for_each(|it| say(it, order));
    }

    fn ask_all(&mut self, order: impl Fn(usize) -> Order) -> Result<Vec<Option<Usage>>> {
        let mut answers = vec![None; self.members.len()];
        (0..answers.len()).for_each(|index| self.tell(index, &order(index)));
        for _ in 0..answers.len() {
            if let (index, Event::Done(usage)) = self.answer()? {
                answers[index] = usage;
            }
        }
        Ok(answers)
    }

    /// Starts a worker, and introduces it and the others to each other.
    fn start(&mut self, index: usize, port: &str) -> Result<()> {
        self.lives += 1;
        let (life, events) = (self.lives, self.events.0.clone());
        let mut command = Command::new(std::env::current_exe().map_err(|it| it.to_string())?);
        command.args(std::env::args_os().skip(1)).stdin(Stdio::piped()).stdout(Stdio::piped());
        command.args(["--member", &index.to_string(), &life.to_string(), port]);
        let mut process = command.spawn().map_err(|cause| format!("cannot start: {cause}"))?;
        let lines = BufReader::new(process.stdout.take().expect("it was piped")).lines();
        std::thread::spawn(move || {
            let said = lines.map_while(|line| line.ok()).flat_map(|it| serde_json::from_str(&it));
            said.map(Some)
                .chain([None])
                .try_for_each(|event| events.send((index, life, event)).ok())
        });
        self.members[index] = Some(Member { process, life, address: String::new() });
        let (_, Event::Listening(address)) = self.answer()? else {
            return Err("a worker spoke out of turn".into());
        };
        self.members[index].iter_mut().for_each(|member| member.address.clone_from(&address));
        for other in (0..self.members.len()).filter(|&other| other != index) {
            if let Some(theirs) = self.members[other].as_ref().map(|it| it.address.clone()) {
                self.tell(other, &Order::Peer(index, address.clone()));
                self.tell(index, &Order::Peer(other, theirs));
            }
        }
        Ok(())
    }

    fn signal(&self, index: usize, signal: Signal) {
        let process = self.members[index].iter().map(|member| Pid::from_child(&member.process));
        process.for_each(|process| _ = kill_process(process, signal));
    }

    /// Pauses any worker, which must harm nothing, or kills and restarts one of the second half.
    fn disturb(&mut self, random: &mut fastrand::Rng) -> Result<()> {
        let count = self.members.len();
        if random.u8(..4) == 0 {
            let index = random.usize(..count);
            self.signal(index, Signal::STOP);
            self.pass(random.u64(..1000))?;
            self.signal(index, Signal::CONT);
            return Ok(());
        }
        let (index, killed) = (random.usize(count / 2..count), now());
        let address = self.members[index].take().map(|it| it.address.clone()).unwrap_or_default();
        self.pass(random.u64(..1500))?;
        self.start(index, address.rsplit(':').next().filter(|_| random.bool()).unwrap_or("0"))?;
        self.tell(index, &Order::Start);
        self.ledger.note_outage(index, (killed, now()));
        Ok(())
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (count, seed) = (arguments.workers.into(), arguments.seed.unwrap_or(fastrand::u64(..)));
    println!("{count} workers over {}, --seed {seed}", arguments.transports.join(", "));
    let (members, events) = ((0..count).map(|_| None).collect(), mpsc::channel());
    let mut all = Supervisor { members, lives: 0, events, ledger: Ledger::default() };
    (0..count).try_for_each(|index| all.start(index, "0"))?;
    all.ask_all(|_| Order::Greet)?;
    let before = all.ask_all(|_| Order::Measure(None))?;

    (0..count).for_each(|index| all.tell(index, &Order::Start));
    let (mut random, started) = (fastrand::Rng::with_seed(seed), Instant::now());
    while started.elapsed().as_secs() < arguments.seconds {
        all.pass(random.u64(..2000))?;
        all.disturb(&mut random)?;
    }
    all.ask_all(|_| Order::StopSending)?;
    all.ask_all(|_| Order::StopReceiving)?;
    all.ask_all(|_| Order::Greet)?;
    let after = all.ask_all(|index| Order::Measure(before[index]))?;
    all.ask_all(|_| Order::Close)?;

    println!("{}", all.ledger.close()?);
    let levels = Vec::from_iter(before.into_iter().flatten().zip(after.into_iter().flatten()));
    for (index, (before, after)) in levels.iter().enumerate() {
        let kib = |it: fn(&Usage) -> usize| format!("{} > {}", it(before) >> 10, it(after) >> 10);
        let all = |it: fn(&Usage) -> usize| format!("{} > {}", it(before), it(after));
        println!(
            "worker {index}: heap {} KiB, resident {} KiB, pinned {} KiB, \
             descriptors {}, threads {}, segments {}",
            kib(|it| it.heap),
            kib(|it| it.resident),
            kib(|it| it.pinned),
            all(|it| it.descriptors),
            all(|it| it.threads),
            all(|it| it.segments),
        );
    }
    let slack = slack(arguments.workers);
    match levels.iter().position(|(before, after)| !after.is_back_at(before, slack)) {
        Some(index) => Err(format!("worker {index} has not returned to its starting level")),
        None => Ok(()),
    }
}
