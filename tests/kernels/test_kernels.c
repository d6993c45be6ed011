/* Holds every kernel of a level against its portable definition: `test_kernels LEVEL`. For `scalar`, holds the number
 * types against their meaning instead. Needs only libc, so that it can be cross-compiled. */
#include "inputs.h"

#include "base/sizes.h"
#include "kernels/levels.h"

#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 800, MOST = 4096, MARGIN = 64, SENTINEL = 0xA5, SKIPPED = 77 };

/* One call of one kernel. Outputs start off any vector's alignment, among sentinels. */
typedef struct call {
    const bm_kernels *kernels;
    dice dice;
    flavour flavour;
    int variant; /* a type, an element or a width */
    float values[MOST], scales[MOST], zero_points[MOST], biases[MOST];
    uint8_t bytes[4 * MOST];
    float float_room[2 * MOST + 2 * MARGIN], *floats, result;
    uint32_t word_room[2 * MOST + 2 * MARGIN], *words;
    void *exact; /* an input, in memory that ends where it does, for a sanitizer to watch */
} call;

static const void *exactly(call *c, const void *input, size_t bytes) {
    c->exact = calloc(bytes ? bytes : 1, 1);
    if (!c->exact)
        abort();
    return memcpy(c->exact, input, bytes);
}

static size_t roll_count(call *c) {
    return roll_below(&c->dice, 4) ? roll_below(&c->dice, 700) : roll_below(&c->dice, 40);
}

static const float *roll_input(call *c, size_t count) {
    roll_values(&c->dice, c->flavour, c->values, count);
    return exactly(c, c->values, count * sizeof(float));
}

/* With infinities and NaN too. */
static const float *roll_any_input(call *c, size_t count) {
    static const uint32_t SPECIALS[] = {0x7F800000, 0xFF800000, 0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF, 0x477FF000};
    roll_values(&c->dice, c->flavour, c->values, count);
    for (size_t i = 0; c->flavour == ANY_FINITE && i < count; i += 7)
        c->values[i] = bm_float_of(SPECIALS[roll_below(&c->dice, BM_COUNT(SPECIALS))]);
    return exactly(c, c->values, count * sizeof(float));
}

static void widen(call *c) {
    static const size_t SIZES[BM_KERNEL_DTYPES] = {2, 2, 4, 1, 1};
    size_t count = roll_count(c), bytes = count * SIZES[c->variant];
    roll_values(&c->dice, c->flavour, c->values, count);
    BM_PORTABLE.narrow[c->variant](c->values, c->bytes + 1, count);
    if (c->flavour == ANY_FINITE)
        roll_codes(&c->dice, 8, c->bytes + 1, bytes);
    c->result = c->kernels->widen[c->variant]((const char *)exactly(c, c->bytes, bytes + 1) + 1, c->floats, count);
}

static void narrow(call *c) {
    size_t count = roll_count(c);
    c->kernels->narrow[c->variant](roll_any_input(c, count), (char *)c->words + 1, count);
    BM_PORTABLE.widen[c->variant]((char *)c->words + 1, c->floats, count);
    for (size_t i = 0; c->variant <= BM_F16 && i < count; i++)
        if (isnan(c->floats[i])) /* its payload may differ */
            memset((char *)c->words + 1 + 2 * i, 0, 2);
}

static void round_to(call *c) {
    size_t count = roll_count(c);
    memcpy(c->floats, roll_any_input(c, count), count * sizeof(float));
    c->result = c->kernels->round_to[c->variant](c->floats, count);
}

/* Powers of two keep ties ties. */
static void roll_scales(call *c, size_t count, int bits) {
    for (size_t i = 0; i < count; i++) {
        float power = ldexpf(roll_below(&c->dice, 2) ? 1 : -1, 3 - (int)roll_below(&c->dice, 12));
        bool round = c->flavour == TIES || c->flavour == NEAR_TIES;
        c->scales[i] = c->flavour == SUBNORMALS ? power * 0x1p-119f
                       : round                  ? power
                                                : power * (1.5f + roll_uniform(&c->dice) / 2);
        c->scales[i] *= c->variant == BM_TABLE && c->flavour != SUBNORMALS ? 0x1p-4f : 1; /* its levels reach 127 */
        c->zero_points[i] = (float)roll_below(&c->dice, 1u << bits);
        c->biases[i] = c->scales[i] * (float)roll_below(&c->dice, 9) * -0.5f;
    }
}

