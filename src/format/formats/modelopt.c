/* NVIDIA ModelOpt's checkpoints. hf_quant_config.json is composed, and config.json's form is derived from it. */
#include "format/formats/modelopt.h"

#include "base/sort.h"
#include "format/manifest/amend.h"

#include <stdio.h>
#include <stdlib.h>

static const char EXCLUSIONS[] = "exclude_modules", LAYERS[] = "quantized_layers";

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    bm_scheme scheme = request->scheme;
    if (scheme.decoded)
        return bm_encode_decoded(request, encoding, err);
    if (!bm_modelopt_algorithm(scheme) || (scheme.f32_scales && scheme.kind != BM_FP8))
        return bm_cannot_store("modelopt", request, "it holds nvfp4, nvfp4-a4, fp8, fp8-channel, fp8-block and mxfp8",
                               err);
    *encoding = bm_layout_modelopt(scheme);
    encoding->grid.input_type = request->dtype;
    return bm_require_linear("modelopt", request, err) && bm_require_whole_groups(request, err);
}

static bm_scheme adapt(bm_scheme scheme, bm_scheme base) {
    (void)base;
    scheme.f32_scales = false;
    if (!bm_scheme_is_packed(scheme) || bm_modelopt_algorithm(scheme))
        return scheme;
    if (scheme.kind == BM_FP8)
        return bm_scheme_named(scheme.group ? "fp8-block" : scheme.block_rows ? "fp8-channel" : "fp8");
    return bm_scheme_named(scheme.bits <= 4 ? "nvfp4" : "fp8");
}

/* ---- hf_quant_config.json ---- */

static bm_json *body_of(const bm_amendment *amendment) {
    return bm_json_get(amendment->manifest, "quantization");
}

static void put_algorithm(bm_json *setting, bm_scheme scheme) {
    bm_json_put_string(setting, "quant_algo", bm_modelopt_algorithm(scheme));
    if (scheme.group)
        bm_json_put_integer(setting, "group_size", scheme.group);
}

/* Whether the name of some quantized module starts with these bytes. `packed` is sorted. */
static bool starts_packed(const bm_names *packed, const char *prefix, size_t length) {
    size_t low = 0, high = packed->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        int order = strncmp(packed->items[middle], prefix, length);
        if (!order)
            return true;
        low = order < 0 ? middle + 1 : low;
        high = order < 0 ? high : middle;
    }
    return false;
}

/* As the exporter: the shortest "p*" or "p.*" that covers no quantized module, or else the name. */
static bool exclude(bm_amendment *amendment, const char *name) {
    const bm_names *packed = amendment->context;
    char pattern[1024];
    snprintf(pattern, sizeof pattern, "%s", name);
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        size_t length = (size_t)(dot - name);
        length += starts_packed(packed, name, length);
        if (!starts_packed(packed, name, length)) {
            snprintf(pattern, sizeof pattern, "%.*s*", (int)length, name);
            break;
        }
    }
    return bm_append_once(amendment, bm_member(body_of(amendment), EXCLUSIONS, bm_json_new_array), pattern);
}

static void prune(bm_amendment *amendment) {
    bm_prune_list(&amendment->draft->exclusions, body_of(amendment), EXCLUSIONS);
    bm_prune_keys(amendment, bm_json_get(body_of(amendment), LAYERS));
}

/* A fused module is listed under its own name too: only some of a runtime's models know their members. */
static bool declare(bm_amendment *amendment, const bm_entry *entry) {
    const bm_module *module = entry->module;
    const char *name = module->block ? module->block : entry->name;
    const char *renamed = module->renamed;
    if (!bm_scheme_is_packed(entry->scheme) && renamed &&
        !bm_append_once(amendment, bm_member(body_of(amendment), EXCLUSIONS, bm_json_new_array), renamed))
        return false;
    if (!bm_scheme_is_packed(entry->scheme))
        return module->role == BM_ROLE_ROUTER
                   ? bm_append_once(amendment, bm_member(body_of(amendment), EXCLUSIONS, bm_json_new_array), name)
                   : exclude(amendment, name);
    bm_json *layers = bm_json_get(body_of(amendment), LAYERS);
    const char *keys[] = {name, module->block ? NULL : module->fused, renamed};
    for (size_t i = 0; layers && i < BM_COUNT(keys); i++)
        if (keys[i] && !bm_json_has(layers, keys[i]))
            put_algorithm(bm_json_put(layers, keys[i], bm_json_new_object()), entry->scheme);
    return true;
}

