/* Plain loops, written so that compilers vectorise them: no branches, no calls, and sums kept in LANES parts. */
#include "matrix/vector.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

/* Where the loader can pick among copies of a function, there is one for AVX2 and one for AVX-512 too. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define WIDE __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDE
#endif
#define INLINE static inline __attribute__((always_inline))

enum { LANES = 32 };

/* exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, and exp(r) by its series. Within 2 units of the last place; 0 below -87.
 */
INLINE float exponential(float x) {
    const float round_by_adding = 12582912.0F; /* 1.5 * 2^23: the sum's low bits are the nearest integer */
    float bounded = x < -87.0F ? -87.0F : x;
    bounded = bounded > 88.0F ? 88.0F : bounded;
    float shifted = bounded * 1.44269504F + round_by_adding, n = shifted - round_by_adding;
    float r = bounded - n * 0.693359375F + n * 2.12194440e-4F; /* ln 2 in two parts, the first exact in products */
    float r2 = r * r;
    float tail = (1.0F / 24 + r * (1.0F / 120)) + r2 * (1.0F / 720 + r * (1.0F / 5040));
    float series = 1 + (r + r2 * ((0.5F + r * (1.0F / 6)) + r2 * tail));
    uint32_t bits = 0;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    float power = 0;
    memcpy(&power, &bits, sizeof power);
    return x < -87.0F ? 0 : series * power;
}

INLINE float total(float lanes[LANES]) {
    for (int half = LANES / 2; half; half /= 2)
        for (int j = 0; j < half; j++)
            lanes[j] += lanes[j + half];
    return lanes[0];
}

WIDE float bm_dot(const float *x, const float *y, int64_t count) {
    float lanes[LANES] = {0}, rest = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int j = 0; j < LANES; j++)
            lanes[j] += x[i + j] * y[i + j];
    for (; i < count; i++)
        rest += x[i] * y[i];
    return total(lanes) + rest;
}

INLINE float larger(float x, float best) {
    return x > best ? x : best;
}

INLINE float largest_of(const float *x, int64_t count, bool magnitudes) {
    float lanes[LANES], best = magnitudes ? 0 : -INFINITY;
    for (int j = 0; j < LANES; j++)
        lanes[j] = best;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
#pragma GCC unroll 4 /* unrolled in full, it would be LANES separate maxima, which GCC does not vectorise */
        for (int j = 0; j < LANES; j++)
            lanes[j] = larger(magnitudes ? fabsf(x[i + j]) : x[i + j], lanes[j]);
    for (; i < count; i++)
        best = larger(magnitudes ? fabsf(x[i]) : x[i], best);
    for (int j = 0; j < LANES / 2; j++)
        best = larger(larger(lanes[j], lanes[j + LANES / 2]), best);
    return best;
}

WIDE float bm_largest(const float *x, int64_t count) {
    return largest_of(x, count, false);
}

WIDE float bm_peak(const float *x, int64_t count) {
    return largest_of(x, count, true);
}

WIDE void bm_scale(float *to, const float *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = factor * from[i];
}

WIDE void bm_accumulate(float *to, const float *from, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += factor * from[i];
}

WIDE void bm_accumulate_squares(float *to, const float *from, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] += from[i] * from[i];
}

WIDE float bm_exponentiate(float *to, const float *from, float shift, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = exponential(from[i] - shift);
    float lanes[LANES] = {0}, rest = 0;
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int j = 0; j < LANES; j++)
            lanes[j] += to[i + j];
    for (; i < count; i++)
        rest += to[i];
    return total(lanes) + rest;
}

void bm_softmax(float *x, int64_t count, float sink) {
    float top = fmaxf(bm_largest(x, count), sink);
    bm_scale(x, x, 1 / (bm_exponentiate(x, x, top, count) + exponential(sink - top)), count);
}

WIDE void bm_gate(float *to, const float *x, const float *gate, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        to[i] = x[i] / (1 + exponential(-gate[i]));
}

WIDE void bm_apply_glu(float *to, const float *gate, const float *up, bm_glu glu, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        float g = gate[i] > glu.limit ? glu.limit : gate[i];
        float u = up[i] > glu.limit ? glu.limit : up[i];
        u = u < -glu.limit ? -glu.limit : u;
        to[i] = g / (1 + exponential(-glu.sharpness * g)) * (u + glu.shift);
    }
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

WIDE void bm_delta_rule(float *restrict state, int64_t keys, int64_t values, bm_delta_token token,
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
