/* Device memory is a memory file, mapped once for the program to see and once for copies to use. */
#include "stand_in.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>

Allocation *allocations;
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

long new_id(void) {
    static long last;
    return ++last;
}

Allocation *add(Context *context, int kind, size_t len, int file) {
    Allocation *it = calloc(1, sizeof *it);
    *it = (Allocation){.next = allocations, .kind = kind, .context = context, .len = len, .file = file};
    it->id = new_id();
    it->bytes = map(len, kind == RESERVED ? PROT_NONE : PROT_READ | PROT_WRITE, file);
    it->address = kind == PINNED || VALUE("host_backed") ? it->bytes : map(len, PROT_NONE, -1);
    context->objects++;
    return allocations = it;
}

Allocation *exactly(const char *function, CUdeviceptr address, unsigned kind) {
    Allocation *it = allocation_at(address);
    if (!it || (CUdeviceptr)it->address != address || it->kind != kind)
        misuse(function, "no allocation of that kind starts there");
    return it;
}

void discard(const char *function, Allocation *it) {
    if (it->context != current(function)) misuse(function, "it is of another context");
    if (it->users) misuse(function, "a queued copy uses it");
    /* Each process that has it open by IPC holds a shared lock. */
    if (it->kind == DEVICE && flock(it->file, LOCK_EX | LOCK_NB)) misuse(function, "another process still has it mapped");
    /* A free waits for all the work on the device. */
    if (it->kind != RESERVED && !VALUE("hasty_frees")) LIVE("waiting")++, drain(it->context), LIVE("waiting")--;
    Allocation **link = &allocations;
    while (*link != it) link = &(*link)->next;
    *link = it->next;
    if (it->address != it->bytes) munmap(it->address, it->len);
    munmap(it->bytes, it->len);
    if (it->file >= 0) close(it->file);
    it->context->objects--;
    free(it);
}

int take_memory(int device, size_t len) {
    if (len > (size_t)VALUE("memory") || used[device] + len > (size_t)VALUE("memory")) return -1;
    int file = memfd_create("cuda-stand-in", MFD_CLOEXEC);
    REQUIRE(file >= 0 && !ftruncate(file, len), "the host is out of descriptors");
    used[device] += len, LIVE("allocations")++;
    return file;
}

void return_memory(int device, size_t len) { used[device] -= len, LIVE("allocations")--; }

static int allocate(CUdeviceptr *address, size_t len, bool pooled) {
    if (!len) return INVALID_VALUE;
    int file = take_memory(CURRENT->device, len);
    if (file < 0) return OUT_OF_MEMORY;
    Allocation *it = add(CURRENT, DEVICE, len, file);
    it->pooled = pooled;
    *address = (CUdeviceptr)it->address;
    return 0;
}

int cuMemAlloc_v2(CUdeviceptr *address, size_t len) { CALL_OUTSIDE_CAPTURES; return allocate(address, len, VALUE("pooled")); }
int cuMemAllocAsync(CUdeviceptr *address, size_t len, void *stream) { CALL; (void)stream; return allocate(address, len, true); }

int cuMemFree_v2(CUdeviceptr address) {
    CALL_OUTSIDE_CAPTURES;
    Allocation *it = exactly(__func__, address, DEVICE);
    size_t len = it->len;
    discard(__func__, it);
    return_memory(CURRENT->device, len);
    return 0;
}

int cuMemHostAlloc(void **address, size_t len, unsigned flags) {
    CALL_OUTSIDE_CAPTURES;
    REQUIRE(len && flags == 1, "it is empty, or not portable");
    *address = add(CURRENT, PINNED, len, -1)->address;
    LIVE("pinned") += len;
    return 0;
}

int cuMemFreeHost(void *address) {
    CALL_OUTSIDE_CAPTURES;
    Allocation *it = exactly(__func__, (CUdeviceptr)address, PINNED);
    size_t len = it->len;
    discard(__func__, it);
    LIVE("pinned") -= len;
    return 0;
}

int cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *len, CUdeviceptr address) {
    CALL;
    Allocation *it = allocation_at(address);
    Piece *piece = piece_at(it, address);
    if (!CURRENT || !it || (it->kind == RESERVED && !piece)) return NOT_FOUND;
    *base = (CUdeviceptr)(piece ? piece->address : it->address);
    *len = piece ? piece->len : it->len;
    return 0;
}

static int describe(unsigned count, int *attributes, void **results, CUdeviceptr address) {
    Allocation *it = allocation_at(address);
    Piece *piece = piece_at(it, address);
    if (it && it->kind == RESERVED && !piece) it = NULL;
    for (unsigned at = 0; at < count; at++) {
        void *result = results[at];
        switch (attributes[at]) {
        case 2: *(unsigned *)result = !it ? 0 : it->kind == PINNED ? 1 : 2; break;
        case 3: *(CUdeviceptr *)result = it && !(it->kind == PINNED && VALUE("unmapped")) ? address : 0; break;
        case 7: *(unsigned long long *)result = piece && !VALUE("same_ids") ? piece->id : it ? it->id : 0; break;
        case 9: *(int *)result = it ? it->context->device : -2; break;
        case 10: *(unsigned *)result = it && it->kind == DEVICE && !it->pooled; break;
        case 11: *(void **)result = it ? it->address : NULL; break;
        case 12: *(size_t *)result = it ? it->len : 0; break;
        case 14: *(unsigned *)result = piece ? piece->handle_types : 0; break;
        case 20: *(unsigned long long *)result = it ? (piece ? piece->block : it->id) : 0; break;
        case 18: *(size_t *)result = piece ? piece->len : it ? it->len : 0; break;
        case 19: *(void **)result = piece ? piece->address : it ? it->address : NULL; break;
        default: return INVALID_VALUE;
        }
    }
    return 0;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **results, CUdeviceptr address) {
    CALL;
    for (unsigned at = 0; at < count; at++)
        if (attributes[at] >= 18 && VALUE("few_attributes")) return INVALID_VALUE;
    return describe(count, attributes, results, address);
}

int cuPointerGetAttribute(void *result, int attribute, CUdeviceptr address) {
    CALL;
    return allocation_at(address) ? describe(1, &attribute, &result, address) : INVALID_VALUE;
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
    if (it && it->kind == RESERVED) return NOT_SUPPORTED;
    REQUIRE(it && it->kind == DEVICE && it->context == CURRENT, "it is not memory of this context");
    REQUIRE(address + len < (CUdeviceptr)it->address + it->len + page, "the range leaves its allocation");
    *file = fcntl(it->file, F_DUPFD_CLOEXEC, 0);
    return 0;
}
