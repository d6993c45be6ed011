/* Products whose operands are rounded to 16-bit integers, with AVX-512 VNNI. Only this folder includes it. */
#pragma once

#include "matrix/algebra.h"

enum { BM_INT16_DEPTH = 384 }; /* the most terms of a sum that share a scale */

bool bm_int16_is_present(void);

/* out = alpha a b + beta out on the calling thread, for an `out` that is not transposed and an `a` that has columns.
 * With `gram`, b is aᵀ, and only the lower triangle comes out right. False if memory ran out. */
bool bm_int16_multiply(float alpha, bm_view a, bm_view b, float beta, bm_view out, bool gram);
