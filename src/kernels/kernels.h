/* Kernels only compute: no allocation, no threads, no state. Each has a portable C definition, and every vector variant
 * gives the same bits. Pointers need no alignment. This folder needs nothing but libc. */
#pragma once

#include "base/dtype.h"

#include <stddef.h>

typedef struct bm_kernels {
    const char *name; /* "scalar", "avx2", "avx512" or "neon" */

    /* To F32. Gives the largest magnitude, which is not finite if any value is not. From F32, `from` may be `to`. */
    float (*widen[BM_KERNEL_DTYPES])(const void *from, float *to, size_t count);

    /* From F32, to nearest even. BF16 and F16 overflow to infinity and E4M3 saturates; E8M0 takes powers of two. */
    void (*narrow[BM_KERNEL_DTYPES])(const float *from, void *to, size_t count);

    /* 32-bit elements, [rows][cols] to [cols][rows]. Strides count elements. */
    void (*transpose_words)(const void *from, size_t from_stride, void *to, size_t to_stride, size_t rows, size_t cols);
} bm_kernels;

/* Fills `kernels` for the named level, or for NULL the best one. False if this CPU or build lacks it. */
bool bm_kernels_select(const char *level, bm_kernels *kernels);
