#include "matrix/algebra.h"

#include "base/sizes.h"
#include "matrix/bf16.h"
#include "matrix/blas.h"
#include "matrix/int16.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

enum {
    TILE = 512,  /* the usual side of one task's output: the BLAS is at full speed, and its buffers stay small */
    PANEL = 128, /* the same for triangular work, which has less to share out */
    VECTOR = 16
};

/* One side cut into nearly equal parts. */
typedef struct {
    int64_t length, size, count;
} cut;

static cut cut_side(int64_t length, int64_t most) {
    int64_t size = length ? bm_round_up(bm_ceil_div(length, bm_ceil_div(length, most)), VECTOR) : 1;
    return (cut){length, size, bm_ceil_div(length, size)};
}

static int64_t part_length(cut side, int64_t index) {
    return bm_min(side.size, side.length - index * side.size);
}

static bm_view rows_of(bm_view view, cut side, int64_t index) {
    return bm_view_rows(view, index * side.size, part_length(side, index));
}

static bm_view cols_of(bm_view view, cut side, int64_t index) {
    return bm_view_cols(view, index * side.size, part_length(side, index));
}

typedef struct operation {
    void (*part)(struct operation *self, int64_t index);
    float alpha, beta;
    bm_view a, b, out;
    cut down, across;
    bm_dtype operands;
    atomic_bool out_of_memory;
} operation;

static void run_parts(void *context, int64_t first, int64_t end) {
    operation *work = context;
    for (int64_t index = first; index < end; index++)
        work->part(work, index);
}

static void run(bm_pool *pool, operation *work, int64_t parts) {
    bm_pool_share(pool, parts, 1, run_parts, work);
}

static enum CBLAS_TRANSPOSE turn(bool transposed) {
    return transposed ? CblasTrans : CblasNoTrans;
}

/* The BLAS refuses a stride of 0 even where there is nothing to read. */
static int stride(bm_view view) {
    return (int)bm_max(view.stride, 1);
}

/* ---- Products ---- */

const char *bm_products_load(bm_dtype operands) {
    if (operands == BM_I16)
        return bm_int16_best() ? NULL : "they need a CPU with AVX2";
    return operands == BM_BF16 ? bm_bf16_load() : NULL;
}

/* Copies of the largest tile's operands; for BF16 also oneDNN's own, and its generated code. */
int64_t bm_products_extra_bytes(bm_dtype operands, int threads) {
    return (operands == BM_BF16 ? 2 + 6 * threads : operands == BM_I16 ? 2 * threads : 0) * BM_MIB;
}

static void multiply_in_f32(float alpha, bm_view a, bm_view b, float beta, bm_view out) {
    if (out.rows > 1 || a.transposed || !a.cols) {
        BM_BLAS(sgemm, CblasRowMajor, turn(a.transposed), turn(b.transposed), (int)out.rows, (int)out.cols, (int)a.cols,
                alpha, a.data, stride(a), b.data, stride(b), beta, out.data, stride(out));
        return;
    }
    /* One row: sgemm would copy all of b first. Some sgemv multiply by a zero beta, and so keep a NaN. */
    if (beta == 0)
        memset(out.data, 0, (size_t)out.cols * sizeof(float));
    bm_view stored = b.transposed ? bm_view_transpose(b) : b;
    BM_BLAS(sgemv, CblasRowMajor, turn(!b.transposed), (int)stored.rows, (int)stored.cols, alpha, b.data, stride(b),
            a.data, 1, beta, out.data, 1);
}

/* `gram` says that b is aᵀ, and that the lower triangle would do. */
static void multiply_tile(operation *work, bm_view a, bm_view b, bm_view out, bool gram) {
    if (work->operands == BM_F32 || !a.cols)
        multiply_in_f32(work->alpha, a, b, work->beta, out);
    else if (!(work->operands == BM_I16 ? bm_int16_multiply(bm_int16_best(), work->alpha, a, b, work->beta, out, gram)
                                        : bm_bf16_multiply(work->alpha, a, b, work->beta, out)))
        work->out_of_memory = true;
}

static bool run_product(bm_pool *pool, operation *work, bm_error *err) {
    run(pool, work, work->down.count * work->across.count);
    return !work->out_of_memory || bm_fail(err, BITMILL_ERROR_MEMORY, "out of memory for a matrix product");
}

static void multiply_part(operation *work, int64_t index) {
    int64_t i = index / work->across.count, j = index % work->across.count;
    multiply_tile(work, rows_of(work->a, work->down, i), cols_of(work->b, work->across, j),
                  cols_of(rows_of(work->out, work->down, i), work->across, j), false);
}

bool bm_multiply_as(bm_dtype type, bm_pool *pool, float alpha, bm_view a, bm_view b, float beta, bm_view out,
                    bm_error *err) {
    if (out.transposed)
        return bm_multiply_as(type, pool, alpha, bm_view_transpose(b), bm_view_transpose(a), beta,
                              bm_view_transpose(out), err);
    /* Each tile packs its operands anew, so tiles grow where there are plenty of them. */
    const int64_t most = (a.transposed ? out.rows : out.cols) >= 8 * TILE ? 2 * TILE : TILE;
    const cut bands = {out.rows, BM_PRODUCT_ROWS, bm_ceil_div(out.rows, BM_PRODUCT_ROWS)};
    operation work = {multiply_part,
                      alpha,
                      beta,
                      a,
                      b,
                      out,
                      a.transposed ? cut_side(out.rows, most) : bands,
                      cut_side(out.cols, most),
                      .operands = type};
    return run_product(pool, &work, err);
}