static bm_coding roll_coding(call *c, int *bits) {
    static const size_t SIZES[] = {16, 16, 32, 32, 64, 128, 192, 48, 1, 7, 24, 100};
    *bits = c->variant == BM_E2M1 || c->variant == BM_TABLE ? 4
            : c->variant == BM_E4M3                         ? 8
                                                            : 2 + (int)roll_below(&c->dice, 7);
    bm_coding coding = {.scales = c->scales, .middle = (float)(1 << (*bits - 1)), .top = (float)((1 << *bits) - 1)};
    coding.size = SIZES[roll_below(&c->dice, BM_COUNT(SIZES))];
    coding.groups = roll_below(&c->dice, (uint32_t)bm_min(40, MOST / (int64_t)coding.size));
    coding.zero_points = roll_below(&c->dice, 2) ? c->zero_points : NULL;
    coding.biases = roll_below(&c->dice, 2) ? c->biases : NULL;
    coding.working_type = (bm_dtype)roll_below(&c->dice, 3);
    coding.bottom = (float)roll_below(&c->dice, 2);
    coding.zero_point_first = roll_below(&c->dice, 2);
    roll_scales(c, coding.groups, *bits);
    return coding;
}

/* The first `count` of `values` in a weight type, made finite unless `any`. */
static bm_weights stored_as(call *c, bm_dtype type, size_t count, bool any) {
    const size_t bytes = count * (type == BM_F32 ? 4 : 2);
    for (size_t i = 0; !any && i < count; i++)
        c->values[i] = isfinite(bm_round_to(c->values[i], type)) ? c->values[i] : 1;
    BM_PORTABLE.narrow[type](c->values, c->bytes, count);
    return (bm_weights){exactly(c, c->bytes, bytes), type, BM_PORTABLE.widen[type](c->bytes, c->values, count)};
}

static void ranges(call *c) {
    int bits;
    const bm_coding shape = roll_coding(c, &bits);
    const size_t count = shape.groups * shape.size;
    roll_values(&c->dice, c->flavour, c->values, count);
    for (size_t g = 0; c->flavour == ONE_SIGNED && g < shape.groups; g++) /* some negative, and some mixed */
        for (size_t i = 0, negatives = shape.size * roll_below(&c->dice, 3) / 2; i < negatives; i++)
            c->values[g * shape.size + i] *= -1;
    if (count && c->variant != BM_F32 && !roll_below(&c->dice, 8))
        c->values[roll_below(&c->dice, (uint32_t)count)] = copysignf(NAN, roll_uniform(&c->dice));
    const bm_weights weights = stored_as(c, (bm_dtype)c->variant, count, true);
    c->result = c->kernels->ranges[c->variant](weights.data, shape.groups, shape.size, c->floats, c->floats + MOST);
    for (size_t g = 0; isnan(c->result) && g < shape.groups; g++)
        c->floats[g] = c->floats[MOST + g] = 0;
}

/* Weights whose quotients, by any scales, fall on or just beside a tie between codes or in the working type. */
static void roll_hard_quotients(call *c, const bm_coding *coding) {
    for (size_t g = 0, i = 0; g < coding->groups; g++) {
        for (; i < (g + 1) * coding->size; i++) {
            float steps = (float)((int)roll_below(&c->dice, 81) - 40) / (roll_below(&c->dice, 2) ? 2 : 4);
            if (coding->working_type != BM_F32)
                steps =
                    bm_float_of(bm_bits_of(steps + 0x1p-30f) +
                                (roll_below(&c->dice, 3) - 1) * (coding->working_type == BM_BF16 ? 0x8000 : 0x1000));
            float weight = steps * c->scales[g] + (coding->biases ? c->biases[g] : 0);
            c->values[i] = weight == 0 ? weight : bm_float_of(bm_bits_of(weight) + roll_below(&c->dice, 3) - 1);
        }
    }
}

