/* What vLLM loads on an H100. tests/peers/test_vllm_table.py holds each rule against its loaders. */
#include "format/formats/gptq.h"
#include "format/list.h"
#include "format/manifest/writing.h"
#include "runtime/loader.h"
#include "runtime/rules.h"

/* The groups that the Humming kernels take. They serve the widths that Marlin lacks. */
#define HUMMING(stem) stem "-g16 " stem "-g32 " stem "-g64 " stem "-g128 " stem "-g256 "
#define GROUPED(stem) stem "-g32 " stem "-g64 " stem "-g128 "

/* Experts with one scale a row fail in Humming, which Hopper prefers. It leaves those with zero points to Marlin. */
static const bm_ability ABILITIES[] = {
    {"autoround gptq", GROUPED("int[48]"), BM_IN_LAYERS},
    {"autoround gptq", "int[48]-channel", BM_IN_DENSE},
    {"autoround awq", GROUPED("*int4"), BM_IN_LAYERS},
    {"autoround awq", "*int4-channel", BM_IN_DENSE},
    {"awq", "*int4-g256", BM_IN_LAYERS},
    {"autoround", HUMMING("int[23]"), BM_IN_LAYERS},
    {"compressed-tensors", HUMMING("int?") HUMMING("uint[234567]") "uint4-channel", BM_IN_LAYERS},
    {"compressed-tensors", HUMMING("uint8") "*int?-channel", BM_IN_DENSE},
    {"compressed-tensors", HUMMING("int[248]") "int[248]-channel", BM_IN_EMBEDDING},
    {"compressed-tensors", HUMMING("int?"), BM_IN_ROUTER},
    {"compressed-tensors", "int8-channel:dynamic nvfp4* mxfp4* mxfp8* fp8 fp8-channel", BM_IN_LAYERS},
    {"compressed-tensors", "int8-tensor:dynamic fp8:* fp8-channel:*", BM_IN_DENSE},
    /* The head's loader wants a scale for each row. */
    {"compressed-tensors", "fp8-block fp8-block32x32", BM_IN_LINEAR | BM_IN_EXPERT},
    {"compressed-tensors", "fp8-block:a16", BM_IN_LINEAR},
    {"modelopt", "nvfp4 nvfp4-a4 fp8 mxfp8*", BM_IN_LAYERS},
    {"modelopt", "fp8-block*", BM_IN_LINEAR}, /* for experts, it wants the scales under another name */
    {"modelopt", "fp8-channel*", BM_IN_DENSE},
    {"mxfp4", "mxfp4", BM_IN_EXPERT},
    {0},
};

enum { MARLIN_HIDDEN_STEP = 128, MARLIN_WIDTH_STEP = 64, LARGEST_MARLIN_GROUP = 128, VOCABULARY_STEP = 64 };

/* An expert's sizes on one rank. */
typedef struct expert_shape {
    int64_t hidden, width;
} expert_shape;

static expert_shape shape_of(const bm_target *target, const bm_module *expert) {
    return expert->projection == BM_DOWN ? (expert_shape){expert->rows, expert->cols / target->ranks}
                                         : (expert_shape){expert->cols, expert->rows / target->ranks};
}

/* Where this fails, `autoround`, `gptq` and `awq` send 4- and 8-bit experts to a fallback. */
static bool marlin_takes(const bm_target *target, expert_shape shape, int64_t group) {
    int64_t step = bm_max(group, target->format == &BM_FORMAT_AUTOROUND ? MARLIN_WIDTH_STEP : 1);
    return group <= LARGEST_MARLIN_GROUP && shape.hidden % MARLIN_HIDDEN_STEP == 0 && shape.width % step == 0;
}

static bool takes_experts(const bm_target *target, const bm_entry *entry, bm_error *err) {
    bm_scheme scheme = entry->scheme;
    expert_shape shape = shape_of(target, entry->module);
    bool as_awq =
        target->format == &BM_FORMAT_AWQ || (target->format == &BM_FORMAT_AUTOROUND && scheme.kind == BM_UINT);
    if (!bm_scheme_is_integer(scheme) || scheme.activations || marlin_takes(target, shape, scheme.group))
        return true;
    const char *why = bm_json_string(bm_targets_setting(&target->family->targets, "vllm", "no_expert_fallback"));
    if (why && !as_awq && scheme.bits >= 4 && bm_has_word("autoround gptq", target->format->name))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s does not load experts of %lld by %lld a rank as %s in %s: %s", target->runtime->release,
                       (long long)shape.hidden, (long long)shape.width, bm_scheme_show(scheme).text,
                       target->format->name, why);
    if (!scheme.group)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s loads experts as %s only where the hidden size is a multiple of %d, and it is %lld",
                       target->runtime->release, bm_scheme_show(scheme).text, MARLIN_HIDDEN_STEP,
                       (long long)shape.hidden);
    int64_t group = scheme.group;
    while (shape.width % group || shape.hidden % group)
        group /= 2;
    return !as_awq || bm_min(shape.width, shape.hidden) > group ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s does not load experts as %s in %s where a rank has a single group of their inputs",
                   target->runtime->release, bm_scheme_show(scheme).text, target->format->name);
}

