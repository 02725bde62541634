//! Conversions to and from the tensors of Rust frameworks, each behind its feature.

#[cfg(feature = "candle")]
pub(crate) mod candle;
#[cfg(feature = "candle")]
mod candle_lock;
#[cfg(feature = "ndarray")]
pub(crate) mod ndarray;
