//! Conversions between floating-point types, with the results of PyTorch 2.14 on an x86-64 CPU.
//!
//! All go through `float32`, as there, so a `float64` is rounded twice.

use half::{f16, slice::HalfFloatSliceExt};
use transport_core::DType;

/// Elements that are converted at a time, so that their `float32` form stays in the cache.
const BATCH: usize = 1024;
/// The `bfloat16` NaNs of PyTorch's vector code, which casts the wide types, and of its scalar code.
const VECTOR_NAN: i32 = -1;
const SCALAR_NAN: i32 = 0x7fc0;

/// The bytes of an element. Packed elements are handled as plain bytes.
pub fn width(dtype: DType) -> usize {
    (dtype.bits().unwrap_or(8) / 8).max(1)
}

pub fn is_castable(dtype: DType) -> bool {
    matches!(dtype, DType::F64 | DType::F32 | DType::F16 | DType::BF16) || Fp8::of(dtype).is_some()
}

/// Fills `dst` with the elements of `src`. The two types differ, and are castable.
pub fn cast((src, from): (&[u8], DType), (dst, to): (&mut [u8], DType)) {
    // The pair that most jobs use takes one pass.
    match (from, to) {
        (DType::F32, DType::BF16) => {
            return encode(src.as_chunks().0, dst, |it| {
                to_bf16(f32::from_le_bytes(it), VECTOR_NAN)
            });
        }
        (DType::BF16, DType::F32) => {
            return encode(src.as_chunks().0, dst, |it| from_bf16(it).to_le_bytes());
        }
        _ => {}
    }
    let mut floats = [0f32; BATCH];
    for (src, dst) in src.chunks(BATCH * width(from)).zip(dst.chunks_mut(BATCH * width(to))) {
        let floats = &mut floats[..src.len() / width(from)];
        widen(src, from, floats);
        narrow(floats, dst, to, if from == DType::F64 { VECTOR_NAN } else { SCALAR_NAN });
    }
}

fn decode<T, const N: usize>(src: &[u8], dst: &mut [T], each: impl Fn([u8; N]) -> T) {
    src.as_chunks().0.iter().zip(dst).for_each(|(from, to)| *to = each(*from));
}

fn encode<T: Copy, const N: usize>(src: &[T], dst: &mut [u8], each: impl Fn(T) -> [u8; N]) {
    src.iter().zip(dst.as_chunks_mut().0).for_each(|(from, to)| *to = each(*from));
}

fn widen(src: &[u8], dtype: DType, floats: &mut [f32]) {
    match (dtype, Fp8::of(dtype)) {
        (_, Some(format)) => decode(src, floats, |[code]| format.widen(code)),
        (DType::F64, _) => decode(src, floats, |it| f64::from_le_bytes(it) as f32),
        (DType::BF16, _) => decode(src, floats, from_bf16),
        (DType::F16, _) => {
            let halves = &mut [f16::ZERO; BATCH][..floats.len()];
            decode(src, halves, f16::from_le_bytes);
            halves.convert_to_f32_slice(floats);
        }
        _ => decode(src, floats, f32::from_le_bytes),
    }
}

fn narrow(floats: &[f32], dst: &mut [u8], dtype: DType, bf16_nan: i32) {
    match (dtype, Fp8::of(dtype)) {
        (_, Some(format)) => encode(floats, dst, |it| [format.narrow(it)]),
        (DType::F64, _) => encode(floats, dst, |it| f64::from(it).to_le_bytes()),
        (DType::BF16, _) => encode(floats, dst, |it| to_bf16(it, bf16_nan)),
        (DType::F16, _) => {
            let halves = &mut [f16::ZERO; BATCH][..floats.len()];
            halves.convert_from_f32_slice(floats);
            encode(halves, dst, f16::to_le_bytes);
        }
        _ => encode(floats, dst, f32::to_le_bytes),
    }
}

#[inline]
fn from_bf16(code: [u8; 2]) -> f32 {
    f32::from_bits(u32::from(u16::from_le_bytes(code)) << 16)
}

/// The shift is signed, since that is what plain SSE2 can pack.
#[inline]
fn to_bf16(float: f32, nan: i32) -> [u8; 2] {
    let bits = float.to_bits() as i32;
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (((if float.is_nan() { nan << 16 } else { rounded }) >> 16) as i16).to_le_bytes()
}

