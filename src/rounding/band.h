/* A band is rows of a matrix that are being rounded together by gptq.c, and a band step is the work between two
 * products that takes each row alone. Everything that a band points to is in its device's memory.
 *
 * Columns are in the tuner's order: groups by their largest mean square input, and columns likewise within each, the
 * weakest first. Sweeps run from the last column to the first. */
#pragma once

#include "rounding/supers.h"

enum { BM_SHORTLIST = 6 }; /* candidates of a group that are each given a sweep */

/* Columns that are rounded together: a group, or BM_SWEEP_COLUMNS of a larger one. */
typedef struct bm_column_block {
    int64_t first, size;
    int64_t group;                   /* its number in the tile */
    int64_t group_first, group_size; /* in the tuner's order */
} bm_column_block;

/* A factorised Hessian. The damped Hessian is F diag(pivots) Fᵀ, F being the lower triangle of `feedback`, with ones on
 * its diagonal. So with errors e, the loss is the sum over j of pivots[j] (e[j] + Σ e[i] F[i][j])², for i > j. */
typedef struct bm_factors {
    int32_t *order;            /* [cols]: the matrix's column at each place */
    float *hessian, *feedback; /* [cols][cols] */
    float *pivots;             /* [cols] */
    float *bias_pushes;        /* [cols]: the sum of each column of the Hessian within its block */
} bm_factors;

typedef struct bm_band {
    bm_grid grid;
    float tensor_scale;
    int64_t rows, cols, groups, supers;
    bm_factors factors;

    /* [rows][cols] */
    float *targets;
    float *levels; /* codes less the zero point, or the numbers that other codes stand for */
    float *errors; /* targets less what the levels stand for */

    /* The result, as in bm_tile. */
    float *scales, *offsets, *super_scales, *super_offsets;
    uint8_t *codes;

    /* The current block, and what products found for it, each [rows][block.size]. */
    bm_column_block block;
    float *aims;         /* the values at which the block would add nothing to the loss */
    float *pulls;        /* errors H */
    float *level_pushes; /* levels H: how the pulls fall as a step grows */

    /* For the CPU's sweep. */
    const bm_kernels *kernels;
    float *scratch; /* bm_sweep_scratch_floats of them */
} bm_band;

typedef enum bm_band_step {
    BM_BAND_CHOOSE,       /* a group of several blocks gets its scale, by the weighted search, before any is swept */
    BM_BAND_SWEEP,        /* the block's levels and errors from its aims; its scale too, if it is a whole group */
    BM_BAND_DESCEND,      /* the block's scale and levels, each moved to where the loss is least given all the others */
    BM_BAND_ENCODE,       /* codes from levels */
    BM_BAND_RESTORE,      /* each row's gain; `levels` holds targets H by then */
    BM_BAND_CHOOSE_SUPERS /* every super-group gets its d and m from its targets, before any block is swept */
} bm_band_step;

/* How the levels of one group of one row become values. */
typedef struct bm_group_params {
    float step, bias, zero_point;
} bm_group_params;

BM_INLINE bm_group_params bm_band_params(const bm_band *band, int64_t row, int64_t group) {
    const int64_t at = row * band->groups + group;
    const bool affine = bm_scheme_has_biases(band->grid.scheme);
    const bm_group_params params = {bm_grid_step(&band->grid, band->scales[at], band->tensor_scale),
                                    affine ? band->offsets[at] : 0, affine ? 0 : band->offsets[at]};
    return params;
}

/* With two levels, the d and m over a group. */
BM_INLINE bm_scale_pair bm_band_super(const bm_band *band, int64_t row, int64_t group) {
    const int64_t at = row * band->supers + group * band->supers / band->groups;
    const bm_scale_pair super = {band->super_scales[at], band->super_offsets[at]};
    return super;
}

/* The nearest scale, and bias, that a row's group in the current block can store. */
BM_INLINE float bm_band_settle_scale(const bm_band *band, int64_t row, float scale) {
    return band->supers
               ? bm_settle_sub_scale(band->grid.scheme, bm_band_super(band, row, band->block.group).scale, scale)
               : bm_settle_scale(&band->grid, scale);
}

