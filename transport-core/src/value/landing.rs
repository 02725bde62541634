//! A value in a caller's `out`, from its first byte until the caller has seen it.
//!
//! A receive that is dropped unseen gives its value back, and of a large value the only copy is in
//! `out`. So whatever else would write there first waits for the value to be whole, and saves it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Claimed, Form, SourceId,
    in_use::{Holder, Purpose, Reservation, Table},
};
use crate::{Code, Error, Result, Value};

/// Saved values take no more memory than this together, unless there is only one.
const MAX_SAVED: usize = 1 << 30;
static SAVED: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Landing {
    /// `out`, arranged for the value.
    pub(crate) out: Value,
    pub(crate) form: Arc<Form>,
    state: Mutex<State>,
    /// Held from the first byte until the value is saved or this is dropped.
    reservation: Mutex<Option<Reservation>>,
    /// Whether `out` is the very source of the value, which was sent within this process.
    is_source: AtomicBool,
    /// Cancelled once nothing more is written.
    written: CancellationToken,
    _on_drop: DropGuard,
}

enum State {
    /// Its transfer is ahead of its value, which may never come. Another receive does not wait for that,
    /// but stops the transfer with this.
    Ahead(CancellationToken),
    Writing,
    /// With a [sample](Claimed::sample) of the bytes, unless the caller is only waiting for them.
    Whole(Option<u32>),
    Saved(Saved),
    Lost,
}

struct Saved(Value, usize);

impl Drop for Saved {
    fn drop(&mut self) {
        SAVED.fetch_sub(self.1, Relaxed);
    }
}

/// What stands between a receive and its `out`.
pub(crate) enum Obstacle {
    /// Another receive is writing there, until this is cancelled.
    Writer(CancellationToken),
    /// Another receive's value lies there, and is to be [saved](Landing::save).
    Unseen(Arc<Landing>),
}

impl Landing {
    /// `ahead` stops the transfer, if that is ahead of its value.
    pub(crate) fn new(out: Value, form: Arc<Form>, ahead: Option<CancellationToken>) -> Arc<Self> {
        let written = CancellationToken::new();
        Arc::new(Self {
            out,
            form,
            state: Mutex::new(ahead.map_or(State::Writing, State::Ahead)),
            reservation: Mutex::new(None),
            is_source: AtomicBool::new(false),
            _on_drop: written.clone().drop_guard(),
            written,
        })
    }

    /// The value that its transfer was ahead of has come. Says whether that is still running.
    pub(crate) fn catch_up(&self) -> bool {
        let mut state = self.state.lock();
        let is_running = matches!(&*state, State::Ahead(stop) if !stop.is_cancelled());
        if is_running {
            *state = State::Writing;
        }
        is_running
    }

    /// Whether it is plain that nothing else has a stake in `out`, so that it can be written at once.
    #[inline]
    pub(crate) fn is_clear(out: &Value) -> bool {
        const STAKES: [Purpose; 2] = [Purpose::Source, Purpose::Landing];
        !Table::may_have(&STAKES) || {
            let mut table = Table::lock();
            !STAKES
                .into_iter()
                .any(|purpose| table.any_near(purpose, out, |it, _| it.may_overlap(out)))
        }
    }

