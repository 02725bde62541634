//! What the worker's one lock guards: the machine, and the connections and tasks that it names.

use std::{
    cell::Cell,
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Instant,
};

use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::{
    Engine,
    connection::Connection,
    transfer::{Task, TaskHandle},
};
use crate::{
    Key, Result, WorkerName,
    protocol::{
        Action, Attachment, Command, Effect, Greeting, IdMap, Machine, PeerId, ReceiveJob,
        ReceiveRequest, SendId, ServeId, Started, StreamJob, TaskId,
    },
    value::Outgoing,
};

thread_local! {
    /// An empty list, so that a small message allocates none.
    static SPARE: Cell<Vec<Effect>> = const { Cell::new(Vec::new()) };
}
const MAX_SPARE: usize = 64;

/// The worker's lock. Nothing can change the state without taking the outputs that follow.
pub struct SharedState(Mutex<State>);

pub struct State {
    machine: Machine,
    connections: IdMap<PeerId, Arc<Connection>>,
    tasks: HashMap<TaskId, Running>,
}

/// What carries out one half of a transfer.
enum Running {
    Task(TaskHandle),
    /// The reader or the writer of this link.
    Stream(Arc<Connection>),
}

/// What is left to do once the lock has been released.
#[must_use]
pub struct Outputs {
    effects: Vec<Effect>,
    deferred: Vec<Deferred>,
}

pub enum Deferred {
    /// With the connection that its transfer uses, if it uses one.
    Spawn(Task, Option<Arc<Connection>>),
    /// With the last bytes to send.
    Close(Arc<Connection>, Vec<u8>),
    /// Its writer has new work.
    Write(Arc<Connection>),
    /// The peer has read what this stream has lent.
    Settle(Arc<Connection>, ServeId),
    StopStream(Arc<Connection>, TaskId),
}

/// The outputs of inputs that were given while a link's reader or writer was locked.
#[derive(Default)]
#[must_use]
pub struct Batch(SmallVec<[Outputs; 2]>);

/// Where a caller finds the frames that will end its operation.
pub enum Frames {
    On(Weak<Connection>),
    OnAnyConnection,
    /// The peer had no connection, or the operation needs none.
    Nowhere,
}

impl SharedState {
    pub fn new(machine: Machine) -> Self {
        Self(Mutex::new(State { machine, connections: IdMap::default(), tasks: HashMap::new() }))
    }

    /// Gives the state an input. If the caller is a task, its own commands go to the list in `own`.
    #[inline]
    pub fn feed<R>(
        &self,
        own: Option<(TaskId, &mut VecDeque<Command>)>,
        input: impl FnOnce(&mut State) -> R,
    ) -> (R, Outputs) {
        let mut state = self.0.lock();
        (input(&mut state), state.finish(own))
    }

    /// Asks the machine something that changes nothing.
    pub fn read<R>(&self, question: impl FnOnce(&Machine) -> R) -> R {
        question(self.0.lock().machine(Instant::now()))
    }

    /// Like [`read`](Self::read), for a caller that will be straight back. Whoever waits goes first.
    pub fn read_in_turn<R>(&self, question: impl FnOnce(&Machine) -> R) -> R {
        let mut state = self.0.lock();
        let answer = question(state.machine(Instant::now()));
        MutexGuard::unlock_fair(state);
        answer
    }

    pub fn connection(&self, peer: PeerId) -> Option<Arc<Connection>> {
        self.0.lock().connections.get(&peer).cloned()
    }

    pub fn connection_to(&self, peer: &WorkerName) -> Option<Arc<Connection>> {
        let mut state = self.0.lock();
        let peer = state.machine.peer_id(peer);
        state.connections.get(&peer).cloned()
    }

    /// Up to `limit` of them.
    pub fn connections<List: FromIterator<Arc<Connection>>>(&self, limit: usize) -> List {
        self.0.lock().connections.values().take(limit).cloned().collect()
    }
}

impl State {
    /// The machine, which has been told the time.
    #[inline]
    pub fn machine(&mut self, now: Instant) -> &mut Machine {
        self.machine.set_time(now);
        &mut self.machine
    }

