/* Conversions between number types, as numbers.h defines them. */
#pragma once

#include "kernels/vector/lanes.h"

/* Of values that are not NaN. */
INLINE floats round_to_bf16(floats values) {
    words bits = (words)values;
    return (floats)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000u);
}

INLINE floats round_to_working(floats values, bm_dtype dtype) {
    return dtype == BM_BF16 ? round_to_bf16(values) : dtype == BM_F16 ? from_f16(to_f16(values)) : values;
}

/* The power of two whose last place is that of a small float near each magnitude. See bm_to_fields. */
INLINE words rounders(floats magnitudes, int mantissa_bits, int bias) {
    floats least = splat(bm_float_of((uint32_t)(128 - bias) << 23));
    return ((words)greater(magnitudes, least) & BM_INFINITY_BITS) + ((uint32_t)(23 - mantissa_bits) << 23);
}

INLINE words to_fields(floats values, float largest, int mantissa_bits, int bias) {
    floats magnitudes = lesser(magnitude(values), splat(largest));
    words rounder = rounders(magnitudes, mantissa_bits, bias);
    uint32_t least_rounder = (uint32_t)(151 - bias - mantissa_bits) << mantissa_bits;
    return ((words)(magnitudes + (floats)rounder) + (rounder >> (23 - mantissa_bits)) - least_rounder) & 0xFF;
}

/* The nearest E2M1 or E4M3 number to each magnitude. */
INLINE floats round_to_magnitudes(floats magnitudes, bm_element element) {
    magnitudes = lesser(magnitudes, splat(element == BM_E2M1 ? BM_E2M1_MAX : BM_E4M3_MAX));
    floats rounder = (floats)(element == BM_E2M1 ? rounders(magnitudes, 1, 1) : rounders(magnitudes, 3, 7));
    return (magnitudes + rounder) - rounder;
}

/* These two take values that are not NaN. */
INLINE words to_e4m3(floats values) {
    return to_fields(values, BM_E4M3_MAX, 3, 7) | ((words)values >> 24 & 0x80);
}

INLINE words to_e2m1(floats values) {
    return to_fields(values, BM_E2M1_MAX, 1, 1) | ((words)(values < 0) & 8);
}

INLINE words to_table(floats values) {
    const ints cells = __builtin_convertvector(clamp(values * BM_TABLE_CELLS_PER_STEP + 8, splat(0), splat(14)), ints);
    return (words)(cells - (values > look_up(bm_table_midpoints(), cells)));
}

INLINE floats from_table(words codes) {
    return look_up(bm_table_levels(), (ints)codes);
}

/* A small float's fields, put at the same place in an F16, stand for the same number over a power of two. */
INLINE floats load_e4m3(const uint8_t *from) {
    halves bits = load_signed_bytes(from) << 7 & 0xBF80;
    return from_f16(bits | ((bits + 0x80) & 0x4000)) * 0x1p8f; /* only NaN carries into the exponent's top bit */
}

/* 2^-8 times the numbers, and wrong for NaN. */
INLINE floats load_small_e4m3(const uint8_t *from) {
    return from_f16(load_signed_bytes(from) << 7 & 0xBF80);
}

INLINE floats load_e2m1(const uint8_t *from) {
    halves bits = load_signed_bytes(from) << 12;
    return from_f16((bits & 0x8000) | (bits >> 3 & 0x0E00)) * 0x1p14f;
}

INLINE floats load_e8m0(const uint8_t *from) {
    words bytes = load_bytes(from);
    return (floats)(bytes << 23 | ((words)((bytes == 0) | (bytes == 255)) & 0x400000));
}

INLINE size_t size_of(bm_dtype dtype) {
    return dtype == BM_F32 ? 4 : dtype == BM_BF16 || dtype == BM_F16 ? 2 : 1;
}

INLINE floats load_as(const uint8_t *from, bm_dtype dtype) {
    if (dtype == BM_F16) {
        halves bits;
        memcpy(&bits, from, sizeof bits);
        return from_f16(bits);
    }
    if (dtype == BM_BF16)
        return load_bf16(from);
    return dtype == BM_F8_E4M3 ? load_e4m3(from) : dtype == BM_F8_E8M0 ? load_e8m0(from) : load(from);
}

