/* Ranges, encoding and decoding, for groups that are whole runs. */
#pragma once

#include "kernels/vector/convert.h"

INLINE void range_lanes(const float *group, size_t size, floats *low, floats *high) {
    floats lows[RUN_VECTORS], highs[RUN_VECTORS];
    for (size_t v = 0; v < RUN_VECTORS; v++)
        lows[v] = highs[v] = load(group + v * LANES);
    for (size_t i = RUN; i < size; i += RUN) {
        for (size_t v = 0; v < RUN_VECTORS; v++) {
            floats values = load(group + i + v * LANES);
            lows[v] = lesser(lows[v], values);
            highs[v] = greater(highs[v], values);
        }
    }
    *low = lows[0];
    *high = highs[0];
    for (size_t v = 1; v < RUN_VECTORS; v++) {
        *low = lesser(*low, lows[v]);
        *high = greater(*high, highs[v]);
    }
}

/* Lane i of the result is the least or greatest lane of vector i: a transposition that folds as it goes. */
INLINE floats fold(floats vectors[LANES], bool to_greatest) {
#pragma GCC unroll 4
    for (int stage = 0; stage < __builtin_ctz(LANES); stage++) {
        const int pairs = LANES / 2 >> stage;
#pragma GCC unroll 8
        for (int i = 0; i < pairs; i++) {
            floats first, second;
            unzip(vectors[2 * i], vectors[2 * i + 1], stage, &first, &second);
            vectors[i] = to_greatest ? greater(first, second) : lesser(first, second);
        }
    }
    return vectors[0] + 0.0f;
}

/* For `count` groups, at most LANES; writes LANES results. */
INLINE void range_batch(const float *values, size_t count, size_t size, float *lows, float *highs) {
    floats low[LANES], high[LANES];
#pragma GCC unroll 16
    for (size_t g = 0; g < LANES; g++) {
        low[g] = high[g] = splat(0);
        if (g < count)
            range_lanes(values + g * size, size, &low[g], &high[g]);
    }
    store(lows, fold(low, false));
    store(highs, fold(high, true));
}

static void ranges(const float *values, size_t groups, size_t size, float *lows, float *highs) {
    if (size % RUN) {
        BM_PORTABLE.ranges(values, groups, size, lows, highs);
        return;
    }
    size_t g = 0;
    for (; size == RUN && g + LANES <= groups; g += LANES)
        range_batch(values + g * RUN, LANES, RUN, lows + g, highs + g);
    for (; g + LANES <= groups; g += LANES)
        range_batch(values + g * size, LANES, size, lows + g, highs + g);
    if (g < groups) {
        float low[LANES], high[LANES];
        range_batch(values + g * size, groups - g, size, low, high);
        memcpy(lows + g, low, (groups - g) * sizeof *low);
        memcpy(highs + g, high, (groups - g) * sizeof *high);
    }
}

/* Adding 1.5 * 2^23 rounds to a whole number, and leaves that number in the sum's low bits. */
#define ROUNDER 0x1.8p23f

INLINE void encode_integers_as(const bm_coding c, const float *values, uint8_t *codes, bm_dtype working_type,
                               bool zero_point_first) {
    const floats middle = splat(c.middle), least = splat(ROUNDER + c.bottom), most = splat(ROUNDER + c.top);
    for (size_t g = 0; g < c.groups; g++) {
        const floats scale = splat(c.scales[g]), bias = c.biases ? splat(c.biases[g]) : splat(0);
        const floats zero = c.zero_points ? splat(c.zero_points[g]) : middle;
        for (size_t i = 0; i < c.size; i += RUN, values += RUN, codes += RUN) {
            words run[RUN_VECTORS];
            for (size_t v = 0; v < RUN_VECTORS; v++) {
                floats steps = round_to_working((load(values + v * LANES) - bias) / scale, working_type);
                if (zero_point_first)
                    steps = round_to_working(steps + (zero - middle), working_type);
                run[v] = (words)clamp((steps + ROUNDER) + (zero_point_first ? middle : zero), least, most) & 0xFF;
            }
            store_bytes(codes, run);
        }
    }
}

INLINE void encode_floats_as(const bm_coding c, const float *values, uint8_t *codes, bm_dtype working_type,
                             bm_element element) {
    for (size_t g = 0; g < c.groups; g++) {
        const floats scale = splat(c.scales[g]);
        for (size_t i = 0; i < c.size; i += RUN, values += RUN, codes += RUN) {
            words run[RUN_VECTORS];
            for (size_t v = 0; v < RUN_VECTORS; v++) {
                floats steps = round_to_working(load(values + v * LANES) / scale, working_type);
                run[v] = element == BM_E2M1 ? to_e2m1(steps) : element == BM_TABLE ? to_table(steps) : to_e4m3(steps);
            }
            store_bytes(codes, run);
        }
    }
}

