/* The rounded row with the least error is a shrunken copy of its target, plus noise: at 2 bits, by about a tenth. Where
 * the outputs go on to an activation or to attention's softmax, that loss of gain does more harm than the noise that
 * comes with undoing it. */
#include "rounding/tuner.h"

#include "kernels/numbers.h"
#include "matrix/vector.h"
#include "rounding/candidates.h"

#define MOST_GROWTH 2.0f

static bool stays_finite(const float *values, int64_t count, float factor, bm_dtype dtype) {
    return isfinite(bm_snap(bm_peak(values, count) * factor * 1.01f, dtype)); /* they may be rounded twice */
}

static void grow_row(const bm_band *band, int64_t row, float factor) {
    const bm_grid *grid = band->tile.grid;
    const int64_t groups = band->tile.groups, biases = grid->scheme.kind == BM_AFFINE ? groups : 0;
    float *scales = band->tile.scales + row * groups, *offsets = band->tile.offsets + row * groups;
    if (!stays_finite(scales, groups, factor, grid->scale_type) ||
        !stays_finite(offsets, biases, factor, grid->scale_type))
        return;
    bm_scale(scales, scales, factor, groups);
    bm_settle_scales(band->kernels, grid, scales, (size_t)groups);
    bm_scale(offsets, offsets, factor, biases);
    band->kernels->snap[grid->scale_type](offsets, (size_t)biases);
}

void bm_band_restore_gains(const bm_band *band) {
    const int64_t cols = band->tuner->cols;
    float *pulls = band->levels;
    bm_multiply(NULL, 1, bm_band_view(band, band->targets), bm_view_of(band->tuner->hessian, cols, cols), 0,
                bm_band_view(band, pulls));
    for (int64_t row = 0, at = 0; row < band->tile.rows; row++, at += cols) {
        const float wanted = bm_dot(pulls + at, band->targets + at, cols);
        const float factor = wanted / (wanted - bm_dot(pulls + at, band->errors + at, cols));
        if (factor > 1 / MOST_GROWTH && factor < MOST_GROWTH)
            grow_row(band, row, factor);
    }
}
