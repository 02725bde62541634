/* The tensorlane plugin ABI. Generated from plugin-abi/src/abi.rs; do not edit. Apache-2.0. */

#ifndef TENSORLANE_PLUGIN_H
#define TENSORLANE_PLUGIN_H

#include <stdint.h>

struct tl_pairing;

// The version of this ABI. Within a version, fields are only ever added at the end of the structs
// that start with their size.
#define TL_ABI_VERSION 1

// The size of a `tl_text`.
#define TL_TEXT_SIZE 512

// The buffer is in host memory, and may be dereferenced.
#define TL_BUFFER_ON_HOST 1

// It was allocated to be registered with a network card.
#define TL_BUFFER_NIC_COMPATIBLE 2

// The user registered it, so a registration is worth keeping until `forget`.
#define TL_BUFFER_REGISTERED 4

// A receive may write to it.
#define TL_BUFFER_WRITABLE 8

// The link has no bulk path: large values travel in frames.
#define TL_BULK_NONE 0

// The sender exposes, and the receiver transfers.
#define TL_BULK_PULL 1

// The receiver exposes, and the sender transfers.
#define TL_BULK_PUSH 2

// The two ends of a transfer must be memory of one device type, so the host stages any others.
#define TL_LINK_ONE_TYPE 1

// With `TL_BULK_PUSH`: a destination may be exposed long before its value is sent.
#define TL_LINK_EXPOSES_AHEAD 2

// The link has a `readable_fd`.
#define TL_LINK_READABLE 4

// A `send` or a `recv` that returned `TL_AGAIN` may now get further.
#define TL_EVENT_FRAMES 1

// A transfer or an `admit` has ended, or an exposed destination has all its bytes.
#define TL_EVENT_DONE 2

// As `TL_EVENT_DONE`, for a push whose source the kernel may read until the bytes have arrived.
#define TL_EVENT_LENT 3

// Nothing touches the memory of an operation for which `release` returned `TL_AGAIN`.
#define TL_EVENT_RELEASED 4

// The descriptor for an `expose` that returned `TL_AGAIN`. A failure comes as `TL_EVENT_DONE`.
#define TL_EVENT_EXPOSED 5

// `probe` loads a large library or opens devices. The host then calls it only when it must, so
// `connect` may come first, and gives `connect` more time.
#define TL_TRANSPORT_COSTLY_PROBE 1

// `TL_OK`, `TL_AGAIN`, or an error code from TensorFlow's set. Unknown codes count as errors.
typedef int32_t tl_status;

// Borrowed bytes, or text with no terminator.
typedef struct tl_bytes {
  // May be null if `len` is zero.
  const uint8_t *data;
  // How many.
  uint64_t len;
} tl_bytes;

// The caller's buffer for a message, which ends at the first zero byte. Fill it on every error.
typedef struct tl_text {
  // UTF-8.
  char text[TL_TEXT_SIZE];
} tl_text;

// What the host offers. Both functions block, and may be called only while `connect` runs, one at a
// time. The two sides must make the same calls in the same order.
typedef struct tl_host {
  // `sizeof(tl_host)`.
  uint32_t size;
  // Sends up to 60,000 bytes that nobody else learns, and gives what the peer's matching call
  // sent. Those stay valid until the next call.
  tl_status (*exchange)(const struct tl_pairing *pairing,
                        struct tl_bytes ours,
                        struct tl_bytes *theirs,
                        struct tl_text *error);
  // Opens `count` non-blocking TCP connections to the peer, tied to the handshake and in the same
  // order on both sides. The plugin closes them.
  tl_status (*sockets)(const struct tl_pairing *pairing,
                       uint32_t count,
                       int *sockets,
                       struct tl_text *error);
} tl_host;

