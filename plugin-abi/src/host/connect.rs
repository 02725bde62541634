//! A plugin's transport. Its `connect` blocks on a thread of its own, and asks for each step of the
//! handshake from the task that has the pairing.

use std::{ffi::c_int, mem::offset_of, net::TcpStream, os::fd::IntoRawFd, sync::Arc};

use tokio::sync::{mpsc, oneshot};
use transport_core::{
    Code, Device, DeviceId, DeviceType, Error, Result, async_trait,
    transport::{Link, Pairing, Transport},
};

use super::{Instance, malformed, port::Port, sized};
use crate::{
    abi::{
        TL_OK, TL_TRANSPORT_COSTLY_PROBE, tl_bytes, tl_host, tl_link, tl_pairing, tl_status,
        tl_text, tl_transport,
    },
    marshal::{answer, checked, to_error},
};

static HOST: tl_host = tl_host { size: size_of::<tl_host>() as u32, exchange, sockets };

/// A transport's table, and the instance that keeps it valid.
#[derive(Clone)]
pub(super) struct Functions {
    pub(super) instance: Arc<Instance>,
    table: Arc<Table>,
    device_types: Arc<[DeviceType]>,
}

struct Table(tl_transport);

// SAFETY: the table never changes, nor does the text that it points to.
unsafe impl Send for Table {}
// SAFETY: as above.
unsafe impl Sync for Table {}

impl std::ops::Deref for Functions {
    type Target = tl_transport;

    fn deref(&self) -> &tl_transport {
        &self.table.0
    }
}

impl Functions {
    /// Whether the bulk path takes the memory of `device`.
    pub(super) fn check_reach(&self, device: &DeviceId) -> Result<()> {
        let (device_type, context) = (device.device_type(), self.instance.context);
        let name = tl_bytes::of(device_type.as_str().as_bytes());
        match self.reaches {
            Some(reaches) => {
                // SAFETY: the context is the instance's, and the name outlives the call.
                checked(|error| unsafe { reaches(context, name, device.ordinal(), error) })
            }
            None if self.device_types.contains(device_type) => Ok(()),
            None => {
                let why = format!("it cannot reach {device_type} memory");
                Err(Error::new(Code::FailedPrecondition, why))
            }
        }
    }
}

pub(super) struct PluginTransport {
    functions: Functions,
    name: String,
}

impl PluginTransport {
    /// # Safety
    /// `table` must be the instance's.
    pub(super) unsafe fn new(instance: Arc<Instance>, table: *const tl_transport) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (it, name, types) = unsafe {
            let it = sized(table, offset_of!(tl_transport, flags), "tl_transport")?;
            let (name, types) = (it.name.text(), it.device_types.text());
            (it, name, types)
        };
        let required = [
            ("name", !name.is_empty()),
            ("connect", it.connect.is_some()),
            ("close", it.close.is_some()),
            ("send", it.send.is_some()),
            ("recv", it.recv.is_some()),
            ("poll", it.poll.is_some()),
        ];
        if let Some((field, _)) = required.iter().find(|(_, present)| !present) {
            return Err(malformed(format!("its transport has no `{field}`")));
        }
        let types = types.split(',').filter(|name| !name.is_empty()).map(str::parse);
        let device_types = [Ok(DeviceType::CPU)].into_iter().chain(types).collect::<Result<_>>()?;
        Ok(Self {
            functions: Functions { instance, table: Arc::new(Table(it)), device_types },
            name,
        })
    }
}

#[async_trait]
impl Transport for PluginTransport {
    fn name(&self) -> &str {
        &self.name
    }

    fn probe(&self) -> Result<String> {
        let mut text = tl_text::EMPTY;
        match self
            .functions
            .probe
            // SAFETY: the context is the instance's, and `text` is ours.
            .map_or(TL_OK, |probe| unsafe { probe(self.functions.instance.context, &raw mut text) })
        {
            TL_OK => Ok(text.read()),
            status => Err(to_error(status, text.read())),
        }
    }

    fn device_types(&self) -> Vec<DeviceType> {
        self.functions.device_types.to_vec()
    }

    fn is_costly_to_probe(&self) -> bool {
        self.functions.flags & TL_TRANSPORT_COSTLY_PROBE != 0
    }

