/* Memory that is mapped by hand: reservations, the pieces in them, and those pieces' handles. */
#include "stand_in.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { GRANULE = 2 << 20, AS_FILE = 1, AS_FABRIC = 8 };

typedef struct Physical {
    int file, device, handle_types;
    size_t len;
    /* Its handles and mappings. */
    int holders;
    bool imported;
} Physical;

typedef struct { int kind, handle_types, location_kind, device; } Properties;
typedef struct { int location_kind, device, flags; } Access;

Piece *piece_at(Allocation *reservation, CUdeviceptr address) {
    Piece *it = reservation ? reservation->pieces : NULL;
    while (it && address - (CUdeviceptr)it->address >= it->len) it = it->next;
    return it;
}

static Physical *new_physical(Physical physical) {
    physical.holders = 1;
    return memcpy(malloc(sizeof physical), &physical, sizeof physical);
}

static void let_go(Physical *it) {
    if (--it->holders) return;
    if (it->imported) LIVE("mappings")--;
    else return_memory(it->device, it->len);
    if (it->file >= 0) close(it->file);
    free(it);
}

int cuMemGetAllocationGranularity(size_t *len, const Properties *properties, int option) {
    CALL;
    REQUIRE(properties->kind == 1 && !option, "a bad kind or option");
    *len = GRANULE;
    return 0;
}

int cuMemAddressReserve(CUdeviceptr *address, size_t len, size_t alignment, CUdeviceptr wish, unsigned long long flags) {
    CALL;
    REQUIRE(!alignment && !wish && !flags, "options are not stood in for");
    if (!len || len % GRANULE) return INVALID_VALUE;
    if (len > 1UL << 40) return OUT_OF_MEMORY;
    *address = (CUdeviceptr)add(CURRENT, RESERVED, len, -1)->address;
    LIVE("reservations")++;
    return 0;
}

int cuMemAddressFree(CUdeviceptr address, size_t len) {
    CALL;
    Allocation *it = exactly(__func__, address, RESERVED);
    REQUIRE(len == it->len && !it->pieces, "another length, or something is still mapped");
    discard(__func__, it);
    LIVE("reservations")--;
    return 0;
}

int cuMemCreate(Physical **handle, size_t len, const Properties *wanted, unsigned long long flags) {
    CALL;
    REQUIRE(len && len % GRANULE == 0 && wanted->kind == 1 && !flags, "a bad length, kind or flags");
    int file = take_memory(wanted->device, len);
    if (file < 0) return OUT_OF_MEMORY;
    *handle = new_physical((Physical){.file = file, .device = wanted->device, .handle_types = wanted->handle_types, .len = len});
    return 0;
}

int cuMemRelease(Physical *handle) { CALL; let_go(handle); return 0; }

int cuMemMap(CUdeviceptr address, size_t len, size_t offset, Physical *handle, unsigned long long flags) {
    CALL;
    Allocation *it = allocation_at(address);
    REQUIRE(it && it->kind == RESERVED && !offset && !flags, "it is not reserved, or has an offset or flags");
    size_t at = address - (CUdeviceptr)it->address;
    if (at % GRANULE || len != handle->len || len > it->len - at) return INVALID_VALUE;
    for (size_t more = 0; more < len; more += GRANULE) REQUIRE(!piece_at(it, address + more), "something is mapped there");
    void *mapped = mmap(it->bytes + at, len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, handle->file, 0);
    REQUIRE(mapped != MAP_FAILED, "an imported piece is mapped twice, or the host is out of memory");
    /* The real driver needs no descriptor for what it has imported. */
    if (handle->imported) close(handle->file), handle->file = -1;
    Piece *piece = malloc(sizeof *piece);
    *piece = (Piece){it->pieces, handle, it->address + at, len, new_id(), new_id(), handle->handle_types, {false}};
    it->pieces = piece;
    handle->holders++;
    return 0;
}

int cuMemSetAccess(CUdeviceptr address, size_t len, const Access *access, size_t count) {
    CALL;
    REQUIRE(count == 1 && access->location_kind == 1 && access->flags & 1, "no device is given access");
    for (CUdeviceptr at = address; at < address + len;) {
        Piece *piece = piece_at(allocation_at(at), at);
        REQUIRE(piece && (CUdeviceptr)piece->address == at && at + piece->len <= address + len, "not whole pieces");
        if (piece->physical->device != access->device && !VALUE("peer_access")) return INVALID_DEVICE;
        piece->open_to[access->device] = true;
        at += piece->len;
    }
    return 0;
}

/* Unlike a free, it waits for nothing. */
int cuMemUnmap(CUdeviceptr address, size_t len) {
    CALL;
    Allocation *it = allocation_at(address);
    REQUIRE(it && !it->users, "it is not reserved, or a queued copy uses it");
    for (CUdeviceptr at = address; at < address + len;) {
        Piece *piece = piece_at(it, at), **link = &it->pieces;
        REQUIRE(piece && (CUdeviceptr)piece->address == at && at + piece->len <= address + len, "not whole pieces");
        while (*link != piece) link = &(*link)->next;
        *link = piece->next;
        mmap(it->bytes + (piece->address - it->address), piece->len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
        at += piece->len;
        let_go(piece->physical);
        free(piece);
    }
    return 0;
}

int cuMemRetainAllocationHandle(Physical **handle, CUdeviceptr address) {
    CALL;
    Piece *piece = piece_at(allocation_at(address), address);
    if (!piece) return INVALID_VALUE;
    (*handle = piece->physical)->holders++;
    return 0;
}

/* A file carries its device as its position. */
int cuMemExportToShareableHandle(void *shared, Physical *handle, int type, unsigned long long flags) {
    CALL;
    REQUIRE(!flags && (type == AS_FILE || type == AS_FABRIC), "bad flags, or a bad type");
    if (!(handle->handle_types & type)) return INVALID_VALUE;
    IpcHandle name = name_file(handle->file, 0, handle->device);
    if (type == AS_FABRIC) return memcpy(shared, &name, sizeof name), 0;
    int file = *(int *)shared = open_named(&name);
    /* Nor does the real driver say that it closes on `exec`. */
    return file < 0 || fcntl(file, F_SETFD, 0) || lseek(file, handle->device, SEEK_SET) < 0 ? OUT_OF_MEMORY : 0;
}

int cuMemImportFromShareableHandle(Physical **handle, void *shared, int type) {
    CALL;
    REQUIRE(type == AS_FILE || type == AS_FABRIC, "a bad type");
    IpcHandle name = {{0}};
    if (type == AS_FABRIC) memcpy(&name, shared, sizeof name);
    struct stat status;
    int file = type == AS_FABRIC ? open_named(&name) : fcntl((int)(intptr_t)shared, F_DUPFD_CLOEXEC, 0);
    if (file < 0 || fstat(file, &status)) return INVALID_VALUE;
    int device = type == AS_FABRIC ? name.device : lseek(file, 0, SEEK_CUR);
    *handle = new_physical((Physical){.file = file, .device = device, .len = status.st_size, .imported = true});
    LIVE("mappings")++;
    return 0;
}
