/* The command itself, but it stops after each write until it is sent SIGCONT. tests/support/stepping.py drives it.
 * The library is linked statically, so it calls the function defined here. */
#include <errno.h>
#include <signal.h>
#include <sys/uio.h>
#include <unistd.h>

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's names are reserved */
ssize_t pwrite(int descriptor, const void *data, size_t bytes, off_t offset) {
    const ssize_t written = pwritev(descriptor, &(struct iovec){(void *)data, bytes}, 1, offset);
    const int cause = errno;
    raise(SIGSTOP);
    errno = cause;
    return written;
}
