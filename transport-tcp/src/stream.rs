//! A lane on an encrypted stream, which reads and writes tensors in place, a run at a time.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use transport_core::Region;

use crate::lanes::{LaneEnds, Sink, Source};

struct Adapter<S>(S);

pub(crate) fn lane_ends(
    sink: impl AsyncWrite + Unpin + Send + 'static,
    source: impl AsyncRead + Unpin + Send + 'static,
) -> LaneEnds {
    (Box::new(Adapter(sink)), Box::new(Adapter(source)))
}

fn first_run(region: &Region) -> *mut [u8] {
    assert!(region.is_host());
    let run = region.runs().next().expect("lanes move no empty regions");
    std::ptr::slice_from_raw_parts_mut(run.address(), run.len)
}

impl<S: AsyncWrite + Unpin + Send + 'static> Sink for Adapter<S> {
    fn poll_bytes(
        &mut self,
        cx: &mut Context<'_>,
        bytes: &[u8],
        _: bool,
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_region(
        &mut self,
        cx: &mut Context<'_>,
        src: &Region,
        _: bool,
    ) -> Poll<io::Result<usize>> {
        // SAFETY: `src` keeps the memory valid, and a source must not change while it is sent.
        self.poll_bytes(cx, unsafe { &*first_run(src) }, false)
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }
}

impl<S: AsyncRead + Unpin + Send + 'static> Source for Adapter<S> {
    fn poll_bytes(&mut self, cx: &mut Context<'_>, bytes: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut bytes = ReadBuf::new(bytes);
        Pin::new(&mut self.0).poll_read(cx, &mut bytes).map_ok(|()| bytes.filled().len())
    }

    fn poll_region(&mut self, cx: &mut Context<'_>, dst: &Region) -> Poll<io::Result<usize>> {
        assert!(dst.is_writable());
        // SAFETY: `dst` keeps the memory valid and unborrowed, and the chunks of a transfer
        // are disjoint. Keeping two receives off the same bytes is the user's part: see `Tensor`.
        self.poll_bytes(cx, unsafe { &mut *first_run(dst) })
    }
}
