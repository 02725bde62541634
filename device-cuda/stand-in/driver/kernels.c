/* Modules and launches. The one module that it knows is the project's own, whose source runs here one
   thread after another, with each access checked. */
#include "stand_in.h"

#pragma GCC optimize("O2")

enum { JIT_COMPILER_NOT_FOUND = 221, UNSUPPORTED_PTX_VERSION = 222 };
enum { ERROR_LOG = 5, ERROR_LOG_LEN = 6, SPAN = 2 << 20, SPANS = 1024 };

/* Part of an allocation that a launch has been found to reach. */
typedef struct { CUdeviceptr address; size_t len; char *bytes; Allocation *allocation; } Span;

typedef struct { Context *context; CUdeviceptr thread, threads; Span spans[SPANS]; } Grid;

static __thread Grid *grid __attribute__((tls_model("initial-exec")));

static __attribute__((noinline)) void reach(Span *span, CUdeviceptr address, size_t len) {
    const char *function = "a kernel";
    pthread_mutex_lock(&lock);
    if (span->allocation) span->allocation->users--;
    use(function, &span->allocation, address, len, grid->context, NULL);
    Allocation *it = span->allocation;
    if (it->kind == PINNED && VALUE("unmapped")) misuse(function, "pinned memory that is not mapped");
    if (it->kind == PINNED) VALUE("kernel_host_spans")++;
    size_t offset = (address - (CUdeviceptr)it->address) / SPAN * SPAN;
    span->address = (CUdeviceptr)it->address + offset;
    span->len = it->len - offset < SPAN ? it->len - offset : SPAN;
    span->bytes = use(function, &it, span->address, span->len, grid->context, NULL);
    it->users--;
    pthread_mutex_unlock(&lock);
}

static inline void *access_at(CUdeviceptr address, size_t len) {
    if (address % len) misuse("a kernel", "a misaligned address");
    Span *span = &grid->spans[address >> 20 & (SPANS - 1)];
    size_t offset = address - span->address;
    if (offset >= span->len || len > span->len - offset) reach(span, address, len);
    return span->bytes + (address - span->address);
}

#define KERNEL static
#define INLINE static inline
#define UNROLLED
#define ROLLED
#define THREAD (grid->thread)
#define ALL_THREADS (grid->threads)
#define HIGH_PRODUCT(a, b) ((u64)((unsigned __int128)(a) * (b) >> 64))
#define AT(type, address) (*(type *)access_at(address, sizeof(type)))
#define FIELD(type, address, name) AT(const u64, PLACE(type, address, name))
#include "../../kernel/gather.cu"

typedef struct { struct Module *module; bool casts; } Function;

/* Never freed, so that a late use can be told. */
typedef struct Module { Context *context; char *text; Function functions[2]; long launches; } Module;

typedef struct { Function *function; u64 threads, segments, tiles; u32 count; Format from, to; } Launch;

static void run_launch(void *argument) {
    Launch *it = argument;
    Grid state = {.context = it->function->module->context, .threads = it->threads};
    pthread_mutex_lock(&lock);
    bool runs = !VALUE("fault");
    long delay = VALUE("copy_us");
    pthread_mutex_unlock(&lock);
    if (delay) usleep(delay);
    grid = &state;
    /* Threads have no order. */
    for (state.thread = state.threads; runs && state.thread--;) {
        if (it->function->casts) tensorlane_cast(it->segments, it->count, it->tiles, it->from, it->to);
        else tensorlane_copy(it->segments, it->count, it->tiles);
    }
    u64 elements = 0;
    for (u32 at = 0; runs && it->function->casts && at < it->count; at++)
        elements += FIELD(Segment, it->segments + at * sizeof(Segment), units);
    pthread_mutex_lock(&lock);
    VALUE("cast_elements") += elements;
    for (Span *span = state.spans; span < state.spans + SPANS; span++)
        if (span->allocation) span->allocation->users--;
    it->function->module->launches--;
    pthread_mutex_unlock(&lock);
    free(it);
}

int cuModuleLoadDataEx(Module **module, const char *text, unsigned count, int *options, void **values) {
    CALL_OUTSIDE_CAPTURES;
    REQUIRE(count == 2 && options[0] == ERROR_LOG && options[1] == ERROR_LOG_LEN, "only the log is stood in for");
    int major, minor;
    const char *version = strstr(text, "\n.version ");
    REQUIRE(version && sscanf(version, " .version %d.%d", &major, &minor) == 2, "it is not PTX");
    /* PTX 7.7 came with CUDA 11.7, and 8.0 with 12.0. */
    if ((major + 4) * 1000 + minor * 10 > VALUE("version")) return UNSUPPORTED_PTX_VERSION;
    if (VALUE("no_jit")) {
        snprintf(values[0], (size_t)values[1], "the stand-in has no compiler");
        return JIT_COMPILER_NOT_FOUND;
    }
    drain(CURRENT);
    Module *it = *module = calloc(1, sizeof *it);
    *it = (Module){.context = CURRENT, .text = strdup(text), .functions = {{it, false}, {it, true}}};
    CURRENT->objects++, LIVE("modules")++;
    return 0;
}

int cuModuleGetFunction(Function **function, Module *module, const char *name) {
    CALL;
    REQUIRE(module->text && module->context == CURRENT, "it is unloaded, or of another context");
    char entry[80];
    snprintf(entry, sizeof entry, ".visible .entry %s(", name);
    if (!strstr(module->text, entry)) return NOT_FOUND;
    *function = &module->functions[!strcmp(name, "tensorlane_cast")];
    return 0;
}

int cuModuleUnload(Module *module) {
    CALL_OUTSIDE_CAPTURES;
    REQUIRE(module->text && module->context == CURRENT, "it is unloaded, or of another context");
    REQUIRE(!module->launches, "a queued launch uses it");
    drain(CURRENT);
    free(module->text);
    module->text = NULL;
    CURRENT->objects--, LIVE("modules")--;
    return 0;
}

int cuLaunchKernel(Function *function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, void *stream, void **arguments, void **extra) {
    CALL;
    REQUIRE(function->module->text && function->module->context == CURRENT, "it is unloaded, or of another context");
    REQUIRE(blocks && blocks <= INT32_MAX && threads == THREADS, "a bad number of blocks or threads");
    REQUIRE(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1, "it has one dimension");
    REQUIRE(!shared && arguments && !extra, "shared memory, or no list of arguments");
    Launch *it = calloc(1, sizeof *it);
    *it = (Launch){.function = function, .threads = (u64)blocks * threads};
    it->segments = *(u64 *)arguments[0], it->count = *(u32 *)arguments[1], it->tiles = *(u64 *)arguments[2];
    if (function->casts) it->from = *(Format *)arguments[3], it->to = *(Format *)arguments[4];
    function->module->launches++;
    VALUE("last_blocks") = blocks;
    queue_function(__func__, stream, run_launch, it);
    return 0;
}

int cuStreamCreate(void **stream, unsigned flags);

/* The driver takes any priority, and clamps it. */
int cuStreamCreateWithPriority(void **stream, unsigned flags, int priority) {
    { CALL; VALUE("last_priority") = priority; }
    return cuStreamCreate(stream, flags);
}
