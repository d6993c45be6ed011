/* Which scales are tried for each kind of scheme, and how they are refitted. */
#include "rounding/candidates.h"

#include "kernels/numbers.h"

enum { ROWS = BM_PANEL_ROWS, TRIMS = 6, USUAL_SIGN = 24, NVFP4_CODES = 11, MXFP4_POWERS = 3, OPTIQ_FACTORS = 7 };

/* By bits: how far a symmetric grid is shrunk at least and at most, and how much is cut off an end of a range. */
static const struct reach {
    float least_shrink, most_shrink, least_trim, most_trim;
} REACH[9] = {
    [2] = {0.8f, 2.2f, -0.02f, 0.3f},      [3] = {0.8f, 1.6f, -0.02f, 0.18f},  [4] = {0.8f, 1.35f, -0.02f, 0.1f},
    [5] = {0.87f, 1.2f, -0.015f, 0.05f},   [6] = {0.9f, 1.1f, -0.01f, 0.025f}, [7] = {0.9f, 1.05f, -0.01f, 0.012f},
    [8] = {0.88f, 1.025f, -0.01f, 0.006f},
};

static float between(float first, float last, size_t index, size_t count) {
    return first + (last - first) * (float)index / (float)(count - 1);
}

static size_t lanes(const bm_candidates *c) {
    return c->trials.count * ROWS;
}

static float peak_of(const bm_candidates *c, size_t row) {
    return bm_greater(fabsf(c->lows[row]), fabsf(c->highs[row]));
}

/* The grid has one more level below zero than above. Most candidates turn that side toward the peak, if they may. */
static void list_symmetric(bm_candidates *c) {
    const struct reach reach = REACH[c->grid->scheme.bits];
    const float middle = c->zero_points[0];
    const bool turns = c->grid->signed_scales;
    c->trials.count = BM_MOST_CANDIDATES;
    for (size_t k = 0; k < BM_MOST_CANDIDATES; k++) {
        float shrink =
            !turns ? between(reach.least_shrink * (middle - 0.5f) / middle, reach.most_shrink, k, BM_MOST_CANDIDATES)
            : k < USUAL_SIGN ? between(reach.least_shrink, reach.most_shrink, k, USUAL_SIGN)
                             : -between(reach.least_shrink, reach.most_shrink, 2 * (k - USUAL_SIGN), USUAL_SIGN);
        float per_peak = 1 / (middle * shrink), per_high_peak = turns ? -per_peak : per_peak;
        for (size_t row = 0; row < ROWS; row++)
            c->scales[k * ROWS + row] = peak_of(c, row) * (c->highs[row] > -c->lows[row] ? per_high_peak : per_peak);
    }
    bm_settle_scales(c->kernels, c->grid, c->scales, lanes(c));
}

/* Leaves the low end of each trimmed range as its bias. */
static void list_trimmed(bm_candidates *c) {
    const struct reach reach = REACH[c->grid->scheme.bits];
    c->trials.count = (size_t)TRIMS * TRIMS;
    for (size_t k = 0; k < c->trials.count; k++) {
        float below = between(reach.least_trim, reach.most_trim, k / TRIMS, TRIMS);
        float above = between(reach.least_trim, reach.most_trim, k % TRIMS, TRIMS);
        float per_range = (1 - below - above) / c->trials.top;
        for (size_t row = 0; row < ROWS; row++) {
            float range = c->highs[row] - c->lows[row];
            c->scales[k * ROWS + row] = range * per_range;
            c->biases[k * ROWS + row] = c->lows[row] + range * below;
        }
    }
    bm_settle_scales(c->kernels, c->grid, c->scales, lanes(c));
}

static void list_with_zero_points(bm_candidates *c) {
    const float least = (float)c->grid->least_zero_point, top = c->trials.top;
    for (size_t row = 0; row < ROWS; row++) {
        c->highs[row] = bm_greater(c->highs[row], 0);
        c->lows[row] = bm_lesser(c->lows[row], -c->highs[row] * least / (top - least));
    }
    list_trimmed(c);
    for (size_t i = 0, count = lanes(c); i < count; i++) {
        c->zero_points[i] = bm_rint(bm_clamp(-c->biases[i] / c->scales[i], least, top)) + 0.0f;
        c->biases[i] = 0;
    }
}

typedef struct sums {
    float r[BM_CANDIDATE_LANES], l[BM_CANDIDATE_LANES];
    float rr[BM_CANDIDATE_LANES], rl[BM_CANDIDATE_LANES], ll[BM_CANDIDATE_LANES];
} sums;

/* With its codes held, each candidate's scale grows by the share that leaves the least error. */
static void refit_scales(bm_candidates *c) {
    const size_t count = lanes(c);
    sums s;
    float fitted[BM_CANDIDATE_LANES];
    c->kernels->moments(&c->trials, &(bm_moments){s.r, s.l, s.rr, s.rl, s.ll});
    for (size_t i = 0; i < count; i++)
        fitted[i] = c->scales[i] * (1 + s.rl[i] / bm_greater(s.ll[i], 0x1p-100f));
    bm_settle_scales(c->kernels, c->grid, fitted, count);
    for (size_t i = 0; i < count; i++) {
        float scale = c->scales[i], growth = (fitted[i] - scale) / scale;
        c->errors[i] = scale * scale * (s.rr[i] + growth * (growth * s.ll[i] - 2 * s.rl[i]));
        c->scales[i] = fitted[i];
    }
}