BM_INLINE float bm_band_settle_bias(const bm_band *band, int64_t row, float bias) {
    return band->supers
               ? bm_settle_sub_bias(band->grid.scheme, bm_band_super(band, row, band->block.group).offset, bias)
               : bm_round_to(bias, band->grid.scale_type);
}

/* The level nearest to `steps`. */
BM_INLINE float bm_level_near(const bm_grid *grid, float steps, float zero_point) {
    if (bm_grid_element(grid) == BM_E2M1)
        return bm_from_e2m1(bm_to_e2m1(steps));
    if (bm_grid_element(grid) == BM_TABLE)
        return bm_from_table(bm_to_table(steps));
    return bm_rint(bm_clamp(steps, (float)grid->least_code - zero_point, bm_scheme_top(grid->scheme) - zero_point));
}

/* The code of a level. */
BM_INLINE uint8_t bm_code_of(bm_element element, float level, float zero_point) {
    return element == BM_E2M1    ? bm_to_e2m1(level)
           : element == BM_TABLE ? bm_to_table(level)
                                 : (uint8_t)(level + zero_point);
}

/* One row of a band, as one of `lanes` threads sees it. All of them make each decision, and each writes every `lanes`th
 * column. The CPU has one lane, and a GPU a warp. */
typedef struct bm_band_row {
    const bm_band *band;
    int64_t row, lane, lanes;
} bm_band_row;

/* Brings the row's errors in the block up to date with its levels and its group's scale and offset. */
BM_INLINE void bm_update_errors(bm_band_row r) {
    const bm_band *band = r.band;
    const bm_group_params params = bm_band_params(band, r.row, band->block.group);
    const int64_t start = r.row * band->cols + band->block.first, end = start + band->block.size;
    for (int64_t at = start + r.lane; at < end; at += r.lanes)
        band->errors[at] = band->targets[at] - (band->levels[at] * params.step + params.bias);
}

/* Since this comes before the sweep, the groups of a super-group need not lie together in the tuner's order. Their
 * ranges pass through the scales and offsets. */
BM_INLINE void bm_choose_row_supers(bm_band_row r) {
    const bm_band *band = r.band;
    const int64_t size = band->grid.scheme.group, groups = band->groups / band->supers;
    const float *targets = band->targets + r.row * band->cols;
    float *lows = band->scales + r.row * band->groups, *highs = band->offsets + r.row * band->groups;
    for (int64_t first = r.lane * size; first < band->cols; first += r.lanes * size) {
        float low = targets[first], high = low;
        for (int64_t i = first + 1; i < first + size; i++) {
            low = bm_lesser(low, targets[i]);
            high = bm_greater(high, targets[i]);
        }
        lows[band->factors.order[first] / size] = low;
        highs[band->factors.order[first] / size] = high;
    }
    BM_MEET();
    for (int64_t s = r.lane; s < band->supers; s += r.lanes) {
        const bm_scale_pair super = bm_choose_super(&band->grid, lows + s * groups, highs + s * groups);
        band->super_scales[r.row * band->supers + s] = super.scale;
        band->super_offsets[r.row * band->supers + s] = super.offset;
    }
}

BM_INLINE void bm_encode_row(bm_band_row r) {
    const bm_band *band = r.band;
    const bm_element element = bm_grid_element(&band->grid);
    const bool affine = bm_scheme_has_biases(band->grid.scheme);
    const int32_t group_size = (int32_t)bm_grid_group_size(&band->grid, band->cols);
    const float *levels = band->levels + r.row * band->cols, *offsets = band->offsets + r.row * band->groups;
    for (int64_t i = r.lane; i < band->cols; i += r.lanes) {
        const int32_t col = band->factors.order[i];
        band->codes[r.row * band->cols + col] = bm_code_of(element, levels[i], affine ? 0 : offsets[col / group_size]);
    }
}
