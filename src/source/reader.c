#include "source/reader.h"

#include "base/sizes.h"
#include "source/decoder.h"

#include <math.h>
#include <stdlib.h>

enum { STAGED_WEIGHTS = 64 * 1024, TURNED_ROWS = 32 };

struct bm_reader {
    bm_decoder decoder;
    bm_buffer staged; /* rows on their way to being thinned out, interleaved or transposed */
    bm_buffer turned; /* rows `turned_first` on of the transposed matrix `turned_of` */
    bm_matrix turned_of;
    int64_t turned_first, turned_count;
    bm_reader *inner; /* reads what lies under such a view; made when first needed */
};

bm_reader *bm_reader_new(const bm_store *store, const bm_kernels *kernels, int64_t window_bytes, bm_error *err) {
    bm_reader *reader = bm_allocate_zeroed(1, sizeof *reader, err);
    if (reader)
        reader->decoder = (bm_decoder){.store = store, .kernels = kernels, .window_bytes = window_bytes};
    return reader;
}

void bm_reader_free(bm_reader *reader) {
    if (!reader)
        return;
    bm_reader_free(reader->inner);
    bm_decoder_free(&reader->decoder);
    free(reader->staged.data);
    free(reader->turned.data);
    free(reader);
}

void bm_reader_watch(bm_reader *reader, bm_watch *watch) {
    reader->decoder.watch = watch;
}

bool bm_reader_watch_floats(const bm_reader *reader, const bm_stored *stored, float peak, const float *values,
                            bm_error *err) {
    return !reader->decoder.watch || bm_watch_floats(reader->decoder.watch, stored, peak, values, err);
}

static bm_reader *inner_of(bm_reader *reader, bm_error *err) {
    if (!reader->inner)
        reader->inner =
            bm_reader_new(reader->decoder.store, reader->decoder.kernels, reader->decoder.window_bytes, err);
    if (reader->inner)
        bm_reader_watch(reader->inner, reader->decoder.watch);
    return reader->inner;
}

static bool is_plain(const bm_matrix *matrix) {
    return matrix->stored && !bm_stored_is_quantized(matrix->stored);
}

/* The rows underneath, every `step`th from the view's first, with nothing else done to them. */
static bm_matrix underneath(const bm_matrix *matrix, int64_t step) {
    bm_matrix under = *matrix;
    under.cols = matrix->width;
    under.row_step = step;
    under.transposed = false;
    under.addend = under.factor = 0;
    under.function = BM_AS_IT_IS;
    under.column_order = NULL;
    return under;
}

static int64_t staged_rows(int64_t width) {
    return bm_max(2, STAGED_WEIGHTS / width);
}

int64_t bm_reader_window_rows(const bm_matrix *matrix, int64_t window_bytes) {
    if (matrix->transposed)
        return bm_max(1, window_bytes / (int64_t)sizeof(float) / matrix->cols);
    if (matrix->stored)
        return bm_ceil_div(bm_decoder_window_rows(matrix->stored, window_bytes), matrix->row_step);
    return bm_reader_window_rows(matrix->pieces, window_bytes);
}

int64_t bm_reader_bytes(const bm_matrix *matrix, int64_t window_bytes) {
    int64_t below = matrix->stored ? bm_decoder_bytes(matrix->stored, window_bytes) : 0;
    for (int i = 0; i < matrix->piece_count; i++)
        below = bm_max(below, bm_reader_bytes(&matrix->pieces[i], window_bytes));
    int stagings = (matrix->row_step != 1) + matrix->interleaved;
    int64_t floats = stagings * staged_rows(matrix->width) * matrix->width + (matrix->column_order ? matrix->cols : 0);
    if (matrix->transposed)
        floats += TURNED_ROWS * matrix->width +
                  bm_min(matrix->rows, bm_reader_window_rows(matrix, window_bytes)) * matrix->cols;
    return below + floats * (int64_t)sizeof(float);
}

static void copy_every(const float *from, int64_t from_step, float *to, int64_t to_step, int64_t rows, int64_t cols) {
    for (int64_t row = 0; row < rows; row++)
        memcpy(to + row * to_step * cols, from + row * from_step * cols, (size_t)cols * sizeof(float));
}

static bool read_one_after_another(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count,
                                   float *values, float *peak, bm_error *err) {
    for (const bm_matrix *piece = matrix->pieces; count > 0; piece++) {
        int64_t rows = bm_min(count, piece->rows - first);
        if (rows > 0) {
            if (!bm_read_values(reader, piece, first, rows, values, peak, err))
                return false;
            values += rows * matrix->cols;
            count -= rows;
        }
        first = bm_max(0, first - piece->rows);
    }
    return true;
}

