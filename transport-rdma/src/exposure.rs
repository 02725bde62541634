//! Exposed memory, and the peer's calls about it.
//!
//! A window works on one rail only, and only the peer knows where its own memory is. So an exposure
//! is opened for the ports that the peer wanted last, and if those are wrong the peer calls for others.

use std::{collections::HashMap, ops::Range, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use transport_core::{Device, Error, Region, Result, async_trait, transport::Exposure};

use crate::{
    control::{Action, Control, Message, WireError},
    openings::{Opening, Openings, Origin},
};

/// Calls about one exposure that may be under way. A correct peer stays far below this.
const MAX_CALLS: usize = 1024;

/// The exposures that the peer may call about, by id.
pub(crate) type Table = Arc<Mutex<HashMap<u32, Arc<Callable>>>>;

pub(crate) struct Callable {
    region: Region,
    state: watch::Sender<State>,
    /// The calls that are under way, each with where its `Done` goes.
    calls: Mutex<HashMap<u64, Option<oneshot::Sender<()>>>>,
}

#[derive(Default)]
struct State {
    /// The bytes that calls have asked for, and those that they have filled.
    asked: usize,
    filled: usize,
    /// Once it has ended: whether the peer had finished with it.
    ended: Option<bool>,
}

impl Callable {
    /// Carries out a call, on a task of its own that ends with the exposure.
    pub(crate) fn on_call(
        self: Arc<Self>,
        (openings, control): (Arc<Openings>, Arc<Control>),
        (id, range, action): (u64, Range<usize>, Action),
    ) -> Result<()> {
        let (done, is_done) = oneshot::channel();
        let (calls, len) = (&mut *self.calls.lock(), self.region.len());
        let fits = range.start < range.end
            && range.end <= len
            && range.len() <= len - self.state.borrow().asked
            && (self.region.is_writable() || matches!(action, Action::Open(_)));
        if !fits || calls.len() >= MAX_CALLS || calls.insert(id, Some(done)).is_some() {
            return Err(Error::protocol("a bad call about an RDMA exposure"));
        }
        self.state.send_modify(|state| state.asked += range.len());
        let this = self.clone();
        tokio::spawn(async move {
            let (mut state, mut opening) = (this.state.subscribe(), None);
            let call = (id, this.region.slice(range), action, is_done);
            let ended = async { state.wait_for(|it| it.ended.is_some()).await.ok()?.ended };
            let is_unused = tokio::select! {
                biased;
                ended = ended => ended == Some(true),
                served = this.serve((&openings, &control), call, &mut opening) => {
                    let tell = |why: &_| control.send(Message::Reply(id, Err(WireError::of(why))));
                    served.inspect_err(tell).is_ok()
                }
            };
            opening.into_iter().for_each(|mut it| it.is_unused = is_unused);
            this.calls.lock().remove(&id);
        });
        Ok(())
    }

    async fn serve(
        &self,
        (openings, control): (&Openings, &Control),
        (id, part, action, is_done): (u64, Region, Action, oneshot::Receiver<()>),
        opening: &mut Option<Opening>,
    ) -> Result<()> {
        let len = part.len();
        match action {
            Action::Read(source) => {
                openings.transfer(&source, 0, part).await?;
                control.send(Message::Reply(id, Ok(None)));
            }
            Action::Open(ports) => {
                let (opened, descriptor) = openings.open(part, &ports, Origin::Call).await?;
                let opened = opening.insert(opened);
                control.send(Message::Reply(id, Ok(Some(descriptor))));
                match self.region.is_writable() {
                    true => opened.landed().await?,
                    false => _ = is_done.await,
                }
            }
        }
        self.state.send_modify(|state| state.filled += len);
        Ok(())
    }

    pub(crate) fn on_done(&self, id: u64) {
        let done = self.calls.lock().get_mut(&id).and_then(Option::take);
        done.map(|it| it.send(()));
    }
}

/// Keeps an exposure in its table.
pub(crate) struct Listing {
    table: Table,
    id: u32,
    callable: Arc<Callable>,
}

impl Listing {
    pub(crate) fn new(table: &Table, id: u32, region: Region) -> Self {
        let (state, calls) = Default::default();
        let callable = Arc::new(Callable { region, state, calls });
        table.lock().insert(id, callable.clone());
        Self { table: table.clone(), id, callable }
    }

    async fn filled(&self) {
        let (mut state, len) = (self.callable.state.subscribe(), self.callable.region.len());
        let _ = state.wait_for(|it| it.filled == len).await;
    }
}

pub(crate) struct Exposed {
    pub(crate) descriptor: Vec<u8>,
    pub(crate) openings: Arc<Openings>,
    /// It has this, or a listing, or both. The peer writes all of it through this, or none.
    pub(crate) opening: Option<Opening>,
    pub(crate) listing: Option<Listing>,
    pub(crate) device: Option<Arc<dyn Device>>,
    pub(crate) done: bool,
}

#[async_trait]
impl Exposure for Exposed {
    fn descriptor(&self) -> &[u8] {
        &self.descriptor
    }

    async fn filled(&mut self) -> Result<()> {
        let Self { opening, listing, openings, .. } = self;
        tokio::select! {
            Some(landed) = async { Some(opening.as_mut()?.landed().await) } => landed?,
            Some(()) = async { listing.as_ref()?.filled().await; Some(()) } => {}
            why = openings.rails.maker.failure.wait() => return Err(why),
        }
        self.done = true;
        flush(self.device.as_ref()).await
    }

    fn pulled(&mut self) -> Result<()> {
        self.done = true;
        self.openings.rails.check()
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.opening.iter_mut().for_each(|it| it.is_unused = self.done);
        if let Some(Listing { table, id, callable }) = &self.listing {
            table.lock().remove(id);
            callable.state.send_modify(|state| state.ended = Some(self.done));
        }
    }
}

/// A completion says that the card has sent its writes to a device, not that they are there.
pub(crate) async fn flush(device: Option<&Arc<dyn Device>>) -> Result<()> {
    match device {
        Some(device) => device.flush().await,
        None => Ok(()),
    }
}
