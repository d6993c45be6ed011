/* Encoding and decoding, for groups that are whole runs. */
#pragma once

#include "kernels/vector/multiplying.h"

/* Adding 1.5 * 2^23 rounds to a whole number, and leaves that number in the sum's low bits. */
#define ROUNDER 0x1.8p23f

INLINE floats load_weights(bm_weights weights, size_t first) {
    const uint8_t *from = weights.data;
    return weights.type == BM_F32    ? load(from + 4 * first)
           : weights.type == BM_BF16 ? load_bf16(from + 2 * first)
                                     : load_as(from + 2 * first, BM_F16);
}

INLINE void encode_integers_as(const bm_coding c, bm_weights weights, uint8_t *codes, bm_dtype working_type,
                               bool zero_point_first) {
    const floats middle = splat(c.middle), least = splat(ROUNDER + c.bottom), most = splat(ROUNDER + c.top);
    for (size_t g = 0, i = 0; g < c.groups; g++) {
        const floats scale = splat(c.scales[g]), bias = c.biases ? splat(c.biases[g]) : splat(0);
        const floats zero = c.zero_points ? splat(c.zero_points[g]) : middle;
        for (const size_t end = i + c.size; i < end; i += RUN) {
            words run[RUN_VECTORS];
            for (size_t v = 0; v < RUN_VECTORS; v++) {
                floats steps = round_to_working((load_weights(weights, i + v * LANES) - bias) / scale, working_type);
                if (zero_point_first)
                    steps = round_to_working(steps + (zero - middle), working_type);
                run[v] = (words)clamp((steps + ROUNDER) + (zero_point_first ? middle : zero), least, most) & 0xFF;
            }
            store_bytes(codes + i, run);
        }
    }
}

INLINE void encode_floats_as(const bm_coding c, bm_weights weights, uint8_t *codes, bm_dtype working_type,
                             bm_element element) {
    for (size_t g = 0, i = 0; g < c.groups; g++) {
        const floats scale = splat(c.scales[g]);
        for (const size_t end = i + c.size; i < end; i += RUN) {
            words run[RUN_VECTORS];
            for (size_t v = 0; v < RUN_VECTORS; v++) {
                floats steps = round_to_working(load_weights(weights, i + v * LANES) / scale, working_type);
                run[v] = element == BM_E2M1 ? to_e2m1(steps) : element == BM_TABLE ? to_table(steps) : to_e4m3(steps);
            }
            store_bytes(codes + i, run);
        }
    }
}

/* These two turn the coding's choices into constants, so that each gets a loop of its own. */
INLINE void encode_in(const bm_coding *c, bm_weights weights, uint8_t *codes, bm_dtype working_type,
                      bm_element element) {
    if (element != BM_INTEGER)
        encode_floats_as(*c, weights, codes, working_type, element);
    else if (c->zero_point_first)
        encode_integers_as(*c, weights, codes, working_type, true);
    else
        encode_integers_as(*c, weights, codes, working_type, false);
}

INLINE void encode_by_dividing(const bm_coding *c, bm_weights weights, uint8_t *codes, bm_element element) {
    if (c->size % RUN)
        BM_PORTABLE.encode[element](c, weights, codes);
    else if (c->working_type == BM_BF16)
        encode_in(c, weights, codes, BM_BF16, element);
    else if (c->working_type == BM_F16)
        encode_in(c, weights, codes, BM_F16, element);
    else
        encode_in(c, weights, codes, BM_F32, element);
}

/* Divides only in the batches where multiplying will not do, and in all if that is so for the first. */
INLINE void encode_as(const bm_coding *c, bm_weights weights, uint8_t *codes, bm_element element) {
    const bool multiplies = (element == BM_INTEGER || element == BM_E2M1) && isfinite(weights.peak);
    for (size_t first = 0; first < c->groups;) {
        first += multiplies ? encode_by_multiplying(c, weights, first, element, codes) : 0;
        bm_coding some = *c;
        some.groups = first && c->groups - first > LANES ? LANES : c->groups - first;
        some.scales += first;
        some.zero_points = c->zero_points ? c->zero_points + first : NULL;
        some.biases = c->biases ? c->biases + first : NULL;
        const char *from = (const char *)weights.data + first * c->size * size_of(weights.type);
        encode_by_dividing(&some, (bm_weights){from, weights.type, weights.peak}, codes + first * c->size, element);
        first += some.groups;
    }
}

/* Finds each group's peak among its codes, which is cheaper. It may be the wrong one of infinity and NaN. */
INLINE float decode_bytes(const bm_coding *coding, const uint8_t *codes, float *values, bool writes) {
    const bm_coding c = *coding;
    ints peaks = {0};
    for (size_t g = 0, i = 0; g < c.groups; g++) {
        const floats scale = splat(c.scales[g] * 0x1p8f);
        run_bytes largest = {0}, run;
#pragma GCC unroll 2
        for (size_t end = i + c.size; i < end; i += RUN) {
            memcpy(&run, codes + i, sizeof run);
            largest = greater_bytes(largest, run & 0x7F);
            for (size_t at = 0; writes && at < RUN; at += LANES)
                store(values + i + at, load_small_e4m3(codes + i + at) * scale);
        }
        uint8_t tops[RUN];
        memcpy(tops, &largest, sizeof tops);
        for (size_t at = 0; at < RUN; at += LANES)
            peaks = raise_peaks(peaks, load_e4m3(tops + at) * 0x1p-8f * scale);
    }
    return highest_peak(peaks);
}

static float e4m3_peak(const bm_coding *coding, const uint8_t *codes) {
    const float peak = coding->size % RUN ? NAN : decode_bytes(coding, codes, NULL, false);
    return isfinite(peak) ? peak : BM_PORTABLE.e4m3_peak(coding, codes);
}

INLINE float decode_as(const bm_coding *coding, const uint8_t *codes, float *values, bm_element element) {
    const bm_coding c = *coding;
    if (c.size % RUN)
        return BM_PORTABLE.decode[element](coding, codes, values);
    if (element == BM_E4M3) {
        const float peak = decode_bytes(coding, codes, values, true);
        return isfinite(peak) ? peak : BM_PORTABLE.decode[element](coding, codes, values);
    }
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
    static void encode_##name(const bm_coding *coding, bm_weights weights, uint8_t *codes) {   \
        encode_as(coding, weights, codes, element);                                            \
    }                                                                                          \
    static float decode_##name(const bm_coding *coding, const uint8_t *codes, float *values) { \
        return decode_as(coding, codes, values, element);                                      \
    }

CODING(integers, BM_INTEGER)
CODING(e2m1, BM_E2M1)
CODING(table, BM_TABLE)
CODING(e4m3, BM_E4M3)

INLINE void add_coding(bm_kernels *k) {
    k->encode[BM_INTEGER] = encode_integers;
    k->encode[BM_E2M1] = encode_e2m1;
    k->encode[BM_TABLE] = encode_table;
    k->encode[BM_E4M3] = encode_e4m3;
    k->decode[BM_INTEGER] = decode_integers;
    k->decode[BM_E2M1] = decode_e2m1;
    k->decode[BM_TABLE] = decode_table;
    k->decode[BM_E4M3] = decode_e4m3;
    k->e4m3_peak = e4m3_peak;
}
