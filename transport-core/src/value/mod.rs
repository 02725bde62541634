//! What moves: tensors, plain values, bundles of those, and dead values.

mod address_index;
mod bundle;
mod claim;
pub(crate) mod codec;
mod footprint;
mod in_use;
mod landing;
mod outgoing;
mod overlap;
mod plain;
mod plain_codec;
mod select;
mod source;
mod spec;
mod ties;

pub use self::{
    bundle::{Bundle, MemberKey},
    plain::{Numbers, Plain},
    select::Select,
    spec::{Spec, TensorSpec},
};
pub(crate) use self::{
    claim::{Claimed, Out},
    footprint::{DESCRIBED, HELD},
    in_use::{Counts, Holder, Purpose, Reservation},
    landing::{Conflict, Landing},
    outgoing::Outgoing,
    source::{Reading, SourceId},
    ties::{Form, Ties},
};
use crate::{Error, Result, Settings, Tensor};

/// What a send or a publication carries. Cheap to clone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// One tensor.
    Tensor(Tensor),
    /// A list or a map of values.
    Bundle(Bundle),
    /// The output of a branch that was not taken.
    Dead,
    /// A number, a truth value, a string or a list of numbers.
    Plain(Plain),
}

impl Value {
    /// The tensor that this is.
    ///
    /// # Errors
    /// `InvalidArgument` if it is something else.
    pub fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            other => Err(Error::invalid(format!("the value is {}, not a tensor", other.spec()))),
        }
    }

    /// The bundle that this is.
    ///
    /// # Errors
    /// `InvalidArgument` if it is something else.
    pub fn into_bundle(self) -> Result<Bundle> {
        match self {
            Self::Bundle(bundle) => Ok(bundle),
            other => Err(Error::invalid(format!("the value is {}, not a bundle", other.spec()))),
        }
    }

    /// Whether it is [`Value::Dead`].
    pub fn is_dead(&self) -> bool {
        matches!(self, Self::Dead)
    }

    /// Its structure, dtypes, shapes and plain values.
    pub fn spec(&self) -> Spec {
        match self {
            Self::Tensor(tensor) => Spec::Tensor(TensorSpec::of(tensor)),
            Self::Bundle(bundle) => Spec::Bundle(bundle.convert(Self::spec)),
            Self::Dead => Spec::Dead,
            Self::Plain(plain) => Spec::Plain(plain.clone()),
        }
    }

    /// The bytes of all its tensors.
    pub fn nbytes(&self) -> usize {
        self.tensors().fold(0, |sum, tensor| sum.saturating_add(tensor.nbytes()))
    }

    /// The same structure and metadata, with each tensor replaced, in the order of
    /// [`tensors`](Self::tensors).
    ///
    /// # Errors
    /// The first error of `replace`, with the member named.
    pub fn map_tensors(&self, replace: &mut impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(match self {
            Self::Tensor(tensor) => replace(tensor)?.into(),
            Self::Bundle(bundle) => bundle.try_map(|_, it| it.map_tensors(replace))?.into(),
            Self::Dead | Self::Plain(_) => self.clone(),
        })
    }

    /// Its tensors, depth first. This is the order in which their bytes move.
    #[inline]
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let (mut level, mut above) = (std::slice::from_ref(self).iter(), Vec::new());
        std::iter::from_fn(move || {
            loop {
                match level.next() {
                    Some(Self::Tensor(tensor)) => return Some(tensor),
                    Some(Self::Bundle(bundle)) => {
                        above.push(std::mem::replace(&mut level, bundle.members().iter()));
                    }
                    Some(Self::Dead | Self::Plain(_)) => {}
                    None => level = above.pop()?,
                }
            }
        })
    }

    /// Each tensor that is the very same view as an earlier one, as tied weights are, with the first
    /// of its kind. They are numbered as [`tensors`](Self::tensors) gives them, and come in order.
    pub fn ties(&self) -> Vec<(usize, usize)> {
        Ties::of(self).0
    }

    /// Like iterating over [`tensors`](Self::tensors), but cheaper for just one.
    #[inline]
    pub(crate) fn for_each_tensor(&self, mut visit: impl FnMut(&Tensor)) {
        match self {
            Self::Tensor(tensor) => visit(tensor),
            _ => self.tensors().for_each(visit),
        }
    }

    #[inline]
    pub(crate) fn check_limits(&self, settings: &Settings) -> Result<()> {
        match self {
            Self::Tensor(tensor) if tensor.is_contiguous() => {
                settings.check_rank(tensor.shape().len())
            }
            _ => self.check_level(settings, 0, &mut (0, 0, 0, 0)),
        }
    }

    fn check_level(
        &self,
        settings: &Settings,
        depth: usize,
        totals @ &mut (members, pages, entries, plain): &mut (usize, usize, usize, usize),
    ) -> Result<()> {
        match self {
            Self::Tensor(tensor) => {
                totals.1 = pages + tensor.page_count();
                settings.check_rank(tensor.shape().len()).and(settings.check_pages(totals.1))
            }
            Self::Bundle(bundle) => {
                totals.0 = members + bundle.members().len();
                settings.check_depth(depth + 1).and(settings.check_members(totals.0))?;
                totals.2 = entries + bundle.metadata().len();
                settings.check_members(totals.2).map_err(|error| error.context("metadata"))?;
                bundle.names().try_for_each(|name| settings.check_name(name))?;
                bundle.members().iter().try_for_each(|m| m.check_level(settings, depth + 1, totals))
            }
            Self::Plain(it) => {
                totals.3 = plain + it.heap_bytes();
                Plain::check_total(totals.3)
            }
            Self::Dead => Ok(()),
        }
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<&Tensor> for Value {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }
}

impl From<Bundle> for Value {
    fn from(bundle: Bundle) -> Self {
        Self::Bundle(bundle)
    }
}

impl From<&Value> for Value {
    fn from(value: &Value) -> Self {
        value.clone()
    }
}