static bool read_in_turn(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, float *values,
                         float *peak, bm_error *err) {
    int64_t turns = matrix->piece_count, cols = matrix->cols, most = staged_rows(cols);
    float *staged = bm_buffer_reserve(&reader->staged, most * cols * (int64_t)sizeof(float), err);
    if (!staged || !inner_of(reader, err))
        return false;
    for (int64_t turn = 0; turn < turns; turn++) {
        for (int64_t row = turn; row < count; row += most * turns) {
            int64_t rows = bm_min(most, bm_ceil_div(count - row, turns));
            if (!bm_read_values(reader->inner, &matrix->pieces[(first + row) % turns], (first + row) / turns, rows,
                                staged, peak, err))
                return false;
            copy_every(staged, 1, values + row * cols, turns, rows, cols);
        }
    }
    return true;
}

static bool read_consecutive(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, float *values,
                             float *peak, bm_error *err) {
    first += matrix->first_row;
    if (!matrix->stored)
        return (matrix->interleaved ? read_in_turn : read_one_after_another)(reader, matrix, first, count, values, peak,
                                                                             err);
    if (is_plain(matrix))
        return bm_decode_elements(&reader->decoder, matrix->stored, first * matrix->width, count * matrix->width,
                                  values, peak, err);
    return bm_decode_rows(&reader->decoder, matrix->stored, first, count, values, peak, err);
}

static bool read_thinned(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, float *values,
                         bm_error *err) {
    int64_t step = matrix->row_step, cols = matrix->cols, most = bm_ceil_div(staged_rows(cols), step);
    bm_matrix under = underneath(matrix, 1);
    float *staged = bm_buffer_reserve(&reader->staged, staged_rows(cols) * cols * (int64_t)sizeof(float), err);
    if (!staged || !inner_of(reader, err))
        return false;
    for (int64_t row = 0; row < count; row += most) {
        int64_t rows = bm_min(most, count - row);
        if (!bm_read_values(reader->inner, &under, (first + row) * step, (rows - 1) * step + 1, staged, NULL, err))
            return false;
        copy_every(staged, step, values + row * cols, 1, rows, cols);
    }
    return true;
}

/* Stages `rows` rows underneath from the view's column `col`. Only `span` elements from `start` are needed of each, and
 * a plain tensor's others are left unread if they are many. */
static bool stage_columns(bm_reader *reader, const bm_matrix *matrix, int64_t col, int64_t rows, int64_t start,
                          int64_t span, bm_error *err) {
    float *staged = reader->staged.data, peak = 0;
    bm_matrix under = underneath(matrix, matrix->row_step);
    if (!is_plain(matrix) || matrix->width - span < 1024)
        return inner_of(reader, err) && bm_read_values(reader->inner, &under, col, rows, staged, NULL, err);
    for (int64_t row = 0; row < rows; row++) {
        int64_t element = (matrix->first_row + (col + row) * matrix->row_step) * matrix->width + start;
        if (!bm_decode_elements(&reader->decoder, matrix->stored, element, span, staged + row * matrix->width + start,
                                &peak, err))
            return false;
    }
    return true;
}

static bool transpose_rows(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, float *values,
                           bm_error *err) {
    int64_t width = matrix->width, step = matrix->col_step, start = matrix->first_col + first * step;
    float *staged = bm_buffer_reserve(&reader->staged, TURNED_ROWS * width * (int64_t)sizeof(float), err);
    for (int64_t col = 0; col < matrix->cols; col += TURNED_ROWS) {
        int64_t rows = bm_min(TURNED_ROWS, matrix->cols - col);
        if (!staged || !stage_columns(reader, matrix, col, rows, start, (count - 1) * step + 1, err))
            return false;
        for (int64_t row = 0; step > 1 && row < rows; row++)
            for (int64_t i = 1; i < count; i++)
                staged[row * width + start + i] = staged[row * width + start + i * step];
        reader->decoder.kernels->transpose_words(staged + start, (size_t)width, values + col, (size_t)matrix->cols,
                                                 (size_t)rows, (size_t)count);
    }
    return true;
}

/* Every row of the view touches every row underneath, so a few rows are served from a window of many. */
static bool read_transposed(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, float *values,
                            bm_error *err) {
    int64_t window = bm_min(bm_reader_window_rows(matrix, reader->decoder.window_bytes), matrix->rows - first);
    int64_t row_bytes = matrix->cols * (int64_t)sizeof(float);
    bool held = bm_matrix_equal(matrix, &reader->turned_of) && first >= reader->turned_first &&
                first + count <= reader->turned_first + reader->turned_count;
    if (!held && count >= window)
        return transpose_rows(reader, matrix, first, count, values, err);
    if (!held) {
        reader->turned_count = 0;
        if (!bm_buffer_reserve(&reader->turned, window * row_bytes, err) ||
            !transpose_rows(reader, matrix, first, window, reader->turned.data, err))
            return false;
        reader->turned_of = *matrix;
        reader->turned_first = first;
        reader->turned_count = window;
    }
    memcpy(values, (char *)reader->turned.data + (first - reader->turned_first) * row_bytes,
           (size_t)(count * row_bytes));
    return true;
}

