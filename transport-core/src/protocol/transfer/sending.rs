//! The table of the sending halves of transfers.

use bytes::Bytes;

use super::{
    Command, Job, Progress, ServeJob, Work,
    exchange::{Exchange, Purpose},
    port::Port,
};
use crate::{
    Code, Error, Result, Value,
    protocol::{
        Action, Context, IdMap, PeerId, ServeId, TaskId, TransferId,
        env::Env,
        ids::{RemoteIds, SendId, ids_where},
        wire::Frame,
    },
};

#[derive(Default)]
pub struct SendingTransfers {
    /// Each stays until its task has ended.
    table: IdMap<ServeId, Serve>,
    /// Those that have not been stopped.
    running: RemoteIds<TransferId, ServeId>,
    /// Likewise, of the streams. A link writes one at a time.
    streaming: IdMap<PeerId, ServeId>,
}

struct Serve {
    send: SendId,
    peer: PeerId,
    /// `None` for a stream.
    transfer: Option<TransferId>,
    state: State,
}

enum State {
    Running(Box<Exchange>),
    Streaming,
    /// The task has been told to stop, and may still read the source.
    Stopping,
}

/// How a sending half has ended.
pub enum Served {
    /// The receiver has been told that the source was intact, and needs nothing more from us.
    Confirmed,
    /// It was stopped, or its link broke. The value is still on offer.
    Interrupted,
    Failed(Error),
}

impl SendingTransfers {
    /// Starts to serve `value` in the peer's `transfer`. `None` if the peer has no link, or is using
    /// that id already.
    pub fn start(
        &mut self,
        cx: &mut Context,
        (peer, transfer): (PeerId, TransferId),
        (send, value): (SendId, &Value),
        span: &tracing::Span,
    ) -> Option<ServeId> {
        let (id, session) = (cx.env.new_id(), cx.peers.session(peer)?);
        let mut exchange = Box::new(Exchange::new(session.paths()?.clone(), Purpose::Copy));
        let (checked, early) = (session.is_checked(), session.prefetches().take(transfer));
        self.running.insert(peer, transfer, id).then_some(())?;
        let job = ServeJob { id, peer, value: value.clone(), checked, span: span.clone() };
        cx.env.act(Action::Start(Box::new(Job::Serve(job))));
        let port = &mut Port::new(cx, peer, transfer, TaskId::Serve(id));
        // They are far fewer than an exchange holds.
        early.into_iter().for_each(|message| _ = exchange.on_message(port, message));
        let (transfer, state) = (Some(transfer), State::Running(exchange));
        self.table.insert(id, Serve { send, peer, transfer, state });
        Some(id)
    }

    /// The driver is about to write a value between the frames.
    pub fn start_stream(&mut self, env: &mut Env, peer: PeerId, send: SendId) -> ServeId {
        let id = env.new_id();
        self.table.insert(id, Serve { send, peer, transfer: None, state: State::Streaming });
        self.streaming.insert(peer, id);
        id
    }

    pub fn is_stream(&self, id: ServeId) -> bool {
        self.table.get(&id).is_some_and(|serve| serve.transfer.is_none())
    }

    /// The peer has read what a stream has lent.
    pub fn on_read(&mut self, env: &mut Env, peer: PeerId, id: ServeId) {
        if self.streaming.get(&peer) == Some(&id) {
            env.act(Action::Command(TaskId::Serve(id), Command::Finish(Ok(()))));
        }
    }

    pub fn on_message(
        &mut self,
        cx: &mut Context,
        peer: PeerId,
        transfer: TransferId,
        message: &[u8],
    ) -> Result<()> {
        let Some(id) = self.running.get(peer, transfer) else {
            let session = cx.peers.session(peer);
            return session.map_or(Ok(()), |it| it.prefetches().keep_message(transfer, message));
        };
        self.exchange(cx, id).map_or(Ok(()), |(exchange, mut port)| {
            exchange.on_message(&mut port, Bytes::copy_from_slice(message))
        })
    }

    pub fn on_progress(&mut self, cx: &mut Context, id: ServeId, progress: Progress<'_>) {
        if let Some((exchange, mut port)) = self.exchange(cx, id) {
            exchange.on_progress(&mut port, progress);
        }
    }

    fn exchange<'a>(
        &mut self,
        cx: &'a mut Context,
        id: ServeId,
    ) -> Option<(&mut Exchange, Port<'a>)> {
        let Serve { peer, transfer: Some(transfer), state: State::Running(exchange), .. } =
            self.table.get_mut(&id)?
        else {
            return None;
        };
        Some((exchange, Port::new(cx, *peer, *transfer, TaskId::Serve(id))))
    }

    /// The receiver has given up a transfer, which may not have begun.
    pub fn on_stop(&mut self, cx: &mut Context, peer: PeerId, transfer: TransferId) {
        cx.peers.session(peer).map(|session| session.prefetches().take(transfer));
        if let Some(id) = self.running.get(peer, transfer) {
            self.stop(&mut cx.env, id);
        }
    }

    pub fn stop(&mut self, env: &mut Env, id: ServeId) {
        let Some(serve) = self.table.get_mut(&id) else { return };
        match (std::mem::replace(&mut serve.state, State::Stopping), serve.transfer) {
            (State::Stopping, _) => return,
            (_, Some(transfer)) => self.running.remove(serve.peer, transfer),
            (_, None) => _ = self.streaming.remove(&serve.peer),
        }
        env.act(Action::Stop(TaskId::Serve(id)));
    }

    pub fn stop_all(&mut self, env: &mut Env, peer: PeerId) {
        let stream = self.streaming.get(&peer).copied();
        self.running.take_all(peer).into_iter().chain(stream).for_each(|id| self.stop(env, id));
    }

    /// The task has ended. Success means that it will not read the source again.
    pub fn on_ended(
        &mut self,
        cx: &mut Context,
        id: ServeId,
        result: Result<()>,
        work: &Work,
    ) -> Option<(SendId, Served)> {
        let Serve { send, peer, transfer, state } = self.table.remove(&id)?;
        if let Some(peer) = cx.peers.get_mut(peer) {
            work.add_to(peer.counters_mut().of(work.transport.as_ref()));
        }
        match (state, transfer) {
            // A stream confirms itself, so stopping it may have come too late.
            (State::Stopping, None) if result.is_ok() => return Some((send, Served::Confirmed)),
            (State::Stopping, _) => return Some((send, Served::Interrupted)),
            (_, Some(transfer)) => self.running.remove(peer, transfer),
            (_, None) => _ = self.streaming.remove(&peer),
        }
        let served = match (result, cx.peers.session(peer)) {
            (Ok(()), Some(session)) => {
                if let Some(transfer) = transfer {
                    let checksum = work.checksum;
                    session.send(&mut cx.env, &Frame::Confirm { transfer, checksum });
                    session.failover().reset_failures();
                }
                Served::Confirmed
            }
            (Ok(()), None) => Served::Interrupted,
            (Err(error), _) if error.code() == Code::Unavailable => {
                cx.peers.unlink(&mut cx.env, peer, error);
                Served::Interrupted
            }
            (Err(error), _) => Served::Failed(error),
        };
        Some((send, served))
    }

    /// Those whose tasks have yet to end.
    pub fn tasks(&self) -> Vec<ServeId> {
        ids_where(&self.table, |_| true)
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.table.is_empty() && self.running.is_empty() && self.streaming.is_empty()
    }
}
