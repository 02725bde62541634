//! Finds versions at the root, whichever run that is in by now.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use transport_core::{Code, Error, Result, WorkerName};

use crate::{
    bytes::Digest,
    layout::Layout,
    root::{Call, Client, Detail, Found, Reply, Search, Want},
    task::blocking,
    wire::{Channels, decode, is_transient},
};

const RETRY: Duration = Duration::from_millis(100);
/// The root ends a search at its timeout, and says what is missing. This is the time for that to arrive.
const GRACE: Duration = Duration::from_millis(500);

/// All its methods are safe to drop.
pub struct Finder {
    channels: Channels,
    root: WorkerName,
    name: String,
    client: tokio::sync::Mutex<Option<Arc<Client>>>,
    returned: Mutex<Returned>,
    layout: Mutex<Option<(Digest, Arc<Layout>)>>,
}

/// The versions that the caller has had.
#[derive(Default)]
struct Returned {
    /// The run of the latest, and the highest from that run.
    latest: Option<(u64, u64)>,
    /// The last ones from earlier runs, until an update has succeeded in this one.
    earlier: Vec<u64>,
    updated: Option<u64>,
}

impl Returned {
    fn note(&mut self, run: u64, version: u64, is_update: bool) {
        if let Some((_, highest)) = self.latest.take_if(|it| it.0 != run) {
            self.earlier.extend(self.updated.take().into_iter().chain([highest]));
        }
        self.latest = self.latest.max(Some((run, version)));
        if is_update {
            (self.earlier, self.updated) = (Vec::new(), Some(version));
        }
    }

    /// Whether the caller has this number from a run before `run`, so that it says nothing here.
    fn is_stale(&self, run: u64, version: u64) -> bool {
        self.latest.is_some_and(|(last, highest)| match version <= highest {
            true => last != run,
            false => self.earlier.contains(&version),
        })
    }
}

impl Finder {
    pub fn new(channels: &Channels, root: WorkerName, name: &str) -> Self {
        let (client, returned, layout) = Default::default();
        Self { channels: channels.clone(), root, name: name.into(), client, returned, layout }
    }

    pub async fn disconnect(&self) {
        self.client.lock().await.take();
    }

    pub fn note_returned(&self, root: &Client, version: u64, is_update: bool) {
        self.returned.lock().note(root.run(), version, is_update);
    }

    pub async fn find(
        &self,
        want: Want,
        detail: Detail,
        timeout: Option<Duration>,
    ) -> Result<(Arc<Client>, Found)> {
        self.search(Search { want, detail, known: None, timeout }).await
    }

    pub async fn find_layout(
        &self,
        want: Want,
        detail: Detail,
        timeout: Option<Duration>,
    ) -> Result<(Arc<Client>, Found, Arc<Layout>)> {
        let known = self.layout.lock().clone();
        let search = Search { want, detail, known: known.as_ref().map(|it| it.0), timeout };
        let (root, mut found) = self.search(search).await?;
        let layout = match (found.layout.take(), known) {
            (Some(bytes), _) => Arc::new(blocking(move || decode(&bytes)).await?),
            (None, Some((_, known))) => known,
            (None, None) => return Err(Error::protocol("the root sent no layout")),
        };
        *self.layout.lock() = Some((found.layout_id, layout.clone()));
        Ok((root, found, layout))
    }

    async fn search(&self, search: Search) -> Result<(Arc<Client>, Found)> {
        let (began, mut obstacle) = (Instant::now(), None);
        let attempts = async {
            loop {
                let root = self.connect(&mut obstacle).await?;
                let timeout = search.timeout.map(|it| it.saturating_sub(began.elapsed()));
                let search =
                    Search { want: self.within_run(search.want, &root), timeout, ..search };
                match root.call(Call::Find(search)).await {
                    Ok(Reply::Found(found)) => return Ok((root, found)),
                    Ok(_) => return Err(Error::protocol("the root answered another question")),
                    Err(error) if root.is_lost() && is_transient(&error) => obstacle = Some(error),
                    Err(error) => return Err(error),
                }
            }
        };
        let limit = search.timeout.unwrap_or(Duration::MAX).saturating_add(GRACE);
        let outcome = timeout(limit, attempts).await;
        outcome.unwrap_or_else(|_| Err(self.unanswered(Code::DeadlineExceeded, obstacle)))
    }

    fn within_run(&self, want: Want, root: &Client) -> Want {
        let is_current = |after: &u64| !self.returned.lock().is_stale(root.run(), *after);
        if let Want::Newest(after) = want { Want::Newest(after.filter(is_current)) } else { want }
    }

    /// Waits for the root for the connect limit. `obstacle` is why it is not connected, if that is known.
    async fn connect(&self, obstacle: &mut Option<Error>) -> Result<Arc<Client>> {
        let attempts = async {
            let mut client = self.client.lock().await;
            loop {
                if let Some(client) = client.as_ref().filter(|it| !it.is_lost()) {
                    *obstacle = None;
                    return Ok(client.clone());
                }
                match Client::connect(&self.channels, &self.root, &self.name).await {
                    Ok(new) => *client = Some(new),
                    Err(error) if is_transient(&error) => {
                        *obstacle = Some(error);
                        sleep(RETRY).await;
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        let outcome =
            timeout(self.channels.worker().settings().connect_limit + GRACE, attempts).await;
        outcome.unwrap_or_else(|_| Err(self.unanswered(Code::Unavailable, obstacle.take())))
    }

    fn unanswered(&self, code: Code, obstacle: Option<Error>) -> Error {
        let Self { root, name, .. } = self;
        let cause = obstacle.map_or(String::new(), |it| format!(": {}", it.message()));
        Error::new(code, format!("no rank 0 of the weights {name:?} has answered at {root}{cause}"))
            .with_peer(root)
    }
}
