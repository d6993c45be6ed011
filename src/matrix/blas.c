/* Loading the BLAS. */
#include "matrix/blas.h"

#include "base/sizes.h"
#include "matrix/algebra.h"
#include "matrix/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LEAST_PLACES = 25 };

static const char *const LIBRARIES[] = {
#ifdef __APPLE__
    "/System/Library/Frameworks/Accelerate.framework/Accelerate",
#else
    "libopenblas.so.0",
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
    pthread_mutex_t lock;
    pthread_cond_t vacancy;
    int free_places;             /* for callers; guarded by `lock` */
    int (*openmp_threads)(void); /* for the calling thread; NULL unless the library was built on OpenMP */
    void (*set_openmp_threads)(int count);
    bool serial;
    char name[128];
    char failure[512]; /* empty after success */
} loaded = {.once = PTHREAD_ONCE_INIT, .lock = PTHREAD_MUTEX_INITIALIZER, .vacancy = PTHREAD_COND_INITIALIZER};

static _Thread_local int callers_openmp_threads;

/* An OpenBLAS built on OpenMP goes by each caller's own setting, and would start a team for each of our threads. */
static void suspend_openmp(void) {
    if (!loaded.set_openmp_threads)
        return;
    callers_openmp_threads = loaded.openmp_threads();
    loaded.set_openmp_threads(1);
}

static void resume_openmp(void) {
    if (loaded.set_openmp_threads)
        loaded.set_openmp_threads(callers_openmp_threads);
}

/* A build without threads may have no locks either, as Debian's has none. Two callers then get wrong products. */
static void find_threading(void *library) {
    enum { SERIAL, PTHREADS, OPENMP };
    int (*get_parallel)(void) = NULL;
    int threading = bm_library_find(library, "openblas_get_parallel", &get_parallel) ? get_parallel() : PTHREADS;
    loaded.serial = threading == SERIAL;
    if (threading == OPENMP && bm_library_find(library, "omp_get_max_threads", &loaded.openmp_threads))
        bm_library_find(library, "omp_set_num_threads", &loaded.set_openmp_threads);
}

/* OpenBLAS goes by model numbers, and gives a CPU newer than itself kernels from 2004. We go by what the CPU can do.
 * This matters for as long as distributions ship an OpenBLAS older than their machines: Debian 12's is of 2022. */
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
    void *library = bm_library_open(LIBRARIES, settings, BM_COUNT(settings));
    if (!library) {
        snprintf(loaded.failure, sizeof loaded.failure, "%s", dlerror());
        return;
    }
    for (size_t i = 0; i < BM_COUNT(ROUTINES); i++)
        if (!bm_library_find(library, ROUTINES[i].symbol, (char *)&loaded.routines + ROUTINES[i].offset))
            snprintf(loaded.failure, sizeof loaded.failure, "the library lacks %s", ROUTINES[i].symbol);

    find_threading(library);
    loaded.free_places = loaded.serial ? 1 : places_in(library);

    /* The program that embeds us may have loaded it already, with threads. */
    void (*set_threads)(int) = NULL;
    suspend_openmp();
    if (bm_library_find(library, "openblas_set_num_threads", &set_threads))
        set_threads(1);
    resume_openmp();
    const char *(*core_name)(void) = NULL;
    if (bm_library_find(library, "openblas_get_corename", &core_name))
        snprintf(loaded.name, sizeof loaded.name, "OpenBLAS (%s%s)", core_name(),
                 loaded.serial ? "; a serial build, which takes one thread at a time: libopenblas0-pthread is faster"
                               : "");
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
    pthread_mutex_lock(&loaded.lock);
    while (!loaded.free_places)
        pthread_cond_wait(&loaded.vacancy, &loaded.lock);
    loaded.free_places--;
    pthread_mutex_unlock(&loaded.lock);
    suspend_openmp();
    return &loaded.routines;
}

void bm_blas_leave(void) {
    resume_openmp();
    pthread_mutex_lock(&loaded.lock);
    loaded.free_places++;
    pthread_cond_signal(&loaded.vacancy);
    pthread_mutex_unlock(&loaded.lock);
}
