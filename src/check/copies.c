/* A checkpoint may declare its quantization in up to five places, and each runtime reads a different one. */
#include "check/steps.h"

#include "base/sizes.h"
#include "runtime/loader.h"
#include "store/manifests.h"

/* Empty if the copy says of every matrix what the checkpoint's own declaration does. */
static bm_name difference(const bm_audit *audit, bm_declaration *copy) {
    bm_declaration *own = audit->model->declaration;
    if (copy->dialect != own->dialect)
        return bm_name_of("it declares the format %s, and another copy %s", copy->facts.kind, own->facts.kind);
    if (copy->facts.fp8_kv_cache != own->facts.fp8_kv_cache)
        return bm_name_of("only one of it and another copy declares an FP8 KV cache");
    if (copy->zeros_less_one != own->zeros_less_one || copy->reordered != own->reordered)
        return bm_name_of("it and another copy differ in how zero points or groups are stored");
    for (size_t i = 0; i < audit->entries.count; i++) {
        const bm_entry *entry = &audit->entries.items[i];
        bm_scheme here = bm_resolve_as(copy, audit->loader, entry).verdict.scheme;
        bm_scheme there = bm_resolve_as(own, audit->loader, entry).verdict.scheme;
        if (!bm_loads_alike(here, there))
            return bm_name_of("it declares %s as %s, and another copy as %s", entry->name, bm_scheme_show(here).text,
                              bm_scheme_show(there).text);
    }
    return bm_name_of("%s", "");
}

static void compare(bm_audit *audit, const char *where, const bm_json *json) {
    const bm_declaration *own = audit->model->declaration;
    bm_declaration *copy = NULL;
    bm_error cause;
    if (!bm_json_count(json) || bm_json_equal(json, own->facts.manifest))
        return;
    /* Loaders that have a key of their own read no other copy, so only other tools can be misled. */
    bool unread = own->dialect->own_key && bm_json_get(audit->model->config, own->dialect->own_key);
    bm_fault_id fault = unread ? BM_UNREAD_COPY_DIFFERS : BM_COPIES_DIFFER;
    if (!bm_declaration_read_copy(own, json, where, &copy, &cause)) {
        bm_report(&audit->findings, fault, unread ? BM_WARNING : BM_ERROR, where, "%s", cause.message);
        return;
    }
    bool release = copy && bm_declaration_is(copy, BM_RELEASE) && bm_declaration_is(own, BM_OVER_RELEASE);
    bm_name found = copy && !release ? difference(audit, copy) : bm_name_of("%s", "");
    if (*found.text)
        bm_report(&audit->findings, fault,
                  unread && (audit->runtime || copy->dialect != own->dialect) ? BM_WARNING : BM_ERROR, where, "%s",
                  found.text);
    bm_declaration_free(copy);
}

/* Each format's loaders look in one place, which a file beside the config does not always replace. */
static void check_presence(bm_audit *audit) {
    const bm_source *model = audit->model;
    const char *kind = model->declaration->facts.kind;
    const char *own_key = model->declaration->dialect->own_key, *key = own_key ? own_key : "quantization_config";
    if (bm_declaration_is(model->declaration, BM_APART_FROM_CONFIG) || bm_json_get(model->config, key) ||
        bm_json_get(model->text_config, key) || bm_json_get(model->config, "compression_config"))
        return;
    bool vllm_finds_it = bm_declaration_is(model->declaration, BM_FOUND_BESIDE_CONFIG) &&
                         !(audit->runtime && !bm_runtime_fuses_units(audit->runtime));
    bm_report(&audit->findings, BM_UNDECLARED, vllm_finds_it ? BM_WARNING : BM_ERROR, "config.json",
              "it has no \"%s\", where %s loaders look for the settings of %s", key, vllm_finds_it ? "some" : "its",
              kind);
}

/* Without a runtime to go by, a later release of the parser may know the field. */
static void check_stray_fields(bm_audit *audit, const bm_declared *facts) {
    const char *field = facts->stray.stops_all ? facts->stray.stops_all : facts->stray.stops_library;
    bool stops = audit->runtime && (facts->stray.stops_all || !bm_runtime_fuses_units(audit->runtime));
    if (field)
        bm_report(&audit->findings, BM_STRAY_FIELD, stops ? BM_ERROR : BM_WARNING, "config.json",
                  "it has the field \"%.200s\", which the parser of %s does not know", field, facts->kind);
}

bool bm_check_copies(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    if (!model->declaration)
        return true;
    check_presence(audit);
    check_stray_fields(audit, &model->declaration->facts);
    for (const char *const *key = BM_QUANTIZATION_KEYS; *key; key++) {
        compare(audit, bm_name_of("config.json: %s", *key).text, bm_json_get(model->config, *key));
        if (model->text_config != model->config)
            compare(audit, bm_name_of("config.json: the text section's %s", *key).text,
                    bm_json_get(model->text_config, *key));
    }
    for (const bm_manifest_file *file = BM_MANIFEST_FILES; file->name; file++) {
        bm_json *json = NULL;
        if (file->repeats_config && !bm_store_load_json(model->store, file->name, &json, err)) {
            if (err->status != BITMILL_ERROR_INPUT)
                return false;
            bm_report(&audit->findings, BM_COPIES_DIFFER, BM_ERROR, file->name, "%s", err->message);
        }
        compare(audit, file->name, json);
        bm_json_free(json);
    }
    return true;
}
