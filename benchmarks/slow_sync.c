/* A slow disk for Linux: with this library in LD_PRELOAD, every sync takes 2 ms longer.
 *
 * strace can inject the same delay, but it also slows the other system calls of threads that never sync,
 * which falls hardest on the peers that use many threads.
 */
#include <sys/syscall.h>
#include <unistd.h>

static int slowly(long call, int file) {
    usleep(2000);
    return syscall(call, file);
}

int fsync(int file) { return slowly(SYS_fsync, file); }
int fdatasync(int file) { return slowly(SYS_fdatasync, file); }
