#include "tune/scaling.h"

#include "base/sizes.h"
#include "rounding/proposals.h"
#include "scheme/noise.h"

#include <math.h>

#define MOST_EXPONENT 0.5F
#define BIAS_PACE 0.5F /* a bias is about twice as large as its weights */

int64_t bm_scaling_floats(const bm_grid *grid, int64_t cols) {
    const bm_scheme scheme = grid->scheme;
    const int64_t cells = scheme.super_group ? bm_scheme_supers(scheme, cols) : bm_scheme_groups(scheme, cols);
    return scheme.decoded || bm_scheme_has_byte_scales(scheme) ? 0 : 1 + cells * (1 + bm_scheme_has_biases(scheme));
}

float bm_scaling_pace(bm_scheme scheme) {
    return (float)sqrt(bm_scheme_searched_error(scheme));
}

float bm_scaling_factor(float pace, float parameter) {
    return expf(bm_clamp(pace * parameter, -MOST_EXPONENT, MOST_EXPONENT));
}

static int64_t cells_of(const bm_tile *row) {
    return row->supers ? row->supers : row->groups;
}

/* No scale becomes zero or infinite, and none that is zero changes. */
static float grown(const bm_tile *row, float old, float factor, bool is_scale) {
    const bm_grid *grid = row->grid;
    if (factor == 1 || old == 0)
        return old;
    const float value =
        is_scale && !row->supers ? bm_settle_scale(grid, factor * old) : bm_round_to(factor * old, grid->scale_type);
    return isfinite(value) && value != 0 ? value : old;
}

void bm_scaling_settle(const bm_tile *row, float *parameters) {
    const int64_t cells = cells_of(row), biases = bm_scheme_has_biases(row->grid->scheme) ? cells : 0;
    const float *scales = row->supers ? row->super_scales : row->scales;
    const float *offsets = row->supers ? row->super_offsets : row->offsets;
    const float pace = bm_scaling_pace(row->grid->scheme), r = parameters[0];
    float *s = parameters + 1, *b = s + cells;
    for (int64_t i = 0; i < biases; i++)
        b[i] = grown(row, offsets[i], bm_scaling_factor(pace, r + s[i] + BIAS_PACE * b[i]), false);
    for (int64_t i = 0; i < cells; i++)
        s[i] = grown(row, scales[i], bm_scaling_factor(pace, r + s[i]), true);
}

static void set_level(const bm_tile *row, const float *settled, float *supers, float *multiples) {
    if (!row->supers) {
        memcpy(multiples, settled, (size_t)row->groups * sizeof *settled);
        return;
    }
    const int64_t groups = row->groups / row->supers;
    for (int64_t i = 0; i < row->supers; i++) {
        for (int64_t g = i * groups; supers[i] != 0 && g < (i + 1) * groups; g++)
            multiples[g] = bm_rint(multiples[g] / supers[i]) * settled[i];
        supers[i] = settled[i];
    }
}

void bm_scaling_set(const bm_tile *row, const float *settled) {
    set_level(row, settled + 1, row->super_scales, row->scales);
    if (bm_scheme_has_biases(row->grid->scheme))
        set_level(row, settled + 1 + cells_of(row), row->super_offsets, row->offsets);
}

void bm_scaling_backward(const bm_kernels *kernels, const bm_tile *row, const float *values, const float *of_values,
                         float *of_parameters) {
    const int64_t cells = cells_of(row), size = bm_grid_group_size(row->grid, row->cols), groups = row->groups / cells;
    const bool biases = bm_scheme_has_biases(row->grid->scheme);
    const float pace = bm_scaling_pace(row->grid->scheme);
    float *s = of_parameters + 1, *b = s + cells;
    memset(of_parameters, 0, (size_t)bm_scaling_floats(row->grid, row->cols) * sizeof *of_parameters);
    for (int64_t cell = 0; cell < cells; cell++) {
        const int64_t first = cell * groups * size, end = bm_min(first + groups * size, row->cols);
        s[cell] = pace * kernels->dot(values + first, of_values + first, end - first);
        of_parameters[0] += s[cell];
    }
    for (int64_t g = 0; biases && g < row->groups; g++) {
        float sum = 0;
        for (int64_t col = g * size; col < bm_min((g + 1) * size, row->cols); col++)
            sum += of_values[col];
        b[g / groups] += BIAS_PACE * pace * row->offsets[g] * sum;
    }
}
