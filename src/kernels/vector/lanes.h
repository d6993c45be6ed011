/* The vector kernels are written once, in the compilers' vector extensions, over the few primitives declared here.
 * An instruction set is one file that sets LANES, includes this and the kernels, and defines the primitives. */
#pragma once

#include "kernels/levels.h"
#include "kernels/numbers.h"

#ifndef LANES
#define LANES 4 /* for tools that read this file alone */
#endif

/* Under sanitizers, inlining all of a kernel's variants takes the compiler minutes. */
#ifdef BM_SANITIZED
#define INLINE static inline __attribute__((unused))
#else
#define INLINE static inline __attribute__((always_inline, unused))
#endif

/* Kernels step by a run of weights, which is a whole number of vectors on every level. */
enum { RUN = 16, RUN_VECTORS = RUN / LANES };

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint64_t longs __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t chars __attribute__((vector_size(4 * LANES)));
typedef uint8_t run_bytes __attribute__((vector_size(RUN)));

/* Of numbers that are not NaN; of two zeros, either. */
INLINE floats lesser(floats a, floats b);
INLINE floats greater(floats a, floats b);
INLINE ints greater_ints(ints a, ints b);
INLINE run_bytes greater_bytes(run_bytes a, run_bytes b);
INLINE chars lesser_chars(chars a, chars b);
INLINE chars greater_chars(chars a, chars b);

/* Of each lane's two 16-bit halves, separately. */
INLINE words greater_halves(words a, words b);
INLINE words greater_signed_halves(words a, words b);
INLINE words add_signed_halves(words a, words b); /* saturating */

INLINE bool any_negative(ints values);

/* a * b + c, rounded once. */
INLINE floats multiply_add(floats a, floats b, floats c);

INLINE floats splat(float value);
INLINE floats nearest_whole(floats values);
INLINE ints nearest_ints(floats values); /* which fit */
INLINE floats from_f16(halves bits);
INLINE halves to_f16(floats values);

/* Each lane's entry of a table of 16. */
INLINE floats look_up(const float *table, ints indexes);

/* Loads LANES elements. */
INLINE words load_bytes(const uint8_t *from);
INLINE halves load_signed_bytes(const uint8_t *from);
INLINE floats load_bf16(const void *from);

/* Stores a run of elements, which fit. */
INLINE void store_bytes(uint8_t *to, const words run[RUN_VECTORS]);
INLINE void store_halves(void *to, const words run[RUN_VECTORS]);

/* Signed lanes go to the nearest 16-bit ones, and those to the nearest bytes, in whatever order is cheapest. The third
 * puts the bytes of four vectors back in the order of their lanes. */
INLINE words saturate_to_halves(ints a, ints b);
INLINE chars saturate_to_chars(words a, words b, bool is_signed);
INLINE chars in_order(chars saturated);

/* The bytes of `a` and then `b`, all below 16, two to a byte with the first lowest. */
INLINE chars pair_nibbles(chars a, chars b);

/* Splits the lanes of two vectors between two others, such that stages 0 to log2(LANES) - 1, each taking vectors 2i and
 * 2i + 1 to places i and i + LANES / 2, transpose LANES vectors. Taking even and odd lanes does so. */
INLINE void unzip(floats a, floats b, int stage, floats *first, floats *second);

/* These three treat a vector as blocks of 16 bytes. In memory the blocks are `step` bytes apart, and later blocks are
 * stored later. Shuffling gives byte i of each block from its byte pattern[i], or zero for 0x80. */
INLINE longs load_blocks(const uint8_t *from, size_t step);
INLINE void store_blocks(uint8_t *to, size_t step, longs blocks);
INLINE longs shuffle_blocks(longs blocks, longs pattern);

/* The rest is built from those. */

INLINE floats load(const void *from) {
    floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(void *to, floats values) {
    memcpy(to, &values, sizeof values);
}

/* These two move `count` values, at most LANES. */
INLINE floats load_first(const float *from, size_t count, float others) {
    if (count == LANES)
        return load(from);
    floats values = splat(others);
    memcpy(&values, from, count * sizeof *from);
    return values;
}

INLINE void store_first(float *to, floats values, size_t count) {
    memcpy(to, &values, count * sizeof *to);
}

INLINE floats magnitude(floats values) {
    return (floats)((words)values & ~BM_SIGN_BIT);
}

INLINE floats with_sign_of(floats signs, floats magnitudes) {
    return (floats)((words)magnitudes | ((words)signs & BM_SIGN_BIT));
}

INLINE floats clamp(floats values, floats low, floats high) {
    return lesser(greater(values, low), high);
}

/* `mask` is the result of a comparison. */
INLINE words choose(ints mask, words if_set, words otherwise) {
    return (if_set & (words)mask) | (otherwise & ~(words)mask);
}

INLINE ints is_nan(floats values) {
    return (ints)magnitude(values) > (int32_t)BM_INFINITY_BITS;
}

/* As bm_raise_peak, on the bits of magnitudes. */
INLINE ints raise_peaks(ints peaks, floats values) {
    return greater_ints(peaks, (ints)magnitude(values));
}

INLINE float highest_peak(ints peaks) {
    int32_t highest = 0;
    for (int i = 0; i < LANES; i++)
        highest = peaks[i] > highest ? peaks[i] : highest;
    return bm_float_of((uint32_t)highest);
}
