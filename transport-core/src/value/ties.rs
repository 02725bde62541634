//! Members that are one and the same view, as tied weights are. Their bytes move once.

use hashbrown::{HashMap, hash_map::Entry};
use smallvec::SmallVec;

use super::{Claimed, TensorSpec};
use crate::{Buffer, Code, Error, Result, Spec, Tensor, Value};

/// A value of up to this size lands apart as a whole, if its `out` may turn out unable to hold it.
const MAX_SPARED: usize = 16 << 20;

/// Each tensor that repeats an earlier one, in order, with the first of its kind. Tensors are
/// numbered as [`Value::tensors`] gives them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ties(pub(super) Vec<(usize, usize)>);

impl Ties {
    #[inline]
    pub(crate) fn of(value: &Value) -> Self {
        match value {
            Value::Bundle(bundle) => Self::search(value, bundle.members().len()),
            _ => Self::default(),
        }
    }

    fn search(value: &Value, members: usize) -> Self {
        // Views of one pool may begin alike, so some bytes from the middle and the end count too.
        let likeness = |tensor: &Tensor| {
            let len = tensor.nbytes();
            let base = tensor.buffer().position();
            let at =
                |byte: usize| tensor.runs(byte..byte + 1).next().map_or(0, |run| base + run.start);
            let inner =
                if tensor.is_contiguous() { 0 } else { at(len / 2) ^ at(len - 1).rotate_left(32) };
            (at(0), len ^ inner)
        };
        const MAX_ALIKE: usize = 8;
        let (mut seen, mut ties) =
            (HashMap::<_, SmallVec<[_; 1]>>::with_capacity(members), Vec::new());
        for (number, tensor) in value.tensors().enumerate().filter(|(_, it)| it.nbytes() > 0) {
            let alike = seen.entry(likeness(tensor)).or_default();
            let same = |(_, first): &&(usize, &Tensor)| {
                first.is_same_view(tensor) && first.stream() == tensor.stream()
            };
            match alike.iter().find(same) {
                Some(&(first, _)) => ties.push((number, first)),
                None if alike.len() < MAX_ALIKE => alike.push((number, tensor)),
                None => {}
            }
        }
        Self(ties)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first tensor that is the same as this one, which may be itself.
    fn first(&self, number: usize) -> usize {
        self.0.binary_search_by_key(&number, |tie| tie.0).map_or(number, |at| self.0[at].1)
    }

    /// `value`, dead where it repeats itself.
    #[inline]
    pub(crate) fn distinct(&self, value: &Value) -> Value {
        if self.is_empty() {
            return value.clone();
        }
        replace_tensors(value, &mut 0, &mut |number, tensor| {
            if self.first(number) == number { tensor.into() } else { Value::Dead }
        })
    }
}

fn replace_tensors(
    value: &Value,
    count: &mut usize,
    replace: &mut impl FnMut(usize, &Tensor) -> Value,
) -> Value {
    match value {
        Value::Tensor(tensor) => {
            *count += 1;
            replace(*count - 1, tensor)
        }
        Value::Bundle(bundle) => bundle.convert(|it| replace_tensors(it, count, replace)).into(),
        Value::Dead | Value::Plain(_) => value.clone(),
    }
}

/// All that a receiver knows of a value before its bytes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Form {
    pub(crate) spec: Spec,
    pub(crate) ties: Ties,
    nbytes: usize,
}

impl Form {
    pub(crate) fn of(value: &Value) -> Self {
        let ties = Ties::of(value);
        Self { spec: value.spec(), nbytes: ties.distinct(value).nbytes(), ties }
    }

    #[inline]
    pub(super) fn untied(spec: Spec) -> Self {
        Self { nbytes: spec.nbytes(), spec, ties: Ties::default() }
    }

    /// # Errors
    /// If the ties, which come from a peer, do not fit the spec.
    pub(super) fn new(spec: Spec, ties: Ties) -> Result<Self> {
        if ties.is_empty() {
            return Ok(Self::untied(spec));
        }
        let mut tensors = Vec::new();
        spec.for_each_tensor(&mut |tensor| tensors.push(tensor));
        let fits = |&(repeat, first): &(usize, usize)| {
            first < repeat
                && ties.first(first) == first
                && tensors.get(repeat).is_some_and(|it| it.nbytes > 0 && *it == tensors[first])
        };
        if !ties.0.is_sorted_by(|a, b| a.0 < b.0) || !ties.0.iter().all(fits) {
            return Err(Error::protocol("a value's ties do not fit its description"));
        }
        let distinct = tensors.iter().enumerate().filter(|(at, _)| ties.first(*at) == *at);
        let nbytes = distinct.fold(0usize, |sum, (_, tensor)| sum.saturating_add(tensor.nbytes));
        Ok(Self { spec, ties, nbytes })
    }

    /// The bytes that move.
    #[inline]
    pub(crate) fn nbytes(&self) -> usize {
        self.nbytes
    }

    /// A dense value of this form, with a buffer from `allocate` for each distinct tensor.
    pub(crate) fn build(
        &self,
        allocate: &mut impl FnMut(&TensorSpec) -> Result<Buffer>,
    ) -> Result<Value> {
        if self.ties.is_empty() {
            return self.spec.build(allocate);
        }
        let mut buffers = Vec::<Buffer>::new();
        self.spec.build(&mut |tensor| {
            let tied = buffers.get(self.ties.first(buffers.len())).cloned();
            let buffer = tied.map_or_else(|| allocate(tensor), Ok)?;
            buffers.push(buffer.clone());
            Ok(buffer)
        })
    }

