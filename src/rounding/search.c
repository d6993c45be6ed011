#include "rounding/search.h"

#include "rounding/nearest.h"
#include "rounding/panels.h"
#include "rounding/rules.h"

bool bm_search_covers(const bm_grid *grid) {
    return (int)bm_grid_element(grid) < BM_TRIAL_ELEMENTS && grid->scheme.block_rows == 1;
}

bool bm_optiq_covers(const bm_grid *grid) {
    return bm_scheme_has_biases(grid->scheme) && grid->scheme.bits <= 3 && !grid->scheme.super_group &&
           bm_search_covers(grid);
}

bool bm_round_search(const bm_kernels *kernels, float *values, bm_dtype exact_in, float peak, const float *weights,
                     bm_tile *tile) {
    if (!bm_search_covers(tile->grid))
        return bm_round_nearest(kernels, values, exact_in, peak, tile);
    return bm_search_panels(kernels, values, peak, weights, bm_candidates_propose, tile);
}

bool bm_round_optiq(const bm_kernels *kernels, float *values, bm_dtype exact_in, float peak, bm_tile *tile) {
    if (!bm_optiq_covers(tile->grid))
        return bm_round_nearest(kernels, values, exact_in, peak, tile);
    return bm_round_inputs(kernels, values, exact_in, tile) &&
           bm_search_panels(kernels, values, peak, NULL, bm_candidates_propose_optiq, tile) &&
           bm_round_affine(kernels, tile);
}
