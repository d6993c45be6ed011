/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*,*-internal-linkage,*-parameter-name): libc's and the linker's names */
#define _GNU_SOURCE
#include "failing.h"

#include "base/text.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <json-c/json_c_version.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <xxhash.h>

#pragma GCC diagnostic ignored "-Wmissing-prototypes"

/* The loader allocates before a sanitizer is ready. */
#define EARLY __attribute__((no_sanitize_address))
#define EXPORTED __attribute__((visibility("default"))) EARLY

static struct {
    call_kind kind;
    long fatal;
    uint64_t *places;
    call_chooser *chooser;
    atomic_long calls, blocks, listings;
    bool in_listing[MOST_CALLS];
    atomic_bool written;
    failure failure;
} state;

void start_counting(call_kind kind, uint64_t *places) {
    backtrace(state.failure.frames, 1); /* which loads a library the first time */
    state.failure = (failure){0};
    state.calls = 0;
    state.fatal = -1;
    state.places = places;
    state.kind = kind;
}

void set_chooser(call_chooser *chooser) {
    state.chooser = chooser;
}

static void consult_chooser(bool last) {
    const call_kind kind = state.kind;
    if (!state.chooser || kind == NO_CALLS || state.listings)
        return;
    state.kind = NO_CALLS;
    state.fatal = state.chooser(state.calls, last);
    state.chooser = state.fatal < 0 && !last ? state.chooser : NULL;
    state.kind = kind;
}

bool came_in_listing(long call) {
    return state.in_listing[call];
}

bool files_have_changed(void) {
    return atomic_exchange(&state.written, false);
}

long stop_counting(void) {
    state.kind = NO_CALLS;
    return state.calls;
}

const failure *last_failure(void) {
    return &state.failure;
}

/* OpenBLAS checks none of its allocations, and oneDNN not all. The parser of json-c before 0.17 does not check its copy
 * of a key, and leaks a value that it cannot store. json-c also leaks the key for which an object cannot grow.
 * AddressSanitizer aborts if it cannot ask for a new thread's stack. */
static bool can_be_reported(failure *call, bool copies_text) {
    bool in_json = false;
    for (int i = 0; i < call->depth && i < 12; i++) {
        Dl_info place = {0};
        if (!dladdr(call->frames[i], &place))
            continue;
        if (strstr(place.dli_fname, "blas") || strstr(place.dli_fname, "dnnl") || strstr(place.dli_fname, "gomp") ||
            bm_equal(place.dli_sname, "pthread_getattr_np"))
            return false;
        bool parsing = json_c_version_num() < 17 << 8 && bm_equal(place.dli_sname, "json_tokener_parse_ex");
        if (parsing && copies_text && !in_json)
            return false;
        call->may_leak |= (parsing && in_json) || bm_equal(place.dli_sname, "lh_table_resize");
        in_json |= strstr(place.dli_fname, "json-c") != NULL;
    }
    return true;
}

static bool decide(bool copies_text, int cause) {
    consult_chooser(false);
    long number = state.calls++;
    if (number != state.fatal && !(state.places && number < MOST_CALLS))
        return false;
    failure call = {.happened = true};
    call.depth = backtrace(call.frames, MOST_FRAMES);
    if (state.places) {
        state.in_listing[number] = state.listings;
        state.places[number] = XXH3_64bits(call.frames, (size_t)call.depth * sizeof *call.frames);
        return false;
    }
    if (!can_be_reported(&call, copies_text))
        return false;
    state.failure = call;
    errno = cause;
    return true;
}

EARLY static bool fails(call_kind kind, int cause) {
    if (kind == WRITES && state.kind == WRITES)
        consult_chooser(true);
    if (kind == WRITES && state.kind != NO_CALLS)
        state.written = true;
    return kind == state.kind && decide(false, cause);
}

/* ---- Memory: AddressSanitizer's where it is linked in, and otherwise glibc's ---- */

#define UNDERNEATH(type, name, parameters) \
    type __libc_##name parameters;         \
    __attribute__((weak)) type __interceptor_##name parameters
#define REAL(name) (__interceptor_##name ? __interceptor_##name : __libc_##name)

UNDERNEATH(void *, malloc, (size_t));
UNDERNEATH(void *, calloc, (size_t, size_t));
UNDERNEATH(void *, realloc, (void *, size_t));
UNDERNEATH(void *, memalign, (size_t, size_t));
UNDERNEATH(void, free, (void *));
__attribute__((weak)) size_t __sanitizer_get_current_allocated_bytes(void);

