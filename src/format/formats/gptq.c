/* GPTQ's checkpoints: a general setting, and expressions in "dynamic" for the modules that differ. */
#include "format/formats/gptq.h"

#include "format/manifest/amend.h"

#include <strings.h>

enum { WIDTHS = BM_WIDTH(2) | BM_WIDTH(3) | BM_WIDTH(4) | BM_WIDTH(8) };

static const char LEAVES[] = "modules_in_block_to_quantize";

/* ---- Reading ---- */

static bool detect(const bm_json *manifest) {
    bool has_own_keys =
        bm_json_has(manifest, "desc_act") || bm_json_has(manifest, "damp_percent") || bm_json_has(manifest, "sym");
    return bm_method_is(manifest, "gptq") ||
           (!bm_json_has(manifest, "quant_method") && bm_json_has(manifest, "bits") && has_own_keys);
}

/* `scheme` starts as what the setting inherits. */
static bool read_setting(bm_declaration *declaration, const bm_json *setting, bm_scheme *scheme, bm_error *err) {
    bool symmetric = scheme->kind == BM_INT, ordered = false;
    if (!bm_read_number(setting, "bits", 2, 8, &scheme->bits, err) ||
        !bm_read_group(setting, "group_size", &scheme->group, err) || !bm_read_flag(setting, "sym", &symmetric, err) ||
        !bm_read_flag(setting, "desc_act", &ordered, err))
        return false;
    scheme->kind = symmetric ? BM_INT : BM_UINT;
    if (ordered)
        declaration->facts.method = "GPTQ's error feedback in activation order (desc_act)";
    declaration->reordered |=
        ordered && scheme->group && !bm_json_get_boolean(declaration->facts.manifest, "static_groups", false);
    return WIDTHS & BM_WIDTH(scheme->bits) || bm_refuse_feature(err, "GPTQ with %d bits", scheme->bits);
}

static bool read_layout(bm_declaration *declaration, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest;
    const char *layout = bm_json_get_string(manifest, "checkpoint_format");
    const char *words = bm_json_get_string(manifest, "pack_dtype");
    layout = layout ? layout : bm_json_get_string(manifest, "format");
    if (bm_json_get_boolean(manifest, "is_marlin_format", false))
        layout = "marlin";
    declaration->zeros_less_one = !layout || !strcasecmp(layout, "gptq");
    if (!declaration->zeros_less_one && strcasecmp(layout, "gptq_v2") != 0)
        return bm_refuse_feature(err, "GPTQ's checkpoint_format \"%.100s\"", layout);
    if (words && !bm_ends_with(words, "int32"))
        return bm_refuse_feature(err, "GPTQ's pack_dtype \"%.100s\"", words);
    return !bm_json_get(manifest, "rotation") || bm_refuse_feature(err, "rotated weights (\"rotation\")");
}

static bool read_manifest(bm_declaration *declaration, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest, *dynamic = bm_json_get(manifest, "dynamic");
    bm_declared *facts = &declaration->facts;
    facts->base = bm_scheme_named("int4-channel");
    if (bm_json_get_integer(manifest, "iters", 1) && !bm_json_get(bm_json_get(manifest, "meta"), "rounding"))
        facts->method = bm_json_has(manifest, "autoround_version") ? "AutoRound's tuning" : "GPTQ's error feedback";
    if (!read_setting(declaration, manifest, &facts->base, err) || !read_layout(declaration, err) ||
        !bm_read_flag(manifest, "lm_head", &declaration->head, err) ||
        !bm_read_blocks(declaration, "block_name_to_quantize", err) ||
        !bm_read_list(manifest, LEAVES, BM_MATCH_SUBSTRING, facts->base, &declaration->leaves, err) ||
        !bm_expect(manifest, "dynamic", BM_JSON_OBJECT, err))
        return false;
    for (bm_json_member m = bm_json_first(dynamic); m.key; m = bm_json_next(m)) {
        bool excludes = bm_starts_with(m.key, "-:");
        bm_scheme scheme = excludes ? bm_unquantized() : facts->base;
        size_t marker = excludes || bm_starts_with(m.key, "+:") ? 2 : 0;
        if (!excludes && !bm_expect(dynamic, m.key, BM_JSON_OBJECT, err))
            return false;
        if ((!excludes && !read_setting(declaration, m.value, &scheme, err)) ||
            !bm_clauses_add(excludes ? &declaration->exclusions : &declaration->settings, m.key, marker, BM_MATCH_START,
                            scheme, err))
            return bm_fail_within(err, "\"%s\"", m.key);
    }
    return true;
}

