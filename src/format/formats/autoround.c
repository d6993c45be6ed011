/* AutoRound's checkpoints: GPTQ's or AWQ's tensors, with a general setting and overrides in "extra_config". */
#include "format/manifest/amend.h"

#include <ctype.h>

enum { WIDTHS = BM_WIDTH(2) | BM_WIDTH(3) | BM_WIDTH(4) | BM_WIDTH(8), FLOAT_BITS = 16 };

/* ---- Reading ---- */

static bool detect(const bm_json *manifest) {
    return bm_method_is(manifest, "auto-round") || bm_method_is(manifest, "intel/auto-round");
}

/* `scheme` starts as what the setting inherits. */
static bool read_setting(bm_declaration *declaration, const bm_json *setting, bm_scheme *scheme, bm_error *err) {
    const char *type = bm_json_get_string(setting, "data_type");
    if (bm_json_get_integer(setting, "bits", 0) >= FLOAT_BITS) {
        *scheme = bm_unquantized();
        return true;
    }
    if (type && !bm_has_word("int int_sym int_asym rtn_int rtn_int_sym", type))
        return bm_refuse_feature(err, "AutoRound's data_type \"%.100s\"", type);
    if (bm_json_get_integer(setting, "act_bits", FLOAT_BITS) < FLOAT_BITS) {
        declaration->facts.unwritable = "quantized activations (act_bits)";
        declaration->facts.other_activations = true;
    }
    bool symmetric = scheme->kind == BM_INT;
    bool ok = bm_read_number(setting, "bits", 2, 8, &scheme->bits, err) &&
              bm_read_group(setting, "group_size", &scheme->group, err) &&
              bm_read_flag(setting, "sym", &symmetric, err);
    scheme->kind = symmetric ? BM_INT : BM_UINT;
    return ok;
}

/* The loader searches for every key that names no linear layer. One that spells out a path within a layer is taken to
 * be a name, which spares a list of 30,000 names from being tried as expressions. */
static unsigned matching_of(const char *key) {
    if (strpbrk(key, BM_REGEX_SPECIALS))
        return BM_MATCH_SEARCH;
    for (const char *dot = strchr(key, '.'); dot; dot = strchr(dot + 1, '.')) {
        const char *after = dot + 1 + strspn(dot + 1, "0123456789");
        if (after > dot + 1 && *after == '.' && isalpha((unsigned char)after[1]) && !bm_ends_with(key, "."))
            return BM_MATCH_SEGMENTS;
    }
    return BM_MATCH_SEARCH;
}

static bool read_manifest(bm_declaration *declaration, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest, *extra = bm_json_get(manifest, "extra_config");
    bm_declared *facts = &declaration->facts;
    facts->base = bm_scheme_named("int4-g128");
    if (!read_setting(declaration, manifest, &facts->base, err) ||
        !bm_expect(manifest, "extra_config", BM_JSON_OBJECT, err) ||
        !bm_read_blocks(declaration, "block_name_to_quantize", err) ||
        !bm_read_blocks(declaration, "to_quant_block_names", err))
        return false;
    const char *packing = bm_json_get_string(manifest, "packing_format");
    packing = packing ? packing : bm_json_get_string(manifest, "backend");
    declaration->zeros_less_one = !packing || (strstr(packing, "gptq") && !strstr(packing, "gptqmodel"));
    if (bm_json_get_integer(manifest, "iters", 200) > 0)
        facts->method = "AutoRound's tuning";
    for (bm_json_member m = bm_json_first(extra); m.key; m = bm_json_next(m)) {
        bm_scheme scheme = bm_scheme_is_quantized(facts->base) ? facts->base : bm_scheme_named("int4-g128");
        if (!bm_expect(extra, m.key, BM_JSON_OBJECT, err))
            return false;
        if (!read_setting(declaration, m.value, &scheme, err) ||
            !bm_clauses_add(&declaration->settings, m.key, 0, matching_of(m.key), scheme, err))
            return bm_fail_within(err, "\"%s\"", m.key);
    }
    return true;
}

static bm_ruling resolve(bm_declaration *declaration, const bm_module *module) {
    bm_clause *clause = bm_clauses_find_any(&declaration->settings, module);
    bool applies = clause && (bm_is_linear(module) || !bm_scheme_is_quantized(clause->scheme));
    return applies ? bm_ruling_by(clause) : bm_ruling_in_blocks(declaration, module);
}

static bool is_packed_as_awq(const bm_encoding *encoding) {
    return encoding->parts[0].arrangement == BM_BY_COLUMNS_AWQ;
}

static void label(const bm_encoding *encoding, bool less_one, bool reordered, bm_json *manifest) {
    (void)reordered;
    bm_json_put_string(manifest, "packing_format",
                       is_packed_as_awq(encoding) ? "auto_round:auto_awq"
                       : less_one                 ? "auto_round:auto_gptq"
                                                  : "auto_round");
}

static bm_name misfit(const bm_encoding *encoding, const bm_json *manifest) {
    const char *packing = bm_json_get_string(manifest, "packing_format");
    bool awq = is_packed_as_awq(encoding);
    if (awq == (packing && strstr(packing, "awq")))
        return bm_name_of("%s", "");
    return bm_name_of("it is packed as in %s, but \"packing_format\" is %s", awq ? "AWQ" : "GPTQ",
                      packing ? packing : "absent");
}

