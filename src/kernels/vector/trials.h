/* Sums over the columns of a panel, for scale searches. */
#pragma once

#include "kernels/vector/convert.h"

INLINE void errors_as(const bm_trials t, float *errors, bm_element element) {
    for (size_t first = 0; first < t.count * BM_PANEL_ROWS; first += LANES) {
        const float *column = t.panel + first % BM_PANEL_ROWS;
        const floats scale = load(t.scales + first);
        floats sum = {0}, bias = {0}, zero = {0};
        if (element == BM_INTEGER) {
            bias = load(t.biases + first);
            zero = load(t.zero_points + first);
        }
        for (size_t col = 0; col < t.size; col++, column += BM_PANEL_ROWS) {
            floats values = load(column), error;
            if (element == BM_INTEGER)
                error = values - (nearest_whole(clamp((values - bias) / scale, -zero, t.top - zero)) * scale + bias);
            else
                error = magnitude(values) - snap_magnitudes(magnitude(values / scale), element) * magnitude(scale);
            sum += t.weights[col] * (error * error);
        }
        store(errors + first, sum);
    }
}

static void integer_errors(const bm_trials *trials, float *errors) {
    errors_as(*trials, errors, BM_INTEGER);
}

static void e2m1_errors(const bm_trials *trials, float *errors) {
    errors_as(*trials, errors, BM_E2M1);
}

static void e4m3_errors(const bm_trials *trials, float *errors) {
    errors_as(*trials, errors, BM_E4M3);
}

static void moments(const bm_trials *trials, const bm_moments *sums) {
    const bm_trials t = *trials;
    for (size_t first = 0; first < t.count * BM_PANEL_ROWS; first += LANES) {
        const float *column = t.panel + first % BM_PANEL_ROWS;
        const floats inverse = 1 / load(t.scales + first), bias = load(t.biases + first);
        const floats lowest = -load(t.zero_points + first), highest = t.top + lowest;
        floats r = {0}, l = {0}, rr = {0}, rl = {0}, ll = {0};
        for (size_t col = 0; col < t.size; col++, column += BM_PANEL_ROWS) {
            floats steps = (load(column) - bias) * inverse;
            floats level = nearest_whole(clamp(steps, lowest, highest)), residue = steps - level;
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

INLINE void add_trials(bm_kernels *k) {
    k->errors[BM_INTEGER] = integer_errors;
    k->errors[BM_E2M1] = e2m1_errors;
    k->errors[BM_E4M3] = e4m3_errors;
    k->moments = moments;
}