    /// Takes `out` for the value of this send or publication, or says what is in the way.
    ///
    /// # Errors
    /// `InvalidArgument` if a send or a publication has yet to read that memory.
    pub(crate) fn begin(self: &Arc<Self>, origin: Option<SourceId>) -> Result<Option<Obstacle>> {
        // Declared first, so that none is dropped under the table's lock.
        let mut others = Vec::new();
        let mut table = Table::lock();
        table.any(Purpose::Landing, &self.out, |_, holder| {
            others.extend(holder.landing().filter(|other| !Arc::ptr_eq(other, self)));
            false
        });
        for other in &others {
            match &*other.state.lock() {
                State::Ahead(stop) => stop.cancel(),
                State::Writing => {}
                State::Whole(_) => return Ok(Some(Obstacle::Unseen(other.clone()))),
                State::Saved(_) | State::Lost => continue,
            }
            return Ok(Some(Obstacle::Writer(other.written.clone())));
        }
        let is_source = table.any_near(Purpose::Source, &self.out, |source, holder| {
            matches!(holder, Holder::Source(stake) if Some(stake.id()) == origin)
                && source.is_same_view(&self.out)
        });
        self.is_source.store(is_source, Relaxed);
        if !is_source && !table.overwrite_sources(&self.out) {
            let message =
                "`out` overlaps the source of a send or a publication that is still pending";
            return Err(Error::invalid(message)
                .with_remedy("receive into other memory, or wait for that to end"));
        }
        let mut reservation = self.reservation.lock();
        reservation.get_or_insert_with(|| table.reserve_landing(&self.out, Arc::downgrade(self)));
        Ok(None)
    }

    pub(crate) fn is_source(&self) -> bool {
        self.is_source.load(Relaxed)
    }

    /// The value is whole, and has this sample.
    pub(crate) fn end(&self, sample: Option<u32>) {
        *self.state.lock() = State::Whole(sample);
        self.written.cancel();
    }

    /// Saves each unseen value that lies in `memory`, which a caller is about to write.
    pub(crate) fn save_all_in(memory: impl FnOnce() -> Value) {
        if !Table::may_have(&[Purpose::Landing]) {
            return;
        }
        let (memory, mut unseen) = (memory(), Vec::new());
        Table::lock().any(Purpose::Landing, &memory, |_, holder| {
            unseen.extend(holder.landing());
            false
        });
        for landing in unseen.iter().filter(|landing| landing.is_unsaved()) {
            let copy = landing.has_room().then(|| landing.copy_on_host().ok());
            landing.save(copy.flatten());
        }
    }

    fn copy_on_host(&self) -> Result<Value> {
        let (copy, ties) = (self.form.zeros()?, &self.form.ties);
        let source = Claimed::source(ties.distinct(&self.out))?;
        if !source.on_host() {
            return Err(lost());
        }
        Claimed::destination(ties.distinct(&copy))?.copy_from(&source);
        Ok(copy)
    }

    /// Whether a copy of the value may be kept.
    pub(crate) fn has_room(&self) -> bool {
        let saved = SAVED.load(Relaxed);
        saved == 0 || saved.saturating_add(self.form.nbytes()) <= MAX_SAVED
    }

    /// Lets go of `out`, given a copy of it that was made since the value became whole.
    pub(crate) fn save(&self, copy: Option<Value>) {
        let sample = Claimed::source(self.out.clone()).ok().map(|out| out.sample());
        let mut state = self.state.lock();
        if let State::Whole(expected) = *state {
            *state = copy.filter(|_| expected.is_none() || sample == expected).map_or(
                State::Lost,
                |copy| {
                    SAVED.fetch_add(self.form.nbytes(), Relaxed);
                    State::Saved(Saved(copy, self.form.nbytes()))
                },
            );
        }
        drop(state);
        let reservation = self.reservation.lock().take();
        drop(reservation);
    }

    /// Whether the value is whole, and only in `out`.
    pub(crate) fn is_unsaved(&self) -> bool {
        matches!(*self.state.lock(), State::Whole(_))
    }

    /// The value, if it has been saved.
    pub(crate) fn saved(&self) -> Result<Value> {
        match &*self.state.lock() {
            State::Saved(Saved(value, _)) => Ok(value.clone()),
            _ => Err(lost()),
        }
    }
}

impl Holder {
    fn landing(&self) -> Option<Arc<Landing>> {
        if let Self::Landing(landing) = self { landing.upgrade() } else { None }
    }
}

fn lost() -> Error {
    let message =
        "the value is lost: a receive took it, and was dropped after its `out` had changed";
    Error::new(Code::DataLoss, message)
}
