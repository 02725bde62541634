//! Frames in a stream of bytes.
//!
//! A plain frame has a little-endian `u32` length before it. In a session with checksums, four more
//! follow the length: the size of the *payload*, which is the tensor bytes at the frame's end; the
//! CRC-32 of the rest of the frame; that of the payload; and that of these 16 bytes. So a damaged
//! length is never believed, and damage to a payload costs only its own value.

use super::{Frame, Marker};
use crate::{Code, Error, Result, value::codec};

/// The largest frame. Only descriptions and selections near their own limits come close.
pub const MAX_FRAME: usize = 256 << 20;
const WORD: usize = size_of::<u32>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Plain,
    Checked,
}

/// A whole frame at the front of a stream, not yet decoded.
pub struct RawFrame<'a> {
    pub frame: &'a [u8],
    /// Its size with its header.
    pub len: usize,
    /// Whether its payload fails its checksum.
    pub damaged: bool,
}

/// The error for bytes that have changed on their way.
pub fn mismatch(what: &str) -> Error {
    Error::new(Code::DataLoss, format!("{what} does not match its checksum")).with_remedy(
        "leave a value unchanged until its delivery has resolved, and check the network and memory",
    )
}

impl Framing {
    #[inline]
    fn header_len(self) -> usize {
        if self == Self::Plain { WORD } else { 5 * WORD }
    }

    /// Appends `frame` and whatever `tail` writes, or nothing if that is too large. The last
    /// `payload` bytes of the tail are a value's.
    #[inline]
    pub fn append(
        self,
        bytes: &mut Vec<u8>,
        frame: &Frame<'_>,
        payload: usize,
        tail: impl FnOnce(&mut Vec<u8>),
    ) -> Result<()> {
        let start = bytes.len();
        bytes.extend_from_slice(&[0; WORD]);
        if self == Self::Checked {
            bytes.extend_from_slice(&[0; 4 * WORD]);
        }
        codec::put(bytes, frame);
        tail(bytes);
        let (header, frame) = bytes[start..].split_at_mut(self.header_len());
        let len = frame.len();
        if len > MAX_FRAME {
            bytes.truncate(start);
            let message = format!("its description takes {len} bytes, and {MAX_FRAME} is the most");
            return Err(Error::new(Code::ResourceExhausted, message).with_remedy("split the value"));
        }
        header[..WORD].copy_from_slice(&(len as u32).to_le_bytes());
        if self == Self::Checked {
            seal(header, frame, payload);
        }
        Ok(())
    }

    /// The first frame of `bytes`, if it is all there and no [`Marker`] comes before it.
    ///
    /// # Errors
    /// `DataLoss` if anything but its payload is damaged.
    #[inline]
    pub fn first(self, bytes: &[u8]) -> Result<Option<RawFrame<'_>>> {
        let split = bytes.split_at_checked(self.header_len()).filter(|_| !Marker::starts(bytes));
        let Some((header, rest)) = split else { return Ok(None) };
        let word = |at: usize| u32::from_le_bytes(header.as_chunks().0[at]);
        let checked = self == Self::Checked;
        if checked && crc32fast::hash(&header[..4 * WORD]) != word(4) {
            return Err(mismatch("a frame's header"));
        }
        let len = word(0) as usize;
        if len > MAX_FRAME || checked && word(1) > word(0) {
            return Err(Error::protocol(format_args!("a frame of {len} bytes")));
        }
        let Some(frame) = rest.get(..len) else { return Ok(None) };
        let mut damaged = false;
        if checked {
            let (rest, payload) = frame.split_at(len - word(1) as usize);
            if crc32fast::hash(rest) != word(2) {
                return Err(mismatch("a frame"));
            }
            damaged = crc32fast::hash(payload) != word(3);
        }
        Ok(Some(RawFrame { frame, len: header.len() + len, damaged }))
    }
}

fn seal(header: &mut [u8], frame: &[u8], payload: usize) {
    let (rest, payload) = frame.split_at(frame.len() - payload);
    let words = [payload.len() as u32, crc32fast::hash(rest), crc32fast::hash(payload)];
    header[WORD..4 * WORD].copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
    let sum = crc32fast::hash(&header[..4 * WORD]);
    header[4 * WORD..].copy_from_slice(&sum.to_le_bytes());
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index};

    use super::*;
    use crate::protocol::{
        ids::{Id, SendId},
        wire::TransferMode,
    };

    fn value(framing: Framing, (id, edge, payload): &(u64, String, Vec<u8>)) -> Vec<u8> {
        let frame =
            Frame::Value { id: SendId::new(*id), step: !id, edge, mode: TransferMode::Eager };
        let mut bytes = Vec::new();
        framing.append(&mut bytes, &frame, payload.len(), |tail| tail.extend(payload)).unwrap();
        bytes
    }

    fn values() -> impl Strategy<Value = (u64, String, Vec<u8>)> {
        (any::<u64>(), ".{0,20}", vec(any::<u8>(), 0..200))
    }

    proptest! {
        #[test]
        fn frames_come_out_whole_however_their_stream_is_cut(
            sent in vec(values(), 1..8),
            checked: bool,
            cut in 1..300usize,
        ) {
            let framing = if checked { Framing::Checked } else { Framing::Plain };
            let stream = Vec::from_iter(sent.iter().flat_map(|it| value(framing, it)));
            let (mut inbox, mut received) = (Vec::new(), Vec::new());
            for piece in stream.chunks(cut) {
                inbox.extend(piece);
                while let Some(RawFrame { mut frame, len, damaged }) = framing.first(&inbox)? {
                    let Frame::Value { id, step, edge, .. } = codec::take(&mut frame)? else {
                        panic!("another kind of frame");
                    };
                    prop_assert!(!damaged && step == !id.number());
                    received.push((id.number(), edge.to_owned(), frame.to_vec()));
                    inbox.drain(..len);
                }
            }
            prop_assert_eq!((received, inbox.len()), (sent, 0));
        }

        #[test]
        fn any_flipped_bit_is_found_at_once_and_blamed_on_the_right_part(
            sent in values(),
            at: Index,
            bit in 0..8u8,
        ) {
            let mut bytes = value(Framing::Checked, &sent);
            let at: usize = Index::index(&at, bytes.len());
            bytes[at] ^= 1u8 << bit;
            let in_payload = at >= bytes.len() - sent.2.len();
            let found = Framing::Checked.first(&bytes);
            let found = found.map(|it| it.map(|it| it.damaged)).map_err(|error| error.code());
            prop_assert_eq!(found, if in_payload { Ok(Some(true)) } else { Err(Code::DataLoss) });
        }
    }
}
