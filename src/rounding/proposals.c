/* Which scales are tried for each kind of scheme, and how they are refitted: proposals.h, over a panel's rows. */
#include "rounding/candidates.h"

#include "kernels/wide.h"

enum { ROWS = BM_PANEL_ROWS, OPTIQ_FACTORS = 7 };

static size_t lanes(const bm_candidates *c) {
    return c->trials.count * ROWS;
}

static void list_symmetric(bm_candidates *c) {
    const bool signed_scales = c->grid->signed_scales;
    c->trials.count = BM_MOST_CANDIDATES;
    for (int k = 0; k < BM_MOST_CANDIDATES; k++) {
        const float ratio = bm_symmetric_ratio(c->grid, k);
        for (int row = 0; row < ROWS; row++)
            c->scales[k * ROWS + row] = bm_symmetric_scale(ratio, signed_scales, c->lows[row], c->highs[row]);
    }
    bm_settle_scales(c->kernels, c->grid, c->scales, lanes(c));
}

static void list_table(bm_candidates *c) {
    c->trials.count = BM_TABLE_CANDIDATES;
    for (int k = 0; k < BM_TABLE_CANDIDATES; k++)
        for (int row = 0; row < ROWS; row++)
            c->scales[k * ROWS + row] = bm_symmetric_scale(bm_table_ratio(k), true, c->lows[row], c->highs[row]);
    bm_settle_scales(c->kernels, c->grid, c->scales, lanes(c));
}

/* Leaves the low end of each trimmed range as its bias. */
static void list_trimmed(bm_candidates *c) {
    c->trials.count = (size_t)BM_TRIMS * BM_TRIMS;
    for (int k = 0; k < BM_TRIMS * BM_TRIMS; k++) {
        const bm_trim trim = bm_trim_of(c->grid->scheme.bits, k);
        for (int row = 0; row < ROWS; row++) {
            float range = c->highs[row] - c->lows[row];
            c->scales[k * ROWS + row] = range * trim.scale;
            c->biases[k * ROWS + row] = c->lows[row] + range * trim.start;
        }
    }
    bm_settle_scales(c->kernels, c->grid, c->scales, lanes(c));
}

static void list_with_zero_points(bm_candidates *c) {
    const float least = (float)c->grid->least_zero_point, top = c->trials.top;
    for (size_t row = 0; row < ROWS; row++)
        bm_take_in_zero(least, top, &c->lows[row], &c->highs[row]);
    list_trimmed(c);
    for (size_t i = 0, count = lanes(c); i < count; i++) {
        c->zero_points[i] = bm_zero_point_for(c->biases[i], c->scales[i], least, top);
        c->biases[i] = 0;
    }
}

typedef struct sums {
    float r[BM_CANDIDATE_LANES], l[BM_CANDIDATE_LANES];
    float rr[BM_CANDIDATE_LANES], rl[BM_CANDIDATE_LANES], ll[BM_CANDIDATE_LANES];
} sums;

BM_INLINE bm_sums sums_at(const sums *s, size_t i) {
    return (bm_sums){s->r[i], s->l[i], s->rr[i], s->rl[i], s->ll[i]};
}

static void refit_scales(bm_candidates *c) {
    const size_t count = lanes(c);
    sums s;
    float fitted[BM_CANDIDATE_LANES];
    c->kernels->moments[bm_grid_element(c->grid)](&c->trials, &(bm_moments){s.r, s.l, s.rr, s.rl, s.ll});
    for (size_t i = 0; i < count; i++)
        fitted[i] = bm_fitted_scale(c->scales[i], sums_at(&s, i));
    bm_settle_scales(c->kernels, c->grid, fitted, count);
    for (size_t i = 0; i < count; i++) {
        c->errors[i] = bm_error_at_scale(c->scales[i], fitted[i], sums_at(&s, i));
        c->scales[i] = fitted[i];
    }
}

static void refit_scales_and_biases(bm_candidates *c) {
    const size_t count = lanes(c);
    sums s;
    float fitted[BM_CANDIDATE_LANES], moved[BM_CANDIDATE_LANES], total = 0;
    for (size_t col = 0; col < c->trials.size; col++)
        total += c->trials.weights[col];
    const float per_total = 1 / total;
    c->kernels->moments[bm_grid_element(c->grid)](&c->trials, &(bm_moments){s.r, s.l, s.rr, s.rl, s.ll});
    for (size_t i = 0; i < count; i++)
        fitted[i] = bm_fitted_affine_scale(c->scales[i], sums_at(&s, i), per_total);
    bm_settle_scales(c->kernels, c->grid, fitted, count);
    for (size_t i = 0; i < count; i++)
        moved[i] = bm_fitted_bias(c->scales[i], c->biases[i], fitted[i], sums_at(&s, i), per_total);
    c->kernels->round_to[c->grid->scale_type](moved, count);
    for (size_t i = 0; i < count; i++) {
        c->errors[i] =
            bm_error_at_scale_and_bias(c->scales[i], fitted[i], moved[i] - c->biases[i], sums_at(&s, i), total);
        c->scales[i] = fitted[i];
        c->biases[i] = moved[i];
    }
}

