/* The inside of tuned rounding. All of it works with the columns in the tuner's order: groups by their largest mean
 * square input, and columns likewise within each, the weakest first. Sweeps run from the last column to the first. */
#pragma once

#include "matrix/algebra.h"
#include "rounding/tuned.h"

/* Columns that are rounded together: a group, or BM_SWEEP_COLUMNS of a larger one. */
typedef struct bm_block {
    int64_t first, size;
    int64_t group;                   /* its number in the tile */
    int64_t group_first, group_size; /* in the tuner's order */
} bm_block;

struct bm_tuner {
    bm_tuning tuning;
    int64_t cols, block_count;
    bm_block *blocks;
    int64_t *order; /* [cols]: the matrix's column at each place */

    /* [cols][cols]. The damped Hessian is F diag(pivots) Fᵀ, F being the lower triangle of `feedback`, with ones on its
     * diagonal. So with errors e, the loss is the sum over j of pivots[j] (e[j] + Σ e[i] F[i][j])², for i > j. */
    float *hessian, *feedback;
    float *pivots;
    float *canceller; /* the Cholesky factor of the Hessian under `cancel_damping`, or NULL */
};

/* Up to BM_TUNER_ROWS rows being rounded. Arrays are [rows][cols] unless noted. */
typedef struct bm_band {
    const bm_kernels *kernels;
    const bm_tuner *tuner;
    bm_tile tile; /* these rows, with their scales and offsets so far */
    float *targets;
    float *levels;    /* codes less the zero point, or E2M1 numbers */
    float *errors;    /* targets less what the levels stand for */
    float *block[2];  /* each [rows][BM_SWEEP_COLUMNS] */
    float *square;    /* [BM_SWEEP_COLUMNS][BM_SWEEP_COLUMNS] */
    float *panels[2]; /* of a group, and of a block */
} bm_band;

static inline bm_view bm_band_view(const bm_band *band, const float *array) {
    return bm_view_of(array, band->tile.rows, band->tuner->cols);
}

static inline bm_view bm_tuner_square(const bm_tuner *tuner, const float *array, int64_t first, int64_t size) {
    return bm_view_part(bm_view_of(array, tuner->cols, tuner->cols), first, size, first, size);
}

/* How the levels of one group of one row become values. */
typedef struct bm_ladder {
    float step, bias, zero_point;
} bm_ladder;

static inline bm_ladder bm_band_ladder(const bm_band *band, int64_t row, int64_t group) {
    const bm_tile *tile = &band->tile;
    const int64_t at = row * tile->groups + group;
    const bool affine = tile->grid->scheme.kind == BM_AFFINE;
    return (bm_ladder){.step = bm_grid_step(tile->grid, tile->scales[at], tile->tensor_scale),
                       .bias = affine ? tile->offsets[at] : 0,
                       .zero_point = affine ? 0 : tile->offsets[at]};
}

/* Brings one row's errors in a block up to date with its levels and its ladder. */
static inline void bm_band_update_errors(const bm_band *band, int64_t row, const bm_block *block) {
    const bm_ladder ladder = bm_band_ladder(band, row, block->group);
    for (int64_t at = row * band->tuner->cols + block->first, end = at + block->size; at < end; at++)
        band->errors[at] = band->targets[at] - (band->levels[at] * ladder.step + ladder.bias);
}

/* Sets scales, levels and errors from the targets. False if a scale would overflow its type. */
bool bm_band_sweep(bm_band *band);

/* One pass over every scale and level, each moved to where the loss is least given all the others. */
void bm_band_descend(const bm_band *band);

/* Scales each row so that, under the Hessian, its error is orthogonal to its target. It uses up `levels`. */
void bm_band_restore_gains(const bm_band *band);
