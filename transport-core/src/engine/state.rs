//! What the worker's one lock guards: the machine, and the connections and tasks that it names.

use std::{
    cell::Cell,
    collections::VecDeque,
    sync::{Arc, Weak},
    time::Instant,
};

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{
    connection::Connection,
    transfer::{Task, TaskHandle},
};
use crate::{
    Key, Result,
    protocol::{
        Action, Attachment, Command, Effect, Greeting, IdMap, Machine, PeerId, ReceiveRequest,
        Started, TaskId, Wanted,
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
    tasks: HashMap<TaskId, TaskHandle>,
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
}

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

    pub fn connection(&self, peer: PeerId) -> Option<Arc<Connection>> {
        self.0.lock().connections.get(&peer).cloned()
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

    /// With a live connection this reads no clock, and writes the frame before anything else.
    #[inline]
    pub fn send(&mut self, step: u64, key: &Key, value: Outgoing) -> Result<(Started, Frames)> {
        let peer = self.machine.peer_id(&key.dst().worker);
        let Some(connection) = self.connections.get(&peer) else {
            let started = self.machine(Instant::now()).send(peer, (step, key), value, |_| {})?;
            return Ok((started, Frames::Nowhere));
        };
        let started =
            self.machine.send(peer, (step, key), value, |it| connection.write(it, true))?;
        Ok((started, Frames::On(Arc::downgrade(connection))))
    }

    /// With a live connection this reads no clock.
    #[inline]
    pub fn receive(&mut self, request: ReceiveRequest) -> Result<(Started, Frames)> {
        let is_named = !matches!(request.wanted, Wanted::Any);
        let peer = is_named.then(|| self.machine.peer_id(&request.key.src().worker));
        let frames = match peer.map(|peer| self.connections.get(&peer)) {
            Some(Some(connection)) => Frames::On(Arc::downgrade(connection)),
            other => {
                self.machine.set_time(Instant::now());
                other.map_or(Frames::OnAnyConnection, |_| Frames::Nowhere)
            }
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

    /// A task is about to report its end.
    pub fn forget_task(&mut self, task: TaskId) {
        self.tasks.remove(&task);
    }

    /// Ends a batch of inputs: writes the new frames, and takes the machine's actions.
    #[inline]
    fn finish(&mut self, own: Option<(TaskId, &mut VecDeque<Command>)>) -> Outputs {
        let Self { machine, connections, .. } = self;
        machine.flush(|peer, journal, urgent| {
            connections.get(&peer).into_iter().for_each(|it| it.write(journal, urgent))
        });
        let mut effects = SPARE.try_with(Cell::take).unwrap_or_default();
        machine.take_effects(&mut effects);
        let deferred = if machine.has_actions() { self.act(own) } else { Vec::new() };
        Outputs { effects, deferred }
    }

    fn act(&mut self, mut own: Option<(TaskId, &mut VecDeque<Command>)>) -> Vec<Deferred> {
        let mut deferred = Vec::new();
        for action in self.machine.take_actions() {
            match (action, &mut own) {
                (Action::Start(job), _) => {
                    let (id, peer) = (job.task(), job.peer());
                    let (handle, task) = TaskHandle::new(job);
                    self.tasks.insert(id, handle);
                    let connection = peer.and_then(|peer| self.connections.get(&peer));
                    deferred.push(Deferred::Spawn(task, connection.cloned()));
                }
                (Action::Command(id, command), Some((own, list))) if id == *own => {
                    list.push_back(command)
                }
                (Action::Command(id, command), _) => {
                    _ = self.tasks.get(&id).map(|it| it.send(command))
                }
                (Action::Stop(id), _) => _ = self.tasks.remove(&id),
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
        deferred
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
        if !deferred.is_empty() {
            deferred.into_iter().for_each(defer);
        }
        if !effects.is_empty() {
            effects.drain(..).for_each(effect);
        }
        if effects.capacity() <= MAX_SPARE {
            let _ = SPARE.try_with(|spare| spare.set(effects));
        }
    }
}
