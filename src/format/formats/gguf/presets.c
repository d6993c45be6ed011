/* llama-quantize's presets: a base type, and wider ones for the matrices that suffer most. */
#include "format/formats/gguf/gguf.h"

#include "base/sizes.h"

typedef enum condition {
    NEVER,
    SOME_LAYERS, /* the first eighth, the last, and every third between */
    FIRST_TWO,
    FIRST_FOUR,
    FIRST_EIGHTH,
    FIRST_SIXTEENTH,
    FIRST_EIGHTH_WITH_DATA,
    FIRST_EIGHTH_WITHOUT_DATA,
    SHARED_KEYS, /* by four or more query heads */
    EIGHT_EXPERTS
} condition;

/* A scheme that is NULL stands for the base. */
typedef struct type_rule {
    condition when;
    const char *then, *otherwise;
} type_rule;

typedef struct type_mix {
    bm_preset preset;
    type_rule values, output, down;
} type_mix;

/* Of those with one base, the first is the usual one. */
static const type_mix MIXES[] = {
    {{"Q4_K_M", "q4_k", 15}, {SOME_LAYERS, "q6_k", NULL}, {EIGHT_EXPERTS, "q5_k", NULL}, {SOME_LAYERS, "q6_k", NULL}},
    {{"Q4_K_S", "q4_k", 14}, {FIRST_FOUR, "q5_k", NULL}, {EIGHT_EXPERTS, "q5_k", NULL}, {FIRST_EIGHTH, "q5_k", NULL}},
    {{"Q2_K", "q2_k", 10}, {SHARED_KEYS, "q4_k", "q3_k"}, {EIGHT_EXPERTS, "q5_k", "q3_k"}, {NEVER, NULL, "q3_k"}},
    {{"Q3_K_M", "q3_k", 12},
     {FIRST_TWO, "q5_k", "q4_k"},
     {EIGHT_EXPERTS, "q5_k", "q4_k"},
     {FIRST_SIXTEENTH, "q5_k", "q4_k"}},
    {{"Q3_K_S", "q3_k", 11}, .output = {EIGHT_EXPERTS, "q5_k", NULL}},
    {{"Q3_K_L", "q3_k", 13}, {NEVER, NULL, "q5_k"}, {EIGHT_EXPERTS, NULL, "q5_k"}, {NEVER, NULL, "q5_k"}},
    {{"Q5_K_M", "q5_k", 17}, {SOME_LAYERS, "q6_k", NULL}, .down = {SOME_LAYERS, "q6_k", NULL}},
    {.preset = {"Q5_K_S", "q5_k", 16}},
    {.preset = {"Q6_K", "q6_k", 18}},
    {.preset = {"Q8_0", "q8_0", 7}},
    {{"IQ4_NL", "iq4_nl", 25},
     {SHARED_KEYS, "q5_k", NULL},
     {EIGHT_EXPERTS, "q5_k", NULL},
     {FIRST_EIGHTH_WITHOUT_DATA, "q5_k", NULL}},
    {{"IQ4_XS", "iq4_xs", 30},
     {SHARED_KEYS, "q5_k", NULL},
     {EIGHT_EXPERTS, "q5_k", NULL},
     {FIRST_EIGHTH_WITHOUT_DATA, "q5_k", NULL}},
    {{"Q4_0", "q4_0", 2}, .down = {FIRST_EIGHTH_WITH_DATA, "q4_1", NULL}},
    {{"Q5_0", "q5_0", 8}, .down = {FIRST_EIGHTH_WITH_DATA, "q5_1", NULL}},
    {.preset = {"Q4_1", "q4_1", 3}},
    {.preset = {"Q5_1", "q5_1", 9}},
    {.preset = {"MXFP4_MOE", "mxfp4", 38}},
    {.preset = {"NVFP4", "nvfp4", 39}},
    {.preset = {"BF16", "bf16", 32}},
    {.preset = {"F16", "f16", 1}},
    {.preset = {"F32", "f32", 0}},
};

const bm_preset *bm_gguf_preset_at(size_t index) {
    return index < BM_COUNT(MIXES) ? &MIXES[index].preset : NULL;
}