/* The recipe in the form of hf_quant_config.json, under our name. */
static bm_json *start_manifest(const bm_json *recipe) {
    bool same_form = bm_json_has(recipe, "quantization");
    bm_json *manifest = same_form ? bm_json_copy(recipe) : bm_json_new_object();
    const bm_json *labels = bm_json_get(recipe, "producer");
    bm_json *producer =
        bm_json_put(manifest, "producer", bm_json_first(labels).key ? bm_json_copy(labels) : bm_json_new_object());
    bm_json_put_string(producer, "name", "bitmill");
    bm_json_put_string(producer, "version", BITMILL_VERSION);
    bm_member(manifest, "quantization", bm_json_new_object);
    return manifest;
}

static void put_general(const bm_contents *contents, const bm_json *recipe, bm_json *body) {
    bm_scheme main = bm_main_scheme(contents);
    bool mixed = !bm_is_uniform(contents, main) ||
                 (contents->unnamed_head ? !bm_has_packed_head(contents) : recipe && !contents->recipe->general);
    const char *algorithm = mixed ? "MIXED_PRECISION" : bm_modelopt_algorithm(main);
    bm_json_put_string(body, "quant_algo", main.kind ? algorithm : NULL);
    bm_json_put_string(body, "kv_cache_quant_algo", contents->fp8_kv_cache ? "FP8" : NULL);
    if (!mixed && main.group)
        bm_json_put_integer(body, "group_size", main.group);
    else if (!mixed || bm_json_get_integer(body, "group_size", 16) != 16)
        bm_json_remove(body, "group_size");
    if (bm_json_get(recipe, "ignore") && !bm_json_has(body, EXCLUSIONS))
        bm_json_put_copy(body, EXCLUSIONS, bm_json_get(recipe, "ignore"));
    if (!recipe || !mixed)
        bm_member(body, EXCLUSIONS, bm_json_new_array);
    if (mixed && bm_json_get(recipe, LAYERS))
        bm_json_put_copy(body, LAYERS, bm_json_get(recipe, LAYERS));
    if (mixed && main.kind)
        bm_member(body, LAYERS, bm_json_new_object);
    else
        bm_json_remove(body, LAYERS);
}

/* The exporter's order. */
static bool sort_exclusions(bm_json *body, bm_error *err) {
    const bm_json *list = bm_json_get(body, EXCLUSIONS);
    size_t count = bm_json_count(list);
    const char **patterns = bm_allocate((int64_t)count, sizeof *patterns, err);
    if (!patterns)
        return false;
    for (size_t i = 0; i < count; i++)
        patterns[i] = bm_json_string(bm_json_at(list, i));
    bm_sort(patterns, count, sizeof *patterns, bm_compare_strings);
    bm_json *sorted = bm_json_new_array();
    for (size_t i = 0; i < count; i++)
        bm_json_append(sorted, bm_json_new_string(patterns[i]));
    bm_json_put(body, EXCLUSIONS, sorted);
    free(patterns);
    return true;
}

static bool amend(const bm_contents *contents, bm_json *manifest, bm_error *err) {
    static const bm_amender AMENDER = {&BM_DIALECT_MODELOPT, prune, declare};
    bm_names packed = {.items = bm_allocate((int64_t)contents->entry_count, sizeof(const char *), err)};
    if (!packed.items)
        return false;
    for (size_t i = 0; i < contents->entry_count; i++) {
        const bm_entry *entry = &contents->entries[i];
        if (bm_scheme_is_packed(entry->scheme))
            packed.items[packed.count++] = entry->name;
    }
    bm_sort(packed.items, packed.count, sizeof *packed.items, bm_compare_strings);
    bool ok = bm_amend(&AMENDER, contents, manifest, &packed, err);
    free(packed.items);
    return ok;
}

/* ---- config.json ---- */

static void put_arguments(bm_json *group, const char *key, bm_scheme scheme) {
    bm_json *arguments = bm_json_put(group, key, bm_json_new_object());
    bm_json_put_boolean(arguments, "dynamic", false);
    bm_json_put_integer(arguments, "num_bits", scheme.bits);
    bm_json_put_string(arguments, "type", "float");
    if (scheme.group)
        bm_json_put_integer(arguments, "group_size", scheme.group);
    else if (scheme.block_rows)
        bm_json_put_string(arguments, "strategy", "channel");
}

