/* Products whose operands are rounded to BF16 and whose sums are F32, through oneDNN. Only this folder includes it. */
#pragma once

#include "matrix/algebra.h"

/* As bm_products_load. */
const char *bm_bf16_load(void);

/* out = alpha a b + beta out on the calling thread, for an `out` that is not transposed and an `a` that has columns.
 * bm_bf16_load must have succeeded. False if memory ran out. */
bool bm_bf16_multiply(float alpha, bm_view a, bm_view b, float beta, bm_view out);
