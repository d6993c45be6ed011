#include "kernels/levels.h"

#include "base/sizes.h"
#include "kernels/wide.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>

const char BM_LEVEL_AVX2[] = "avx2", BM_LEVEL_AVX512[] = "avx512";

/* The compiler's test also asks whether the system saves the wide registers. Not every compiler's knows F16C. */
static bool has_avx2(void) {
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
           (ecx & bit_F16C);
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
}
#endif

/* Each level builds on those before it. */
static const struct {
    const char *name;
    bool (*is_present)(void); /* NULL: on every CPU of the architecture */
    void (*add)(bm_kernels *kernels);
} LEVELS[] = {
    {"scalar", NULL, NULL},
#if defined(__x86_64__)
    {BM_LEVEL_AVX2, has_avx2, bm_kernels_add_avx2},
    {BM_LEVEL_AVX512, has_avx512, bm_kernels_add_avx512},
#elif defined(__aarch64__)
    {"neon", NULL, bm_kernels_add_neon},
#endif
};

bool bm_kernels_select(const char *level, bm_kernels *kernels) {
    *kernels = BM_PORTABLE;
    for (size_t i = 0; i < BM_COUNT(LEVELS) && (!LEVELS[i].is_present || LEVELS[i].is_present()); i++) {
        if (LEVELS[i].add)
            LEVELS[i].add(kernels);
        kernels->name = LEVELS[i].name;
        if (level && strcmp(level, kernels->name) == 0)
            return true;
    }
    return !level;
}
