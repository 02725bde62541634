//! What the peer is told of exposed memory, and the work requests that follow from it.

use std::{collections::VecDeque, ops::Range};

use serde::{Deserialize, Serialize};
use transport_core::{Error, Result};

use crate::{
    ports::MAX_RAILS,
    rail::RELEASED,
    verbs::{Request, Segment},
};

/// What the engine carries to the peer for an exposure.
#[derive(Serialize, Deserialize)]
pub(crate) struct Offer {
    /// The ports that are nearest to its memory.
    pub(crate) ports: Vec<u8>,
    pub(crate) access: Access,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Access {
    /// The peer has only one port, so there is nothing to choose.
    Open(Descriptor),
    /// The peer calls to have it opened, unless it wants the ports that it is open for already.
    OnCall { exposure: u32, guess: Option<(Vec<u8>, Descriptor)> },
    /// A destination whose owner will read the source, which the peer opens.
    Reads { exposure: u32 },
}

impl Offer {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes).map_err(|_| malformed())
    }
}

fn malformed() -> Error {
    Error::protocol("a bad RDMA descriptor")
}

/// Memory that is open.
#[derive(Serialize, Deserialize)]
pub(crate) struct Descriptor {
    /// Names the opening in immediates.
    pub(crate) ticket: u32,
    /// The ends of each rail: the port at the memory, and the other.
    pub(crate) rails: Vec<[u8; 2]>,
    /// Its bytes, in order.
    pub(crate) extents: Vec<Extent>,
}

/// Contiguous bytes of the peer's, which one rail carries.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Extent {
    /// Its place in [`Descriptor::rails`].
    pub(crate) rail: u8,
    pub(crate) address: u64,
    pub(crate) key: u32,
    pub(crate) len: u32,
}

/// One rail's part of a pull or a push.
#[derive(Default)]
pub(crate) struct Share {
    pub(crate) requests: VecDeque<Request>,
    pub(crate) bytes: usize,
    /// The rail's bytes in the whole descriptor.
    pub(crate) total: usize,
}

impl Descriptor {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { ticket, rails, extents } = self;
        let is_sound = |it: &Extent| {
            usize::from(it.rail) < rails.len()
                && it.len > 0
                && it.address.checked_add(it.len.into()).is_some()
        };
        let is_sound = *ticket < RELEASED
            && rails.len() <= MAX_RAILS
            && (0..rails.len()).all(|at| !rails[..at].contains(&rails[at]))
            && extents.iter().all(is_sound);
        if is_sound { Ok(()) } else { Err(malformed()) }
    }

    pub(crate) fn len(&self) -> usize {
        self.extents.iter().map(|it| it.len as usize).sum()
    }

    /// Of the `len` bytes that start at `offset`, the ranges that go over one rail, counted from there.
    pub(crate) fn stripes(&self, offset: usize, len: usize) -> Vec<(Range<usize>, usize)> {
        let (mut stripes, mut end) = (Vec::new(), 0);
        let within = |at: usize| at.saturating_sub(offset).min(len);
        for extents in self.extents.chunk_by(|a, b| a.rail == b.rail) {
            let start = end;
            end += extents.iter().map(|it| it.len as usize).sum::<usize>();
            stripes.push((within(start)..within(end), usize::from(extents[0].rail)));
        }
        stripes.retain(|(range, _)| !range.is_empty());
        stripes
    }

    /// The requests that move local `runs`, each some memory with an address and a length, to or from
    /// the bytes that start at `offset`. Runs that meet one extent share a request, within each
    /// rail's `limits` on bytes and segments.
    pub(crate) fn requests<M>(
        &self,
        (mut offset, writes): (usize, bool),
        runs: impl Iterator<Item = (M, usize, usize)>,
        limits: &[(usize, usize)],
        segment: impl Fn(&M, usize, usize, u32) -> Segment,
    ) -> Result<Vec<Share>> {
        let mut shares = Vec::from_iter(limits.iter().map(|_| Share::default()));
        self.extents.iter().for_each(|it| shares[usize::from(it.rail)].total += it.len as usize);
        let mut extents = self.extents.iter();
        // The extent at hand, and the bytes in its newest request.
        let (mut extent, mut open) = (extents.next(), 0);
        for (memory, mut address, mut left) in runs {
            while left > 0 {
                let remote = extent.ok_or_else(|| Error::protocol("it exposed too few bytes"))?;
                if offset >= remote.len as usize {
                    (offset, extent, open) = (offset - remote.len as usize, extents.next(), 0);
                    continue;
                }
                let rail = usize::from(remote.rail);
                let ((max_bytes, max_segments), share) = (limits[rail], &mut shares[rail]);
                let has_room = |it: &Request| open < max_bytes && it.segments.len() < max_segments;
                if open == 0 || !share.requests.back().is_some_and(has_room) {
                    let at = remote.address + offset as u64;
                    share.requests.push_back(Request::transfer(writes, at, remote.key));
                    open = 0;
                }
                let len = left.min(remote.len as usize - offset).min(max_bytes - open);
                let request = share.requests.back_mut().expect("there is one by now");
                request.segments.push(segment(&memory, rail, address, len as u32));
                share.bytes += len;
                (address, left, offset, open) =
                    (address + len, left - len, offset + len, open + len);
            }
        }
        Ok(shares)
    }
}