    fn reaches(&self, device: &dyn Device) -> Result<()> {
        self.functions.check_reach(&device.id())
    }

    fn is_confidential(&self) -> bool {
        self.functions.confidential != 0
    }

    async fn connect(&self, pairing: &mut Pairing<'_>) -> Result<Arc<dyn Link>> {
        let (functions, (requests, mut asked)) =
            (self.functions.clone(), mpsc::unbounded_channel());
        let [local, peer] =
            [pairing.local_addr(), pairing.peer_addr()].map(|address| address.to_string());
        let (is_dialer, encrypt, settings) =
            (pairing.is_dialer(), pairing.encrypt(), pairing.settings().clone());
        let bulk = pairing.bulk_runtime().clone();
        // If this future is dropped, the plugin's next request fails, and a late link is closed.
        let connecting = tokio::task::spawn_blocking(move || {
            functions.instance.start()?;
            let mut asker = Asker { requests, received: Vec::new() };
            let pairing = tl_pairing {
                size: size_of::<tl_pairing>() as u32,
                is_dialer: is_dialer.into(),
                encrypt: encrypt.into(),
                bulk_threads: settings.bulk_threads as u32,
                silence_limit_ms: settings.silence_limit.as_millis() as u64,
                local_address: tl_bytes::of(local.as_bytes()),
                peer_address: tl_bytes::of(peer.as_bytes()),
                host: &raw const HOST,
                handle: (&raw mut asker).cast(),
            };
            let mut link = tl_link::EMPTY;
            let connect =
                functions.connect.ok_or_else(|| malformed("its transport has no `connect`"))?;
            // SAFETY: everything passed outlives the call.
            checked(|error| unsafe {
                connect(functions.instance.context, &raw const pairing, &raw mut link, error)
            })?;
            let _context = bulk.enter();
            // SAFETY: `connect` has just made this link.
            unsafe { Port::open(functions, &link) }
        });
        while let Some(request) = asked.recv().await {
            match request {
                Request::Exchange(ours, reply) => _ = reply.send(pairing.exchange(&ours).await),
                Request::Sockets(count, reply) => _ = reply.send(pairing.sockets(count).await),
            }
        }
        connecting.await.map_err(|cause| Error::unavailable(cause.to_string()))?
    }
}

enum Request {
    Exchange(Vec<u8>, oneshot::Sender<Result<Vec<u8>>>),
    Sockets(usize, oneshot::Sender<Result<Vec<TcpStream>>>),
}

struct Asker {
    requests: mpsc::UnboundedSender<Request>,
    received: Vec<u8>,
}

impl Asker {
    fn ask<T>(&self, request: impl FnOnce(oneshot::Sender<Result<T>>) -> Request) -> Result<T> {
        let (reply, replied) = oneshot::channel();
        let _ = self.requests.send(request(reply));
        transport_core::block_on(replied)
            .map_err(|_| Error::unavailable("the handshake is over"))?
    }
}

unsafe extern "C" fn exchange(
    pairing: *const tl_pairing,
    ours: tl_bytes,
    theirs: *mut tl_bytes,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: the plugin passes the pairing that it was given, one call at a time, and valid pointers.
    unsafe {
        answer(error, || {
            let (asker, ours) = (&mut *(*pairing).handle.cast::<Asker>(), ours.get().to_vec());
            asker.received = asker.ask(|reply| Request::Exchange(ours, reply))?;
            theirs.write(tl_bytes::of(&asker.received));
            Ok(TL_OK)
        })
    }
}

unsafe extern "C" fn sockets(
    pairing: *const tl_pairing,
    count: u32,
    sockets: *mut c_int,
    error: *mut tl_text,
) -> tl_status {
    // SAFETY: as in `exchange`; `sockets` has room for `count`.
    unsafe {
        answer(error, || {
            let opened = (*(*pairing).handle.cast::<Asker>())
                .ask(|reply| Request::Sockets(count as usize, reply))?;
            (0..count as usize)
                .zip(opened)
                .for_each(|(at, socket)| sockets.add(at).write(socket.into_raw_fd()));
            Ok(TL_OK)
        })
    }
}
