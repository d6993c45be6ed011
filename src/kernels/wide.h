/* Plain loops of the layers above, which the compiler vectorises. They stay out of the table of kernels because they
 * take those layers' types, and some are shared with the GPU. Each is compiled once for each level, and the table's
 * level picks the copy, so --cpu reaches them too.
 *
 *     static void halve(float *x, int n) {…}
 *     BM_WIDEN(halve, (float *x, int n), (x, n))
 *     …
 *     BM_WIDEST(kernels, halve)(x, n); */
#pragma once

#include "kernels/kernels.h"

#if defined(__x86_64__)

/* At these levels, a table's `name` is the very address. */
extern const char BM_LEVEL_AVX2[], BM_LEVEL_AVX512[];

#define BM_WIDEN(loop, parameters, arguments)                                          \
    __attribute__((flatten, target("avx2"))) static void loop##_avx2 parameters {      \
        loop arguments;                                                                \
    }                                                                                  \
    __attribute__((flatten, target("avx512f"))) static void loop##_avx512 parameters { \
        loop arguments;                                                                \
    }

#define BM_WIDEST(kernels, loop) \
    ((kernels)->name == BM_LEVEL_AVX512 ? loop##_avx512 : (kernels)->name == BM_LEVEL_AVX2 ? loop##_avx2 : (loop))

#else /* every arm64 has NEON, so the one copy uses it */

#define BM_WIDEN(loop, parameters, arguments)
#define BM_WIDEST(kernels, loop) (loop)

#endif
