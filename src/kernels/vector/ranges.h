/* Each group's least and greatest value. Groups go in batches of LANES, whose results fill one vector. */
#pragma once

#include "kernels/vector/convert.h"

/* The last two compare the 16-bit halves of each lane, with and without a sign. */
typedef enum contest { LEAST, GREATEST, GREATEST_SIGNED, GREATEST_UNSIGNED } contest;

INLINE floats winner(floats a, floats b, contest kind) {
    if (kind == GREATEST_SIGNED)
        return (floats)greater_signed_halves((words)a, (words)b);
    if (kind == GREATEST_UNSIGNED)
        return (floats)greater_halves((words)a, (words)b);
    return kind == LEAST ? lesser(a, b) : greater(a, b);
}

/* Lane i of the result is the winner of group i: a transposition that folds as it goes. There are LANES / `each`
 * vectors, which hold `each` groups side by side. */
INLINE floats fold(floats vectors[LANES], int each, contest kind) {
#pragma GCC unroll 4
    for (int stage = __builtin_ctz((unsigned)each); stage < __builtin_ctz(LANES); stage++) {
        const int pairs = LANES / 2 >> stage;
#pragma GCC unroll 8
        for (int i = 0; i < pairs; i++) {
            floats first, second;
            unzip(vectors[2 * i], vectors[2 * i + 1], stage, &first, &second);
            vectors[i] = winner(first, second, kind);
        }
    }
    return vectors[0];
}

/* Two contests among the vectors of `bytes` bytes, with `flipped` bits inverted. The last vector may overlap. */
INLINE void contend(const uint8_t *group, size_t bytes, uint32_t flipped, const contest kinds[2], floats *first,
                    floats *second) {
    floats one = (floats)((words)load(group + bytes - sizeof(floats)) ^ flipped), other = one;
#pragma GCC unroll 8
    for (size_t at = 0; at + sizeof(floats) < bytes; at += sizeof(floats)) {
        const floats next = (floats)((words)load(group + at) ^ flipped);
        one = winner(one, next, kinds[0]);
        other = winner(other, next, kinds[1]);
    }
    *first = one;
    *second = other;
}

/* The same for `count` groups of `bytes` each, folded. Lanes past them repeat the first. Groups of half a vector come
 * only in whole batches. */
INLINE void contend_in_batch(const uint8_t *groups, size_t count, size_t bytes, uint32_t flipped,
                             const contest kinds[2], floats results[2]) {
    const int each = bytes < sizeof(floats) ? 2 : 1;
    floats first[LANES], second[LANES];
#pragma GCC unroll 16
    for (size_t i = 0; i < LANES / (size_t)each; i++) {
        if (i && i >= count) {
            first[i] = first[0];
            second[i] = second[0];
        } else {
            contend(groups + i * (size_t)each * bytes, (size_t)each * bytes, flipped, kinds, &first[i], &second[i]);
        }
    }
    results[0] = fold(first, each, kinds[0]);
    results[1] = fold(second, each, kinds[1]);
}

/* The winner of each lane's two halves, in its upper half. */
INLINE words upper_winner(floats pairs, contest kind) {
    return (words)winner(pairs, (floats)((words)pairs << 16), kind) & 0xFFFF0000u;
}

INLINE floats from_upper_halves(words bits, bm_dtype type) {
    return type == BM_BF16 ? (floats)bits : from_f16(__builtin_convertvector(bits >> 16, halves));
}

/* Only groups of one sign need this: the bits of the value nearest to zero. */
static __attribute__((noinline, unused)) void find_nearest_zero(const uint8_t *groups, size_t count, size_t bytes,
                                                                words *nearest) {
    floats inverted[2];
    contend_in_batch(groups, count, bytes, ~0u, (contest[]){GREATEST_UNSIGNED, GREATEST_UNSIGNED}, inverted);
    *nearest = upper_winner(inverted[0], GREATEST_UNSIGNED) ^ 0xFFFF0000u;
}

/* 16-bit floats are compared as integers, twice as many at once. With a sign the greatest is the highest positive
 * number, and without one the lowest negative. A NaN beats both, so it cannot go unseen. */
INLINE void range_halves(const uint8_t *groups, size_t count, size_t size, bm_dtype type, floats ends[2]) {
    contend_in_batch(groups, count, 2 * size, 0, (contest[]){GREATEST_UNSIGNED, GREATEST_SIGNED}, ends);
    words low = upper_winner(ends[0], GREATEST_UNSIGNED), high = upper_winner(ends[1], GREATEST_SIGNED), nearest;
    if (any_negative((ints)(~low | high))) {
        find_nearest_zero(groups, count, 2 * size, &nearest);
        low = choose((ints)low < 0, low, nearest);
        high = choose((ints)high < 0, nearest, high);
    }
    ends[0] = from_upper_halves(low, type);
    ends[1] = from_upper_halves(high, type);
}

INLINE void range_batch(const uint8_t *groups, size_t count, size_t size, bm_dtype type, float *lows, float *highs,
                        ints *peaks) {
    floats ends[2];
    if (type == BM_F32)
        contend_in_batch(groups, count, 4 * size, 0, (contest[]){LEAST, GREATEST}, ends);
    else
        range_halves(groups, count, size, type, ends);
    *peaks = raise_peaks(raise_peaks(*peaks, ends[0]), ends[1]);
    store_first(lows, ends[0] + 0.0f, count);
    store_first(highs, ends[1] + 0.0f, count);
}

/* The usual sizes are made constants, so that a batch has no loops. */
INLINE float ranges_as(const uint8_t *values, size_t groups, size_t size, bm_dtype type, float *lows, float *highs) {
    const size_t bytes = size * size_of(type);
    ints peaks = {0};
    size_t g = 0;
#define WHOLE_BATCHES(usual)                                   \
    for (; size == (usual) && g + LANES <= groups; g += LANES) \
    range_batch(values + g * (usual)*size_of(type), LANES, (usual), type, lows + g, highs + g, &peaks)
    WHOLE_BATCHES(16);
    WHOLE_BATCHES(32);
    WHOLE_BATCHES(64);
    WHOLE_BATCHES(128);
#undef WHOLE_BATCHES
    if (bytes < sizeof(floats))
        return bm_raise_peak(highest_peak(peaks),
                             BM_PORTABLE.ranges[type](values + g * bytes, groups - g, size, lows + g, highs + g));
    for (; g < groups; g += LANES)
        range_batch(values + g * bytes, groups - g < LANES ? groups - g : LANES, size, type, lows + g, highs + g,
                    &peaks);
    return highest_peak(peaks);
}

#define RANGES(name, type)                                                                                  \
    static float ranges_##name(const void *values, size_t groups, size_t size, float *lows, float *highs) { \
        return ranges_as(values, groups, size, type, lows, highs);                                          \
    }

RANGES(bf16, BM_BF16)
RANGES(f16, BM_F16)
RANGES(f32, BM_F32)

INLINE void add_ranges(bm_kernels *k) {
    k->ranges[BM_BF16] = ranges_bf16;
    k->ranges[BM_F16] = ranges_f16;
    k->ranges[BM_F32] = ranges_f32;
}
