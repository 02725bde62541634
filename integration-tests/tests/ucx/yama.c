// Preloaded, this shows a program Yama's restricted ptrace policy, whatever the kernel has, and
// makes the file TENSORLANE_TEST_LOOSENED in place of loosening it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static int open_as_under_yama(const char *path, int flags, int mode) {
    if (strcmp(path, "/proc/sys/kernel/yama/ptrace_scope")) return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    int scope = memfd_create("ptrace_scope", MFD_CLOEXEC);
    return pwrite(scope, "1\n", 2, 0) == 2 ? scope : -1;
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return open_as_under_yama(path, flags, mode);
}

int prctl(int option, ...) {
    if (option == PR_SET_PTRACER) return close(creat(getenv("TENSORLANE_TEST_LOOSENED"), 0600));
    va_list rest;
    va_start(rest, option);
    unsigned long arguments[4];
    for (int i = 0; i < 4; i++) arguments[i] = va_arg(rest, unsigned long);
    va_end(rest);
    return syscall(SYS_prctl, option, arguments[0], arguments[1], arguments[2], arguments[3]);
}
