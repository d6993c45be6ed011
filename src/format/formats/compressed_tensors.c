/* compressed-tensors' checkpoints. One scheme targets the class "Linear". Several get targets that do not overlap,
 * since its loaders disagree on which of two wins. Keys are written in the library's order, which is sorted. */
#include "format/formats/compressed_tensors.h"

#include "format/manifest/amend.h"

#include <stdio.h>

enum { WIDTHS = 0x1fc }; /* 2 to 8 */

static const char NAME[] = "compressed-tensors", GROUPS[] = "config_groups";

/* NULL if the format has the scheme. */
static const char *objection(bm_scheme scheme) {
    bool weights_only = scheme.activations == BM_ACTIVATIONS_FLOAT;
    bool is_static = scheme.activations == BM_ACTIVATIONS_STATIC;
    if (scheme.kind == BM_AFFINE)
        return "it has no float offsets; use int or uint";
    if (bm_scheme_is_integer(scheme) && !weights_only)
        return bm_is_byte_integer(scheme) && !is_static && !scheme.group
                   ? NULL
                   : "integer activations go only with int8-channel:dynamic";
    if (bm_scheme_is_integer(scheme))
        return scheme.block_rows ? NULL : "packed integers go by group or channel";
    if (scheme.kind == BM_FP8)
        return scheme.group && is_static ? "blocks take dynamic activations" : NULL;
    if (scheme.f32_scales)
        return "its scales are bytes";
    return weights_only || is_static == (scheme.kind == BM_NVFP4) ? NULL : "no loader has such activations for it";
}

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    bm_scheme scheme = request->scheme;
    if (scheme.decoded)
        return bm_encode_decoded(request, encoding, err);
    if (objection(scheme))
        return bm_cannot_store(NAME, request, objection(scheme), err);
    bm_dtype floats = scheme.f32_scales ? BM_F32 : request->dtype;
    if (request->kept) /* loaders take any float type */
        floats = bm_dtype_is_plain_float(request->kept->grid.scale_type) ? request->kept->grid.scale_type : BM_F32;
    *encoding = bm_layout_compressed_tensors(scheme, floats);
    encoding->grid.input_type = scheme.f32_scales ? BM_F32 : request->dtype;
    bool integer_embedding =
        request->module->role == BM_ROLE_EMBEDDING && bm_scheme_is_integer(scheme) && !scheme.activations;
    return (integer_embedding || bm_require_linear(NAME, request, err)) && bm_require_whole_groups(request, err);
}

static bm_scheme adapt(bm_scheme scheme, bm_scheme base) {
    if (!bm_scheme_is_packed(scheme) || !(objection(scheme) || scheme.in_blocks))
        return scheme;
    if (bm_scheme_is_integer(scheme) || scheme.in_blocks)
        return bm_adapt_integer(scheme, base, scheme.kind == BM_UINT ? BM_UINT : BM_INT, WIDTHS);
    scheme.f32_scales = false;
    scheme.activations = scheme.kind == BM_FP8 ? BM_ACTIVATIONS_DYNAMIC : BM_ACTIVATIONS_FLOAT;
    return scheme;
}

static const char *storage_of(bm_scheme scheme) {
    static const char *const BY_KIND[BM_KIND_COUNT] = {[BM_KEEP] = "dense",
                                                       [BM_PLAIN] = "dense",
                                                       [BM_INT] = "pack-quantized",
                                                       [BM_UINT] = "pack-quantized",
                                                       [BM_FP8] = "float-quantized",
                                                       [BM_NVFP4] = "nvfp4-pack-quantized",
                                                       [BM_MXFP4] = "mxfp4-pack-quantized",
                                                       [BM_MXFP8] = "mxfp8-quantized"};
    if (scheme.kind == BM_FP8 && !scheme.activations)
        return "naive-quantized";
    return bm_is_byte_integer(scheme) ? "int-quantized" : BY_KIND[scheme.kind];
}

