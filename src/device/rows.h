/* The operations between products, which take each row of a matrix alone. One definition serves every device: a CPU
 * thread runs a whole row, and a GPU's threads each run every `step`th column of one. */
#pragma once

#include "kernels/formulas.h"
#include "matrix/algebra.h"

#include <float.h>
#include <math.h>

/* Below, f is `alpha` times the row's entry in `factors`. */
typedef enum bm_row_kind {
    BM_ROWS_FILL,       /* out = shift */
    BM_ROWS_COMBINE,    /* out = f (a + beta b) + shift; `b` may be absent */
    BM_ROWS_GATHER,     /* out[r][c] = a[places[r]][columns[c]] */
    BM_ROWS_SCATTER,    /* out[places[r]] += f a[r]; no place comes twice */
    BM_ROWS_GLU,        /* out = glu(a, b) */
    BM_ROWS_GATE_SLOPE, /* out *= the derivative of that by a */
    BM_ROWS_UP_SLOPE,   /* out *= its derivative by b */
    BM_ROWS_DOT,        /* out, one column, += the product of each row of `a` with that of `b` */
    BM_ROWS_LOWER,      /* out = the lower triangle of a, each column divided by its entry in `b` if that is there */
    BM_ROWS_SUM,        /* out, one row, = the sum of a's rows */
    BM_ROWS_FLAG        /* out, one column, gets NaN wherever the row of `a` holds a number that is not finite */
} bm_row_kind;

/* Everything that it points to is in the device's memory. No view is transposed. A view with stride 0 repeats one row,
 * and `out` may be `a` or `b` in the kinds that keep each number in its place. */
typedef struct bm_row_op {
    bm_row_kind kind;
    bm_view out, a, b;
    float alpha, beta, shift;
    const float *factors;            /* [rows], or NULL for ones */
    const int32_t *places, *columns; /* each may be NULL, for 0, 1, 2, … */
    bm_glu glu;
    const struct bm_kernels *kernels; /* the CPU's level, which bm_device_apply fills in */
} bm_row_op;

/* The rows and columns that the operation goes over. */
BM_INLINE bm_view bm_row_op_domain(const bm_row_op *op) {
    return op->kind == BM_ROWS_SCATTER || op->kind == BM_ROWS_FLAG ? op->a : op->out;
}

BM_INLINE float *bm_row_of(bm_view view, int64_t row) {
    return view.data ? view.data + row * view.stride : NULL;
}

#define BM_EACH_COLUMN(c) for (int64_t c = first; (c) < cols; (c) += step)

BM_INLINE void bm_row_op_run(const bm_row_op *op, int64_t row, int64_t first, int64_t step) {
    const int64_t cols = bm_row_op_domain(op).cols, place = op->places ? op->places[row] : row;
    const float f = op->factors ? op->alpha * op->factors[row] : op->alpha, beta = op->beta, shift = op->shift;
    float *out = bm_row_of(op->out, op->kind == BM_ROWS_SCATTER ? place : row);
    const float *a = bm_row_of(op->a, op->kind == BM_ROWS_GATHER ? place : row), *b = bm_row_of(op->b, row);
    const bm_glu glu = op->glu;
    const int32_t *columns = op->columns;
    int flagged = 0;
    switch (op->kind) {
    case BM_ROWS_FILL:
        BM_EACH_COLUMN (c)
            out[c] = shift;
        break;
    case BM_ROWS_COMBINE:
        BM_EACH_COLUMN (c)
            out[c] = f * (b ? a[c] + beta * b[c] : a[c]) + shift;
        break;
    case BM_ROWS_GATHER:
        BM_EACH_COLUMN (c)
            out[c] = columns ? a[columns[c]] : a[c];
        break;
    case BM_ROWS_SCATTER:
        BM_EACH_COLUMN (c)
            out[c] += f * a[c];
        break;
    case BM_ROWS_GLU:
        BM_EACH_COLUMN (c)
            out[c] = bm_glu_of(a[c], b[c], glu);
        break;
    case BM_ROWS_GATE_SLOPE:
        BM_EACH_COLUMN (c)
            out[c] *= bm_glu_gate_slope(a[c], b[c], glu);
        break;
    case BM_ROWS_UP_SLOPE:
        BM_EACH_COLUMN (c)
            out[c] *= bm_glu_up_slope(a[c], b[c], glu);
        break;
    case BM_ROWS_DOT:
        BM_EACH_COLUMN (c)
            out[c] += bm_dot_by_parts(a, b, op->a.cols);
        break;
    case BM_ROWS_LOWER:
        BM_EACH_COLUMN (c)
            out[c] = c > row ? 0 : b ? a[c] / b[c] : a[c];
        break;
    case BM_ROWS_SUM:
        BM_EACH_COLUMN (c) {
            float sum = 0;
            for (int64_t r = 0; r < op->a.rows; r++)
                sum += a[r * op->a.stride + c];
            out[c] = sum;
        }
        break;
    case BM_ROWS_FLAG:
        BM_EACH_COLUMN (c)
            flagged |= !(fabsf(a[c]) <= FLT_MAX);
        if (flagged)
            *out = NAN;
        break;
    }
}