/* Gives the group's targets. */
static bm_json *add_group(bm_json *groups, bm_scheme scheme) {
    char name[32];
    snprintf(name, sizeof name, "group_%zu", bm_json_count(groups));
    bm_json *group = bm_json_put(groups, name, bm_json_new_object());
    if (scheme.activations == BM_ACTIVATIONS_STATIC)
        put_arguments(group, "input_activations", scheme);
    put_arguments(group, "weights", scheme);
    return bm_json_put(group, "targets", bm_json_new_array());
}

static void put_groups(const bm_declaration *written, bm_json *settings) {
    bm_scheme base = written->facts.base;
    if (written->general && (base.kind == BM_NVFP4 || base.activations == BM_ACTIVATIONS_STATIC))
        bm_json_append(add_group(bm_member(settings, "config_groups", bm_json_new_object), base),
                       bm_json_new_string("Linear"));
    bm_json *by_algorithm = bm_json_new_object();
    for (size_t i = 0; i < written->settings.list.count; i++) {
        const bm_clause *clause = &written->settings.list.items[i];
        const char *algorithm = bm_modelopt_algorithm(clause->scheme);
        if (!bm_json_has(by_algorithm, algorithm))
            bm_json_put(
                by_algorithm, algorithm,
                bm_json_share(add_group(bm_member(settings, "config_groups", bm_json_new_object), clause->scheme)));
        if (!clause->implied)
            bm_json_append(bm_json_get(by_algorithm, algorithm), bm_json_new_string(clause->key));
    }
    bm_json_free(by_algorithm);
}

static bool put_config_form(const bm_json *manifest, bm_json *config, bm_error *err) {
    bm_declaration *written = bm_declaration_new(&BM_DIALECT_MODELOPT, bm_json_share(manifest), err);
    if (!written)
        return false;
    const bm_json *body = bm_json_get(manifest, "quantization"), *exclusions = bm_json_get(body, EXCLUSIONS);
    bm_json *settings = bm_json_put(config, "quantization_config", bm_json_new_object());
    put_groups(written, settings);
    if (bm_json_has(body, LAYERS))
        bm_json_put_copy(settings, LAYERS, bm_json_get(body, LAYERS));
    bm_json_put(settings, "ignore", exclusions ? bm_json_copy(exclusions) : bm_json_new_array());
    bm_json_put_copy(settings, "quant_algo", bm_json_get(body, "quant_algo"));
    if (written->general && written->facts.base.kind == BM_NVFP4)
        bm_json_put_integer(settings, "group_size", written->facts.base.group);
    if (written->facts.fp8_kv_cache)
        put_arguments(settings, "kv_cache_scheme", bm_scheme_named("fp8"));
    bm_json_put_copy(settings, "producer", bm_json_get(manifest, "producer"));
    bm_json_put_string(settings, "quant_method", "modelopt");
    bm_declaration_free(written);
    return true;
}

static bool compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    bm_json *config = bm_config_document(documents, 4);
    if (!bm_main_scheme(contents).kind && !contents->fp8_kv_cache)
        return true;
    const bm_json *recipe = bm_recipe_manifest(contents, &BM_DIALECT_MODELOPT);
    bm_json *manifest = start_manifest(recipe), *body = bm_json_get(manifest, "quantization");
    put_general(contents, recipe, body);
    bool ok = amend(contents, manifest, err);
    if (!bm_json_has(body, LAYERS))
        bm_exclude_tied_head(contents, bm_json_get(body, EXCLUSIONS));
    ok = ok && (recipe || sort_exclusions(body, err)) && put_config_form(manifest, config, err);
    return bm_add_manifest(documents, "hf_quant_config.json", manifest, 4, err) && ok;
}

const bm_format BM_FORMAT_MODELOPT = {
    .name = "modelopt",
    .container = &BM_CONTAINER_SAFETENSORS,
    .default_scheme = "nvfp4",
    .experts = BM_EXPERTS_SEPARATE,
    .fuses_units = true,
    .metadata = "pt",
    .kv_scales = {"k_proj.k_scale", "v_proj.v_scale"},
    .encode = encode,
    .adapt = adapt,
    .compose = compose,
};
