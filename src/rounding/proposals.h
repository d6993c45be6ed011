/* The formulas of candidate scales, one number at a time. proposals.c runs them over panels, and a GPU in its threads.
 * `low` and `high` are the least and greatest weight of one group, and `k` counts its candidates. */
#pragma once

#include "kernels/numbers.h"
#include "scheme/grid.h"

enum {
    BM_MOST_CANDIDATES = 36,
    BM_TRIMS = 6,       /* of each end of a range */
    BM_USUAL_SIGN = 24, /* symmetric candidates that turn the grid's longer side toward the peak */
    BM_NVFP4_CANDIDATES = 11,
    BM_MXFP4_CANDIDATES = 3,
    BM_TABLE_CANDIDATES = 24
};

/* ---- Scales that a grid can store ---- */

BM_INLINE float bm_least_scale(bm_dtype scale_type) {
    return scale_type == BM_F16 ? 0x1p-24f : scale_type == BM_F8_E4M3 ? 0x1p-9f : 0x1p-60f;
}

BM_INLINE bool bm_scales_may_be_negative(const bm_grid *grid) {
    return grid->signed_scales && !bm_scheme_has_byte_scales(grid->scheme);
}

BM_INLINE float bm_away_from_zero(float scale, float least, bool may_be_negative) {
    return may_be_negative && scale < 0 ? bm_lesser(scale, -least) : bm_greater(scale, least);
}

/* vLLM loads such F16 scales in the activations' type, so they must be exact in BF16 too. */
BM_INLINE bool bm_scales_pass_through_bf16(const bm_grid *grid) {
    return grid->scale_type == BM_F16 && !bm_scheme_has_biases(grid->scheme) && grid->rule != BM_RULE_GGML;
}

/* Rounds a scale to one that the grid stores and its runtimes keep exactly; never to zero. */
BM_INLINE float bm_settle_scale(const bm_grid *grid, float scale) {
    scale = bm_away_from_zero(scale, bm_least_scale(grid->scale_type), bm_scales_may_be_negative(grid));
    return bm_round_to(bm_scales_pass_through_bf16(grid) ? bm_round_to(scale, BM_BF16) : scale, grid->scale_type);
}

/* ---- Listing ---- */

/* How far a symmetric grid is shrunk at least and at most, and how much is cut off an end of a range. */
typedef struct bm_reach {
    float least_shrink, most_shrink, least_trim, most_trim;
} bm_reach;

BM_INLINE bm_reach bm_reach_of(int bits) {
    static const bm_reach FROM_TWO_BITS[] = {
        {0.8f, 2.2f, -0.02f, 0.3f},      {0.8f, 1.6f, -0.02f, 0.18f},  {0.8f, 1.35f, -0.02f, 0.1f},
        {0.87f, 1.2f, -0.015f, 0.05f},   {0.9f, 1.1f, -0.01f, 0.025f}, {0.9f, 1.05f, -0.01f, 0.012f},
        {0.88f, 1.025f, -0.01f, 0.006f},
    };
    return FROM_TWO_BITS[bits - 2];
}

BM_INLINE float bm_between(float first, float last, int index, int count) {
    return first + (last - first) * (float)index / (float)(count - 1);
}

BM_INLINE float bm_peak_of_range(float low, float high) {
    return bm_greater(fabsf(low), fabsf(high));
}

/* BM_INT: the scale for a peak of -1. The grid has one more level below zero than above, and most candidates turn that
 * side toward the peak, if the grid takes negative scales. */
BM_INLINE float bm_symmetric_ratio(const bm_grid *grid, int k) {
    const bm_reach reach = bm_reach_of(grid->scheme.bits);
    const float middle = (float)(1 << (grid->scheme.bits - 1)), least = reach.least_shrink, most = reach.most_shrink;
    const float shrink = !grid->signed_scales
                             ? bm_between(least * (middle - 0.5f) / middle, most, k, BM_MOST_CANDIDATES)
                         : k < BM_USUAL_SIGN ? bm_between(least, most, k, BM_USUAL_SIGN)
                                             : -bm_between(least, most, 2 * (k - BM_USUAL_SIGN), BM_USUAL_SIGN);
    return 1 / (middle * shrink);
}

BM_INLINE float bm_symmetric_scale(float ratio, bool signed_scales, float low, float high) {
    return bm_peak_of_range(low, high) * (signed_scales && high > -low ? -ratio : ratio);
}

