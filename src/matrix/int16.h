/* Products whose operands are rounded to 16-bit integers. All stay on the calling thread unless they take a pool. */
#pragma once

#include "matrix/algebra.h"

enum { BM_INT16_LANES = 16 };

typedef enum bm_int16_variant { BM_INT16_NONE, BM_INT16_AVX2, BM_INT16_VNNI } bm_int16_variant;

/* The best that this CPU has. It has all before that too. Nothing below may be called with none. */
bm_int16_variant bm_int16_best(void);

/* Than F32, which AVX-512 without VNNI multiplies at a higher rate. */
bool bm_int16_is_faster(void);

/* out = alpha a b + beta out, for an `out` that is not transposed and an `a` that has columns. With `gram`, b is aᵀ,
 * and only the lower triangle comes out right. False if memory ran out. */
bool bm_int16_multiply(bm_int16_variant variant, float alpha, bm_view a, bm_view b, float beta, bm_view out, bool gram);

/* A square matrix that is rounded and laid out once, to be the right operand of many products with few rows. */
typedef struct bm_int16_square bm_int16_square;

/* With `lower`, only what lies below the diagonal may be used. The result is freed by free(). */
int64_t bm_int16_square_bytes(int64_t side, bool lower);
bm_int16_square *bm_int16_square_new(bm_int16_variant variant, bm_pool *pool, bm_view square, bool lower,
                                     bm_error *err);

/* out = a times the part of the square that starts at `row` and `col`, both multiples of BM_INT16_LANES. `a` has
 * columns, and `out` is not transposed. */
bool bm_int16_multiply_square(bm_view a, const bm_int16_square *square, int64_t row, int64_t col, bm_view out,
                              bm_error *err);
