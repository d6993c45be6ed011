#include "kernels/portable_trials.h"

#include "kernels/numbers.h"

/* Below, `i` counts lanes: the panel's rows, once for each trial. */
static inline float value_at(const bm_trials *t, size_t i, size_t col) {
    return t->panel[col * BM_PANEL_ROWS + i % BM_PANEL_ROWS];
}

static inline float level_of(const bm_trials *t, size_t i, float steps, bm_element element) {
    if (element == BM_E2M1)
        return bm_from_e2m1(bm_to_e2m1(steps));
    if (element == BM_TABLE)
        return bm_from_table(bm_to_table(steps));
    return bm_rint(bm_clamp(steps, t->bottom - t->zero_points[i], t->top - t->zero_points[i]));
}

static inline void errors_of(const bm_trials *t, float *errors, bm_element element) {
    for (size_t i = 0; i < t->count * BM_PANEL_ROWS; i++) {
        float sum = 0, scale = t->scales[i], bias = element == BM_INTEGER ? t->biases[i] : 0;
        for (size_t col = 0; col < t->size; col++) {
            float value = value_at(t, i, col);
            float error = value - (level_of(t, i, (value - bias) / scale, element) * scale + bias);
            sum += t->weights[col] * (error * error);
        }
        errors[i] = sum;
    }
}

static inline void moments_of(const bm_trials *trials, const bm_moments *sums, bm_element element) {
    for (size_t i = 0; i < trials->count * BM_PANEL_ROWS; i++) {
        float inverse = 1 / trials->scales[i], r = 0, l = 0, rr = 0, rl = 0, ll = 0;
        for (size_t col = 0; col < trials->size; col++) {
            float steps = (value_at(trials, i, col) - trials->biases[i]) * inverse;
            float level = level_of(trials, i, steps, element), residue = steps - level;
            float weighted_residue = trials->weights[col] * residue, weighted_level = trials->weights[col] * level;
            r += weighted_residue;
            l += weighted_level;
            rr += weighted_residue * residue;
            rl += weighted_residue * level;
            ll += weighted_level * level;
        }
        sums->residue[i] = r;
        sums->level[i] = l;
        sums->residue_squared[i] = rr;
        sums->residue_level[i] = rl;
        sums->level_squared[i] = ll;
    }
}

static inline void losses_of(const bm_trials *t, float *errors, bm_element element) {
    for (size_t i = 0; i < t->count * BM_PANEL_ROWS; i++) {
        float inverse = 1 / t->scales[i], sum = 0;
        for (size_t col = 0; col < t->size; col++) {
            float steps = (value_at(t, i, col) - t->biases[i]) * inverse,
                  residue = steps - level_of(t, i, steps, element);
            sum += t->weights[col] * residue * residue;
        }
        errors[i] = t->scales[i] * t->scales[i] * sum;
    }
}

static inline void sweep(const bm_trials *t, const float *feedback, float *errors, float *levels, bm_element element) {
    for (size_t i = 0; i < t->count * BM_PANEL_ROWS; i++) {
        float left[BM_SWEEP_COLUMNS], sum = 0, inverse = 1 / t->scales[i];
        for (size_t col = t->size; col-- > 0;) {
            float aim = value_at(t, i, col);
            for (size_t later = t->size - 1; later > col; later--)
                aim += feedback[col * t->size + later] * left[later];
            float level = level_of(t, i, (aim - t->biases[i]) * inverse, element);
            float value = level * t->scales[i] + t->biases[i];
            left[col] = value_at(t, i, col) - value;
            sum += t->weights[col] * ((aim - value) * (aim - value));
            if (levels && i < BM_PANEL_ROWS)
                levels[col * BM_PANEL_ROWS + i] = level + 0.0f;
        }
        errors[i] = sum;
    }
}

#define TRIALS(name, element)                                                                              \
    void bm_##name##_errors(const bm_trials *trials, float *errors) {                                      \
        errors_of(trials, errors, element);                                                                \
    }                                                                                                      \
    void bm_##name##_moments(const bm_trials *trials, const bm_moments *sums) {                            \
        moments_of(trials, sums, element);                                                                 \
    }                                                                                                      \
    void bm_##name##_losses(const bm_trials *trials, float *errors) {                                      \
        losses_of(trials, errors, element);                                                                \
    }                                                                                                      \
    void bm_##name##_sweep(const bm_trials *trials, const float *feedback, float *errors, float *levels) { \
        sweep(trials, feedback, errors, levels, element);                                                  \
    }

TRIALS(integer, BM_INTEGER)
TRIALS(e2m1, BM_E2M1)
TRIALS(table, BM_TABLE)
