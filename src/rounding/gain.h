/* The rounded row with the least error is a shrunken copy of its target, plus noise: at 2 bits, by about a tenth. Where
 * the outputs go on to an activation or to attention's softmax, that loss of gain does more harm than the noise that
 * comes with undoing it. */
#pragma once

#include "kernels/formulas.h"
#include "rounding/band.h"

#define BM_MOST_GROWTH 2.0f

BM_INLINE bool bm_stays_finite(const float *values, int64_t count, float factor, bm_dtype dtype) {
    float peak = 0;
    for (int64_t i = 0; i < count; i++)
        peak = bm_raise_peak(peak, values[i]);
    return isfinite(bm_round_to(peak * factor * 1.01f, dtype)); /* they may be rounded twice */
}

/* With two levels, the gain goes into each d or m, and the groups keep their integers. */
BM_INLINE void bm_grow_supers(bm_band_row r, float factor, float *all_supers, float *all_multiples) {
    const bm_band *band = r.band;
    const int64_t groups = band->groups / band->supers;
    for (int64_t s = r.row * band->supers + r.lane; s < (r.row + 1) * band->supers; s += r.lanes) {
        const float old = all_supers[s], grown = bm_round_to(factor * old, band->grid.scale_type);
        if (!isfinite(grown) || grown == 0)
            continue;
        all_supers[s] = grown;
        for (int64_t g = s * groups; g < (s + 1) * groups; g++)
            all_multiples[g] = bm_rint(all_multiples[g] / old) * grown;
    }
}

/* Scales the row so that, under the Hessian, its error is orthogonal to its target. */
BM_INLINE void bm_restore_gain(bm_band_row r) {
    const bm_band *band = r.band;
    const int64_t at = r.row * band->cols, groups = band->groups;
    const int64_t biases = bm_scheme_has_biases(band->grid.scheme) ? groups : 0;
    const float *pull = band->levels + at, wanted = bm_dot_by_parts(pull, band->targets + at, band->cols);
    const float factor = wanted / (wanted - bm_dot_by_parts(pull, band->errors + at, band->cols));
    float *scales = band->scales + r.row * groups, *offsets = band->offsets + r.row * groups;
    if (!(factor > 1 / BM_MOST_GROWTH && factor < BM_MOST_GROWTH) ||
        !bm_stays_finite(scales, groups, factor, band->grid.scale_type) ||
        !bm_stays_finite(offsets, biases, factor, band->grid.scale_type))
        return;
    BM_MEET();
    if (band->supers) {
        bm_grow_supers(r, factor, band->super_scales, band->scales);
        if (biases)
            bm_grow_supers(r, factor, band->super_offsets, band->offsets);
        return;
    }
    for (int64_t i = r.lane; i < groups; i += r.lanes)
        scales[i] = bm_settle_scale(&band->grid, factor * scales[i]);
    for (int64_t i = r.lane; i < biases; i += r.lanes)
        offsets[i] = bm_round_to(factor * offsets[i], band->grid.scale_type);
}
