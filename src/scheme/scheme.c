#include "scheme/scheme.h"

#include "base/sizes.h"
#include "base/text.h"
#include "scheme/presets.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#define IN_BLOCKS(KIND, BITS, GROUP, SUPER_GROUP, SCALE_BITS) \
    { KIND, BITS, GROUP, .block_rows = 1, .super_group = (SUPER_GROUP), .scale_bits = (SCALE_BITS), .in_blocks = true }

static const struct {
    const char *name;
    bm_scheme scheme;
    int32_t block_id; /* of the GGUF type with these values, or 0 */
} FIXED[] = {
    {"keep", {.kind = BM_KEEP}, 0},
    {"bf16", {.kind = BM_PLAIN, .bits = 16, .block_rows = 1, .dtype = BM_BF16}, 0},
    {"f16", {.kind = BM_PLAIN, .bits = 16, .block_rows = 1, .dtype = BM_F16}, 0},
    {"f32", {.kind = BM_PLAIN, .bits = 32, .block_rows = 1, .dtype = BM_F32}, 0},
    {"nvfp4", {.kind = BM_NVFP4, .bits = 4, .group = 16, .block_rows = 1}, BM_GGUF_NVFP4},
    {"nvfp4-a4", {.kind = BM_NVFP4, .bits = 4, .group = 16, .block_rows = 1, .activations = BM_ACTIVATIONS_STATIC}, 0},
    {"mxfp4", {.kind = BM_MXFP4, .bits = 4, .group = 32, .block_rows = 1}, BM_GGUF_MXFP4},
    {"mxfp8", {.kind = BM_MXFP8, .bits = 8, .group = 32, .block_rows = 1}, 0},
    {"fp8", {.kind = BM_FP8, .bits = 8, .activations = BM_ACTIVATIONS_STATIC}, 0},
    {"fp8-channel", {.kind = BM_FP8, .bits = 8, .block_rows = 1, .activations = BM_ACTIVATIONS_DYNAMIC}, 0},
    {"fp8-block",
     {.kind = BM_FP8, .bits = 8, .group = 128, .block_rows = 128, .activations = BM_ACTIVATIONS_DYNAMIC},
     0},
    {"q4_0", IN_BLOCKS(BM_INT, 4, 32, 0, 0), BM_Q4_0},
    {"q4_1", IN_BLOCKS(BM_AFFINE, 4, 32, 0, 0), BM_Q4_1},
    {"q5_0", IN_BLOCKS(BM_INT, 5, 32, 0, 0), BM_Q5_0},
    {"q5_1", IN_BLOCKS(BM_AFFINE, 5, 32, 0, 0), BM_Q5_1},
    {"q8_0", IN_BLOCKS(BM_INT, 8, 32, 0, 0), BM_Q8_0},
    {"q2_k", IN_BLOCKS(BM_AFFINE, 2, 16, 256, 4), BM_Q2_K},
    {"q3_k", IN_BLOCKS(BM_INT, 3, 16, 256, 6), BM_Q3_K},
    {"q4_k", IN_BLOCKS(BM_AFFINE, 4, 32, 256, 6), BM_Q4_K},
    {"q5_k", IN_BLOCKS(BM_AFFINE, 5, 32, 256, 6), BM_Q5_K},
    {"q6_k", IN_BLOCKS(BM_INT, 6, 16, 256, 8), BM_Q6_K},
    {"iq4_nl", IN_BLOCKS(BM_NONLINEAR, 4, 32, 0, 0), BM_IQ4_NL},
    {"iq4_xs", IN_BLOCKS(BM_NONLINEAR, 4, 32, 256, 6), BM_IQ4_XS},
};

static const char *const INTEGER_KINDS[BM_KIND_COUNT] = {[BM_INT] = "int", [BM_UINT] = "uint", [BM_AFFINE] = "affine"};
static const char *const ACTIVATIONS[] = {"a16", "dynamic", "static"};

bm_scheme bm_scheme_plain(bm_dtype dtype) {
    return (bm_scheme){.kind = BM_PLAIN, .bits = bm_dtype_bits(dtype), .block_rows = 1, .dtype = dtype};
}

