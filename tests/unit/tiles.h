/* Grids, tiles and kernels for the tests of rounding and packing. */
#pragma once

#include "unit.h"

#include "../kernels/inputs.h"
#include "base/memory.h"
#include "base/sizes.h"
#include "scheme/tile.h"

#include <stdlib.h>

static inline void *allocate(int64_t count, size_t size) {
    bm_error err;
    void *memory = bm_allocate_zeroed(count, size, &err);
    if (!memory)
        abort();
    return memory;
}

static inline bm_kernels kernels_of(const char *level) {
    bm_kernels kernels;
    assert_true(bm_kernels_select(level, &kernels));
    return kernels;
}

/* As the vendor's format has it, for a BF16 model. */
static inline bm_grid grid_of(bm_plain_rule rule, const char *scheme) {
    bm_grid grid = {.scheme = bm_scheme_named(scheme), .rule = rule, .input_type = BM_BF16, .scale_type = BM_BF16};
    grid.signed_scales = rule == BM_RULE_MLX || rule == BM_RULE_AUTOROUND;
    if (rule == BM_RULE_AUTOROUND)
        grid.scale_type = BM_F16;
    if (rule == BM_RULE_MODELOPT || grid.scheme.f32_scales)
        grid.scale_type = BM_F32;
    if (grid.scheme.kind == BM_MXFP4 || grid.scheme.kind == BM_MXFP8)
        grid.scale_type = BM_F8_E8M0;
    if (grid.scheme.kind == BM_NVFP4)
        grid.scale_type = BM_F8_E4M3;
    if (grid.scheme.kind == BM_NVFP4 && rule != BM_RULE_MLX)
        grid.tensor_scale = rule == BM_RULE_MODELOPT ? BM_TENSOR_SCALE_MULTIPLIES : BM_TENSOR_SCALE_DIVIDES;
    return grid;
}

/* Release with free(tile.codes). */
static inline bm_tile new_tile(const bm_grid *grid, int64_t rows, int64_t cols) {
    return bm_tile_at(allocate(bm_tile_bytes(grid, rows, cols), 1), grid, rows, cols);
}

/* Exact in BF16. */
static inline float *new_values(uint64_t seed, flavour kind, int64_t count, float *peak) {
    float *values = allocate(count, sizeof *values);
    dice d = {seed};
    *peak = 0;
    for (int64_t i = 0; i < count; i++) {
        values[i] = bm_round_to(roll_value(&d, kind), BM_BF16);
        *peak = bm_raise_peak(*peak, values[i]);
    }
    return values;
}

static inline void assert_same_tiles(const bm_tile *a, const bm_tile *b) {
    size_t scale_bytes = (size_t)(a->rows * a->groups) * sizeof(float);
    assert_true(memcmp(a->codes, b->codes, (size_t)(a->rows * a->cols)) == 0);
    assert_true(memcmp((const void *)a->scales, (const void *)b->scales, scale_bytes) == 0);
    if (a->grid->scheme.kind == BM_UINT || a->grid->scheme.kind == BM_AFFINE)
        assert_true(memcmp((const void *)a->offsets, (const void *)b->offsets, scale_bytes) == 0);
    assert_true(a->tensor_scale == b->tensor_scale);
}

