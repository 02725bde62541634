/* Device memory is a memory file, mapped once for the program to see and once for copies to use. */
#include "stand_in.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

typedef union {
    char reserved[64];
    struct { long pid, file, inode, id, device; };
} IpcHandle;

static Allocation *allocations;
static long next_id = 1;
static size_t used[MAX_DEVICES];

Allocation *allocation_at(CUdeviceptr address) {
    Allocation *it = allocations;
    while (it && address - (CUdeviceptr)it->address >= it->len) it = it->next;
    return it;
}

static char *map(size_t len, int protection, int file) {
    char *address = mmap(NULL, len, protection, file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, file, 0);
    REQUIRE(address != MAP_FAILED, "the host is out of memory");
    return address;
}

static Allocation *add(Context *context, int kind, size_t len, int file) {
    Allocation *it = calloc(1, sizeof *it);
    *it = (Allocation){.next = allocations, .kind = kind, .context = context, .len = len, .file = file};
    it->id = next_id++;
    it->bytes = map(len, PROT_READ | PROT_WRITE, file);
    it->address = kind == PINNED || VALUE("host_backed") ? it->bytes : map(len, PROT_NONE, -1);
    context->objects++;
    return allocations = it;
}

static Allocation *exactly(const char *function, CUdeviceptr address, unsigned kind) {
    Allocation *it = allocation_at(address);
    if (!it || (CUdeviceptr)it->address != address || it->kind != kind)
        misuse(function, "no allocation of that kind starts there");
    return it;
}

static void discard(const char *function, Allocation *it) {
    if (it->context != current(function)) misuse(function, "it is of another context");
    if (it->users) misuse(function, "a queued copy uses it");
    Allocation **link = &allocations;
    while (*link != it) link = &(*link)->next;
    *link = it->next;
    if (it->address != it->bytes) munmap(it->address, it->len);
    munmap(it->bytes, it->len);
    if (it->file >= 0) close(it->file);
    it->context->objects--;
    free(it);
}

static int allocate(CUdeviceptr *address, size_t len, bool pooled) {
    size_t *in_use = &used[CURRENT->device];
    if (!len) return INVALID_VALUE;
    if (len > (size_t)VALUE("memory") || *in_use + len > (size_t)VALUE("memory")) return OUT_OF_MEMORY;
    int file = memfd_create("cuda-stand-in", MFD_CLOEXEC);
    REQUIRE(file >= 0 && !ftruncate(file, len), "the host is out of descriptors");
    Allocation *it = add(CURRENT, DEVICE, len, file);
    it->pooled = pooled;
    *address = (CUdeviceptr)it->address;
    *in_use += len;
    LIVE("allocations")++;
    return 0;
}

static int release(const char *function, CUdeviceptr address) {
    Allocation *it = exactly(function, address, DEVICE);
    used[it->context->device] -= it->len;
    LIVE("allocations")--;
    discard(function, it);
    return 0;
}

int cuMemAlloc_v2(CUdeviceptr *address, size_t len) { CALL; return allocate(address, len, VALUE("pooled")); }
int cuMemAllocAsync(CUdeviceptr *address, size_t len, void *stream) { CALL; (void)stream; return allocate(address, len, true); }
int cuMemFree_v2(CUdeviceptr address) { CALL; return release(__func__, address); }

/* Memory that is mapped by hand. Here the reservation brings the bytes, and the rest only checks. */
enum { GRANULE = 2 << 20 };

static int check_granules(const char *function, CUdeviceptr address, size_t len) {
    Allocation *it = allocation_at(address);
    size_t offset = it ? address - (CUdeviceptr)it->address : 0;
    if (!it || offset % GRANULE || len % GRANULE || len > it->len - offset) misuse(function, "not whole, reserved granules");
    return 0;
}

int cuMemGetAllocationGranularity(size_t *len, const int *kind, int option) {
    CALL;
    REQUIRE(*kind == 1 && !option, "a bad kind or option");
    *len = GRANULE;
    return 0;
}

int cuMemAddressReserve(CUdeviceptr *address, size_t len, size_t alignment, CUdeviceptr wish, unsigned long long flags) {
    CALL;
    REQUIRE(len % GRANULE == 0 && !alignment && !wish && !flags, "a bad length, or options");
    return allocate(address, len, true);
}

int cuMemCreate(unsigned long long *handle, size_t len, const int *kind, unsigned long long flags) {
    CALL;
    REQUIRE(len % GRANULE == 0 && *kind == 1 && !flags, "a bad length, kind or flags");
    *handle = len;
    return 0;
}

int cuMemMap(CUdeviceptr address, size_t len, size_t offset, unsigned long long handle, unsigned long long flags) {
    CALL;
    REQUIRE(!offset && len == handle && !flags, "not the whole handle, or bad flags");
    return check_granules(__func__, address, len);
}

int cuMemSetAccess(CUdeviceptr address, size_t len, const void *access, size_t count) {
    CALL;
    REQUIRE(access && count, "no access is given");
    return check_granules(__func__, address, len);
}

