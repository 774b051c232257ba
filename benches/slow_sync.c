/* Preloaded into the daemon, this makes each of its syncs take 2 ms longer, as on a networked disk. */

#include <sys/syscall.h>
#include <unistd.h>

static int slowly(long call, int fd) {
    usleep(2000);
    return syscall(call, fd);
}

int fsync(int fd) { return slowly(SYS_fsync, fd); }

int fdatasync(int fd) { return slowly(SYS_fdatasync, fd); }