/* `scheme` gives the type and the grouping; "token" stands for "channel" in activations. */
static bm_json *put_arguments(bm_json *parent, const char *key, bm_scheme scheme, bool dynamic) {
    bm_json *arguments = bm_json_put(parent, key, bm_json_new_object());
    bool block = scheme.kind == BM_FP8 && scheme.block_rows > 1;
    if (block) {
        bm_json *sizes = bm_json_put(arguments, "block_structure", bm_json_new_array());
        bm_json_append(sizes, bm_json_new_integer(scheme.block_rows));
        bm_json_append(sizes, bm_json_new_integer(scheme.group));
    }
    bm_json_put_boolean(arguments, "dynamic", dynamic);
    if (scheme.group && !block)
        bm_json_put_integer(arguments, "group_size", scheme.group);
    bm_json_put_integer(arguments, "num_bits", scheme.bits);
    if (bm_scheme_has_byte_scales(scheme))
        bm_json_put_string(arguments, "scale_dtype", scheme.kind == BM_NVFP4 ? "torch.float8_e4m3fn" : "torch.uint8");
    const char *by_row = dynamic ? "token" : "channel";
    const char *by_group = block ? "block" : scheme.kind == BM_NVFP4 ? "tensor_group" : "group";
    bm_json_put_string(arguments, "strategy", scheme.group ? by_group : scheme.block_rows ? by_row : "tensor");
    bm_json_put_boolean(arguments, "symmetric", scheme.kind != BM_UINT);
    bm_json_put_string(arguments, "type", bm_scheme_is_integer(scheme) ? "int" : "float");
    return arguments;
}

static void fill_group(bm_json *group, bm_scheme scheme, bm_json *targets) {
    bm_json_put_string(group, "format", storage_of(scheme));
    bm_json_put_null(group, "input_activations");
    bm_scheme inputs = scheme;
    inputs.block_rows = scheme.activations == BM_ACTIVATIONS_DYNAMIC;
    if (scheme.activations) {
        bm_json *arguments = put_arguments(group, "input_activations", inputs, inputs.block_rows);
        if (scheme.kind == BM_NVFP4)
            bm_json_put_string(arguments, "dynamic", "local");
    }
    bm_json_put_null(group, "output_activations");
    bm_json_put(group, "targets", targets);
    put_arguments(group, "weights", scheme, false);
}

static bm_scheme scheme_of(bm_json_member group) {
    bm_scheme scheme = {0};
    const char *unwritable = NULL;
    bm_error ignored; /* it was read as a recipe, or is our own */
    return bm_compressed_group(group.key, group.value, &scheme, &unwritable, &ignored) ? scheme : (bm_scheme){0};
}

/* The targets of this scheme's group, which is made if there is none. */
static bm_json *targets_for(bm_json *groups, bm_scheme scheme) {
    for (bm_json_member m = bm_json_first(groups); m.key; m = bm_json_next(m))
        if (bm_scheme_declared_alike(scheme_of(m), scheme))
            return bm_member(m.value, "targets", bm_json_new_array);
    char name[32];
    size_t number = bm_json_count(groups);
    do
        snprintf(name, sizeof name, "group_%zu", number++);
    while (bm_json_has(groups, name));
    bm_json *group = bm_json_put(groups, name, bm_json_new_object());
    fill_group(group, scheme, bm_json_new_array());
    return bm_json_get(group, "targets");
}

static void prune(bm_amendment *amendment) {
    bm_json *groups = bm_json_get(amendment->manifest, GROUPS);
    bm_prune_list(&amendment->draft->exclusions, amendment->manifest, "ignore");
    for (bm_json_member m = bm_json_first(groups); m.key; m = bm_json_next(m)) {
        bm_prune_list(&amendment->draft->settings, m.value, "targets");
        if (!bm_json_count(bm_json_get(m.value, "targets")))
            bm_json_remove(groups, m.key);
    }
}