int cuMemRelease(unsigned long long handle) { CALL; return handle ? 0 : INVALID_VALUE; }
int cuMemUnmap(CUdeviceptr address, size_t len) { CALL; return check_granules(__func__, address, len); }
int cuMemAddressFree(CUdeviceptr address, size_t len) { CALL; check_granules(__func__, address, len); return release(__func__, address); }

int cuMemHostAlloc(void **address, size_t len, unsigned flags) {
    CALL;
    REQUIRE(len && flags == 1, "it is empty, or not portable");
    *address = add(CURRENT, PINNED, len, -1)->address;
    LIVE("pinned") += len;
    return 0;
}

int cuMemFreeHost(void *address) {
    CALL;
    Allocation *it = exactly(__func__, (CUdeviceptr)address, PINNED);
    LIVE("pinned") -= it->len;
    discard(__func__, it);
    return 0;
}

int cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *len, CUdeviceptr address) {
    CALL;
    Allocation *it = allocation_at(address);
    if (!CURRENT || !it) return INVALID_VALUE;
    *base = (CUdeviceptr)it->address;
    *len = it->len;
    return 0;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **results, CUdeviceptr address) {
    CALL;
    Allocation *it = allocation_at(address);
    for (unsigned at = 0; at < count; at++) {
        void *result = results[at];
        switch (attributes[at]) {
        case 2: *(unsigned *)result = !it ? 0 : it->kind == PINNED ? 1 : 2; break;
        case 3: *(CUdeviceptr *)result = it && !(it->kind == PINNED && VALUE("unmapped")) ? address : 0; break;
        case 7: *(unsigned long long *)result = it ? it->id : 0; break;
        case 9: *(int *)result = it ? it->context->device : -2; break;
        case 10: *(unsigned *)result = it && it->kind == DEVICE && !it->pooled; break;
        case 11: *(void **)result = it ? it->address : NULL; break;
        case 12: *(size_t *)result = it ? it->len : 0; break;
        default: return INVALID_VALUE;
        }
    }
    return 0;
}

int cuPointerSetAttribute(const void *setting, int attribute, CUdeviceptr address) {
    CALL;
    return setting && attribute == 6 && allocation_at(address) ? 0 : INVALID_VALUE;
}

int cuMemGetHandleForAddressRange(int *file, CUdeviceptr address, size_t len, int kind, unsigned long long flags) {
    CALL;
    size_t page = sysconf(_SC_PAGESIZE);
    Allocation *it = allocation_at(address);
    REQUIRE(VALUE("dma_buf") && kind == 1 && !flags, "the attribute was not asked for, or a bad kind");
    REQUIRE(address % page == 0 && len % page == 0, "the range is not aligned to the page size");
    REQUIRE(it && it->kind == DEVICE && it->context == CURRENT, "it is not memory of this context");
    REQUIRE(address + len < (CUdeviceptr)it->address + it->len + page, "the range leaves its allocation");
    *file = fcntl(it->file, F_DUPFD_CLOEXEC, 0);
    return 0;
}

int cuIpcGetMemHandle(IpcHandle *handle, CUdeviceptr address) {
    CALL;
    Allocation *it = exactly(__func__, address, DEVICE);
    struct stat status;
    REQUIRE(it->context == CURRENT && !fstat(it->file, &status), "it is of another context");
    if (it->pooled) return INVALID_VALUE;
    memset(handle, 0, sizeof *handle);
    handle->pid = getpid(), handle->file = it->file, handle->inode = status.st_ino;
    handle->id = it->id, handle->device = it->context->device;
    return 0;
}

int cuIpcOpenMemHandle_v2(CUdeviceptr *address, IpcHandle handle, unsigned flags) {
    CALL;
    REQUIRE(flags == 1, "peer access must be enabled lazily");
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    if (handle.device != CURRENT->device && !VALUE("peer_access")) return PEER_ACCESS_UNSUPPORTED;
    Allocation *it = allocations;
    while (it && !(it->origin_pid == handle.pid && it->origin_id == handle.id && it->context == CURRENT))
        it = it->next;
    if (!it) {
        char path[64];
        struct stat status;
        snprintf(path, sizeof path, "/proc/%ld/fd/%ld", handle.pid, handle.file);
        if (stat(path, &status) || (long)status.st_ino != handle.inode) return INVALID_HANDLE;
        int file = open(path, O_RDWR | O_CLOEXEC);
        if (file < 0) return INVALID_HANDLE;
        it = add(CURRENT, IMPORTED, status.st_size, file);
        it->origin_pid = handle.pid, it->origin_id = handle.id;
        LIVE("mappings")++;
    }
    it->opened++;
    *address = (CUdeviceptr)it->address;
    return 0;
}

int cuIpcCloseMemHandle(CUdeviceptr address) {
    CALL;
    Allocation *it = exactly(__func__, address, IMPORTED);
    if (--it->opened) return 0;
    LIVE("mappings")--;
    discard(__func__, it);
    return 0;
}
