#include "source/matrix.h"

static bm_matrix plain_view(int64_t rows, int64_t cols) {
    return (bm_matrix){.rows = rows, .cols = cols, .row_step = 1, .col_step = 1, .width = cols};
}

bm_matrix bm_matrix_of(const bm_stored *stored) {
    bm_matrix matrix = plain_view(bm_stored_rows(stored), stored->cols);
    matrix.stored = stored;
    return matrix;
}

bm_matrix bm_matrix_column(const bm_stored *stored) {
    bm_matrix matrix = plain_view(bm_tensor_elements(stored->parts[0]), 1);
    matrix.stored = stored;
    return matrix;
}

/* Rows of joined matrices that all lie in one piece are that piece's own, so that their codes stay within reach. */
static bm_matrix within_piece(bm_matrix matrix) {
    if (!matrix.pieces || matrix.transposed || bm_matrix_is_altered(&matrix) || !matrix.rows)
        return matrix;
    if (matrix.interleaved)
        return matrix.row_step % matrix.piece_count
                   ? matrix
                   : bm_matrix_rows(matrix.pieces[matrix.first_row % matrix.piece_count],
                                    matrix.first_row / matrix.piece_count, matrix.rows,
                                    matrix.row_step / matrix.piece_count);
    int64_t first = matrix.first_row;
    const bm_matrix *piece = matrix.pieces;
    for (; first >= piece->rows; piece++)
        first -= piece->rows;
    bool inside = first + (matrix.rows - 1) * matrix.row_step < piece->rows;
    return inside ? bm_matrix_rows(*piece, first, matrix.rows, matrix.row_step) : matrix;
}

bm_matrix bm_matrix_rows(bm_matrix matrix, int64_t first, int64_t count, int64_t step) {
    int64_t *start = matrix.transposed ? &matrix.first_col : &matrix.first_row;
    int64_t *stride = matrix.transposed ? &matrix.col_step : &matrix.row_step;
    *start += first * *stride;
    *stride *= step;
    matrix.rows = count;
    return within_piece(matrix);
}

bm_matrix bm_matrix_transpose(bm_matrix matrix) {
    int64_t rows = matrix.rows;
    matrix.rows = matrix.cols;
    matrix.cols = rows;
    matrix.transposed = !matrix.transposed;
    return matrix;
}

bm_matrix bm_matrix_join(const bm_matrix *pieces, int count, bool interleaved) {
    bm_matrix matrix = plain_view(0, pieces[0].cols);
    for (int i = 0; i < count; i++)
        matrix.rows += pieces[i].rows;
    matrix.pieces = pieces;
    matrix.piece_count = count;
    matrix.interleaved = interleaved;
    return matrix;
}

bool bm_matrix_reunite(const bm_matrix halves[2], bm_matrix *whole) {
    bm_matrix both = halves[0];
    both.rows *= 2;
    *(both.transposed ? &both.col_step : &both.row_step) /= 2;
    for (int half = 0; half < 2; half++) {
        bm_matrix rows = bm_matrix_rows(both, half, halves[0].rows, 2);
        if (!bm_matrix_equal(&rows, &halves[half]))
            return false;
    }
    *whole = both;
    return true;
}

bool bm_matrix_equal(const bm_matrix *a, const bm_matrix *b) {
    return a->stored == b->stored && a->pieces == b->pieces && a->interleaved == b->interleaved && a->rows == b->rows &&
           a->cols == b->cols && a->width == b->width && a->transposed == b->transposed &&
           a->first_row == b->first_row && a->row_step == b->row_step && a->first_col == b->first_col &&
           a->col_step == b->col_step && a->addend == b->addend && a->factor == b->factor &&
           a->function == b->function && a->column_order == b->column_order;
}

const bm_stored *bm_matrix_origin(const bm_matrix *matrix) {
    return matrix->stored ? matrix->stored : bm_matrix_origin(matrix->pieces);
}
