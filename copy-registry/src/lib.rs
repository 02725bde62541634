//! The registry of local copy functions for tensorlane, its tuned host copy, and the [`Copier`],
//! which moves values between the devices of a process.
//!
//! ```
//! use copy_registry::Registry;
//! use transport_core::{CopyRegistry, DType, Region, Tensor, block_on};
//!
//! let pool = Tensor::from_vec(&[3, 2], vec![0, 1, 10, 11, 20, 21])?;
//! let out = Tensor::zeros(DType::I32, &[2, 2])?;
//! let (src, dst) = (Region::source(pool.pages(0, [2, 0])?)?, Region::destination(&out)?);
//! block_on(Registry::new().copy(src, dst, Default::default()))?;
//! assert_eq!(out.to_vec::<i32>()?, [20, 21, 0, 1]);
//! # Ok::<(), transport_core::Error>(())
//! ```

mod copier;
mod host;
mod through_host;

use std::{collections::HashMap, fmt, sync::Arc};

use transport_core::{Code, CopyFunction, CopyRegistry, DeviceType, Error, Result};

pub use self::{copier::Copier, host::HostCopy};

/// Copy functions by (source, destination) device type. Hand it to a worker's builder.
#[derive(Clone)]
pub struct Registry(HashMap<(DeviceType, DeviceType), Arc<dyn CopyFunction>>);

impl Registry {
    /// A registry with [`HostCopy`] for CPU to CPU.
    pub fn new() -> Self {
        let mut registry = Self(HashMap::new());
        registry.replace(DeviceType::CPU, DeviceType::CPU, Arc::new(HostCopy));
        registry
    }

    /// Adds the function for an ordered pair of types.
    ///
    /// # Errors
    /// `AlreadyExists` if the pair has one.
    pub fn register(
        &mut self,
        src: DeviceType,
        dst: DeviceType,
        function: Arc<dyn CopyFunction>,
    ) -> Result<()> {
        if self.find(&src, &dst).is_some() {
            let error = Error::new(
                Code::AlreadyExists,
                format!("there is a copy function from {src} to {dst}"),
            );
            return Err(error.with_remedy("use `replace` to override it"));
        }
        self.replace(src, dst, function);
        Ok(())
    }

    /// Sets the function for an ordered pair of types, whether or not it has one.
    pub fn replace(&mut self, src: DeviceType, dst: DeviceType, function: Arc<dyn CopyFunction>) {
        self.0.insert((src, dst), function);
    }
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl CopyRegistry for Registry {
    fn find(&self, src: &DeviceType, dst: &DeviceType) -> Option<Arc<dyn CopyFunction>> {
        self.0.get(&(src.clone(), dst.clone())).cloned()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
