//! The types of the C ABI. The header is generated from this file; `docs/plugins.md` is the guide.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

/// The version of this ABI. Within a version, fields are only ever added at the end of the structs
/// that start with their size.
pub const TL_ABI_VERSION: u32 = 1;

/// `TL_OK`, `TL_AGAIN`, or an error code from TensorFlow's set. Unknown codes count as errors.
pub type tl_status = i32;
/// Success.
pub const TL_OK: tl_status = 0;
/// Not finished; each function that may return it says what follows.
pub const TL_AGAIN: tl_status = -1;
/// The call or the memory is wrong.
pub const TL_INVALID_ARGUMENT: tl_status = 3;
/// Memory or another resource is short.
pub const TL_RESOURCE_EXHAUSTED: tl_status = 8;
/// The transport does not apply here, or between these two workers.
pub const TL_FAILED_PRECONDITION: tl_status = 9;
/// An invariant was broken.
pub const TL_INTERNAL: tl_status = 13;
/// The link is broken. The host closes it, connects again, and repeats what was lost.
pub const TL_UNAVAILABLE: tl_status = 14;

/// The size of a `tl_text`.
pub const TL_TEXT_SIZE: usize = 512;

/// The caller's buffer for a message, which ends at the first zero byte. Fill it on every error.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tl_text {
    /// UTF-8.
    pub text: [c_char; TL_TEXT_SIZE],
}

/// Borrowed bytes, or text with no terminator.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tl_bytes {
    /// May be null if `len` is zero.
    pub data: *const u8,
    /// How many.
    pub len: u64,
}

/// The buffer is in host memory, and may be dereferenced.
pub const TL_BUFFER_ON_HOST: u32 = 1;
/// It was allocated to be registered with a network card.
pub const TL_BUFFER_NIC_COMPATIBLE: u32 = 2;
/// The user registered it, so a registration is worth keeping until `forget`.
pub const TL_BUFFER_REGISTERED: u32 = 4;
/// A receive may write to it.
pub const TL_BUFFER_WRITABLE: u32 = 8;

/// One allocation. This struct never grows.
#[repr(C)]
pub struct tl_buffer {
    /// Never reused. Key registrations by this, and not by the address.
    pub id: u64,
    /// The first byte.
    pub address: *mut u8,
    /// The size.
    pub len: u64,
    /// Such as "CPU" or "GPU".
    pub device_type: tl_bytes,
    /// The number among devices of its type.
    pub ordinal: u32,
    /// `TL_BUFFER_*`.
    pub flags: u32,
}

/// One contiguous stretch of a region. This struct never grows.
#[repr(C)]
pub struct tl_run {
    /// The first byte.
    pub address: *mut u8,
    /// Never zero.
    pub len: u64,
    /// Its position among the region's `buffers`.
    pub buffer: u64,
}

/// The bytes of a transfer, in order. It and its arrays stay valid for as long as its memory does.
#[repr(C)]
pub struct tl_region {
    /// `sizeof(tl_region)`.
    pub size: u32,
    /// Nonzero for a destination. A source must never be written.
    pub writable: u32,
    /// The sum of the runs' lengths; never zero.
    pub len: u64,
    /// The scatter-gather list.
    pub runs: *const tl_run,
    /// How many runs: at most 65,536, except for a copy function.
    pub run_count: u64,
    /// The allocations that they lie in.
    pub buffers: *const tl_buffer,
    /// How many allocations.
    pub buffer_count: u64,
}

/// The authenticated, encrypted handshake with one peer. Valid during `connect`.
#[repr(C)]
pub struct tl_pairing {
    /// `sizeof(tl_pairing)`.
    pub size: u32,
    /// Nonzero on the side that dialled. Only the other side is known to be reachable.
    pub is_dialer: u32,
    /// Nonzero if nothing may cross a network in the clear.
    pub encrypt: u32,
    /// How many threads the worker uses for bulk data.
    pub bulk_threads: u32,
    /// How long the peer may be silent before it counts as lost.
    pub silence_limit_ms: u64,
    /// "IP:PORT" of this end. Bind anything that listens to this IP address, and no wider.
    pub local_address: tl_bytes,
    /// "IP:PORT" of the other end.
    pub peer_address: tl_bytes,
    /// The functions to call with this pairing.
    pub host: *const tl_host,
    /// The host's own.
    pub handle: *mut c_void,
}

