//! The plugin's side of [`export!`](crate::export!): an instance, and connecting.
//!
//! Every function here rests on the host keeping the contract in the header.

mod device;
mod link;

use std::{
    collections::HashMap,
    ffi::c_void,
    net::TcpStream,
    os::fd::FromRawFd,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use transport_core::{
    Buffer, Bundle, DeviceId, DeviceType, Error, Result, Settings, Value, async_trait,
    transport::{Handshake, Pairing, Terms, Transport, views_of_runs},
};

use self::device::HostDevice;
use crate::{
    abi::*,
    marshal::{answer, catching, checked, slice},
};

/// Makes the transport.
pub type Create = fn() -> Arc<dyn Transport>;

static CREATE: OnceLock<Create> = OnceLock::new();
static PLUGIN: tl_plugin = tl_plugin {
    size: size_of::<tl_plugin>() as u32,
    abi_version: TL_ABI_VERSION,
    init: Some(init),
    start: None,
    stop: Some(stop),
    destroy: Some(destroy),
    forget: Some(forget),
};

/// The body of `tensorlane_plugin`. A host of another version reads ours, and refuses it.
pub fn entry(create: Create) -> *const tl_plugin {
    CREATE.get_or_init(|| create);
    &raw const PLUGIN
}

struct Instance {
    transport: Arc<dyn Transport>,
    /// With the strings that it points to.
    table: (tl_transport, [String; 2]),
    /// For control and for bulk work, made at the first `connect`.
    runtimes: Mutex<Option<[Runtime; 2]>>,
    /// The host's allocations, kept so that the transport's attachments last as long as they do.
    buffers: Mutex<HashMap<u64, Buffer>>,
}

unsafe extern "C" fn init(filled: *mut tl_instance, error: *mut tl_text) -> tl_status {
    let body = || {
        let transport =
            CREATE.get().ok_or_else(|| Error::invalid("the entry point was not called"))?();
        let types = transport.device_types().into_iter().filter(|it| *it != DeviceType::CPU);
        let strings =
            [transport.name().to_owned(), Vec::from_iter(types.map(|it| it.to_string())).join(",")];
        let table = tl_transport {
            confidential: transport.is_confidential().into(),
            name: tl_bytes::of(strings[0].as_bytes()),
            device_types: tl_bytes::of(strings[1].as_bytes()),
            flags: if transport.is_costly_to_probe() { TL_TRANSPORT_COSTLY_PROBE } else { 0 },
            probe: Some(probe),
            reaches: Some(reaches),
            connect: Some(connect),
            ..link::FUNCTIONS
        };
        let (runtimes, buffers) = Default::default();
        let instance = Box::into_raw(Box::new(Instance {
            transport,
            table: (table, strings),
            runtimes,
            buffers,
        }));
        // SAFETY: `filled` is the host's to be written, and the instance lives until `destroy`.
        unsafe {
            ((*filled).context, (*filled).transport) =
                (instance.cast(), &raw const (*instance).table.0)
        };
        Ok(TL_OK)
    };
    // SAFETY: the host passes a buffer.
    unsafe { answer(error, body) }
}

/// # Safety
/// `context` must be from `init`, and not destroyed during `'a`.
unsafe fn instance<'a>(context: *mut c_void) -> &'a Instance {
    // SAFETY: the caller's promise.
    unsafe { &*context.cast() }
}

unsafe extern "C" fn stop(context: *mut c_void) {
    // SAFETY: the host passes a live context.
    let runtimes = unsafe { instance(context) }.runtimes.lock().take();
    runtimes.into_iter().flatten().for_each(Runtime::shutdown_background);
}

unsafe extern "C" fn destroy(context: *mut c_void) {
    // SAFETY: the context is the box from `init`, and is never used again.
    let instance = unsafe { Box::from_raw(context.cast::<Instance>()) };
    let _ = catching(|| drop(instance));
}

unsafe extern "C" fn forget(context: *mut c_void, id: u64) {
    // SAFETY: the host passes a live context.
    let buffer = unsafe { instance(context) }.buffers.lock().remove(&id);
    let _ = catching(|| drop(buffer));
}

unsafe extern "C" fn probe(context: *mut c_void, text: *mut tl_text) -> tl_status {
    // SAFETY: the host passes a live context and a buffer.
    unsafe {
        answer(text, || {
            instance(context)
                .transport
                .probe()
                .map(|found| text.write(tl_text::of(&found)))
                .map(|()| TL_OK)
        })
    }
}

unsafe extern "C" fn reaches(
    context: *mut c_void,
    device_type: tl_bytes,
    ordinal: u32,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: the host passes a live context, valid bytes and a buffer.
    unsafe {
        answer(error, || {
            let device = HostDevice(DeviceId::new(device_type.text().parse()?, ordinal));
            instance(context).transport.reaches(&device).map(|()| TL_OK)
        })
    }
}

unsafe extern "C" fn connect(
    context: *mut c_void,
    pairing: *const tl_pairing,
    link: *mut tl_link,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: the host passes a live context, which outlives its links, and valid pointers.
    unsafe { answer(error, || instance(context).connect(&*pairing, link).map(|()| TL_OK)) }
}

impl Instance {
    fn runtimes(&self, bulk_threads: usize) -> Result<[tokio::runtime::Handle; 2]> {
        let build = |threads| {
            let mut builder = Builder::new_multi_thread();
            let builder =
                builder.worker_threads(threads).thread_name("tensorlane-plug").event_interval(3);
            builder
                .enable_all()
                .build()
                .map_err(|cause| Error::io("cannot start the plugin's threads", cause))
        };
        let mut runtimes = self.runtimes.lock();
        let runtimes = match &mut *runtimes {
            Some(runtimes) => runtimes,
            none => none.insert([build(1)?, build(bulk_threads.max(1))?]),
        };
        Ok(runtimes.each_ref().map(|runtime| runtime.handle().clone()))
    }

    unsafe fn connect(&'static self, pairing: &tl_pairing, link: *mut tl_link) -> Result<()> {
        // SAFETY: the pairing is valid during this call.
        let [local, peer] =
            [pairing.local_address, pairing.peer_address].map(|it| unsafe { it.text() }.parse());
        let mut settings = Settings::default();
        settings.bulk_threads = pairing.bulk_threads as usize;
        settings.silence_limit = Duration::from_millis(pairing.silence_limit_ms);
        let (runtimes, limit) = (self.runtimes(settings.bulk_threads)?, settings.silence_limit);
        // As the host allows a costly transport.
        let limit =
            if self.transport.is_costly_to_probe() { limit.saturating_mul(3) } else { limit };
        let is_dialer = pairing.is_dialer != 0;
        let local_addr: std::net::SocketAddr = local.map_err(Error::protocol)?;
        let terms = Terms {
            is_dialer,
            local_addr,
            listening_port: if is_dialer { 0 } else { local_addr.port() },
            peer_addr: peer.map_err(Error::protocol)?,
            encrypt: pairing.encrypt != 0,
            bulk: runtimes[1].clone(),
            settings,
            copies: Arc::new(copy_registry::Registry::new()),
            devices: Vec::new(),
        };
        // SAFETY: the host's table is valid during this call.
        let mut through = ThroughHost(unsafe { &*pairing.host }, pairing);
        // The host cannot drop this future when it gives up, so it has a limit of its own.
        let connected = runtimes[0].block_on(async {
            tokio::time::timeout(
                limit,
                self.transport.connect(&mut Pairing::new(&mut through, terms)),
            )
            .await
        });
        let connected =
            connected.map_err(|_| Error::unavailable("it did not connect in time"))??;
        // SAFETY: `link` is the host's, for this call.
        unsafe { link::open(self, connected, runtimes, link) }
    }

    /// The host's allocation, as the same buffer each time.
    unsafe fn buffer(&self, it: &tl_buffer) -> Result<Buffer> {
        // SAFETY: the description is valid during this call.
        let device = DeviceId::new(unsafe { it.device_type.text() }.parse()?, it.ordinal);
        let writable = it.flags & TL_BUFFER_WRITABLE != 0;
        // SAFETY: a transport may keep a clone past `forget`, but a foreign buffer's bytes are reached
        // only through the regions that the host has lent.
        let wrap = || unsafe {
            Buffer::from_raw(it.address, it.len as usize, device, writable, ()).into_foreign()
        };
        let buffer = self.buffers.lock().entry(it.id).or_insert_with(wrap).clone();
        buffer.set_nic_compatible(it.flags & TL_BUFFER_NIC_COMPATIBLE != 0);
        if it.flags & TL_BUFFER_REGISTERED != 0 {
            buffer.mark_registered();
        }
        Ok(buffer)
    }

    /// The runs of the host's region, as a value.
    unsafe fn value(&self, region: &tl_region) -> Result<Value> {
        // SAFETY: the region's arrays are valid during this call.
        let (buffers, runs) = unsafe {
            (slice(region.buffers, region.buffer_count), slice(region.runs, region.run_count))
        };
        // SAFETY: as above.
        let buffers = buffers.iter().map(|it| unsafe { self.buffer(it) });
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let mut tensors = Vec::new();
        for alike in runs.chunk_by(|a, b| (a.buffer, a.len) == (b.buffer, b.len)) {
            let buffer = &buffers[alike[0].buffer as usize];
            let offsets =
                alike.iter().map(|run| run.address.addr().wrapping_sub(buffer.address().addr()));
            tensors.extend(views_of_runs(buffer, alike[0].len as usize, offsets)?);
        }
        Ok(Bundle::list(tensors).into())
    }
}

struct ThroughHost<'a>(&'a tl_host, &'a tl_pairing);

// SAFETY: it lives within the call of `connect`, and the host's functions take calls from any thread
// that do not overlap.
unsafe impl Send for ThroughHost<'_> {}
// SAFETY: as above; its methods also take `&mut self`.
unsafe impl Sync for ThroughHost<'_> {}

#[async_trait]
impl Handshake for ThroughHost<'_> {
    async fn exchange(&mut self, ours: &[u8]) -> Result<Vec<u8>> {
        let mut theirs = tl_bytes::EMPTY;
        // SAFETY: we are within `connect`, and copy the answer before the next call.
        unsafe {
            checked(|error| (self.0.exchange)(self.1, tl_bytes::of(ours), &raw mut theirs, error))
                .map(|()| theirs.get().to_vec())
        }
    }

    async fn sockets(&mut self, count: usize) -> Result<Vec<TcpStream>> {
        let asked = u32::try_from(count).map_err(|_| Error::invalid("too many sockets"))?;
        let mut sockets = vec![-1; count];
        // SAFETY: we are within `connect`, and on success own `count` new sockets.
        unsafe {
            checked(|error| (self.0.sockets)(self.1, asked, sockets.as_mut_ptr(), error))?;
            Ok(sockets.into_iter().map(|socket| TcpStream::from_raw_fd(socket)).collect())
        }
    }
}
