/* Transposition by squares of LANES words a side. */
#pragma once

#include "kernels/vector/lanes.h"

enum { WORD = 4, SHORT_BAND = 16, LONG_BAND = 256 };

INLINE void transpose_square(const char *from, size_t from_stride, char *to, size_t to_stride) {
    floats before[LANES], after[LANES];
    for (size_t i = 0; i < LANES; i++)
        after[i] = load(from + i * from_stride * WORD);
#pragma GCC unroll 4
    for (int stage = 0; stage < __builtin_ctz(LANES); stage++) {
        for (size_t i = 0; i < LANES; i++)
            before[i] = after[i];
        for (size_t i = 0; i < LANES / 2; i++)
            unzip(before[2 * i], before[2 * i + 1], stage, &after[i], &after[i + LANES / 2]);
    }
    for (size_t i = 0; i < LANES; i++)
        store(to + i * to_stride * WORD, after[i]);
}

static void transpose_words(const void *from, size_t from_stride, void *to, size_t to_stride, size_t rows,
                            size_t cols) {
    const char *source = from;
    char *target = to;
    const size_t whole_rows = rows / LANES * LANES, whole_cols = cols / LANES * LANES;
    /* Rows go in bands, such that the side whose lines lie far apart is touched in long runs. */
    const size_t band = to_stride > from_stride ? LONG_BAND : SHORT_BAND;
    for (size_t first = 0; first < whole_rows; first += band)
        for (size_t col = 0; col < whole_cols; col += LANES)
            for (size_t row = first; row < whole_rows && row < first + band; row += LANES)
                transpose_square(source + (row * from_stride + col) * WORD, from_stride,
                                 target + (col * to_stride + row) * WORD, to_stride);
    if (whole_cols < cols)
        BM_PORTABLE.transpose_words(source + whole_cols * WORD, from_stride, target + whole_cols * to_stride * WORD,
                                    to_stride, whole_rows, cols - whole_cols);
    if (whole_rows < rows)
        BM_PORTABLE.transpose_words(source + whole_rows * from_stride * WORD, from_stride, target + whole_rows * WORD,
                                    to_stride, rows - whole_rows, cols);
}

INLINE void add_transpose(bm_kernels *k) {
    k->transpose_words = transpose_words;
}
