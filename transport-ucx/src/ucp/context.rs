//! A UCP context: devices opened with one configuration. It has no sockets; its workers do.

use std::{ffi::CString, ptr};

use transport_core::{DeviceType, Error, Result};
use ucx_sys as sys;

use super::{
    Library, Resource,
    library::{OLDEST, unless_exiting},
    log, memory, printed,
};

pub(crate) struct Context {
    pub(super) library: &'static Library,
    pub(super) handle: sys::ucp_context_h,
    /// The datatype of [`Memory::packed`](super::Memory::packed).
    pub(super) packed: Option<sys::ucp_datatype_t>,
}

// SAFETY: it is created with `mt_workers_shared`, which has UCX lock it.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// With the user's `UCX_*` variables, and over them `options`, named without that prefix.
    /// Releases differ in what they call one, so each has several names, of which one must do.
    /// `defaults` come first, and are left out where this release has no such setting.
    pub(crate) fn new(
        library: &'static Library,
        [defaults, options]: [&[(&[&str], String)]; 2],
    ) -> Result<Self> {
        let (ucp, mut config, mut handle) = (&library.ucp, ptr::null_mut(), ptr::null_mut());
        // SAFETY: null stands for the default prefix and file.
        library.call("read its settings", || unsafe {
            ucp.ucp_config_read(ptr::null(), ptr::null(), &mut config)
        })?;
        let set = |name: &str, value: &str| {
            let doing = format!("set {name} to {value:?}");
            let [Ok(name), Ok(value)] = [name, value].map(CString::new) else {
                return Err(Error::invalid(format!("UCX cannot {doing}")));
            };
            // SAFETY: the configuration is live, and UCX copies both strings.
            library.call(&doing, || unsafe {
                ucp.ucp_config_modify(config, name.as_ptr(), value.as_ptr())
            })
        };
        let modify = |(names, value): &(&[&str], String)| {
            names.iter().map(|name| set(name, value)).reduce(Result::or).unwrap_or(Ok(()))
        };
        // No tag is ever sent. But only for a user of tags does UCX leave out the lanes that have no
        // events, such as EFA's `srd`, on which a sleeping worker would never be woken.
        let features = sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP | sys::UCP_FEATURE_TAG;
        let parameters = sys::ucp_params_t {
            field_mask: (sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED)
                .into(),
            features: features.into(),
            mt_workers_shared: 1,
            ..Default::default()
        };
        defaults.iter().for_each(|default| drop(modify(default)));
        let started = options.iter().try_for_each(modify).and_then(|()| {
            // SAFETY: the mask names the fields that are set.
            library.call("start", || unsafe {
                ucp.ucp_init_version(OLDEST[0], OLDEST[1], &parameters, config, &mut handle)
            })
        });
        // SAFETY: a context keeps a copy.
        unless_exiting(|| unsafe { ucp.ucp_config_release(config) });
        started?;
        let mut context = Self { library, handle, packed: None };
        let mut packed = 0;
        // SAFETY: the table is complete and static.
        library.call("create a datatype", || unsafe {
            ucp.ucp_dt_create_generic(&memory::PACKING, ptr::null_mut(), &mut packed)
        })?;
        context.packed = Some(packed);
        Ok(context)
    }

    /// Whether every rendezvous needs a memory handle of ours. When an endpoint fails, these
    /// releases invalidate a handle of their own in the registration cache, and crash if that is off.
    pub(crate) fn needs_handles(&self) -> bool {
        ([1, 16, 0]..[1, 22, 0]).contains(&self.library.version)
    }

    pub(crate) fn resources(&self) -> Result<Vec<Resource>> {
        // SAFETY: the context and the stream are live.
        let text =
            printed(|to| unsafe { self.library.ucp.ucp_context_print_info(self.handle, to) })?;
        Ok(text.lines().filter_map(Resource::parse_listed).collect())
    }

    /// The accelerators whose memory this build of UCX takes, on this host and with these settings.
    pub(crate) fn device_types(&self) -> Result<Vec<DeviceType>> {
        let mut attributes = sys::ucp_context_attr_t {
            field_mask: sys::UCP_ATTR_FIELD_MEMORY_TYPES.into(),
            ..Default::default()
        };
        // SAFETY: it fills the field that the mask names.
        self.library.call("list its memory types", || unsafe {
            self.library.ucp.ucp_context_query(self.handle, &mut attributes)
        })?;
        Ok(memory::device_types(attributes.memory_types))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let ucp = &self.library.ucp;
        // SAFETY: its workers, their requests and its memory handles each held an `Arc`, so they are gone.
        let clean_up = || unsafe {
            self.packed.into_iter().for_each(|packed| ucp.ucp_dt_destroy(packed));
            ucp.ucp_cleanup(self.handle);
        };
        unless_exiting(|| log::quietly(clean_up));
    }
}
