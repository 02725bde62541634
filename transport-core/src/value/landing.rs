//! A value in a caller's `out`, from its first byte until the caller has seen it.
//!
//! A receive that is dropped unseen gives its value back, and of a large value the only copy is in
//! `out`. So whatever else would write there first waits for the value to be whole, and saves it.

use std::sync::{
    Arc, OnceLock, Weak,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::{Mutex, MutexGuard};

use super::{
    Form, SourceId,
    in_use::{Holder, Locked, Purpose, Reservation, Table},
};
use crate::{Code, Error, Result, Tensor, Value, park::Slot};

/// Saved values take no more memory than this together, unless there is only one.
const MAX_SAVED: usize = 1 << 30;
static SAVED: AtomicUsize = AtomicUsize::new(0);
/// The bytes that are summed at a time.
const STEP: usize = 64 << 10;

pub(crate) struct Landing {
    /// `out`, arranged for the value.
    pub(crate) out: Value,
    pub(crate) form: Arc<Form>,
    on_host: OnceLock<Vec<Tensor>>,
    state: Mutex<State>,
    /// Held while a whole value is read from `out`, and for each change to that state.
    reading: Mutex<()>,
    /// Held from the first byte until the value is saved or this is dropped.
    reservation: Mutex<Option<Reservation>>,
    /// Whether `out` is the very source of the value, which was sent within this process.
    is_source: AtomicBool,
    /// Done once another receive wants the memory of a prefetch.
    preempted: Slot<()>,
    // Declared last, so that the reservation has ended before anybody is woken.
    written: Written,
}

/// Done once nothing more is written, which is at the latest when this is dropped.
#[derive(Default)]
struct Written(Arc<Slot<()>>);

impl Drop for Written {
    fn drop(&mut self) {
        self.0.complete(());
    }
}

enum State {
    /// Its transfer is a prefetch, whose value may never come. Another receive does not wait for
    /// that, but preempts it.
    Prefetching,
    Writing,
    /// With what shows a change to the bytes, unless the caller is only waiting for them.
    Whole(Option<Digest>),
    Saved(Saved),
    Lost,
}

#[derive(Clone, Copy)]
enum Digest {
    /// See [`Landing::sample`].
    Sample(u32),
    All(u32),
}

struct Saved(Value, usize);

impl Drop for Saved {
    fn drop(&mut self) {
        SAVED.fetch_sub(self.1, Relaxed);
    }
}

/// What stands between a receive and its `out`.
pub(crate) enum Conflict {
    /// Another receive is writing there, until this is done.
    Writer(Arc<Slot<()>>),
    /// Another receive's value lies there, and is to be [saved](Landing::save).
    Unseen(Arc<Landing>),
}

impl Landing {
    pub(crate) fn new(out: Value, form: Arc<Form>) -> Arc<Self> {
        Self::in_state(out, form, State::Writing)
    }

    pub(crate) fn for_prefetch(out: Value, form: Arc<Form>) -> Arc<Self> {
        Self::in_state(out, form, State::Prefetching)
    }

    /// Ends if this is a prefetch that has to stop, since something else needs its memory.
    pub(crate) async fn preempted(&self) {
        self.preempted.done().await
    }

    fn in_state(out: Value, form: Arc<Form>, state: State) -> Arc<Self> {
        Arc::new(Self {
            out,
            form,
            on_host: OnceLock::new(),
            state: Mutex::new(state),
            reading: Mutex::new(()),
            reservation: Mutex::new(None),
            is_source: AtomicBool::new(false),
            preempted: Slot::default(),
            written: Written::default(),
        })
    }

    /// The value of a prefetch has come. Says whether the transfer can go on: it has not been
    /// preempted, and has not taken the value's own source for other memory.
    pub(crate) fn catch_up(&self, origin: Option<SourceId>) -> bool {
        if Table::may_have(&[Purpose::Source]) && self.is_source_of(origin, &mut Table::lock()) {
            return false;
        }
        let mut state = self.state.lock();
        let is_running = matches!(*state, State::Prefetching) && !self.preempted.is_done();
        if is_running {
            *state = State::Writing;
        }
        is_running
    }

    /// Whether it is plain that nothing else is using `out`, so that it can be written at once.
    #[inline]
    pub(crate) fn is_clear(out: &Value) -> bool {
        const USES: [Purpose; 2] = [Purpose::Source, Purpose::Landing];
        !Table::may_have(&USES) || {
            let mut table = Table::lock();
            !USES
                .into_iter()
                .any(|purpose| table.any_near(purpose, out, |it, _| it.may_overlap(out)))
        }
    }

    /// Takes `out` for the value of this send or publication, or says what is in the way.
    ///
    /// # Errors
    /// `InvalidArgument` if a send or a publication has yet to read that memory.
    pub(crate) fn begin(self: &Arc<Self>, origin: Option<SourceId>) -> Result<Option<Conflict>> {
        // Declared first, so that none is dropped under the table's lock.
        let mut others = Vec::new();
        let mut table = Table::lock();
        table.any(Purpose::Landing, &self.out, |_, holder| {
            others.extend(holder.landing().filter(|other| !Arc::ptr_eq(other, self)));
            false
        });
        for other in &others {
            match &*other.state.lock() {
                State::Prefetching => other.preempted.complete(()),
                State::Writing => {}
                State::Whole(_) => return Ok(Some(Conflict::Unseen(other.clone()))),
                State::Saved(_) | State::Lost => continue,
            }
            return Ok(Some(Conflict::Writer(other.written.0.clone())));
        }
        // Held, so that a transfer does not catch up with a refusal that it met as a prefetch.
        let state = self.state.lock();
        let is_source = self.is_source_of(origin, &mut table);
        self.is_source.store(is_source, Relaxed);
        if !is_source && !table.overwrite_sources(&self.out) {
            if let State::Prefetching = *state {
                self.preempted.complete(());
            }
            let message =
                "`out` overlaps the source of a send or a publication that is still pending";
            return Err(Error::invalid(message)
                .with_remedy("receive into other memory, or wait for that to end"));
        }
        drop(state);
        let mut reservation = self.reservation.lock();
        reservation.get_or_insert_with(|| table.reserve_landing(&self.out, Arc::downgrade(self)));
        Ok(None)
    }

    fn is_source_of(&self, origin: Option<SourceId>, table: &mut Locked) -> bool {
        origin.is_some()
            && table.any_near(Purpose::Source, &self.out, |source, holder| {
                matches!(holder, Holder::Source(source_state) if Some(source_state.id()) == origin)
                    && source.is_same_view(&self.out)
            })
    }

    pub(crate) fn is_source(&self) -> bool {
        self.is_source.load(Relaxed)
    }

    /// The value is whole, and has this sample.
    pub(crate) fn end(&self, sample: Option<u32>) {
        *self.state.lock() = State::Whole(sample.map(Digest::Sample));
        self.written.0.complete(());
    }

    /// The caller has taken the result, and with it `out`.
    pub(crate) fn dismiss(&self) {
        self.release(&self.reading.lock(), |_| State::Lost);
    }

    /// Ends the hold on a whole value's `out`.
    fn release(&self, _: &MutexGuard<'_, ()>, next: impl FnOnce(Option<Digest>) -> State) {
        let state = self.state.lock();
        let State::Whole(digest) = *state else { return };
        drop(state);
        let next = next(digest);
        *self.state.lock() = next;
        let reservation = self.reservation.lock().take();
        drop(reservation);
    }

    /// Sums all of a value that stays unseen, so that any later change to it shows. It awaits `pause`
    /// between steps.
    pub(crate) async fn watch<F: Future>(landing: Weak<Self>, pause: impl Fn() -> F) -> Option<()> {
        let (mut sum, mut bytes) = (crc32fast::Hasher::new(), vec![0; STEP]);
        let (mut number, mut offset) = (0, 0);
        loop {
            pause().await;
            // Nothing is held in between, so that the memory goes when its caller lets go.
            let landing = landing.upgrade()?;
            let _reading = landing.reading.lock();
            landing.is_unsaved().then_some(())?;
            let Some(tensor) = landing.on_host().get(number) else {
                // What has changed by now would be summed as it is.
                let (sample, mut state) = (landing.sample(), landing.state.lock());
                if matches!(*state, State::Whole(Some(Digest::Sample(it))) if it == sample) {
                    *state = State::Whole(Some(Digest::All(sum.finalize())));
                }
                return Some(());
            };
            let bytes = &mut bytes[..STEP.min(tensor.nbytes() - offset)];
            // SAFETY: it is on the host, and whoever borrows it mutably saves the value first.
            unsafe { tensor.gather(offset, bytes) };
            sum.update(bytes);
            offset += bytes.len();
            if offset == tensor.nbytes() {
                (number, offset) = (number + 1, 0);
            }
        }
    }

    /// The tensors of `out` that are in host memory, each once.
    fn on_host(&self) -> &[Tensor] {
        self.on_host.get_or_init(|| {
            let distinct = self.form.ties.distinct(&self.out);
            distinct.tensors_with_bytes().filter(|it| it.buffer().on_host()).cloned().collect()
        })
    }

    /// A checksum of a few hundred places, among them both ends of each tensor. It shows most changes, for a
    /// cost that does not grow with the size. The receive must not have ended, or the value be unsaved.
    pub(crate) fn sample(&self) -> u32 {
        self.sum(64, self.form.nbytes() / 256)
    }

    /// A checksum of `len` bytes every `step`, which is all of them unless that is longer.
    fn sum(&self, len: usize, step: usize) -> u32 {
        // Summing many places at once is several times as fast.
        let (mut sum, mut bytes, mut filled) =
            (crc32fast::Hasher::new(), vec![0; len.max(4096)], 0);
        for tensor in self.on_host() {
            let end = (step > len).then(|| tensor.nbytes().saturating_sub(len));
            for offset in (0..tensor.nbytes()).step_by(step.max(len)).chain(end) {
                if filled + len > bytes.len() {
                    sum.update(&bytes[..std::mem::take(&mut filled)]);
                }
                let place = &mut bytes[filled..][..len.min(tensor.nbytes() - offset)];
                // SAFETY: as in `watch`.
                unsafe { tensor.gather(offset, place) };
                filled += place.len();
            }
        }
        sum.update(&bytes[..filled]);
        sum.finalize()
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
        for landing in unseen {
            landing.save(|| landing.has_room().then(|| landing.copy_on_host())?);
        }
    }

    /// A copy of the value, for [`save`](Self::save), unless some of it is on a device.
    pub(crate) fn copy_on_host(&self) -> Option<Value> {
        let is_all = self.on_host().iter().map(Tensor::nbytes).sum::<usize>() == self.form.nbytes();
        let copy = is_all.then(|| self.form.zeros().ok())??;
        for (from, to) in
            self.on_host().iter().zip(self.form.ties.distinct(&copy).tensors_with_bytes())
        {
            // SAFETY: as in `watch`. The copy is dense, as long, and nobody else's.
            unsafe { from.gather(0, std::slice::from_raw_parts_mut(to.address(), to.nbytes())) };
        }
        Some(copy)
    }

    /// Whether a copy of the value may be kept.
    pub(crate) fn has_room(&self) -> bool {
        let saved = SAVED.load(Relaxed);
        saved == 0 || saved.saturating_add(self.form.nbytes()) <= MAX_SAVED
    }

    /// Lets go of `out`, if the value is only there. `copy` gives a copy that was made since it became whole.
    pub(crate) fn save(&self, copy: impl FnOnce() -> Option<Value>) {
        self.release(&self.reading.lock(), |digest| {
            let is_intact = |_: &Value| match digest {
                Some(Digest::Sample(sample)) => sample == self.sample(),
                Some(Digest::All(sum)) => sum == self.sum(STEP, STEP),
                None => true,
            };
            copy().filter(is_intact).map_or(State::Lost, |copy| {
                SAVED.fetch_add(self.form.nbytes(), Relaxed);
                State::Saved(Saved(copy, self.form.nbytes()))
            })
        });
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