    /// With a live connection this writes the frame before anything else. It also says
    /// how many sends have come in a row on that.
    #[inline]
    pub fn send(
        &mut self,
        step: u64,
        key: &Key,
        value: Outgoing,
    ) -> Result<(Started, Frames, usize)> {
        let now = Instant::now();
        let peer = self.machine(now).peer_id(&key.dst().worker);
        let Some(connection) = self.connections.get(&peer) else {
            let started = self.machine.send(peer, (step, key), value, |_| {})?;
            return Ok((started, Frames::Nowhere, 0));
        };
        let ((in_a_row, urgency), mut is_left) = (connection.count_send(now), false);
        let write = |journal: &mut _| is_left = connection.write(journal, urgency);
        let started = self.machine.send(peer, (step, key), value, write)?;
        if is_left {
            self.machine.mark_unflushed(peer);
        }
        Ok((started, Frames::On(Arc::downgrade(connection)), in_a_row))
    }

    #[inline]
    pub fn receive(&mut self, request: ReceiveRequest) -> Result<(Started, Frames)> {
        self.machine.set_time(Instant::now());
        let peer =
            request.wanted.names_peer().then(|| self.machine.peer_id(&request.key.src().worker));
        let frames = match peer.map(|peer| self.connections.get(&peer)) {
            Some(Some(connection)) => Frames::On(Arc::downgrade(connection)),
            Some(None) => Frames::Nowhere,
            None => Frames::OnAnyConnection,
        };
        Ok((self.machine.receive(peer, request)?, frames))
    }

    /// The last step of a handshake.
    pub fn attach(
        &mut self,
        greeting: &Greeting,
        link: Attachment,
        connection: &Arc<Connection>,
    ) -> Result<()> {
        self.machine(Instant::now()).attach(greeting, link)?;
        self.connections.insert(connection.peer(), connection.clone());
        Ok(())
    }

    /// For the writer of `connection`: appends frames to `bytes`, and says whether that was all of them.
    /// If so, and it `wants_stream`, it gets the next one, or else gives the link back once it has nothing.
    pub fn take_outgoing(
        &mut self,
        connection: &Connection,
        bytes: &mut Vec<u8>,
        wants_stream: bool,
        now: Instant,
    ) -> (bool, Option<StreamJob>) {
        let (peer, epoch, machine) = (connection.peer(), connection.epoch(), self.machine(now));
        // A link that has been replaced may have been left in the middle of a frame.
        let is_drained =
            machine.journal(peer, epoch).is_some_and(|it| connection.take_frames(it, bytes));
        let job = (is_drained && wants_stream).then(|| machine.next_stream(peer, epoch)).flatten();
        match &job {
            Some(job) => self.add_stream(TaskId::Serve(job.id), peer),
            None if wants_stream && bytes.is_empty() => connection.end_writing(),
            None => {}
        }
        (is_drained, job)
    }

    /// For the reader of `connection`: the first chunk of this value has come.
    pub fn begin_stream(
        &mut self,
        connection: &Connection,
        id: SendId,
        now: Instant,
    ) -> Option<ReceiveJob> {
        let job = self.machine(now).begin_stream(connection.peer(), connection.epoch(), id)?;
        self.add_stream(TaskId::Receive(job.id), connection.peer());
        Some(job)
    }

    /// The machine begins a stream only on the link that it has now.
    fn add_stream(&mut self, id: TaskId, peer: PeerId) {
        self.tasks.extend(self.connections.get(&peer).map(|it| (id, Running::Stream(it.clone()))));
    }

    /// A task is about to report its end.
    pub fn forget_task(&mut self, task: TaskId) {
        self.tasks.remove(&task);
    }

    /// Ends a batch of inputs: writes the new frames, and takes the machine's actions.
    #[inline]
    fn finish(&mut self, own: Option<(TaskId, &mut VecDeque<Command>)>) -> Outputs {
        let Self { machine, connections, .. } = self;
        let mut deferred = Vec::new();
        machine.flush(|peer, journal, urgency| {
            if let Some(connection) = connections.get(&peer).filter(|it| it.write(journal, urgency))
            {
                deferred.push(Deferred::Write(connection.clone()));
            }
        });
        let mut effects = SPARE.try_with(Cell::take).unwrap_or_default();
        machine.take_effects(&mut effects);
        if machine.has_actions() {
            self.act(own, &mut deferred);
        }
        Outputs { effects, deferred }
    }

