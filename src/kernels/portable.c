#include "kernels/levels.h"

#include "kernels/loops.h"
#include "kernels/numbers.h"
#include "kernels/portable_trials.h"

static inline float load(const void *from, size_t index, bm_dtype dtype) {
    const uint8_t *bytes = from;
    uint16_t half;
    float full;
    switch (dtype) {
    case BM_F8_E4M3:
        return bm_from_e4m3(bytes[index]);
    case BM_F8_E8M0:
        return bm_from_e8m0(bytes[index]);
    case BM_F32:
        memcpy(&full, bytes + index * sizeof full, sizeof full);
        return full;
    default:
        memcpy(&half, bytes + index * sizeof half, sizeof half);
        return dtype == BM_BF16 ? bm_from_bf16(half) : bm_from_f16(half);
    }
}

static inline void store(void *to, size_t index, bm_dtype dtype, float value) {
    uint8_t *bytes = to;
    if (dtype == BM_F32) {
        memcpy(bytes + index * sizeof value, &value, sizeof value);
    } else if (dtype == BM_BF16 || dtype == BM_F16) {
        uint16_t half = dtype == BM_BF16 ? bm_to_bf16(value) : bm_to_f16(value);
        memcpy(bytes + index * sizeof half, &half, sizeof half);
    } else {
        bytes[index] = dtype == BM_F8_E4M3 ? bm_to_e4m3(value) : bm_to_e8m0(value);
    }
}

#define CONVERSIONS(name, dtype)                                           \
    static float widen_##name(const void *from, float *to, size_t count) { \
        float peak = 0;                                                    \
        for (size_t i = 0; i < count; i++) {                               \
            to[i] = load(from, i, dtype);                                  \
            peak = bm_raise_peak(peak, to[i]);                             \
        }                                                                  \
        return peak;                                                       \
    }                                                                      \
    static void narrow_##name(const float *from, void *to, size_t count) { \
        for (size_t i = 0; i < count; i++)                                 \
            store(to, i, dtype, from[i]);                                  \
    }                                                                      \
    static float round_to_##name(float *values, size_t count) {            \
        float peak = 0;                                                    \
        for (size_t i = 0; i < count; i++) {                               \
            values[i] = bm_round_to(values[i], dtype);                     \
            peak = bm_raise_peak(peak, values[i]);                         \
        }                                                                  \
        return peak;                                                       \
    }

CONVERSIONS(bf16, BM_BF16)
CONVERSIONS(f16, BM_F16)
CONVERSIONS(f32, BM_F32)
CONVERSIONS(e4m3, BM_F8_E4M3)
CONVERSIONS(e8m0, BM_F8_E8M0)

static inline float ranges(const void *values, bm_dtype type, size_t groups, size_t size, float *lows, float *highs) {
    float peak = 0;
    for (size_t g = 0, i = 0; g < groups; g++) {
        float low = INFINITY, high = -INFINITY;
        for (const size_t end = i + size; i < end; i++) {
            const float value = load(values, i, type);
            low = bm_lesser(value, low);
            high = bm_greater(value, high);
            peak = bm_raise_peak(peak, value);
        }
        lows[g] = low + 0.0f;
        highs[g] = high + 0.0f;
    }
    return peak;
}

#define RANGES(name, type)                                                                                  \
    static float ranges_##name(const void *values, size_t groups, size_t size, float *lows, float *highs) { \
        return ranges(values, type, groups, size, lows, highs);                                             \
    }

RANGES(bf16, BM_BF16)
RANGES(f16, BM_F16)
RANGES(f32, BM_F32)

static void encode_integers(const bm_coding *coding, bm_weights weights, uint8_t *codes) {
    const bm_coding c = *coding;
    for (size_t g = 0, i = 0; g < c.groups; g++) {
        float bias = c.biases ? c.biases[g] : 0, zero = c.zero_points ? c.zero_points[g] : c.middle;
        for (const size_t end = i + c.size; i < end; i++) {
            float steps = bm_round_to((load(weights.data, i, weights.type) - bias) / c.scales[g], c.working_type);
            float code = c.zero_point_first ? bm_rint(bm_round_to(steps + (zero - c.middle), c.working_type)) + c.middle
                                            : bm_rint(steps) + zero;
            codes[i] = (uint8_t)bm_clamp(code, c.bottom, c.top);
        }
    }
}

static inline void encode_floats(const bm_coding c, bm_weights weights, uint8_t *codes, uint8_t (*nearest)(float)) {
    for (size_t g = 0, i = 0; g < c.groups; g++)
        for (const size_t end = i + c.size; i < end; i++)
            codes[i] = nearest(bm_round_to(load(weights.data, i, weights.type) / c.scales[g], c.working_type));
}

static void encode_e2m1(const bm_coding *coding, bm_weights weights, uint8_t *codes) {
    encode_floats(*coding, weights, codes, bm_to_e2m1);
}

static void encode_table(const bm_coding *coding, bm_weights weights, uint8_t *codes) {
    encode_floats(*coding, weights, codes, bm_to_table);
}

static void encode_e4m3(const bm_coding *coding, bm_weights weights, uint8_t *codes) {
    encode_floats(*coding, weights, codes, bm_to_e4m3);
}

