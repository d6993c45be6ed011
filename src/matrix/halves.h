/* Products of a few rows with a matrix in BF16 that grows by a row or a column at a time, as keys and values do. It is
 * read once from memory for all the rows. On x86-64 they need AVX2 and FMA.
 *
 * A word holds two consecutive terms of a column, the even one in its low half. A *line* is BM_HALVES_LANES columns'
 * words for one such pair. */
#pragma once

#include "base/sizes.h"
#include "matrix/algebra.h"

enum { BM_HALVES_LANES = 16 };

typedef struct bm_halves {
    uint32_t *words;               /* zero where nothing was put */
    int64_t pair_step, panel_step; /* words from a line to that of the next pair of terms, and of the next columns */
} bm_halves;

/* Of a matrix with room for so many terms and columns. */
static inline int64_t bm_halves_words(int64_t terms, int64_t cols) {
    return bm_ceil_div(terms, 2) * bm_round_up(cols, BM_HALVES_LANES);
}

/* What is filled lies together, as columns are added or as terms are. */
static inline bm_halves bm_halves_by_columns(uint32_t *words, int64_t terms) {
    return (bm_halves){words, BM_HALVES_LANES, bm_halves_words(terms, 1)};
}

static inline bm_halves bm_halves_by_terms(uint32_t *words, int64_t cols) {
    return (bm_halves){words, bm_halves_words(1, cols), BM_HALVES_LANES};
}

/* Terms are put in order. */
void bm_halves_put_column(bm_halves matrix, int64_t col, const float *values, int64_t terms);
void bm_halves_put_term(bm_halves matrix, int64_t term, const float *values, int64_t cols);

/* out = a matrix. a.cols is even, and out.cols a multiple of BM_HALVES_LANES. As many words as it reads are fetched
 * from `ahead` meanwhile, which may lie anywhere. */
void bm_halves_multiply(bm_view a, bm_halves matrix, bm_view out, const uint32_t *ahead);