static bool precedes(const bm_declaration *declaration, const bm_clause *a, const bm_clause *b) {
    bm_json_member m = bm_json_first(bm_json_get(declaration->facts.manifest, "dynamic"));
    while (m.key && m.key != a->key && m.key != b->key)
        m = bm_json_next(m);
    return m.key == a->key;
}

/* As GPTQModel, which tries exclusions first. An override changes a module that is quantized, and adds none. */
static bm_ruling resolve(bm_declaration *declaration, const bm_module *module) {
    bm_clause *exclusion = bm_clauses_find_any(&declaration->exclusions, module);
    bm_clause *setting = bm_clauses_find_any(&declaration->settings, module);
    if (exclusion &&
        !(setting && declaration->settings.habits & BM_IN_FILE_ORDER && precedes(declaration, setting, exclusion)))
        return bm_ruling_by(exclusion);
    bm_ruling general = bm_ruling_in_blocks(declaration, module);
    return setting && (bm_scheme_is_quantized(general.verdict.scheme) || general.doubtful) ? bm_ruling_by(setting)
                                                                                           : general;
}

static void label(const bm_encoding *encoding, bool less_one, bool reordered, bm_json *manifest) {
    (void)encoding;
    bm_json_put_string(manifest, "checkpoint_format", less_one ? "gptq" : "gptq_v2");
    if (bm_json_has(manifest, "format"))
        bm_json_put_string(manifest, "format", less_one ? "gptq" : "gptq_v2");
    if (reordered)
        bm_json_put_boolean(manifest, "desc_act", true);
}

const bm_dialect BM_DIALECT_GPTQ = {
    .kind = "gptq",
    .format = &BM_FORMAT_GPTQ,
    .traits = BM_FOUND_BESIDE_CONFIG,
    .label = label,
    .tensors_decide = true,
    .detect = detect,
    .read = read_manifest,
    .resolve = resolve,
};

/* ---- Writing ---- */

/* The first layout stores zero points less one, and so cannot hold a zero point of 0. Loaders of symmetric weights
 * expect it; those of asymmetric weights take the second. */
static bool is_first_layout(bm_scheme base) {
    return base.kind != BM_UINT;
}

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    if (request->scheme.decoded)
        return bm_encode_decoded(request, encoding, err);
    *encoding = bm_layout_gptq(request->scheme, is_first_layout(request->base), true);
    return bm_require_qweight("gptq", request, WIDTHS, 32, err);
}

static bm_scheme adapt(bm_scheme scheme, bm_scheme base) {
    return bm_scheme_is_packed(scheme)
               ? bm_adapt_integer(scheme, base, scheme.kind == BM_UINT ? BM_UINT : BM_INT, WIDTHS)
               : scheme;
}

static void put_setting(bm_json *setting, bm_scheme scheme) {
    bm_json_put_integer(setting, "bits", scheme.bits);
    bm_json_put_integer(setting, "group_size", scheme.group ? scheme.group : -1);
    bm_json_put_boolean(setting, "sym", scheme.kind == BM_INT);
}

static void put_leaf(bm_json *leaves, bm_entry entry, const char *name) {
    entry.name = name;
    bm_json_put_null(leaves, bm_name_in_layer(&entry) ? bm_name_in_layer(&entry) : name);
}

