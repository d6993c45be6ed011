/* Encodes integers and E2M1 with one division a group instead of one a weight, and to the same bits. It holds only
 * while nothing overflows or underflows, so a batch of LANES groups may be declined. */
#pragma once

#include "kernels/vector/convert.h"

/* Adding 1.5 * 2^23 rounds to a whole number, and leaves that number in the sum's low bits. */
#define ROUNDER 0x1.8p23f

/* Weights that give one vector of codes. */
enum { STEP = 4 * LANES };

/* A batch's numbers, by group. */
typedef struct batch {
    float scales[LANES], inverses[LANES], biases[LANES];
    float shifts[LANES];   /* the zero point less the middle */
    int32_t floors[LANES]; /* taken from the bits of ROUNDER + steps, it leaves the code less 128 */
} batch;

/* What a batch's loop does besides dividing. */
typedef struct extras {
    bool biased, narrow, zero_point_first;
    float splitter; /* 2 to the number of bits by which the working type is narrower than F32 */
} extras;

/* The estimate's remainder corrects it to the very quotient that a division gives. `test_kernels division` tries all
 * the operands that come near enough to a tie for that to be in doubt. */
INLINE floats quotient(floats values, float scale, float inverse) {
    const floats estimate = values * inverse;
    return multiply_add(multiply_add(-estimate, splat(scale), values), splat(inverse), estimate);
}

/* To nearest even, in a type of fewer bits and unlimited range: the first sum has that type's last place. */
INLINE floats shorten(floats values, float splitter) {
    return multiply_add(values, splat(splitter), -multiply_add(values, splat(splitter), -values));
}

INLINE ints integer_of(floats values, const batch *b, size_t g, extras x) {
    floats steps = quotient(x.biased ? values - b->biases[g] : values, b->scales[g], b->inverses[g]);
    if (x.narrow)
        steps = shorten(steps, x.splitter);
    if (x.zero_point_first)
        steps = x.narrow ? shorten(steps + b->shifts[g], x.splitter) : steps + b->shifts[g];
    return (ints)(steps + ROUNDER) - b->floors[g];
}

/* E2M1's magnitudes are three runs of even steps, so a code is the least of three lines, rounded. */
INLINE ints e2m1_magnitude_of(floats steps) {
    const floats size = magnitude(steps), lowest = multiply_add(size, splat(2), splat(ROUNDER));
    const floats highest = multiply_add(size, splat(0.5f), splat(ROUNDER + 4));
    return (ints)lesser(lesser(lowest, size + (ROUNDER + 2)), highest) - (int32_t)bm_bits_of(ROUNDER);
}

/* A step's weights belong to `span` groups from `g`. */
INLINE chars encode_step(const bm_coding *c, const uint8_t *from, bm_dtype type, const batch *b, size_t g, size_t span,
                         extras x, bm_element element) {
    ints codes[4], signs[4];
#pragma GCC unroll 4
    for (size_t v = 0; v < 4; v++) {
        const size_t own = g + v * span / 4;
        const floats values = load_as(from + v * LANES * size_of(type), type);
        if (element == BM_INTEGER) {
            codes[v] = integer_of(values, b, own, x);
        } else {
            signs[v] = (ints)quotient(values, b->scales[own], b->inverses[own]);
            codes[v] = e2m1_magnitude_of((floats)signs[v]);
        }
    }
    const chars none = {0};
    if (element == BM_E2M1)
        return clamp_chars(saturate(codes), none, none + 7) | ((saturate(signs) < 0) & 8);
    return clamp_chars(saturate(codes), none + (int8_t)(c->bottom - 128), none + (int8_t)(c->top - 128)) ^ INT8_MIN;
}

/* False for a batch that needs true division. Scales of at most 1 keep a tiny negative weight's quotient from becoming
 * -0, whose E2M1 code has no sign. */