static bool takes_matrix(const bm_target *target, const bm_entry *entry, bm_error *err) {
    bm_scheme scheme = entry->scheme;
    bm_role role = entry->module->role;
    if (entry->module->block)
        return takes_experts(target, entry, err);
    bool by_family = role == BM_ROLE_ROUTER || (role == BM_ROLE_HEAD && !bm_head_has_general_setting(target)) ||
                     (role == BM_ROLE_EMBEDDING && target->family->known);
    if (by_family && !bm_targets_packs(&target->family->targets, target->runtime->name, role))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s builds the %s of this family only in floats",
                       target->runtime->release, BM_ROLE_NAMES[role]);
    if (role == BM_ROLE_HEAD && entry->rows % VOCABULARY_STEP && bm_has_word("autoround gptq", target->format->name))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s does not load the head in %s: it cannot pad its %lld outputs to a multiple of %d",
                       target->runtime->release, target->format->name, (long long)entry->rows, VOCABULARY_STEP);
    int64_t share = entry->module->is_replicated ? entry->rows : entry->rows / target->ranks;
    if (scheme.kind == BM_UINT && entry->module->fused && share * scheme.bits % 32)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s does not load it as %s: the zero points of its %lld outputs a rank, which it fuses with "
                       "others, do not fill whole words",
                       target->runtime->release, bm_scheme_show(scheme).text, (long long)share);
    if (target->format == &BM_FORMAT_AWQ && !entry->module->splits_inputs && role != BM_ROLE_HEAD &&
        share * scheme.bits % 32)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s does not load it in awq: its %lld outputs a rank do not fill whole words",
                       target->runtime->release, (long long)share);
    bool weight_only_blocks = scheme.kind == BM_FP8 && scheme.group && !scheme.activations;
    return !weight_only_blocks || entry->cols % scheme.group == 0 ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s does not load it as %s: its %lld inputs do not fill whole blocks", target->runtime->release,
                   bm_scheme_show(scheme).text, (long long)entry->cols);
}

static bool needs_one_scheme(const bm_target *target, const bm_module *expert) {
    return target->format == &BM_FORMAT_GPTQ && !marlin_takes(target, shape_of(target, expert), LARGEST_MARLIN_GROUP);
}

/* The choice between Marlin and the fallback goes by the general setting. The fallback reads no override, and only it
 * can make groups smaller. */
static bool takes_gptq_experts(const bm_target *target, const bm_contents *contents, bm_error *err) {
    bm_scheme general = bm_gptq_general(contents);
    for (const bm_entry *entry = contents->entries; entry < contents->entries + contents->entry_count; entry++) {
        if (!entry->module->block || !bm_scheme_is_packed(entry->scheme) || bm_loads_alike(entry->scheme, general))
            continue;
        expert_shape shape = shape_of(target, entry->module);
        if (!marlin_takes(target, shape, general.group) || !marlin_takes(target, shape, entry->scheme.group))
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                           "%s is %s, but %s gives gptq's general setting, %s, to every expert of %lld by %lld a rank; "
                           "this would load: --format autoround",
                           entry->name, bm_scheme_show(entry->scheme).text, target->runtime->release,
                           bm_scheme_show(general).text, (long long)shape.hidden, (long long)shape.width);
    }
    return true;
}

static bool takes_output(const bm_target *target, const bm_contents *contents, bm_error *err) {
    bool packs = bm_main_scheme(contents).kind;
    if (target->format == &BM_FORMAT_MODELOPT && contents->fp8_kv_cache && !packs)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s does not load modelopt with an FP8 KV cache and no quantized weights; this would load: "
                       "--format compressed-tensors",
                       target->runtime->release);
    if (bm_head_has_general_setting(target) && bm_has_packed_head(contents) &&
        !bm_is_uniform(contents, bm_main_scheme(contents)))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s loads this family's head packed only where all that is packed has one scheme; this would "
                       "load: --set head=keep",
                       target->runtime->release);
    if (target->format == &BM_FORMAT_AUTOROUND && packs && contents->base.kind == BM_UINT && contents->base.bits != 4)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s does not load AutoRound's own packing, which a main scheme of %s implies; this would load: "
                       "--scheme int%d-g32",
                       target->runtime->release, bm_scheme_show(contents->base).text, contents->base.bits);
    return target->format != &BM_FORMAT_GPTQ || takes_gptq_experts(target, contents, err);
}

const bm_runtime BM_RUNTIME_VLLM = {
    .name = "vllm",
    .release = "vLLM 0.36",
    .abilities = ABILITIES,
    .format = &BM_FORMAT_COMPRESSED_TENSORS,
    .fuses_units = true,
    .takes_matrix = takes_matrix,
    .takes_output = takes_output,
    .needs_one_scheme = needs_one_scheme,
};