/* BM_NONLINEAR: likewise. The table is lopsided, so either end of it may serve the peak best. */
BM_INLINE float bm_table_ratio(int k) {
    const int half = BM_TABLE_CANDIDATES / 2;
    return k < half ? -1 / (BM_TABLE_LEAST * bm_between(0.72f, 1.2f, k, half))
                    : -1 / (BM_TABLE_MOST * bm_between(0.78f, 1.25f, k - half, half));
}

/* BM_AFFINE and BM_UINT, in shares of a group's range: the scale, and how far above `low` the grid starts. */
typedef struct bm_trim {
    float scale, start;
} bm_trim;

BM_INLINE bm_trim bm_trim_of(int bits, int k) {
    const bm_reach reach = bm_reach_of(bits);
    const float below = bm_between(reach.least_trim, reach.most_trim, k / BM_TRIMS, BM_TRIMS);
    const float above = bm_between(reach.least_trim, reach.most_trim, k % BM_TRIMS, BM_TRIMS);
    const bm_trim trim = {(1 - below - above) / (float)((1 << bits) - 1), below};
    return trim;
}

/* BM_UINT: widens a range so that it holds zero, at a zero point of `least` or more. */
BM_INLINE void bm_take_in_zero(float least, float top, float *low, float *high) {
    *high = bm_greater(*high, 0);
    *low = bm_lesser(*low, -*high * least / (top - least));
}

BM_INLINE float bm_zero_point_for(float start, float scale, float least, float top) {
    return bm_rint(bm_clamp(-start / scale, least, top)) + 0.0f;
}

/* BM_NVFP4: the candidates are every E4M3 scale from this one up, which put the peak between 7.5 and about 3.2. */
BM_INLINE float bm_first_nvfp4_scale(const bm_grid *grid, float tensor_scale, float low, float high) {
    return bm_clamp(bm_peak_of_range(low, high) * (1 / bm_grid_step(grid, 7.5f, tensor_scale)), 0x1p-9f, BM_E4M3_MAX);
}

BM_INLINE uint8_t bm_nvfp4_scale_code(uint8_t first, int k) {
    const uint8_t code = (uint8_t)(first + k);
    return code < 0x7E ? code : 0x7E;
}

BM_INLINE float bm_nvfp4_step(const bm_grid *grid, float scale, float tensor_scale) {
    return bm_greater(bm_grid_step(grid, scale, tensor_scale), 0x1p-126f);
}

/* BM_MXFP4: the powers of two that put the peak between 2 and 16. */
BM_INLINE float bm_mxfp4_scale(int k, float low, float high) {
    const float power = bm_float_of(bm_bits_of(bm_peak_of_range(low, high)) & BM_INFINITY_BITS);
    return bm_greater(power / (float)(2 << k), 0x1p-60f);
}

/* ---- Refitting a candidate by least squares, with its codes held ---- */

/* One candidate's bm_moments: weighted sums of residues r and levels l. */
typedef struct bm_sums {
    float r, l, rr, rl, ll;
} bm_sums;

BM_INLINE float bm_fitted_scale(float scale, bm_sums s) {
    return scale * (1 + s.rl / bm_greater(s.ll, 0x1p-100f));
}

BM_INLINE float bm_error_at_scale(float scale, float fitted, bm_sums s) {
    const float growth = (fitted - scale) / scale;
    return scale * scale * (s.rr + growth * (growth * s.ll - 2 * s.rl));
}

/* With a bias too. `total` is the sum of the columns' weights, and `per_total` its inverse. */
BM_INLINE float bm_fitted_affine_scale(float scale, bm_sums s, float per_total) {
    const float mean_level = s.l * per_total, spread = s.ll - mean_level * s.l;
    const float growth = (s.rl - mean_level * s.r) / spread;
    return scale * (spread > 1e-4f * s.ll ? 1 + growth : 1);
}

/* It makes up for the rounding of the fitted scale. */
BM_INLINE float bm_fitted_bias(float scale, float bias, float fitted, bm_sums s, float per_total) {
    return bias + (scale * s.r - (fitted - scale) * s.l) * per_total;
}

BM_INLINE float bm_error_at_scale_and_bias(float scale, float fitted, float moved_by, bm_sums s, float total) {
    const float inverse = 1 / scale, growth = (fitted - scale) * inverse, shift = moved_by * inverse;
    return scale * scale *
           (s.rr + growth * (growth * s.ll - 2 * s.rl) + shift * (shift * total - 2 * s.r + 2 * growth * s.l));
}
