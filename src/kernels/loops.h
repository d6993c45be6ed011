/* The kernels between a forward pass's products. They are plain loops that compilers vectorise: no branches, no calls,
 * and sums kept in BM_SUM_PARTS parts. Each level includes this file, and so compiles them for its own instructions. */
#pragma once

#include "kernels/kernels.h"
#include "kernels/numbers.h"

static inline float dot_loop(const float *x, const float *y, int64_t count) {
    return bm_dot_by_parts(x, y, count);
}

static inline __attribute__((always_inline)) float largest_of(const float *x, int64_t count, bool magnitudes) {
    float parts[BM_SUM_PARTS], best = magnitudes ? 0 : -INFINITY;
    for (int j = 0; j < BM_SUM_PARTS; j++)
        parts[j] = best;
    int64_t i = 0;
    for (; i + BM_SUM_PARTS <= count; i += BM_SUM_PARTS)
#pragma GCC unroll 4 /* unrolled in full, it would be BM_SUM_PARTS separate maxima, which GCC does not vectorise */
        for (int j = 0; j < BM_SUM_PARTS; j++)
            parts[j] = bm_greater(magnitudes ? fabsf(x[i + j]) : x[i + j], parts[j]);
    for (; i < count; i++)
        best = bm_greater(magnitudes ? fabsf(x[i]) : x[i], best);
    for (int j = 0; j < BM_SUM_PARTS / 2; j++)
        best = bm_greater(bm_greater(parts[j], parts[j + BM_SUM_PARTS / 2]), best);
    return best;
}

static inline float largest_loop(const float *x, int64_t count) {
    return largest_of(x, count, false);
}

static inline float peak_loop(const float *x, int64_t count) {
    return largest_of(x, count, true);
}

static inline void scale_loop(float *to, const float *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = factor * from[i];
}

static inline void accumulate_loop(float *to, const float *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += factor * from[i];
}

static inline void accumulate_squares_loop(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += from[i] * from[i];
}

static inline float exponentiate_loop(float *to, const float *from, float shift, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = bm_exponential(from[i] - shift);
    float parts[BM_SUM_PARTS] = {0}, rest = 0;
    int64_t i = 0;
    for (; i + BM_SUM_PARTS <= count; i += BM_SUM_PARTS)
        for (int j = 0; j < BM_SUM_PARTS; j++)
            parts[j] += to[i + j];
    for (; i < count; i++)
        rest += to[i];
    return bm_total_of_parts(parts) + rest;
}

static inline void gate_loop(float *to, const float *x, const float *gate, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = x[i] / (1 + bm_exponential(-gate[i]));
}

static inline void apply_glu_loop(float *to, const float *gate, const float *up, bm_glu glu, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = bm_glu_of(gate[i], up[i], glu);
}

static inline void glu_backward_loop(float *of_gate, float *of_up, const float *of_output, const float *gate,
                                     const float *up, bm_glu glu, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        of_gate[i] += of_output[i] * bm_glu_gate_slope(gate[i], up[i], glu);
    for (int64_t i = 0; i < count; i++)
        of_up[i] += of_output[i] * bm_glu_up_slope(gate[i], up[i], glu);
}

static inline void delta_rule_loop(float *restrict state, int64_t keys, int64_t values, bm_delta_token token,
                                   float *restrict spare, float *restrict out) {
    memcpy(spare, token.v, (size_t)values * sizeof(float));
    for (int64_t i = 0; i < keys; i++) {
        float weight = token.decay[i] * token.k[i];
        for (int64_t j = 0; j < values; j++)
            spare[j] -= weight * state[i * values + j];
    }
    memset(out, 0, (size_t)values * sizeof(float));
    for (int64_t i = 0; i < keys; i++) {
        float decay = token.decay[i], k = token.beta * token.k[i], q = token.q[i];
        for (int64_t j = 0; j < values; j++) {
            float updated = decay * state[i * values + j] + k * spare[j];
            state[i * values + j] = updated;
            out[j] += q * updated;
        }
    }
}

static inline void add_loops(bm_kernels *kernels) {
    kernels->dot = dot_loop;
    kernels->largest = largest_loop;
    kernels->peak = peak_loop;
    kernels->scale = scale_loop;
    kernels->accumulate = accumulate_loop;
    kernels->accumulate_squares = accumulate_squares_loop;
    kernels->exponentiate = exponentiate_loop;
    kernels->gate = gate_loop;
    kernels->apply_glu = apply_glu_loop;
    kernels->glu_backward = glu_backward_loop;
    kernels->delta_rule = delta_rule_loop;
}
