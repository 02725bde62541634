//! One transport's turn on the handshake's channel, which ends with a verdict from each side.

use std::{net::TcpStream, sync::Arc};

use async_trait::async_trait;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use crate::{
    Error, Result,
    engine::connection::capabilities,
    net::{Channel, Joins, Token, join},
    protocol::{Capabilities, Status},
    transport::{Handshake, Link},
};

pub(super) struct Negotiation<'a> {
    channel: &'a mut Channel,
    joins: &'a Joins,
    /// The peer's verdict on this transport, if it came while we expected something else.
    verdict: Option<Result<Capabilities>>,
    /// The peer's next data, if that came while we listened for its failure.
    early: Option<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
enum Message<'a> {
    Data(&'a [u8]),
    Connected(Capabilities),
    Failed(#[serde(borrow)] Status<'a>),
}

#[async_trait]
impl Handshake for Negotiation<'_> {
    async fn exchange(&mut self, ours: &[u8]) -> Result<Vec<u8>> {
        self.channel.send(&Message::Data(ours)).await?;
        match self.recv().await? {
            Some(theirs) => Ok(theirs),
            None => Err(self.verdict.clone().and_then(Result::err).unwrap_or_else(out_of_step)),
        }
    }

    async fn failure(&mut self) -> Error {
        match self.recv().await {
            Ok(data) => self.early = data,
            Err(error) => return error,
        }
        match &self.verdict {
            Some(Err(error)) => error.clone(),
            _ => std::future::pending().await,
        }
    }

    async fn sockets(&mut self, count: usize) -> Result<Vec<TcpStream>> {
        if self.channel.is_dialer {
            let (tokens, address) = (self.exchange(&[]).await?, self.channel.peer_addr);
            if tokens.len() != count * size_of::<Token>() {
                return Err(out_of_step());
            }
            let sockets =
                try_join_all(tokens.as_chunks().0.iter().map(|it| join(address, it))).await?;
            self.exchange(&[]).await.map(|_| sockets)
        } else {
            let expected = (0..count).map(|_| self.joins.expect()).collect::<Result<Vec<_>>>()?;
            self.exchange(&expected.iter().flat_map(|join| join.token).collect::<Vec<_>>()).await?;
            // Learn first whether the dialler got through, so as not to wait for what never comes.
            self.exchange(&[]).await?;
            try_join_all(expected.into_iter().map(|join| join.arrival())).await
        }
    }
}

impl<'a> Negotiation<'a> {
    pub(super) fn new(channel: &'a mut Channel, joins: &'a Joins) -> Self {
        Self { channel, joins, verdict: None, early: None }
    }

    /// The peer's next bytes, or `None` once it has given its verdict.
    async fn recv(&mut self) -> Result<Option<Vec<u8>>> {
        if self.early.is_some() || self.verdict.is_some() {
            return Ok(self.early.take());
        }
        self.verdict = Some(match self.channel.recv().await? {
            Message::Data(bytes) => return Ok(Some(bytes.to_vec())),
            Message::Connected(capabilities) => Ok(capabilities),
            Message::Failed(status) => Err(status.into_error().context("at the peer")),
        });
        Ok(None)
    }

    /// Tells the peer how `connect` went here, and returns the link if both ends have one, with the
    /// same capabilities. The outer error means that the handshake itself broke.
    pub(super) async fn conclude(
        mut self,
        link: Result<Arc<dyn Link>>,
    ) -> Result<Result<Arc<dyn Link>>> {
        let ours = link.map(|link| (capabilities(link.memory().as_deref()), link));
        let message = match &ours {
            Ok((capabilities, _)) => Message::Connected(*capabilities),
            Err(error) => Message::Failed(error.into()),
        };
        self.channel.send(&message).await?;
        while self.recv().await?.is_some() {}
        let theirs = self.verdict.unwrap_or_else(|| Err(out_of_step()));
        Ok(ours.and_then(|(ours, link)| ours.check_same(theirs?).map(|()| link)))
    }
}

fn out_of_step() -> Error {
    Error::protocol("the two sides of the transport are out of step")
}
