/* compressed-tensors' config: groups of targets, each with arguments for weights and activations. */
#include "format/formats/compressed_tensors.h"
#include "scheme/presets.h"

#include <stdio.h>

static bool detect(const bm_json *manifest) {
    return bm_method_is(manifest, "compressed-tensors") || bm_method_is(manifest, "sparseml") ||
           (!bm_json_has(manifest, "quant_method") && bm_json_has(manifest, "config_groups"));
}

static bool is_float(const bm_json *arguments) {
    return bm_equal(bm_json_get_string(arguments, "type"), "float");
}

static bool read_block(const bm_json *block, bm_scheme *scheme, bm_error *err) {
    const char *text = bm_json_string(block);
    char name[64];
    if (text)
        snprintf(name, sizeof name, "fp8-block%s", text);
    else
        snprintf(name, sizeof name, "fp8-block%lldx%lld", (long long)bm_json_integer(bm_json_at(block, 0), 0),
                 (long long)bm_json_integer(bm_json_at(block, 1), 0));
    bm_scheme parsed = bm_scheme_named(name);
    scheme->block_rows = parsed.block_rows;
    scheme->group = parsed.group;
    return parsed.kind ||
           bm_fail(err, BITMILL_ERROR_INPUT, "\"block_structure\" must be two sizes, such as [128, 128]");
}

static bool read_grouping(const bm_json *weights, bm_scheme *scheme, bm_error *err) {
    const char *strategy = bm_json_get_string(weights, "strategy");
    if (!bm_read_group(weights, "group_size", &scheme->group, err))
        return false;
    if (!strategy)
        strategy = scheme->group ? "group" : bm_json_get(weights, "group_size") ? "channel" : "tensor";
    if (bm_equal(strategy, "block"))
        return read_block(bm_json_get(weights, "block_structure"), scheme, err);
    scheme->block_rows = !bm_equal(strategy, "tensor");
    if (bm_has_word("group tensor_group", strategy))
        return scheme->group || bm_fail(err, BITMILL_ERROR_INPUT, "strategy \"%s\" needs a \"group_size\"", strategy);
    scheme->group = 0;
    return bm_has_word("tensor channel", strategy) ||
           bm_refuse_feature(err, "weights by strategy \"%.100s\"", strategy);
}

static bool read_weights(const bm_json *weights, bm_scheme *scheme, bm_error *err) {
    bool symmetric = true;
    *scheme = (bm_scheme){.bits = 8};
    if (bm_json_get_integer(weights, "num_bits", 8) == 1)
        return bm_refuse_feature(err, "1-bit weights");
    if (!bm_read_number(weights, "num_bits", 2, 8, &scheme->bits, err) ||
        !bm_read_flag(weights, "symmetric", &symmetric, err) || !read_grouping(weights, scheme, err))
        return false;
    if (!is_float(weights)) {
        scheme->kind = symmetric ? BM_INT : BM_UINT;
        return scheme->block_rows <= 1 || bm_refuse_feature(err, "integer weights by strategy \"block\"");
    }
    const char *scale_type = bm_json_get_string(weights, "scale_dtype");
    bool by_group = symmetric && scheme->block_rows == 1;
    if (scheme->bits == 4 && by_group && (scheme->group == 16 || scheme->group == 32))
        scheme->kind = scheme->group == 16 ? BM_NVFP4 : BM_MXFP4;
    else if (scheme->bits == 8 && symmetric)
        scheme->kind = by_group && scheme->group == 32 && scale_type && strstr(scale_type, "uint8") ? BM_MXFP8 : BM_FP8;
    return scheme->kind || bm_refuse_feature(err, "%s float weights of %d bits in groups of %d",
                                             symmetric ? "symmetric" : "asymmetric", scheme->bits, scheme->group);
}

static void read_activations(const bm_json *group, bm_scheme *scheme, const char **unwritable) {
    const bm_json *inputs = bm_json_get(group, "input_activations");
    if (bm_json_get(group, "output_activations"))
        *unwritable = "quantized output_activations";
    if (!inputs)
        return;
    scheme->activations =
        bm_json_get_boolean(inputs, "dynamic", false) ? BM_ACTIVATIONS_DYNAMIC : BM_ACTIVATIONS_STATIC;
    if (!bm_json_get_boolean(inputs, "symmetric", true))
        *unwritable = "asymmetric input_activations";
    else if (bm_json_get_integer(inputs, "num_bits", 8) != scheme->bits ||
             is_float(inputs) == bm_scheme_is_integer(*scheme))
        *unwritable = "input_activations of another type than the weights'";
    else if (bm_scheme_is_integer(*scheme) && (scheme->activations == BM_ACTIVATIONS_STATIC || scheme->bits != 8))
        *unwritable = "integer input_activations other than dynamic int8";
}

bool bm_compressed_group(const char *name, const bm_json *group, bm_scheme *scheme, const char **unwritable,
                         bm_error *err) {
    *scheme = bm_unquantized();
    if (bm_json_type_of(group) == BM_JSON_ARRAY) {
        const char *preset = bm_compressor_homonym(name);
        if (preset || (bm_compressor_preset(name, &preset, err) && preset))
            *scheme = bm_scheme_named(preset);
        return bm_scheme_is_quantized(*scheme) || bm_refuse_feature(err, "the preset \"%.100s\"", name);
    }
    if (bm_json_type_of(group) != BM_JSON_OBJECT)
        return bm_fail(err, BITMILL_ERROR_INPUT, "it must be an object with \"targets\" and \"weights\"");
    if (!bm_json_get(group, "weights")) {
        *unwritable = "a group that quantizes only activations";
        return true;
    }
    if (!bm_expect(group, "weights", BM_JSON_OBJECT, err) || !read_weights(bm_json_get(group, "weights"), scheme, err))
        return false;
    read_activations(group, scheme, unwritable);
    return true;
}

