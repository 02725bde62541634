//! A rank's `state`, checked, and the snapshot of it.

use hashbrown::HashMap;
use indexmap::IndexMap;
use transport_core::{Attributes, Buffer, Bundle, DType, Error, Result, Tensor, Value, Worker};

use super::PublisherOptions;
use crate::{
    Shard, State,
    boxes::PiecesWriter,
    bytes::{Elements, is_castable, width},
    layout::{GlobalTensor, Layout},
    state::in_tensor,
    task::blocking,
};

/// Shards of at least this size begin on a cache line, and smaller ones on an element.
const LINE: usize = 64;

pub struct Shards {
    pub layout: Layout,
    /// The distinct tensors that have elements. The layout's boxes have their numbers.
    pub slots: Vec<Tensor>,
    cast: Option<DType>,
}

/// The type in which a tensor is kept and sent. A wider one would only add bytes.
pub fn stored(dtype: DType, cast: Option<DType>) -> DType {
    cast.filter(|cast| is_castable(dtype) && width(*cast) <= width(dtype)).unwrap_or(dtype)
}

impl Shards {
    /// The caller waits for the streams of `state` before it uses the tensors.
    pub fn new(state: &State, options: PublisherOptions) -> Result<Self> {
        let all = Vec::from_iter(state.tensors().map(|it| it.clone().settled()));
        let ties: HashMap<_, _> = Value::from(Bundle::list(&all)).ties().into_iter().collect();
        let (mut slots, mut slot_of, mut layout) = (Vec::new(), Vec::new(), Layout::default());
        for (name, shards) in state.iter() {
            let Some((shape, dtype)) = check(shards).map_err(in_tensor(name))? else { continue };
            let mut pieces = PiecesWriter::default();
            for shard in shards {
                let number = slot_of.len();
                let tie = ties.get(&number).map(|&first| slot_of[first]);
                let slot = tie.unwrap_or(slots.len());
                if shard.tensor.nbytes() > 0 {
                    pieces.push(slot, &shard.area());
                    slots.extend(tie.is_none().then(|| all[number].clone()));
                }
                slot_of.push(slot);
            }
            layout.0.push(GlobalTensor {
                name: name.into(),
                shape: shape.into(),
                dtype: options.dtype.filter(|_| is_castable(dtype)).unwrap_or(dtype),
                stored: stored(dtype, options.dtype),
                holders: vec![(options.rank, pieces.finish())],
            });
        }
        Ok(Self { layout, slots, cast: options.dtype })
    }

    pub fn cast(&self) -> Option<DType> {
        self.cast
    }

    /// Copies the tensors to host memory: to that of `spare`, if it is about the right size.
    pub async fn snapshot(&self, worker: &Worker, spare: Option<Snapshot>) -> Result<Snapshot> {
        let stored_as = |it: &Tensor| stored(it.dtype(), self.cast);
        let is_alike = |(ours, theirs): (&Tensor, &Tensor)| {
            (stored_as(ours), ours.shape()) == (theirs.dtype(), theirs.shape())
        };
        let snapshot = match spare {
            Some(spare)
                if spare.slots.len() == self.slots.len()
                    && self.slots.iter().zip(&spare.slots).all(is_alike) =>
            {
                spare
            }
            spare => {
                let (allocator, slots, cast) = (worker.clone(), self.slots.clone(), self.cast);
                let memory = spare.map(|it| it.memory);
                blocking(move || Snapshot::new(&allocator, &slots, cast, memory)).await?
            }
        };
        // All that need no cast go in one copy, whatever their types.
        let mut copies = IndexMap::<_, [Vec<Tensor>; 2]>::new();
        for (ours, theirs) in self.slots.iter().zip(&snapshot.slots) {
            let types = (ours.dtype() != theirs.dtype()).then(|| (ours.dtype(), theirs.dtype()));
            let [sources, copies] = copies.entry(types).or_default();
            sources.push(ours.clone());
            copies.push(theirs.clone());
        }
        for (types, [sources, copies]) in copies {
            let (from, to) = types.unwrap_or((DType::U8, DType::U8));
            let copies = Elements::destination(copies, to)?;
            Elements::source(sources, from)?.copy_to(worker, &copies).await?;
        }
        Ok(snapshot)
    }
}

/// The global shape and the type of a tensor's boxes, if it has any.
fn check(shards: &[Shard]) -> Result<Option<(&[usize], DType)>> {
    let Some(dtype) = shards.first().map(|it| it.tensor.dtype()) else { return Ok(None) };
    let unshaped = || Error::invalid("a publisher's shard needs the shape of the whole tensor");
    let shape = shards.iter().find_map(|it| it.shape.as_deref()).ok_or_else(unshaped)?;
    for shard in shards {
        shard.check_within(shape)?;
        if shard.tensor.dtype() != dtype {
            let other = shard.tensor.dtype();
            return Err(Error::invalid(format!("it has boxes of both {dtype} and {other}")));
        }
    }
    dtype.size_of(shape).map(|_| Some((shape, dtype)))
}

/// One allocation, and a dense view of it for each slot.
pub struct Snapshot {
    memory: Buffer,
    pub slots: Vec<Tensor>,
}

impl Snapshot {
    fn new(
        worker: &Worker,
        slots: &[Tensor],
        cast: Option<DType>,
        spare: Option<Buffer>,
    ) -> Result<Self> {
        let mut len = 0usize;
        let place = |slot: &Tensor| {
            let dtype = stored(slot.dtype(), cast);
            let nbytes = slot.nbytes() / width(slot.dtype()) * width(dtype);
            let start = len.next_multiple_of(if nbytes < LINE { width(dtype) } else { LINE });
            len = start + nbytes;
            (dtype, start)
        };
        let places = Vec::from_iter(slots.iter().map(place));
        let device = slots.iter().map(Tensor::device).find(|it| !it.is_host());
        let memory = match (spare.filter(|it| (len..=len + len / 8).contains(&it.len())), device) {
            (Some(spare), _) => spare,
            (None, None) => Buffer::zeroed(len)?,
            (None, Some(device)) => {
                let mut pinned = Attributes::default();
                (pinned.on_host, pinned.pinned, pinned.staging) = (true, true, true);
                worker.allocate(device, len, pinned)?
            }
        };
        let view = |(slot, (dtype, start)): (&Tensor, _)| {
            Tensor::strided(memory.clone(), dtype, slot.shape(), None, start)
        };
        let slots: Vec<_> = slots.iter().zip(places).map(view).collect::<Result<_>>()?;
        // Memory that a transport refuses is staged.
        slots.first().map(|it| worker.register(it));
        Ok(Self { memory, slots })
    }

    pub fn nbytes(&self) -> usize {
        self.memory.len()
    }
}
