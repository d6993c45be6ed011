/* A logical matrix, [outputs, inputs], over stored tensors of any encoding: all of one, one expert of a stack, half of
 * a fused pair, a transposed one, or several joined. It is a small value that borrows from its source. */
#pragma once

#include "format/packing/stored.h"

/* Each is undone by the one of the other sign. */
typedef enum bm_function { BM_LOG_OF_NEGATED = -2, BM_LOG, BM_AS_IT_IS, BM_EXP, BM_NEGATED_EXP } bm_function;

typedef struct bm_matrix {
    int64_t rows, cols;

    /* What lies underneath: the rows of `stored`, or else those of `pieces`, one after another or taken in turn. */
    const bm_stored *stored;
    const struct bm_matrix *pieces;
    int32_t piece_count;
    bool interleaved;

    /* Element (r, c) is underneath at (first_row + r * row_step, c),
     * or if transposed at (first_row + c * row_step, first_col + r * col_step). */
    bool transposed;
    int64_t first_row, row_step, first_col, col_step;

    int64_t width; /* of the rows underneath; a plain tensor can be seen at any width that divides it */
    float addend;  /* added to every value */
    float factor;  /* by which every value is multiplied; 0 for none */

    bm_function function;         /* applied to every value */
    const bm_order *column_order; /* in which each row's values are then put, or NULL; some metadata owns it */
} bm_matrix;

/* All of `stored`, a stack as one tall matrix. */
bm_matrix bm_matrix_of(const bm_stored *stored);

/* A plain tensor of any shape as one column of its elements. */
bm_matrix bm_matrix_column(const bm_stored *stored);

/* Rows first, first + step, … */
bm_matrix bm_matrix_rows(bm_matrix matrix, int64_t first, int64_t count, int64_t step);

/* Of a matrix that is not transposed, or that has all the rows of a transposed one. */
bm_matrix bm_matrix_transpose(bm_matrix matrix);

/* `pieces` have equal widths, and equal heights if interleaved. They must outlive the result, and stay
 * as they are for as long as any reader that has read it. */
bm_matrix bm_matrix_join(const bm_matrix *pieces, int count, bool interleaved);

/* The view of which two are the even and the odd rows. False, leaving `whole` as it is, if there is none. */
bool bm_matrix_reunite(const bm_matrix halves[2], bm_matrix *whole);

/* Whether its values are other than those underneath, or elsewhere in their row. */
static inline bool bm_matrix_is_altered(const bm_matrix *matrix) {
    return matrix->addend != 0 || matrix->factor != 0 || matrix->function || matrix->column_order;
}

/* Whether its rows are rows of one stored module, so that codes can be read as well as values. */
static inline bool bm_matrix_is_direct(const bm_matrix *matrix) {
    return matrix->stored && !matrix->transposed && !bm_matrix_is_altered(matrix);
}

/* Whether they are the same view of the same thing. */
bool bm_matrix_equal(const bm_matrix *a, const bm_matrix *b);

/* The stored module under its first row, for messages. */
const bm_stored *bm_matrix_origin(const bm_matrix *matrix);
