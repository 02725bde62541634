//! Regions as a plugin sees them.

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use transport_core::{Buffer, Region, Result};

use super::Instance;
use crate::abi::{
    TL_BUFFER_NIC_COMPATIBLE, TL_BUFFER_ON_HOST, TL_BUFFER_REGISTERED, TL_BUFFER_WRITABLE,
    tl_buffer, tl_bytes, tl_region, tl_run,
};

/// A region and its description, which stays where it is for as long as this lives.
pub(super) struct Lent {
    raw: Vec<tl_region>,
    _arrays: (Vec<tl_run>, Vec<tl_buffer>),
    _region: Region,
}

// SAFETY: the pointers lead into the vectors and the region, which move with it and never change.
unsafe impl Send for Lent {}

impl Lent {
    pub(super) fn new(region: Region, instance: &Arc<Instance>) -> Result<Self> {
        let (mut runs, mut buffers, mut positions) = (Vec::new(), Vec::new(), HashMap::new());
        let mut last = None::<(&Buffer, u64)>;
        for run in region.runs() {
            if !last.is_some_and(|(buffer, _)| buffer.ptr_eq(run.buffer)) {
                let described = describe(run.buffer, instance)?;
                let position = *positions.entry(described.id).or_insert_with(|| {
                    buffers.push(described);
                    buffers.len() as u64 - 1
                });
                last = Some((run.buffer, position));
            }
            runs.extend(last.map(|(_, buffer)| tl_run {
                address: run.address(),
                len: run.len as u64,
                buffer,
            }));
        }
        let raw = vec![tl_region {
            size: size_of::<tl_region>() as u32,
            writable: region.is_writable().into(),
            len: region.len() as u64,
            runs: runs.as_ptr(),
            run_count: runs.len() as u64,
            buffers: buffers.as_ptr(),
            buffer_count: buffers.len() as u64,
        }];
        Ok(Self { raw, _arrays: (runs, buffers), _region: region })
    }

    pub(super) fn raw(&self) -> *const tl_region {
        self.raw.as_ptr()
    }
}

/// Attached to a buffer that a plugin has seen, to tell it when that is freed.
struct Known {
    id: u64,
    instance: Weak<Instance>,
}

impl Drop for Known {
    fn drop(&mut self) {
        if let Some(instance) = self.instance.upgrade()
            && let Some(forget) = instance.table.forget
        {
            // SAFETY: the instance is alive.
            unsafe { forget(instance.context, self.id) };
        }
    }
}

/// The description borrows from `buffer`.
pub(super) fn describe(buffer: &Buffer, instance: &Arc<Instance>) -> Result<tl_buffer> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    // The weak reference keeps the instance's address from being reused as a slot.
    let known = buffer.attachment(Arc::as_ptr(instance).addr() as u64, || {
        Ok(Known {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            instance: Arc::downgrade(instance),
        })
    })?;
    let flags = [
        (buffer.device().is_host(), TL_BUFFER_ON_HOST),
        (buffer.is_nic_compatible(), TL_BUFFER_NIC_COMPATIBLE),
        (buffer.is_registered(), TL_BUFFER_REGISTERED),
        (buffer.is_writable(), TL_BUFFER_WRITABLE),
    ];
    Ok(tl_buffer {
        id: known.id,
        address: buffer.address(),
        len: buffer.len() as u64,
        device_type: tl_bytes::of(buffer.device().device_type().as_str().as_bytes()),
        ordinal: buffer.device().ordinal(),
        flags: flags.iter().map(|&(set, flag)| if set { flag } else { 0 }).sum(),
    })
}