static float decode_integers(const bm_coding *c, const uint8_t *codes, float *values) {
    float peak = 0;
    for (size_t g = 0; g < c->groups; g++, values += c->size, codes += c->size) {
        float bias = c->biases ? c->biases[g] : 0, zero = c->zero_points ? c->zero_points[g] : c->middle;
        for (size_t i = 0; i < c->size; i++) {
            values[i] = ((float)codes[i] - zero) * c->scales[g] + bias;
            peak = bm_raise_peak(peak, values[i]);
        }
    }
    return peak;
}

static inline float decode_floats(const bm_coding *c, const uint8_t *codes, float *values, float (*number)(uint8_t)) {
    float peak = 0;
    for (size_t g = 0; g < c->groups; g++, values += c->size, codes += c->size) {
        for (size_t i = 0; i < c->size; i++) {
            values[i] = number(codes[i]) * c->scales[g];
            peak = bm_raise_peak(peak, values[i]);
        }
    }
    return peak;
}

static float decode_e2m1(const bm_coding *coding, const uint8_t *codes, float *values) {
    return decode_floats(coding, codes, values, bm_from_e2m1);
}

static float decode_table(const bm_coding *coding, const uint8_t *codes, float *values) {
    return decode_floats(coding, codes, values, bm_from_table);
}

static float decode_e4m3(const bm_coding *coding, const uint8_t *codes, float *values) {
    return decode_floats(coding, codes, values, bm_from_e4m3);
}

static float e4m3_peak(const bm_coding *c, const uint8_t *codes) {
    float peak = 0;
    for (size_t g = 0; g < c->groups; g++, codes += c->size)
        for (size_t i = 0; i < c->size; i++)
            peak = bm_raise_peak(peak, bm_from_e4m3(codes[i]) * c->scales[g]);
    return peak;
}

static void pack(const uint8_t *codes, size_t count, int bits, uint8_t *stream) {
    uint32_t pending = 0;
    int held = 0;
    for (size_t i = 0; i < count; i++) {
        pending |= (uint32_t)codes[i] << held;
        held += bits;
        if (held >= 8) {
            *stream++ = (uint8_t)pending;
            pending >>= 8;
            held -= 8;
        }
    }
    if (held)
        *stream = (uint8_t)pending;
}

static void unpack(const uint8_t *stream, size_t count, int bits, uint8_t *codes) {
    uint32_t pending = 0;
    int held = 0;
    for (size_t i = 0; i < count; i++) {
        if (held < bits) {
            pending |= (uint32_t)*stream++ << held;
            held += 8;
        }
        codes[i] = (uint8_t)(pending & ((1u << bits) - 1));
        pending >>= bits;
        held -= bits;
    }
}

static void pack_eight_rows(const uint8_t *codes, size_t cols, uint32_t *words) {
    for (size_t col = 0; col < cols; col++) {
        uint32_t word = 0;
        for (size_t row = 0; row < 8; row++)
            word |= (uint32_t)codes[row * cols + col] << bm_interleaved_shift(row);
        words[col] = word;
    }
}

static void unpack_eight_rows(const uint32_t *words, size_t cols, uint8_t *codes) {
    for (size_t row = 0; row < 8; row++)
        for (size_t col = 0; col < cols; col++)
            codes[row * cols + col] = words[col] >> bm_interleaved_shift(row) & 15;
}

static void transpose_words(const void *from, size_t from_stride, void *to, size_t to_stride, size_t rows,
                            size_t cols) {
    enum { BAND = 16, WORD = 4 }; /* a band of rows fills one cache line of each column */
    for (size_t first = 0; first < rows; first += BAND)
        for (size_t col = 0; col < cols; col++)
            for (size_t row = first; row < rows && row < first + BAND; row++)
                memcpy((char *)to + (col * to_stride + row) * WORD,
                       (const char *)from + (row * from_stride + col) * WORD, WORD);
}

const bm_kernels BM_PORTABLE = {
    .name = "scalar",
    .widen = {widen_bf16, widen_f16, widen_f32, widen_e4m3, widen_e8m0},
    .narrow = {narrow_bf16, narrow_f16, narrow_f32, narrow_e4m3, narrow_e8m0},
    .round_to = {round_to_bf16, round_to_f16, round_to_f32, round_to_e4m3, round_to_e8m0},
    .ranges = {ranges_bf16, ranges_f16, ranges_f32},
    .encode = {encode_integers, encode_e2m1, encode_table, encode_e4m3},
    .decode = {decode_integers, decode_e2m1, decode_table, decode_e4m3},
    .e4m3_peak = e4m3_peak,
    .errors = {bm_integer_errors, bm_e2m1_errors, bm_table_errors},
    .moments = {bm_integer_moments, bm_e2m1_moments, bm_table_moments},
    .losses = {bm_integer_losses, bm_e2m1_losses, bm_table_losses},
    .sweep = {bm_integer_sweep, bm_e2m1_sweep, bm_table_sweep},
    .pack = pack,
    .unpack = unpack,
    .pack_eight_rows = pack_eight_rows,
    .unpack_eight_rows = unpack_eight_rows,
    .transpose_words = transpose_words,
    .dot = dot_loop,
    .largest = largest_loop,
    .peak = peak_loop,
    .scale = scale_loop,
    .accumulate = accumulate_loop,
    .accumulate_squares = accumulate_squares_loop,
    .exponentiate = exponentiate_loop,
    .gate = gate_loop,
    .apply_glu = apply_glu_loop,
    .glu_backward = glu_backward_loop,
    .delta_rule = delta_rule_loop,
};
