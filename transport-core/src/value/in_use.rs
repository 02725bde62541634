//! The memory that this process's operations are using, by address.
//!
//! A buffer [counts its uses](crate::tensor::Use), which keeps references apart from everything
//! else. This is exact to the byte, so that the pages of one pool can be used apart, and it goes by
//! address, since a framework's memory gets a new buffer for each call.

use std::{
    ops::Range,
    sync::{
        Arc, Mutex, MutexGuard, Once, PoisonError, Weak,
        atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst},
    },
};

use hashbrown::{HashMap, HashSet};

use super::{
    Landing,
    address_index::{AddressIndex, Intervals},
    source::SourceState,
};
use crate::{Buffer, Code, Error, Result, Tensor, Value};

/// What memory is being used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// A send or a publication may yet read it.
    Source,
    /// A caller has made a [`Region`](crate::Region) of it. A backend may hold that a little longer than it
    /// uses it, and its maker may read the result meanwhile.
    Region,
    /// A receive may yet write it.
    Destination,
    /// [`Tensor::to_vec`] is reading it.
    CopyOut,
    /// [`Tensor::copy_from`] is writing it.
    CopyIn,
    /// See [`Landing`].
    Landing,
}

const PURPOSES: usize = 6;

impl Purpose {
    /// Transfers do not exclude each other from the start: a reply may go where the request was.
    fn excluded_by(self) -> &'static [Self] {
        match self {
            Self::Source | Self::Region => &[Self::CopyIn],
            Self::Destination => &[Self::CopyOut, Self::CopyIn],
            Self::CopyOut => &[Self::Destination, Self::CopyIn],
            Self::CopyIn => {
                &[Self::Source, Self::Region, Self::Destination, Self::CopyOut, Self::CopyIn]
            }
            Self::Landing => &[],
        }
    }

    fn conflict(self) -> Error {
        let (user, remedy) = match self {
            Self::Source => ("a send or a publication", "wait for the delivery, or withdraw it"),
            Self::Destination | Self::Landing => ("a receive", "wait for it, or cancel it"),
            Self::Region | Self::CopyOut | Self::CopyIn => ("another copy", "let them take turns"),
        };
        Error::new(Code::FailedPrecondition, format!("the tensor's memory is in use by {user}"))
            .with_remedy(remedy)
    }
}

/// A buffer's transfers that take all of it, and its copies, by purpose. That is all that a small
/// message needs, so it takes no lock.
#[derive(Default)]
pub(crate) struct Counts([AtomicUsize; PURPOSES]);

impl Counts {
    #[inline]
    fn of(&self, purpose: Purpose) -> &AtomicUsize {
        &self.0[purpose as usize]
    }

    /// Counts a transfer, which has to [`end`](Self::end) even if this fails.
    ///
    /// # Errors
    /// `FailedPrecondition` while a copy conflicts with it.
    #[inline]
    pub(super) fn begin(&self, purpose: Purpose) -> Result<()> {
        self.begin_against(purpose, purpose.excluded_by())
    }

    #[inline]
    fn begin_against(&self, purpose: Purpose, rivals: &[Purpose]) -> Result<()> {
        // Each side counts itself before it looks, so at least one sees the other.
        self.of(purpose).fetch_add(1, SeqCst);
        self.any(rivals).map_or(Ok(()), |rival| Err(rival.conflict()))
    }

    #[inline]
    pub(super) fn end(&self, purpose: Purpose) {
        self.of(purpose).fetch_sub(1, SeqCst);
    }

    #[inline]
    fn any(&self, purposes: &[Purpose]) -> Option<Purpose> {
        purposes.iter().copied().find(|purpose| self.of(*purpose).load(SeqCst) > 0)
    }
}

/// Whose a reservation is.
#[derive(Clone)]
pub(crate) enum Holder {
    Caller,
    Source(Arc<SourceState>),
    Landing(Weak<Landing>),
}

/// A use of some memory, for as long as this lives.
pub(crate) struct Reservation {
    purpose: Purpose,
    counted: Option<Buffer>,
    filed: Option<(&'static Process, u64)>,
}

impl Reservation {
    /// For a caller's region. One of a small tensor that fills its buffer is only counted there.
    ///
    /// # Errors
    /// `FailedPrecondition` while a copy conflicts with it.
    pub(crate) fn for_region(value: &Value) -> Result<Self> {
        let purpose = Purpose::Region;
        match value {
            Value::Tensor(tensor) if tensor.is_small_and_whole() => {
                let mut reservation = Self { purpose, counted: None, filed: None };
                reservation.count(tensor.buffer(), purpose.excluded_by()).map(|()| reservation)
            }
            _ => Self::by_address(value, purpose, Holder::Caller),
        }
    }

    /// For a transfer, in the table.
    pub(super) fn by_address(value: &Value, purpose: Purpose, holder: Holder) -> Result<Self> {
        let mut reservation = Self { purpose, counted: None, filed: None };
        reservation.file(&mut Table::lock(), value, holder)?;
        Ok(reservation)
    }

