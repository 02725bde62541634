//! Registering device memory, and remembering which ways of doing that a card refuses.

use std::{
    collections::HashMap,
    io,
    ops::Range,
    os::fd::AsFd,
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;
use transport_core::{Code, Device, DeviceId, Error, HandleKind, MemoryHandle, Result};

use crate::{registration::Need, verbs::MemoryRegion};

/// A card that has refused this many buffers of a device in one way, and taken none, is asked no
/// more. One alone may be memory of an odd kind.
const MAX_REFUSALS: u32 = 4;

/// By card, device, and whether it was by address: how registrations have gone.
#[derive(Default)]
pub(crate) struct History(Mutex<HashMap<(u64, DeviceId, bool), Record>>);

enum Record {
    Works,
    Refused(u32, Error),
}

/// A buffer's attachment for one card: why that will never take it.
#[derive(Default)]
struct Refusal(OnceLock<Error>);

impl History {
    /// Registers through a peer-memory module, or as a dma-buf.
    pub(crate) fn register(
        &self,
        need: &Need,
        addresses: Range<usize>,
        devices: &[Arc<dyn Device>],
    ) -> Result<MemoryRegion> {
        let buffer = &need.request.buffer;
        let device = devices.iter().find(|device| device.id() == *buffer.device());
        let device =
            device.ok_or_else(|| Error::invalid(format!("{} is unknown", buffer.device())))?;
        let refusal = buffer.attachment(need.card.id, || Ok(Refusal::default()))?;
        if let Some(why) = refusal.0.get() {
            return Err(why.clone());
        }
        // Only a registration by address can have windows.
        let mut kinds = [(HandleKind::DmaBuf, "as a dma-buf"), (HandleKind::Address, "by address")];
        kinds.rotate_left(need.access(true).windows.into());
        let [(one, this), (other, that)] = kinds;
        let register = |kind| self.register_as(kind, need, &addresses, &**device);
        register(one).or_else(|first| {
            register(other).map_err(|second| {
                let (name, causes) = (&need.card.nic.name, [first.message(), second.message()]);
                let why = format!(
                    "{name} takes it neither {this} ({}) nor {that} ({})",
                    causes[0], causes[1]
                );
                match [&first, &second].iter().any(|it| it.code() == Code::ResourceExhausted) {
                    // Evicting other registrations may make room, as in the device's PCI aperture.
                    true => Error::new(Code::ResourceExhausted, why),
                    false => {
                        refusal.0.get_or_init(|| Error::new(Code::FailedPrecondition, why)).clone()
                    }
                }
            })
        })
    }

    fn register_as(
        &self,
        kind: HandleKind,
        need: &Need,
        addresses: &Range<usize>,
        device: &dyn Device,
    ) -> Result<MemoryRegion> {
        let (nic, buffer, by_address) =
            (&need.card.nic, &need.request.buffer, kind == HandleKind::Address);
        let key = (need.card.id, buffer.device().clone(), by_address);
        // A pool is worth one attempt of its own.
        if let Some(Record::Refused(MAX_REFUSALS.., why)) = self.0.lock().get(&key)
            && !buffer.is_registered()
        {
            return Err(why.clone());
        }
        let access = need.access(by_address);
        let region = match device.exports(kind).and_then(|()| device.export(buffer, kind))? {
            MemoryHandle::DmaBuf(file, offset) => {
                let offset = offset + (addresses.start - buffer.address().addr()) as u64;
                MemoryRegion::of_dma_buf(nic, (file.as_fd(), offset), addresses.clone(), access)
            }
            MemoryHandle::Address(_) => MemoryRegion::new(nic, addresses.clone(), access),
            _ => Err(io::ErrorKind::Unsupported.into()),
        };
        let history = &mut *self.0.lock();
        let cause = match region {
            Ok(region) => {
                history.insert(key, Record::Works);
                return Ok(region);
            }
            Err(cause) => cause,
        };
        use libc::{EAGAIN, EBUSY, EINTR, ENOMEM, ENOSPC, EPROTONOSUPPORT};
        if matches!(cause.raw_os_error(), Some(EAGAIN | EBUSY | EINTR | ENOMEM | ENOSPC)) {
            return Err(Error::new(Code::ResourceExhausted, cause.to_string()));
        }
        let is_unsupported = cause.kind() == io::ErrorKind::Unsupported
            || cause.raw_os_error() == Some(EPROTONOSUPPORT);
        let why = Error::new(Code::FailedPrecondition, cause.to_string());
        if let Record::Refused(count, _) =
            history.entry(key).or_insert(Record::Refused(0, why.clone()))
        {
            *count = if is_unsupported { MAX_REFUSALS } else { count.saturating_add(1) };
        }
        Err(why)
    }
}
