// Preloaded, this has UCX's shared memory report that it has no events, as EFA's `srd` does.
#include <dlfcn.h>
#include <uct/api/uct.h>

ucs_status_t uct_iface_query(uct_iface_h iface, uct_iface_attr_t *attributes) {
    __typeof__(uct_iface_query) *query = dlsym(dlopen("libuct.so.0", RTLD_NOW | RTLD_NOLOAD), "uct_iface_query");
    ucs_status_t status = query(iface, attributes);
    // TCP has no atomic operations.
    if (status == UCS_OK && attributes->cap.flags & UCT_IFACE_FLAG_ATOMIC_CPU) attributes->cap.event_flags = 0;
    return status;
}