    /// For a copy to or from a slice.
    ///
    /// # Errors
    /// `FailedPrecondition` while a transfer or another copy conflicts with it.
    pub(crate) fn for_copy(tensor: &Tensor, purpose: Purpose) -> Result<Self> {
        let mut reservation = Self { purpose, counted: None, filed: None };
        if tensor.nbytes() > 0 {
            let transfers = match purpose {
                Purpose::CopyIn => &[Purpose::Source, Purpose::Region, Purpose::Destination][..],
                _ => &[Purpose::Destination],
            };
            reservation.count(tensor.buffer(), transfers)?;
            reservation.file(&mut Table::lock(), &tensor.into(), Holder::Caller)?;
        }
        Ok(reservation)
    }

    fn count(&mut self, buffer: &Buffer, rivals: &[Purpose]) -> Result<()> {
        self.counted.insert(buffer.clone()).counts().begin_against(self.purpose, rivals)
    }

    fn file(&mut self, table: &mut Locked, value: &Value, holder: Holder) -> Result<()> {
        let mut rivals = self.purpose.excluded_by().iter();
        let mut is_in_the_way = |rival: &&Purpose| match rival {
            Purpose::Source => !table.overwrite_sources(value),
            _ => table.any(**rival, value, |_, _| true),
        };
        if let Some(rival) = rivals.find(&mut is_in_the_way) {
            return Err(rival.conflict());
        }
        self.filed = table.insert(self.purpose, value, holder).map(|id| (table.process, id));
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(buffer) = &self.counted {
            buffer.counts().end(self.purpose);
        }
        if let Some((process, id)) = self.filed.filter(|it| std::ptr::eq(it.0, Process::current()))
        {
            let entry = process.lock().remove(self.purpose, id);
            // Outside the lock, as freeing memory runs its owner's code.
            drop(entry);
        }
    }
}

/// The table, and how many entries it has for each purpose.
#[derive(Default)]
struct Process {
    table: Mutex<Table>,
    counts: Counts,
}

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(std::ptr::null_mut());

impl Process {
    #[inline]
    fn current() -> &'static Self {
        // SAFETY: it is null, or was leaked by `start`.
        unsafe { CURRENT.load(SeqCst).as_ref() }.unwrap_or_else(Self::start)
    }

    #[cold]
    fn start() -> &'static Self {
        /// A forked child has none of its parent's operations, nor the thread that holds the lock.
        extern "C" fn forget() {
            CURRENT.store(std::ptr::null_mut(), SeqCst);
        }
        static WATCHING: Once = Once::new();
        // SAFETY: the handler only stores to an atomic, which a child may do.
        WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget)) });
        let new = Box::into_raw(Box::<Self>::default());
        if CURRENT.compare_exchange(std::ptr::null_mut(), new, SeqCst, SeqCst).is_err() {
            // SAFETY: another thread was first, so nothing else has seen this one.
            drop(unsafe { Box::from_raw(new) });
        }
        Self::current()
    }

    fn lock(&'static self) -> Locked {
        Locked { table: self.table.lock().unwrap_or_else(PoisonError::into_inner), process: self }
    }
}

#[derive(Default)]
pub(super) struct Table {
    last_id: u64,
    shelves: [Shelf; PURPOSES],
}

/// The entries of one purpose. Unless it is one run, an entry is filed by its span until a search
/// meets that, which for most never happens.
#[derive(Default)]
struct Shelf {
    entries: HashMap<u64, Entry>,
    spans: Intervals,
    index: AddressIndex,
}

struct Entry {
    value: Value,
    holder: Holder,
    /// Its span, while it is filed by that.
    span: Option<Range<usize>>,
}

impl Table {
    pub(super) fn lock() -> Locked {
        Process::current().lock()
    }

    /// Whether there may be an entry for one of `purposes`. It takes no lock.
    #[inline]
    pub(super) fn may_have(purposes: &[Purpose]) -> bool {
        Process::current().counts.any(purposes).is_some()
    }
}

/// The table, locked. No value may be freed meanwhile.
pub(super) struct Locked {
    table: MutexGuard<'static, Table>,
    process: &'static Process,
}

impl Locked {
    pub(super) fn reserve_landing(&mut self, value: &Value, landing: Weak<Landing>) -> Reservation {
        let id = self.insert(Purpose::Landing, value, Holder::Landing(landing));
        let filed = id.map(|id| (self.process, id));
        Reservation { purpose: Purpose::Landing, counted: None, filed }
    }

    fn insert(&mut self, purpose: Purpose, value: &Value, holder: Holder) -> Option<u64> {
        let span = Some(value.span()).filter(|span| !span.is_empty())?;
        self.table.last_id += 1;
        let id = self.table.last_id;
        let shelf = &mut self.table.shelves[purpose as usize];
        let solid = matches!(value, Value::Tensor(tensor) if tensor.is_contiguous());
        match solid {
            true => shelf.index.insert(value, id),
            false => shelf.spans.insert(&span, id, &span),
        }
        let span = (!solid).then_some(span);
        shelf.entries.insert(id, Entry { value: value.clone(), holder, span });
        self.process.counts.of(purpose).fetch_add(1, SeqCst);
        Some(id)
    }

