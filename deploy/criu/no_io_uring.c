// criu.Dockerfile preloads this into every program. CRIU cannot dump an io_uring, and Node always opens one
// unless the call fails, as it does under a runtime's default seccomp filter.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <sys/syscall.h>

typedef long Syscall(long, ...);

long syscall(long number, long a, long b, long c, long d, long e, long f) {
    static Syscall *_Atomic libcs;
    if (number == SYS_io_uring_setup) {
        errno = ENOSYS;
        return -1;
    }
    if (!libcs) libcs = (Syscall *)dlsym(RTLD_NEXT, "syscall");
    return libcs(number, a, b, c, d, e, f);
}