bm_scheme bm_scheme_integer(bm_kind kind, int bits, int group) {
    return (bm_scheme){.kind = kind, .bits = bits, .group = group, .block_rows = 1};
}

const bm_block_type *bm_block_type_of(bm_scheme scheme) {
    for (size_t i = 0; i < BM_COUNT(FIXED); i++)
        if (FIXED[i].block_id && bm_scheme_same_values(scheme, FIXED[i].scheme))
            return bm_block_type_by_id(FIXED[i].block_id);
    return NULL;
}

bm_scheme bm_block_scheme(const bm_block_type *type) {
    for (size_t i = 0; i < BM_COUNT(FIXED); i++)
        if (FIXED[i].block_id == type->id)
            return FIXED[i].scheme;
    return (bm_scheme){0};
}

bm_scheme bm_scheme_without_blocks(bm_scheme scheme) {
    return scheme.in_blocks ? bm_scheme_integer(bm_scheme_is_integer(scheme) ? scheme.kind : BM_INT, scheme.bits,
                                                (int)bm_max(scheme.group, 32))
                            : scheme;
}

/* Takes `label` and a number from 1 to `most` off the front of `*at`. */
static bool take_number(const char **at, const char *label, int32_t most, int32_t *number) {
    if (!bm_starts_with(*at, label) || !isdigit((unsigned char)(*at)[strlen(label)]))
        return false;
    char *end = NULL;
    long value = strtol(*at + strlen(label), &end, 10);
    *at = end;
    *number = (int32_t)bm_min(value, most);
    return value >= 1 && value <= most;
}

static bool parse_grouping(const char *at, bm_scheme *scheme) {
    scheme->block_rows = strcmp(at, "-tensor") != 0;
    return !scheme->block_rows || strcmp(at, "-channel") == 0 ||
           (take_number(&at, "-g", BM_LARGEST_GROUP, &scheme->group) && !*at);
}

static bool parse_stem(const char *stem, bm_scheme *scheme) {
    for (size_t i = 0; i < BM_COUNT(FIXED); i++) {
        if (bm_equal(stem, FIXED[i].name)) {
            *scheme = FIXED[i].scheme;
            return true;
        }
    }
    for (int kind = BM_INT; kind <= BM_AFFINE; kind++) {
        const char *at = stem;
        *scheme = (bm_scheme){.kind = (bm_kind)kind};
        if (take_number(&at, INTEGER_KINDS[kind], 8, &scheme->bits))
            return scheme->bits >= 2 && parse_grouping(at, scheme);
    }
    *scheme = bm_scheme_named("fp8-block");
    return take_number(&stem, "fp8-block", BM_LARGEST_GROUP, &scheme->block_rows) &&
           take_number(&stem, "x", BM_LARGEST_GROUP, &scheme->group) && !*stem;
}

static bool parse_suffix(const char *suffix, bm_scheme *scheme) {
    if (!bm_scheme_is_quantized(*scheme) || (scheme->in_blocks && !bm_equal(suffix, "decoded")))
        return false;
    for (size_t i = 0; i < BM_COUNT(ACTIVATIONS); i++) {
        if (bm_equal(suffix, ACTIVATIONS[i])) {
            scheme->activations = (bm_activations)i;
            return true;
        }
    }
    scheme->f32_scales |= bm_equal(suffix, "f32");
    scheme->decoded |= bm_equal(suffix, "decoded");
    return bm_equal(suffix, "f32") || bm_equal(suffix, "decoded");
}