/// What the host offers. Both functions block, and may be called only while `connect` runs, one at a
/// time. The two sides must make the same calls in the same order.
#[repr(C)]
pub struct tl_host {
    /// `sizeof(tl_host)`.
    pub size: u32,
    /// Sends up to 60,000 bytes that nobody else learns, and gives what the peer's matching call
    /// sent. Those stay valid until the next call.
    pub exchange: unsafe extern "C" fn(
        pairing: *const tl_pairing,
        ours: tl_bytes,
        theirs: *mut tl_bytes,
        error: *mut tl_text,
    ) -> tl_status,
    /// Opens `count` non-blocking TCP connections to the peer, tied to the handshake and in the same
    /// order on both sides. The plugin closes them.
    pub sockets: unsafe extern "C" fn(
        pairing: *const tl_pairing,
        count: u32,
        sockets: *mut c_int,
        error: *mut tl_text,
    ) -> tl_status,
}

/// The link has no bulk path: large values travel in frames.
pub const TL_BULK_NONE: u32 = 0;
/// The sender exposes, and the receiver transfers.
pub const TL_BULK_PULL: u32 = 1;
/// The receiver exposes, and the sender transfers.
pub const TL_BULK_PUSH: u32 = 2;

/// The two ends of a transfer must be memory of one device type, so the host stages any others.
pub const TL_LINK_ONE_TYPE: u32 = 1;
/// With `TL_BULK_PUSH`: a destination may be exposed long before its value is sent.
pub const TL_LINK_EXPOSES_AHEAD: u32 = 2;
/// The link has a `readable_fd`.
pub const TL_LINK_READABLE: u32 = 4;

/// What `connect` fills in. The host sets `size`, sets `event_fd` to -1, and zeroes the rest. An
/// older host's ends after `detail`, so write the later fields only if `size` covers them.
#[repr(C)]
pub struct tl_link {
    /// `sizeof(tl_link)`.
    pub size: u32,
    /// `TL_BULK_*`, the same on both sides.
    pub bulk: u32,
    /// Passed to every function on the link.
    pub handle: *mut c_void,
    /// The host calls `poll` each time this becomes readable anew. An epoll descriptor or an eventfd
    /// will do. The plugin closes it.
    pub event_fd: c_int,
    /// How the link works, in a few words for the route.
    pub detail: tl_text,
    /// The most runs that a region may have, or zero for 65,536. The host cuts others into parts.
    pub max_runs: u64,
    /// The most bytes that the host stages at a time, or zero for no limit of the plugin's.
    pub max_staged: u64,
    /// `TL_LINK_*`. The first two must be the same on both sides.
    pub flags: u32,
    /// Readable whenever `recv` with `spinning` has something to return, so that a caller can sleep
    /// on it. The plugin closes it.
    pub readable_fd: c_int,
}

/// A `send` or a `recv` that returned `TL_AGAIN` may now get further.
pub const TL_EVENT_FRAMES: u32 = 1;
/// A transfer or an `admit` has ended, or an exposed destination has all its bytes.
pub const TL_EVENT_DONE: u32 = 2;
/// As `TL_EVENT_DONE`, for a push whose source the kernel may read until the bytes have arrived.
pub const TL_EVENT_LENT: u32 = 3;
/// Nothing touches the memory of an operation for which `release` returned `TL_AGAIN`.
pub const TL_EVENT_RELEASED: u32 = 4;

/// The descriptor for an `expose` that returned `TL_AGAIN`. A failure comes as `TL_EVENT_DONE`.
pub const TL_EVENT_EXPOSED: u32 = 5;

/// Something that `poll` reports. This struct never grows, and unknown kinds are ignored.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct tl_event {
    /// `TL_EVENT_*`.
    pub kind: u32,
    /// For `TL_EVENT_DONE`: how it ended.
    pub status: tl_status,
    /// The operation.
    pub op: u64,
    /// The cause of an error, or the descriptor. Valid until the next call on the link.
    pub bytes: tl_bytes,
}

/// `probe` loads a large library or opens devices. The host then calls it only when it must, so
/// `connect` may come first, and gives `connect` more time.
pub const TL_TRANSPORT_COSTLY_PROBE: u64 = 1;

