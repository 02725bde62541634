/* The values, the devices and their contexts. */
#include "stand_in.h"

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

static struct { char name[64]; long value; } values[256] = {
    {"devices", 2}, {"memory", 4L << 30}, {"version", 12080}, {"peer_access", 1}, {"delay_us", 300},
};
static Context contexts[MAX_DEVICES];
static bool initialised, forked;
static __thread Context *stack[16];
static __thread int depth, capture_mode;

long *value(const char *prefix, const char *name) {
    size_t skip = strlen(prefix);
    for (size_t at = 0; at < sizeof values / sizeof *values; at++) {
        char *known = values[at].name;
        if (!*known) snprintf(known, sizeof values[at].name, "%s%s", prefix, name);
        if (!strncmp(known, prefix, skip) && !strcmp(known + skip, name)) return &values[at].value;
    }
    misuse(name, "there are too many values");
}

/* The driver is of no use in a child that was forked after `cuInit`. */
static void in_child(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    forked = initialised;
}

__attribute__((constructor)) static void set_up(void) {
    pthread_atfork(NULL, NULL, in_child);
    char name[64];
    long number;
    int used;
    for (const char *text = getenv("CUDA_STAND_IN"); text && *text; text += used + (text[used] == ',')) {
        REQUIRE(sscanf(text, "%63[^=]=%ld%n", name, &number, &used) == 2, "CUDA_STAND_IN is malformed");
        VALUE(name) = number;
    }
}

void stand_in_set(const char *name, long number) {
    pthread_mutex_lock(&lock);
    VALUE(name) = number;
    pthread_mutex_unlock(&lock);
}

long stand_in_get(const char *name) {
    pthread_mutex_lock(&lock);
    long number = VALUE(name);
    pthread_mutex_unlock(&lock);
    return number;
}

void misuse(const char *function, const char *what) {
    fprintf(stderr, "the CUDA stand-in was misused: %s: %s\n", function, what);
    abort();
}

int begin(const char *function) {
    pthread_mutex_lock(&lock);
    ++*value("calls:", function);
    bool is_ready = !forked && (initialised || !strcmp(function, "cuInit"));
    if (!is_ready && strcmp(function, "cuDriverGetVersion")) return NOT_INITIALIZED;
    return *value("fail:", function);
}

void end(const int *failure) {
    (void)failure;
    pthread_mutex_unlock(&lock);
}

Context *current(const char *function) {
    if (!depth) misuse(function, "no context is current");
    if (!stack[depth - 1]->retained) misuse(function, "the current context has been released");
    return stack[depth - 1];
}

int cuInit(unsigned flags) {
    CALL;
    REQUIRE(!flags && VALUE("devices") <= MAX_DEVICES, "bad flags, or too many devices");
    initialised |= VALUE("devices") > 0;
    return VALUE("devices") ? 0 : NO_DEVICE;
}

int cuDriverGetVersion(int *version) { CALL; *version = VALUE("version"); return 0; }
int cuDeviceGetCount(int *count) { CALL; *count = VALUE("devices"); return 0; }

int cuGetErrorString(int status, const char **text) {
    *text = status == OUT_OF_MEMORY ? "out of memory" : status < 1000 ? "the stand-in refuses" : NULL;
    return *text ? 0 : INVALID_VALUE;
}

int cuDeviceGet(int *device, int ordinal) {
    CALL;
    *device = ordinal;
    return ordinal >= 0 && ordinal < VALUE("devices") ? 0 : INVALID_DEVICE;
}

int cuDeviceGetName(char *name, int len, int device) {
    CALL;
    snprintf(name, len, "stand-in %d", device);
    return 0;
}

int cuDeviceGetPCIBusId(char *address, int len, int device) {
    CALL;
    snprintf(address, len, "0000:%02X:00.0", 0x3b + device);
    return 0;
}

int cuDeviceTotalMem_v2(size_t *bytes, int device) { CALL; (void)device; *bytes = VALUE("memory"); return 0; }

int cuDeviceGetAttribute(int *result, int attribute, int device) {
    CALL;
    (void)device;
    switch (attribute) {
    case 11: *result = MAX_PITCH; return 0;
    case 18: /* integrated */ *result = 0; return 0;
    case 41: /* unified addressing */
    case 116: /* GPUDirect RDMA */
    case 117: /* the host can flush its writes */ *result = 1; return 0;
    case 118: *result = VALUE("writes_ordering"); return 0;
    case 124: *result = VALUE("dma_buf"); return 0;
    default: return INVALID_VALUE;
    }
}

int cuDeviceCanAccessPeer(int *can, int device, int peer) {
    CALL;
    *can = device != peer && VALUE("peer_access");
    return 0;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) {
    CALL;
    *context = &contexts[device];
    (*context)->device = device;
    if (!(*context)->retained++) LIVE("contexts")++;
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    CALL;
    *flags = 0, *active = contexts[device].retained > 0;
    return 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    CALL;
    Context *context = &contexts[device];
    REQUIRE(context->retained, "it was not retained");
    if (--context->retained) return 0;
    REQUIRE(!context->objects, "streams, events or memory are left in it");
    for (int peer = 0; peer < MAX_DEVICES; peer++) context->reaches[peer] = contexts[peer].reaches[device] = false;
    LIVE("contexts")--;
    return 0;
}

int cuCtxPushCurrent_v2(Context *context) {
    CALL;
    REQUIRE(context->retained && depth < 16, "it is not retained, or contexts are never popped");
    stack[depth++] = context;
    return 0;
}

int cuCtxPopCurrent_v2(Context **context) {
    CALL;
    REQUIRE(depth, "no context is current");
    depth--;
    if (context) *context = stack[depth];
    return 0;
}

int cuCtxGetCurrent(Context **context) { CALL; *context = depth ? stack[depth - 1] : NULL; return 0; }

int cuCtxGetDevice(int *device) { CALL; *device = CURRENT->device; return 0; }

int check_captures(void) {
    enum { RELAXED = 2 };
    int status = 0;
    for (Context *it = contexts; it < contexts + MAX_DEVICES && capture_mode != RELAXED; it++)
        if (it->capturing) it->invalidated = true, status = CAPTURE_UNSUPPORTED;
    return status;
}

/* It invalidates a capture whatever the thread and its mode. */
int cuCtxSynchronize(void) {
    CALL;
    if (CURRENT->capturing) return CURRENT->invalidated = true, CAPTURE_UNSUPPORTED;
    drain(CURRENT);
    return VALUE("fault");
}

int cuCtxEnablePeerAccess(Context *peer, unsigned flags) {
    CALL;
    REQUIRE(!flags && peer != CURRENT && peer->retained, "bad flags, or a bad peer");
    if (!VALUE("peer_access")) return PEER_ACCESS_UNSUPPORTED;
    if (CURRENT->reaches[peer->device]) return PEER_ACCESS_ALREADY_ENABLED;
    CURRENT->reaches[peer->device] = true;
    return 0;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    CALL;
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return 0;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
    CALL;
    REQUIRE(CURRENT && !target && (scope == 100 || scope == 200), "a bad target or scope");
    return 0;
}
