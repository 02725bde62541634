/* IPC handles for memory from `cuMemAlloc`. */
#include "stand_in.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

IpcHandle name_file(int file, long id, int device) {
    struct stat status;
    IpcHandle handle = {{0}};
    REQUIRE(!fstat(file, &status), "the file is gone");
    handle.pid = getpid(), handle.file = file, handle.inode = status.st_ino, handle.id = id, handle.device = device;
    return handle;
}

int open_named(const IpcHandle *handle) {
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%ld/fd/%ld", handle->pid, handle->file);
    return stat(path, &status) || (long)status.st_ino != handle->inode ? -1 : open(path, O_RDWR | O_CLOEXEC);
}

int cuIpcGetMemHandle(IpcHandle *handle, CUdeviceptr address) {
    CALL;
    Allocation *it = exactly(__func__, address, DEVICE);
    REQUIRE(it->context == CURRENT, "it is of another context");
    if (it->pooled) return INVALID_VALUE;
    *handle = name_file(it->file, it->id, it->context->device);
    return 0;
}

int cuIpcOpenMemHandle_v2(CUdeviceptr *address, IpcHandle handle, unsigned flags) {
    CALL_OUTSIDE_CAPTURES;
    REQUIRE(flags == 1, "peer access must be enabled lazily");
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    if (handle.device != CURRENT->device && !VALUE("peer_access")) return PEER_ACCESS_UNSUPPORTED;
    Allocation *it = allocations;
    while (it && !(it->opened && it->origin_pid == handle.pid && it->origin_id == handle.id && it->context == CURRENT))
        it = it->next;
    if (!it) {
        struct stat status;
        int file = open_named(&handle);
        if (file < 0) return INVALID_HANDLE;
        REQUIRE(!fstat(file, &status) && !flock(file, LOCK_SH | LOCK_NB), "its process is freeing it");
        it = add(CURRENT, IMPORTED, status.st_size, file);
        it->origin_pid = handle.pid, it->origin_id = handle.id;
        LIVE("mappings")++;
    }
    it->opened++;
    *address = (CUdeviceptr)it->address;
    return 0;
}

int cuIpcCloseMemHandle(CUdeviceptr address) {
    CALL_OUTSIDE_CAPTURES;
    Allocation *it = exactly(__func__, address, IMPORTED);
    if (--it->opened) return 0;
    discard(__func__, it);
    LIVE("mappings")--;
    return 0;
}