/* Half the calls are as plain rounding makes them, with scales that let the vector kernels multiply. */
static void encode(call *c) {
    int bits;
    bm_coding coding = roll_coding(c, &bits);
    const bool usual = roll_below(&c->dice, 2);
    if (usual) {
        coding.working_type = c->variant == BM_INTEGER ? coding.working_type : BM_F32;
        coding.biases = coding.working_type == BM_F32 ? coding.biases : NULL;
        coding.zero_point_first &= coding.working_type != BM_F32;
        coding.zero_points = coding.biases ? NULL : coding.zero_points;
        coding.middle = coding.biases ? 0 : coding.middle;
        for (size_t g = 0; g < coding.groups; g++)
            c->scales[g] = (c->variant == BM_INTEGER ? c->scales[g] : fabsf(c->scales[g])) / 16;
    }
    roll_values(&c->dice, c->flavour, c->values, coding.groups * coding.size);
    if (c->flavour == BELL || c->flavour == ONE_SIGNED)
        roll_hard_quotients(c, &coding);
    for (size_t g = 0; usual && c->flavour == SUBNORMALS && g < coding.groups; g++)
        c->scales[g] *= 0x1p119f;
    bm_weights weights = stored_as(c, (bm_dtype)roll_below(&c->dice, 3), coding.groups * coding.size, false);
    weights.peak = roll_below(&c->dice, 8) ? weights.peak : INFINITY;
    c->kernels->encode[c->variant](&coding, weights, (uint8_t *)c->words + 1);
}

static const uint8_t *roll_code_input(call *c, int bits, size_t count) {
    roll_codes(&c->dice, bits, c->bytes, count);
    return exactly(c, c->bytes, count);
}

static const uint8_t *roll_coded(call *c, bm_coding *coding) {
    int bits;
    *coding = roll_coding(c, &bits);
    size_t count = coding->groups * coding->size;
    roll_codes(&c->dice, bits, c->bytes, count);
    for (size_t i = 0; c->variant == BM_E4M3 && c->flavour != ANY_FINITE && i < count; i++)
        c->bytes[i] -= (c->bytes[i] & 0x7F) == 0x7F; /* or the peak would always be NaN */
    return exactly(c, c->bytes, count);
}

static void decode(call *c) {
    bm_coding coding;
    const uint8_t *codes = roll_coded(c, &coding);
    c->result = c->kernels->decode[c->variant](&coding, codes, c->floats);
}

static void e4m3_peak(call *c) {
    bm_coding coding;
    const uint8_t *codes = roll_coded(c, &coding);
    c->result = c->kernels->e4m3_peak(&coding, codes);
}

static bm_trials roll_trials(call *c) {
    static float weights[MOST / BM_PANEL_ROWS];
    int bits = 2 + (int)roll_below(&c->dice, 7);
    bm_trials trials = {.weights = weights, .scales = c->scales, .zero_points = c->zero_points, .biases = c->biases};
    /* Mostly short, for speed; but whole sweeps are what the library runs. */
    const uint32_t longest = roll_below(&c->dice, 4) ? 40 : BM_SWEEP_COLUMNS;
    trials.size = roll_below(&c->dice, 8) ? 1 + roll_below(&c->dice, longest) : BM_SWEEP_COLUMNS;
    trials.count = roll_below(&c->dice, 4);
    trials.bottom = (float)roll_below(&c->dice, 2);
    trials.top = (float)((1 << bits) - 1);
    trials.panel = roll_input(c, trials.size * BM_PANEL_ROWS);
    for (size_t i = 0; i < trials.size; i++)
        weights[i] = fabsf(roll_bell(&c->dice));
    roll_scales(c, trials.count * BM_PANEL_ROWS, bits);
    return trials;
}

static void errors(call *c) {
    bm_trials trials = roll_trials(c);
    c->kernels->errors[c->variant](&trials, c->floats);
}

static void losses(call *c) {
    bm_trials trials = roll_trials(c);
    c->kernels->losses[c->variant](&trials, c->floats);
}

static void moments(call *c) {
    bm_trials trials = roll_trials(c);
    float *f = c->floats;
    c->kernels->moments[c->variant](&trials, &(bm_moments){f, f + 100, f + 200, f + 300, f + 400});
}

static void sweep(call *c) {
    static float feedback[BM_SWEEP_COLUMNS * BM_SWEEP_COLUMNS];
    c->flavour = c->flavour == ANY_FINITE ? BELL : c->flavour; /* errors that are fed back must not overflow */
    bm_trials trials = roll_trials(c);
    roll_values(&c->dice, BELL, feedback, trials.size * trials.size);
    c->kernels->sweep[c->variant](&trials, feedback, c->floats, roll_below(&c->dice, 4) ? c->floats + 100 : NULL);
}

static void pack(call *c) {
    size_t count = roll_count(c);
    c->kernels->pack(roll_code_input(c, c->variant, count), count, c->variant, (uint8_t *)c->words + 1);
}

static void unpack(call *c) {
    size_t count = roll_count(c);
    const uint8_t *stream = roll_code_input(c, 8, (count * (size_t)c->variant + 7) / 8);
    c->kernels->unpack(stream, count, c->variant, (uint8_t *)c->words + 1);
}

