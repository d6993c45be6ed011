#include "rounding/nearest.h"

#include "base/sizes.h"
#include "kernels/numbers.h"
#include "rounding/panels.h"
#include "rounding/rules.h"

static bm_weights weights_of(bm_weights all, bm_strip strip) {
    all.data = (const char *)all.data + strip.weight * bm_dtype_bytes(all.type);
    return all;
}

/* Leaves in each group's scale and offset the least and greatest value of the block of rows that shares them. */
static void share_ranges(float peak, bm_tile *tile) {
    const int64_t block_rows = tile->grid->scheme.block_rows, groups = tile->groups;
    float *lows = tile->scales, *highs = tile->offsets;
    if (block_rows == 0) {
        for (int64_t i = 0; i < tile->rows * groups; i++) {
            lows[i] = -peak;
            highs[i] = peak;
        }
        return;
    }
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

/* Raises `largest` to the strip's largest magnitude, and gives that. */
static float find_ranges(const bm_kernels *kernels, bm_weights weights, bm_strip strip, float *lows, float *highs,
                         float *largest) {
    const float peak = kernels->ranges[weights.type](weights.data, strip.groups, strip.size, lows, highs);
    *largest = bm_raise_peak(*largest, peak);
    return peak;
}

static bool round_strip(bm_rule_args *ruling, bm_weights weights, bm_strip strip, bm_tile *tile, float *largest) {
    const bm_kernels *kernels = ruling->kernels;
    const bm_grid *grid = tile->grid;
    float *scales = tile->scales + strip.group, *offsets = tile->offsets + strip.group;
    const size_t count = ruling->count = strip.groups, bytes = count * sizeof(float);
    if (grid->scheme.block_rows == 1) {
        weights.peak = find_ranges(kernels, weights, strip, ruling->lows, ruling->highs, largest);
    } else {
        weights.peak = *largest;
        memcpy(ruling->lows, scales, bytes);
        memcpy(ruling->highs, offsets, bytes);
    }
    if (!isfinite(weights.peak))
        return false;
    bm_apply_rule(ruling);
    if (!isfinite(kernels->widen[BM_F32](ruling->scales, scales, count)))
        return false;
    if (bm_scheme_has_offsets(grid->scheme))
        memcpy(offsets, ruling->offsets, bytes);

    float steps[BM_STRIP_GROUPS];
    bm_coding coding = bm_rule_coding(tile, strip, steps);
    kernels->encode[bm_grid_element(grid)](&coding, weights, tile->codes + strip.weight);
    return true;
}

static bool round_tile(const bm_kernels *kernels, bm_weights weights, float peak, bm_tile *tile, float *largest) {
    const bm_grid *grid = tile->grid;
    peak = bm_grid_needs_peak(grid) ? bm_round_to(peak, grid->input_type) : 0;
    if (!isfinite(peak))
        return false;
    tile->tensor_scale = bm_grid_tensor_scale(grid, peak);
    tile->group_of = NULL;
    if (grid->scheme.block_rows != 1) {
        for (bm_strip strip = {0}; bm_tile_next_strip(tile, &strip);)
            find_ranges(kernels, weights_of(weights, strip), strip, tile->scales + strip.group,
                        tile->offsets + strip.group, largest);
        share_ranges(peak, tile);
    }

    bm_rule_args ruling;
    ruling.kernels = kernels;
    ruling.grid = grid;
    ruling.tensor_scale = tile->tensor_scale;
    for (bm_strip strip = {0}; bm_tile_next_strip(tile, &strip);)
        if (!round_strip(&ruling, weights_of(weights, strip), strip, tile, largest))
            return false;
    return !bm_scheme_has_biases(grid->scheme) || bm_round_affine(kernels, tile);
}

bool bm_round_nearest(const bm_kernels *kernels, float *values, bm_dtype exact_in, float peak, bm_tile *tile) {
    float largest = 0;
    if (bm_scheme_is_always_searched(tile->grid->scheme))
        return bm_search_panels(kernels, values, peak, NULL, bm_candidates_propose, tile);
    return bm_round_inputs(kernels, values, exact_in, tile) &&
           round_tile(kernels, (bm_weights){values, BM_F32, INFINITY}, peak, tile, &largest);
}

bool bm_nearest_takes_halves(const bm_grid *grid, bm_dtype type) {
    return (type == BM_BF16 || type == BM_F16) && (grid->input_type == type || grid->input_type == BM_F32) &&
           !bm_scheme_is_always_searched(grid->scheme);
}

bool bm_round_halves(const bm_kernels *kernels, const void *halves, bm_dtype type, float peak, bm_tile *tile,
                     float *largest) {
    *largest = 0;
    return round_tile(kernels, (bm_weights){halves, type, INFINITY}, peak, tile, largest);
}
