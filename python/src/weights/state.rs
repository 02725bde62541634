//! A dict of tensors and shards, as a [`State`].

use pyo3::{
    intern,
    prelude::*,
    types::{PyDict, PyList, PyString, PyTuple},
};
use smallvec::SmallVec;
use tensorlane::{
    Tensor,
    weights::{Shard, State},
};

use crate::{
    arguments::CudaStream,
    destinations::Destinations,
    error::{Result, in_argument, invalid, type_name},
    foreign, import, imported,
    limits::Limits,
};

/// With `destinations`, it is an `out`.
pub(super) fn import(
    members: &Bound<'_, PyDict>,
    limits: &Limits,
    stream: Option<CudaStream>,
    destinations: Option<&mut Destinations>,
) -> Result<State> {
    let shard_type = imported!(members.py(), "weights._shard", "Shard")?;
    let (mut reader, mut state) =
        (Reader { limits, stream, destinations, shard_type }, State::default());
    for (name, member) in members {
        let Ok(name) = name.cast::<PyString>() else {
            return invalid(format!("a tensor's name must be a str, not {}", type_name(&name)));
        };
        let name = limits.name.text(name)?;
        let shards =
            reader.member(&member).map_err(|it| it.context(format_args!("tensor {name:?}")))?;
        state.add(name, shards);
    }
    Ok(state)
}

struct Reader<'a, 'py> {
    limits: &'a Limits,
    stream: Option<CudaStream>,
    destinations: Option<&'a mut Destinations>,
    shard_type: &'a Bound<'py, PyAny>,
}

impl Reader<'_, '_> {
    fn member(&mut self, member: &Bound<'_, PyAny>) -> Result<Vec<Shard>> {
        if member.is_instance(self.shard_type)? {
            return Ok(vec![self.shard(member)?]);
        }
        if !member.is_instance_of::<PyList>() && !member.is_instance_of::<PyTuple>() {
            return Ok(vec![self.tensor(member)?.into()]);
        }
        let mut shards = Vec::with_capacity(member.len()?);
        for item in member.try_iter()? {
            let item = item?;
            if !item.is_instance(self.shard_type)? {
                return invalid(format!(
                    "its list must hold only Shards, not {}",
                    type_name(&item)
                ));
            }
            shards.push(self.shard(&item)?);
        }
        Ok(shards)
    }

    fn shard(&mut self, shard: &Bound<'_, PyAny>) -> Result<Shard> {
        let py = shard.py();
        let tensor = self.tensor(&shard.getattr(intern!(py, "tensor"))?)?;
        let placed =
            Shard::new(tensor, &self.numbers(&shard.getattr(intern!(py, "offset"))?, "offset")?);
        let shape = shard.getattr(intern!(py, "shape"))?;
        Ok(if shape.is_none() { placed } else { placed.of(&self.numbers(&shape, "shape")?) })
    }

    fn numbers(&self, object: &Bound<'_, PyAny>, what: &str) -> Result<SmallVec<[usize; 4]>> {
        let bad = |cause| {
            in_argument(
                object.py(),
                format_args!("`{what}` has an integer of 0 or more for each axis"),
                cause,
            )
        };
        self.limits.rank.check(object.len().map_err(bad)?)?;
        match object.cast::<PyTuple>() {
            Ok(tuple) => tuple.iter_borrowed().map(|it| it.extract()).collect::<PyResult<_>>(),
            Err(_) => object.try_iter().and_then(|all| all.map(|it| it?.extract()).collect()),
        }
        .map_err(bad)
    }

    fn tensor(&mut self, object: &Bound<'_, PyAny>) -> Result<Tensor> {
        if !foreign::is_array(object)? {
            return invalid(format!(
                "{} is not a tensor, a DTensor, a Shard or a list of Shards",
                type_name(object)
            ));
        }
        let value = match &mut self.destinations {
            Some(destinations) => import::out(object, self.limits, self.stream, destinations),
            None => import::source(object, self.limits, self.stream),
        };
        Ok(value?.into_tensor()?)
    }
}
