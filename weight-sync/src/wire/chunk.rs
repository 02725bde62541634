//! Requests for chunks, and the values that answer them.

use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;
use transport_core::{Bundle, DType, Error, Result, Tensor, Value, Worker};

use super::{Scratch, dtype_name};
use crate::{
    boxes::Pieces,
    bytes::{Digest, Elements, width},
};

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// The answer comes on the data key with this number.
    Ask(i64, Ask),
    Ping,
}

/// A server sends this when it has accepted a channel, and for each ping.
#[derive(Serialize, Deserialize)]
pub(super) struct Alive;

#[derive(Serialize, Deserialize)]
pub struct Ask {
    pub kind: Kind,
    /// For a relay, the chunk's place in the plan.
    pub index: usize,
    /// For a trainer, its boxes.
    pub pieces: Pieces,
    #[serde(with = "dtype_name")]
    pub wire: DType,
    pub is_flat: bool,
}

impl Ask {
    /// For a chunk that is only bytes.
    pub fn by_index(kind: Kind, index: usize) -> Self {
        Self { kind, index, pieces: Pieces::default(), wire: DType::U8, is_flat: true }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// A tensor for each piece, or the bytes of all in one.
    Whole,
    /// No tensors.
    Digest,
    /// The delta from this version, or no tensors if the whole chunk is to be asked for.
    Delta(u64),
}

/// Some tensors, and the digest of the whole chunk if that is known. It travels as a bundle.
#[derive(Clone, Default)]
pub struct Answer {
    pub tensors: Vec<Tensor>,
    pub digest: Option<Digest>,
    /// A relay no longer has the delta, or never had it. A trainer may.
    pub is_miss: bool,
}

const DIGEST: &str = "digest";

impl Answer {
    pub fn nbytes(&self) -> usize {
        self.tensors.iter().map(Tensor::nbytes).sum()
    }

    pub(super) fn into_value(self) -> Value {
        let digest = self.digest.map(|digest| (DIGEST, digest.to_string()));
        if self.is_miss {
            Value::Dead
        } else {
            Bundle::list(self.tensors).with_metadata(digest).into()
        }
    }

    pub(super) fn from_value(value: Value) -> Result<Self> {
        if value.is_dead() {
            return Ok(Self { is_miss: true, ..Self::default() });
        }
        let tensors = value.tensors().cloned().collect();
        let digest = value.into_bundle()?.metadata().get(DIGEST).map(|it| it.parse());
        Ok(Self { tensors, digest: digest.transpose().map_err(Error::protocol)?, is_miss: false })
    }
}

/// `views`, which have one type, as `wire`, and perhaps as one array of bytes. They are copied only if
/// need be, and the permit is then to be kept while the copy lives.
pub async fn pack(
    worker: &Worker,
    views: Vec<Tensor>,
    (wire, is_flat): (DType, bool),
    scratch: &Scratch,
) -> Result<(Vec<Tensor>, Option<OwnedSemaphorePermit>)> {
    let dtype = views.first().map_or(wire, Tensor::dtype);
    if dtype == wire && !is_flat {
        return Ok((views, None));
    }
    let permit = scratch.acquire().await?;
    let elements = Elements::source(views.clone(), dtype)?;
    let (packed, bytes) = Elements::scratch(worker, elements.count(), wire)?;
    elements.copy_to(worker, &packed).await?;
    if is_flat {
        return Ok((vec![bytes], Some(permit)));
    }
    let mut end = 0;
    let shaped = views.iter().map(|view| {
        let start = end;
        end += view.nbytes() / width(dtype) * width(wire);
        Tensor::strided(bytes.buffer().clone(), wire, view.shape(), None, start)
    });
    Ok((shaped.collect::<Result<_>>()?, Some(permit)))
}
