//! What the two halves of a transfer say to each other.

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Note {
    /// For each path of the link, whether it reaches this side's memory.
    Reaches(Vec<bool>),
    /// These bytes are exposed, on a device of that type or on the host. Tail: the descriptor.
    Exposed { offset: usize, len: usize, device_type: Option<String> },
    /// The part that was exposed at `offset` cannot be reached, and is to be staged. Tail: why.
    Refused { offset: usize },
    /// The part that was exposed at `offset` has been read.
    Pulled { offset: usize },
    /// Every pushed byte has arrived.
    Arrived,
    /// Tail: the next bytes.
    Bytes,
    /// Room for one more of those.
    More,
    /// The CRC-32 of the source, which has been read for the last time.
    Checksum(u32),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_note_keeps_its_bytes_on_the_wire() {
        let exposed = Note::Exposed { offset: 5, len: 300, device_type: Some("GPU".into()) };
        let notes: [(_, &[u8]); _] = [
            (Note::Reaches(vec![true, false]), &[0, 2, 1, 0]),
            (exposed, b"\x01\x05\xac\x02\x01\x03GPU"),
            (Note::Refused { offset: 5 }, &[2, 5]),
            (Note::Pulled { offset: 5 }, &[3, 5]),
            (Note::Arrived, &[4]),
            (Note::Bytes, &[5]),
            (Note::More, &[6]),
            (Note::Checksum(300), &[7, 0xac, 2]),
        ];
        notes
            .iter()
            .for_each(|(note, bytes)| assert_eq!(postcard::to_stdvec(note).unwrap(), *bytes));
    }
}
