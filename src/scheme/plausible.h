/* Bounds that the scales of no sound checkpoint pass. `check` reports what lies beyond, and `convert` refuses it. */
#pragma once

#include "kernels/numbers.h"
#include "scheme/grid.h"

#include <float.h>

/* The largest F16. Trained weights stay far below it, and kernels that decode into F16 would overflow. */
#define BM_LARGEST_WEIGHT 65504.0

/* For a tensor, input or cache scale. Runtimes take its reciprocal in F32, and some flush subnormal numbers to zero. */
static inline bool bm_scale_is_invertible(float scale) {
    return scale >= FLT_MIN && scale <= 1 / FLT_MIN;
}

/* What a step multiplies at most. An integer's zero point may lie at either end, and so half its range counts. */
static inline double bm_grid_largest_code(const bm_grid *grid) {
    return bm_scheme_is_integer(grid->scheme) ? 1 << (grid->scheme.bits - 1) : bm_traits_of(grid->scheme.kind)->largest;
}

/* The magnitude that a group with this scale reaches. */
static inline double bm_grid_reach(const bm_grid *grid, double scale, double tensor_scale) {
    double factor = grid->tensor_scale == BM_TENSOR_SCALE_DIVIDES ? 1 / tensor_scale
                    : grid->tensor_scale                          ? tensor_scale
                                                                  : 1;
    return scale * factor * bm_grid_largest_code(grid);
}
