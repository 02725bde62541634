//! Loading a plugin, and its life cycle.
//!
//! Every call into a plugin rests on the promise made to [`Plugin::load`]: that the library keeps
//! the contract in the header.

mod connect;
mod port;
mod region;

use std::{
    ffi::c_void,
    mem::MaybeUninit,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use transport_core::{
    Code, CopyFunction, CopyOptions, DeviceType, Error, Region, Result, async_trait,
    transport::{Transport, trusted_variable},
};

use self::{connect::PluginTransport, region::Lent};
use crate::{
    abi::{TL_ABI_VERSION, tl_instance, tl_plugin, tl_region, tl_status, tl_text},
    marshal::{checked, slice},
};

type Entry = unsafe extern "C" fn(u32) -> *const tl_plugin;

/// What one instance of a plugin offers. The instance is deleted when all of this is gone.
#[non_exhaustive]
#[doc(hidden)]
pub struct Plugin {
    /// Its transport, if it has one.
    pub transport: Option<Arc<dyn Transport>>,
    /// Its copy functions.
    pub copies: Vec<PluginCopy>,
}

/// A plugin's copy function.
#[non_exhaustive]
#[doc(hidden)]
pub struct PluginCopy {
    /// The source's type.
    pub src: DeviceType,
    /// The destination's type.
    pub dst: DeviceType,
    /// Whether it asks to replace a function that the pair already has.
    pub replaces: bool,
    /// The function.
    pub function: Arc<dyn CopyFunction>,
}

impl Plugin {
    /// Loads the library at `path`, for good, and makes an instance of it. No search path is used.
    ///
    /// # Errors
    /// A missing file or symbol, another ABI version, a malformed table, or a failing `init`. The
    /// error names the plugin and the cause.
    ///
    /// # Safety
    /// This runs the library's code, which must keep the contract in `tensorlane_plugin.h`.
    pub unsafe fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // SAFETY: the caller's promise.
        unsafe { open(path).and_then(|entry| Self::from_entry(entry)) }
            .map_err(|error| error.context(format_args!("plugin {}", path.display())))
    }

    /// The paths in `TENSORLANE_PLUGINS`, unless the program runs with privileges that its user
    /// does not have.
    pub fn paths_from_environment() -> Vec<PathBuf> {
        let paths = trusted_variable("TENSORLANE_PLUGINS").unwrap_or_default();
        std::env::split_paths(&paths).filter(|path| !path.as_os_str().is_empty()).collect()
    }

    /// Makes an instance of a plugin that is linked into this program.
    ///
    /// # Errors
    /// As [`load`](Self::load).
    ///
    /// # Safety
    /// As [`load`](Self::load).
    pub unsafe fn from_entry(entry: unsafe extern "C" fn(u32) -> *const tl_plugin) -> Result<Self> {
        // SAFETY: the caller's promise.
        let table = unsafe { table_of(entry) }?;
        let init = table.init.ok_or_else(|| malformed("it has no `init`"))?;
        let mut filled = tl_instance {
            size: size_of::<tl_instance>() as u32,
            copy_count: 0,
            context: std::ptr::null_mut(),
            transport: std::ptr::null(),
            copies: std::ptr::null(),
        };
        // SAFETY: both pointers are valid for the call.
        checked(|error| unsafe { init(&raw mut filled, error) })
            .map_err(|error| error.context("its init failed"))?;
        let instance =
            Arc::new(Instance { table, context: filled.context, started: OnceLock::new() });
        // SAFETY: what `init` filled in is valid until the instance is deleted.
        let copies =
            unsafe { slice(filled.copies, filled.copy_count.into()) }.iter().map(|entry| {
                // SAFETY: as above.
                let [src, dst] = [entry.src, entry.dst].map(|name| unsafe { name.text() }.parse());
                let copy = entry.copy.ok_or_else(|| malformed("a copy function is null"))?;
                let (src, dst): (DeviceType, DeviceType) = (src?, dst?);
                let types = [src.clone(), dst.clone()];
                let function = Arc::new(Copier { instance: instance.clone(), types, copy });
                Ok(PluginCopy { src, dst, replaces: entry.replaces != 0, function })
            });
        let copies = copies.collect::<Result<_>>()?;
        let transport = match filled.transport.is_null() {
            true => None,
            false => {
                // SAFETY: as above.
                Some(Arc::new(unsafe { PluginTransport::new(instance, filled.transport) }?) as _)
            }
        };
        Ok(Self { transport, copies })
    }
}

fn malformed(why: impl Into<String>) -> Error {
    Error::new(Code::FailedPrecondition, why)
}

