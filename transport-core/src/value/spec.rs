//! A value without its bytes.

use std::fmt;

use crate::{Buffer, Bundle, DType, Error, Plain, Result, Tensor, Value, tensor::Shape};

/// The structure, dtypes, shapes and plain values of a [`Value`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spec {
    /// A tensor.
    Tensor(TensorSpec),
    /// A list or a map, with its metadata.
    Bundle(Bundle<Spec>),
    /// A dead value.
    Dead,
    /// A plain value, as it is.
    Plain(Plain),
}

/// The dtype and shape of a [`Tensor`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    pub(super) nbytes: usize,
}

impl TensorSpec {
    pub(super) fn of(tensor: &Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape().into(), nbytes: tensor.nbytes() }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The bytes of its elements.
    pub fn nbytes(&self) -> usize {
        self.nbytes
    }

    #[inline]
    pub(crate) fn fits(&self, out: &Tensor) -> bool {
        self.dtype == out.dtype()
            && self.nbytes == out.nbytes()
            && self.shape.iter().eq(out.shape())
    }
}

impl Spec {
    /// The bytes of all its tensors.
    pub fn nbytes(&self) -> usize {
        match self {
            Self::Tensor(tensor) => tensor.nbytes,
            Self::Bundle(bundle) => {
                bundle.members().iter().fold(0, |sum, member| sum.saturating_add(member.nbytes()))
            }
            Self::Dead | Self::Plain(_) => 0,
        }
    }

    pub(crate) fn for_each_tensor<'a>(&'a self, visit: &mut impl FnMut(&'a TensorSpec)) {
        match self {
            Self::Tensor(tensor) => visit(tensor),
            Self::Bundle(bundle) => {
                bundle.members().iter().for_each(|it| it.for_each_tensor(visit))
            }
            Self::Dead | Self::Plain(_) => {}
        }
    }

    /// A dense value of this form, with one buffer from `allocate` for each tensor.
    pub(super) fn build(
        &self,
        allocate: &mut impl FnMut(&TensorSpec) -> Result<Buffer>,
    ) -> Result<Value> {
        Ok(match self {
            Self::Tensor(spec) if spec.dtype == DType::Bytes => {
                Tensor::packed_strings(allocate(spec)?, &spec.shape).into()
            }
            Self::Tensor(spec) => {
                Tensor::from_buffer(allocate(spec)?, spec.dtype, &spec.shape)?.into()
            }
            Self::Bundle(bundle) => bundle.try_map(|_, member| member.build(allocate))?.into(),
            Self::Dead => Value::Dead,
            Self::Plain(plain) => Value::Plain(plain.clone()),
        })
    }

    /// The value that receiving this into `out` returns: `out`'s tensors in the sender's order,
    /// with the sender's metadata and plain values, and dead where the sender's value is. Members
    /// that have no tensors on either side need not match.
    pub(crate) fn arrange(&self, out: &Value) -> Result<Value> {
        match (self, out) {
            (Self::Dead, _) => Ok(Value::Dead),
            (Self::Tensor(spec), Value::Tensor(tensor)) if spec.fits(tensor) => Ok(out.clone()),
            (Self::Bundle(specs), Value::Bundle(outs))
                if specs.is_map() == outs.is_map() && is_comparable(specs, outs) =>
            {
                let arranged = specs.try_map(|at, spec| match specs.counterpart(at, outs) {
                    Some(out) => spec.arrange(out),
                    None if spec.has_tensors() => Err(Error::invalid("`out` has no such member")),
                    None => spec.arrange(&Value::Dead),
                });
                arranged.map(Value::Bundle)
            }
            _ if !self.has_tensors() && !out.has_tensors() => {
                self.build(&mut |_| Buffer::zeroed(0))
            }
            _ => Err(Error::invalid(format!("`out` is {}, but the value is {self}", out.spec()))),
        }
    }
}

/// Whether each member of `outs` that has tensors stands for one of `specs`, or else one of those
/// that has tensors is missing from `outs`, which makes for the better message.
fn is_comparable(specs: &Bundle<Spec>, outs: &Bundle) -> bool {
    let is_spare =
        |(at, out): (usize, &Value)| outs.counterpart(at, specs).is_none() && out.has_tensors();
    let is_missing =
        |(at, spec): (usize, &Spec)| specs.counterpart(at, outs).is_none() && spec.has_tensors();
    !outs.members().iter().enumerate().any(is_spare)
        || specs.members().iter().enumerate().any(is_missing)
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(TensorSpec { dtype: DType::Bytes, shape, nbytes }) => {
                write!(f, "bytes{shape:?} of {nbytes} bytes")
            }
            Self::Tensor(TensorSpec { dtype, shape, .. }) => write!(f, "{dtype}{shape:?}"),
            Self::Bundle(bundle) => {
                let kind = if bundle.is_map() { "map" } else { "list" };
                write!(f, "a {kind} of {} members", bundle.members().len())
            }
            Self::Dead => f.write_str("dead"),
            Self::Plain(plain) => plain.fmt(f),
        }
    }
}
