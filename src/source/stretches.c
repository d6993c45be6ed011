#include "source/stretches.h"

#include "base/sizes.h"
#include "format/packing/packing.h"

/* Codes and their scales are listed in turn, this many weights at a time, as they are read. */
enum { WEIGHTS_IN_TURN = 4 << 20 };

/* The rows underneath, from the view's first to its last. */
static int64_t rows_under(const bm_matrix *matrix) {
    int64_t count = matrix->transposed ? matrix->cols : matrix->rows;
    return count ? (count - 1) * matrix->row_step + 1 : 0;
}

static bool add_plain(const bm_store *store, const bm_matrix *matrix, bm_stretches *stretches, bm_error *err) {
    const bm_tensor *tensor = matrix->stored->parts[0];
    int64_t row_bits = matrix->width * bm_dtype_bits(tensor->dtype), start = matrix->first_row * row_bits / 8;
    int64_t end = bm_ceil_div((matrix->first_row + rows_under(matrix)) * row_bits, 8);
    return bm_store_add_stretch(store, tensor, start, end - start, stretches, err);
}

static bool add_quantized(const bm_store *store, const bm_matrix *matrix, bm_stretches *stretches, bm_error *err) {
    const bm_stored *stored = matrix->stored;
    const bm_encoding *encoding = &stored->encoding;
    int64_t all = bm_stored_rows(stored), alignment = bm_read_alignment(encoding);
    int64_t first = bm_round_down(matrix->first_row, alignment);
    int64_t end = bm_min(bm_round_up(matrix->first_row + rows_under(matrix), alignment), all);
    int64_t step = bm_round_up(bm_max(1, WEIGHTS_IN_TURN / stored->cols), bm_row_alignment(encoding));
    if (bm_encoding_is_strided(encoding)) { /* any rows lie all over it */
        first = 0;
        end = step = all;
    }
    for (int64_t row = first; row < end; row += step) {
        bm_packed rows = {encoding, all, stored->cols, row, bm_min(step, end - row), {0}};
        for (int part = 0; part < encoding->part_count; part++) {
            bm_region region = bm_packed_region(&rows, part);
            if (!bm_store_add_stretch(store, stored->parts[part], region.offset,
                                      (region.runs - 1) * region.stride + region.run_bytes, stretches, err))
                return false;
        }
    }
    return true;
}

bool bm_matrix_add_stretches(const bm_store *store, const bm_matrix *matrix, bm_stretches *stretches, bm_error *err) {
    if (matrix->stored)
        return (bm_stored_is_quantized(matrix->stored) ? add_quantized : add_plain)(store, matrix, stretches, err);
    int64_t first = matrix->first_row, end = first + rows_under(matrix), turns = matrix->piece_count;
    for (int64_t i = 0, top = 0; i < turns; top += matrix->pieces[i++].rows) {
        int64_t from = matrix->interleaved ? first / turns : bm_max(first - top, 0);
        int64_t to = bm_min(matrix->interleaved ? bm_ceil_div(end, turns) : end - top, matrix->pieces[i].rows);
        if (from >= to)
            continue;
        bm_matrix rows = bm_matrix_rows(matrix->pieces[i], from, to - from, 1);
        if (!bm_matrix_add_stretches(store, &rows, stretches, err))
            return false;
    }
    return true;
}

int64_t bm_matrix_swept_bytes(const bm_matrix *matrix) {
    const bm_stored *stored = matrix->stored;
    if (!stored) {
        int64_t most = 0;
        for (int32_t i = 0; i < matrix->piece_count; i++)
            most = bm_max(most, bm_matrix_swept_bytes(&matrix->pieces[i]));
        return bm_max(most, matrix->transposed ? rows_under(matrix) * matrix->width * (int64_t)sizeof(uint16_t) : 0);
    }
    if (!bm_stored_is_quantized(stored))
        return matrix->transposed ? rows_under(matrix) * matrix->width * bm_dtype_bytes(stored->parts[0]->dtype) : 0;
    if (bm_encoding_is_strided(&stored->encoding))
        return bm_encoded_bytes(&stored->encoding, stored->stack, stored->rows, stored->cols);
    return matrix->transposed ? bm_encoded_bytes(&stored->encoding, 0, rows_under(matrix), stored->cols) : 0;
}