// The authenticated, encrypted handshake with one peer. Valid during `connect`.
typedef struct tl_pairing {
  // `sizeof(tl_pairing)`.
  uint32_t size;
  // Nonzero on the side that dialled. Only the other side is known to be reachable.
  uint32_t is_dialer;
  // Nonzero if nothing may cross a network in the clear.
  uint32_t encrypt;
  // How many threads the worker uses for bulk data.
  uint32_t bulk_threads;
  // How long the peer may be silent before it counts as lost.
  uint64_t silence_limit_ms;
  // "IP:PORT" of this end. Bind anything that listens to this IP address, and no wider.
  struct tl_bytes local_address;
  // "IP:PORT" of the other end.
  struct tl_bytes peer_address;
  // The functions to call with this pairing.
  const struct tl_host *host;
  // The host's own.
  void *handle;
} tl_pairing;

// What `connect` fills in. The host sets `size`, sets `event_fd` to -1, and zeroes the rest. An
// older host's ends after `detail`, so write the later fields only if `size` covers them.
typedef struct tl_link {
  // `sizeof(tl_link)`.
  uint32_t size;
  // `TL_BULK_*`, the same on both sides.
  uint32_t bulk;
  // Passed to every function on the link.
  void *handle;
  // The host calls `poll` each time this becomes readable anew. An epoll descriptor or an eventfd
  // will do. The plugin closes it.
  int event_fd;
  // How the link works, in a few words for the route.
  struct tl_text detail;
  // The most runs that a region may have, or zero for 65,536. The host cuts others into parts.
  uint64_t max_runs;
  // The most bytes that the host stages at a time, or zero for no limit of the plugin's.
  uint64_t max_staged;
  // `TL_LINK_*`. The first two must be the same on both sides.
  uint32_t flags;
  // Readable whenever `recv` with `spinning` has something to return, so that a caller can sleep
  // on it. The plugin closes it.
  int readable_fd;
} tl_link;

// Something that `poll` reports. This struct never grows, and unknown kinds are ignored.
typedef struct tl_event {
  // `TL_EVENT_*`.
  uint32_t kind;
  // For `TL_EVENT_DONE`: how it ended.
  tl_status status;
  // The operation.
  uint64_t op;
  // The cause of an error, or the descriptor. Valid until the next call on the link.
  struct tl_bytes bytes;
} tl_event;

// One contiguous stretch of a region. This struct never grows.
typedef struct tl_run {
  // The first byte.
  uint8_t *address;
  // Never zero.
  uint64_t len;
  // Its position among the region's `buffers`.
  uint64_t buffer;
} tl_run;

// One allocation. This struct never grows.
typedef struct tl_buffer {
  // Never reused. Key registrations by this, and not by the address.
  uint64_t id;
  // The first byte.
  uint8_t *address;
  // The size.
  uint64_t len;
  // Such as "CPU" or "GPU".
  struct tl_bytes device_type;
  // The number among devices of its type.
  uint32_t ordinal;
  // `TL_BUFFER_*`.
  uint32_t flags;
} tl_buffer;

// The bytes of a transfer, in order. It and its arrays stay valid for as long as its memory does.
typedef struct tl_region {
  // `sizeof(tl_region)`.
  uint32_t size;
  // Nonzero for a destination. A source must never be written.
  uint32_t writable;
  // The sum of the runs' lengths; never zero.
  uint64_t len;
  // The scatter-gather list.
  const struct tl_run *runs;
  // How many runs: at most 65,536, except for a copy function.
  uint64_t run_count;
  // The allocations that they lie in.
  const struct tl_buffer *buffers;
  // How many allocations.
  uint64_t buffer_count;
} tl_region;

