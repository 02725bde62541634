//! Local copies between devices.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{Code, DType, DeviceType, Error, Region, Result};

/// How a copy is ordered against other work on its devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyOptions {
    /// Which of the device's copy streams to use, modulo their number.
    pub stream_index: usize,
    /// Whether to wait for the destination's [streams](Region::streams), and so for earlier users
    /// of its memory. On by default.
    pub sync_dst_compute: bool,
}

impl Default for CopyOptions {
    fn default() -> Self {
        Self { stream_index: 0, sync_dst_compute: true }
    }
}

/// Copies bytes from one device type to another, within a process.
#[async_trait]
pub trait CopyFunction: Send + Sync + 'static {
    /// Copies all of `src` to `dst`, and ends once the bytes are visible there. The two have the
    /// same length, and each lies on one device. The copy comes after the work on the source's
    /// [streams](Region::streams), and if the options say so, after that on the destination's.
    ///
    /// It runs on the worker's bulk runtime, so `tokio::spawn` reaches more cores.
    ///
    /// # Cancel safety
    /// The future may be dropped at any point. Whatever still touches the memory then must hold
    /// the [`Region`]s.
    async fn copy(&self, src: Region, dst: Region, options: CopyOptions) -> Result<()>;

    /// Like [`copy`](Self::copy), but the regions hold equally many numbers of two floating-point
    /// types, and each is converted. The bits must be those that a cast on the host gives, NaNs
    /// included, since peers compare digests of them.
    ///
    /// # Errors
    /// `Unimplemented` if it cannot convert these, and the caller is to do that on the host.
    async fn cast(
        &self,
        (_, from): (Region, DType),
        (_, to): (Region, DType),
        _: CopyOptions,
    ) -> Result<()> {
        Err(Error::new(Code::Unimplemented, format!("it does not cast {from} to {to}")))
    }
}

/// The [`CopyFunction`]s that a worker may use.
#[async_trait]
pub trait CopyRegistry: Send + Sync + 'static {
    /// The function for this ordered pair of types.
    fn find(&self, src: &DeviceType, dst: &DeviceType) -> Option<Arc<dyn CopyFunction>>;

    /// Copies `src` to `dst`, each stretch with the function for the devices that it lies on.
    ///
    /// # Errors
    /// `InvalidArgument` if the lengths differ, `Unimplemented` for a pair without a function, or
    /// the first error of a function.
    async fn copy(&self, mut src: Region, mut dst: Region, options: CopyOptions) -> Result<()> {
        if src.len() != dst.len() {
            return Err(Error::invalid(format!(
                "cannot copy {} bytes to {}",
                src.len(),
                dst.len()
            )));
        }
        while let Some(((from, here), (to, there))) = src.first_device().zip(dst.first_device()) {
            let (from, to, len) = (from.device_type(), to.device_type(), here.min(there));
            let function = self.find(from, to).ok_or_else(|| {
                Error::new(Code::Unimplemented, format!("no copy function from {from} to {to}"))
                    .with_remedy("register one in the worker's copy registry")
            })?;
            function.copy(src.slice(0..len), dst.slice(0..len), options).await?;
            (src, dst) = (src.slice(len..src.len()), dst.slice(len..dst.len()));
        }
        Ok(())
    }
}
