/* Coordinate descent on one row of a block. With errors e, the pull on a row is e H: moving its values by d lowers the
 * loss by 2 d·pull - d H d. */
#pragma once

#include "rounding/band.h"

/* In column order, and by every lane alike. With no `b`, the sum of `a`. */
BM_INLINE float bm_serial_dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += b ? a[i] * b[i] : a[i];
    return sum;
}

BM_INLINE void bm_push(bm_band_row r, float *restrict pull, float amount, const float *restrict direction) {
    for (int64_t i = r.lane, size = r.band->block.size; i < size; i += r.lanes)
        pull[i] -= amount * direction[i];
}

/* Least squares for the step, and any bias; kept if it still gains once they are rounded to their type. */
BM_INLINE void bm_refit_params(bm_band_row r, const float *levels, float *pull) {
    const bm_band *band = r.band;
    const int64_t size = band->block.size, at = r.row * band->groups + band->block.group;
    const float *level_push = band->level_pushes + r.row * size;
    const float *bias_push = band->factors.bias_pushes + band->block.first;
    const bool affine = bm_scheme_has_biases(band->grid.scheme);
    const bm_group_params old = bm_band_params(band, r.row, band->block.group);
    const float step_pull = bm_serial_dot(levels, pull, size), step_cost = bm_serial_dot(levels, level_push, size);
    const float bias_pull = affine ? bm_serial_dot(pull, NULL, size) : 0;
    const float bias_cost = affine ? bm_serial_dot(bias_push, NULL, size) : 1;
    const float coupling = affine ? bm_serial_dot(level_push, NULL, size) : 0;
    const float growth = (step_pull - coupling * bias_pull / bias_cost) / (step_cost - coupling * coupling / bias_cost);
    const float wanted = band->scales[at] * (1 + growth / old.step);
    if (!isfinite(wanted))
        return;
    const float scale = bm_band_settle_scale(band, r.row, wanted);
    const float grown = bm_grid_step(&band->grid, scale, band->tensor_scale) - old.step;
    const float bias =
        affine ? bm_band_settle_bias(band, r.row, old.bias + (bias_pull - coupling * grown) / bias_cost) : 0;
    const float moved = bias - old.bias;
    const float gain = grown * (2 * step_pull - grown * step_cost - 2 * moved * coupling) +
                       moved * (2 * bias_pull - moved * bias_cost);
    if (!(gain > 0) || !isfinite(gain))
        return;
    BM_MEET();
    band->scales[at] = scale;
    bm_push(r, pull, grown, level_push);
    if (affine) {
        band->offsets[at] = bias;
        bm_push(r, pull, moved, bias_push);
    }
    BM_MEET();
}

BM_INLINE void bm_move_levels(bm_band_row r, float *levels, float *pull) {
    const bm_band *band = r.band;
    const bm_group_params params = bm_band_params(band, r.row, band->block.group);
    const float *square = band->factors.hessian + band->block.first * (band->cols + 1);
    const float half_gap = fabsf(params.step) * (0.5f * bm_traits_of(band->grid.scheme.kind)->least_gap);
    for (int64_t i = band->block.size - 1; i >= 0; i--) {
        const float *line = square + i * band->cols, old = levels[i];
        if (!(fabsf(pull[i]) > half_gap * line[i]))
            continue;
        const float level = bm_level_near(&band->grid, old + pull[i] / (line[i] * params.step), params.zero_point);
        if (level != old) {
            BM_MEET();
            bm_push(r, pull, (level - old) * params.step, line);
            levels[i] = level;
            BM_MEET();
        }
    }
}

BM_INLINE void bm_descend_row(bm_band_row r) {
    const bm_band *band = r.band;
    float *levels = band->levels + r.row * band->cols + band->block.first;
    float *pull = band->pulls + r.row * band->block.size;
    if (band->block.size == band->block.group_size)
        bm_refit_params(r, levels, pull);
    bm_move_levels(r, levels, pull);
    bm_update_errors(r);
}