/* Each trial counts its own memory. At exit, LeakSanitizer would not know the loader's blocks behind our malloc. */
EXPORTED int __lsan_is_turned_off(void) {
    return 1;
}

long memory_in_use(void) {
    return __sanitizer_get_current_allocated_bytes ? (long)__sanitizer_get_current_allocated_bytes() : state.blocks;
}

EARLY static void *counted(void *block) {
    state.blocks += block != NULL;
    return block;
}

EXPORTED void *malloc(size_t bytes) {
    return fails(ALLOCATIONS, ENOMEM) ? NULL : counted(REAL(malloc)(bytes));
}

EXPORTED void *calloc(size_t count, size_t bytes) {
    return fails(ALLOCATIONS, ENOMEM) ? NULL : counted(REAL(calloc)(count, bytes));
}

EXPORTED void *realloc(void *block, size_t bytes) {
    if (!block)
        return malloc(bytes);
    return fails(ALLOCATIONS, ENOMEM) ? NULL : REAL(realloc)(block, bytes);
}

EXPORTED void *aligned_alloc(size_t alignment, size_t bytes) {
    return fails(ALLOCATIONS, ENOMEM) ? NULL : counted(REAL(memalign)(alignment, bytes));
}

EXPORTED int posix_memalign(void **block, size_t alignment, size_t bytes) {
    void *made = aligned_alloc(alignment, bytes);
    if (made)
        *block = made;
    return made ? 0 : ENOMEM;
}

EXPORTED char *strdup(const char *text) {
    char *copy = state.kind == ALLOCATIONS && decide(true, ENOMEM) ? NULL : counted(REAL(malloc)(strlen(text) + 1));
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

EXPORTED void free(void *block) {
    state.blocks -= block != NULL;
    REAL(free)(block);
}

/* ---- Files ---- */

#define WRAP(kind, cause, type, name, parameters, arguments)      \
    type __real_##name parameters;                                \
    type __wrap_##name parameters {                               \
        return fails(kind, cause) ? -1 : __real_##name arguments; \
    }

WRAP(READS, EIO, ssize_t, pread64, (int file, void *data, size_t bytes, off_t at), (file, data, bytes, at))
WRAP(READS, EIO, ssize_t, read, (int file, void *data, size_t bytes), (file, data, bytes))
WRAP(WRITES, ENOSPC, ssize_t, pwrite64, (int file, const void *data, size_t bytes, off_t at), (file, data, bytes, at))
WRAP(WRITES, ENOSPC, int, ftruncate64, (int file, off_t size), (file, size))
WRAP(WRITES, EIO, int, rename, (const char *from, const char *to), (from, to))
WRAP(WRITES, EIO, int, unlink, (const char *path), (path))
WRAP(WRITES, ENOSPC, int, mkdir, (const char *path, mode_t mode), (path, mode))

/* Nothing here has to outlast a power cut. */
int __wrap_fsync(int file) {
    (void)file;
    return fails(WRITES, EIO) ? -1 : 0;
}

int __real_open64(const char *path, int flags, ...);

int __wrap_open64(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    return fails(flags & O_ACCMODE ? WRITES : READS, EMFILE) ? -1 : __real_open64(path, flags, mode);
}

/* ---- What a forked process cannot share ---- */

#define ANNOUNCE(type, name, parameters, arguments) \
    type __real_##name parameters;                  \
    type __wrap_##name parameters {                 \
        consult_chooser(true);                      \
        return __real_##name arguments;             \
    }

ANNOUNCE(char *, mkdtemp, (char *path), (path))
ANNOUNCE(int, mkstemp64, (char *path), (path))
ANNOUNCE(int, pthread_create, (pthread_t * thread, const pthread_attr_t *how, void *(*work)(void *), void *argument),
         (thread, how, work, argument))

DIR *__real_opendir(const char *path);
int __real_closedir(DIR *listing);

DIR *__wrap_opendir(const char *path) {
    state.listings++;
    DIR *listing = __real_opendir(path);
    state.listings -= !listing;
    return listing;
}

int __wrap_closedir(DIR *listing) {
    state.listings--;
    return __real_closedir(listing);
}

/* NOLINTEND(*-reserved-identifier,cert-dcl*,*-internal-linkage,*-parameter-name) */
