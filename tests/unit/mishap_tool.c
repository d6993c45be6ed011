/* Runs a quantize job on a machine that fails at a chosen call that changes the disk.
 *
 *     mishap_tool kill|cut|full|lockless|turns CALL MODEL OUTPUT [OPTION=VALUE]...
 *
 * From the CALLth such call on: `kill` ends the process, within a write; `cut` also takes back half of the writes that
 * were not flushed, as a power cut may; `full` refuses to write. `lockless` only grants every lock. If the job ends
 * first, the number of calls is printed. The library is linked statically, so it calls the functions defined here.
 *
 * `turns` is a kill that owes nothing to the order in which threads run. The `threads=` threads write one at a time,
 * each until it has recorded its progress CALL times, and the last ends the process. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): for RTLD_NEXT */
#include "base/memory.h"
#include "base/text.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __GLIBC__ /* whose headers give these functions other names for 64-bit offsets */
#define WIDE "64"
#else
#define WIDE ""
#endif

static struct {
    ssize_t (*pwrite)(int, const void *, size_t, off_t);
    int (*ftruncate)(int, off_t);
    int (*fcntl)(int, int, ...);
    int (*rename)(const char *, const char *);
    int (*unlink)(const char *);
} real;

typedef struct {
    int descriptor; /* a duplicate; negative once the file is flushed */
    ino_t file;
    off_t offset;
    size_t bytes;
    void *before;
} unflushed;

static const char *mishap;
static long calls, fatal_call;
static BM_LIST(unflushed) writes;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static long turns_left; /* guarded by `turn` */

/* Before a write. A thread whose turn is over stops at its next write of weights, where it holds no lock. */
static void take_turn(size_t bytes, off_t offset) {
    enum { RECORD_OFFSET = 65536, RECORD_BYTES = 512 };
    static _Thread_local bool begun;
    static _Thread_local long records;
    if (!begun)
        begun = pthread_mutex_lock(&turn) == 0;
    if (offset == RECORD_OFFSET && bytes == RECORD_BYTES) {
        records++;
    } else if (records >= fatal_call) {
        if (!--turns_left)
            raise(SIGKILL);
        pthread_mutex_unlock(&turn);
        for (;;)
            pause();
    }
}

static ino_t file_of(int descriptor) {
    struct stat status;
    return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

/* Takes the lock, counts a call, and tells whether the mishap has come. */
static bool begin_call(void) {
    pthread_mutex_lock(&lock);
    return ++calls >= fatal_call && !bm_equal(mishap, "lockless") && !bm_equal(mishap, "turns");
}

static long end_call(long result) {
    int cause = errno;
    pthread_mutex_unlock(&lock);
    errno = cause;
    return result;
}

/* Returns only if the disk is full. */
static long strike(void) {
    for (size_t i = writes.count; i-- > 0;) {
        const unflushed *w = &writes.items[i];
        if (w->descriptor >= 0 && (i + (size_t)fatal_call) % 2)
            real.pwrite(w->descriptor, w->before, w->bytes, w->offset);
    }
    if (!bm_equal(mishap, "full"))
        raise(SIGKILL);
    errno = ENOSPC;
    return -1;
}

static void remember(int descriptor, size_t bytes, off_t offset) {
    bm_error err;
    unflushed *w = BM_PUSH(&writes, &err);
    void *before = calloc(1, bytes);
    if (!w || !before)
        abort();
    *w = (unflushed){-1, file_of(descriptor), offset, bytes, before};
    for (const unflushed *other = writes.items; other < w; other++)
        if (other->file == w->file && other->descriptor >= 0)
            w->descriptor = other->descriptor;
    if (w->descriptor < 0)
        w->descriptor = dup(descriptor);
    if (pread(descriptor, before, bytes, offset) < 0 && errno != EBADF) /* a part cannot read, and writes over zeros */
        abort();
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved */

ssize_t pwrite(int descriptor, const void *data, size_t bytes, off_t offset) {
    if (bm_equal(mishap, "turns"))
        take_turn(bytes, offset);
    bool struck = begin_call();
    if (bm_equal(mishap, "cut"))
        remember(descriptor, bytes, offset);
    if (struck && calls == fatal_call)
        real.pwrite(descriptor, data, bytes / 2, offset);
    return end_call(struck ? strike() : real.pwrite(descriptor, data, bytes, offset));
}

int fsync(int descriptor) {
    if (begin_call())
        return (int)end_call(strike());
    int duplicate = -1;
    ino_t file = file_of(descriptor);
    for (size_t i = 0; i < writes.count; i++) {
        if (writes.items[i].file == file && writes.items[i].descriptor >= 0) {
            duplicate = writes.items[i].descriptor;
            writes.items[i].descriptor = -1;
        }
    }
    if (duplicate >= 0)
        close(duplicate);
    return (int)end_call(0);
}

int ftruncate(int descriptor, off_t size) {
    return (int)end_call(begin_call() && size ? strike() : real.ftruncate(descriptor, size));
}

int rename(const char *from, const char *to) {
    return (int)end_call(begin_call() ? strike() : real.rename(from, to));
}

int unlink(const char *path) {
    return (int)end_call(begin_call() && !bm_equal(mishap, "full") ? strike() : real.unlink(path));
}

/* The library uses this only for locks, and on macOS to flush, for which it then falls back on fsync. */
int fcntl(int descriptor, int command, ...) {
#ifdef F_FULLFSYNC
    if (command == F_FULLFSYNC)
        return -1;
#endif
    va_list arguments;
    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    return bm_equal(mishap, "lockless") ? 0 : real.fcntl(descriptor, command, argument);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static void find(void *address, const char *name) {
    void *function = dlsym(RTLD_NEXT, name);
    memcpy(address, &function, sizeof function);
}

int main(int argc, char **argv) {
    if (argc < 5)
        return 2;
    find(&real.pwrite, "pwrite" WIDE);
    find(&real.ftruncate, "ftruncate" WIDE);
    find(&real.fcntl, "fcntl" WIDE);
    find(&real.rename, "rename");
    find(&real.unlink, "unlink");
    mishap = argv[1];
    fatal_call = strtol(argv[2], NULL, 10);
    bitmill_job *job = bitmill_job_new();
    bool ok = job != NULL;
    for (int i = 5; ok && i < argc; i++) {
        const char *name = strsep(&argv[i], "=");
        ok = bitmill_job_set(job, name, argv[i]) == BITMILL_OK;
        if (ok && bm_equal(name, "threads"))
            turns_left = strtol(argv[i], NULL, 10);
    }
    ok = ok && bitmill_quantize(job, argv[3], argv[4]) == BITMILL_OK;
    if (ok)
        printf("%ld\n", calls);
    else if (job)
        fprintf(stderr, "%s\n", bitmill_job_error(job));
    bitmill_job_free(job);
    return !ok;
}
