/* The small floating-point types, one number at a time. Every conversion from F32 rounds to nearest even.
 *
 *   BF16  sign, 8 exponent bits, 7 of mantissa      F16   sign, 5, 10
 *   E4M3  sign, 4, 3; at most 448; 0x7F is NaN      E2M1  sign, then 0, 0.5, 1, 1.5, 2, 3, 4, 6
 *   E8M0  2^(byte - 127); 255 is NaN */
#pragma once

#include "base/dtype.h"
#include "base/inline.h"

#include <math.h>
#include <string.h>

#define BM_E2M1_MAX 6.0f
#define BM_E4M3_MAX 448.0f
#define BM_SIGN_BIT 0x80000000u
#define BM_INFINITY_BITS 0x7F800000u

BM_INLINE uint32_t bm_bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

BM_INLINE float bm_float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Unlike fminf, fmaxf and rintf, these compile to vector instructions on any CPU. A NaN in `a` gives `b`. */
BM_INLINE float bm_lesser(float a, float b) {
    return a < b ? a : b;
}

BM_INLINE float bm_greater(float a, float b) {
    return a > b ? a : b;
}

BM_INLINE float bm_clamp(float value, float low, float high) {
    return bm_lesser(bm_greater(value, low), high);
}

BM_INLINE float bm_rint(float value) {
    float magnitude = fabsf(value);
    return copysignf(magnitude < 0x1p23f ? (magnitude + 0x1p23f) - 0x1p23f : magnitude, value);
}

/* The larger magnitude, where NaN is larger than infinity. */
BM_INLINE float bm_raise_peak(float peak, float value) {
    uint32_t old = bm_bits_of(peak), magnitude = bm_bits_of(value) & ~BM_SIGN_BIT;
    return bm_float_of(magnitude > old ? magnitude : old);
}

BM_INLINE float bm_from_bf16(uint16_t bits) {
    return bm_float_of((uint32_t)bits << 16);
}

BM_INLINE uint16_t bm_to_bf16(float value) {
    uint32_t bits = bm_bits_of(value);
    return (uint16_t)(isnan(value) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* The magnitude that a small float's exponent and mantissa fields stand for. */
BM_INLINE float bm_from_fields(uint32_t fields, int mantissa_bits, int bias) {
    if (fields >> mantissa_bits == 0)
        return (float)fields * bm_float_of((uint32_t)(128 - bias - mantissa_bits) << 23);
    return bm_float_of((fields << (23 - mantissa_bits)) + ((uint32_t)(127 - bias) << 23));
}

/* The reverse, for a magnitude within range. Adding the power of two whose last place is the small float's makes the
 * hardware do the rounding, and leaves the count of such places in the sum's low bits. */
BM_INLINE uint32_t bm_to_fields(float magnitude, int mantissa_bits, int bias) {
    uint32_t least = (uint32_t)(128 - bias) << 23;
    uint32_t binade = bm_bits_of(bm_greater(magnitude, bm_float_of(least))) & BM_INFINITY_BITS;
    uint32_t rounder = binade + ((uint32_t)(23 - mantissa_bits) << 23);
    return bm_bits_of(magnitude + bm_float_of(rounder)) - rounder + ((binade - least) >> (23 - mantissa_bits));
}

BM_INLINE float bm_from_f16(uint16_t bits) {
    uint32_t fields = bits & 0x7FFF;
    float magnitude = fields < 0x7C00 ? bm_from_fields(fields, 10, 15) : fields == 0x7C00 ? INFINITY : NAN;
    return bits & 0x8000 ? -magnitude : magnitude;
}

BM_INLINE uint16_t bm_to_f16(float value) {
    uint32_t fields = isnan(value) ? 0x7E00 : bm_to_fields(bm_lesser(fabsf(value), 65536), 10, 15);
    return (uint16_t)((bm_bits_of(value) >> 16 & 0x8000) | fields);
}

BM_INLINE float bm_from_e4m3(uint8_t bits) {
    float magnitude = (bits & 0x7F) == 0x7F ? NAN : bm_from_fields(bits & 0x7F, 3, 7);
    return bits & 0x80 ? -magnitude : magnitude;
}

/* Saturates, and keeps the sign of a zero. */
BM_INLINE uint8_t bm_to_e4m3(float value) {
    uint32_t fields = isnan(value) ? 0x7F : bm_to_fields(bm_lesser(fabsf(value), BM_E4M3_MAX), 3, 7);
    return (uint8_t)((bm_bits_of(value) >> 24 & 0x80) | fields);
}

BM_INLINE float bm_from_e2m1(uint8_t bits) {
    static const float VALUES[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
    return VALUES[bits & 15];
}

/* Saturates. A small negative number keeps its sign, but -0 does not. */
BM_INLINE uint8_t bm_to_e2m1(float value) {
    return (uint8_t)((value < 0 ? 8 : 0) | bm_to_fields(bm_lesser(fabsf(value), BM_E2M1_MAX), 1, 1));
}

BM_INLINE float bm_from_e8m0(uint8_t bits) {
    return bits == 255 ? NAN : bits == 0 ? 0x1p-127f : bm_float_of((uint32_t)bits << 23);
}

/* Keeps the exponent alone. */
BM_INLINE uint8_t bm_to_e8m0(float value) {
    return (uint8_t)(bm_bits_of(value) >> 23);
}

/* ---- The table element: IQ4's 16 levels, which lie closer together near zero. Zero is not among them. ---- */

#define BM_TABLE_LEAST (-127.0f)
#define BM_TABLE_MOST 113.0f

BM_INLINE const float *bm_table_levels(void) {
    static const float LEVELS[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return LEVELS;
}

/* Halfway from each level to the next. Cut the line into cells 13.5 wide, with cell 8 starting at zero, and cell k
 * holds midpoint k and no other. So the nearest level to a value in cell k is k or k + 1. Cells 0 and 14 take in the
 * ends. */
BM_INLINE const float *bm_table_midpoints(void) {
    static const float MIDPOINTS[16] = {-115.5f, -93.5f, -74,   -57,   -42, -28.5f, -16, -4.5f,
                                        7,       19,     31.5f, 45.5f, 61,  79,     101};
    return MIDPOINTS;
}

#define BM_TABLE_CELLS_PER_STEP (1 / 13.5f)

BM_INLINE float bm_from_table(uint8_t code) {
    return bm_table_levels()[code & 15];
}

/* Saturates. A tie goes down. */
BM_INLINE uint8_t bm_to_table(float value) {
    const int cell = (int)bm_clamp(value * BM_TABLE_CELLS_PER_STEP + 8, 0, 14);
    return (uint8_t)(cell + (value > bm_table_midpoints()[cell]));
}

/* `value` as `dtype` would hold it. */
BM_INLINE float bm_round_to(float value, bm_dtype dtype) {
    switch (dtype) {
    case BM_BF16:
        return bm_from_bf16(bm_to_bf16(value));
    case BM_F16:
        return bm_from_f16(bm_to_f16(value));
    case BM_F8_E4M3:
        return bm_from_e4m3(bm_to_e4m3(value));
    case BM_F8_E8M0:
        return bm_from_e8m0(bm_to_e8m0(value));
    default:
        return value;
    }
}
