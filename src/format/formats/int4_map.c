/* The int4 map: one record for each module that is quantized. Any other keeps the form of its release. */
#include "format/manifest/writing.h"

#include <stdio.h>
#include <stdlib.h>

/* ---- Reading ---- */

static bool detect(const bm_json *manifest) {
    return bm_json_get_string(bm_json_first(manifest).value, "kind");
}

/* A "bf16" record has no group size but the one in its label: "int4_group32_asym". */
static bool read_record(bm_declaration *declaration, const bm_json *record, bm_scheme *scheme, bm_error *err) {
    const char *kind = bm_json_get_string(record, "kind"), *method = bm_json_get_string(record, "method");
    if (!kind)
        return bm_fail(err, BITMILL_ERROR_INPUT, "it must be an object with a \"kind\"");
    if (!bm_has_word("asym bf16 sym", kind))
        return bm_refuse_feature(err, "records of kind \"%.100s\"", kind);
    if (bm_equal(kind, "sym"))
        declaration->facts.unwritable = "records of kind \"sym\", whose code offset is not published";
    const char *label = method ? strstr(method, "group") : NULL;
    long group = label ? strtol(label + strlen("group"), NULL, 10) : 0;
    *scheme = bm_scheme_integer(bm_equal(kind, "sym") ? BM_INT : BM_UINT, 4,
                                group > 0 && group <= BM_LARGEST_GROUP ? group : 32);
    scheme->decoded = bm_equal(kind, "bf16");
    return bm_read_number(record, "group_size", 1, BM_LARGEST_GROUP, &scheme->group, err);
}

static bool read_manifest(bm_declaration *declaration, bm_error *err) {
    for (bm_json_member m = bm_json_first(declaration->facts.manifest); m.key; m = bm_json_next(m)) {
        bm_scheme scheme = {0};
        if (!read_record(declaration, m.value, &scheme, err) ||
            !bm_clauses_add(&declaration->settings, m.key, 0, BM_MATCH_NAME, scheme, err))
            return bm_fail_within(err, "\"%s\"", m.key);
    }
    bm_scheme commonest = bm_commonest_scheme(&declaration->settings);
    declaration->facts.base = commonest.kind ? commonest : bm_scheme_named(BM_FORMAT_INT4_MAP.default_scheme);
    return true;
}

static bm_ruling resolve(bm_declaration *declaration, const bm_module *module) {
    bm_clause *clause = bm_clauses_find_own(&declaration->settings, module);
    return clause ? bm_ruling_by(clause) : (bm_ruling){0};
}

const bm_dialect BM_DIALECT_INT4_MAP = {
    .kind = "int4-map",
    .format = &BM_FORMAT_INT4_MAP,
    .traits = BM_APART_FROM_CONFIG | BM_FLOATS_NEED_NO_WORD | BM_OVER_RELEASE | BM_MAY_BE_ALL_FLOATS,
    .also_reads = "fp8 mxfp4",
    .detect = detect,
    .read = read_manifest,
    .resolve = resolve,
};

/* ---- Writing ---- */

static bool has_record(bm_scheme scheme) {
    return scheme.kind == BM_UINT && scheme.bits == 4 && scheme.group && !scheme.activations && !scheme.f32_scales;
}

/* Block FP8, and DeepSeek's MXFP4, in the layouts that the config beside the map declares. */
static bool encode_release(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    bm_scheme scheme = request->scheme;
    const int at = request->kept ? bm_encoding_find(request->kept, BM_SCALES) : -1; /* blocks have no such part */
    const bm_part *scales = at < 0 ? NULL : &request->kept->parts[at];
    bool block = scheme.kind == BM_FP8 && scheme.group && scheme.activations != BM_ACTIVATIONS_STATIC;
    if (scales && (block || scheme.kind == BM_MXFP4) && bm_has_word(".scale .weight_scale_inv", scales->suffix))
        *encoding = *request->kept;
    else if (block)
        *encoding = bm_layout_release(scheme, ".scale", BM_F32);
    else if (scheme.kind == BM_MXFP4)
        *encoding = bm_layout_release(scheme, ".scale", BM_F8_E8M0);
    else
        return bm_cannot_store("int4-map", request, "it holds uint4-gG, beside a release's fp8-block and mxfp4", err);
    return true;
}

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    if (request->scheme.decoded)
        return bm_encode_decoded(request, encoding, err);
    if (has_record(request->scheme) && request->scheme.group % 2 == 0)
        *encoding = bm_layout_int4_map(request->scheme);
    else if (!encode_release(request, encoding, err))
        return false;
    return bm_require_whole_groups(request, err);
}