/// `bits` without its lowest `count`, rounded to the nearest, and on a tie to even.
fn round_off(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}

/// An 8-bit format.
#[derive(Clone, Copy)]
struct Fp8 {
    mantissa: u32,
    bias: u32,
    /// The code of the largest finite number, and the code of anything larger.
    largest: u8,
    overflow: u8,
}

/// In the formats that have no negative zero, that code is the NaN.
const SIGN: u8 = 0x80;

impl Fp8 {
    fn of(dtype: DType) -> Option<Self> {
        let (mantissa, bias, largest, overflow) = match dtype {
            DType::F8E4M3Fn => (3, 7, 0x7e, 0x7e),
            DType::F8E5M2 => (2, 15, 0x7b, 0x7c),
            DType::F8E4M3Fnuz => (3, 8, 0x7f, SIGN),
            DType::F8E5M2Fnuz => (2, 16, 0x7f, SIGN),
            _ => return None,
        };
        Some(Self { mantissa, bias, largest, overflow })
    }

    fn has_negative_zero(self) -> bool {
        self.overflow != SIGN
    }

    /// The distance between subnormal numbers.
    fn quantum(self) -> f32 {
        f32::from_bits((128 - self.bias - self.mantissa) << 23)
    }

    /// What turns a code into the upper bits of a `float32`.
    fn exponent_offset(self) -> u32 {
        (127 - self.bias) << self.mantissa
    }

    fn widen(self, code: u8) -> f32 {
        let (size, dropped) = (u32::from(code & !SIGN), 23 - self.mantissa);
        let bits = match size >> self.mantissa {
            _ if code == SIGN && !self.has_negative_zero() => return f32::from_bits(0x7f80_0001),
            _ if size > self.largest.into() => {
                let fraction = (size << dropped) & 0x7f_ffff;
                f32::INFINITY.to_bits() | fraction | u32::from(fraction != 0) << 22
            }
            0 => (size as f32 * self.quantum()).to_bits(),
            _ => (size + self.exponent_offset()) << dropped,
        };
        f32::from_bits(bits | u32::from(code & SIGN) << 24)
    }

    fn narrow(self, float: f32) -> u8 {
        // In a sum with this, the lowest bit counts ones.
        const UNITS: f32 = (1 << 23) as f32;
        let (sign, quanta) = ((float.to_bits() >> 24) as u8 & SIGN, float.abs() / self.quantum());
        let size = match quanta < (1 << self.mantissa) as f32 {
            true => (quanta + UNITS).to_bits() - UNITS.to_bits(),
            false => round_off(float.abs().to_bits(), 23 - self.mantissa) - self.exponent_offset(),
        };
        match size {
            _ if float.is_nan() && self.has_negative_zero() => sign | !SIGN,
            _ if size > self.largest.into() => sign | self.overflow,
            0 if !self.has_negative_zero() => 0,
            _ => sign | size as u8,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert(src: &[u8], from: DType, to: DType) -> Vec<u8> {
        let mut dst = vec![0; src.len() / width(from) * width(to)];
        cast((src, from), (&mut dst, to));
        dst
    }

    /// A relay depends on that, as it sends from the wider type.
    #[test]
    fn every_finite_number_survives_any_wider_type() {
        let castable = || DType::ALL.iter().copied().filter(|it| is_castable(*it));
        for narrow in castable().filter(|it| width(*it) <= 2) {
            let codes = (0..1u32 << (8 * width(narrow))).map(u32::to_le_bytes);
            let is_finite = |code: &[u8; 4]| {
                let float = convert(&code[..width(narrow)], narrow, DType::F32);
                f32::from_le_bytes(float.try_into().unwrap()).is_finite()
            };
            let all =
                Vec::from_iter(codes.filter(is_finite).flat_map(|it| it[..width(narrow)].to_vec()));
            assert!(all.len() >= 248);
            for wide in castable().filter(|it| width(*it) > width(narrow)) {
                assert!(
                    convert(&convert(&all, narrow, wide), wide, narrow) == all,
                    "{narrow} {wide}"
                );
            }
        }
    }
}