/* vLLM looks for its own names in the list: a unit's, or each member's if it knows them. */
static void put_renamed_leaves(bm_json *leaves, const bm_entry *entry) {
    const char *renamed = entry->module->renamed, *block = entry->module->block;
    if (renamed && block && bm_starts_with(entry->name, block))
        put_leaf(leaves, *entry, bm_name_of("%s%s", renamed, entry->name + strlen(block)).text);
    if (!renamed || block)
        return;
    put_leaf(leaves, *entry, renamed);
    if (entry->module->fused)
        put_leaf(leaves, *entry,
                 bm_name_of("%.*s.%s", bm_parent_length(renamed), renamed, bm_after_last(entry->name, '.')).text);
}

/* Even where gate and up are stored as one, vLLM may look for each, and finds them only in the list. */
static bool put_halves(bm_json *leaves, const bm_entry *entry) {
    if (entry->module->block || !bm_ends_with(entry->name, ".gate_up_proj"))
        return false;
    for (bm_projection half = BM_GATE; half <= BM_UP; half++)
        put_leaf(leaves, *entry,
                 bm_name_of("%.*s.%s", bm_parent_length(entry->name), entry->name, BM_PROJECTION_NAMES[half]).text);
    return true;
}

/* transformers reads no exclusion but this list of what is quantized in every layer. */
static void put_leaves(const bm_contents *contents, bm_json *manifest) {
    bm_json *leaves = bm_json_new_object();
    bool needed = bm_json_get(manifest, LEAVES);
    int64_t lone_keys = 0; /* vLLM looks for a layer's v_proj, even where its keys serve as values */
    for (size_t i = 0; i < contents->entry_count; i++) {
        const bm_entry *entry = &contents->entries[i];
        const char *leaf = bm_name_in_layer(entry);
        if (bm_scheme_is_packed(entry->scheme)) {
            put_leaf(leaves, *entry, entry->name);
            put_renamed_leaves(leaves, entry);
            needed |= put_halves(leaves, entry) || (entry->module->block && entry->module->renamed);
            lone_keys += bm_ends_with(entry->name, ".k_proj") - bm_ends_with(entry->name, ".v_proj");
        } else {
            needed |= leaf && bm_is_linear(entry->module) && !bm_role_is_tower(entry->module->role);
        }
    }
    if (needed || lone_keys) {
        bm_json *list = bm_json_append(bm_json_put(manifest, LEAVES, bm_json_new_array()), bm_json_new_array());
        for (bm_json_member m = bm_json_first(leaves); m.key; m = bm_json_next(m))
            bm_json_append(list, bm_json_new_string(m.key));
    }
    bm_json_free(leaves);
}

static void prune(bm_amendment *amendment) {
    bm_prune_keys(amendment, bm_json_get(amendment->manifest, "dynamic"));
}

/* vLLM tries the expressions on its own names, so a fused or renamed module's is listed too. */
static bool declare(bm_amendment *amendment, const bm_entry *entry) {
    const bm_module *module = entry->module;
    bool packed = bm_scheme_is_packed(entry->scheme);
    if (!packed && (module->role == BM_ROLE_EMBEDDING || module->role == BM_ROLE_HEAD))
        return true;
    bm_json *dynamic = bm_member(amendment->manifest, "dynamic", bm_json_new_object);
    const char *names[] = {module->block ? NULL : entry->name, module->block ? module->block : module->fused,
                           module->renamed};
    bm_text key = {0};
    for (size_t i = 0; i < BM_COUNT(names); i++) {
        if (!names[i])
            continue;
        bm_text_clear(&key);
        bm_text_append(&key, packed ? "+:" : "-:");
        bm_append_expression(&key, names[i], module->block);
        if (bm_json_has(dynamic, bm_text_string(&key)))
            continue;
        bm_json *setting = bm_json_put(dynamic, bm_text_string(&key), bm_json_new_object());
        if (packed)
            put_setting(setting, entry->scheme);
    }
    bool ok = bm_text_check(&key, amendment->err);
    bm_text_free(&key);
    return ok;
}

