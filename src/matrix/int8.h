/* Products of a few rows with a matrix that is met again and again, where an error of a percent or two does no harm.
 * The matrix is packed once, to at most 8 bits under a scale for each row. The inputs are rounded to at most 7, under a
 * scale for each 64. Every variant gives the same bits. */
#pragma once

#include "matrix/algebra.h"

/* The base is AVX2, or on arm64 the dot products of NEON. */
typedef enum bm_int8_variant { BM_INT8_NONE, BM_INT8_BASE, BM_INT8_AVX512, BM_INT8_VNNI } bm_int8_variant;

/* The best that this CPU has. It has all before that too. Nothing below may be called with none. */
bm_int8_variant bm_int8_best(void);

/* The floats that a packed matrix takes, and the scratch of a product with so many rows of inputs. */
int64_t bm_int8_matrix_floats(int64_t rows, int64_t cols);
int64_t bm_int8_scratch_floats(int64_t rows, int64_t cols);

void bm_int8_pack(bm_pool *pool, bm_view matrix, float *packed);

/* out = alpha x Wᵀ, or with `adding`, out += that. W is [out.cols][x.cols], and no view is transposed. A row of x that
 * is not finite gives such a row. */
void bm_int8_multiply(bm_int8_variant variant, bm_pool *pool, float alpha, bm_view x, const float *packed, bool adding,
                      bm_view out, float *scratch);
