#include "rounding/panels.h"

#include "base/sizes.h"

#define LEAST_WEIGHT 1e-6f /* of the group's greatest: a column that calibration never saw still counts */

/* Only ratios within a group matter. */
static void normalise_weights(const float *weights, const bm_tile *tile, float *normal) {
    const int64_t size = bm_grid_group_size(tile->grid, tile->cols);
    for (int64_t first = 0; first < tile->cols; first += size) {
        int64_t end = bm_min(first + size, tile->cols);
        float greatest = 0;
        for (int64_t col = first; weights && col < end; col++)
            greatest = bm_greater(weights[col], greatest);
        for (int64_t col = first; col < end; col++)
            normal[col] = weights && greatest > 0 ? bm_greater(weights[col] / greatest, LEAST_WEIGHT) : 1;
    }
}

/* The groups' ranges pass through the tile's scales and offsets. */
static void choose_supers(const bm_kernels *kernels, const float *values, bm_tile *tile) {
    const int64_t groups = tile->groups / tile->supers;
    kernels->ranges[BM_F32](values, (size_t)(tile->rows * tile->groups), (size_t)tile->grid->scheme.group, tile->scales,
                            tile->offsets);
    for (int64_t s = 0; s < tile->rows * tile->supers; s++) {
        const bm_scale_pair super = bm_choose_super(tile->grid, tile->scales + s * groups, tile->offsets + s * groups);
        tile->super_scales[s] = super.scale;
        tile->super_offsets[s] = super.offset;
    }
}

/* The table has no zero, so only a scale of zero keeps a group of zeros as it is. */
static void spare_zeros(bm_candidates *c) {
    for (size_t row = 0; row < BM_PANEL_ROWS; row++)
        c->scales[row] = c->lows[row] == 0 && c->highs[row] == 0 ? 0 : c->scales[row];
}

/* The table is sparse at its ends, where least squares gives up a group's peak cheaply. With no data to say which
 * weights matter, the peak's error counts this many times more. */
static void favour_peaks(bm_candidates *c) {
    static const float PEAK_WEIGHT = 5;
    float peaks[BM_PANEL_ROWS], errors[BM_CANDIDATE_LANES];
    bm_trials of_peaks = c->trials;
    for (size_t row = 0; row < BM_PANEL_ROWS; row++)
        peaks[row] = c->highs[row] > -c->lows[row] ? c->highs[row] : c->lows[row];
    of_peaks.panel = peaks;
    of_peaks.weights = &PEAK_WEIGHT;
    of_peaks.size = 1;
    c->kernels->losses[BM_TABLE](&of_peaks, errors);
    c->kernels->accumulate(c->errors, errors, 1, (int64_t)c->trials.count * BM_PANEL_ROWS);
}

/* Least squares also shrinks a group toward zero, which with no data costs more KL than it saves error.
 * The chosen scale grows until the error is orthogonal to the group. */
static void keep_gain(bm_candidates *c) {
    float r[BM_PANEL_ROWS], l[BM_PANEL_ROWS], rr[BM_PANEL_ROWS], rl[BM_PANEL_ROWS], ll[BM_PANEL_ROWS];
    c->kernels->moments[BM_TABLE](&c->trials, &(bm_moments){r, l, rr, rl, ll});
    for (size_t row = 0; row < BM_PANEL_ROWS; row++)
        c->scales[row] *= 1 + (rr[row] + rl[row]) / bm_greater(ll[row] + rl[row], 1);
    bm_settle_scales(c->kernels, c->grid, c->scales, BM_PANEL_ROWS);
}

bool bm_search_panels(const bm_kernels *kernels, const float *values, float peak, const float *weights,
                      void (*propose)(bm_candidates *), bm_tile *tile) {
    const int64_t cols = tile->cols, size = bm_grid_group_size(tile->grid, cols);
    float *panel = tile->scratch, *normal = panel + BM_PANEL_ROWS * size;
    const bool table = bm_grid_element(tile->grid) == BM_TABLE;
    bm_candidates candidates;
    bm_candidates_prepare_tile(tile, peak);
    bm_candidates_start(&candidates, kernels, tile);
    normalise_weights(weights, tile, normal);
    if (tile->supers)
        choose_supers(kernels, values, tile);
    for (int64_t row = 0; row < tile->rows; row += BM_PANEL_ROWS) {
        const int64_t rows = bm_min(BM_PANEL_ROWS, tile->rows - row);
        for (int64_t col = 0; col < cols; col += size) {
            const int64_t width = bm_min(size, cols - col);
            bm_fill_panel(kernels, values + row * cols + col, cols, rows, width, panel);
            bm_candidates_take(&candidates, panel, normal + col, (size_t)width);
            bm_candidates_take_supers(&candidates, tile, row, rows, col / size);
            propose(&candidates);
            if (table && !weights)
                favour_peaks(&candidates);
            bm_candidates_keep_best(&candidates, 1);
            if (table && !weights && !tile->supers)
                keep_gain(&candidates);
            if (table)
                spare_zeros(&candidates);
            if (!bm_candidates_store(&candidates, row, rows, col / size, tile))
                return false;
        }
    }
    float steps[BM_STRIP_GROUPS];
    for (bm_strip strip = {0}; bm_tile_next_strip(tile, &strip);) {
        bm_coding coding = bm_tile_coding_to_encode(tile, strip, steps);
        kernels->encode[bm_grid_element(tile->grid)](&coding, (bm_weights){values + strip.weight, BM_F32, INFINITY},
                                                     tile->codes + strip.weight);
    }
    return true;
}
