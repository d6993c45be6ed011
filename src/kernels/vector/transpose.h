/* Transposition by squares of LANES words a side. */
#pragma once

#include "kernels/vector/lanes.h"

enum { WORD = 4, LINE_WORDS = 16, LONG_BAND = 256, LARGEST_CACHED = 2 << 20 };

/* Two more primitives: a store to an aligned address that passes the caches by, and what follows the last of them. */
INLINE void stream(void *to, floats values);
INLINE void end_streaming(void);

INLINE void transpose_square(const char *from, size_t from_stride, floats after[LANES]) {
    floats before[LANES];
    for (size_t i = 0; i < LANES; i++)
        after[i] = load(from + i * from_stride * WORD);
#pragma GCC unroll 4
    for (int stage = 0; stage < __builtin_ctz(LANES); stage++) {
        for (size_t i = 0; i < LANES; i++)
            before[i] = after[i];
        for (size_t i = 0; i < LANES / 2; i++)
            unzip(before[2 * i], before[2 * i + 1], stage, &after[i], &after[i + LANES / 2]);
    }
}

/* Squares that lie one below the other, so that each of the target's cache lines is filled at one go. */
INLINE void transpose_squares(const char *from, size_t from_stride, char *to, size_t to_stride, size_t count,
                              bool streams) {
    floats squares[LINE_WORDS / LANES][LANES];
#pragma GCC unroll 4
    for (size_t s = 0; s < count; s++)
        transpose_square(from + s * LANES * from_stride * WORD, from_stride, squares[s]);
#pragma GCC unroll 8
    for (size_t i = 0; i < LANES; i++) {
        for (size_t s = 0; streams && s < count; s++)
            stream(to + (i * to_stride + s * LANES) * WORD, squares[s][i]);
        for (size_t s = 0; !streams && s < count; s++)
            store(to + (i * to_stride + s * LANES) * WORD, squares[s][i]);
    }
}

static void transpose_words(const void *from, size_t from_stride, void *to, size_t to_stride, size_t rows,
                            size_t cols) {
    const char *source = from;
    char *target = to;
    const size_t whole_rows = rows / LANES * LANES, whole_cols = cols / LANES * LANES;
    /* Rows go in bands, such that the side whose lines lie far apart is touched in long runs. */
    const size_t band = to_stride > from_stride ? LONG_BAND : LINE_WORDS;
    /* A large target is not in the cache, and fetching each line only to overwrite it would triple the time. */
    const bool streams = cols * to_stride * WORD > LARGEST_CACHED &&
                         ((uintptr_t)to | to_stride * WORD) % ((size_t)LINE_WORDS * WORD) == 0;
    for (size_t first = 0; first < whole_rows; first += band) {
        const size_t end = first + band < whole_rows ? first + band : whole_rows;
        for (size_t col = 0; col < whole_cols; col += LANES) {
            const char *above = source + col * WORD;
            char *left = target + col * to_stride * WORD;
            size_t row = first;
            for (; row + LINE_WORDS <= end; row += LINE_WORDS)
                transpose_squares(above + row * from_stride * WORD, from_stride, left + row * WORD, to_stride,
                                  LINE_WORDS / LANES, streams);
            for (; row < end; row += LANES)
                transpose_squares(above + row * from_stride * WORD, from_stride, left + row * WORD, to_stride, 1,
                                  false);
        }
    }
    if (streams)
        end_streaming();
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