/* vLLM takes the first expression that matches, and GPTQModel any exclusion before that: this makes them agree. */
static void put_exclusions_first(bm_json *manifest) {
    const bm_json *dynamic = bm_json_get(manifest, "dynamic");
    if (!dynamic)
        return;
    bm_json *ordered = bm_json_new_object();
    for (int exclusions = 1; exclusions >= 0; exclusions--) {
        for (bm_json_member m = bm_json_first(dynamic); m.key; m = bm_json_next(m)) {
            if (bm_starts_with(m.key, "-:") != exclusions)
                continue;
            bm_json_put_copy(ordered, m.key, m.value);
            bm_json_remove(bm_json_get(ordered, m.key), "desc_act");
        }
    }
    bm_json_put(manifest, "dynamic", ordered);
}

static void put_header(const bm_contents *contents, bool fresh, bm_json *manifest) {
    const char *layout = is_first_layout(contents->base) ? "gptq" : "gptq_v2";
    bm_remove_run_settings(manifest);
    bm_json_put_boolean(manifest, "desc_act", false);
    bm_json_put_string(manifest, "quant_method", "gptq");
    if (fresh || bm_json_has(manifest, "lm_head") || bm_has_packed_head(contents))
        bm_json_put_boolean(manifest, "lm_head", bm_has_packed_head(contents));
    if (fresh || bm_json_has(manifest, "checkpoint_format") || !is_first_layout(contents->base))
        bm_json_put_string(manifest, "checkpoint_format", layout);
    if (bm_json_has(manifest, "format"))
        bm_json_put_string(manifest, "format", layout);
    bm_json *meta = bm_json_put(manifest, "meta", bm_json_new_object());
    bm_json_append(bm_json_put(meta, "quantizer", bm_json_new_array()), bm_json_new_string("bitmill:" BITMILL_VERSION));
    bm_json_put_string(meta, "rounding", contents->rounding);
}

/* Experts that share a scheme give it, since some kernels of experts read nothing but the general setting. */
bm_scheme bm_gptq_general(const bm_contents *contents) {
    bm_scheme main = bm_main_scheme(contents), experts = {0};
    if (bm_recipe_manifest(contents, &BM_DIALECT_GPTQ) &&
        bm_scheme_same_values(contents->recipe->facts.base, contents->base))
        main = contents->base;
    for (const bm_entry *entry = contents->entries; entry < contents->entries + contents->entry_count; entry++) {
        if (!entry->module->block || !bm_scheme_is_packed(entry->scheme))
            continue;
        if (experts.kind && !bm_scheme_equal(experts, entry->scheme))
            return main;
        experts = entry->scheme;
    }
    return experts.kind == main.kind ? experts : main;
}

static bool compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    static const bm_amender AMENDER = {&BM_DIALECT_GPTQ, prune, declare};
    bm_json *config = bm_config_document(documents, 2);
    if (!bm_main_scheme(contents).kind)
        return true;
    const bm_json *recipe = bm_recipe_manifest(contents, &BM_DIALECT_GPTQ);
    bm_json *manifest = recipe ? bm_json_copy(recipe) : bm_json_new_object();
    put_setting(manifest, bm_gptq_general(contents));
    put_header(contents, !recipe, manifest);
    if (!recipe || !bm_covers_packed(&BM_DIALECT_GPTQ, contents, manifest)) {
        bm_json_remove(manifest, "block_name_to_quantize");
        put_leaves(contents, manifest);
    }
    bool ok = bm_amend(&AMENDER, contents, manifest, NULL, err);
    put_exclusions_first(manifest);
    bm_json_put(config, "quantization_config", bm_json_share(manifest));
    return bm_add_manifest(documents, "quantize_config.json", manifest, 2, err) && ok;
}

const bm_format BM_FORMAT_GPTQ = {
    .name = "gptq",
    .container = &BM_CONTAINER_SAFETENSORS,
    .keeps_column_order = true,
    .default_scheme = "int4-g128",
    .bits_kind = BM_INT,
    .experts = BM_EXPERTS_SEPARATE,
    .fuses_units = true,
    .metadata = "pt",
    .encode = encode,
    .adapt = adapt,
    .compose = compose,
};
