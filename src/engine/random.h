/* SplitMix64: the same numbers from a seed on every machine. */
#pragma once

#include <stdint.h>

/* Uniform in [0, 1). */
static inline double bm_random(uint64_t *state) {
    uint64_t x = *state += 0x9E3779B97F4A7C15U;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return (double)((x ^ x >> 31) >> 11) * 0x1p-53;
}
