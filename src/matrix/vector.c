/* Plain loops, written so that compilers vectorise them: no branches, no calls, and sums kept in BM_SUM_PARTS parts. */
#include "matrix/vector.h"

#include "matrix/scalar.h"

#include <math.h>
#include <stdbool.h>

BM_WIDE float bm_dot(const float *x, const float *y, int64_t count) {
    return bm_dot_by_parts(x, y, count);
}

BM_INLINE float larger(float x, float best) {
    return x > best ? x : best;
}

BM_INLINE float largest_of(const float *x, int64_t count, bool magnitudes) {
    float parts[BM_SUM_PARTS], best = magnitudes ? 0 : -INFINITY;
    for (int j = 0; j < BM_SUM_PARTS; j++)
        parts[j] = best;
    int64_t i = 0;
    for (; i + BM_SUM_PARTS <= count; i += BM_SUM_PARTS)
#pragma GCC unroll 4 /* unrolled in full, it would be BM_SUM_PARTS separate maxima, which GCC does not vectorise */
        for (int j = 0; j < BM_SUM_PARTS; j++)
            parts[j] = larger(magnitudes ? fabsf(x[i + j]) : x[i + j], parts[j]);
    for (; i < count; i++)
        best = larger(magnitudes ? fabsf(x[i]) : x[i], best);
    for (int j = 0; j < BM_SUM_PARTS / 2; j++)
        best = larger(larger(parts[j], parts[j + BM_SUM_PARTS / 2]), best);
    return best;
}

BM_WIDE float bm_largest(const float *x, int64_t count) {
    return largest_of(x, count, false);
}

BM_WIDE float bm_peak(const float *x, int64_t count) {
    return largest_of(x, count, true);
}

BM_WIDE void bm_scale(float *to, const float *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = factor * from[i];
}

BM_WIDE void bm_accumulate(float *to, const float *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += factor * from[i];
}

BM_WIDE void bm_accumulate_squares(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += from[i] * from[i];
}

BM_WIDE float bm_exponentiate(float *to, const float *from, float shift, int64_t count) {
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

void bm_softmax(float *x, int64_t count, float sink) {
    float top = fmaxf(bm_largest(x, count), sink);
    bm_scale(x, x, 1 / (bm_exponentiate(x, x, top, count) + bm_exponential(sink - top)), count);
}

BM_WIDE void bm_gate(float *to, const float *x, const float *gate, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = x[i] / (1 + bm_exponential(-gate[i]));
}

BM_WIDE void bm_apply_glu(float *to, const float *gate, const float *up, bm_glu glu, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = bm_glu_of(gate[i], up[i], glu);
}

void bm_choose_largest(const float *x, int64_t count, int64_t wanted, float *places) {
    for (int64_t i = 0; i < count; i++) {
        int64_t slot = i < wanted ? i : wanted;
        for (; slot > 0 && x[i] > x[(int64_t)places[slot - 1]]; slot--)
            if (slot < wanted)
                places[slot] = places[slot - 1];
        if (slot < wanted)
            places[slot] = (float)i;
    }
}

BM_WIDE void bm_delta_rule(float *restrict state, int64_t keys, int64_t values, bm_delta_token token,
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