/* These two turn the coding's choices into constants, so that each gets a loop of its own. */
INLINE void encode_in(const bm_coding *c, const float *values, uint8_t *codes, bm_dtype working_type,
                      bm_element element) {
    if (element != BM_INTEGER)
        encode_floats_as(*c, values, codes, working_type, element);
    else if (c->zero_point_first)
        encode_integers_as(*c, values, codes, working_type, true);
    else
        encode_integers_as(*c, values, codes, working_type, false);
}

INLINE void encode_as(const bm_coding *c, const float *values, uint8_t *codes, bm_element element) {
    if (c->size % RUN)
        BM_PORTABLE.encode[element](c, values, codes);
    else if (c->working_type == BM_BF16)
        encode_in(c, values, codes, BM_BF16, element);
    else if (c->working_type == BM_F16)
        encode_in(c, values, codes, BM_F16, element);
    else
        encode_in(c, values, codes, BM_F32, element);
}

/* Finds each group's peak among its codes, which is cheaper, and leaves anything that is not finite to the definition.
 */
INLINE float decode_bytes(const bm_coding *coding, const uint8_t *codes, float *values) {
    const bm_coding c = *coding;
    ints peaks = {0};
    for (size_t g = 0, i = 0; g < c.groups; g++) {
        const floats scale = splat(c.scales[g] * 0x1p8f);
        run_bytes largest = {0}, run;
        for (size_t end = i + c.size; i < end; i += RUN) {
            memcpy(&run, codes + i, sizeof run);
            largest = greater_bytes(largest, run & 0x7F);
            for (size_t at = 0; at < RUN; at += LANES)
                store(values + i + at, load_small_e4m3(codes + i + at) * scale);
        }
        uint8_t tops[RUN];
        memcpy(tops, &largest, sizeof tops);
        for (size_t at = 0; at < RUN; at += LANES)
            peaks = raise_peaks(peaks, load_e4m3(tops + at) * 0x1p-8f * scale);
    }
    float peak = highest_peak(peaks);
    return isfinite(peak) ? peak : BM_PORTABLE.decode[BM_E4M3](coding, codes, values);
}

INLINE float decode_as(const bm_coding *coding, const uint8_t *codes, float *values, bm_element element) {
    const bm_coding c = *coding;
    if (c.size % RUN)
        return BM_PORTABLE.decode[element](coding, codes, values);
    if (element == BM_E4M3)
        return decode_bytes(coding, codes, values);
    ints peaks = {0};
    for (size_t g = 0; g < c.groups; g++) {
        const floats scale = splat(c.scales[g]), bias = splat(c.biases ? c.biases[g] : 0);
        const floats zero = splat(c.zero_points ? c.zero_points[g] : c.middle);
        for (size_t i = 0; i < c.size; i += RUN, values += RUN, codes += RUN) {
            for (size_t at = 0; at < RUN; at += LANES) {
                floats decoded;
                if (element == BM_INTEGER)
                    decoded = (__builtin_convertvector((ints)load_bytes(codes + at), floats) - zero) * scale + bias;
                else if (element == BM_TABLE)
                    decoded = from_table(load_bytes(codes + at)) * scale;
                else
                    decoded = load_e2m1(codes + at) * scale;
                peaks = raise_peaks(peaks, decoded);
                store(values + at, decoded);
            }
        }
    }
    return highest_peak(peaks);
}

#define CODING(name, element)                                                                  \
    static void encode_##name(const bm_coding *coding, const float *values, uint8_t *codes) {  \
        encode_as(coding, values, codes, element);                                             \
    }                                                                                          \
    static float decode_##name(const bm_coding *coding, const uint8_t *codes, float *values) { \
        return decode_as(coding, codes, values, element);                                      \
    }

CODING(integers, BM_INTEGER)
CODING(e2m1, BM_E2M1)
CODING(table, BM_TABLE)
CODING(e4m3, BM_E4M3)

INLINE void add_coding(bm_kernels *k) {
    k->ranges = ranges;
    k->encode[BM_INTEGER] = encode_integers;
    k->encode[BM_E2M1] = encode_e2m1;
    k->encode[BM_TABLE] = encode_table;
    k->encode[BM_E4M3] = encode_e4m3;
    k->decode[BM_INTEGER] = decode_integers;
    k->decode[BM_E2M1] = decode_e2m1;
    k->decode[BM_TABLE] = decode_table;
    k->decode[BM_E4M3] = decode_e4m3;
}