/* Experts get an expression: vLLM probes names that are not always those on disk, and transformers looks for one. */
static bool declare(bm_amendment *amendment, const bm_entry *entry) {
    const bm_module *module = entry->module;
    bool packed = bm_scheme_is_packed(entry->scheme);
    if (!packed && module->role == BM_ROLE_EMBEDDING && !bm_clauses_named(&amendment->draft->settings, "Embedding"))
        return true;
    /* A runtime's draft model may not know which modules it fuses. */
    bool names_unit = !module->block && (packed || module->role == BM_ROLE_MTP);
    /* Loaders move the layers of a model with towers under a prefix of their own. */
    bool moves = *(const bool *)amendment->context && module->layer >= 0 && !module->block;
    const char *names[] = {module->block ? module->block : entry->name, names_unit ? module->fused : NULL,
                           module->renamed, module->renamed_by_transformers, moves ? entry->name : NULL};
    bm_text target = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < BM_COUNT(names); i++) {
        if (!names[i])
            continue;
        bool expression = module->block || i + 1 == BM_COUNT(names);
        bm_text_clear(&target);
        bm_text_append(&target, expression ? "re:" : names[i]);
        if (expression)
            bm_append_expression(&target, names[i], module->block != NULL);
        ok = bm_text_check(&target, amendment->err);
        if (!ok || bm_map_get(&amendment->added, target.data) >= 0)
            continue;
        bm_json *list = packed ? targets_for(bm_json_get(amendment->manifest, GROUPS), entry->scheme)
                               : bm_member(amendment->manifest, "ignore", bm_json_new_array);
        ok = bm_append_once(amendment, list, target.data);
    }
    bm_text_free(&target);
    return ok;
}

/* Spells out presets, which vLLM does not read, and forgets how the original was rounded. */
static void adopt_groups(bm_json *groups) {
    for (bm_json_member m = bm_json_first(groups); m.key; m = bm_json_next(m)) {
        if (bm_json_type_of(m.value) == BM_JSON_ARRAY) {
            bm_json *group = bm_json_new_object();
            fill_group(group, scheme_of(m), bm_json_share(m.value));
            bm_json_put(groups, m.key, group);
            continue;
        }
        bm_json *weights = bm_json_get(m.value, "weights");
        const char *observer = bm_json_get_string(weights, "observer");
        if (bm_json_get(weights, "actorder"))
            bm_json_put_null(weights, "actorder");
        if (observer && !strstr(observer, "minmax")) {
            bm_json_remove(weights, "observer");
            bm_json_remove(weights, "observer_kwargs");
        }
    }
}

static void put_storage(bm_json *settings) {
    const bm_json *groups = bm_json_get(settings, GROUPS);
    const char *common = NULL;
    for (bm_json_member m = bm_json_first(groups); m.key; m = bm_json_next(m))
        common = !common || bm_equal(common, storage_of(scheme_of(m))) ? storage_of(scheme_of(m)) : "mixed-precision";
    for (bm_json_member m = bm_json_first(groups); m.key; m = bm_json_next(m))
        if (bm_json_get(m.value, "format") || bm_equal(common, "mixed-precision"))
            bm_json_put_string(m.value, "format", storage_of(scheme_of(m)));
    bm_json_put_string(settings, "format", common ? common : "dense");
}

/* vLLM builds some modules that it renames from classes that the target "Linear" does not cover. */
static bool packs_renamed(const bm_contents *contents) {
    for (size_t i = 0; i < contents->entry_count; i++)
        if (contents->entries[i].module->renamed && bm_scheme_is_packed(contents->entries[i].scheme))
            return true;
    return false;
}

static bm_json *start_settings(const bm_contents *contents) {
    bm_json *settings = bm_json_new_object(), *groups = bm_member(settings, GROUPS, bm_json_new_object);
    bm_scheme main = bm_main_scheme(contents);
    if (main.kind && bm_is_uniform(contents, main) && !packs_renamed(contents))
        bm_json_append(targets_for(groups, main), bm_json_new_string("Linear"));
    bm_json_put_null(settings, "format");
    bm_member(settings, "ignore", bm_json_new_array);
    bm_json_put_null(settings, "kv_cache_scheme");
    return settings;
}

/* transformers unpacks weights when the whole model is first called, but its generate() calls a tower before that. */
static void unpack_on_loading(const bm_contents *contents, bm_json *settings) {
    for (const bm_entry *entry = contents->entries; entry < contents->entries + contents->entry_count; entry++)
        if (bm_role_is_sense(entry->module->role) && bm_scheme_is_packed(entry->scheme))
            bm_json_put_boolean(settings, "dequantize", true);
}

#define ROLE(name) (1U << BM_ROLE_##name)

static bool has_role(const bm_contents *contents, unsigned roles) {
    for (size_t i = 0; i < contents->entry_count; i++)
        if (roles >> contents->entries[i].module->role & 1)
            return true;
    return false;
}

