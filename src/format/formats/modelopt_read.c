/* ModelOpt's two forms of config: hf_quant_config.json, and "quantization_config" in config.json. */
#include "format/formats/modelopt.h"

#include <strings.h>

static const struct {
    const char *name, *scheme;
} ALGORITHMS[] = {
    {"NVFP4", "nvfp4-a4"},
    {"W4A16_NVFP4", "nvfp4"},
    {"FP8", "fp8"},
    {"FP8_PER_CHANNEL_PER_TOKEN", "fp8-channel"},
    {"fp8_pb_wo", "fp8-block"},
    {"MXFP8", "mxfp8:dynamic"},
};

/* Its names tell only whether an input scale is stored. */
static bm_scheme as_declared(bm_scheme scheme) {
    if (scheme.bits == 8 && scheme.activations == BM_ACTIVATIONS_FLOAT)
        scheme.activations = BM_ACTIVATIONS_DYNAMIC;
    scheme.f32_scales = false;
    return scheme;
}

const char *bm_modelopt_algorithm(bm_scheme scheme) {
    static _Thread_local bm_scheme known[BM_COUNT(ALGORITHMS)]; /* this runs for every module */
    for (size_t i = 0; i < BM_COUNT(ALGORITHMS); i++) {
        if (!known[i].kind)
            known[i] = bm_scheme_named(ALGORITHMS[i].scheme);
        if (bm_scheme_equal(as_declared(scheme), known[i]))
            return ALGORITHMS[i].name;
    }
    return NULL;
}

static const bm_json *body_of(const bm_json *manifest) {
    return bm_json_has(manifest, "quant_algo") ? manifest : bm_json_get(manifest, "quantization");
}

static bool detect(const bm_json *manifest) {
    return bm_json_has(body_of(manifest), "quant_algo");
}

static bool read_algorithm(const bm_json *setting, bm_scheme *scheme, bm_error *err) {
    const char *name = bm_json_get_string(setting, "quant_algo");
    if (!name)
        return bm_fail(err, BITMILL_ERROR_INPUT, "\"quant_algo\" must be a name such as \"NVFP4\"");
    for (size_t i = 0; i < BM_COUNT(ALGORITHMS); i++) {
        if (strcasecmp(name, ALGORITHMS[i].name) != 0)
            continue;
        *scheme = bm_scheme_named(ALGORITHMS[i].scheme);
        return scheme->kind != BM_NVFP4 || bm_json_get_integer(setting, "group_size", 16) == 16 ||
               bm_refuse_feature(err, "NVFP4 with a group_size other than 16");
    }
    return bm_refuse_feature(err, "ModelOpt's quant_algo \"%.100s\"", name);
}

/* vLLM runs a uniform NVFP4 file as weight-only if it has groups and none of them has activations. */
static bool has_only_weights(const bm_json *groups) {
    for (bm_json_member m = bm_json_first(groups); m.key; m = bm_json_next(m))
        if (bm_json_get(m.value, "input_activations"))
            return false;
    return bm_json_count(groups);
}

static void read_kv_cache(const bm_json *body, bm_declared *facts) {
    const bm_json *setting = bm_json_get(body, "kv_cache_quant_algo");
    setting = setting ? setting : bm_json_get(body, "kv_cache_scheme");
    const char *name = bm_json_string(setting);
    facts->fp8_kv_cache = name ? !strcasecmp(name, "FP8")
                               : bm_json_get_integer(setting, "num_bits", 0) == 8 &&
                                     bm_equal(bm_json_get_string(setting, "type"), "float");
    facts->other_kv_cache = setting && !facts->fp8_kv_cache && !(name && !strcasecmp(name, "none"));
    if (facts->other_kv_cache)
        facts->unwritable = "a KV cache of another type than FP8 (kv_cache_quant_algo)";
}

/* The first entry that names one expert speaks for the whole block, so it is listed again under the block's name. */
static bool imply_blocks(bm_declaration *declaration, bm_clauses *clauses, bm_error *err) {
    for (size_t i = 0, listed = clauses->list.count; i < listed; i++) {
        bm_clause entry = clauses->list.items[i];
        const char *experts = strstr(entry.key, ".experts.");
        size_t length = experts ? (size_t)(experts - entry.key) + strlen(".experts") : 0;
        if (!experts || bm_map_get_prefix(&clauses->by_text, entry.key, length) >= 0)
            continue;
        const char *block = bm_arena_copy_prefix(&declaration->arena, entry.key, length, err);
        bm_clause *clause = block ? bm_clauses_add(clauses, block, 0, BM_MATCH_NAME, entry.scheme, err) : NULL;
        if (!clause)
            return false;
        clause->implied = true;
    }
    return true;
}

