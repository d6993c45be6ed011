/* The config, its copies and the side files of a mended checkpoint. */
#include "check/mending.h"

#include "base/sizes.h"
#include "format/manifest/reader.h"
#include "model/config_keys.h"
#include "store/file_kinds.h"
#include "store/links.h"
#include "store/manifests.h"
#include "store/named_files.h"

#include <stdlib.h>

static const bm_fault_id CONFIG_FAULTS[] = {BM_UNDECLARED,         BM_OTHER_SCHEME,        BM_COPIES_DIFFER,
                                            BM_FLOAT_NOT_EXCLUDED, BM_PACKED_EXCLUDED,     BM_TARGETS_MISLEAD,
                                            BM_OVERRIDE_WRONG,     BM_UNREAD_COPY_DIFFERS, BM_STALE_CONFIG,
                                            BM_FOREIGN_LAYOUT,     BM_STRAY_FIELD};

/* Composing labels the layouts that bitmill writes. These tensors are another tool's, and keep theirs. */
static void label_layout(const bm_mending *mending, const bm_stored *sample, bm_json *settings) {
    const bm_dialect *dialect = bm_dialect_of(settings);
    if (dialect && dialect->label)
        dialect->label(&sample->encoding, mending->zeros_less_one, sample->reordered, settings);
}

/* The scheme of more than half of the packed entries, if there is one; otherwise some entry's. */
static bm_scheme main_scheme(const bm_mending *mending) {
    bm_scheme main = {0};
    for (size_t i = 0, lead = 0; i < mending->entries.count; i++) {
        bm_scheme scheme = mending->entries.items[i].scheme;
        if (!bm_scheme_is_packed(scheme))
            continue;
        main = lead ? main : scheme;
        lead = bm_scheme_equal(scheme, main) ? lead + 1 : lead - 1;
    }
    return main;
}

/* The one format whose config can declare what is stored. If there is none, `why` says so. */
static const bm_format *format_for(const bm_mending *mending, const bm_stored *sample, bm_error *why) {
    const bm_audit *audit = mending->audit;
    const bm_declaration *declaration = audit->model->declaration;
    if (bm_found(&audit->findings, BM_UNDECODABLE) || bm_found(&audit->findings, BM_WRONG_WIDTH))
        bm_error_set(why, BITMILL_ERROR_INPUT, "the tensors do not tell every module's scheme");
    else if (sample && declaration && declaration->facts.unwritable)
        bm_error_set(why, BITMILL_ERROR_INPUT, "bitmill does not write %s", declaration->facts.unwritable);
    else if (sample && !bm_format_find(sample->format, why))
        bm_error_set(why, BITMILL_ERROR_INPUT, "bitmill does not write the config of a release in %s", sample->format);
    else
        *why = (bm_error){0};
    const bm_format *format = why->status ? NULL : sample ? bm_format_find(sample->format, why) : bm_format_of_floats();
    bm_scheme base = main_scheme(mending);
    for (size_t i = 0; format && i < audit->entries.count; i++) {
        const bm_entry *entry = &mending->entries.items[i];
        const bm_stored *stored = bm_entry_stored(audit, i);
        bm_request request = {entry->module,
                              entry->rows,
                              entry->cols,
                              entry->scheme,
                              base,
                              audit->model->dtype,
                              .kept = &stored->encoding};
        bm_encoding encoding;
        if (!stored->format)
            continue;
        bool at_home = bm_equal(stored->format, format->name) && (!stored->reordered || format->keeps_column_order);
        bool declarable = at_home ? format->encode(&request, &encoding, why) || bm_fail_within(why, "%s", entry->name)
                                  : bm_fail(why, BITMILL_ERROR_INPUT, "%s cannot declare the layout of %s",
                                            format->name, entry->name);
        format = declarable ? format : NULL;
    }
    return format;
}

static bool compose(bm_mending *mending, const bm_format *format, bm_error *err) {
    const bm_declaration *declaration = mending->audit->model->declaration;
    bm_contents contents = {.entries = mending->entries.items,
                            .entry_count = mending->entries.count,
                            .base = main_scheme(mending),
                            .fp8_kv_cache = declaration && declaration->facts.fp8_kv_cache && format->kv_scales[0],
                            .names_may_change = bm_family_may_be_renamed(mending->audit->model->family),
                            .unnamed_head = bm_targets_unnamed_head(&mending->audit->model->family->targets),
                            .rounding = "unknown"};
    bm_strip_quantization(mending->plan.documents.items[0].json);
    bm_note_repair(mending, BM_OTHER_SCHEME, 1, true, "the config and its copies were written anew from the tensors");
    return format->compose(&contents, &mending->plan.documents, err);
}

static bool add_side_file(bm_plan *plan, const bm_store *store, const char *name, bm_error *err) {
    for (size_t i = 0; i < plan->side_files.count; i++)
        if (bm_equal(plan->side_files.items[i].name, name))
            return true;
    bm_side_file *file = BM_PUSH(&plan->side_files, err);
    if (file)
        *file = (bm_side_file){&store->place, name};
    return file;
}

/* The manifests beside a config that was not composed anew: relabelled, or else copied. */
static bool keep_manifests(bm_mending *mending, bool composed, bool relabelled, bm_error *err) {
    const bm_store *store = mending->audit->model->store;
    bm_documents *documents = &mending->plan.documents;
    for (const bm_manifest_file *file = BM_MANIFEST_FILES; file->name; file++) {
        const char *name = file->name;
        if (!bm_store_has_file(store, name) || (composed && file->rank != BM_ONLY_A_RECIPE))
            continue;
        bm_json *json = NULL;
        bool edit = relabelled && file->rank == BM_AFTER_CONFIG;
        if (edit ? !bm_store_load_json(store, name, &json, err) : !add_side_file(&mending->plan, store, name, err))
            return false;
        if (edit)
            documents->items[documents->count++] = (bm_document){name, json, {.indent = 2, .ascii = true}};
    }
    return true;
}