/* Everything in the tile can be stored as it is. */
static inline void assert_on_grid(const bm_tile *tile) {
    const bm_grid *grid = tile->grid;
    const int top = (1 << grid->scheme.bits) - 1;
    int faults = 0;
    for (int64_t i = 0; i < tile->rows * tile->cols; i++)
        faults += tile->codes[i] > top || (bm_grid_element(grid) == BM_E4M3 && (tile->codes[i] & 0x7F) == 0x7F);
    for (int64_t i = 0; i < tile->rows * tile->groups; i++) {
        float scale = tile->scales[i], offset = tile->offsets[i];
        faults += !isfinite(scale) || scale != bm_round_to(scale, grid->scale_type);
        faults += scale < 0 && !(grid->signed_scales && bm_scheme_is_integer(grid->scheme));
        if (grid->scheme.kind == BM_AFFINE)
            faults += !isfinite(offset) || offset != bm_round_to(offset, grid->scale_type);
        if (grid->scheme.kind == BM_UINT)
            faults += offset != rintf(offset) || offset < (float)grid->least_zero_point || offset > (float)top;
    }
    if (faults || !isfinite(tile->tensor_scale) || tile->tensor_scale <= 0)
        fail_msg("%s under rule %d is off its grid in %d places", bm_scheme_show(grid->scheme).text, grid->rule,
                 faults);
}

/* The sum of squared errors, under the columns' weights unless NULL. */
static inline double tile_error(const bm_tile *tile, const float *values, const float *weights) {
    const bm_kernels kernels = kernels_of(NULL);
    float *decoded = allocate(tile->rows * tile->cols, sizeof *decoded);
    assert_true(isfinite(bm_tile_decode(&kernels, tile, decoded)));
    double sum = 0;
    for (int64_t i = 0; i < tile->rows * tile->cols; i++)
        sum += (weights ? weights[i % tile->cols] : 1) * ((double)decoded[i] - values[i]) *
               ((double)decoded[i] - values[i]);
    free(decoded);
    return sum;
}

/* Every kind under every rule that serves it, with short last groups and whole rows among them. */
static const struct test_grid {
    bm_plain_rule rule;
    const char *scheme;
    int32_t least_zero_point;
} TEST_GRIDS[] = {
    {BM_RULE_MLX, "affine2-g64", 0},
    {BM_RULE_MLX, "affine3-g32", 0},
    {BM_RULE_MLX, "affine4-g64:f32", 0},
    {BM_RULE_MLX, "affine6-g128", 0},
    {BM_RULE_MLX, "affine8-g64", 0},
    {BM_RULE_MLX, "nvfp4", 0},
    {BM_RULE_MLX, "mxfp4", 0},
    {BM_RULE_MLX, "mxfp8", 0},
    {BM_RULE_AUTOROUND, "int2-g32", 0},
    {BM_RULE_AUTOROUND, "int3-g128", 0},
    {BM_RULE_AUTOROUND, "int4-g64", 0},
    {BM_RULE_AUTOROUND, "int8-channel", 0},
    {BM_RULE_AUTOROUND, "uint4-g32", 0},
    {BM_RULE_AUTOROUND, "uint2-g64", 1},
    {BM_RULE_AUTOROUND, "uint4-g200", 1},
    {BM_RULE_COMPRESSED_TENSORS, "int4-g32", 0},
    {BM_RULE_COMPRESSED_TENSORS, "int2-g64", 0},
    {BM_RULE_COMPRESSED_TENSORS, "int8-g64", 0},
    {BM_RULE_COMPRESSED_TENSORS, "uint5-g64", 0},
    {BM_RULE_COMPRESSED_TENSORS, "nvfp4", 0},
    {BM_RULE_COMPRESSED_TENSORS, "mxfp4", 0},
    {BM_RULE_COMPRESSED_TENSORS, "mxfp8", 0},
    {BM_RULE_COMPRESSED_TENSORS, "fp8", 0},
    {BM_RULE_COMPRESSED_TENSORS, "fp8-block16x128", 0},
    {BM_RULE_MODELOPT, "nvfp4", 0},
    {BM_RULE_MODELOPT, "fp8", 0},
    {BM_RULE_MODELOPT, "fp8-channel", 0},
    {BM_RULE_MODELOPT, "mxfp8", 0},
};

static inline bm_grid test_grid(size_t index) {
    bm_grid grid = grid_of(TEST_GRIDS[index].rule, TEST_GRIDS[index].scheme);
    grid.least_zero_point = TEST_GRIDS[index].least_zero_point;
    return grid;
}
