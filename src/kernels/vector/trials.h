/* Sums over the columns of a panel, for scale searches. */
#pragma once

#include "kernels/vector/convert.h"

/* `lowest` and `highest` bound an integer's level. */
INLINE floats level_near(floats steps, floats lowest, floats highest, bm_element element) {
    if (element == BM_E2M1)
        return with_sign_of(steps, round_to_magnitudes(magnitude(steps), BM_E2M1));
    return element == BM_TABLE ? from_table(to_table(steps)) : nearest_whole(clamp(steps, lowest, highest));
}

INLINE void errors_as(const bm_trials t, float *errors, bm_element element) {
    for (size_t first = 0; first < t.count * BM_PANEL_ROWS; first += LANES) {
        const float *column = t.panel + first % BM_PANEL_ROWS;
        const floats scale = load(t.scales + first);
        const floats bias = load(t.biases + first), zero = load(t.zero_points + first);
        floats sum = {0};
        for (size_t col = 0; col < t.size; col++, column += BM_PANEL_ROWS) {
            floats values = load(column), error;
            if (element == BM_INTEGER)
                error = values -
                        (level_near((values - bias) / scale, t.bottom - zero, t.top - zero, element) * scale + bias);
            else if (element == BM_TABLE)
                error = values - from_table(to_table(values / scale)) * scale;
            else
                error = magnitude(values) - round_to_magnitudes(magnitude(values / scale), element) * magnitude(scale);
            sum += t.weights[col] * (error * error);
        }
        store(errors + first, sum);
    }
}

INLINE void moments_as(const bm_trials t, const bm_moments *sums, bm_element element) {
    for (size_t first = 0; first < t.count * BM_PANEL_ROWS; first += LANES) {
        const float *column = t.panel + first % BM_PANEL_ROWS;
        const floats inverse = 1 / load(t.scales + first), bias = load(t.biases + first);
        const floats zero = load(t.zero_points + first), lowest = t.bottom - zero, highest = t.top - zero;
        floats r = {0}, l = {0}, rr = {0}, rl = {0}, ll = {0};
        for (size_t col = 0; col < t.size; col++, column += BM_PANEL_ROWS) {
            floats steps = (load(column) - bias) * inverse;
            floats level = level_near(steps, lowest, highest, element), residue = steps - level;
            floats weighted_residue = t.weights[col] * residue, weighted_level = t.weights[col] * level;
            r += weighted_residue;
            l += weighted_level;
            rr += weighted_residue * residue;
            rl += weighted_residue * level;
            ll += weighted_level * level;
        }
        store(sums->residue + first, r);
        store(sums->level + first, l);
        store(sums->residue_squared + first, rr);
        store(sums->residue_level + first, rl);
        store(sums->level_squared + first, ll);
    }
}

INLINE void losses_as(const bm_trials t, float *errors, bm_element element) {
    for (size_t first = 0; first < t.count * BM_PANEL_ROWS; first += LANES) {
        const float *column = t.panel + first % BM_PANEL_ROWS;
        const floats scale = load(t.scales + first), inverse = 1 / scale, bias = load(t.biases + first);
        const floats zero = load(t.zero_points + first), lowest = t.bottom - zero, highest = t.top - zero;
        floats sum = {0};
#pragma GCC unroll 4
        for (size_t col = 0; col < t.size; col++, column += BM_PANEL_ROWS) {
            floats steps = (load(column) - bias) * inverse,
                   residue = steps - level_near(steps, lowest, highest, element);
            sum += t.weights[col] * residue * residue;
        }
        store(errors + first, scale * scale * sum);
    }
}

/* Two trials go together, so that one's sums advance while the other's wait. An odd last trial is done twice. */
enum { PANEL_VECTORS = BM_PANEL_ROWS / LANES, TOGETHER = 2 * PANEL_VECTORS };

INLINE void sweep_two(const bm_trials t, const size_t at[TOGETHER], const float *feedback, float *errors, float *levels,
                      bm_element element) {
    floats left[BM_SWEEP_COLUMNS][TOGETHER], inverse[TOGETHER], sum[TOGETHER];
    for (size_t v = 0; v < TOGETHER; v++) {
        inverse[v] = 1 / load(t.scales + at[v]);
        sum[v] = splat(0);
    }
    for (size_t col = t.size; col-- > 0;) {
        const float *column = t.panel + col * BM_PANEL_ROWS;
        floats aim[TOGETHER];
        for (size_t v = 0; v < TOGETHER; v++)
            aim[v] = load(column + v % PANEL_VECTORS * LANES);
        for (size_t later = t.size - 1; later > col; later--)
            for (size_t v = 0; v < TOGETHER; v++)
                aim[v] += feedback[col * t.size + later] * left[later][v];
#pragma GCC unroll 8
        for (size_t v = 0; v < TOGETHER; v++) {
            floats bias = load(t.biases + at[v]), zero = load(t.zero_points + at[v]);
            floats steps = (aim[v] - bias) * inverse[v];
            floats level = level_near(steps, t.bottom - zero, t.top - zero, element);
            floats value = level * load(t.scales + at[v]) + bias;
            left[col][v] = load(column + v % PANEL_VECTORS * LANES) - value;
            sum[v] += t.weights[col] * ((aim[v] - value) * (aim[v] - value));
            if (levels && v < PANEL_VECTORS)
                store(levels + col * BM_PANEL_ROWS + v * LANES, level + 0.0f);
        }
    }
    for (size_t v = 0; v < TOGETHER; v++)
        store(errors + at[v], sum[v]);
}

INLINE void sweep_as(const bm_trials t, const float *feedback, float *errors, float *levels, bm_element element) {
    for (size_t trial = 0; trial < t.count; trial += 2) {
        size_t at[TOGETHER];
        for (size_t v = 0; v < TOGETHER; v++)
            at[v] = trial * BM_PANEL_ROWS + (trial + 1 < t.count ? v : v % PANEL_VECTORS) * LANES;
        sweep_two(t, at, feedback, errors, trial == 0 ? levels : NULL, element);
    }
}

#define TRIALS(name, element)                                                                                \
    static void name##_errors(const bm_trials *trials, float *errors) {                                      \
        errors_as(*trials, errors, element);                                                                 \
    }                                                                                                        \
    static void name##_moments(const bm_trials *trials, const bm_moments *sums) {                            \
        moments_as(*trials, sums, element);                                                                  \
    }                                                                                                        \
    static void name##_losses(const bm_trials *trials, float *errors) {                                      \
        losses_as(*trials, errors, element);                                                                 \
    }                                                                                                        \
    static void name##_sweep(const bm_trials *trials, const float *feedback, float *errors, float *levels) { \
        sweep_as(*trials, feedback, errors, levels, element);                                                \
    }

TRIALS(integer, BM_INTEGER)
TRIALS(e2m1, BM_E2M1)
TRIALS(table, BM_TABLE)

INLINE void add_trials(bm_kernels *k) {
    k->errors[BM_INTEGER] = integer_errors;
    k->errors[BM_E2M1] = e2m1_errors;
    k->errors[BM_TABLE] = table_errors;
    k->moments[BM_INTEGER] = integer_moments;
    k->moments[BM_E2M1] = e2m1_moments;
    k->moments[BM_TABLE] = table_moments;
    k->losses[BM_INTEGER] = integer_losses;
    k->losses[BM_E2M1] = e2m1_losses;
    k->losses[BM_TABLE] = table_losses;
    k->sweep[BM_INTEGER] = integer_sweep;
    k->sweep[BM_E2M1] = e2m1_sweep;
    k->sweep[BM_TABLE] = table_sweep;
}
