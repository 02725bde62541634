//! Both ends of a request for a worker's status. It uses the handshake's channel and no transport,
//! so the observer is no peer, and the answer is always encrypted.

use std::time::Duration;

use tokio::{
    runtime::{Builder, Runtime},
    task::yield_now,
    time::timeout,
};

use super::{Query, Status};
use crate::{
    Code, Error, Result, Secret,
    net::{self, Admission, Channel, Purpose},
    value::codec,
};

/// How long a worker that has passed the handshake may take over its answer.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(15);
/// An answer goes in parts of this size, since a message of the channel has 64 KiB at most.
const PART_BYTES: usize = 60 << 10;
/// More than a worker's limits on its lists allow.
const MAX_ANSWER_BYTES: usize = 64 << 20;

/// Asks the worker at one address for its status.
pub struct Observer {
    address: String,
    secret: Option<Secret>,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
}

impl Observer {
    /// Without a secret, it can see only a worker of the same user on this host.
    ///
    /// # Errors
    /// `InvalidArgument` for a bad address.
    pub fn new(address: &str, secret: Option<Secret>) -> Result<Self> {
        net::check_address(address)?;
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|cause| Error::io("cannot start a runtime", cause))?;
        Ok(Self { address: address.to_owned(), secret, runtime: Some(runtime) })
    }

    /// Connects, asks and hangs up. It blocks, so call it outside a runtime.
    ///
    /// # Errors
    /// `Unavailable` if nothing listens there, or the handshake takes more than `limit`, or the
    /// answer more than 15 s. `Unauthenticated` if the worker refuses.
    pub fn ask(&self, query: Query, limit: Duration) -> Result<Status> {
        let silent = |limit| {
            Error::unavailable(format!("{} did not answer in {limit:?}", self.address))
                .with_remedy("check that its process is not stopped, and that its host is up")
        };
        self.runtime.as_ref().expect("it is there until the drop").block_on(async {
            let mut channel = timeout(limit, self.dial()).await.map_err(|_| silent(limit))??;
            let status = timeout(ANSWER_LIMIT, exchange(&mut channel, query)).await;
            status.map_err(|_| silent(ANSWER_LIMIT))?.map_err(|error| error.context(&self.address))
        })
    }

    async fn dial(&self) -> Result<Channel> {
        let stream = net::connect(&self.address).await.map_err(|(_, error)| error)?;
        let admission = self.secret.as_ref().map_or(Admission::SameUser, Admission::Secret);
        let channel = Channel::dial(stream, admission, Purpose::Status).await;
        channel.map_err(|error| error.context(&self.address))
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        // Otherwise this would wait for a name server that does not answer.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

async fn exchange(channel: &mut Channel, query: Query) -> Result<Status> {
    channel.send(&query).await?;
    let mut bytes = Vec::new();
    while let part @ [_, ..] = channel.recv::<&[u8]>().await? {
        if bytes.len() + part.len() > MAX_ANSWER_BYTES {
            return Err(Error::new(Code::ResourceExhausted, "the status is over 64 MiB"));
        }
        bytes.extend_from_slice(part);
    }
    codec::take(&mut &bytes[..])
}

/// Sends an encoded [`Status`] to its observer.
pub async fn answer(channel: &mut Channel, status: bytes::Bytes) -> Result<()> {
    for part in status.chunks(PART_BYTES) {
        channel.send(&status.slice_ref(part)).await?;
        // A socket takes megabytes without a wait, and this thread has heartbeats to send.
        yield_now().await;
    }
    channel.send(&bytes::Bytes::new()).await
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, pin::pin};

    use tokio::net::{TcpListener, TcpStream};

    use super::*;
    use crate::net::Caller;

    #[tokio::test]
    async fn other_tasks_get_a_turn_after_each_part_of_an_answer() {
        const PARTS: usize = 8;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (observer, caller) = tokio::join!(
            Channel::dial(stream, Admission::SameUser, Purpose::Status),
            Channel::accept(listener.accept().await.unwrap().0, Admission::SameUser),
        );
        let Ok(Caller::Observer(mut channel)) = caller else { panic!("it is no observer") };
        let mut observer = observer.unwrap();
        tokio::spawn(async move { while observer.recv::<&[u8]>().await.is_ok() {} });

        let mut answering = pin!(answer(&mut channel, vec![0; PARTS * PART_BYTES].into()));
        let mut turns = 0;
        let counted = poll_fn(|cx| {
            turns += 1;
            answering.as_mut().poll(cx)
        });
        counted.await.unwrap();
        assert!(turns > PARTS, "{turns}");
    }
}
