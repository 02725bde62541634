//! What goes between the frames of a link, around the bytes of a streamed value.
//!
//! Markers and those bytes belong to one link. They are in no journal, and are never replayed.

use crate::{
    Error, Result,
    protocol::ids::{Id, SendId, ServeId},
};

/// The high byte of the first word. That of every frame's length differs from it in three bits, so
/// one flip turns neither into the other.
const TAG: u8 = 0xe0;
const KINDS: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    /// `len` bytes of the value follow. Offset 0 begins it anew.
    Chunk { id: SendId, offset: u32, len: u32 },
    /// The bytes so far are the sender's live pages. It holds `End` back until a
    /// [`Frame::Read`](super::Frame::Read) says that they have been read.
    Lent { serve: ServeId },
    /// The source was intact throughout. In a session with checksums, this is its CRC-32.
    End { id: SendId, checksum: u32 },
}

impl Marker {
    pub const LEN: usize = 20;
    /// The most bytes that follow one marker.
    pub const MAX_CHUNK: usize = (1 << 24) - 1;

    /// Whether a marker, and not a frame, is at the front of `bytes`, though a bit may have flipped.
    #[inline]
    pub fn starts(bytes: &[u8]) -> bool {
        bytes.get(3).is_some_and(|tag| ((tag ^ TAG) >> 2).count_ones() <= 1)
    }

    pub fn encode(self) -> [u8; Self::LEN] {
        let (kind, len, id, word) = match self {
            Self::Chunk { id, offset, len } => (0, len, id.number(), offset),
            Self::Lent { serve } => (1, 0, serve.number(), 0),
            Self::End { id, checksum } => (2, 0, id.number(), checksum),
        };
        let words = [len | u32::from(TAG + kind) << 24, id as u32, (id >> 32) as u32, word];
        let fields = words.map(u32::to_le_bytes);
        let sum = crc32fast::hash(fields.as_flattened()).to_le_bytes();
        bytemuck::cast([fields[0], fields[1], fields[2], fields[3], sum])
    }

    /// The marker that [`starts`](Self::starts) `bytes`, if it is all there.
    ///
    /// # Errors
    /// `Unavailable` if it is damaged: the link has lost its framing.
    pub fn first(bytes: &[u8]) -> Result<Option<Self>> {
        let Some(bytes) = bytes.first_chunk::<{ Self::LEN }>() else { return Ok(None) };
        let [first, low, high, word, sum] =
            bytemuck::cast::<_, [[u8; 4]; 5]>(*bytes).map(u32::from_le_bytes);
        let kind = bytes[3].wrapping_sub(TAG);
        if kind >= KINDS || crc32fast::hash(&bytes[..Self::LEN - 4]) != sum {
            return Err(Error::unavailable("a chunk's header is damaged"));
        }
        let id = u64::from(high) << 32 | u64::from(low);
        Ok(Some(match kind {
            0 => Self::Chunk { id: Id::new(id), offset: word, len: first & Self::MAX_CHUNK as u32 },
            1 => Self::Lent { serve: Id::new(id) },
            _ => Self::End { id: Id::new(id), checksum: word },
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::wire::framing::MAX_FRAME;

    #[test]
    fn no_frames_length_starts_a_marker_even_with_a_bit_flipped() {
        for len in (0..=MAX_FRAME as u32).step_by(1 << 24) {
            let flipped = (0..32).map(|bit| len ^ 1 << bit);
            assert!(flipped.chain([len]).all(|it| !Marker::starts(&it.to_le_bytes())), "{len}");
        }
    }
}