void bm_multiply(bm_pool *pool, float alpha, bm_view a, bm_view b, float beta, bm_view out) {
    bm_multiply_as(BM_F32, pool, alpha, a, b, beta, out, NULL);
}

/* In 16 bits the diagonal's tiles must have the same rounded operands as the rest, or the sum might not be positive. */
static void gram_part(operation *work, int64_t index) {
    int64_t i = index / work->down.count, j = index % work->down.count;
    if (j > i)
        return;
    bm_view left = bm_view_transpose(cols_of(work->a, work->down, i));
    bm_view out = cols_of(rows_of(work->out, work->down, i), work->down, j);
    if (j < i || work->operands != BM_F32)
        multiply_tile(work, left, cols_of(work->a, work->down, j), out, j == i);
    else
        BM_BLAS(ssyrk, CblasRowMajor, CblasLower, turn(left.transposed), (int)out.rows, (int)left.cols, work->alpha,
                left.data, stride(left), work->beta, out.data, stride(out));
}

bool bm_gram_as(bm_dtype type, bm_pool *pool, float alpha, bm_view x, float beta, bm_view out, bm_error *err) {
    cut side = cut_side(out.rows, TILE);
    operation work = {gram_part, alpha, beta, .a = x, .out = out, side, side, type};
    return run_product(pool, &work, err);
}

void bm_gram(bm_pool *pool, float alpha, bm_view x, float beta, bm_view out) {
    bm_gram_as(BM_F32, pool, alpha, x, beta, out, NULL);
}

/* In bands, so that writes fill whole cache lines. */
static void mirror_part(operation *work, int64_t index) {
    const bm_view out = work->out;
    const int64_t top = index * VECTOR, end = bm_min(top + VECTOR, out.rows);
    for (int64_t c = 0; c < end; c++)
        for (int64_t r = bm_max(top, c + 1); r < end; r++)
            out.data[c * out.stride + r] = out.data[r * out.stride + c];
}

void bm_mirror_lower(bm_pool *pool, bm_view out) {
    run(pool, &(operation){mirror_part, .out = out}, bm_ceil_div(out.rows, VECTOR));
}

/* ---- Triangles ---- */

/* Halves the triangle until it is small, so that most of the work is products, which run faster than strsm. */
static void solve_columns(bm_view triangle, bm_view out) {
    int64_t n = triangle.rows;
    if (n <= PANEL) {
        bm_view stored = out.transposed ? bm_view_transpose(out) : out;
        BM_BLAS(strsm, CblasRowMajor, out.transposed ? CblasRight : CblasLeft, CblasLower,
                turn(triangle.transposed != out.transposed), CblasNonUnit, (int)stored.rows, (int)stored.cols, 1,
                triangle.data, stride(triangle), out.data, stride(out));
        return;
    }
    int64_t half = bm_round_up(n / 2, VECTOR);
    int64_t start[2] = {0, half}, length[2] = {half, n - half};
    int first = triangle.transposed, second = !first; /* an upper triangle is solved from its end */
    bm_view known = bm_view_rows(out, start[first], length[first]);
    bm_view rest = bm_view_rows(out, start[second], length[second]);
    solve_columns(bm_view_part(triangle, start[first], length[first], start[first], length[first]), known);
    bm_multiply(NULL, -1, bm_view_part(triangle, start[second], length[second], start[first], length[first]), known, 1,
                rest);
    solve_columns(bm_view_part(triangle, start[second], length[second], start[second], length[second]), rest);
}

static void solve_part(operation *work, int64_t index) {
    solve_columns(work->a, cols_of(work->out, work->across, index));
}

void bm_solve_triangular(bm_pool *pool, bm_view triangle, bm_view out) {
    operation work = {solve_part, .a = triangle, .out = out, .across = cut_side(out.cols, 2 * PANEL)};
    run(pool, &work, out.rows ? work.across.count : 0);
}

static bool factor_small(bm_view out) {
    int n = (int)out.rows, step = stride(out), info = 0;
    BM_BLAS(spotrf, "U", &n, out.data, &step, &info, 1); /* Fortran's upper triangle is our lower */
    for (int64_t i = 0; i < n && !info; i++)
        info = !isfinite(*bm_view_at(out, i, i));
    return !info;
}

bool bm_cholesky(bm_pool *pool, bm_view out) {
    int64_t n = out.rows, half = bm_round_up(n / 2, VECTOR);
    if (n <= PANEL)
        return factor_small(out);
    bm_view corner = bm_view_part(out, 0, half, 0, half), rest = bm_view_part(out, half, n - half, half, n - half);
    bm_view beside = bm_view_transpose(bm_view_part(out, half, n - half, 0, half));
    if (!bm_cholesky(pool, corner))
        return false;
    bm_solve_triangular(pool, corner, beside);
    bm_gram(pool, -1, beside, 1, rest);
    return bm_cholesky(pool, rest);
}