/// Takes any bytes as a descriptor. Requests must cover the local runs, exactly and only once.
#[cfg(feature = "fuzzing")]
pub fn fuzz(bytes: &[u8]) {
    let Some((&[offset, first, second], bytes)) = bytes.split_first_chunk() else { return };
    let Ok(Offer { access, .. }) = Offer::parse(bytes) else { return };
    let (Access::Open(descriptor) | Access::OnCall { guess: Some((_, descriptor)), .. }) = access
    else {
        return;
    };
    let Ok(()) = descriptor.check() else { return };
    let [offset, first, second] = [offset, first, second].map(|it| usize::from(it).pow(2));
    let runs = [((), 0, first), ((), first, second)].into_iter();
    let stripes = descriptor.stripes(offset, first + second);
    let segment = |_: &(), rail, address: usize, length: u32| {
        // Only its stripes are registered with a rail's card.
        let end = address + length as usize;
        assert!(stripes.iter().any(|(it, on)| *on == rail && it.start <= address && end <= it.end));
        Segment { addr: address as u64, length, lkey: 0 }
    };
    let limits = [(1000, 2), (4096, 1)].repeat(MAX_RAILS / 2);
    let Ok(shares) = descriptor.requests((offset, false), runs, &limits, segment) else { return };
    let segments = shares.iter().flat_map(|share| &share.requests).flat_map(|it| &it.segments);
    let mut segments = Vec::from_iter(segments.map(|it| (it.addr, u64::from(it.length))));
    segments.sort_unstable();
    let end = segments.iter().try_fold(0, |at, &(start, len)| (start == at).then_some(at + len));
    assert_eq!(end, Some((first + second) as u64));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exposed(extents: &[(u8, u64, u32)]) -> Descriptor {
        let extent = |&(rail, address, len)| Extent { rail, address, key: 7, len };
        Descriptor {
            ticket: 1,
            rails: vec![[0, 0], [1, 1]],
            extents: extents.iter().map(extent).collect(),
        }
    }

    /// The local addresses and lengths of a request.
    type Segments = Vec<(u64, u32)>;

    /// By rail.
    fn cut(to: &Descriptor, offset: usize, runs: &[(usize, usize)]) -> Result<Vec<Vec<Segments>>> {
        let runs = runs.iter().map(|&(address, len)| ((), address, len));
        let segment =
            |_: &(), _, address, length| Segment { addr: address as u64, length, lkey: 0 };
        let shares = to.requests((offset, false), runs, &[(100, 2); 2], segment)?;
        let segments = |it: &Request| it.segments.iter().map(|it| (it.addr, it.length)).collect();
        Ok(shares.iter().map(|share| share.requests.iter().map(segments).collect()).collect())
    }

    #[test]
    fn requests_end_at_extents_and_at_the_limits_and_nowhere_else() {
        let long = exposed(&[(0, 0, 250)]);
        assert_eq!(cut(&long, 0, &[(0, 250)]).unwrap()[0], [[(0, 100)], [(100, 100)], [(200, 50)]]);
        let pages = [(0, 10), (50, 10), (20, 10), (300, 120)];
        let expected = [vec![(0, 10), (50, 10)], vec![(20, 10), (300, 90)], vec![(390, 30)]];
        assert_eq!(cut(&long, 100, &pages).unwrap()[0], expected);
        let striped = exposed(&[(0, 0, 30), (1, 500, 30), (1, 900, 30)]);
        let expected = [vec![[(0, 5)]], vec![[(5, 30)], [(35, 5)]]];
        assert_eq!(cut(&striped, 25, &[(0, 40)]).unwrap(), expected);
        assert_eq!(striped.stripes(25, 40), [(0..5, 0), (5..40, 1)]);
        assert_eq!(striped.stripes(30, 100), [(0..60, 1)]);
    }

    #[test]
    fn a_descriptor_that_is_short_or_names_what_cannot_be_is_refused() {
        assert!(cut(&exposed(&[(0, 0, 30)]), 1, &[(0, 30)]).is_err());
        let parse = Descriptor::check;
        assert!(parse(&exposed(&[(1, 8, 8)])).is_ok());
        for bad in [(2, 8, 8), (0, 8, 0), (0, u64::MAX, 8)] {
            assert!(parse(&exposed(&[bad])).is_err(), "{bad:?}");
        }
        assert!(parse(&Descriptor { ticket: RELEASED, ..exposed(&[]) }).is_err());
        assert!(parse(&Descriptor { rails: vec![[0, 1]; 2], ..exposed(&[]) }).is_err());
        assert!(Offer::parse(&[0, 0, 1, 0, 0xff, 0xff, 0xff, 0xff, 0x0f]).is_err());
    }
}
