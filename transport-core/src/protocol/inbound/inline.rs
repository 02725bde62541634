//! Values that are all here, and that a receive can have on the spot, under the worker's lock.

use crate::{
    Error, Result, Spec, Tensor, Value,
    protocol::{Backup, Placement},
    value::{Claimed, Form, Landing, Ties},
};

/// The most that is copied under the lock.
const INLINE_COPY: usize = 128 << 10;

impl Placement {
    /// Whether ordinary host memory will do.
    pub fn is_plain(&self) -> bool {
        self.device.as_ref().is_none_or(|device| device.is_host())
            && self.attributes == Default::default()
    }

    /// Refuses a value with a tensor that the caller has no use for.
    #[inline]
    pub fn check_tensors(&self, spec: &Spec) -> Result<()> {
        let (Some((dtypes, max_rank)), mut refused) = (self.only, None) else { return Ok(()) };
        spec.for_each_tensor(&mut |it| {
            // An empty tensor may have other axes whose strides no framework can hold.
            let span = it
                .shape()
                .iter()
                .try_fold(16isize, |all, len| all.checked_mul((*len).max(1).try_into().ok()?));
            if !dtypes.contains(&it.dtype()) || it.shape().len() > max_rank || span.is_none() {
                refused.get_or_insert(it);
            }
        });
        let Some(tensor) = refused else { return Ok(()) };
        let message = format!(
            "the receiver has no type for a tensor of {}{:?}",
            tensor.dtype(),
            tensor.shape()
        );
        Err(Error::invalid(message).with_remedy("receive it as a tensorlane tensor"))
    }

    /// A new host value of this form with these bytes.
    #[inline]
    pub fn value_of(&self, form: &Form, bytes: &[u8]) -> Result<Value> {
        if self.in_vecs { form.with_bytes_in_vecs(bytes) } else { form.with_bytes(bytes) }
    }

    fn accepts(&self, value: &Value) -> bool {
        let placed = |tensor: &Tensor| match &self.device {
            Some(device) if !device.is_host() && !self.attributes.on_host => {
                tensor.device() == device
            }
            _ => tensor.device().is_host(),
        };
        let special = crate::Attributes { on_host: false, ..self.attributes } != Default::default();
        !special && value.tensors().all(placed)
    }
}

/// A value that has fully arrived. If it is `borrowed`, its memory is that of a send of this worker.
pub struct Held<'a> {
    value: &'a Value,
    form: &'a Form,
    borrowed: bool,
}

impl<'a> Held<'a> {
    pub fn new(value: &'a Value, form: &'a Form, borrowed: bool) -> Self {
        Self { value, form, borrowed }
    }

    /// The result of a receive without `out`. A mapped one is lent what is over `eager_bytes`.
    pub fn hand_over(&self, placement: &Placement, eager_bytes: usize) -> Option<Value> {
        let needs_vecs = placement.in_vecs && !self.value.tensors().all(|it| it.buffer().is_vec());
        if !self.borrowed && !needs_vecs {
            return placement.accepts(self.value).then(|| self.value.clone());
        }
        // The sender may change its memory once it has heard of this, even in one worker.
        let is_lent = placement.mapped && self.form.nbytes() > eager_bytes;
        let copies = placement.is_plain() && placement.accepts(self.value) && !is_lent;
        placement.value_of(self.form, &copies.then(|| self.pack())??).ok()
    }

    /// Fills `out`, unless there is more to that than a small copy.
    pub fn copy_to(&self, out: &Value) -> Option<Backup> {
        let Self { value, form, borrowed } = *self;
        if form.nbytes() == 0 || borrowed && value.is_same_view(out) {
            return self.pack().map(Backup::Bytes);
        }
        let destination = Claimed::destination(out.clone()).ok().filter(Claimed::on_host)?;
        let is_plain = form.nbytes() <= INLINE_COPY
            && form.ties.is_empty()
            && Ties::of(out).is_empty()
            && Landing::is_clear(out);
        is_plain.then_some(())?;
        if borrowed {
            return self.pack().inspect(|bytes| destination.fill(bytes)).map(Backup::Bytes);
        }
        destination.copy_from(&Claimed::source(value.clone()).ok().filter(Claimed::on_host)?);
        Some(Backup::Copy(value.clone()))
    }

    fn pack(&self) -> Option<Vec<u8>> {
        let small =
            (self.form.nbytes() <= INLINE_COPY).then(|| self.form.ties.distinct(self.value))?;
        let (source, mut bytes) = (Claimed::source(small).ok()?, Vec::new());
        if source.nbytes() > 0 {
            source.on_host().then(|| source.append_to(&mut bytes))?;
        }
        Some(bytes)
    }
}