static void list_nvfp4(bm_candidates *c) {
    const bm_grid grid = *c->grid;
    const float tensor_scale = c->tensor_scale;
    uint8_t first[ROWS], codes[BM_NVFP4_CANDIDATES][ROWS];
    for (size_t row = 0; row < ROWS; row++)
        c->scales[row] = bm_first_nvfp4_scale(&grid, tensor_scale, c->lows[row], c->highs[row]);
    c->kernels->narrow[BM_F8_E4M3](c->scales, first, ROWS);
    for (int k = 0; k < BM_NVFP4_CANDIDATES; k++)
        for (int row = 0; row < ROWS; row++)
            codes[k][row] = bm_nvfp4_scale_code(first[row], k);
    c->trials.count = BM_NVFP4_CANDIDATES;
    c->kernels->widen[BM_F8_E4M3](codes, c->scales, sizeof codes);
    for (size_t i = 0; i < sizeof codes; i++)
        c->steps[i] = bm_nvfp4_step(&grid, c->scales[i], tensor_scale);
}

static void list_mxfp4(bm_candidates *c) {
    c->trials.count = BM_MXFP4_CANDIDATES;
    for (int k = 0; k < BM_MXFP4_CANDIDATES; k++)
        for (int row = 0; row < ROWS; row++)
            c->scales[k * ROWS + row] = bm_mxfp4_scale(k, c->lows[row], c->highs[row]);
}

static void list_sub_scales(bm_candidates *c) {
    const bm_scheme scheme = c->grid->scheme;
    const bm_window window = bm_window_of(scheme);
    const float most = bm_most_units(scheme), top = bm_scheme_top(scheme);
    const int count = bm_count_sub_scales(scheme);
    const bool biases = bm_scheme_has_biases(scheme);
    float units[ROWS], signs[ROWS];
    for (int row = 0; row < ROWS; row++) {
        units[row] = bm_usual_scale(scheme, c->lows[row], c->highs[row]).scale / c->super_scales[row];
        signs[row] = bm_usual_sign(c->lows[row], c->highs[row]);
    }
    c->trials.count = (size_t)count;
    for (int k = 0; !biases && k < count; k++) {
#pragma GCC unroll 1 /* so that this loop is the one vectorised */
        for (int row = 0; row < ROWS; row++)
            c->scales[k * ROWS + row] =
                c->super_scales[row] * bm_signed_sub_scale(window, most, units[row], signs[row], k);
    }
    for (int of_scale = 0; biases && of_scale < window.usual; of_scale++) {
        float scales[ROWS], least_offsets[ROWS]; /* a window's offsets are consecutive */
#pragma GCC unroll 1
        for (int row = 0; row < ROWS; row++) {
            scales[row] = c->super_scales[row] * bm_in_window(units[row], of_scale, window.usual, 1, most);
            least_offsets[row] =
                bm_sub_offset(window, most, scales[row] * top, c->lows[row], c->highs[row], c->super_offsets[row], 0);
        }
        for (int of_bias = 0, at = of_scale * window.other * ROWS; of_bias < window.other; of_bias++, at += ROWS) {
            memcpy(c->scales + at, scales, sizeof scales);
#pragma GCC unroll 1
            for (int row = 0; row < ROWS; row++)
                c->biases[at + row] = 0 - c->super_offsets[row] * (least_offsets[row] + (float)of_bias);
        }
    }
}

BM_WIDEN(list_sub_scales, (bm_candidates * c), (c))

static void score(bm_candidates *c) {
    c->kernels->errors[bm_grid_element(c->grid)](&c->trials, c->errors);
}

static void list_two_levels(bm_candidates *c) {
    BM_WIDEST(c->kernels, list_sub_scales)(c);
}

static void score_quickly(bm_candidates *c) {
    c->kernels->losses[bm_grid_element(c->grid)](&c->trials, c->errors);
}

void bm_candidates_propose(bm_candidates *candidates) {
    static const struct proposer {
        void (*list)(bm_candidates *), (*weigh)(bm_candidates *);
    } TWO_LEVELS = {list_two_levels, score_quickly},
      OF_KIND[BM_KIND_COUNT] = {[BM_INT] = {list_symmetric, refit_scales},
                                [BM_UINT] = {list_with_zero_points, refit_scales},
                                [BM_AFFINE] = {list_trimmed, refit_scales_and_biases},
                                [BM_NVFP4] = {list_nvfp4, score},
                                [BM_MXFP4] = {list_mxfp4, score},
                                [BM_NONLINEAR] = {list_table, refit_scales}};
    const bm_scheme *scheme = &candidates->grid->scheme;
    const struct proposer *proposer = scheme->super_group ? &TWO_LEVELS : &OF_KIND[scheme->kind];
    // NOLINTNEXTLINE(clang-analyzer-core.CallAndMessage): every kind that bm_search_covers has a row
    proposer->list(candidates);
    proposer->weigh(candidates);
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
    score(c);
}