    /// The sizes of the distinct tensors that have bytes.
    pub(crate) fn lens(&self) -> Vec<usize> {
        let mut all = Vec::new();
        self.spec.for_each_tensor(&mut |tensor| all.push(tensor.nbytes));
        let distinct = |&(at, len): &(usize, usize)| len > 0 && self.ties.first(at) == at;
        all.into_iter().enumerate().filter(distinct).map(|(_, len)| len).collect()
    }

    /// A zeroed host value of this form.
    pub(crate) fn zeros(&self) -> Result<Value> {
        self.build(&mut |spec| Buffer::zeroed(spec.nbytes))
    }

    /// A new host value of this form with these bytes, of which there are the right number.
    pub(crate) fn with_bytes(&self, bytes: &[u8]) -> Result<Value> {
        self.filled(self.zeros()?, bytes)
    }

    /// Like [`with_bytes`](Self::with_bytes), with each tensor in a `Vec`.
    pub(crate) fn with_bytes_in_vecs(&self, bytes: &[u8]) -> Result<Value> {
        self.filled(self.build(&mut |spec| Buffer::zeroed_vec(spec.dtype, spec.nbytes))?, bytes)
    }

    #[inline]
    fn filled(&self, value: Value, bytes: &[u8]) -> Result<Value> {
        Claimed::destination(self.ties.distinct(&value))?.fill(bytes);
        Ok(value)
    }

    /// How the bytes of this form get into `out`, which has been [arranged](Spec::arrange) for it
    /// and may be tied otherwise. `allocate` gives host memory for what has to be compared.
    pub(crate) fn fit(
        &self,
        out: &Value,
        mut allocate: impl FnMut(usize) -> Result<Buffer>,
    ) -> Result<Fitting> {
        let (ours, theirs) = (Ties::of(out), &self.ties);
        let (mut must_match, mut copies) = (Vec::new(), Vec::new());
        if ours == *theirs {
            return Ok(Fitting {
                landing: ours.distinct(out),
                must_match,
                spares_out: true,
                copies,
            });
        }
        let tensors = Vec::from_iter(out.tensors());
        let mut apart = HashMap::new();
        let mut stage = |number: usize| match apart.entry(number) {
            Entry::Occupied(staged) => Ok(Tensor::clone(staged.get())),
            Entry::Vacant(entry) => {
                let spec = Spec::Tensor(TensorSpec::of(tensors[number]));
                let staged = spec.build(&mut |spec| allocate(spec.nbytes))?.into_tensor()?;
                Ok::<_, Error>(entry.insert(staged).clone())
            }
        };
        for &(repeat, first) in &ours.0 {
            let (a, b) = (theirs.first(first), theirs.first(repeat));
            if a != b {
                must_match.push([(first, stage(a)?), (repeat, stage(b)?)]);
            }
        }
        let spares_out = self.nbytes <= MAX_SPARED;
        if spares_out && !must_match.is_empty() {
            let distinct = (0..tensors.len()).filter(|&number| theirs.first(number) == number);
            distinct.map(stage).try_for_each(|staged| staged.map(drop))?;
        }
        let landed = |number| apart.get(&number).unwrap_or(tensors[number]).clone();
        for (number, &tensor) in tensors.iter().enumerate() {
            let from = landed(theirs.first(number));
            if ours.first(number) == number && tensor.nbytes() > 0 && !from.is_same_view(tensor) {
                copies.push((from, tensor.clone()));
            }
        }
        let landing = replace_tensors(out, &mut 0, &mut |number, _| {
            if theirs.first(number) == number { landed(number).into() } else { Value::Dead }
        });
        Ok(Fitting { landing, must_match, spares_out, copies })
    }
}

/// See [`Form::fit`].
pub(crate) struct Fitting {
    /// Where the bytes go first.
    pub(crate) landing: Value,
    /// Tensors that are one in `out` and two at the sender, each with its number.
    must_match: Vec<[(usize, Tensor); 2]>,
    /// Whether `out` is unwritten when they are compared.
    spares_out: bool,
    /// What is left to copy then, from and to.
    pub(crate) copies: Vec<(Tensor, Tensor)>,
}

impl Fitting {
    /// Once the bytes have landed: refuses a value that `out` cannot hold.
    pub(crate) fn check(&self, out: &Value) -> Result<()> {
        for [(a, first), (b, second)] in &self.must_match {
            if *first.read::<u8>()? != *second.read::<u8>()? {
                let (a, b) = (path_to(out, &mut { *a }), path_to(out, &mut { *b }));
                let (a, b) = (a.unwrap_or_default(), b.unwrap_or_default());
                let code =
                    if self.spares_out { Code::InvalidArgument } else { Code::FailedPrecondition };
                return Err(Error::new(
                    code,
                    format!(
                        "`out` overlaps itself: {a} and {b} are one tensor there, but differ in the value"
                    ),
                ));
            }
        }
        Ok(())
    }
}

/// The subscripts that lead to the tensor which has `before` others before it.
fn path_to(value: &Value, before: &mut usize) -> Option<String> {
    match value {
        Value::Tensor(_) => {
            let here = (*before == 0).then(String::new);
            *before = before.saturating_sub(1);
            here
        }
        Value::Bundle(bundle) => bundle.members().iter().enumerate().find_map(|(at, member)| {
            let rest = path_to(member, before)?;
            let step = bundle.key(at).map_or_else(|| at.to_string(), |key| format!("{key:?}"));
            Some(format!("[{step}]{rest}"))
        }),
        Value::Dead | Value::Plain(_) => None,
    }
}
