/* Products and factorisations of F32 matrices in memory: the one door to a BLAS.
 *
 * Every operation takes a pool to spread over, or NULL to stay on the calling thread.
 * Work is cut by the shapes alone, so the result has the same bits for any pool. It may differ between machines. */
#pragma once

#include "base/dtype.h"
#include "base/pool.h"

/* The rows of a product whose left side is not transposed may be taken apart at multiples of this: no bit changes. */
enum { BM_PRODUCT_ROWS = 512 };

/* Rows of floats that someone else owns, or their transpose. No side reaches 2^31. */
typedef struct bm_view {
    float *data;
    int64_t rows, cols; /* as seen */
    int64_t stride;     /* floats from one row in memory to the next */
    bool transposed;    /* element (r, c) is data[c * stride + r] */
} bm_view;

/* Operations write only to the view that they call `out`, so inputs may be constant. */
static inline bm_view bm_view_of(const float *data, int64_t rows, int64_t cols) {
    return (bm_view){.data = (float *)data, .rows = rows, .cols = cols, .stride = cols};
}

static inline bm_view bm_view_transpose(bm_view view) {
    return (bm_view){view.data, view.cols, view.rows, view.stride, !view.transposed};
}

static inline float *bm_view_at(bm_view view, int64_t row, int64_t col) {
    return view.data + (view.transposed ? col * view.stride + row : row * view.stride + col);
}

static inline bm_view bm_view_part(bm_view view, int64_t first_row, int64_t rows, int64_t first_col, int64_t cols) {
    return (bm_view){bm_view_at(view, first_row, first_col), rows, cols, view.stride, view.transposed};
}

static inline bm_view bm_view_rows(bm_view view, int64_t first, int64_t count) {
    return bm_view_part(view, first, count, 0, view.cols);
}

static inline bm_view bm_view_cols(bm_view view, int64_t first, int64_t count) {
    return bm_view_part(view, 0, view.rows, first, count);
}

/* Loads the BLAS, once for the process. It must have succeeded before any operation below. Jobs that never call it pay
 * neither its start-up time nor its memory. */
bool bm_algebra_load(bm_error *err);

/* The library and the kernels that it runs, once loaded: "OpenBLAS (SkylakeX)". */
const char *bm_algebra_name(void);

/* The resident memory that the BLAS comes to hold, beyond its loading, when this many threads use it. */
int64_t bm_algebra_bytes(int threads);

/* out = alpha a b + beta out. With beta 0, `out` need not be initialised. */
void bm_multiply(bm_pool *pool, float alpha, bm_view a, bm_view b, float beta, bm_view out);

/* The lower triangle of out = alpha xᵀ x + beta out, for x of [samples, n]. Here and below, a square matrix that is
 * written is not a transposed view, and what lies above its diagonal is neither read nor written. */
void bm_gram(bm_pool *pool, float alpha, bm_view x, float beta, bm_view out);

/* Loads what products of such operands need, once for the process. Gives NULL, or why there are none here. */
const char *bm_products_load(bm_dtype operands);
int64_t bm_products_extra_bytes(bm_dtype operands, int threads); /* as bm_algebra_bytes, and on top of it */

/* Whether the CPU has AMX for BF16. */
bool bm_cpu_has_amx(void);

/* The two products again, with operands of `type`. BM_F32 is the above. BM_BF16 and BM_I16 round the operands first,
 * the latter under a scale for each stretch of a row or column, and are nearly twice as fast. They can run out of
 * memory, and their Gram matrices spoil what lies above the diagonal. */
bool bm_multiply_as(bm_dtype type, bm_pool *pool, float alpha, bm_view a, bm_view b, float beta, bm_view out,
                    bm_error *err);
bool bm_gram_as(bm_dtype type, bm_pool *pool, float alpha, bm_view x, float beta, bm_view out, bm_error *err);

/* Copies the lower triangle onto the upper. */
void bm_mirror_lower(bm_pool *pool, bm_view out);

/* Replaces the lower triangle of a symmetric matrix by L, where L Lᵀ is the matrix. False, leaving it spoiled, if the
 * matrix is not positive definite or not finite. */
bool bm_cholesky(bm_pool *pool, bm_view out);

/* out = T⁻¹ out, where T is the lower triangle of `triangle`, or for a transposed view the transpose of that.
 * For out T⁻¹, transpose both. */
void bm_solve_triangular(bm_pool *pool, bm_view triangle, bm_view out);
