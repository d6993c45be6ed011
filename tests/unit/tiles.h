/* Grids, tiles and kernels for the tests of rounding and packing. */
#pragma once

#include "unit.h"

#include "../kernels/inputs.h"
#include "base/memory.h"
#include "base/sizes.h"
#include "format/packing/blocks.h"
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
    bm_encoding blocks;
    if (rule == BM_RULE_GGML && bm_layout_gguf(bm_scheme_named(scheme), &blocks))
        return blocks.grid;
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

/* Whether `value` is from `least` to `most` whole units, each of which F16 holds. */
static inline bool is_in_units(float value, float unit, int least, int most) {
    const float units = rintf(value / unit);
    return unit == bm_round_to(unit, BM_F16) && value == units * unit && units >= (float)least && units <= (float)most;
}

static inline bool is_on_two_levels(const bm_tile *tile, int64_t group) {
    const int64_t super = group * tile->supers / tile->groups;
    const int count = 1 << tile->grid->scheme.scale_bits;
    if (!bm_scheme_has_biases(tile->grid->scheme))
        return is_in_units(tile->scales[group], tile->super_scales[super], -count / 2, count / 2 - 1);
    return is_in_units(tile->scales[group], tile->super_scales[super], 0, count - 1) &&
           is_in_units(-tile->offsets[group], tile->super_offsets[super], 0, count - 1);
}

/* Everything in the tile can be stored as it is. */
static inline void assert_on_grid(const bm_tile *tile) {
    const bm_grid *grid = tile->grid;
    const int top = (1 << grid->scheme.bits) - 1;
    int faults = 0;
    for (int64_t i = 0; i < tile->rows * tile->cols; i++)
        faults += tile->codes[i] > top || tile->codes[i] < grid->least_code ||
                  (bm_grid_element(grid) == BM_E4M3 && (tile->codes[i] & 0x7F) == 0x7F);
    for (int64_t i = 0; i < tile->rows * tile->groups; i++) {
        if (tile->supers) {
            faults += !is_on_two_levels(tile, i);
            continue;
        }
        float scale = tile->scales[i], offset = tile->offsets[i];
        faults += !isfinite(scale) || scale != bm_round_to(scale, grid->scale_type);
        faults += scale < 0 && !(grid->signed_scales && !bm_scheme_has_byte_scales(grid->scheme));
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
    {BM_RULE_GGML, "q4_0", 0},
    {BM_RULE_GGML, "q5_1", 0},
    {BM_RULE_GGML, "q8_0", 0},
    {BM_RULE_GGML, "q2_k", 0},
    {BM_RULE_GGML, "q3_k", 0},
    {BM_RULE_GGML, "q4_k", 0},
    {BM_RULE_GGML, "q5_k", 0},
    {BM_RULE_GGML, "q6_k", 0},
    {BM_RULE_GGML, "iq4_nl", 0},
    {BM_RULE_GGML, "iq4_xs", 0},
    {BM_RULE_GGML, "mxfp4", 0},
};

static inline bm_grid test_grid(size_t index) {
    bm_grid grid = grid_of(TEST_GRIDS[index].rule, TEST_GRIDS[index].scheme);
    grid.scheme.super_group = grid.scheme.super_group ? 96 : 0; /* which divides the tests' rows */
    grid.least_zero_point = TEST_GRIDS[index].least_zero_point;
    return grid;
}