static const char *follow(type_rule rule, const bm_preset_case *matrix) {
    int32_t layer = matrix->layer, eighth = matrix->layers / 8;
    const bool holds[] = {[SOME_LAYERS] =
                              layer < eighth || layer >= 7 * matrix->layers / 8 || (layer - eighth) % 3 == 2,
                          [FIRST_TWO] = layer < 2,
                          [FIRST_FOUR] = layer < 4,
                          [FIRST_EIGHTH] = layer < eighth,
                          [FIRST_SIXTEENTH] = layer < matrix->layers / 16,
                          [FIRST_EIGHTH_WITH_DATA] = layer < eighth && matrix->calibrated,
                          [FIRST_EIGHTH_WITHOUT_DATA] = layer < eighth && !matrix->calibrated,
                          [SHARED_KEYS] = matrix->heads_per_key >= 4,
                          [EIGHT_EXPERTS] = matrix->experts == 8};
    return holds[rule.when] ? rule.then : rule.otherwise;
}

static bool holds_values(const char *tensor) {
    return strstr(tensor, ".attn_v.") || strstr(tensor, ".attn_qkv") || strstr(tensor, ".attn_kv_b.");
}

static bool is_down(const char *tensor) {
    return strstr(tensor, ".ffn_down") != NULL;
}

/* Some rules count matrices of a kind, not layers, which differs where some layers have none. */
static bm_preset_case counted(const bm_preset_case *matrix, bool (*is_of_kind)(const char *tensor)) {
    bm_preset_case among = *matrix;
    among.layers = 0;
    for (size_t i = 0; i < matrix->others->count; i++) {
        const char *other = matrix->others->items[i];
        if (!is_of_kind(other))
            continue;
        if (!among.layers && !bm_starts_with(other, "blk.0."))
            among.heads_per_key = 0; /* llama-quantize asks the first layer */
        among.layer = bm_equal(other, matrix->tensor) ? among.layers : among.layer;
        among.layers++;
    }
    return among;
}

static const char *down_type(const type_mix *mix, const bm_preset_case *matrix) {
    bm_preset_case place = *matrix;
    place.layer = matrix->experts > 1 ? matrix->layer : counted(matrix, is_down).layer;
    return follow(mix->down, &place);
}

/* What the family's "types" say, or NULL. */
static const char *stated_type(const bm_preset_case *matrix) {
    for (size_t i = 0; matrix->naming && i < matrix->naming->sections.count; i++)
        for (bm_json_member m = bm_json_first(bm_json_get(matrix->naming->sections.items[i], "types")); m.key;
             m = bm_json_next(m))
            if (bm_glob_match(bm_name_of("*%.200s.weight", m.key).text, matrix->tensor))
                return bm_json_string(m.value);
    return NULL;
}

/* NULL for the base. */
static const char *exception(const type_mix *mix, const bm_preset_case *matrix) {
    const char *tensor = matrix->tensor, *base = mix->preset.base;
    bool values = holds_values(tensor);
    if (stated_type(matrix))
        return stated_type(matrix);
    if (bm_equal(base, "mxfp4"))
        return strstr(tensor, "_exps.") ? NULL : "q8_0";
    if (bm_equal(base, "nvfp4") && matrix->layer < 0 && !matrix->is_head) /* an embedding has no tensor scale */
        return "q4_k";
    if (matrix->is_head)
        return bm_equal(base, "q8_0") ? NULL : "q6_k";
    if (matrix->experts == 8 && (values || strstr(tensor, ".attn_k.")))
        return "q8_0";
    if (!values)
        return strstr(tensor, ".attn_output.") ? follow(mix->output, matrix)
               : is_down(tensor)               ? down_type(mix, matrix)
                                               : NULL;
    const bm_preset_case among = counted(matrix, holds_values);
    const char *scheme = follow(mix->values, &among);
    bool is_70b = matrix->layers == 80 && matrix->heads_per_key > 1; /* whose values are a small share of it */
    return is_70b && bm_has_word("q3_k q4_k", scheme ? scheme : base) ? "q5_k" : scheme;
}

bm_scheme bm_gguf_apply_preset(const bm_preset *preset, const bm_preset_case *matrix) {
    bm_scheme base = bm_scheme_named(preset->base);
    const char *other = bm_scheme_is_quantized(base) ? exception((const type_mix *)preset, matrix) : NULL;
    return other ? bm_scheme_named(other) : base;
}
