/* The arithmetic that the loops of loops.h share with a device's kernels. */
#pragma once

#include "base/inline.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { BM_SUM_PARTS = 32 }; /* the parts in which a sum is kept, so that it vectorises and has one order everywhere */

/* exp(x) = 2^n exp(r) with |r| <= ln(2) / 2, and exp(r) by its series. Within 2 units of the last place; 0 below -87.
 */
BM_INLINE float bm_exponential(float x) {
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

BM_INLINE float bm_total_of_parts(float parts[BM_SUM_PARTS]) {
    for (int half = BM_SUM_PARTS / 2; half; half /= 2)
        for (int j = 0; j < half; j++)
            parts[j] += parts[j + half];
    return parts[0];
}

BM_INLINE float bm_dot_by_parts(const float *x, const float *y, int64_t count) {
    float parts[BM_SUM_PARTS] = {0}, rest = 0;
    int64_t i = 0;
    for (; i + BM_SUM_PARTS <= count; i += BM_SUM_PARTS)
        for (int j = 0; j < BM_SUM_PARTS; j++)
            parts[j] += x[i + j] * y[i + j];
    for (; i < count; i++)
        rest += x[i] * y[i];
    return bm_total_of_parts(parts) + rest;
}

/* SwiGLU and its kin: g sigmoid(sharpness g + cubic g³) (u + shift), where g = min(gate, limit + slack) and u is
 * `up` within ±limit. The cubic term makes GELU, in its form with tanh. */
typedef struct bm_glu {
    float limit, sharpness, shift, cubic;
    int32_t squared; /* it is max(gate, 0)² instead, whatever `up` is. With a bool here, GCC vectorises no loop */
    float slack;
} bm_glu;

/* What g is divided by. */
BM_INLINE float bm_glu_damping(float g, bm_glu glu) {
    return 1 + bm_exponential(-(glu.sharpness + glu.cubic * g * g) * g);
}

BM_INLINE float bm_glu_of(float gate, float up, bm_glu glu) {
    float g = gate > glu.limit + glu.slack ? glu.limit + glu.slack : gate;
    float u = up > glu.limit ? glu.limit : up;
    u = u < -glu.limit ? -glu.limit : u;
    float gated = g / bm_glu_damping(g, glu) * (u + glu.shift), positive = gate < 0 ? 0 : gate,
          square = positive * positive;
    return glu.squared ? square : gated;
}

/* Its derivatives by `gate` and by `up`. */
BM_INLINE float bm_glu_gate_slope(float gate, float up, bm_glu glu) {
    float u = up > glu.limit ? glu.limit : up;
    u = u < -glu.limit ? -glu.limit : u;
    float open = 1 / bm_glu_damping(gate, glu);
    float slope = open * (1 + (glu.sharpness + 3 * glu.cubic * gate * gate) * gate * (1 - open)) * (u + glu.shift);
    slope = gate > glu.limit + glu.slack ? 0 : slope;
    float positive = gate < 0 ? 0 : gate, twice = 2 * positive;
    return glu.squared ? twice : slope;
}

BM_INLINE float bm_glu_up_slope(float gate, float up, bm_glu glu) {
    float g = gate > glu.limit + glu.slack ? glu.limit + glu.slack : gate;
    float slope = g / bm_glu_damping(g, glu);
    slope = glu.squared ? 0 : slope;
    slope = up > glu.limit ? 0 : slope;
    return up < -glu.limit ? 0 : slope;
}
