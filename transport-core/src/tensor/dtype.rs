//! Element types.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

macro_rules! dtypes {
    ($($variant:ident = $code:literal, $name:literal, $bits:literal;)*) => {
        /// An element type. All but [`Bytes`](Self::Bytes) are plain little-endian bits.
        ///
        /// Sub-byte types come in two forms: TensorFlow's, with a byte for each element, and the
        /// `Packed` ones of safetensors and DLPack.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType { $(#[doc = concat!("`", $name, "`")] $variant = $code,)* }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The name, as NumPy and `ml_dtypes` spell it where they have the type.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Bits in one element; `None` for byte strings, whose lengths vary.
            pub fn bits(self) -> Option<usize> {
                Some(match self { $(Self::$variant => $bits,)* }).filter(|&bits| bits != 0)
            }

            pub(crate) fn from_code(code: u8) -> Option<Self> {
                match code { $($code => Some(Self::$variant),)* _ => None }
            }
        }
    };
}

// Codes below 64 are TensorFlow's.
dtypes! {
    F32 = 1, "float32", 32;
    F64 = 2, "float64", 64;
    I32 = 3, "int32", 32;
    U8 = 4, "uint8", 8;
    I16 = 5, "int16", 16;
    I8 = 6, "int8", 8;
    Bytes = 7, "bytes", 0;
    C64 = 8, "complex64", 64;
    I64 = 9, "int64", 64;
    Bool = 10, "bool", 8;
    QI8 = 11, "qint8", 8;
    QU8 = 12, "quint8", 8;
    QI32 = 13, "qint32", 32;
    BF16 = 14, "bfloat16", 16;
    QI16 = 15, "qint16", 16;
    QU16 = 16, "quint16", 16;
    U16 = 17, "uint16", 16;
    C128 = 18, "complex128", 128;
    F16 = 19, "float16", 16;
    U32 = 22, "uint32", 32;
    U64 = 23, "uint64", 64;
    F8E5M2 = 24, "float8_e5m2", 8;
    F8E4M3Fn = 25, "float8_e4m3fn", 8;
    F8E4M3Fnuz = 26, "float8_e4m3fnuz", 8;
    F8E4M3B11Fnuz = 27, "float8_e4m3b11fnuz", 8;
    F8E5M2Fnuz = 28, "float8_e5m2fnuz", 8;
    I4 = 29, "int4", 8;
    U4 = 30, "uint4", 8;
    I2 = 31, "int2", 8;
    U2 = 32, "uint2", 8;
    F4E2M1Fn = 33, "float4_e2m1fn", 8;
    F8E8M0Fnu = 64, "float8_e8m0fnu", 8;
    F8E4M3 = 65, "float8_e4m3", 8;
    F8E3M4 = 66, "float8_e3m4", 8;
    PackedF4E2M1 = 67, "packed_float4_e2m1fn", 4;
    PackedF6E2M3 = 68, "packed_float6_e2m3fn", 6;
    PackedF6E3M2 = 69, "packed_float6_e3m2fn", 6;
}

impl DType {
    /// The size of a dense tensor of this type.
    ///
    /// # Errors
    /// `InvalidArgument` for byte strings, a size that overflows, and packed elements that do not
    /// fill whole bytes.
    #[inline]
    pub fn size_of(self, shape: &[usize]) -> Result<usize> {
        let refuse = |why: &str| Error::invalid(format!("{self}{shape:?} {why}"));
        let bits = self.bits().ok_or_else(|| refuse("has no fixed size: use `from_strings`"))?;
        let bits = element_count(shape)
            .and_then(|count| count.checked_mul(bits))
            .ok_or_else(|| refuse("is too large"))?;
        if bits % 8 != 0 {
            return Err(refuse("does not fill whole bytes"));
        }
        Ok(bits / 8)
    }
}

/// `None` if it overflows, or a dimension does not fit an `isize`.
#[inline]
pub(crate) fn element_count(shape: &[usize]) -> Option<usize> {
    let start = usize::from(!shape.contains(&0));
    shape
        .iter()
        .try_fold(start, |count, &len| isize::try_from(len).ok().and(count.checked_mul(len)))
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|dtype| dtype.name() == name);
        found.copied().ok_or_else(|| Error::invalid(format!("{name:?} is not a dtype")))
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that is the element of a [`DType`], and for which all bytes are valid. Implement it for
/// a type of your own to use a dtype that has none here. `bool` is only a [`Scalar`](crate::Scalar).
pub trait Element: bytemuck::Pod + Send + Sync {
    /// That type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })*
    };
}

elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32);
elements!(i64 => I64, half::f16 => F16, half::bf16 => BF16, f32 => F32, f64 => F64);
elements!(float8::F8E4M3 => F8E4M3Fn, float8::F8E5M2 => F8E5M2);
