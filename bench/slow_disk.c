/* Preloaded by slow_disk.py: files of over 64 MB seem to lie on one disk that reads SLOW_DISK_RATE bytes a second,
 * behind a page cache that starts empty and has room for all. */
#define _GNU_SOURCE /* NOLINT: the name is libc's, for pread64 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { BLOCK = 1 << 20, BLOCKS = 1 << 20 };

static atomic_bool cached[BLOCKS];
static pthread_mutex_t disk = PTHREAD_MUTEX_INITIALIZER;

static void fetch(atomic_bool *block) {
    pthread_mutex_lock(&disk);
    const char *rate = getenv("SLOW_DISK_RATE");
    if (rate && !*block)
        usleep((useconds_t)(1e6 * BLOCK / strtod(rate, NULL)));
    *block = 1;
    pthread_mutex_unlock(&disk);
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's names are reserved */
ssize_t pread64(int descriptor, void *data, size_t bytes, off64_t offset) {
    struct stat status;
    if (fstat(descriptor, &status) == 0 && status.st_size > 64000000)
        for (off64_t block = offset / BLOCK; block * BLOCK < offset + (off64_t)bytes; block++)
            if (!cached[(status.st_ino * 65537 + (size_t)block) % BLOCKS])
                fetch(&cached[(status.st_ino * 65537 + (size_t)block) % BLOCKS]);
    return preadv(descriptor, &(struct iovec){data, bytes}, 1, offset);
}