static bool read_layers(bm_declaration *declaration, const bm_json *body, bm_error *err) {
    const bm_json *layers = bm_json_get(body, "quantized_layers");
    if (bm_json_type_of(layers) != BM_JSON_OBJECT)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "MIXED_PRECISION needs an object \"quantized_layers\"; use the model's hf_quant_config.json");
    for (bm_json_member m = bm_json_first(layers); m.key; m = bm_json_next(m)) {
        bm_scheme scheme = {0};
        if (!read_algorithm(m.value, &scheme, err) ||
            !bm_clauses_add(&declaration->settings, m.key, 0, BM_MATCH_NAME, scheme, err))
            return bm_fail_within(err, "\"%s\"", m.key);
    }
    declaration->facts.base = bm_commonest_scheme(&declaration->settings);
    for (size_t i = declaration->settings.list.count; i--;) /* one key for experts stands for hundreds of matrices */
        if (bm_ends_with(declaration->settings.list.items[i].key, ".experts"))
            declaration->facts.base = declaration->settings.list.items[i].scheme;
    return true;
}

/* Where ModelOpt quantizes the experts of an FP8 release again, it adds its keys to the release's own settings. Its
 * exclusions then name what stays FP8. */
static bool read_release(bm_declaration *declaration, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest;
    if (!BM_DIALECT_FP8.detect(manifest) || declaration->facts.base.bits != 4)
        return true;
    declaration->beneath = bm_declaration_new(&BM_DIALECT_FP8, bm_json_share(manifest), err);
    return declaration->beneath != NULL;
}

static bool read_manifest(bm_declaration *declaration, bm_error *err) {
    const bm_json *body = body_of(declaration->facts.manifest);
    const char *algorithm = bm_json_get_string(body, "quant_algo");
    bm_scheme *base = &declaration->facts.base;
    declaration->general = algorithm && strcasecmp(algorithm, "MIXED_PRECISION") != 0;
    bool ok = true;
    if (declaration->general)
        ok = read_algorithm(body, base, err);
    else if (bm_json_get(body, "quant_algo")) /* null where only the KV cache is quantized */
        ok = bm_expect(body, "quant_algo", BM_JSON_STRING, err) && read_layers(declaration, body, err);
    if (declaration->general && base->kind == BM_NVFP4 && has_only_weights(bm_json_get(body, "config_groups")))
        base->activations = BM_ACTIVATIONS_FLOAT;
    read_kv_cache(body, &declaration->facts);
    ok = ok && bm_read_list(body, bm_json_has(body, "exclude_modules") ? "exclude_modules" : "ignore",
                            BM_MATCH_SUBSTRING | BM_MATCH_GLOB, bm_unquantized(), &declaration->exclusions, err);
    declaration->facts.entries = (int64_t)(declaration->settings.list.count + declaration->exclusions.list.count);
    return ok && read_release(declaration, err) && imply_blocks(declaration, &declaration->settings, err) &&
           imply_blocks(declaration, &declaration->exclusions, err);
}

static bm_ruling resolve(bm_declaration *declaration, const bm_module *module) {
    bm_clause *exclusion = bm_clauses_find_any(&declaration->exclusions, module);
    bm_clause *setting = bm_clauses_find_any(&declaration->settings, module);
    if (exclusion || setting)
        return bm_ruling_by(exclusion ? exclusion : setting);
    if (!declaration->general)
        return (bm_ruling){0};
    return bm_ruling_of(bm_is_linear(module) ? declaration->facts.base : bm_unquantized());
}

const bm_dialect BM_DIALECT_MODELOPT = {
    .kind = "modelopt",
    .format = &BM_FORMAT_MODELOPT,
    .traits = BM_OVER_RELEASE | BM_FILE_BEFORE_CONFIG | BM_FOUND_BESIDE_CONFIG | BM_LOADERS_DEFINE_IT,
    .detect = detect,
    .read = read_manifest,
    .resolve = resolve,
    .as_declared = as_declared,
};