/// A transport. Every field after `release` may be zero.
///
/// Threads: `probe`, `reaches` and `connect` may run on any thread, and several at once. Calls on one
/// link come from any thread, and but for `register_buffer` never overlap, so a link needs no lock.
/// None of those may wait for the peer.
#[repr(C)]
pub struct tl_transport {
    /// `sizeof(tl_transport)`.
    pub size: u32,
    /// Nonzero if it honours `encrypt`, or crosses no network.
    pub confidential: u32,
    /// The name that users choose it by.
    pub name: tl_bytes,
    /// The device types, besides the host, whose memory its bulk path takes, with commas between.
    pub device_types: tl_bytes,
    /// Whether it can work on this host. `text` says what was found, or why not. May be null.
    pub probe: Option<unsafe extern "C" fn(context: *mut c_void, text: *mut tl_text) -> tl_status>,
    /// Makes a link to the peer, which is calling this at the same time. It has a thread to itself,
    /// and may block for a second or two.
    pub connect: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            pairing: *const tl_pairing,
            link: *mut tl_link,
            error: *mut tl_text,
        ) -> tl_status,
    >,
    /// Frees the link. When it returns, nothing touches the memory of any of its operations.
    pub close: Option<unsafe extern "C" fn(link: *mut c_void)>,
    /// Takes some bytes of `frames`, to arrive in order, and sets `*taken`. They may be cut and joined
    /// at will. `TL_AGAIN` if it can take none; `TL_EVENT_FRAMES` follows.
    pub send: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            frames: tl_bytes,
            taken: *mut u64,
            error: *mut tl_text,
        ) -> tl_status,
    >,
    /// Writes bytes that have arrived, and sets `*len`; to zero if the peer has closed. `TL_AGAIN` if
    /// there are none; `TL_EVENT_FRAMES` follows, but need not if `spinning` is nonzero.
    pub recv: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            buffer: *mut u8,
            capacity: u64,
            spinning: u32,
            len: *mut u64,
            error: *mut tl_text,
        ) -> tl_status,
    >,
    /// Makes progress for up to about a millisecond, writes up to `capacity` events, and sets
    /// `*count`. `TL_AGAIN` has it called again without waiting. On an error the link is closed.
    pub poll: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            events: *mut tl_event,
            capacity: u32,
            count: *mut u32,
            error: *mut tl_text,
        ) -> tl_status,
    >,
    /// No `TL_EVENT_FRAMES` is needed for `recv` until it is next called without `spinning`. May be
    /// null.
    pub disarm: Option<unsafe extern "C" fn(link: *mut c_void)>,
    /// Lets the peer read a source or write a destination, as operation `op`. `*descriptor` goes to
    /// the peer, and must stay valid until the next call on the link; or return `TL_AGAIN`, and give
    /// it in a `TL_EVENT_EXPOSED`. For a destination, `TL_EVENT_DONE` follows.
    /// On an error, the region must not be kept. Null with `TL_BULK_NONE`.
    pub expose: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            op: u64,
            region: *const tl_region,
            descriptor: *mut tl_bytes,
            error: *mut tl_text,
        ) -> tl_status,
    >,
    /// Starts to move all of `region` to or from what the peer exposed, `offset` bytes into that.
    /// The descriptor comes from the peer, so check it; it is valid during the call. `TL_EVENT_DONE`
    /// follows, or if `may_lend` is nonzero perhaps `TL_EVENT_LENT`. Otherwise as `expose`.
    pub transfer: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            op: u64,
            descriptor: tl_bytes,
            offset: u64,
            region: *const tl_region,
            may_lend: u32,
            error: *mut tl_text,
        ) -> tl_status,
    >,
    /// Ends an operation, and so cancels it if it is not done. It comes once for each that started.
    /// `TL_OK` says that nothing touches its memory any more. `TL_AGAIN` promises
    /// `TL_EVENT_RELEASED` soon, whatever the peer does. Null with `TL_BULK_NONE`.
    pub release: Option<unsafe extern "C" fn(link: *mut c_void, op: u64) -> tl_status>,
    /// `TL_TRANSPORT_*`.
    pub flags: u64,
    /// Whether the bulk path takes the memory of this device of the worker's, in place of
    /// `device_types`. An error says why not. It must not block.
    pub reaches: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            device_type: tl_bytes,
            ordinal: u32,
            error: *mut tl_text,
        ) -> tl_status,
    >,
    /// Writes how the link works now, in place of its `detail`.
    pub describe: Option<unsafe extern "C" fn(link: *mut c_void, detail: *mut tl_text)>,
    /// Prepares a buffer that will be used again and again, without touching its bytes. It may
    /// block, and may overlap any call on the link but `close`.
    pub register_buffer: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            buffer: *const tl_buffer,
            error: *mut tl_text,
        ) -> tl_status,
    >,
    /// Starts to decide, as operation `op`, whether the link takes `region` as it is; or with a
    /// `descriptor`, whether it can move bytes between `region` and that device memory of the peer's.
    /// It must not touch the region's bytes, and `max_runs` does not apply. `TL_EVENT_DONE` follows.
    /// On any error, that memory is staged. Otherwise as `transfer`.
    pub admit: Option<
        unsafe extern "C" fn(
            link: *mut c_void,
            op: u64,
            descriptor: *const tl_bytes,
            region: *const tl_region,
            error: *mut tl_text,
        ) -> tl_status,
    >,
    /// The peer says that it has read all of the source that `op` exposed. An error says that the
    /// memory was not reachable throughout, so that the value does not count as delivered.
    pub pulled:
        Option<unsafe extern "C" fn(link: *mut c_void, op: u64, error: *mut tl_text) -> tl_status>,
    /// A send has failed, and its caller is about to get the source back. Returns once nothing that
    /// a `TL_EVENT_LENT` stood for can still be sent: wait for it to leave, or else break the link.
    /// It may block for a moment, and may overlap any call on the link but `close`.
    pub recall: Option<unsafe extern "C" fn(link: *mut c_void)>,
}