static size_t roll_columns(call *c) {
    return roll_below(&c->dice, 2) ? 16 * roll_below(&c->dice, 12) : roll_below(&c->dice, 100);
}

static void pack_eight_rows(call *c) {
    size_t cols = roll_columns(c);
    c->kernels->pack_eight_rows(roll_code_input(c, 4, 8 * cols), cols, c->words);
}

static void unpack_eight_rows(call *c) {
    size_t cols = roll_columns(c);
    c->kernels->unpack_eight_rows((const void *)roll_code_input(c, 8, 4 * cols), cols, (uint8_t *)c->words + 1);
}

static void transpose_words(call *c) {
    size_t rows = 1 + roll_below(&c->dice, c->flavour == BELL ? 300 : 50),
           cols = 1 + roll_below(&c->dice, rows > 50 ? 11 : 50);
    size_t from_stride = cols + roll_below(&c->dice, 3), to_stride = rows + roll_below(&c->dice, 3);
    const uint8_t *from = roll_code_input(c, 8, 4 * ((rows - 1) * from_stride + cols));
    c->kernels->transpose_words(from, from_stride, c->words, to_stride, rows, cols);
}

/* ---- The loops of a forward pass. A second input is in `scales`, and the output starts as a copy of it. ---- */

static const float *roll_pair(call *c, int64_t *count) {
    *count = (int64_t)roll_count(c);
    roll_values(&c->dice, c->flavour, c->scales, (size_t)*count);
    memcpy(c->floats, c->scales, (size_t)*count * sizeof(float));
    return roll_input(c, (size_t)*count);
}

#define LOOP(name, statement)              \
    static void name(call *c) {            \
        int64_t n = 0;                     \
        const float *x = roll_pair(c, &n); \
        statement;                         \
    }

LOOP(dot, c->result = c->kernels->dot(x, c->scales, n))
LOOP(largest, c->result = c->kernels->largest(x, n))
LOOP(peak, c->result = c->kernels->peak(x, n))
LOOP(scale, c->kernels->scale(c->floats, x, roll_bell(&c->dice), n))
LOOP(accumulate, c->kernels->accumulate(c->floats, x, roll_bell(&c->dice), n))
LOOP(accumulate_squares, c->kernels->accumulate_squares(c->floats, x, n))
LOOP(exponentiate, c->result = c->kernels->exponentiate(c->floats, x, roll_bell(&c->dice), n))
LOOP(gate, c->kernels->gate(c->floats, c->floats, x, n))

/* The length chooses among the kinds, and the variant a limit. */
static bm_glu glu_of(const call *c, int64_t n) {
    return (bm_glu){c->variant ? 0.5f : INFINITY, 1.702f, 1, n % 3 == 1 ? 0.07f : 0, n % 3 == 2, n % 2 ? 0.25f : 0};
}

LOOP(apply_glu, c->kernels->apply_glu(c->floats, x, c->scales, glu_of(c, n), n))

LOOP(glu_backward, c->kernels->glu_backward(c->floats, c->floats, x, x, c->scales, glu_of(c, n), n))

static void delta_rule(call *c) {
    int64_t keys = 1 + roll_below(&c->dice, 40), values = 1 + roll_below(&c->dice, 90), state = keys * values;
    const float *x = roll_input(c, (size_t)(3 * keys + values));
    roll_values(&c->dice, c->flavour, c->floats, (size_t)state);
    bm_delta_token token = {x, x + keys, x + 3 * keys, x + 2 * keys, roll_uniform(&c->dice)};
    c->kernels->delta_rule(c->floats, keys, values, token, c->floats + state, c->floats + state + values);
}