const bm_dialect BM_DIALECT_AUTOROUND = {
    .kind = "autoround",
    .format = &BM_FORMAT_AUTOROUND,
    .label = label,
    .misfit = misfit,
    .detect = detect,
    .read = read_manifest,
    .resolve = resolve,
};

/* ---- Writing ---- */

/* One packing serves the whole model, and the main scheme chooses it, as in AutoRound. */
typedef enum { GPTQ_PACKING, AWQ_PACKING, OWN_PACKING } packing;

static const char *const PACKINGS[] = {"auto_round:auto_gptq", "auto_round:auto_awq", "auto_round"};

static packing packing_for(bm_scheme base) {
    return base.kind != BM_UINT ? GPTQ_PACKING : base.bits == 4 ? AWQ_PACKING : OWN_PACKING;
}

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    bm_scheme scheme = request->scheme;
    packing chosen = packing_for(request->base);
    if (scheme.decoded)
        return bm_encode_decoded(request, encoding, err);
    if (!bm_require_qweight("autoround", request, WIDTHS, 32, err))
        return false;
    if (chosen == GPTQ_PACKING && scheme.kind == BM_UINT)
        return bm_cannot_store("autoround", request, "beside a symmetric main scheme its loaders take only int", err);
    if (chosen == AWQ_PACKING && scheme.bits != 4)
        return bm_cannot_store("autoround", request,
                               "a main scheme of uint4 is packed as AWQ, which has no other width; use int4", err);
    *encoding = chosen == AWQ_PACKING ? bm_layout_awq(scheme) : bm_layout_gptq(scheme, chosen == GPTQ_PACKING, false);
    return true;
}

static bm_scheme adapt(bm_scheme scheme, bm_scheme base) {
    if (!bm_scheme_is_packed(scheme))
        return scheme;
    if (packing_for(base) == AWQ_PACKING && scheme.bits > 4)
        return bm_unquantized();
    return bm_adapt_integer(scheme, base, base.kind == BM_UINT && scheme.kind != BM_INT ? BM_UINT : BM_INT,
                            packing_for(base) == AWQ_PACKING ? BM_WIDTH(4) : WIDTHS);
}

static void put_setting(bm_json *setting, bm_scheme scheme) {
    bool packed = bm_scheme_is_packed(scheme);
    bm_json_put_integer(setting, "bits", packed ? scheme.bits : FLOAT_BITS);
    bm_json_put_string(setting, "data_type", packed ? "int" : "fp");
    if (packed) {
        bm_json_put_integer(setting, "group_size", scheme.group ? scheme.group : -1);
        bm_json_put_boolean(setting, "sym", scheme.kind == BM_INT);
    }
}

static void prune(bm_amendment *amendment) {
    bm_prune_keys(amendment, bm_json_get(amendment->manifest, "extra_config"));
}

/* Runtimes ask for a layer's experts under the name of their block, and some of their models for a fused module under
 * its own name only. */
static bool declare(bm_amendment *amendment, const bm_entry *entry) {
    const bm_module *module = entry->module;
    bool is_end = module->role == BM_ROLE_EMBEDDING || module->role == BM_ROLE_HEAD;
    if (is_end && !bm_scheme_is_packed(entry->scheme))
        return true;
    bm_json *extra = bm_member(amendment->manifest, "extra_config", bm_json_new_object);
    const char *unit = module->block ? module->block : module->fused;
    if (unit && !bm_json_has(extra, unit))
        put_setting(bm_json_put(extra, unit, bm_json_new_object()), entry->scheme);
    if (module->renamed && !bm_json_has(extra, module->renamed))
        put_setting(bm_json_put(extra, module->renamed, bm_json_new_object()), entry->scheme);
    if (!entry->stack)
        put_setting(bm_json_put(extra, entry->name, bm_json_new_object()), entry->scheme);
    return true;
}

static bool compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    static const bm_amender AMENDER = {&BM_DIALECT_AUTOROUND, prune, declare};
    bm_json *config = bm_config_document(documents, 2);
    bm_scheme main = bm_main_scheme(contents);
    if (!main.kind)
        return true;
    const bm_json *recipe = bm_recipe_manifest(contents, &BM_DIALECT_AUTOROUND);
    bm_json *manifest = recipe ? bm_json_copy(recipe) : bm_json_new_object();
    if (!recipe || !bm_scheme_same_values(contents->recipe->facts.base, contents->base))
        put_setting(manifest, main);
    bm_json_put_integer(manifest, "iters", 0); /* of AutoRound's tuning, whichever rounding ran */
    bm_remove_run_settings(manifest);
    bm_json_put_string(manifest, "autoround_version", BM_WRITER);
    bm_json_put_string(manifest, "quant_method", "auto-round");
    bm_json_put_string(manifest, "packing_format", PACKINGS[packing_for(contents->base)]);
    bool ok = bm_amend(&AMENDER, contents, manifest, NULL, err);
    bm_json_put(config, "quantization_config", bm_json_share(manifest));
    return bm_add_manifest(documents, "quantization_config.json", manifest, 2, err) && ok;
}

const bm_format BM_FORMAT_AUTOROUND = {
    .name = "autoround",
    .container = &BM_CONTAINER_SAFETENSORS,
    .default_scheme = "int4-g128",
    .bits_kind = BM_INT,
    .experts = BM_EXPERTS_SEPARATE,
    .fuses_units = true,
    .metadata = "pt",
    .encode = encode,
    .adapt = adapt,
    .compose = compose,
};