// A transport. Every field after `release` may be zero.
//
// Threads: `probe`, `reaches` and `connect` may run on any thread, and several at once. Calls on one
// link come from any thread, and but for `register_buffer` never overlap, so a link needs no lock.
// None of those may wait for the peer.
typedef struct tl_transport {
  // `sizeof(tl_transport)`.
  uint32_t size;
  // Nonzero if it honours `encrypt`, or crosses no network.
  uint32_t confidential;
  // The name that users choose it by.
  struct tl_bytes name;
  // The device types, besides the host, whose memory its bulk path takes, with commas between.
  struct tl_bytes device_types;
  // Whether it can work on this host. `text` says what was found, or why not. May be null.
  tl_status (*probe)(void *context, struct tl_text *text);
  // Makes a link to the peer, which is calling this at the same time. It has a thread to itself,
  // and may block for a second or two.
  tl_status (*connect)(void *context,
                       const struct tl_pairing *pairing,
                       struct tl_link *link,
                       struct tl_text *error);
  // Frees the link. When it returns, nothing touches the memory of any of its operations.
  void (*close)(void *link);
  // Takes some bytes of `frames`, to arrive in order, and sets `*taken`. They may be cut and joined
  // at will. `TL_AGAIN` if it can take none; `TL_EVENT_FRAMES` follows.
  tl_status (*send)(void *link, struct tl_bytes frames, uint64_t *taken, struct tl_text *error);
  // Writes bytes that have arrived, and sets `*len`; to zero if the peer has closed. `TL_AGAIN` if
  // there are none; `TL_EVENT_FRAMES` follows, but need not if `spinning` is nonzero.
  tl_status (*recv)(void *link,
                    uint8_t *buffer,
                    uint64_t capacity,
                    uint32_t spinning,
                    uint64_t *len,
                    struct tl_text *error);
  // Makes progress for up to about a millisecond, writes up to `capacity` events, and sets
  // `*count`. `TL_AGAIN` has it called again without waiting. On an error the link is closed.
  tl_status (*poll)(void *link,
                    struct tl_event *events,
                    uint32_t capacity,
                    uint32_t *count,
                    struct tl_text *error);
  // No `TL_EVENT_FRAMES` is needed for `recv` until it is next called without `spinning`. May be
  // null.
  void (*disarm)(void *link);
  // Lets the peer read a source or write a destination, as operation `op`. `*descriptor` goes to
  // the peer, and must stay valid until the next call on the link; or return `TL_AGAIN`, and give
  // it in a `TL_EVENT_EXPOSED`. For a destination, `TL_EVENT_DONE` follows.
  // On an error, the region must not be kept. Null with `TL_BULK_NONE`.
  tl_status (*expose)(void *link,
                      uint64_t op,
                      const struct tl_region *region,
                      struct tl_bytes *descriptor,
                      struct tl_text *error);
  // Starts to move all of `region` to or from what the peer exposed, `offset` bytes into that.
  // The descriptor comes from the peer, so check it; it is valid during the call. `TL_EVENT_DONE`
  // follows, or if `may_lend` is nonzero perhaps `TL_EVENT_LENT`. Otherwise as `expose`.
  tl_status (*transfer)(void *link,
                        uint64_t op,
                        struct tl_bytes descriptor,
                        uint64_t offset,
                        const struct tl_region *region,
                        uint32_t may_lend,
                        struct tl_text *error);
  // Ends an operation, and so cancels it if it is not done. It comes once for each that started.
  // `TL_OK` says that nothing touches its memory any more. `TL_AGAIN` promises
  // `TL_EVENT_RELEASED` soon, whatever the peer does. Null with `TL_BULK_NONE`.
  tl_status (*release)(void *link, uint64_t op);
  // `TL_TRANSPORT_*`.
  uint64_t flags;
  // Whether the bulk path takes the memory of this device of the worker's, in place of
  // `device_types`. An error says why not. It must not block.
  tl_status (*reaches)(void *context,
                       struct tl_bytes device_type,
                       uint32_t ordinal,
                       struct tl_text *error);
  // Writes how the link works now, in place of its `detail`.
  void (*describe)(void *link, struct tl_text *detail);
  // Prepares a buffer that will be used again and again, without touching its bytes. It may
  // block, and may overlap any call on the link but `close`.
  tl_status (*register_buffer)(void *link, const struct tl_buffer *buffer, struct tl_text *error);
  // Starts to decide, as operation `op`, whether the link takes `region` as it is; or with a
  // `descriptor`, whether it can move bytes between `region` and that device memory of the peer's.
  // It must not touch the region's bytes, and `max_runs` does not apply. `TL_EVENT_DONE` follows.
  // On any error, that memory is staged. Otherwise as `transfer`.
  tl_status (*admit)(void *link,
                     uint64_t op,
                     const struct tl_bytes *descriptor,
                     const struct tl_region *region,
                     struct tl_text *error);
  // The peer says that it has read all of the source that `op` exposed. An error says that the
  // memory was not reachable throughout, so that the value does not count as delivered.
  tl_status (*pulled)(void *link, uint64_t op, struct tl_text *error);
  // A send has failed, and its caller is about to get the source back. Returns once nothing that
  // a `TL_EVENT_LENT` stood for can still be sent: wait for it to leave, or else break the link.
  // It may block for a moment, and may overlap any call on the link but `close`.
  void (*recall)(void *link);
} tl_transport;

