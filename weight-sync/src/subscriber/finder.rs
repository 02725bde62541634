//! Finds versions at the root, whichever run that is in by now.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use transport_core::{Code, Error, Result, Worker, WorkerName, transport::blocking};

use crate::{
    bytes::Digest,
    layout::Layout,
    root::{Call, Client, Detail, Found, Reply, Search, Want},
    wire::{decode, is_transient},
};

const RETRY: Duration = Duration::from_millis(100);
/// The root ends a search at its timeout, and says what is missing. This is the time for that to arrive.
const GRACE: Duration = Duration::from_millis(500);

/// All its methods are safe to drop.
pub struct Finder {
    worker: Worker,
    root: WorkerName,
    name: String,
    client: tokio::sync::Mutex<Option<Arc<Client>>>,
    /// The run that the caller has last had a version of, and the highest of those.
    returned: Mutex<Option<(u64, u64)>>,
    layout: Mutex<Option<(Digest, Arc<Layout>)>>,
}

impl Finder {
    pub fn new(worker: &Worker, root: WorkerName, name: &str) -> Self {
        let (client, returned, layout) = Default::default();
        Self { worker: worker.clone(), root, name: name.into(), client, returned, layout }
    }

    pub async fn disconnect(&self) {
        self.client.lock().await.take();
    }

    pub fn note_returned(&self, root: &Client, version: u64) {
        let mut returned = self.returned.lock();
        let before = returned.filter(|it| it.0 == root.run()).map_or(0, |it| it.1);
        *returned = Some((root.run(), version.max(before)));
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
            (Some(bytes), _) => {
                Arc::new(blocking(self.worker.runtime(), move || decode(&bytes)).await?)
            }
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

    /// A version that the caller had from an earlier run says nothing about this one.
    fn within_run(&self, want: Want, root: &Client) -> Want {
        match (want, *self.returned.lock()) {
            (Want::Newest(Some(after)), Some((run, highest)))
                if run != root.run() && after <= highest =>
            {
                Want::Newest(None)
            }
            _ => want,
        }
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
                match Client::connect(&self.worker, &self.root, &self.name).await {
                    Ok(new) => *client = Some(new),
                    Err(error) if is_transient(&error) => {
                        *obstacle = Some(error);
                        sleep(RETRY).await;
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        let outcome = timeout(self.worker.settings().connect_limit + GRACE, attempts).await;
        outcome.unwrap_or_else(|_| Err(self.unanswered(Code::Unavailable, obstacle.take())))
    }

    fn unanswered(&self, code: Code, obstacle: Option<Error>) -> Error {
        let Self { root, name, .. } = self;
        let cause = obstacle.map_or(String::new(), |it| format!(": {}", it.message()));
        Error::new(code, format!("no rank 0 of the weights {name:?} has answered at {root}{cause}"))
            .with_peer(root)
    }
}
