/* The vendors' plain rules: from each group's range to its scale and offset. docs/reference/rounding.md has the
 * formulas. */
#pragma once

#include "scheme/tile.h"

/* A rule works on a strip's groups in passes, each a loop that the compiler can vectorise or a kernel. */
typedef struct bm_rule_args {
    const bm_kernels *kernels;
    const bm_grid *grid;
    float tensor_scale;
    size_t count;
    float lows[BM_STRIP_GROUPS], highs[BM_STRIP_GROUPS];     /* given; a rule may overwrite them */
    float scales[BM_STRIP_GROUPS], offsets[BM_STRIP_GROUPS]; /* before their rounding to the scale type */
} bm_rule_args;

/* A grid whose vendor has no rule for its kind gets that of a vendor who has. */
void bm_apply_rule(bm_rule_args *ruling);

/* The coding by which the vendor finds a strip's codes. It may borrow `steps`, as bm_tile_coding_to_encode does. */
bm_coding bm_rule_coding(const bm_tile *tile, bm_strip strip, float *steps);

/* Rounds a tile's values to the type in which the vendor holds weights. False if one overflows. */
bool bm_round_inputs(const bm_kernels *kernels, float *values, bm_dtype exact_in, const bm_tile *tile);

/* MLX finds its codes first, and rounds scales and biases to their type after. False if one overflows. */
bool bm_round_affine(const bm_kernels *kernels, bm_tile *tile);
