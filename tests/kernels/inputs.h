/* Seeded inputs that are hard to round. Needs only libc. */
#pragma once

#include "kernels/numbers.h"

typedef struct dice {
    uint64_t state;
} dice;

static inline uint32_t roll(dice *d) {
    d->state = d->state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(d->state >> 32);
}

static inline uint32_t roll_below(dice *d, uint32_t limit) {
    return (uint32_t)((uint64_t)roll(d) * limit >> 32);
}

/* Between -1 and 1. */
static inline float roll_uniform(dice *d) {
    return (float)(int32_t)roll(d) * 0x1p-31f;
}

/* Close to normal, with variance 1. */
static inline float roll_bell(dice *d) {
    float sum = 0;
    for (int i = 0; i < 3; i++)
        sum += roll_uniform(d);
    return sum;
}

typedef enum flavour {
    BELL,
    HEAVY_TAILS,
    TIES,
    NEAR_TIES,
    ZEROS,
    SUBNORMALS,
    ONE_SIGNED,
    ANY_FINITE,
    FLAVOURS
} flavour;

static inline float roll_value(dice *d, flavour kind) {
    uint32_t bits = roll(d);
    switch (kind) {
    case HEAVY_TAILS:
        return 0.02f * roll_bell(d) / (0.001f + fabsf(roll_uniform(d)));
    case TIES: /* few significant bits, as every halfway point has */
    case NEAR_TIES:
        bits =
            (bits & BM_SIGN_BIT) | (115 + roll_below(d, 22)) << 23 | (bits & 0x7FFFFF & ~0u << 12 << roll_below(d, 11));
        return bm_float_of(kind == TIES ? bits : bits - 1 + 2 * roll_below(d, 2));
    case ZEROS:
        return roll_below(d, 40) ? bm_float_of(bits & BM_SIGN_BIT) : roll_bell(d);
    case SUBNORMALS:
        return bm_float_of(bits & 0x80FFFFFFu);
    case ONE_SIGNED:
        return 1 + 0.25f * roll_uniform(d);
    case ANY_FINITE:
        return isfinite(bm_float_of(bits)) ? bm_float_of(bits) : 0;
    default:
        return 0.02f * roll_bell(d);
    }
}

static inline void roll_values(dice *d, flavour kind, float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = roll_value(d, kind);
}

static inline void roll_codes(dice *d, int bits, uint8_t *codes, size_t count) {
    for (size_t i = 0; i < count; i++)
        codes[i] = (uint8_t)(roll(d) >> (32 - bits));
}