INLINE bool prepare_batch(const bm_coding *c, size_t first, size_t count, float peak, bm_element element, batch *b) {
    const floats scales = load_first(c->scales + first, count, 1), inverses = 1 / scales;
    floats reach = splat(peak);
    store(b->scales, scales);
    store(b->inverses, inverses);
    if (element == BM_INTEGER) {
        const floats biases = c->biases ? load_first(c->biases + first, count, 0) : splat(0);
        const floats zeros = c->zero_points ? load_first(c->zero_points + first, count, 0) : splat(c->middle);
        store(b->biases, biases);
        store(b->shifts, zeros - c->middle);
        store(b->floors, ROUNDER + 128 - (c->zero_point_first ? splat(c->middle) : zeros));
        reach += magnitude(biases);
    }
    const floats size = element == BM_INTEGER ? magnitude(scales) : scales;
    return !any_negative(~((size >= 0x1p-60f) & (size <= 1) & (reach <= size * 0x1p23f)));
}

/* Gives how many groups from `first` were encoded: all, or those before a batch that was declined. */
INLINE size_t encode_batches(const bm_coding c, bm_weights weights, size_t first, size_t span, extras x,
                             bm_element element, uint8_t *restrict codes) {
    const size_t size = span > 1 ? STEP / span : c.size;
    const uint8_t *from = (const uint8_t *)weights.data + first * size * size_of(weights.type);
    codes += first * size;
    for (size_t at = first; at < c.groups; at += LANES) {
        const size_t count = c.groups - at < LANES ? c.groups - at : LANES;
        batch b;
        if (count % span || !prepare_batch(&c, at, count, weights.peak, element, &b))
            return at - first;
        for (size_t g = 0; g < count; g += span)
            for (size_t i = 0; i < span * size; i += STEP, from += STEP * size_of(weights.type), codes += STEP)
                store(codes, (floats)encode_step(&c, from, weights.type, &b, g, span, x, element));
    }
    return c.groups - first;
}

/* These three turn choices into constants, so that each gets a loop of its own. */
INLINE size_t encode_spans(const bm_coding *c, bm_weights weights, size_t first, extras x, bm_element element,
                           uint8_t *codes) {
    if (c->size % STEP == 0)
        return encode_batches(*c, weights, first, 1, x, element, codes);
    if (c->size * 2 == STEP && STEP >= 2 * RUN)
        return encode_batches(*c, weights, first, 2, x, element, codes);
    if (c->size * 4 == STEP && STEP >= 4 * RUN)
        return encode_batches(*c, weights, first, 4, x, element, codes);
    return 0;
}

INLINE size_t encode_with_extras(const bm_coding *c, bm_weights weights, size_t first, bm_element element,
                                 uint8_t *codes) {
    const bool narrow = c->working_type != BM_F32;
    const float splitter = c->working_type == BM_BF16 ? 0x1p16f : 0x1p13f;
    if (element == BM_E2M1)
        return narrow ? 0 : encode_spans(c, weights, first, (extras){0}, element, codes);
    if (!narrow && !c->zero_point_first)
        return c->biases ? encode_spans(c, weights, first, (extras){.biased = true}, element, codes)
                         : encode_spans(c, weights, first, (extras){0}, element, codes);
    if (c->biases || !narrow)
        return 0;
    return c->zero_point_first
               ? encode_spans(c, weights, first, (extras){false, true, true, splitter}, element, codes)
               : encode_spans(c, weights, first, (extras){false, true, false, splitter}, element, codes);
}

INLINE size_t encode_by_multiplying(const bm_coding *c, bm_weights w, size_t first, bm_element element,
                                    uint8_t *codes) {
    if (w.type == BM_BF16)
        return encode_with_extras(c, (bm_weights){w.data, BM_BF16, w.peak}, first, element, codes);
    if (w.type == BM_F16)
        return encode_with_extras(c, (bm_weights){w.data, BM_F16, w.peak}, first, element, codes);
    return encode_with_extras(c, (bm_weights){w.data, BM_F32, w.peak}, first, element, codes);
}
