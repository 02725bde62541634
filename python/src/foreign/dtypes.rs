//! Element types, as the buffer protocol spells them.

use std::ffi::CStr;

use tensorlane::DType::{self, *};

pub(super) fn is_complex(dtype: DType) -> bool {
    matches!(dtype, C64 | C128)
}

/// The type of a little-endian format of the `struct` module.
#[inline]
pub(super) fn from_format(format: &[u8], itemsize: isize) -> Option<DType> {
    let ([b'@' | b'=' | b'<' | b'^', code @ ..] | code) = format;
    let sized = |types: [DType; 4]| types.get(itemsize.trailing_zeros() as usize).copied();
    match code {
        b"f" => Some(F32),
        b"d" => Some(F64),
        b"e" => Some(F16),
        b"?" => Some(Bool),
        b"Zf" | b"F" => Some(C64),
        b"Zd" | b"D" => Some(C128),
        b"b" | b"h" | b"i" | b"l" | b"q" | b"n" => sized([I8, I16, I32, I64]),
        b"B" | b"H" | b"I" | b"L" | b"Q" | b"N" | b"c" => sized([U8, U16, U32, U64]),
        _ => None,
    }
}

pub(crate) fn format(dtype: DType) -> Option<&'static CStr> {
    Some(match dtype {
        F16 => c"e",
        F32 => c"f",
        F64 => c"d",
        Bool => c"?",
        C64 => c"Zf",
        C128 => c"Zd",
        I8 => c"b",
        I16 => c"h",
        I32 => c"i",
        I64 => c"l",
        U8 => c"B",
        U16 => c"H",
        U32 => c"I",
        U64 => c"L",
        _ => return None,
    })
}
