#include "rounding/nearest.h"

#include "base/sizes.h"
#include "kernels/numbers.h"
#include "rounding/panels.h"
#include "rounding/rules.h"

/* Leaves in each group's scale and offset the least and greatest value of the block of rows that shares them. */
static void find_block_ranges(const bm_kernels *kernels, const float *values, float peak, bm_tile *tile) {
    const int64_t block_rows = tile->grid->scheme.block_rows, groups = tile->groups;
    float *lows = tile->scales, *highs = tile->offsets;
    if (block_rows == 0) {
        for (int64_t i = 0; i < tile->rows * groups; i++) {
            lows[i] = -peak;
            highs[i] = peak;
        }
        return;
    }
    for (bm_strip strip = {0}; bm_tile_next_strip(tile, &strip);)
        kernels->ranges(values + strip.weight, strip.groups, strip.size, lows + strip.group, highs + strip.group);
    for (int64_t first = 0; first < tile->rows; first += block_rows) {
        int64_t rows = bm_min(block_rows, tile->rows - first);
        for (int64_t row = 1; row < rows; row++) {
            for (int64_t g = 0; g < groups; g++) {
                lows[g] = bm_lesser(lows[row * groups + g], lows[g]);
                highs[g] = bm_greater(highs[row * groups + g], highs[g]);
            }
        }
        for (int64_t row = 1; row < rows; row++) {
            memcpy(lows + row * groups, lows, (size_t)groups * sizeof *lows);
            memcpy(highs + row * groups, highs, (size_t)groups * sizeof *highs);
        }
        lows += rows * groups;
        highs += rows * groups;
    }
}

static bool round_strip(bm_rule_args *ruling, const float *values, bm_strip strip, bm_tile *tile) {
    const bm_kernels *kernels = ruling->kernels;
    const bm_grid *grid = tile->grid;
    float *scales = tile->scales + strip.group, *offsets = tile->offsets + strip.group;
    const size_t count = ruling->count = strip.groups, bytes = count * sizeof(float);
    if (grid->scheme.block_rows == 1) {
        kernels->ranges(values, count, strip.size, ruling->lows, ruling->highs);
    } else {
        memcpy(ruling->lows, scales, bytes);
        memcpy(ruling->highs, offsets, bytes);
    }
    bm_apply_rule(ruling);
    if (!isfinite(kernels->widen[BM_F32](ruling->scales, scales, count)))
        return false;
    if (bm_scheme_has_offsets(grid->scheme))
        memcpy(offsets, ruling->offsets, bytes);

    float steps[BM_STRIP_GROUPS];
    bm_coding coding = bm_rule_coding(tile, strip, steps);
    kernels->encode[bm_grid_element(grid)](&coding, values, tile->codes + strip.weight);
    return true;
}

bool bm_round_nearest(const bm_kernels *kernels, float *values, bm_dtype exact_in, float peak, bm_tile *tile) {
    const bm_grid *grid = tile->grid;
    if (bm_scheme_is_always_searched(grid->scheme))
        return bm_search_panels(kernels, values, peak, NULL, bm_candidates_propose, tile);
    if (!bm_round_inputs(kernels, values, exact_in, tile))
        return false;
    peak = bm_grid_needs_peak(grid) ? bm_round_to(peak, grid->input_type) : 0;
    if (!isfinite(peak))
        return false;
    tile->tensor_scale = bm_grid_tensor_scale(grid, peak);
    tile->group_of = NULL;
    if (grid->scheme.block_rows != 1)
        find_block_ranges(kernels, values, peak, tile);

    bm_rule_args ruling;
    ruling.kernels = kernels;
    ruling.grid = grid;
    ruling.tensor_scale = tile->tensor_scale;
    for (bm_strip strip = {0}; bm_tile_next_strip(tile, &strip);)
        if (!round_strip(&ruling, values + strip.weight, strip, tile))
            return false;
    return !bm_scheme_has_biases(grid->scheme) || bm_round_affine(kernels, tile);
}
