//! How publishers and subscribers talk: channels over send and receive, and chunks over channels.

mod channel;
mod chunk;
mod contact;
mod link;
mod server;

use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use transport_core::{Code, Error, Result, Tensor, Value};

pub(crate) use self::{
    channel::{Channel, Channels, peer_error},
    chunk::{Answer, Ask, Kind, pack},
    contact::{Contact, Host},
    link::Link,
    server::{Scratch, Server, Store, retired},
};

/// How long a relay or a reader may give no sign of life before the others go on without it.
pub(crate) const STALL_LIMIT: Duration = Duration::from_secs(1);

/// The chunks that are asked of a relay at a time.
pub(crate) const RELAY_WINDOW: usize = 8;

/// The start of every name that this crate uses on a worker.
pub(crate) const PREFIX: &str = "tensorlane.weights/";

pub(crate) fn append(bytes: &mut Vec<u8>, message: &impl Serialize) {
    postcard::to_io(message, bytes).expect("a vector takes any bytes");
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    append(&mut bytes, message);
    bytes
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(Error::protocol)
}

pub(crate) fn to_tensor(message: &impl Serialize) -> Result<Tensor> {
    let bytes = encode(message);
    Tensor::from_vec(&[bytes.len()], bytes)
}

pub(crate) fn from_value<T: DeserializeOwned>(value: Value) -> Result<T> {
    decode(&value.into_tensor()?.read()?)
}

/// A number that no other process will pick.
pub(crate) fn new_id() -> Result<u64> {
    transport_core::random().map(u64::from_le_bytes)
}

/// Whether trying again later may succeed.
pub(crate) fn is_transient(error: &Error) -> bool {
    matches!(error.code(), Code::Unavailable | Code::DeadlineExceeded)
}

/// An error, as it travels.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Status {
    code: u32,
    message: String,
    remedy: Option<String>,
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let (message, remedy) = (error.message().into(), error.remedy().map(Into::into));
        Self { code: error.code() as u32, message, remedy }
    }
}

impl From<Status> for Error {
    fn from(Status { code, message, remedy }: Status) -> Self {
        remedy.into_iter().fold(Self::new(Code::from_number(code), message), Self::with_remedy)
    }
}

/// For `serde(with)`.
pub(crate) mod dtype_name {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};
    use transport_core::DType;

    pub fn serialize<S: Serializer>(dtype: &DType, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(dtype.name())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<DType, D::Error> {
        <&str>::deserialize(from)?.parse().map_err(D::Error::custom)
    }
}
