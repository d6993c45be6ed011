/* gpt-oss's release layout, "quant_method": "mxfp4". Each stack of routed experts is "<stack>_blocks" and
 * "<stack>_scales", with the rows of gate and up in turn, and everything else is floats. releases.c reads it. */
#include "format/manifest/amend.h"

static bool encode(const bm_request *request, bm_encoding *encoding, bm_error *err) {
    bm_scheme scheme = bm_scheme_named("mxfp4");
    if (request->scheme.decoded)
        return bm_encode_decoded(request, encoding, err);
    if (!bm_scheme_equal(request->scheme, scheme))
        return bm_cannot_store("mxfp4", request, "its one scheme is mxfp4", err);
    if (!request->module->block)
        return bm_cannot_store("mxfp4", request, "it quantizes routed experts and nothing else", err);
    if (request->dtype == BM_F16)
        return bm_cannot_store("mxfp4", request, "its loaders take no F16 model; add --dtype bf16", err);
    *encoding = bm_layout_blocks("_blocks", "_scales");
    return bm_require_whole_groups(request, err);
}

static bm_scheme adapt(bm_scheme scheme, bm_scheme base) {
    (void)base;
    return bm_scheme_is_packed(scheme) ? bm_scheme_named("mxfp4") : scheme;
}

/* The name with a star for its layer's number, and for attention without its projection: as the release has them. */
static bm_name exclusion_of(const bm_entry *entry) {
    const char *rest = bm_name_in_layer(entry);
    if (!rest)
        return bm_name_of("%s", entry->name);
    bm_name layer = bm_name_of("%.*s", (int)(rest - 1 - entry->name), entry->name);
    int length = entry->module->role == BM_ROLE_ATTENTION ? (int)strcspn(rest, ".") : (int)strlen(rest);
    return bm_name_of("%.*s.*.%.*s", bm_parent_length(layer.text), layer.text, length, rest);
}

/* The manifest could exclude one layer's experts, but of its loaders only transformers would heed that. */
static bool list_floats(const bm_contents *contents, bm_json *exclusions, bm_error *err) {
    bm_amendment amendment = {.err = err};
    bool ok = true;
    for (const bm_entry *entry = contents->entries; ok && entry < contents->entries + contents->entry_count; entry++) {
        if (bm_scheme_is_packed(entry->scheme))
            continue;
        ok = entry->module->block
                 ? bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                           "%s is %s, but mxfp4 quantizes every layer's experts or none; give them all the same scheme",
                           entry->name, bm_scheme_show(entry->scheme).text)
                 : bm_append_once(&amendment, exclusions, exclusion_of(entry).text);
    }
    bm_exclude_tied_head(contents, exclusions);
    bm_map_free(&amendment.added);
    bm_arena_free(&amendment.arena);
    return ok;
}

static bool compose(const bm_contents *contents, bm_documents *documents, bm_error *err) {
    bm_json *config = bm_config_document(documents, 2);
    if (!bm_main_scheme(contents).kind)
        return true;
    bm_json *manifest = bm_json_put(config, "quantization_config", bm_json_new_object());
    bool ok = list_floats(contents, bm_json_put(manifest, "modules_to_not_convert", bm_json_new_array()), err);
    bm_json_put_string(manifest, "quant_method", "mxfp4");
    return ok && bm_json_check(config, err);
}

const bm_format BM_FORMAT_MXFP4 = {
    .name = "mxfp4",
    .container = &BM_CONTAINER_SAFETENSORS,
    .default_scheme = "mxfp4",
    .experts = BM_EXPERTS_INTERLEAVED,
    .fuses_units = true,
    .experts_only = true,
    .metadata = "pt",
    .encode = encode,
    .adapt = adapt,
    .compose = compose,
};
