/* AWQ's checkpoints, in the GEMM layout: one scheme, and a list of the modules that stay in float. */
#include "format/manifest/amend.h"

#include <strings.h>

static const char EXCLUSIONS[] = "modules_to_not_convert";

static bool detect(const bm_json *manifest) {
    return bm_method_is(manifest, "awq") || (!bm_json_has(manifest, "quant_method") && bm_json_has(manifest, "w_bit"));
}

static bool read_manifest(bm_declaration *declaration, bm_error *err) {
    const bm_json *manifest = declaration->facts.manifest;
    bm_scheme *base = &declaration->facts.base;
    bool zero_point = true, symmetric = false;
    *base = bm_scheme_named("uint4-g128");
    if (!bm_read_number(manifest, "w_bit", 2, 8, &base->bits, err) ||
        !bm_read_number(manifest, "bits", 2, 8, &base->bits, err) ||
        !bm_read_group(manifest, "q_group_size", &base->group, err) ||
        !bm_read_group(manifest, "group_size", &base->group, err) ||
        !bm_read_flag(manifest, "zero_point", &zero_point, err) || !bm_read_flag(manifest, "sym", &symmetric, err))
        return false;
    base->kind = symmetric || !zero_point ? BM_INT : BM_UINT;
    const char *version = bm_json_get_string(manifest, "version");
    if (version && strcasecmp(version, "gemm") != 0)
        return bm_refuse_feature(err, "AWQ's version \"%.100s\"; only GEMM is read", version);
    if (base->bits != 4)
        return bm_refuse_feature(err, "AWQ with %d bits", base->bits);
    if (bm_json_get_integer(manifest, "iters", 1) && !bm_equal(bm_json_get_string(manifest, "provider"), "bitmill"))
        declaration->facts.method =
            bm_json_has(manifest, "autoround_version") ? "AutoRound's tuning" : "AWQ's scaling of input channels";
    return bm_read_blocks(declaration, "to_quant_block_names", err) &&
           bm_read_list(manifest, EXCLUSIONS, BM_MATCH_SUBSTRING, bm_unquantized(), &declaration->exclusions, err);
}

static bm_ruling resolve(bm_declaration *declaration, const bm_module *module) {
    bm_clause *clause = bm_clauses_find_any(&declaration->exclusions, module);
    return clause ? bm_ruling_by(clause) : bm_ruling_in_blocks(declaration, module);
}

/* Symmetric weights have their zero points stored like any others. */
static bm_scheme as_declared(bm_scheme scheme) {
    scheme.kind = scheme.kind == BM_INT ? BM_UINT : scheme.kind;
    return scheme;
}

const bm_dialect BM_DIALECT_AWQ = {
    .kind = "awq",
    .format = &BM_FORMAT_AWQ,
    .traits = BM_FOUND_BESIDE_CONFIG,
    .tensors_decide = true,
    .detect = detect,
    .read = read_manifest,
    .resolve = resolve,
    .as_declared = as_declared,
};

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    const bm_module *module = request->module;
    if (request->scheme.decoded)
        return bm_encode_decoded(request, encoding, err);
    *encoding = bm_layout_awq(request->scheme);
    if (!bm_require_qweight("awq", request, BM_WIDTH(4), 8, err))
        return false;
    if (bm_scheme_is_packed(request->base) && request->scheme.group != request->base.group)
        return bm_cannot_store("awq", request, "one group size serves the whole model; autoround can mix them", err);
    return (module->layer >= 0 && !bm_role_is_tower(module->role)) ||
           bm_cannot_store("awq", request, "its config cannot declare a module outside the decoder's layers", err);
}

static bm_scheme adapt(bm_scheme scheme, bm_scheme base) {
    if (!bm_scheme_is_packed(scheme))
        return scheme;
    if (bm_was_raised_past(scheme, base, 4))
        return bm_unquantized();
    return bm_adapt_integer(bm_scheme_is_packed(base) ? base : scheme, base, scheme.kind == BM_INT ? BM_INT : BM_UINT,
                            BM_WIDTH(4));
}

static void prune(bm_amendment *amendment) {
    bm_prune_list(&amendment->draft->exclusions, amendment->manifest, EXCLUSIONS);
}

static bool declare(bm_amendment *amendment, const bm_entry *entry) {
    const bm_module *module = entry->module;
    if (bm_scheme_is_packed(entry->scheme) || module->role == BM_ROLE_EMBEDDING)
        return true;
    bm_json *list = bm_member(amendment->manifest, EXCLUSIONS, bm_json_new_array);
    return bm_append_once(amendment, list, module->block ? module->block : entry->name) &&
           bm_append_once(amendment, list, module->renamed);
}

static bool compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    static const bm_amender AMENDER = {&BM_DIALECT_AWQ, prune, declare};
    bm_json *config = bm_config_document(documents, 2);
    bm_scheme main = bm_main_scheme(contents);
    if (!main.kind)
        return true;
    const bm_json *recipe = bm_recipe_manifest(contents, &BM_DIALECT_AWQ);
    bm_json *manifest =
        bm_json_put(config, "quantization_config", recipe ? bm_json_copy(recipe) : bm_json_new_object());
    bm_remove_run_settings(manifest);
    bm_json_remove(manifest, "w_bit"); /* the names of AutoAWQ's own file, which transformers does not read */
    bm_json_remove(manifest, "q_group_size");
    bm_json_put_string(manifest, "quant_method", "awq");
    bm_json_put_integer(manifest, "bits", 4);
    bm_json_put_integer(manifest, "group_size", main.group ? main.group : -1);
    bm_json_put_boolean(manifest, "zero_point", true);
    bool symmetric = main.kind == BM_INT && bm_is_uniform(contents, main);
    if (symmetric || bm_json_has(manifest, "sym"))
        bm_json_put_boolean(manifest, "sym", symmetric);
    bm_json_put_string(manifest, "version", "gemm");
    bm_json_put_string(manifest, "provider", "bitmill");
    if (!bm_json_has(manifest, EXCLUSIONS))
        bm_json_put_null(manifest, EXCLUSIONS);
    if (recipe && !bm_covers_packed(&BM_DIALECT_AWQ, contents, manifest))
        bm_json_remove(manifest, "to_quant_block_names");
    if (!bm_amend(&AMENDER, contents, manifest, NULL, err))
        return false;
    /* With no list, vLLM makes one of the parents of float tensors, and so of whole layers that hold a bare parameter.
     */
    if (!recipe && !bm_json_count(bm_json_get(manifest, EXCLUSIONS))) {
        bm_json *list = bm_json_put(manifest, EXCLUSIONS, bm_json_new_array());
        bm_exclude_tied_head(contents, list);
    }
    return bm_json_check(config, err);
}

const bm_format BM_FORMAT_AWQ = {
    .name = "awq",
    .container = &BM_CONTAINER_SAFETENSORS,
    .default_scheme = "uint4-g128",
    .bits_kind = BM_UINT,
    .experts = BM_EXPERTS_SEPARATE,
    .fuses_units = true,
    .metadata = "pt",
    .encode = encode,
    .adapt = adapt,
    .compose = compose,
};