#define KERNEL(name, first, count) \
    { #name, name, first, count, sizeof BM_PORTABLE.name }

static const struct kernel {
    const char *name;
    void (*run)(call *c);
    int first_variant, variants;
    size_t table_bytes;
} KERNELS[] = {
    KERNEL(widen, 0, BM_KERNEL_DTYPES),
    KERNEL(narrow, 0, BM_KERNEL_DTYPES),
    KERNEL(round_to, 0, BM_KERNEL_DTYPES),
    KERNEL(ranges, 0, BM_WEIGHT_DTYPES),
    KERNEL(encode, 0, BM_ELEMENT_COUNT),
    KERNEL(decode, 0, BM_ELEMENT_COUNT),
    KERNEL(e4m3_peak, BM_E4M3, 1),
    KERNEL(errors, 0, BM_TRIAL_ELEMENTS),
    KERNEL(moments, 0, BM_TRIAL_ELEMENTS),
    KERNEL(losses, 0, BM_TRIAL_ELEMENTS),
    KERNEL(sweep, 0, BM_TRIAL_ELEMENTS),
    KERNEL(pack, 1, 8),
    KERNEL(unpack, 1, 8),
    KERNEL(pack_eight_rows, 0, 1),
    KERNEL(unpack_eight_rows, 0, 1),
    KERNEL(transpose_words, 0, 1),
    KERNEL(dot, 0, 1),
    KERNEL(largest, 0, 1),
    KERNEL(peak, 0, 1),
    KERNEL(scale, 0, 1),
    KERNEL(accumulate, 0, 1),
    KERNEL(accumulate_squares, 0, 1),
    KERNEL(exponentiate, 0, 1),
    KERNEL(gate, 0, 1),
    KERNEL(apply_glu, 0, 2),
    KERNEL(glu_backward, 0, 2),
    KERNEL(delta_rule, 0, 1),
};

static void run(call *c, const bm_kernels *kernels, const struct kernel *kernel, int variant, int round) {
    c->kernels = kernels;
    c->dice = (dice){(uint64_t)round * 977 + (uint64_t)variant};
    c->flavour = (flavour)(round % FLAVOURS);
    c->variant = variant;
    c->result = 0;
    c->floats = (float *)memset(c->float_room, SENTINEL, sizeof c->float_room) + MARGIN + 1;
    c->words = (uint32_t *)memset(c->word_room, SENTINEL, sizeof c->word_room) + MARGIN + 1;
    kernel->run(c);
    free(c->exact);
}

static bool same(float a, float b) {
    return bm_bits_of(a) == bm_bits_of(b) || (isnan(a) && isnan(b));
}

static bool agree(const call *a, const call *b) {
    bool all = same(a->result, b->result) && memcmp(a->word_room, b->word_room, sizeof a->word_room) == 0;
    if (memcmp((const void *)a->float_room, (const void *)b->float_room, sizeof a->float_room) != 0)
        for (size_t i = 0; i < BM_COUNT(a->float_room); i++)
            all = all && same(a->float_room[i], b->float_room[i]);
    return all;
}

/* A target of some megabytes, in whole cache lines, takes another path than the small ones above. */
static int check_large_transposition(const bm_kernels *kernels) {
    enum { ROWS = 43, COLS = 603, STRIDE = 1024 };
    static uint32_t from[ROWS * COLS];
    static _Alignas(64) uint32_t to[COLS * STRIDE];
    for (uint32_t i = 0; i < ROWS * COLS; i++)
        from[i] = i + 1;
    kernels->transpose_words(from, COLS, to, STRIDE, ROWS, COLS);
    for (size_t i = 0; i < BM_COUNT(to); i++)
        if (to[i] != (i % STRIDE < ROWS ? from[i % STRIDE * COLS + i / STRIDE] : 0))
            return printf("a large transposition differs at word %zu\n", i) > 0;
    return 0;
}

static int compare_level(const bm_kernels *kernels) {
    static call expected, found;
    int failures = check_large_transposition(kernels);
    size_t covered = sizeof kernels->name;
    for (const struct kernel *k = KERNELS; k < KERNELS + BM_COUNT(KERNELS); k++) {
        covered += k->table_bytes;
        for (int variant = k->first_variant; variant < k->first_variant + k->variants; variant++) {
            for (int round = 0; round < ROUNDS; round++) {
                run(&expected, &BM_PORTABLE, k, variant, round);
                run(&found, kernels, k, variant, round);
                if (!agree(&expected, &found)) {
                    failures += printf("%s[%d] differs in round %d\n", k->name, variant, round) > 0;
                    break;
                }
            }
        }
    }
    if (covered != sizeof *kernels)
        failures += printf("bm_kernels has an entry that this test lacks\n") > 0;
    return failures;
}

static float from_f16(unsigned code) {
    return bm_from_f16((uint16_t)code);
}

static float from_e4m3(unsigned code) {
    return bm_from_e4m3((uint8_t)code);
}

static float from_e2m1(unsigned code) {
    return bm_from_e2m1((uint8_t)code);
}

static float from_bf16(unsigned code) {
    return bm_from_bf16((uint16_t)code);
}

static unsigned to_code(float (*from)(unsigned), float value) {
    return from == from_bf16   ? bm_to_bf16(value)
           : from == from_f16  ? bm_to_f16(value)
           : from == from_e4m3 ? bm_to_e4m3(value)
                               : bm_to_e2m1(value);
}

/* Every finite code has the value that its fields spell, and takes all numbers up to halfway; ties go to the even. */
static int check_number_types(void) {
    static const struct {
        const char *name;
        float (*from)(unsigned code);
        int mantissa_bits, bias;
        unsigned largest, beyond, sign;
    } TYPES[] = {{"BF16", from_bf16, 7, 127, 0x7F7F, 0x7F80, 0x8000},
                 {"F16", from_f16, 10, 15, 0x7BFF, 0x7C00, 0x8000},
                 {"E4M3", from_e4m3, 3, 7, 0x7E, 0x7E, 0x80},
                 {"E2M1", from_e2m1, 1, 1, 7, 7, 8}};
    int failures = 0;
    for (size_t t = 0; t < BM_COUNT(TYPES); t++) {
        float (*from)(unsigned) = TYPES[t].from;
        for (unsigned code = 0, one = 1u << TYPES[t].mantissa_bits; code <= TYPES[t].largest; code++) {
            float place = ldexpf(1, (int)bm_max(code / one, 1) - TYPES[t].bias - TYPES[t].mantissa_bits);
            float value = (float)(code < one ? code : one + code % one) * place, tie = value + place / 2;
            unsigned next = code < TYPES[t].largest ? code + 1 : TYPES[t].beyond;
            if (from(code) != value || from(code | TYPES[t].sign) != -value || to_code(from, value) != code ||
                to_code(from, nextafterf(tie, 0)) != code || to_code(from, nextafterf(tie, INFINITY)) != next ||
                to_code(from, -tie) != ((code % 2 ? next : code) | TYPES[t].sign))
                failures += printf("%s is wrong at code %#x\n", TYPES[t].name, code) > 0;
        }
    }
    return failures;
}

/* vector/multiplying.h finds x / y by way of 1 / y. Before its last rounding it is within 2^-22 of a last place of the
 * truth, so it could round wrongly only that near a tie. With whole x and y of 24 bits, and a tie written as an odd m
 * over 2^p, that is where |x 2^p - m y| <= 8. This tries every such pair; exponents make no difference. */
static int check_division(void) {
    long tried = 0, wrong = 0;
    for (uint32_t y = (1 << 23) + 1; y < 1 << 24; y++) {
        const int twos = __builtin_ctz(y);
        const float scale = (float)y, inverse = 1 / scale;
        uint32_t undo = y >> twos; /* becomes the inverse of y's odd part, modulo 2^32 */
        for (int i = 0; i < 4; i++)
            undo *= 2 - (y >> twos) * undo;
        for (int p = 24; p <= 25 && twos <= 3; p++) {
            const uint32_t modulus = 1u << (p - twos);
            for (int k = -(8 >> twos) | 1; k <= 8 >> twos; k += 2) {
                for (uint32_t m = (uint32_t)k * undo & (modulus - 1); m < 1 << 25; m += modulus) {
                    const uint64_t whole = ((uint64_t)m * y + 8) >> p;
                    if (m < 1 << 24 || whole >> 23 != 1)
                        continue;
                    const float x = (float)whole, estimate = x * inverse;
                    wrong += fmaf(fmaf(-estimate, scale, x), inverse, estimate) != x / scale;
                    tried++;
                }
            }
        }
    }
    printf("division: %ld of %ld quotients are wrong\n", wrong, tried);
    return wrong || !tried;
}

void add_emulated_avx512(bm_kernels *kernels);

static bool select_level(const char *level, bm_kernels *kernels) {
#ifdef HAS_EMULATED_AVX512
    if (strcmp(level, "avx512-emulated") == 0 && bm_kernels_select("avx2", kernels)) {
        add_emulated_avx512(kernels);
        return true;
    }
#endif
    return bm_kernels_select(level, kernels);
}

int main(int argc, char **argv) {
    bm_kernels kernels;
    if (argc != 2) {
        printf("usage: test_kernels division|scalar|avx2|avx512|avx512-emulated|neon\n");
        return 2;
    }
    if (strcmp(argv[1], "division") == 0)
        return check_division();
    if (!select_level(argv[1], &kernels)) {
        printf("%s: skipped, as this CPU or build lacks it\n", argv[1]);
        return SKIPPED;
    }
    int failures = strcmp(argv[1], "scalar") == 0 ? check_number_types() : compare_level(&kernels);
    printf("%s: %s\n", argv[1], failures ? "FAILED" : "passed");
    return failures != 0;
}