    fn remove(&mut self, purpose: Purpose, id: u64) -> Option<Entry> {
        let shelf = &mut self.table.shelves[purpose as usize];
        let entry = shelf.entries.remove(&id)?;
        match &entry.span {
            Some(span) => shelf.spans.remove(span, id),
            None => shelf.index.remove(&entry.value, id),
        }
        self.process.counts.of(purpose).fetch_sub(1, SeqCst);
        Some(entry)
    }

    /// Says whether every send and publication in `memory` has been read. If so, they count as overwritten.
    pub(super) fn overwrite_sources(&mut self, memory: &Value) -> bool {
        let mut stakes = Vec::new();
        let any_unread = self.any(Purpose::Source, memory, |_, holder| {
            let Holder::Source(source_state) = holder else { return true };
            stakes.push(source_state.clone());
            source_state.is_unread()
        });
        !any_unread && stakes.iter().all(|source_state| source_state.overwrite())
    }

    /// Shows `found` each entry that has a byte in common with `value`, until it returns true.
    pub(super) fn any(
        &mut self,
        purpose: Purpose,
        value: &Value,
        mut found: impl FnMut(&Value, &Holder) -> bool,
    ) -> bool {
        self.any_near(purpose, value, |theirs, holder| {
            theirs.overlaps(value) && found(theirs, holder)
        })
    }

    /// Like [`any`](Self::any), but also shows some that only interleave with it.
    pub(super) fn any_near(
        &mut self,
        purpose: Purpose,
        value: &Value,
        mut found: impl FnMut(&Value, &Holder) -> bool,
    ) -> bool {
        let Shelf { entries, spans, index } = &mut self.table.shelves[purpose as usize];
        if entries.is_empty() {
            return false;
        }
        let (span, mut seen) = (value.span(), HashSet::new());
        for id in Vec::from_iter(spans.meeting(span.clone(), &span)) {
            let Some(entry) = entries.get_mut(&id) else { continue };
            entry.span.take().into_iter().for_each(|span| spans.remove(&span, id));
            index.insert(&entry.value, id);
        }
        index.any(value, |id| seen.insert(id) && found(&entries[&id].value, &entries[&id].holder))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Bundle, DType, Index};

    const SHAPE: [usize; 3] = [4, 6, 5];

    fn index(len: i64) -> impl Strategy<Value = Index> {
        let slice = (0..len, prop::sample::select(vec![1, 2, -1, -3]), prop::option::of(0..len));
        prop_oneof![
            Just(Index::from(..)),
            (0..len).prop_map(Index::At),
            slice.prop_map(|(start, step, stop)| Index::Slice { start: Some(start), stop, step }),
            prop::collection::vec(0..len, 1..3).prop_map(Index::Pages),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(2000))]
        #[test]
        fn a_search_finds_just_the_entries_that_share_a_byte(
            steps in prop::collection::vec(
                (prop::collection::vec(SHAPE.map(|len| index(len as i64)), 1..3), 0..3),
                1..20,
            ),
        ) {
            let pool = Tensor::zeros(DType::U16, &SHAPE).unwrap();
            let mut held = Vec::<(HashSet<_>, u64, Reservation)>::new();
            for (number, (views, action)) in (0..).zip(steps) {
                let value = Value::from(Bundle::list(views.iter().map(|it| pool.select(it).unwrap())));
                let bytes: HashSet<_> = value.tensors().flat_map(Tensor::spans).flatten().collect();
                let mut found = HashSet::new();
                Table::lock().any(Purpose::Source, &value, |_, holder| {
                    matches!(holder, Holder::Source(source_state) if !found.insert(source_state.id().incarnation))
                });
                let shared = held.iter().filter(|it| !it.0.is_disjoint(&bytes));
                assert_eq!(found, shared.map(|it| it.1).collect());
                if action == 0 && !held.is_empty() {
                    held.swap_remove(0);
                } else {
                    let holder = Holder::Source(Arc::new(SourceState::new(number)));
                    let reserved = Reservation::by_address(&value, Purpose::Source, holder);
                    held.push((bytes, number, reserved.unwrap()));
                }
            }
        }
    }

    #[test]
    fn a_search_of_a_pool_looks_at_no_entry_for_other_pages() {
        let pool = Tensor::zeros(DType::U8, &[64, 300, 8]).unwrap();
        let request = |at: usize| Value::from(pool.pages(1, [at, 299 - at]).unwrap());
        let hold =
            |at| Reservation::by_address(&request(at), Purpose::Region, Holder::Caller).unwrap();
        let (_held, mut looked_at) = (Vec::from_iter((0..100).map(hold)), 0);
        for at in 99..150 {
            Table::lock().any_near(Purpose::Region, &request(at), |_, _| {
                looked_at += 1;
                false
            });
        }
        assert_eq!(looked_at, 1);
    }
}