static bm_scheme adapt(bm_scheme scheme, bm_scheme base) {
    if (!bm_scheme_is_packed(scheme))
        return scheme;
    if (bm_was_raised_past(scheme, base, 4))
        return bm_unquantized();
    bm_scheme adapted = bm_adapt_integer(scheme, base, BM_UINT, BM_WIDTH(4));
    adapted.group = adapted.group ? adapted.group : 32;
    return adapted;
}

static bm_json *new_record(bm_scheme scheme) {
    bm_json *record = bm_json_new_object();
    char method[64];
    snprintf(method, sizeof method, "int4_group%d_asym", scheme.group);
    bm_json_put_string(record, "kind", scheme.decoded ? "bf16" : "asym");
    if (!scheme.decoded)
        bm_json_put_integer(record, "group_size", scheme.group);
    bm_json_put_string(record, "method", method);
    return record;
}

/* The recipe's records that still hold, in its order. */
static bool put_recipe_records(const bm_contents *contents, bm_json *map, bm_error *err) {
    bm_map by_name = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < contents->entry_count; i++)
        ok = bm_map_put(&by_name, contents->entries[i].name, (int64_t)i, err);
    const bm_declaration *recipe = contents->recipe;
    for (size_t i = 0; ok && i < recipe->settings.list.count; i++) {
        const bm_clause *clause = &recipe->settings.list.items[i];
        int64_t index = bm_map_get(&by_name, clause->key);
        bm_scheme scheme = index < 0 ? (bm_scheme){0} : contents->entries[index].scheme;
        if (bm_scheme_equal(scheme, clause->scheme))
            bm_json_put(map, clause->key, bm_json_share(bm_json_get(recipe->facts.manifest, clause->key)));
        else if (has_record(scheme))
            bm_json_put(map, clause->key, new_record(scheme));
    }
    bm_map_free(&by_name);
    return ok;
}

/* Modules of one scheme share a record, since there are tens of thousands. */
static void put_other_records(const bm_contents *contents, bm_json *map) {
    const bm_json *record = NULL;
    bm_scheme recorded = {0};
    for (size_t i = 0; i < contents->entry_count; i++) {
        const bm_entry *entry = &contents->entries[i];
        if (!has_record(entry->scheme) || bm_json_has(map, entry->name))
            continue;
        bool same = bm_scheme_equal(entry->scheme, recorded);
        record = bm_json_put(map, entry->name, same ? bm_json_share(record) : new_record(entry->scheme));
        recorded = entry->scheme;
    }
}

static bool declare_release(const bm_contents *contents, bm_json *config, bm_error *err) {
    const bm_entry *block = NULL;
    for (size_t i = 0; i < contents->entry_count; i++) {
        const bm_entry *entry = &contents->entries[i];
        if (!bm_scheme_is_packed(entry->scheme) || has_record(entry->scheme))
            continue;
        if (entry->module->block)
            bm_json_put_string(config, "expert_dtype", entry->scheme.kind == BM_MXFP4 ? "fp4" : "fp8");
        if (entry->scheme.kind == BM_FP8 && block && !bm_scheme_same_values(block->scheme, entry->scheme))
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                           "int4-map declares one size of FP8 block, but %s and %s differ", block->name, entry->name);
        block = entry->scheme.kind == BM_FP8 ? entry : block;
    }
    if (!block)
        return true;
    bool released = contents->source && contents->source->dialect == &BM_DIALECT_FP8;
    bm_json *settings = bm_json_put(config, "quantization_config",
                                    released ? bm_json_copy(contents->source->facts.manifest) : bm_json_new_object());
    bm_json_remove(settings, "expert_dtype");
    bm_json_put_string(settings, "activation_scheme", "dynamic");
    bm_json_put_string(settings, "fmt", "e4m3");
    bm_json_put_string(settings, "quant_method", "fp8");
    bm_json *size = bm_json_put(settings, "weight_block_size", bm_json_new_array());
    bm_json_append(size, bm_json_new_integer(block->scheme.block_rows));
    bm_json_append(size, bm_json_new_integer(block->scheme.group));
    return true;
}

static bool compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    bm_json *map = bm_json_new_object();
    bool ok = declare_release(contents, bm_config_document(documents, 2), err) &&
              (!bm_recipe_manifest(contents, &BM_DIALECT_INT4_MAP) || put_recipe_records(contents, map, err));
    put_other_records(contents, map);
    return bm_add_manifest(documents, "per_linear_quant.json", map, 2, err) && ok;
}

const bm_format BM_FORMAT_INT4_MAP = {
    .name = "int4-map",
    .container = &BM_CONTAINER_SAFETENSORS,
    .default_scheme = "uint4-g32",
    .bits_kind = BM_UINT,
    .experts = BM_EXPERTS_SEPARATE,
    .metadata = "pt",
    .encode = encode,
    .adapt = adapt,
    .compose = compose,
};