    fn act(
        &mut self,
        mut own: Option<(TaskId, &mut VecDeque<Command>)>,
        deferred: &mut Vec<Deferred>,
    ) {
        for action in self.machine.take_actions() {
            match (action, &mut own) {
                (Action::Start(job), _) => {
                    let (id, peer) = (job.task(), job.peer());
                    let (handle, task) = TaskHandle::new(job);
                    self.tasks.insert(id, Running::Task(handle));
                    let connection = peer.and_then(|peer| self.connections.get(&peer));
                    deferred.push(Deferred::Spawn(task, connection.cloned()));
                }
                (Action::Command(id, command), Some((own, list))) if id == *own => {
                    list.push_back(command)
                }
                (Action::Command(id, command), _) => match (self.tasks.get(&id), id) {
                    (Some(Running::Task(task)), _) => task.send(command),
                    (Some(Running::Stream(connection)), TaskId::Serve(id)) => {
                        deferred.push(Deferred::Settle(connection.clone(), id))
                    }
                    _ => {}
                },
                (Action::Stop(id), _) => {
                    if let Some(Running::Stream(connection)) = self.tasks.remove(&id) {
                        deferred.push(Deferred::StopStream(connection, id));
                    }
                }
                (Action::CloseLink(peer, last_bytes), _) => {
                    let connection = self.connections.remove(&peer);
                    deferred.extend(connection.map(|it| Deferred::Close(it, last_bytes)));
                }
                // Under the lock, so that the route is up to date before a later frame has an effect.
                (Action::Admission { peer, transport, device_type, refusal }, _) => {
                    if let Some(connection) = self.connections.get(&peer) {
                        connection.paths().record_peers_admission(
                            &transport,
                            &device_type,
                            refusal,
                        );
                    }
                }
            }
        }
    }
}

impl Batch {
    /// Gives the state an input, and keeps what follows from it.
    #[inline]
    pub fn feed<R>(&mut self, engine: &Engine, input: impl FnOnce(&mut State) -> R) -> R {
        let (result, outputs) = engine.state.feed(None, input);
        self.0.push(outputs);
        result
    }

    pub fn extend(&mut self, more: impl IntoIterator<Item = Outputs>) {
        self.0.extend(more);
    }

    #[inline]
    pub fn run(self, engine: &Arc<Engine>) {
        if !self.0.is_empty() {
            self.0.into_iter().for_each(|outputs| engine.run(outputs));
        }
    }

    /// Like [`run`](Self::run), but does not start the writer of `connection`.
    pub fn run_but_for_writing(mut self, engine: &Arc<Engine>, connection: &Connection) {
        let is_own =
            |it: &Deferred| matches!(it, Deferred::Write(it) if std::ptr::eq(&**it, connection));
        self.0.iter_mut().for_each(|outputs| outputs.deferred.retain(|it| !is_own(it)));
        self.run(engine);
    }
}

impl Outputs {
    /// Releases memory first, so that it is free before any caller wakes. Then hands out the rest.
    #[inline]
    pub fn carry_out(self, defer: impl FnMut(Deferred), effect: impl FnMut(Effect)) {
        let Self { mut effects, deferred } = self;
        for effect in effects.iter_mut().filter(|effect| matches!(effect, Effect::Release(_))) {
            *effect = Effect::Nothing;
        }
        // Setting up a loop costs a small message more than asking does.
        if !effects.is_empty() {
            effects.drain(..).for_each(effect);
        }
        if effects.capacity() <= MAX_SPARE {
            let _ = SPARE.try_with(|spare| spare.set(effects));
        }
        // Last, since a writer may be at work for a while.
        if !deferred.is_empty() {
            deferred.into_iter().for_each(defer);
        }
    }
}
