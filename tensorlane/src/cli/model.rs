//! Reading safetensors files a piece at a time.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    time::SystemTime,
};

use safetensors::tensor::Metadata;
use tensorlane::{Code, Error, Result};

/// For those who give `send` or `recv` what they cannot take.
pub(super) const USE_SERVE: &str =
    "`tensorlane serve PATH` and `tensorlane pull ADDR DEST` move a whole folder, or any file";

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// The start of a file, up to its first tensor, and what it says.
pub(super) struct Header {
    pub(super) bytes: Vec<u8>,
    /// The size of each tensor, in the order of the file.
    pub(super) tensors: Vec<usize>,
    pub(super) data_len: u64,
}

impl Header {
    /// Reads and checks a header: known dtypes, sizes that fit the shapes, no hole and no overlap.
    pub(super) fn read(mut from: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        let mut read =
            |len: u64, bytes: &mut Vec<u8>| match (&mut from).take(len).read_to_end(bytes) {
                Ok(got) if got as u64 == len => Ok(()),
                Ok(_) => Err(truncated(format_args!(
                    "it ends within its header, after {} bytes",
                    bytes.len()
                ))),
                Err(cause) => Err(Error::io("cannot read it", cause)),
            };
        read(8, &mut bytes)?;
        let len = bytes.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
        if len > MAX_HEADER {
            let message = format!("not a safetensors file: {}", guess_kind(&bytes));
            return Err(Error::invalid(message).with_remedy(USE_SERVE));
        }
        read(len, &mut bytes)?;
        let metadata: Metadata = serde_json::from_slice(&bytes[8..]).map_err(|cause| {
            Error::invalid(format!("its safetensors header is invalid: {cause}"))
        })?;
        let names = metadata.offset_keys();
        let offsets = names.iter().filter_map(|name| Some(metadata.info(name)?.data_offsets));
        let tensors = offsets.map(|(start, end)| end - start).collect();
        Ok(Self { bytes, tensors, data_len: metadata.data_len() as u64 })
    }

    pub(super) fn file_len(&self) -> u64 {
        self.data_len.saturating_add(self.bytes.len() as u64)
    }
}

fn guess_kind(start: &[u8]) -> &'static str {
    match start {
        [b'P', b'K', ..] | [0x80, 2..=5, ..] => {
            "it looks like a zip archive or a pickle, such as a PyTorch checkpoint"
        }
        [b'{', ..] | [0xef, 0xbb, 0xbf, b'{', ..] => {
            "it looks like JSON, such as the index of a model whose shards are beside it"
        }
        [0x93, b'N', b'U', b'M', ..] => "it is a NumPy .npy file",
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file",
        b"version " => "it looks like a Git LFS pointer; run `git lfs pull`",
        _ => "its first bytes are not the length of a header",
    }
}

fn truncated(how: impl std::fmt::Display) -> Error {
    Error::new(Code::DataLoss, format!("the file is truncated: {how}"))
}

/// A file or a pipe whose header has been read.
pub(super) struct Model {
    pub(super) header: Header,
    file: File,
    path: PathBuf,
    modified: Option<SystemTime>,
}

impl Model {
    pub(super) fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let error = Error::invalid(format!("{} is a folder", path.display()));
            return Err(error.with_remedy(USE_SERVE));
        }
        let file = File::open(path).map_err(|cause| Error::io(path.display(), cause))?;
        let header = Header::read(&file).map_err(|error| error.context(path.display()))?;
        let metadata = file.metadata().ok().filter(|metadata| metadata.is_file());
        let (needed, actual) =
            (header.file_len(), metadata.as_ref().map(|metadata| metadata.len()));
        let sized = match actual {
            Some(actual) if actual < needed => {
                Err(truncated(format_args!("it has {actual} of {needed} bytes")))
            }
            Some(actual) if actual > needed => {
                Err(Error::invalid(format!("{} bytes follow its last tensor", actual - needed)))
            }
            _ => Ok(()),
        };
        sized.map_err(|error| error.context(path.display()))?;
        Ok(Self {
            header,
            file,
            path: path.to_owned(),
            modified: metadata.and_then(|it| it.modified().ok()),
        })
    }

    /// Reads the next bytes of its tensors.
    pub(super) fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact(bytes).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::UnexpectedEof => {
                truncated("it ends within a tensor").context(self.path.display())
            }
            _ => Error::io(self.path.display(), cause),
        })
    }

    /// Checks, after the last read, that what was read is one whole file.
    pub(super) fn finish(&mut self) -> Result<()> {
        let now = self.modified.and(self.file.metadata().and_then(|it| it.modified()).ok());
        let error = match self.file.read(&mut [0]) {
            _ if now != self.modified => {
                Error::new(Code::DataLoss, "it changed while it was being read")
            }
            Ok(0) => return Ok(()),
            Ok(_) => Error::invalid("bytes follow its last tensor"),
            Err(cause) => Error::io("cannot read it", cause),
        };
        Err(error.context(self.path.display()))
    }
}
