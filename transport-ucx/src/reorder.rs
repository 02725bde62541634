//! Turns numbered active messages back into a byte stream. UCX does not promise to keep their order.

use std::{
    collections::{HashMap, VecDeque},
    io::Read,
};

use transport_core::{Error, Result};

/// The bytes, and the messages, that may have overtaken the next one.
const MAX_EARLY: usize = 16 << 20;
const MAX_LEAD: u32 = 1 << 16;

#[derive(Default)]
pub(crate) struct ReorderBuffer {
    bytes: VecDeque<u8>,
    next: u32,
    early: HashMap<u32, Vec<u8>>,
    early_bytes: usize,
}

impl ReorderBuffer {
    #[inline]
    pub(crate) fn insert(&mut self, number: u32, bytes: &[u8]) -> Result<()> {
        if number != self.next {
            self.early_bytes += bytes.len();
            let fits = number.wrapping_sub(self.next) < MAX_LEAD && self.early_bytes <= MAX_EARLY;
            if !fits || self.early.insert(number, bytes.to_vec()).is_some() {
                return Err(Error::protocol("an active message is out of sequence"));
            }
            return Ok(());
        }
        self.bytes.extend(bytes);
        self.next = self.next.wrapping_add(1);
        while !self.early.is_empty()
            && let Some(bytes) = self.early.remove(&self.next)
        {
            self.early_bytes -= bytes.len();
            self.bytes.extend(bytes);
            self.next = self.next.wrapping_add(1);
        }
        Ok(())
    }

    /// The bytes that are ready to be read.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> usize {
        let len = self.bytes.read(buffer).unwrap_or(0);
        if self.bytes.is_empty() {
            // This moves the ring back to its start, which is still in the cache.
            self.bytes.clear();
        }
        len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_in_order_across_the_end_of_the_numbers() {
        let (mut received, mut buffer) =
            (ReorderBuffer { next: u32::MAX, ..ReorderBuffer::default() }, [0; 8]);
        received.insert(1, b"ef").and_then(|()| received.insert(0, b"cd")).unwrap();
        assert_eq!(received.read(&mut buffer), 0);
        received.insert(u32::MAX, b"ab").unwrap();
        assert_eq!((received.read(&mut buffer), &buffer[..6]), (6, &b"abcdef"[..]));
    }

    #[test]
    fn repeats_and_too_much_that_is_early_are_refused() {
        let mut received = ReorderBuffer::default();
        received.insert(0, b"a").and_then(|()| received.insert(2, b"c")).unwrap();
        assert!(received.insert(0, b"a").is_err() && received.insert(2, b"c").is_err());
        assert!(received.insert(3, &vec![0; MAX_EARLY]).is_err());
    }
}
