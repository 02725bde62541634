//! The baseline: one plain, blocking TCP socket with `TCP_NODELAY`.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    time::Duration,
};

use transport_core::{Error, Result, Tensor};

use super::Adapter;
use crate::{batch::Batch, control::Control};

pub(crate) struct Socket {
    stream: TcpStream,
    is_sender: bool,
}

fn failed(cause: io::Error) -> Error {
    Error::io("the plain socket failed", cause)
}

impl Socket {
    pub(crate) fn connect(control: &Control) -> Result<Self> {
        let token = control.broadcast(transport_core::random::<16>()?)?;
        let stream = if control.is_sender {
            let mut stream =
                TcpStream::connect(control.address(control.exchange(&0)?)).map_err(failed)?;
            stream.write_all(&token).map_err(failed)?;
            control.barrier().map(|()| stream)?
        } else {
            let listener = TcpListener::bind(control.address(0)).map_err(failed)?;
            control.exchange(&listener.local_addr().map_err(failed)?.port())?;
            control.barrier()?;
            let shows_token = |mut stream: &TcpStream| {
                let mut shown = [0; 16];
                stream.set_read_timeout(Some(Duration::from_secs(5)))?;
                stream.read_exact(&mut shown)?;
                stream.set_read_timeout(None).map(|()| shown == token)
            };
            let stream = listener
                .incoming()
                .take(16)
                .flatten()
                .find(|stream| shows_token(stream).unwrap_or(false));
            stream.ok_or_else(|| Error::unavailable("the plain socket did not connect"))?
        };
        stream.set_nodelay(true).map_err(failed)?;
        Ok(Self { stream, is_sender: control.is_sender })
    }
}

impl Adapter for Socket {
    fn round_trip(&mut self, out: &Tensor, back: &Tensor) -> Result<()> {
        let mut back = back.write::<u8>()?;
        match self.is_sender {
            true => {
                self.stream.write_all(&out.read()?).and_then(|()| self.stream.read_exact(&mut back))
            }
            false => self.stream.read_exact(&mut back).and_then(|()| self.stream.write_all(&back)),
        }
        .map_err(failed)
    }

    fn push(&mut self, batch: &Batch) -> Result<()> {
        for tensor in &batch.tensors {
            let mut bytes = tensor.write::<u8>()?;
            for piece in batch.pieces(tensor) {
                match self.is_sender {
                    true => self.stream.write_all(&bytes[piece]).map_err(failed)?,
                    false => self.stream.read_exact(&mut bytes[piece]).map_err(failed)?,
                }
            }
        }
        if self.is_sender { self.stream.read_exact(&mut [0]) } else { self.stream.write_all(&[0]) }
            .map_err(failed)
    }
}
