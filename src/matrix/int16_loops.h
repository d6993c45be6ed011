/* What int16.c shares with the loops of each instruction set.
 *
 * A *line* is a row of the left operand or a column of the right, cut to a few hundred terms. Each is scaled to a
 * length of BM_INT16_LENGTH and rounded. No term then exceeds 16 bits, and by Cauchy and Schwarz no sum of products
 * exceeds 31, whatever the values. A term's error is under 2e-4 of its line's root mean square, on average: an eighth
 * of BF16's.
 *
 * A *panel* holds BM_INT16_LANES lines as [pairs of terms][lines][2]. The last pair is filled up with a zero. */
#pragma once

#include "matrix/int16.h"

#define BM_INT16_LENGTH 32760.0F
#define BM_INT16_LEAST_SQUARE 1e-34F /* starts a sum of squares, and stands for any that are too small for a float */

enum { BM_INT16_STRETCH = 2 * BM_INT16_LANES }; /* a panel has room for a multiple of so many terms */

/* One pair of each line of a panel. */
typedef struct bm_int16_pairs {
    _Alignas(64) int32_t of_line[BM_INT16_LANES];
} bm_int16_pairs;

typedef struct bm_int16_lines {
    bm_int16_pairs *panels; /* [panels][pitch] */
    float *scales;          /* [lines]: what a line's integers are multiples of */
    float *spare;           /* [lines] */
    int64_t pitch;
} bm_int16_lines;

/* out = alpha left rightᵀ + beta out */
typedef struct bm_int16_product {
    bm_int16_lines left, right;
    int64_t pairs;
    float alpha, beta;
    bm_view out;
} bm_int16_product;

typedef struct bm_int16_loops {
    /* One panel, from the first rows of `lines`; and all panels, from the columns of `terms`. */
    void (*pack_panel)(bm_view lines, bm_int16_pairs *panel, float *scales);
    void (*pack_across)(bm_view terms, const bm_int16_lines *to);

    /* The rows of the left panel that starts at `top`, which stays in the nearest cache, up to the column `end`. */
    void (*multiply_panel)(const bm_int16_product *product, int64_t top, int64_t end);
} bm_int16_loops;

extern const bm_int16_loops BM_INT16_AVX2_LOOPS, BM_INT16_VNNI_LOOPS;
