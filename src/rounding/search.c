#include "rounding/search.h"

#include "base/sizes.h"
#include "kernels/numbers.h"
#include "rounding/candidates.h"
#include "rounding/nearest.h"
#include "rounding/rules.h"

#define LEAST_WEIGHT 1e-6f /* of the group's greatest: a column that calibration never saw still counts */

bool bm_search_covers(const bm_grid *grid) {
    return (int)bm_grid_element(grid) < BM_TRIAL_ELEMENTS && grid->scheme.block_rows == 1;
}

bool bm_optiq_covers(const bm_grid *grid) {
    return bm_scheme_has_biases(grid->scheme) && grid->scheme.bits <= 3 && bm_search_covers(grid);
}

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

static bool search(const bm_kernels *kernels, const float *values, float peak, const float *weights,
                   void (*propose)(bm_candidates *), bm_tile *tile) {
    const int64_t cols = tile->cols, size = bm_grid_group_size(tile->grid, cols);
    float *panel = tile->scratch, *normal = panel + BM_PANEL_ROWS * size;
    bm_candidates candidates;
    bm_candidates_prepare_tile(tile, peak);
    bm_candidates_start(&candidates, kernels, tile);
    normalise_weights(weights, tile, normal);
    for (int64_t row = 0; row < tile->rows; row += BM_PANEL_ROWS) {
        const int64_t rows = bm_min(BM_PANEL_ROWS, tile->rows - row);
        for (int64_t col = 0; col < cols; col += size) {
            const int64_t width = bm_min(size, cols - col);
            bm_fill_panel(kernels, values + row * cols + col, cols, rows, width, panel);
            bm_candidates_take(&candidates, panel, normal + col, (size_t)width);
            propose(&candidates);
            bm_candidates_keep_best(&candidates, 1);
            if (!bm_candidates_store(&candidates, row, rows, col / size, tile))
                return false;
        }
    }
    float steps[BM_STRIP_GROUPS];
    for (bm_strip strip = {0}; bm_tile_next_strip(tile, &strip);) {
        bm_coding coding = bm_tile_coding_to_encode(tile, strip, steps);
        kernels->encode[bm_grid_element(tile->grid)](&coding, values + strip.weight, tile->codes + strip.weight);
    }
    return true;
}

bool bm_round_search(const bm_kernels *kernels, float *values, bm_dtype exact_in, float peak, const float *weights,
                     bm_tile *tile) {
    if (!bm_search_covers(tile->grid))
        return bm_round_nearest(kernels, values, exact_in, peak, tile);
    return search(kernels, values, peak, weights, bm_candidates_propose, tile);
}

bool bm_round_optiq(const bm_kernels *kernels, float *values, bm_dtype exact_in, float peak, bm_tile *tile) {
    if (!bm_optiq_covers(tile->grid))
        return bm_round_nearest(kernels, values, exact_in, peak, tile);
    return bm_round_inputs(kernels, values, exact_in, tile) &&
           search(kernels, values, peak, NULL, bm_candidates_propose_optiq, tile) && bm_round_affine(kernels, tile);
}
