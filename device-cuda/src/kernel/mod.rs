//! The gather and scatter kernel, which moves short runs and casts. Its source is in `kernel/`.

mod module;
mod table;
mod workspace;

use transport_core::{Code, DType, Error, Result};

pub(crate) use self::{
    module::{Kernel, Loader},
    workspace::Workspace,
};

/// A floating-point type, as the kernel's `Format`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Format {
    bits: u32,
    mantissa: u32,
    bias: u32,
    /// The code of the largest finite number, and the code of anything larger.
    largest: u32,
    overflow: u32,
}

/// From one floating-point type to another.
#[derive(Clone, Copy)]
pub(crate) struct Cast([Format; 2]);

impl Cast {
    pub(crate) fn new(from: DType, to: DType) -> Result<Self> {
        let format = |dtype| {
            let (bits, mantissa, bias, largest, overflow) = match dtype {
                DType::F64 => (64, 52, 1023, 0, 0),
                DType::F32 => (32, 23, 127, 0, 0),
                DType::BF16 => (16, 7, 127, 0x7f7f, 0x7f80),
                DType::F16 => (16, 10, 15, 0x7bff, 0x7c00),
                DType::F8E4M3Fn => (8, 3, 7, 0x7e, 0x7e),
                DType::F8E5M2 => (8, 2, 15, 0x7b, 0x7c),
                DType::F8E4M3Fnuz => (8, 3, 8, 0x7f, 0x80),
                DType::F8E5M2Fnuz => (8, 2, 16, 0x7f, 0x80),
                _ => return None,
            };
            Some(Format { bits, mantissa, bias, largest, overflow })
        };
        match (format(from), format(to)) {
            (Some(src), Some(dst)) if from != to => Ok(Self([src, dst])),
            _ => Err(cannot_cast(&format!("{from} to {to}"))),
        }
    }

    /// The bytes of an element in the source and in the destination. A plain copy counts in bytes.
    pub(crate) fn widths(cast: Option<Self>) -> [usize; 2] {
        cast.map_or([1, 1], |cast| cast.0.map(|format| format.bits as usize / 8))
    }
}

/// Tells the caller to cast on the host.
pub(crate) fn cannot_cast(what: &str) -> Error {
    Error::new(Code::Unimplemented, format!("the GPU does not cast {what}"))
}