/// A copy of a table that starts with its size, which must cover the `required` bytes. The fields
/// that it lacks are zero.
///
/// # Safety
/// `table` must be valid for its size, and zero a valid value of each field.
unsafe fn sized<T>(table: *const T, required: usize, what: &str) -> Result<T> {
    // SAFETY: the caller's promise.
    let size = unsafe { table.cast::<u32>().read() } as usize;
    if size < required {
        return Err(malformed(format!("its {what} has a size of {size}, and not {required}")));
    }
    // No field is taken in part.
    let (mut copy, len) = (MaybeUninit::<T>::zeroed(), size.min(size_of::<T>()) / align_of::<T>());
    // SAFETY: the caller's promise.
    unsafe {
        copy.as_mut_ptr()
            .cast::<u8>()
            .copy_from_nonoverlapping(table.cast(), len * align_of::<T>());
        Ok(copy.assume_init())
    }
}

unsafe fn open(path: &Path) -> Result<Entry> {
    let path = path.canonicalize().map_err(|cause| Error::io("cannot find it", cause))?;
    // SAFETY: the promise made to `load`.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE) };
    let library = library.map_err(|cause| malformed(format!("cannot load it: {cause}")))?;
    // SAFETY: as above; the symbol has this type, and outlives the handle.
    let entry = unsafe { library.get::<Entry>(b"tensorlane_plugin") };
    entry
        .map(|entry| *entry)
        .map_err(|_| malformed("it does not export the symbol `tensorlane_plugin`"))
}

unsafe fn table_of(entry: Entry) -> Result<tl_plugin> {
    // SAFETY: the promise made to `load`.
    let table = unsafe { entry(TL_ABI_VERSION) };
    if table.is_null() {
        return Err(malformed(format!("it refuses plugin ABI version {TL_ABI_VERSION}")));
    }
    // SAFETY: in every version, the table starts with its size and its version.
    match unsafe { table.cast::<u32>().add(1).read() } {
        // SAFETY: the table is static.
        TL_ABI_VERSION => unsafe { sized(table, size_of::<tl_plugin>(), "tl_plugin") },
        other => Err(malformed(format!(
            "it is for plugin ABI version {other}, and this is {TL_ABI_VERSION}"
        ))
        .with_remedy("build it against this release's tensorlane_plugin.h")),
    }
}

struct Instance {
    table: tl_plugin,
    context: *mut c_void,
    started: OnceLock<Result<()>>,
}

// SAFETY: the header lets every function that takes the context run on any thread.
unsafe impl Send for Instance {}
// SAFETY: and several at once.
unsafe impl Sync for Instance {}

impl Instance {
    /// Call this on a thread that may block.
    fn start(&self) -> Result<()> {
        let start = || {
            self.table
                .start
                // SAFETY: the context is this instance's.
                .map_or(Ok(()), |start| checked(|error| unsafe { start(self.context, error) }))
        };
        self.started
            .get_or_init(|| start().map_err(|error| error.context("the plugin failed to start")))
            .clone()
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let stop = self.table.stop.filter(|_| self.started.get().is_some_and(Result::is_ok));
        // SAFETY: links and calls hold the instance, so none is left.
        [stop, self.table.destroy]
            .into_iter()
            .flatten()
            .for_each(|hook| unsafe { hook(self.context) });
    }
}

struct Copier {
    instance: Arc<Instance>,
    /// Of the source, and of the destination.
    types: [DeviceType; 2],
    copy: unsafe extern "C" fn(
        *mut c_void,
        *const tl_region,
        *const tl_region,
        u64,
        u32,
        *mut tl_text,
    ) -> tl_status,
}

#[async_trait]
impl CopyFunction for Copier {
    async fn copy(&self, src: Region, dst: Region, options: CopyOptions) -> Result<()> {
        // The plugin relies on all this, and any safe code can call here.
        let lies_on = |region: &Region, of: &DeviceType| {
            region
                .first_device()
                .is_none_or(|(it, len)| it.device_type() == of && len == region.len())
        };
        let [from, to] = &self.types;
        if src.len() != dst.len()
            || !dst.is_writable()
            || !lies_on(&src, from)
            || !lies_on(&dst, to)
        {
            return Err(Error::invalid(format!(
                "it copies from one {from} device to a destination of that length on one {to} device"
            )));
        }
        if src.is_empty() {
            return Ok(());
        }
        let (instance, copy) = (self.instance.clone(), self.copy);
        // The thread owns the regions, so dropping this future fences nothing early.
        let copied = tokio::task::spawn_blocking(move || {
            instance.start()?;
            let (src, dst) = (Lent::new(src, &instance)?, Lent::new(dst, &instance)?);
            let (stream, sync) = (options.stream_index as u64, options.sync_dst_compute.into());
            // SAFETY: both regions outlive the call.
            checked(|error| unsafe {
                copy(instance.context, src.raw(), dst.raw(), stream, sync, error)
            })
        });
        copied.await.map_err(|cause| Error::new(Code::Cancelled, cause.to_string()))?
    }
}
