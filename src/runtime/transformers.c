/* What transformers loads. tests/peers/test_sweep.py holds each rule against its loader.
 *
 * Its models hold a layer's experts as two parameters, which compressed-tensors cannot pack. For a model that is
 * published with experts one by one it has a step that joins them, and that step also decodes them, all by one scheme.
 * AutoRound's loader instead takes every stack apart into linear layers. */
#include "format/list.h"
#include "format/manifest/writing.h"
#include "runtime/rules.h"

static const bm_ability ABILITIES[] = {
    {"autoround", "*int*", BM_IN_LAYERS | BM_IN_ROUTER},
    {"gptq awq", "*int*", BM_IN_LINEAR},
    {"compressed-tensors", "*int* fp8*", BM_IN_LAYERS | BM_IN_ROUTER},
    {"compressed-tensors", "nvfp4* mxfp*", BM_IN_DENSE},
    {"mxfp4", "mxfp4", BM_IN_EXPERT},
    {0},
};

static bool family_says(const bm_target *target, const char *key) {
    return bm_targets_flag(&target->family->targets, target->runtime->name, key);
}

static bool has_joining_step(const bm_target *target, const bm_module *expert) {
    return family_says(target, "joins_experts") || !(expert->stack || bm_family_publishes_stacks(target->family));
}

static bool takes_matrix(const bm_target *target, const bm_entry *entry, bm_error *err) {
    const bm_module *module = entry->module;
    const char *release = target->runtime->release;
    bm_scheme scheme = entry->scheme;
    if (target->format != &BM_FORMAT_COMPRESSED_TENSORS)
        return true;
    if (!module->block)
        return !bm_family_has(target->family, BM_SET_TRANSPOSED, bm_module_tensor(module).text) ||
               bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s loads compressed-tensors only into linear layers, which a transposed matrix is not",
                       release);
    if (family_says(target, "splits_experts"))
        return true;
    if (!has_joining_step(target, module))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s does not load %s experts of a model whose own are stacked",
                       release, target->format->name);
    return (scheme.kind == BM_FP8 ? !scheme.group : scheme.kind == BM_INT && !scheme.activations) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s does not load routed experts as %s in %s: it decodes only weight-only int, and FP8 by row or "
                   "tensor",
                   release, bm_scheme_show(scheme).text, target->format->name);
}

/* Why experts that stay in floats would be left unloaded, or NULL. `fp8` says that the joining step expects FP8, and
 * so passes floats on. */
static const char *loses_floats(const bm_target *target, const bm_entry *expert, bool fp8) {
    bool compressed = target->format == &BM_FORMAT_COMPRESSED_TENSORS;
    if (target->format == &BM_FORMAT_AUTOROUND || (compressed && family_says(target, "splits_experts")))
        return expert->stack ? "it builds a layer for each, and they are stored stacked; quantize them too" : NULL;
    return compressed && !expert->stack && !fp8
               ? "it looks only for packed ones; this would load: --format autoround, or --scheme fp8-channel"
               : NULL;
}

static bool takes_output(const bm_target *target, const bm_contents *contents, bm_error *err) {
    const bm_entry *first = contents->entries, *end = first + contents->entry_count;
    bool any_packed = false, fp8 = true, experts_tell = false;
    for (const bm_entry *entry = first; !experts_tell && entry < end; entry++) {
        if (!bm_scheme_is_packed(entry->scheme))
            continue;
        any_packed = true;
        experts_tell = entry->module->block != NULL;
        fp8 = (fp8 || experts_tell) && entry->scheme.kind == BM_FP8;
    }
    for (const bm_entry *entry = first; any_packed && entry < end; entry++) {
        bool kept = entry->module->block && entry->module->layer >= 0 && !bm_scheme_is_packed(entry->scheme);
        const char *why = kept ? loses_floats(target, entry, fp8) : NULL;
        if (why)
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED, "%s: %s does not load experts that stay in floats in %s: %s",
                           entry->module->block, target->runtime->release, target->format->name, why);
    }
    return true;
}

const bm_runtime BM_RUNTIME_TRANSFORMERS = {.name = "transformers",
                                            .release = "transformers 5.21",
                                            .abilities = ABILITIES,
                                            .format = &BM_FORMAT_COMPRESSED_TENSORS,
                                            .fallbacks = {&BM_FORMAT_AUTOROUND, &BM_FORMAT_GPTQ},
                                            .joins_experts = true,
                                            .takes_matrix = takes_matrix,
                                            .takes_output = takes_output};