// A local copy between two device types. This struct never grows.
typedef struct tl_copy_function {
  // The source's type.
  struct tl_bytes src;
  // The destination's type.
  struct tl_bytes dst;
  // Nonzero to replace the worker's function for this pair. Otherwise having one is an error.
  uint32_t replaces;
  // Copies `src` to `dst`, which have one length, and returns once the bytes are visible. It has
  // a thread to itself and may block; several may run at once.
  tl_status (*copy)(void *context,
                    const struct tl_region *src,
                    const struct tl_region *dst,
                    uint64_t stream_index,
                    uint32_t sync_dst_compute,
                    struct tl_text *error);
} tl_copy_function;

// What `init` fills in. The host zeroes it first, but for `size`. All that it points to must stay
// valid until `destroy`.
typedef struct tl_instance {
  // `sizeof(tl_instance)`.
  uint32_t size;
  // How many copy functions.
  uint32_t copy_count;
  // Passed to the hooks, to `probe` and `connect`, and to the copy functions.
  void *context;
  // May be null.
  const struct tl_transport *transport;
  // May be null if there are none.
  const struct tl_copy_function *copies;
} tl_instance;

// A plugin. Each worker that loads it gets an instance of its own. Hooks run on any thread, and all
// but `init` may be null.
typedef struct tl_plugin {
  // `sizeof(tl_plugin)`.
  uint32_t size;
  // `TL_ABI_VERSION`. The host refuses another, and reads no further.
  uint32_t abi_version;
  // Makes an instance. On an error it frees what it made, and no other hook is called.
  tl_status (*init)(struct tl_instance *instance, struct tl_text *error);
  // Comes once, before the first `connect` or copy. Threads that it starts have SIGPIPE blocked.
  tl_status (*start)(void *context, struct tl_text *error);
  // Comes after the last `close`, if `start` succeeded.
  void (*stop)(void *context);
  // Deletes the instance. The library itself is never unloaded.
  void (*destroy)(void *context);
  // The buffer with this id is about to be freed. It may overlap any call but `destroy`.
  void (*forget)(void *context, uint64_t buffer);
} tl_plugin;

// Success.
#define TL_OK 0

// Not finished; each function that may return it says what follows.
#define TL_AGAIN -1

// The call or the memory is wrong.
#define TL_INVALID_ARGUMENT 3

// Memory or another resource is short.
#define TL_RESOURCE_EXHAUSTED 8

// The transport does not apply here, or between these two workers.
#define TL_FAILED_PRECONDITION 9

// An invariant was broken.
#define TL_INTERNAL 13

// The link is broken. The host closes it, connects again, and repeats what was lost.
#define TL_UNAVAILABLE 14

#endif  /* TENSORLANE_PLUGIN_H */

#ifdef __cplusplus
extern "C"
#endif
// The one symbol that a plugin exports. It gets the host's version, may be called more than once,
// and returns a table that stays valid for ever.
const tl_plugin *tensorlane_plugin(uint32_t abi_version);
