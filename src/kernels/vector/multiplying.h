/* Encodes integers and E2M1 with one division a group instead of one a weight, and to the same bits. It holds only
 * while nothing overflows or underflows, so a batch of LANES groups may be declined. */
#pragma once

#include "kernels/vector/convert.h"

/* Weights that give one vector of codes. */
enum { STEP = 4 * LANES };

/* A batch's numbers, by group. */
typedef struct batch {
    float scales[LANES], inverses[LANES], biases[LANES];
    float shifts[LANES];     /* the zero point less the middle */
    uint32_t addends[LANES]; /* what turns rounded steps into a code, in both halves */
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

/* To the nearest multiple, ties to even, of the last place of `sizes` times `splitter`. With the values as their own
 * sizes, that rounds to a type of fewer bits and unlimited range. */
INLINE floats shorten(floats values, floats sizes, float splitter) {
    return multiply_add(sizes, splat(splitter), -multiply_add(sizes, splat(splitter), -values));
}

/* The divider would stand idle, so it takes one vector of the four. A step's weights belong to `span` groups from `g`,
 * here one or two. */
INLINE chars integers_of(const bm_coding *c, const floats four[4], const batch *b, size_t g, size_t span, extras x) {
    ints levels[4];
    words pairs[2];
#pragma GCC unroll 4
    for (size_t v = 0; v < 4; v++) {
        const size_t own = g + v * span / 4;
        const floats values = x.biased ? four[v] - b->biases[own] : four[v];
        floats steps = v ? quotient(values, b->scales[own], b->inverses[own]) : values / b->scales[own];
        if (x.narrow)
            steps = shorten(steps, steps, x.splitter);
        if (x.zero_point_first)
            steps = shorten(steps + b->shifts[own], steps + b->shifts[own], x.splitter);
        levels[v] = nearest_ints(steps);
    }
    for (size_t p = 0; p < 2; p++) {
        pairs[p] = saturate_to_halves(levels[2 * p], levels[2 * p + 1]);
        pairs[p] = x.biased ? pairs[p] : add_signed_halves(pairs[p], (words){0} + b->addends[g + p * span / 2]);
    }
    const chars codes = greater_chars(saturate_to_chars(pairs[0], pairs[1], false), (chars){0} + (uint8_t)c->bottom);
    return in_order(lesser_chars(codes, (chars){0} + (uint8_t)c->top));
}

/* The batch's scales are halved, so that every E2M1 number is whole. Those from 2 up have two bits, and the smaller
 * ones the last place of 2.5. */
INLINE chars e2m1_of(const floats four[4], const batch *b, size_t g, size_t span) {
    static const uint8_t CODE_OF_DOUBLED[16] = {0, 1, 2, 3, 4, [6] = 5, [8] = 6, [12] = 7};
    ints doubled[4], signs[4];
#pragma GCC unroll 4
    for (size_t v = 0; v < 4; v++) {
        const floats steps = quotient(four[v], b->scales[g + v * span / 4], b->inverses[g + v * span / 4]);
        signs[v] = (ints)steps;
        doubled[v] = nearest_ints(shorten(magnitude(steps), greater(magnitude(steps), splat(2.5f)), 0x1p22f));
    }
    const chars sizes = saturate_to_chars(saturate_to_halves(doubled[0], doubled[1]),
                                          saturate_to_halves(doubled[2], doubled[3]), false);
    const chars negative =
        saturate_to_chars(saturate_to_halves(signs[0], signs[1]), saturate_to_halves(signs[2], signs[3]), true);
    const longs codes = shuffle_blocks(load_blocks(CODE_OF_DOUBLED, 0), (longs)lesser_chars(sizes, (chars){0} + 12));
    return in_order((chars)codes | ((chars)((words)negative >> 4) & 8));
}

INLINE chars encode_step(const bm_coding *c, const uint8_t *from, bm_dtype type, const batch *b, size_t g, size_t span,
                         extras x, bm_element element) {
    floats four[4];
#pragma GCC unroll 4
    for (size_t v = 0; v < 4; v++)
        four[v] = load_as(from + v * LANES * size_of(type), type);
    return element == BM_INTEGER ? integers_of(c, four, b, g, span, x) : e2m1_of(four, b, g, span);
}

/* False for a batch that needs true division. Scales of at most 1 keep a tiny negative weight's quotient from becoming
 * -0, whose E2M1 code has no sign. */
INLINE bool prepare_batch(const bm_coding *c, size_t first, size_t count, float peak, bm_element element, batch *b) {
    const floats scales = load_first(c->scales + first, count, 1) * (element == BM_E2M1 ? 0.5f : 1);
    floats reach = splat(peak);
    store(b->scales, scales);
    store(b->inverses, 1 / scales);
    if (element == BM_INTEGER) {
        const floats biases = c->biases ? load_first(c->biases + first, count, 0) : splat(0);
        const floats zeros = c->zero_points ? load_first(c->zero_points + first, count, 0) : splat(c->middle);
        store(b->biases, biases);
        store(b->shifts, zeros - c->middle);
        store(b->addends, (floats)(nearest_ints(c->zero_point_first ? splat(c->middle) : zeros) * 0x10001));
        reach += magnitude(biases);
    }
    const floats size = element == BM_INTEGER ? magnitude(scales) : scales;
    return !any_negative(~((size >= 0x1p-60f) & (size <= 1) & (reach <= size * 0x1p30f)));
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
    if (c->size * 4 == STEP && STEP >= 4 * RUN && element == BM_E2M1)
        return encode_batches(*c, weights, first, 4, x, element, codes);
    return 0;
}

INLINE size_t encode_with_extras(const bm_coding *c, bm_weights weights, size_t first, bm_element element,
                                 uint8_t *codes) {
    const bool narrow = c->working_type != BM_F32;
    const float splitter = c->working_type == BM_BF16 ? 0x1p16f : 0x1p13f;
    if (element == BM_E2M1)
        return narrow ? 0 : encode_spans(c, weights, first, (extras){0}, element, codes);
    if (c->biases) /* as in every affine scheme, where a code is its level */
        return narrow || c->zero_point_first || c->zero_points || c->middle != 0
                   ? 0
                   : encode_spans(c, weights, first, (extras){.biased = true}, element, codes);
    if (!narrow)
        return c->zero_point_first ? 0 : encode_spans(c, weights, first, (extras){0}, element, codes);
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
