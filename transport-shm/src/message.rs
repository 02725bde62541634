//! What the two sides tell each other: messages on their socket, and descriptors.

use std::{
    ops::Range,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use transport_core::Buffer;

use crate::{devices::Handles, files::FileRun, slots::Batch};

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// Comes with the file of a shareable buffer.
    File {
        file: u64,
    },
    Forget {
        file: u64,
    },
    /// That file did not arrive, and should be sent again when it is next needed.
    Lost {
        file: u64,
    },
    Fill(Batch),
    /// Close these [exports](crate::exports), whether or not they were opened.
    Close(Range<u64>),
    Closed(Range<u64>),
    /// Send handles for the pieces of export `id`, from number `first` on.
    WantPieces {
        request: u64,
        id: u64,
        first: usize,
    },
    Pieces {
        request: u64,
        handles: PieceList,
    },
    /// The link has ended, although the socket stays open until all exports are closed.
    Leaving,
}

/// No message is longer.
pub(crate) const MAX_MESSAGE: usize = 8 << 10;

/// For each piece its bytes, or `None` if it is the next of the files that come with the message.
pub(crate) type PieceList = Result<Vec<Option<Vec<u8>>>, String>;

/// What goes with a message.
pub(crate) enum Files {
    /// The file of a shareable buffer.
    Shared(Buffer),
    Handles(Vec<OwnedFd>),
}

impl Files {
    pub(crate) fn borrow(&self) -> Vec<BorrowedFd<'_>> {
        match self {
            Self::Shared(buffer) => Vec::from_iter(buffer.shared_file()),
            Self::Handles(files) => files.iter().map(AsFd::as_fd).collect(),
        }
    }
}

pub(crate) type Outgoing = (Message, Option<Files>);
pub(crate) type Outbox = mpsc::UnboundedSender<Outgoing>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Descriptor {
    /// Any exposure can be had through the slots, under this.
    pub(crate) ticket: u64,
    pub(crate) direct: Direct,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Direct {
    None,
    Files(Vec<FileRun>),
    /// Addresses and lengths in the sender's process.
    Addresses(Vec<(usize, usize)>),
    Device(Handles),
}

/// Takes any bytes as a message and as a descriptor, and reads what that names.
#[cfg(feature = "fuzzing")]
pub fn fuzz(bytes: &[u8]) {
    use futures::FutureExt;

    use crate::files::Mapped;
    let _ = postcard::from_bytes::<Message>(bytes);
    match postcard::from_bytes(bytes).map(|it: Descriptor| it.direct) {
        Ok(Direct::Files(runs)) => {
            let mapped = Mapped::default();
            mapped.insert(0, Ok(Buffer::from_vec(vec![0u8; 300])));
            runs.iter().for_each(|run| _ = mapped.buffer(run).now_or_never());
            if let Some(Ok(region)) = mapped.region(&runs).now_or_never() {
                assert_eq!(region.len(), runs.iter().map(FileRun::len).sum::<usize>());
                region.copy_to(&mut vec![0; region.len()]);
            }
        }
        Ok(Direct::Addresses(runs)) => {
            let source = crate::cma::Source::new(runs);
            let iovecs = source.iter().flat_map(|source| source.iovecs(100..300));
            assert!(iovecs.map(|it| it.iov_len).sum::<usize>() <= 200);
        }
        Ok(Direct::Device(handles)) => {
            if let Ok(region) = handles.region_in(&[Buffer::from_vec(vec![0u8; 300])]) {
                let len = region.len().min(4096);
                region.slice(region.len() - len..region.len()).copy_to(&mut vec![0; len]);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use transport_core::{DType, Region, Tensor};

    use super::*;

    #[test]
    fn messages_and_descriptors_keep_their_bytes_on_the_wire() {
        let batch = Batch { ticket: 5, offset: 6, len: 7, first: 8 };
        let messages = [
            Message::File { file: 5 },
            Message::Forget { file: 5 },
            Message::Lost { file: 5 },
            Message::Fill(batch),
        ];
        assert_eq!(postcard::to_stdvec(&messages).unwrap(), [0, 5, 1, 5, 2, 5, 3, 5, 6, 7, 8]);
        let messages = [
            Message::Close(1..2),
            Message::Closed(1..2),
            Message::WantPieces { request: 1, id: 2, first: 3 },
            Message::Pieces { request: 1, handles: Ok(vec![None, Some(vec![9])]) },
            Message::Leaving,
        ];
        let bytes = [4, 1, 2, 5, 1, 2, 6, 1, 2, 3, 7, 1, 0, 2, 0, 1, 1, 9, 8];
        assert_eq!(postcard::to_stdvec(&messages).unwrap(), bytes);

        let files =
            vec![FileRun::Shared { file: 5, offset: 6, len: 7 }, FileRun::Inline("x".into())];
        let export = crate::exports::Export { id: 4, handle: "h".into(), has_pieces: false };
        let pages = Tensor::zeros(DType::U8, &[4, 7]).and_then(|it| it.pages(0, [3, 1])).unwrap();
        let views = Region::source(pages).unwrap().views().map(|it| (0, it.layout())).collect();
        let handles = Handles { buffers: vec![export], views, range: 5..6 };
        let descriptors: [(_, &[u8]); _] = [
            (Direct::None, &[9, 0]),
            (Direct::Files(files), &[9, 1, 2, 0, 5, 6, 7, 1, 1, b'x']),
            (Direct::Addresses(vec![(300, 7)]), &[9, 2, 1, 0xac, 2, 7]),
            (
                Direct::Device(handles),
                &[
                    9, 3, 1, 4, 1, b'h', 0, 1, 0, 0, 7, 1, 2, 14, 1, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0,
                    5, 6,
                ],
            ),
        ];
        for (direct, bytes) in descriptors {
            assert_eq!(postcard::to_stdvec(&Descriptor { ticket: 9, direct }).unwrap(), bytes);
        }
        assert_eq!([crate::frames::SEGMENT, crate::slots::SEGMENT], [462_848, 3_211_264]);
    }
}