/// A local copy between two device types. This struct never grows.
#[repr(C)]
pub struct tl_copy_function {
    /// The source's type.
    pub src: tl_bytes,
    /// The destination's type.
    pub dst: tl_bytes,
    /// Nonzero to replace the worker's function for this pair. Otherwise having one is an error.
    pub replaces: u32,
    /// Copies `src` to `dst`, which have one length, and returns once the bytes are visible. It has
    /// a thread to itself and may block; several may run at once.
    pub copy: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            src: *const tl_region,
            dst: *const tl_region,
            stream_index: u64,
            sync_dst_compute: u32,
            error: *mut tl_text,
        ) -> tl_status,
    >,
}

/// What `init` fills in. The host zeroes it first, but for `size`. All that it points to must stay
/// valid until `destroy`.
#[repr(C)]
pub struct tl_instance {
    /// `sizeof(tl_instance)`.
    pub size: u32,
    /// How many copy functions.
    pub copy_count: u32,
    /// Passed to the hooks, to `probe` and `connect`, and to the copy functions.
    pub context: *mut c_void,
    /// May be null.
    pub transport: *const tl_transport,
    /// May be null if there are none.
    pub copies: *const tl_copy_function,
}

/// A plugin. Each worker that loads it gets an instance of its own. Hooks run on any thread, and all
/// but `init` may be null.
#[repr(C)]
pub struct tl_plugin {
    /// `sizeof(tl_plugin)`.
    pub size: u32,
    /// `TL_ABI_VERSION`. The host refuses another, and reads no further.
    pub abi_version: u32,
    /// Makes an instance. On an error it frees what it made, and no other hook is called.
    pub init:
        Option<unsafe extern "C" fn(instance: *mut tl_instance, error: *mut tl_text) -> tl_status>,
    /// Comes once, before the first `connect` or copy. Threads that it starts have SIGPIPE blocked.
    pub start: Option<unsafe extern "C" fn(context: *mut c_void, error: *mut tl_text) -> tl_status>,
    /// Comes after the last `close`, if `start` succeeded.
    pub stop: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// Deletes the instance. The library itself is never unloaded.
    pub destroy: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// The buffer with this id is about to be freed. It may overlap any call but `destroy`.
    pub forget: Option<unsafe extern "C" fn(context: *mut c_void, buffer: u64)>,
}