/* The same with the bias, which moves by `shift` steps and makes up for the rounding of the scale. */
static void refit_scales_and_biases(bm_candidates *c) {
    const size_t count = lanes(c);
    sums s;
    float fitted[BM_CANDIDATE_LANES], moved[BM_CANDIDATE_LANES], total = 0;
    for (size_t col = 0; col < c->trials.size; col++)
        total += c->trials.weights[col];
    const float per_total = 1 / total;
    c->kernels->moments(&c->trials, &(bm_moments){s.r, s.l, s.rr, s.rl, s.ll});
    for (size_t i = 0; i < count; i++) {
        float mean_level = s.l[i] * per_total, spread = s.ll[i] - mean_level * s.l[i];
        float growth = (s.rl[i] - mean_level * s.r[i]) / spread;
        fitted[i] = c->scales[i] * (spread > 1e-4f * s.ll[i] ? 1 + growth : 1);
    }
    bm_settle_scales(c->kernels, c->grid, fitted, count);
    for (size_t i = 0; i < count; i++)
        moved[i] = c->biases[i] + (c->scales[i] * s.r[i] - (fitted[i] - c->scales[i]) * s.l[i]) * per_total;
    c->kernels->snap[c->grid->scale_type](moved, count);
    for (size_t i = 0; i < count; i++) {
        float scale = c->scales[i], inverse = 1 / scale;
        float growth = (fitted[i] - scale) * inverse, shift = (moved[i] - c->biases[i]) * inverse;
        c->errors[i] = scale * scale *
                       (s.rr[i] + growth * (growth * s.ll[i] - 2 * s.rl[i]) +
                        shift * (shift * total - 2 * s.r[i] + 2 * growth * s.l[i]));
        c->scales[i] = fitted[i];
        c->biases[i] = moved[i];
    }
}

/* Every E4M3 scale that puts the peak between 7.5 and about 3.2. */
static void list_nvfp4(bm_candidates *c) {
    const bm_grid grid = *c->grid;
    const float tensor_scale = c->tensor_scale, per_peak = 1 / bm_grid_step(&grid, 7.5f, tensor_scale);
    uint8_t least[ROWS], codes[NVFP4_CODES][ROWS];
    for (size_t row = 0; row < ROWS; row++)
        c->scales[row] = bm_clamp(peak_of(c, row) * per_peak, 0x1p-9f, BM_E4M3_MAX);
    c->kernels->narrow[BM_F8_E4M3](c->scales, least, ROWS);
    for (size_t k = 0; k < NVFP4_CODES; k++) {
        for (size_t row = 0; row < ROWS; row++) {
            uint8_t code = (uint8_t)(least[row] + k);
            codes[k][row] = code < 0x7E ? code : 0x7E;
        }
    }
    c->trials.count = NVFP4_CODES;
    c->kernels->widen[BM_F8_E4M3](codes, c->scales, sizeof codes);
    for (size_t i = 0; i < sizeof codes; i++)
        c->steps[i] = bm_greater(bm_grid_step(&grid, c->scales[i], tensor_scale), 0x1p-126f);
}

/* The powers of two that put the peak between 2 and 16. */
static void list_mxfp4(bm_candidates *c) {
    c->trials.count = MXFP4_POWERS;
    for (size_t k = 0; k < MXFP4_POWERS; k++) {
        for (size_t row = 0; row < ROWS; row++) {
            float power = bm_float_of(bm_bits_of(peak_of(c, row)) & BM_INFINITY_BITS);
            c->scales[k * ROWS + row] = bm_greater(power / (float)(2 << k), 0x1p-60f);
        }
    }
}

void bm_candidates_propose(bm_candidates *candidates) {
    static void (*const LIST[BM_KIND_COUNT])(bm_candidates *) = {[BM_INT] = list_symmetric,
                                                                 [BM_UINT] = list_with_zero_points,
                                                                 [BM_AFFINE] = list_trimmed,
                                                                 [BM_NVFP4] = list_nvfp4,
                                                                 [BM_MXFP4] = list_mxfp4};
    const bm_scheme scheme = candidates->grid->scheme;
    LIST[scheme.kind](candidates);
    if (scheme.kind == BM_AFFINE)
        refit_scales_and_biases(candidates);
    else if (bm_scheme_is_integer(scheme))
        refit_scales(candidates);
    else
        candidates->kernels->errors[BM_E2M1](&candidates->trials, candidates->errors);
}

/* The plain range, then MLX's rule from either end with its scale times 0.5 to 1.25. */
void bm_candidates_propose_optiq(bm_candidates *candidates) {
    bm_candidates *c = candidates;
    c->trials.count = 1 + 2 * OPTIQ_FACTORS;
    for (size_t row = 0; row < ROWS; row++) {
        float step = c->scales[row] = bm_greater((c->highs[row] - c->lows[row]) / c->trials.top, 1e-7f);
        c->biases[row] = c->lows[row];
        for (size_t end = 0; end < 2; end++) {
            float edge = end ? c->lows[row] : c->highs[row], scale = end ? step : -step;
            float steps_to_zero = bm_rint(edge / scale);
            for (size_t k = 0; k < OPTIQ_FACTORS; k++) {
                size_t i = (1 + end * OPTIQ_FACTORS + k) * ROWS + row;
                c->scales[i] = (steps_to_zero != 0 ? edge / steps_to_zero : scale) * (0.5f + 0.125f * (float)k);
                c->biases[i] = steps_to_zero != 0 ? edge : 0;
            }
        }
    }
    c->kernels->errors[BM_INTEGER](&c->trials, c->errors);
}
