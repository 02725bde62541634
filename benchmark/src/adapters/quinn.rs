//! The baseline for QUIC: one bare quinn stream with the same tuning, driven on the thread that
//! drives its connection.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use tokio::runtime::{Builder, Runtime};
use transport_core::{Error, Result, Tensor, block_on};
use transport_tcp::quic::bare::{self, RecvStream, SendStream};

use super::Adapter;
use crate::{batch::Batch, control::Control};

pub(crate) struct Quinn {
    stream: Option<(SendStream, RecvStream)>,
    is_sender: bool,
    runtime: Runtime,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(format!("the bare quinn stream failed: {cause}"))
}

impl Quinn {
    pub(crate) fn connect(control: &Control) -> Result<Self> {
        let runtime =
            Builder::new_multi_thread().worker_threads(1).enable_all().build().map_err(failed)?;
        let resolve = |port| {
            control
                .address(port)
                .to_socket_addrs()
                .map_err(failed)?
                .next()
                .ok_or_else(|| failed("no address"))
        };
        let token = control.broadcast(transport_core::random::<16>()?)?;
        let stream = runtime.block_on(async {
            if control.is_sender {
                let (port, certificate) = control.exchange(&(0, Vec::new()))?;
                let server: SocketAddr = resolve(port)?;
                let local: IpAddr = match server.ip() {
                    ip if ip.is_loopback() => ip,
                    IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
                    IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
                };
                let connection = bare::connect((local, 0).into(), server, &certificate)?
                    .await
                    .map_err(failed)?;
                let mut stream = connection.open_bi().await.map_err(failed)?;
                stream.0.write_all(&token).await.map_err(failed).map(|()| stream)
            } else {
                let (endpoint, certificate) = bare::listen(resolve(0)?)?;
                control.exchange(&(endpoint.local_addr().map_err(failed)?.port(), certificate))?;
                let incoming =
                    tokio::time::timeout(std::time::Duration::from_secs(10), endpoint.accept())
                        .await;
                let connection = incoming
                    .map_err(failed)?
                    .ok_or_else(|| failed("closed"))?
                    .await
                    .map_err(failed)?;
                let (mut stream, mut shown) =
                    (connection.accept_bi().await.map_err(failed)?, [0; 16]);
                stream.1.read_exact(&mut shown).await.map_err(failed)?;
                if shown == token { Ok(stream) } else { Err(failed("a stranger connected")) }
            }
        })?;
        Ok(Self { stream: Some(stream), is_sender: control.is_sender, runtime })
    }
}

impl Adapter for Quinn {
    fn round_trip(&mut self, out: &Tensor, back: &Tensor) -> Result<()> {
        let (sink, source) = self.stream.as_mut().ok_or_else(|| failed("closed"))?;
        let mut back = back.write::<u8>()?;
        if self.is_sender {
            block_on(sink.write_all(&out.read()?)).map_err(failed)?;
            block_on(source.read_exact(&mut back)).map_err(failed)
        } else {
            block_on(source.read_exact(&mut back)).map_err(failed)?;
            block_on(sink.write_all(&back)).map_err(failed)
        }
    }

    fn push(&mut self, batch: &Batch) -> Result<()> {
        let (mut sink, mut source) = self.stream.take().ok_or_else(|| failed("closed"))?;
        let (batch, is_sender) = (batch.clone(), self.is_sender);
        let task = self.runtime.spawn(async move {
            for tensor in &batch.tensors {
                let mut bytes = tensor.write::<u8>()?;
                for piece in batch.pieces(tensor) {
                    match is_sender {
                        true => sink.write_all(&bytes[piece]).await.map_err(failed)?,
                        false => source.read_exact(&mut bytes[piece]).await.map_err(failed)?,
                    }
                }
            }
            match is_sender {
                true => source.read_exact(&mut [0]).await.map_err(failed)?,
                false => sink.write_all(&[0]).await.map_err(failed)?,
            }
            Ok::<_, Error>((sink, source))
        });
        self.stream = Some(block_on(task).map_err(failed)??);
        Ok(())
    }
}