/* A config that is lost is the source's, but for what that says of its own quantization and place. */
static bm_json *first_config(const bm_audit *audit) {
    if (audit->model->config)
        return bm_json_copy(audit->model->config);
    if (!audit->original || !audit->original->config)
        return bm_json_new_object();
    bm_json *config = bm_json_copy(audit->original->config);
    bm_strip_quantization(config);
    bm_json_remove(config, "_name_or_path");
    return config;
}

static bool mend_documents(bm_mending *mending, bm_error *err) {
    const bm_audit *audit = mending->audit;
    const bm_source *model = audit->model;
    bm_documents *documents = &mending->plan.documents;
    bm_json *config = first_config(audit);
    documents->items[documents->count++] =
        (bm_document){"config.json", config, {.indent = 2, .ascii = true, .final_newline = true}};
    bm_forget_named_files(config, false);
    int64_t restored = bm_found(&audit->findings, BM_CONFIG_DRIFT) ? bm_restore_config(audit, config) : 0;
    if (restored)
        bm_note_repair(mending, BM_CONFIG_DRIFT, restored, true, "settings in config.json were taken from the source");
    const int64_t unread = bm_found(&audit->findings, BM_ROPE_UNREAD);
    if (restored || unread) /* the source's own keys may not be those that the runtime reads */
        bm_add_config_keys(model->naming, config);
    if (unread)
        bm_note_repair(mending, BM_ROPE_UNREAD, unread, true, "settings were copied out of rope_parameters");
    const bm_stored *sample = NULL;
    for (size_t i = 0; i < audit->entries.count; i++)
        if (bm_entry_stored(audit, i)->format && (!sample || bm_entry_stored(audit, i)->reordered))
            sample = bm_entry_stored(audit, i);
    bool wanted = mending->restored_matrices && model->declaration &&
                  !bm_declaration_is(model->declaration, BM_FLOATS_NEED_NO_WORD);
    for (size_t i = 0; i < BM_COUNT(CONFIG_FAULTS); i++)
        wanted |= bm_found(&audit->findings, CONFIG_FAULTS[i]) > 0;
    bm_error why;
    const bm_format *format = wanted ? format_for(mending, sample, &why) : NULL;
    if (wanted && !format)
        bm_note(audit->machine->observer, "the config stays as it is: %s", why.message);
    bool relabelled = model->declaration && model->declaration->zeros_less_one != mending->zeros_less_one;
    if ((format && !compose(mending, format, err)) || !keep_manifests(mending, format, relabelled, err))
        return false;
    for (int i = 0; sample && (format || relabelled) && i < documents->count; i++) {
        bm_json *json = documents->items[i].json;
        label_layout(mending, sample, i ? json : bm_json_get(json, "quantization_config"));
        label_layout(mending, sample, bm_json_get(bm_text_config(json), "quantization_config"));
    }
    return bm_json_check(config, err);
}

/* The source's side files win over the model's, but for those that describe it, such as a model card. */
static bool mend_side_files(bm_mending *mending, bm_error *err) {
    const bm_audit *audit = mending->audit;
    const bm_findings *findings = &audit->findings;
    int64_t faults = bm_found(findings, BM_SIDE_FILE_LOST) + bm_found(findings, BM_SIDE_FILE_CHANGED);
    const bm_store *stores[] = {audit->original && faults ? audit->original->store : NULL, audit->model->store};
    bool ok = true;
    for (size_t s = 0; ok && s < BM_COUNT(stores); s++) {
        bm_names names = {0};
        ok = !stores[s] || bm_store_side_files(stores[s], &mending->plan.arena, &names, err);
        for (size_t i = 0; ok && i < names.count; i++)
            ok = (!s && bm_is_about_model(names.items[i])) ||
                 add_side_file(&mending->plan, stores[s], names.items[i], err);
        free(names.items);
    }
    if (stores[0])
        bm_note_repair(mending, BM_SIDE_FILE_LOST, faults, true, "side files were copied from the source");
    return ok;
}

/* Weights that are kept apart from the model, such as an MTP layer's. Old shards of its own are left behind, and so are
 * files that could be anything, such as statistics or a data set. */
static bool keep_weights_aside(bm_mending *mending, bm_error *err) {
    static const char *const TOWERS[] = {"mtp", "draft", "vision", "visual", "audio", "projector", NULL};
    const bm_store *store = mending->audit->model->store;
    for (size_t i = 0; !store->place.only && i < store->place.names.count; i++) {
        const char *name = store->place.names.items[i];
        bool aside = bm_ends_with(name, ".safetensors") && !bm_starts_with(name, "model") &&
                     (bm_is_output_weights(name) || bm_contains_any(name, TOWERS)) &&
                     bm_file_kind_of(name) != BM_FILE_PRIVATE && !bm_store_link_strays(store, name);
        for (size_t j = 0; aside && j < store->files.count; j++)
            aside = !bm_equal(store->files.items[j].name, name);
        if (aside && !add_side_file(&mending->plan, store, name, err))
            return false;
    }
    for (size_t i = 0; i < store->files.count; i++)
        if (bm_is_in_subfolder(mending->audit, (int32_t)i) &&
            !add_side_file(&mending->plan, store, store->files.items[i].name, err))
            return false;
    return true;
}

bool bm_mend_files(bm_mending *mending, bm_error *err) {
    return mend_documents(mending, err) && mend_side_files(mending, err) && keep_weights_aside(mending, err);
}
