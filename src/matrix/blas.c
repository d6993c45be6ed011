/* Loading the BLAS. OpenBLAS starts a thread for each core and picks its kernels as it is loaded, and only the
 * environment can tell it otherwise, so it is opened at run time and not linked. */
#include "matrix/blas.h"

#include "base/sizes.h"
#include "matrix/algebra.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const LIBRARIES[] = {
#ifdef __APPLE__
    "/System/Library/Frameworks/Accelerate.framework/Accelerate",
#else
    "libopenblas.so.0",
#endif
#ifdef BM_OPENBLAS
    BM_OPENBLAS,
#endif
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

/* Opens the library under our settings, and leaves the environment as it was. */
static void *open_library(void) {
    struct {
        const char *name, *value;
        char *before;
    } settings[] = {{"OPENBLAS_NUM_THREADS", "1", NULL}, {"OPENBLAS_CORETYPE", core_type(), NULL}};
    for (size_t i = 0; i < BM_COUNT(settings); i++) {
        const char *before = getenv(settings[i].name);
        if (before && !(settings[i].before = strdup(before)))
            settings[i].value = NULL;
        if (settings[i].value)
            setenv(settings[i].name, settings[i].value, 1);
    }
    void *library = NULL;
    for (size_t i = 0; i < BM_COUNT(LIBRARIES) && !library; i++)
        library = dlopen(LIBRARIES[i], RTLD_NOW | RTLD_LOCAL);
    for (size_t i = 0; i < BM_COUNT(settings); i++) {
        if (settings[i].before)
            setenv(settings[i].name, settings[i].before, 1);
        else if (settings[i].value)
            unsetenv(settings[i].name);
        free(settings[i].before);
    }
    return library;
}

/* `function` is the address of a function pointer, to which ISO C cannot convert what dlsym gives. */
static bool find(void *library, const char *symbol, void *function) {
    void *address = dlsym(library, symbol);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

static void load(void) {
    void *library = open_library();
    if (!library) {
        snprintf(loaded.failure, sizeof loaded.failure, "%s", dlerror());
        return;
    }
    for (size_t i = 0; i < BM_COUNT(ROUTINES); i++)
        if (!find(library, ROUTINES[i].symbol, (char *)&loaded.routines + ROUTINES[i].offset))
            snprintf(loaded.failure, sizeof loaded.failure, "the library lacks %s", ROUTINES[i].symbol);

    /* The program that embeds us may have loaded it already, with threads. */
    void (*set_threads)(int) = NULL;
    if (find(library, "openblas_set_num_threads", &set_threads))
        set_threads(1);
    const char *(*core_name)(void) = NULL;
    if (find(library, "openblas_get_corename", &core_name))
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

const bm_blas *bm_blas_routines(void) {
    return &loaded.routines;
}