bool bm_scheme_parse(const char *text, bm_scheme *scheme, bm_error *err) {
    const char *preset = NULL;
    if (!bm_compressor_preset(text, &preset, err))
        return false;
    text = preset ? preset : text;
    bm_scheme_text lower = {{0}};
    bool ok = strlen(text) < sizeof lower.text;
    for (size_t i = 0; ok && text[i]; i++)
        lower.text[i] = (char)tolower((unsigned char)text[i]);
    char *rest = NULL;
    const char *stem = strtok_r(lower.text, ":", &rest);
    const bm_block_type *type = ok && stem ? bm_block_type_named(stem) : NULL;
    if (type && !bm_scheme_is_quantized(bm_block_scheme(type)))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "bitmill does not write GGUF's %s; its smallest types are q2_k, q3_k and iq4_xs", type->name);
    ok = ok && stem && parse_stem(stem, scheme);
    for (const char *suffix; ok && (suffix = strtok_r(NULL, ":", &rest));)
        ok = parse_suffix(suffix, scheme);
    return ok || bm_fail(err, BITMILL_ERROR_USAGE,
                         "unknown scheme '%.100s'; write intB-gG, uintB-gG or affineB-gG (such as int4-g128, with B "
                         "from 2 to 8, or -channel for -gG), or one of nvfp4, nvfp4-a4, mxfp4, mxfp8, fp8, "
                         "fp8-channel, fp8-block, bf16, f16, f32, keep, a preset of llm-compressor such as W4A16, or a "
                         "GGUF type such as q4_k, iq4_xs or q8_0",
                         text);
}

bm_scheme bm_scheme_named(const char *name) {
    bm_scheme scheme = {0};
    bm_error ignored;
    return bm_scheme_parse(name, &scheme, &ignored) ? scheme : (bm_scheme){0};
}

/* Writes the name without suffixes, and gives the activations that this name implies. */
static bm_activations show_stem(bm_scheme scheme, bm_scheme_text *shown) {
    const size_t size = sizeof shown->text;
    size_t best = BM_COUNT(FIXED);
    for (size_t i = 0; i < BM_COUNT(FIXED); i++)
        if (bm_scheme_same_values(scheme, FIXED[i].scheme) && scheme.in_blocks == FIXED[i].scheme.in_blocks &&
            (best == BM_COUNT(FIXED) || scheme.activations == FIXED[i].scheme.activations))
            best = i;
    if (best < BM_COUNT(FIXED)) {
        snprintf(shown->text, size, "%s", FIXED[best].name);
        return FIXED[best].scheme.activations;
    }
    if (scheme.kind == BM_FP8) {
        snprintf(shown->text, size, "fp8-block%dx%d", scheme.block_rows, scheme.group);
        return BM_ACTIVATIONS_DYNAMIC;
    }
    const char *kind = INTEGER_KINDS[scheme.kind];
    if (!kind)
        snprintf(shown->text, size, "%s", scheme.kind == BM_PLAIN ? bm_dtype_long_name(scheme.dtype) : "unknown");
    else if (scheme.group)
        snprintf(shown->text, size, "%s%d-g%d", kind, scheme.bits, scheme.group);
    else
        snprintf(shown->text, size, "%s%d-%s", kind, scheme.bits, scheme.block_rows ? "channel" : "tensor");
    return BM_ACTIVATIONS_FLOAT;
}

bm_scheme_text bm_scheme_show(bm_scheme scheme) {
    bm_scheme_text shown;
    bool implied = show_stem(scheme, &shown) == scheme.activations;
    size_t used = strlen(shown.text);
    snprintf(shown.text + used, sizeof shown.text - used, "%s%s%s%s", implied ? "" : ":",
             implied ? "" : ACTIVATIONS[scheme.activations], scheme.f32_scales ? ":f32" : "",
             scheme.decoded ? ":decoded" : "");
    return shown;
}

bool bm_scheme_same_values(bm_scheme a, bm_scheme b) {
    return a.kind == b.kind && a.bits == b.bits && a.group == b.group && a.block_rows == b.block_rows &&
           a.super_group == b.super_group && a.scale_bits == b.scale_bits && (a.kind != BM_PLAIN || a.dtype == b.dtype);
}

bool bm_scheme_equal(bm_scheme a, bm_scheme b) {
    return bm_scheme_same_values(a, b) && a.activations == b.activations && a.f32_scales == b.f32_scales &&
           a.decoded == b.decoded && a.in_blocks == b.in_blocks;
}

double bm_scheme_width(bm_scheme scheme) {
    double shared_by = (double)scheme.group * scheme.block_rows;
    double overhead = shared_by > 0 ? bm_traits_of(scheme.kind)->group_bits / shared_by : 0;
    if (scheme.super_group)
        overhead = (1 + bm_scheme_has_biases(scheme)) * (scheme.scale_bits / shared_by + 16.0 / scheme.super_group);
    return scheme.kind == BM_KEEP ? 64 : scheme.bits + overhead;
}