static float apply(bm_function function, float value) {
    switch (function) {
    case BM_EXP:
        return expf(value);
    case BM_NEGATED_EXP:
        return -expf(value);
    case BM_LOG:
        return logf(value);
    case BM_LOG_OF_NEGATED:
        return logf(-value);
    default:
        return value;
    }
}

static bool alter(bm_reader *reader, const bm_matrix *matrix, int64_t count, float *values, bm_error *err) {
    int64_t cols = matrix->cols;
    if (matrix->factor != 0)
        reader->decoder.kernels->scale(values, values, matrix->factor, count * cols);
    for (int64_t i = 0; (matrix->addend != 0 || matrix->function) && i < count * cols; i++)
        if (!isfinite(values[i] = apply(matrix->function, values[i] + matrix->addend)))
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s has a value that is no rate of decay, so it is damaged",
                           reader->decoder.store->path, bm_matrix_origin(matrix)->name);
    for (float *row = values; matrix->column_order && row < values + count * cols; row += cols) {
        float *copy = bm_buffer_reserve(&reader->staged, cols * (int64_t)sizeof(float), err);
        if (!copy)
            return false;
        bm_order_apply(matrix->column_order, memcpy(copy, row, (size_t)cols * sizeof *row), row, cols);
    }
    return true;
}

bool bm_read_values(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, float *values,
                    float *peak, bm_error *err) {
    float largest = 0;
    size_t total = (size_t)(count * matrix->cols);
    bool consecutive = !matrix->transposed && matrix->row_step == 1;
    if (!total)
        return true;
    if (!(consecutive
              ? read_consecutive(reader, matrix, first, count, values, &largest, err)
              : (matrix->transposed ? read_transposed : read_thinned)(reader, matrix, first, count, values, err)))
        return false;
    if (bm_matrix_is_altered(matrix) && !alter(reader, matrix, count, values, err))
        return false;
    if (peak && (!consecutive || bm_matrix_is_altered(matrix)))
        largest = reader->decoder.kernels->widen[BM_F32](values, values, total);
    if (peak && largest > *peak)
        *peak = largest;
    return true;
}

static bool is_as_stored(const bm_matrix *matrix) {
    return bm_matrix_is_direct(matrix) && matrix->row_step == 1;
}

bm_dtype bm_matrix_stored_type(const bm_matrix *matrix) {
    return is_plain(matrix) && is_as_stored(matrix) ? matrix->stored->parts[0]->dtype : BM_DTYPE_COUNT;
}

bool bm_read_as_stored(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, void *data,
                       bm_error *err) {
    const bm_tensor *tensor = matrix->stored->parts[0];
    const int64_t row_bytes = matrix->width * bm_dtype_bytes(tensor->dtype);
    return bm_store_read(reader->decoder.store, tensor, (matrix->first_row + first) * row_bytes, data,
                         count * row_bytes, err);
}

/* Whatever is not finite is read again as values, for the error to name its place. */
bool bm_read_peak(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t count, float *scratch, float *peak,
                  bm_error *err) {
    const bm_dtype type = bm_matrix_stored_type(matrix);
    float largest = NAN, low = 0, high = 0;
    if ((type == BM_BF16 || type == BM_F16) && count * matrix->cols > 0) {
        if (!bm_read_as_stored(reader, matrix, first, count, scratch, err))
            return false;
        largest = reader->decoder.kernels->ranges[type](scratch, 1, (size_t)(count * matrix->cols), &low, &high);
    } else if (is_as_stored(matrix) && !is_plain(matrix) &&
               !bm_decode_peak(&reader->decoder, matrix->stored, matrix->first_row + first, count, scratch, &largest,
                               err)) {
        return false;
    }
    if (!isfinite(largest))
        return bm_read_values(reader, matrix, first, count, scratch, peak, err);
    *peak = largest > *peak ? largest : *peak;
    return true;
}

bool bm_read_codes(bm_reader *reader, const bm_matrix *matrix, int64_t first, bm_tile *tile, bm_error *err) {
    if (matrix->stored)
        return bm_decode_codes(&reader->decoder, matrix->stored, matrix->first_row + first * matrix->row_step,
                               matrix->row_step, tile, 1, err);
    int64_t turns = matrix->piece_count;
    for (int64_t row = 0; row < bm_min(turns, tile->rows); row++) {
        const bm_matrix *piece = &matrix->pieces[(first + row) % turns];
        bm_tile rest = bm_tile_rows(tile, row, tile->rows - row);
        if (!bm_decode_codes(&reader->decoder, piece->stored,
                             piece->first_row + (first + row) / turns * piece->row_step, piece->row_step, &rest, turns,
                             err))
            return false;
    }
    return true;
}

bool bm_read_ahead_rows(bm_reader *reader, const bm_matrix *matrix, int64_t first, int64_t *count, bm_error *err) {
    return bm_decoder_load(&reader->decoder, matrix->stored, first, count, err);
}
