/* Loading the BLAS. */
#include "matrix/blas.h"

#include "base/sizes.h"
#include "matrix/algebra.h"
#include "matrix/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { LEAST_PLACES = 25, WAIT_NANOSECONDS = 500000 };

static const char *const LIBRARIES[] = {
#ifdef __APPLE__
    "/System/Library/Frameworks/Accelerate.framework/Accelerate",
#else
    "libopenblas.so.0",
#endif
#ifdef BM_OPENBLAS
    BM_OPENBLAS,
#endif
    NULL,
};

static const struct {
    const char *symbol;
    size_t offset;
} ROUTINES[] = {
    {"cblas_sgemm", offsetof(bm_blas, sgemm)}, {"cblas_sgemv", offsetof(bm_blas, sgemv)},
    {"cblas_ssyrk", offsetof(bm_blas, ssyrk)}, {"cblas_strsm", offsetof(bm_blas, strsm)},
    {"spotrf_", offsetof(bm_blas, spotrf)},
};

static struct {
    pthread_once_t once;
    bm_blas routines;
    atomic_int free_places; /* for callers */
    char name[64];
    char failure[512]; /* empty after success */
} loaded = {.once = PTHREAD_ONCE_INIT};

/* OpenBLAS goes by model numbers, and gives a CPU newer than itself kernels from 2004. We go by what the CPU can do. */
static const char *core_type(void) {
    if (getenv("OPENBLAS_CORETYPE"))
        return NULL;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
        return "SkylakeX";
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return "Haswell";
#endif
    return NULL;
}

/* OpenBLAS has two buffers for each thread that it was built for, and at least 50. With more callers at once it prints,
 * and in the end exits. Half are left to the program that embeds us. */
static int places_in(void *library) {
    static const char KEY[] = "MAX_THREADS=";
    const char *(*configuration)(void) = NULL;
    if (!bm_library_find(library, "openblas_get_config", &configuration))
        return INT_MAX;
    const char *threads = strstr(configuration(), KEY);
    return (int)bm_max(LEAST_PLACES, threads ? strtol(threads + strlen(KEY), NULL, 10) : 0);
}

static void load(void) {
    const bm_library_setting settings[] = {{"OPENBLAS_NUM_THREADS", "1"}, {"OPENBLAS_CORETYPE", core_type()}};
    void *library = bm_library_open(LIBRARIES, settings);
    if (!library) {
        snprintf(loaded.failure, sizeof loaded.failure, "%s", dlerror());
        return;
    }
    for (size_t i = 0; i < BM_COUNT(ROUTINES); i++)
        if (!bm_library_find(library, ROUTINES[i].symbol, (char *)&loaded.routines + ROUTINES[i].offset))
            snprintf(loaded.failure, sizeof loaded.failure, "the library lacks %s", ROUTINES[i].symbol);

    loaded.free_places = places_in(library);

    /* The program that embeds us may have loaded it already, with threads. */
    void (*set_threads)(int) = NULL;
    if (bm_library_find(library, "openblas_set_num_threads", &set_threads))
        set_threads(1);
    const char *(*core_name)(void) = NULL;
    if (bm_library_find(library, "openblas_get_corename", &core_name))
        snprintf(loaded.name, sizeof loaded.name, "OpenBLAS (%s)", core_name());
    else
        snprintf(loaded.name, sizeof loaded.name, "Accelerate");
}

bool bm_algebra_load(bm_error *err) {
    pthread_once(&loaded.once, load);
    if (loaded.failure[0])
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "this job needs OpenBLAS, which cannot be loaded (%s); install it (libopenblas0 on Debian and "
                       "Ubuntu)",
                       loaded.failure);
    return true;
}

const char *bm_algebra_name(void) {
    return loaded.name;
}

int64_t bm_algebra_bytes(int threads) {
    return (2 + 3 * threads) * BM_MIB; /* its code, and the packed copies of one tile's operands */
}

const bm_blas *bm_blas_enter(void) {
    while (atomic_fetch_sub(&loaded.free_places, 1) <= 0) {
        loaded.free_places++;
        nanosleep(&(struct timespec){.tv_nsec = WAIT_NANOSECONDS}, NULL);
    }
    return &loaded.routines;
}

void bm_blas_leave(void) {
    loaded.free_places++;
}
