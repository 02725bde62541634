//! Making rails, and proving that each carries a message both ways.
//!
//! Verbs that make or connect things take milliseconds, so they run where they may block.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::runtime::Handle;
use transport_core::{
    Error, Result, async_trait,
    transport::{Direction, FirstError, Pairing, blocking},
};

use crate::{
    card::Card,
    closed,
    control::WireError,
    rail::Rail,
    registration::Registrar,
    verbs::{Path, QueueId},
};

/// What is needed to make one rail.
#[derive(Clone)]
pub(crate) struct Plan {
    /// Its port here and its port at the peer, by their places among those that were offered.
    pub(crate) ends: [u8; 2],
    pub(crate) card: Arc<Card>,
    pub(crate) path: Path,
    /// As for [`Rail::new`].
    pub(crate) sizes: [usize; 3],
    pub(crate) gigabits: u32,
    pub(crate) text: String,
}

/// How a step went at one end of a rail. The first step gives its queue pairs.
pub(crate) type Status = Result<Option<[QueueId; 2]>, WireError>;

/// A way to trade each step's statuses with the peer, which is making the same rails.
#[async_trait]
pub(crate) trait Exchange: Send {
    async fn trade(&mut self, ours: Vec<Status>) -> Result<Vec<Status>>;
}

#[async_trait]
impl Exchange for Pairing<'_> {
    async fn trade(&mut self, ours: Vec<Status>) -> Result<Vec<Status>> {
        self.exchange_message(&ours).await
    }
}

/// Stops the task of a rail or of a link when dropped, which destroys its queue pairs.
#[derive(Default)]
pub(crate) struct CloseOnDrop(pub(crate) FirstError);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.set(closed());
    }
}

/// A rail that ends when this is dropped.
pub(crate) struct Working(Arc<Rail>, CloseOnDrop);

/// What all the rails of a link share.
#[derive(Clone)]
pub(crate) struct Maker {
    pub(crate) registrar: Arc<Registrar>,
    /// How the peer may move bytes through them.
    pub(crate) directions: &'static [Direction],
    pub(crate) runtime: Handle,
    pub(crate) link_limit: Duration,
    /// The link's.
    pub(crate) failure: FirstError,
}

impl Maker {
    pub(crate) fn ping_timeout(&self) -> Duration {
        (self.link_limit / 8).min(Duration::from_secs(1))
    }

    /// Each rail, or why it does not work. Both sides agree on which do.
    pub(crate) async fn bring_up(
        &self,
        plans: &[Plan],
        ping_timeout: Duration,
        peer: &mut dyn Exchange,
    ) -> Result<Vec<Result<Working>>> {
        let make = plans.iter().map(|plan| {
            let (maker, plan, closer) = (self.clone(), plan.clone(), CloseOnDrop::default());
            blocking(&self.runtime, move || {
                Ok(Working(Arc::new(Rail::new(&plan, &maker, closer.0.clone())?), closer))
            })
        });
        let made = join_all(Vec::from_iter(make)).await;
        let connect = agree(peer, made).await?.into_iter().zip(plans).map(|(made, plan)| {
            let path = plan.path.clone();
            blocking(&self.runtime, move || {
                let (rail, theirs) = made?;
                let theirs = theirs.ok_or_else(|| Error::protocol("it names no queue pairs"))?;
                rail.0.connect(&path, theirs).map(|()| rail)
            })
        });
        let connected = join_all(Vec::from_iter(connect)).await;
        let ping = agree(peer, connected).await?.into_iter().map(|connected| async move {
            let (rail, _) = connected?;
            self.runtime.spawn(rail.0.clone().drive());
            let silent = |_| Error::unavailable(format!("no answer within {ping_timeout:?}"));
            let answered = tokio::time::timeout(ping_timeout, rail.0.ping()).await;
            answered.map_err(silent)?.map(|()| rail)
        });
        let answered = join_all(Vec::from_iter(ping)).await;
        Ok(agree(peer, answered).await?.into_iter().map(|it| it.map(|(rail, _)| rail)).collect())
    }

    /// Makes a rail part of the link: from now on, each ends with the other.
    pub(crate) fn join(&self, Working(rail, closer): Working) -> Arc<Rail> {
        let link = self.failure.clone();
        self.runtime.spawn(async move {
            let closer = closer;
            tokio::select! {
                why = closer.0.wait() => link.set(why),
                why = link.wait() => closer.0.set(why),
            };
        });
        rail
    }
}

/// Fails the rails that have failed at the peer. The others come with its queue pairs.
async fn agree(
    peer: &mut dyn Exchange,
    rails: Vec<Result<Working>>,
) -> Result<Vec<Result<(Working, Option<[QueueId; 2]>)>>> {
    let status =
        |rail: &Result<Working>| rail.as_ref().map(|rail| Some(rail.0.ids)).map_err(WireError::of);
    let ours = rails.iter().map(status).collect();
    let theirs = peer.trade(ours).await?;
    if theirs.len() != rails.len() {
        return Err(Error::protocol("it makes other RDMA rails"));
    }
    let both =
        |(ours, theirs): (Result<_>, Status)| Ok((ours?, theirs.map_err(WireError::into_error)?));
    Ok(rails.into_iter().zip(theirs).map(both).collect())
}