/* What loaders call the parts that stay in floats, under any renaming. The first is whatever lies outside numbered
 * layers, such as a tied head, of which no tensor tells the name. */
static const struct {
    const char *entry;
    unsigned roles; /* it is listed for a model that has matrices of these, all in floats */
} FLOAT_PARTS[] = {
    {"re:(?!.*\\.\\d+\\.)\\w.*", ROLE(EMBEDDING) | ROLE(HEAD)},
    {"re:.*(vision|visual|image|video|audio|speech|projector|connector).*", ROLE(VISION) | ROLE(AUDIO) | ROLE(OTHER)},
    {"re:.*\\.(gate|router)$", ROLE(ROUTER)},
};

static bool exclude_float_parts(const bm_contents *contents, bm_json *exclusions, bm_error *err) {
    for (size_t part = 0; part < BM_COUNT(FLOAT_PARTS); part++) {
        unsigned roles = FLOAT_PARTS[part].roles;
        bm_regex *regex = bm_regex_compile(FLOAT_PARTS[part].entry + strlen("re:"), err);
        if (!regex)
            return false;
        bool holds = has_role(contents, roles);
        for (const bm_entry *entry = contents->entries; holds && entry < contents->entries + contents->entry_count;
             entry++)
            holds = !bm_scheme_is_packed(entry->scheme) ||
                    (!(roles >> entry->module->role & 1) && !bm_regex_match(regex, entry->name));
        bm_regex_free(regex);
        if (holds)
            bm_json_append(exclusions, bm_json_new_string(FLOAT_PARTS[part].entry));
    }
    return true;
}

static bool compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    static const bm_amender AMENDER = {&BM_DIALECT_COMPRESSED_TENSORS, prune, declare};
    bm_json *config = bm_config_document(documents, 2);
    if (!bm_main_scheme(contents).kind && !contents->fp8_kv_cache)
        return true;
    const bm_json *recipe = bm_recipe_manifest(contents, &BM_DIALECT_COMPRESSED_TENSORS);
    bm_json *settings =
        bm_json_put(config, "quantization_config", recipe ? bm_json_copy(recipe) : start_settings(contents));
    bm_compressed_remove_stray_fields(settings);
    adopt_groups(bm_member(settings, GROUPS, bm_json_new_object));
    bool unsure = contents->names_may_change && !recipe;
    bool layers_move = unsure && has_role(contents, ROLE(VISION) | ROLE(AUDIO));
    if (!bm_amend(&AMENDER, contents, settings, &layers_move, err) ||
        (unsure && !exclude_float_parts(contents, bm_member(settings, "ignore", bm_json_new_array), err)))
        return false;
    put_storage(settings);
    unpack_on_loading(contents, settings);
    bm_exclude_tied_head(contents, bm_member(settings, "ignore", bm_json_new_array));
    const char *cache_strategy = bm_json_get_string(bm_json_get(settings, "kv_cache_scheme"), "strategy");
    if (contents->fp8_kv_cache && !bm_equal(cache_strategy, "tensor"))
        put_arguments(settings, "kv_cache_scheme", bm_scheme_named("fp8"), false);
    else if (!contents->fp8_kv_cache && bm_json_get(settings, "kv_cache_scheme"))
        bm_json_put_null(settings, "kv_cache_scheme");
    if (bm_json_get(settings, "global_compression_ratio"))
        bm_json_put_null(settings, "global_compression_ratio");
    bm_json_put_string(settings, "quant_method", NAME);
    bm_json_put_string(settings, "quantization_status", "compressed");
    bm_json_put_string(settings, "version", BM_WRITER);
    return bm_json_check(config, err);
}

const bm_format BM_FORMAT_COMPRESSED_TENSORS = {
    .name = NAME,
    .container = &BM_CONTAINER_SAFETENSORS,
    .keeps_f32_scales = true,
    .default_scheme = "int4-g128",
    .bits_kind = BM_INT,
    .experts = BM_EXPERTS_SEPARATE,
    .has_compressor_presets = true,
    .fuses_units = true,
    .metadata = "pt",
    .kv_scales = {"k_scale", "v_scale"},
    .kv_scale_rank = 1,
    .encode = encode,
    .adapt = adapt,
    .compose = compose,
};
