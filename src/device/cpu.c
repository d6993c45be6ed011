/* The CPU as a device. Its session is a pool of threads, or NULL. */
#include "base/memory.h"
#include "base/sizes.h"
#include "device/device.h"
#include "kernels/wide.h"

#include <stdlib.h>

enum { CHORE_FLOATS = 1 << 15 }; /* of a row operation that one thread takes at a time */

static void *allocate(void *pool, int64_t bytes, bm_error *err) {
    (void)pool;
    return bm_allocate(bytes, 1, err);
}

static void release(void *pool, void *address) {
    (void)pool;
    free(address);
}

static bool copy(void *pool, bm_direction direction, void *to, const void *from, int64_t bytes, bm_error *err) {
    (void)pool, (void)direction, (void)err;
    if (to != from)
        memcpy(to, from, (size_t)bytes);
    return true;
}

static void pin(void *pool, void *buffer, int64_t bytes) {
    (void)pool, (void)buffer, (void)bytes;
}

static bool multiply(void *pool, bm_dtype type, float alpha, bm_view a, bm_view b, float beta, bm_view out,
                     bm_error *err) {
    return bm_multiply_as(type, pool, alpha, a, b, beta, out, err);
}

static bool add_gram(void *pool, bm_dtype type, bm_view x, bool whole, bm_view out, bm_error *err) {
    if (!bm_gram_as(type, pool, 1, x, 1, out, err))
        return false;
    if (whole)
        bm_mirror_lower(pool, out);
    return true;
}

static bool solve(void *pool, bm_view triangle, bm_view out, bm_error *err) {
    (void)err;
    bm_solve_triangular(pool, triangle, out);
    return true;
}

static bool cholesky(void *pool, bm_view out, bool *positive, bm_error *err) {
    (void)err;
    *positive = bm_cholesky(pool, out);
    return true;
}

static void run_rows(const bm_row_op *op, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; row++)
        bm_row_op_run(op, row, 0, 1);
}

BM_WIDEN(run_rows, (const bm_row_op *op, int64_t first, int64_t end), (op, first, end))

static void row_chore(void *context, int64_t first, int64_t end) {
    const bm_row_op *op = context;
    BM_WIDEST(op->kernels, run_rows)(op, first, end);
}

static bool apply(void *pool, const bm_row_op *op, bm_error *err) {
    (void)err;
    bm_row_op own = *op;
    const bm_view domain = bm_row_op_domain(op);
    const int64_t width = op->kind == BM_ROWS_DOT ? op->a.cols : domain.cols;
    bm_pool_share(pool, domain.rows, bm_ceil_div(CHORE_FLOATS, width), row_chore, &own);
    return true;
}

/* It has no `round`: on the CPU, rounding/ runs the steps itself, with vector kernels. */
static const bm_driver CPU = {.version = BITMILL_VERSION,
                              .allocate = allocate,
                              .release = release,
                              .copy = copy,
                              .pin = pin,
                              .multiply = multiply,
                              .add_gram = add_gram,
                              .solve = solve,
                              .cholesky = cholesky,
                              .apply = apply};

bm_device bm_cpu_device(bm_pool *pool, const bm_kernels *kernels) {
    return (bm_device){.driver = &CPU, .session = pool, .kernels = kernels};
}

bool bm_device_is_cpu(const bm_device *device) {
    return device->driver == &CPU;
}

bm_pool *bm_device_pool(const bm_device *device) {
    return bm_device_is_cpu(device) ? device->session : NULL;
}
