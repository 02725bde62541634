//! Offering what a reader holds to other readers, and taking it back.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use tokio::sync::Mutex;
use transport_core::Result;

use crate::{
    root::{Call, Client, Group, Notice, Relay},
    task::Stop,
    wire::{Server, Store},
};

/// How long a relay lets its readers finish the last version before it overwrites that.
const HANDOVER: Duration = Duration::from_millis(250);

pub struct Relaying {
    server: Server,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    topic: u64,
    /// The root that knows of the topic, while that is served.
    root: Option<Arc<Client>>,
    is_complete: bool,
}

impl Relaying {
    pub fn new(server: Server) -> Self {
        Self { server, state: Mutex::default() }
    }

    /// Serves `holding` in place of the last, and returns whom to fill it from.
    pub async fn begin(
        &self,
        root: &Arc<Client>,
        group: Group,
        holding: Arc<dyn Store>,
        stop: &Stop,
    ) -> Result<Option<Relay>> {
        let mut state = stop.unless(self.state.lock().map(Ok)).await?;
        self.withdraw(&mut state, HANDOVER, stop).await;
        let (topic, contact) = (state.topic + 1, self.server.contact().clone());
        self.server.offer(topic, holding);
        *state = State { topic, root: Some(root.clone()), is_complete: false };
        stop.unless(root.source(Call::Enter { group, contact, topic })).await
    }

    pub fn complete(&self) {
        // Otherwise it is being released.
        if let Ok(mut state) = self.state.try_lock() {
            state.is_complete = true;
            state.root.iter().for_each(|root| root.notify(Notice::Complete));
        }
    }

    /// Stops serving, unless that is a version that is complete.
    pub async fn abandon(&self) {
        if let Some(mut state) = self.state.try_lock().ok().filter(|it| !it.is_complete) {
            self.withdraw(&mut state, Duration::ZERO, &Stop::default()).await;
        }
    }

    /// Ends once nothing reads the last holding.
    pub async fn end(&self, linger: Duration, stop: &Stop) {
        self.withdraw(&mut *self.state.lock().await, linger, stop).await;
    }

    async fn withdraw(&self, state: &mut State, linger: Duration, stop: &Stop) {
        if let Some(root) = state.root.take() {
            root.notify(Notice::Released);
            let _ = stop.unless(self.server.drain(state.topic, linger).map(Ok)).await;
            self.server.withdraw(state.topic).await;
        }
    }
}
