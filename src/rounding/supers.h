/* Two-level scales, one number at a time, for the CPU and a GPU alike. scheme.h defines them.
 *
 * A super-group's d and m are fixed first, from its groups' ranges, so that the widest group comes near the top of the
 * integers. A group's candidates are then the integers themselves: every one in a window about the usual best. Each is
 * scored as it will be stored, so nothing is rounded afterwards, and no two candidates are the same. */
#pragma once

#include "rounding/proposals.h"

/* A super-group's d and m, or a group's scale and bias. */
typedef struct bm_scale_pair {
    float scale, offset;
} bm_scale_pair;

/* Where a type's best scales lie, as measured by squared error on rows of trained models. */
typedef struct bm_window {
    float levels;  /* that a group's peak, or with biases its range, usually spans at its best scale */
    float fill;    /* the share of the integers' range at which the widest group's usual scale is put */
    int32_t usual; /* scales tried that turn the longer side of the grid to the peak; with biases, all scales */
    int32_t other; /* scales tried of the other sign; with biases, the biases tried with each scale */
} bm_window;

BM_INLINE bm_window bm_window_of(bm_scheme scheme) {
    static const bm_window FROM_TWO_BITS[] = {
        {3.7f, 0.92f, 6, 6}, {4.1f, 0.9f, 16, 8}, {15.1f, 0.97f, 6, 6}, {30.3f, 0.97f, 6, 6}, {29.5f, 0.98f, 20, 12}};
    const bm_window table = {119, 0.93f, 10, 10};
    return bm_scheme_element(scheme) == BM_TABLE ? table : FROM_TWO_BITS[scheme.bits - 2];
}

BM_INLINE int bm_count_sub_scales(bm_scheme scheme) {
    const bm_window window = bm_window_of(scheme);
    return bm_scheme_has_biases(scheme) ? window.usual * window.other : window.usual + window.other;
}

/* The largest a or b. A signed a could go one lower, which is left unused. */
BM_INLINE float bm_most_units(bm_scheme scheme) {
    return (float)((1 << (scheme.scale_bits - !bm_scheme_has_biases(scheme))) - 1);
}

/* A group's usual scale, without its sign, and how far below zero its grid then starts. No bias is above zero. */
BM_INLINE bm_scale_pair bm_usual_scale(bm_scheme scheme, float low, float high) {
    const bool biases = bm_scheme_has_biases(scheme);
    low = biases ? bm_lesser(low, 0) : low;
    const float scale = (biases ? high - low : bm_peak_of_range(low, high)) / bm_window_of(scheme).levels;
    const bm_scale_pair pair = {scale, biases ? bm_greater((scale * bm_scheme_top(scheme) - low - high) / 2, 0) : 0};
    return pair;
}

/* Never zero. Among F16's subnormal numbers, which are far apart, it rounds up. */
BM_INLINE float bm_settle_super(const bm_grid *grid, float super) {
    return bm_round_to(bm_greater(super + 0x1p-25f, 0x1p-24f), grid->scale_type);
}

/* From the least and greatest weight of each of a super-group's groups. */
BM_INLINE bm_scale_pair bm_choose_super(const bm_grid *grid, const float *lows, const float *highs) {
    const bm_scheme scheme = grid->scheme;
    bm_scale_pair most = {0, 0};
    for (int g = 0; g < scheme.super_group / scheme.group; g++) {
        const bm_scale_pair usual = bm_usual_scale(scheme, lows[g], highs[g]);
        most.scale = bm_greater(usual.scale, most.scale);
        most.offset = bm_greater(usual.offset, most.offset);
    }
    const float units = bm_most_units(scheme) * bm_window_of(scheme).fill;
    const bm_scale_pair super = {bm_settle_super(grid, most.scale / units), bm_settle_super(grid, most.offset / units)};
    return super;
}

/* The `k`th of `count` whole numbers about `centre`, the window being moved to lie between `least` and `most`. */
BM_INLINE float bm_in_window(float centre, int k, int count, float least, float most) {
    return bm_rint(bm_clamp(centre - (float)(count - 1) / 2, least, most - (float)(count - 1))) + (float)k;
}

/* Without biases, a group's `k`th candidate. `units` is its usual scale over d, and `sign` that of the usual scale. */
BM_INLINE float bm_signed_sub_scale(bm_window window, float most, float units, float sign, int k) {
    return k < window.usual ? sign * bm_in_window(units, k, window.usual, 1, most)
                            : -sign * bm_in_window(units, k - window.usual, window.other, 1, most);
}

/* With biases, the `k`th b for a grid that is `span` wide: about the one that centres it on the group's range. */
BM_INLINE float bm_sub_offset(bm_window window, float most, float span, float low, float high, float m, int k) {
    return bm_in_window((span - bm_lesser(low, 0) - high) / (2 * m), k, window.other, 0, most);
}

BM_INLINE float bm_usual_sign(float low, float high) {
    return high > -low ? -1.0f : 1.0f;
}

/* The nearest scale and bias that a group can store under its super-group's. The scale is never zero. */
BM_INLINE float bm_settle_sub_scale(bm_scheme scheme, float d, float scale) {
    const bool negative = scale < 0 && !bm_scheme_has_biases(scheme);
    const float units = bm_rint(bm_clamp((negative ? -scale : scale) / d, 1, bm_most_units(scheme)));
    return negative ? -d * units : d * units;
}

BM_INLINE float bm_settle_sub_bias(bm_scheme scheme, float m, float bias) {
    return 0 - m * bm_rint(bm_clamp(-bias / m, 0, bm_most_units(scheme)));
}