INLINE float widen_as(const uint8_t *from, float *to, size_t count, bm_dtype dtype) {
    ints peaks = {0};
    size_t i = 0;
    for (; i + RUN <= count; i += RUN) {
        for (size_t at = 0; at < RUN; at += LANES) {
            floats values = load_as(from + (i + at) * size_of(dtype), dtype);
            peaks = raise_peaks(peaks, values);
            store(to + i + at, values);
        }
    }
    return bm_raise_peak(highest_peak(peaks), BM_PORTABLE.widen[dtype](from + i * size_of(dtype), to + i, count - i));
}

/* Rounding keeps order, so the peak of the results is the peak of the values, rounded. */
INLINE float round_to_all(float *values, size_t count, bm_dtype dtype) {
    ints peaks = {0};
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        floats before = load(values + i), after = round_to_working(before, dtype);
        if (dtype == BM_F8_E4M3)
            after = with_sign_of(before, round_to_magnitudes(magnitude(before), BM_E4M3));
        store(values + i, (floats)((ints)after | is_nan(before)));
        peaks = raise_peaks(peaks, before);
    }
    return bm_raise_peak(bm_round_to(highest_peak(peaks), dtype), BM_PORTABLE.round_to[dtype](values + i, count - i));
}

INLINE void narrow_as(const float *from, uint8_t *to, size_t count, bm_dtype dtype) {
    size_t i = 0;
    for (; i + RUN <= count; i += RUN) {
        words run[RUN_VECTORS];
        for (size_t v = 0; v < RUN_VECTORS; v++) {
            floats values = load(from + i + v * LANES);
            if (dtype == BM_F16) {
                halves bits = to_f16(values);
                memcpy(to + 2 * (i + v * LANES), &bits, sizeof bits);
            } else if (dtype == BM_BF16) {
                run[v] = ((words)round_to_bf16(values) | (words)is_nan(values)) >> 16;
            } else {
                run[v] = to_e4m3(values) | ((words)is_nan(values) & 0x7F);
            }
        }
        if (dtype == BM_BF16)
            store_halves(to + 2 * i, run);
        if (dtype == BM_F8_E4M3)
            store_bytes(to + i, run);
    }
    BM_PORTABLE.narrow[dtype](from + i, to + i * size_of(dtype), count - i);
}

#define WIDEN(name, dtype)                                                 \
    static float widen_##name(const void *from, float *to, size_t count) { \
        return widen_as(from, to, count, dtype);                           \
    }

#define CONVERSIONS(name, dtype)                                           \
    WIDEN(name, dtype)                                                     \
    static void narrow_##name(const float *from, void *to, size_t count) { \
        narrow_as(from, to, count, dtype);                                 \
    }                                                                      \
    static float round_to_all_##name(float *values, size_t count) {        \
        return round_to_all(values, count, dtype);                         \
    }

CONVERSIONS(bf16, BM_BF16)
CONVERSIONS(f16, BM_F16)
CONVERSIONS(e4m3, BM_F8_E4M3)
WIDEN(f32, BM_F32)
WIDEN(e8m0, BM_F8_E8M0)

static float round_to_all_f32(float *values, size_t count) {
    return widen_f32(values, values, count);
}

INLINE void add_conversions(bm_kernels *k) {
    k->widen[BM_BF16] = widen_bf16;
    k->widen[BM_F16] = widen_f16;
    k->widen[BM_F32] = widen_f32;
    k->widen[BM_F8_E4M3] = widen_e4m3;
    k->widen[BM_F8_E8M0] = widen_e8m0;
    k->narrow[BM_BF16] = narrow_bf16;
    k->narrow[BM_F16] = narrow_f16;
    k->narrow[BM_F8_E4M3] = narrow_e4m3;
    k->round_to[BM_BF16] = round_to_all_bf16;
    k->round_to[BM_F16] = round_to_all_f16;
    k->round_to[BM_F32] = round_to_all_f32;
    k->round_to[BM_F8_E4M3] = round_to_all_e4m3;
}