static void read_method(const bm_json *weights, bm_declaration *declaration) {
    const char *order = bm_json_get_string(weights, "actorder"), *observer = bm_json_get_string(weights, "observer");
    bool by_group = bm_json_get_boolean(weights, "actorder", false) || (order && bm_has_word("group dynamic", order));
    declaration->reordered |= by_group;
    if (order || by_group)
        declaration->facts.method = "GPTQ's error feedback in activation order (actorder)";
    else if (observer && strstr(observer, "mse"))
        declaration->facts.method = "a search for scales (an MSE observer)";
}

static bool refuse_storage(const bm_json *manifest, bm_error *err) {
    const char *format = bm_json_get_string(manifest, "format");
    const char *sparsity = bm_json_get_string(bm_json_get(manifest, "sparsity_config"), "format");
    if (bm_json_count(bm_json_get(manifest, "transform_config")))
        return bm_refuse_feature(err, "rotated weights (transform_config)");
    if (sparsity && !bm_equal(sparsity, "dense"))
        return bm_refuse_feature(err, "sparse storage (sparsity_config \"%.100s\")", sparsity);
    return !format || !(strstr(format, "marlin") || strstr(format, "sparse")) ||
           bm_refuse_feature(err, "compressed-tensors' format \"%.100s\"", format);
}

static bool read_manifest(bm_declaration *declaration, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest, *groups = bm_json_get(manifest, "config_groups");
    bm_declared *facts = &declaration->facts;
    declaration->settings.alphabetical = true;
    facts->stray = bm_compressed_stray_fields(manifest);
    if (!refuse_storage(manifest, err) || !bm_expect(manifest, "config_groups", BM_JSON_OBJECT, err))
        return false;
    bm_scheme of_experts = {0};
    for (bm_json_member m = bm_json_first(groups); m.key; m = bm_json_next(m)) {
        bm_scheme scheme = {0};
        bool preset = bm_json_type_of(m.value) == BM_JSON_ARRAY;
        size_t first = declaration->settings.list.count;
        if (!bm_compressed_group(m.key, m.value, &scheme, &facts->unwritable, err) ||
            !bm_read_list(preset ? groups : m.value, preset ? m.key : "targets", BM_MATCH_START, scheme,
                          &declaration->settings, err))
            return bm_fail_within(err, "\"%s\"", m.key);
        read_method(bm_json_get(m.value, "weights"), declaration);
        for (size_t i = first; !of_experts.kind && i < declaration->settings.list.count; i++) {
            const char *target = declaration->settings.list.items[i].key;
            of_experts = strstr(target, "experts") && !strstr(target, "shared") ? scheme : of_experts;
        }
    }
    int64_t linear = bm_map_get(&declaration->settings.by_text, "Linear");
    facts->base = linear >= 0       ? declaration->settings.list.items[linear].scheme
                  : of_experts.kind ? of_experts
                                    : bm_commonest_scheme(&declaration->settings);
    const bm_json *cache = bm_json_get(manifest, "kv_cache_scheme");
    facts->fp8_kv_cache = is_float(cache) && bm_json_get_integer(cache, "num_bits", 8) == 8;
    facts->other_activations = facts->unwritable != NULL; /* all that a group can have of it */
    facts->other_kv_cache = cache && !facts->fp8_kv_cache;
    if (facts->other_kv_cache)
        facts->unwritable = "a KV cache of another type than FP8 (kv_cache_scheme)";
    return bm_read_list(manifest, "ignore", BM_MATCH_START, bm_unquantized(), &declaration->exclusions, err);
}

/* As the library: "ignore", then an equal name, then expressions in alphabetical order, then the class. A class is this
 * dialect's general setting. */
static bm_ruling resolve(bm_declaration *declaration, const bm_module *module) {
    const char *class = bm_is_linear(module) ? "Linear" : module->role == BM_ROLE_EMBEDDING ? "Embedding" : NULL;
    bm_clause *ignored = bm_clauses_find_any(&declaration->exclusions, module);
    bm_clause *ignored_class = bm_clauses_named(&declaration->exclusions, class);
    bm_clause *target = bm_clauses_find_any(&declaration->settings, module);
    if (ignored || ignored_class)
        return bm_ruling_by(ignored ? ignored : ignored_class);
    if (target && class)
        return bm_ruling_by(target);
    const bm_clause *by_class = bm_clauses_named(&declaration->settings, class);
    return (bm_ruling){.verdict = {.scheme = by_class ? by_class->scheme : bm_unquantized(),
                                   .entry = by_class && !bm_is_linear(module) ? by_class->key : NULL},
                       .doubtful = by_class && module->role == BM_ROLE_HEAD}; /* no linear layer to vLLM */
}

const bm_dialect BM_DIALECT_COMPRESSED_TENSORS = {
    .kind = "compressed-tensors",
    .format = &BM_FORMAT_COMPRESSED_TENSORS,
    .traits = BM_DRAFTS_BY_UNIT,
    .detect = detect,
    .read = read_manifest,
    .resolve = resolve,
};
