/* What is stored, against what the config declares as a runtime resolves it. */
#include "check/steps.h"

#include "runtime/loader.h"

/* NVIDIA's DeepSeek-V4 keeps the release's FP8 modules, and the release's config.json that declares them. */
static bool is_left_from_release(const bm_audit *audit, const bm_stored *stored) {
    const bm_dialect *release = bm_dialect_of(bm_json_get(audit->model->config, "quantization_config"));
    return release && release->traits & BM_RELEASE && bm_dialect_reads(release, stored->format);
}

static bool holds(const bm_declaration *declaration, const bm_ruling *ruling, const bm_entry *entry) {
    bm_entry lenient = *entry;
    bm_scheme declared = ruling->verdict.scheme;
    bool is_static = entry->scheme.activations == BM_ACTIVATIONS_STATIC;
    /* An expert without its input scale is V1, and ModelOpt's loaders ignore one too many. */
    if ((entry->module->block && !is_static) || (is_static && bm_declaration_is(declaration, BM_LOADERS_DEFINE_IT)))
        lenient.scheme.activations = declared.activations;
    if (declared.kind == BM_FP8 && bm_scheme_groups(declared, entry->cols) == 1 && entry->scheme.kind == BM_FP8 &&
        entry->rows == 1 && !entry->scheme.group)
        lenient.scheme.block_rows = declared.block_rows; /* one row has one scale, by channel or by tensor */
    return bm_ruling_holds(declaration, ruling, &lenient);
}

static bm_fault_id fault_of(const bm_declaration *declaration, const bm_ruling *ruling, const bm_entry *entry,
                            bool as_written_holds) {
    if (bm_declaration_is(declaration, BM_BY_OVERRIDES))
        return BM_OVERRIDE_WRONG;
    if (bm_declaration_is(declaration, BM_APART_FROM_CONFIG))
        return BM_OTHER_SCHEME;
    if (!bm_scheme_is_packed(entry->scheme))
        return BM_FLOAT_NOT_EXCLUDED;
    if (!bm_scheme_is_packed(ruling->verdict.scheme))
        return BM_PACKED_EXCLUDED;
    return as_written_holds ? BM_TARGETS_MISLEAD : BM_OTHER_SCHEME;
}

static void report(bm_audit *audit, const bm_entry *entry, const bm_ruling *ruling, const bm_runtime *runtime,
                   bm_severity severity, bool as_written_holds) {
    const bm_declaration *declaration = audit->model->declaration;
    bm_scheme declared = ruling->verdict.scheme;
    bm_fault_id fault = fault_of(declaration, ruling, entry, as_written_holds);
    bm_name reason = ruling->verdict.entry ? bm_name_of("by the entry \"%s\"", ruling->verdict.entry)
                                           : bm_name_of("since no entry matches it");
    bm_name reader =
        runtime ? bm_name_of("as %s reads the config", bm_runtime_release(runtime)) : bm_name_of("in the config");
    bm_report(&audit->findings, fault, severity, entry->name, "it is stored as %s, but %s it is %s, %s",
              bm_scheme_show(entry->scheme).text, reader.text,
              bm_scheme_is_packed(declared) ? bm_scheme_show(declared).text : "not quantized", reason.text);
}

/* The runtime that was asked about decides what is an error; with none, the tool whose format it is. */
static void check_entry(bm_audit *audit, const bm_entry *entry, bool names_routers) {
    bm_declaration *declaration = audit->model->declaration;
    bm_ruling written = bm_resolve_as(declaration, NULL, entry);
    const bm_target target = {audit->loader, audit->format, audit->model->family, audit->model->config, 1};
    bm_module module = *entry->module;
    bm_entry sought = *entry;
    sought.name = bm_lookup_name(&target, declaration, entry);
    sought.module = &module;
    module.joined = NULL;
    bm_ruling loaded = bm_resolve_as(declaration, audit->loader, &sought);
    bool as_written = holds(declaration, &written, entry), as_loaded = holds(declaration, &loaded, entry);
    if (as_written && as_loaded)
        return;
    /* The code of the models that are released in FP8 knows exceptions that their configs leave out. */
    if (bm_declaration_is(declaration, BM_RELEASE) && !written.clause &&
        bm_scheme_is_packed(entry->scheme) != bm_scheme_is_packed(written.verdict.scheme))
        return;
    /* Whether a router is a linear layer is up to each runtime's code for the model, so a config may pass over all. */
    bool sure = bm_scheme_is_packed(entry->scheme) || entry->module->role != BM_ROLE_ROUTER || names_routers;
    bool by_loader =
        audit->runtime || bm_runtime_runs_towers(audit->loader) || bm_declaration_is(declaration, BM_LOADERS_DEFINE_IT);
    bool grave = sure && !(by_loader ? as_loaded : as_written);
    bool show_loaded = !as_loaded && (by_loader || as_written);
    if (!loaded.clause && *sought.name && !bm_equal(sought.name, entry->name) && show_loaded)
        bm_report(&audit->findings, BM_OVERRIDE_WRONG, grave ? BM_ERROR : BM_WARNING, entry->name,
                  "it is stored as %s, but %s looks for its override under \"%s\", finds none, and takes it for %s",
                  bm_scheme_show(entry->scheme).text, bm_runtime_release(audit->loader), sought.name,
                  bm_scheme_show(loaded.verdict.scheme).text);
    else
        report(audit, entry, show_loaded ? &loaded : &written, show_loaded ? audit->loader : NULL,
               grave ? BM_ERROR : BM_WARNING, as_written);
}

/* MLX's shapes fit any bits and group size of the same product, so the width is held to the model's. */
static void check_width(bm_audit *audit, const bm_entry *entry, int64_t hidden) {
    const bm_module *module = entry->module;
    bool reads_stream = module->projection == BM_GATE || module->projection == BM_UP || module->role == BM_ROLE_HEAD ||
                        module == (audit->model->embedding ? &audit->model->embedding->module : NULL) ||
                        (module->fused && bm_ends_with(module->fused, ".qkv_proj"));
    hidden = module->block ? bm_source_setting(audit->model, "moe_latent_size", hidden) : hidden;
    if (hidden && reads_stream && entry->scheme.kind == BM_AFFINE && !bm_role_is_tower(module->role) &&
        entry->cols != hidden)
        bm_report(&audit->findings, BM_WRONG_WIDTH, audit->model->family->known ? BM_ERROR : BM_WARNING, entry->name,
                  "read as the declared %s it has %lld inputs, but the model's hidden size is %lld",
                  bm_scheme_show(entry->scheme).text, (long long)entry->cols, (long long)hidden);
}

static void check_packing(bm_audit *audit, const bm_stored *stored) {
    const bm_declaration *declaration = audit->model->declaration;
    if (!declaration->dialect->misfit || !bm_equal(stored->format, declaration->facts.kind))
        return;
    bm_name misfit = declaration->dialect->misfit(&stored->encoding, declaration->facts.manifest);
    if (*misfit.text)
        bm_report(&audit->findings, BM_OTHER_SCHEME, BM_ERROR, stored->name, "%s", misfit.text);
}

/* A draft (MTP) model is built apart from the main one, and may be asked about under its fused names only. */
static void note_draft(bm_audit *audit, const bm_entry *entry) {
    bm_declaration *declaration = audit->model->declaration;
    const bm_module *module = entry->module;
    if (audit->runtime && bm_equal(bm_runtime_name(audit->runtime), "sglang") && module->role == BM_ROLE_MTP &&
        module->fused && !module->block && bm_declaration_is(declaration, BM_DRAFTS_BY_UNIT) &&
        bm_clauses_find_own(&declaration->exclusions, module) &&
        !bm_clauses_find(&declaration->exclusions, module->fused))
        bm_report(&audit->findings, BM_DRAFT_BY_PARTS, BM_NOTE, entry->name,
                  "the config ignores this module of the draft model, but not %s, into which it is fused",
                  module->fused);
}

static void note_idle_entries(bm_audit *audit) {
    const bm_source *model = audit->model;
    for (size_t i = 0; i < model->weights.count; i++)
        if (!model->weights.items[i].module.is_matrix)
            bm_declaration_resolve(model->declaration, &model->weights.items[i].module);
    bm_tally idle = bm_declaration_unmatched(model->declaration);
    if (!idle.count || bm_declaration_is(model->declaration, BM_LISTS_EVERY_TENSOR))
        return;
    bm_report(&audit->findings, BM_IDLE_ENTRY, BM_NOTE, idle.first, "this entry of the config matches no module");
    audit->findings.found[BM_IDLE_ENTRY][BM_NOTE].count = idle.count;
}

/* Gives whether anything is stored as codes. */
static bool check_stored(bm_audit *audit) {
    const bm_source *model = audit->model;
    bool quantized = false;
    for (size_t i = 0; i < model->stored.count; i++) {
        const bm_stored *stored = &model->stored.items[i];
        if (!stored->fault && bm_stored_is_aside(model, stored) &&
            !(model->declaration && bm_equal(stored->format, model->declaration->facts.kind)))
            continue; /* it is as its source had it, and no config speaks of it */
        quantized |= stored->fault || stored->format;
        if (stored->fault)
            bm_report(&audit->findings, BM_UNDECODABLE, BM_ERROR, stored->parts[0]->name, "%s", stored->fault);
        else if (stored->format && !model->declaration)
            bm_report(&audit->findings, BM_UNDECLARED, BM_ERROR, stored->name,
                      "it is stored as %s, but no config declares any quantization",
                      bm_scheme_show(stored->encoding.grid.scheme).text);
        else if (stored->format && !bm_dialect_reads(model->declaration->dialect, stored->format) &&
                 !is_left_from_release(audit, stored))
            bm_report(&audit->findings, BM_FOREIGN_LAYOUT, BM_ERROR, stored->name,
                      "it is stored as %s in the layout of %s, but the config declares %s",
                      bm_scheme_show(stored->encoding.grid.scheme).text, stored->format,
                      model->declaration->facts.kind);
        else if (stored->format)
            check_packing(audit, stored);
    }
    return quantized;
}

bool bm_check_declared(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    const bm_declaration *declaration = model->declaration;
    bool quantized = check_stored(audit);
    if (bm_found(&audit->findings, BM_UNDECODABLE))
        bm_report_skipped(&audit->findings, "all others, on modules that cannot be decoded", "see C1");
    if (!declaration)
        return true;
    if (!quantized && bm_scheme_is_packed(declaration->facts.base) &&
        !bm_declaration_is(declaration, BM_MAY_BE_ALL_FLOATS)) {
        bm_report(&audit->findings, BM_STALE_CONFIG, BM_ERROR, "config.json",
                  "it declares %s in the format %s, but no tensor is quantized",
                  bm_scheme_show(declaration->facts.base).text, declaration->facts.kind);
        return true;
    }
    int64_t hidden = bm_source_setting(model, BM_HIDDEN_KEYS, 0);
    bool names_routers = false;
    for (const bm_entry *entry = audit->entries.items; entry < audit->entries.items + audit->entries.count; entry++)
        names_routers |= entry->module->role == BM_ROLE_ROUTER && bm_resolve_entry(model->declaration, entry).clause;
    for (size_t i = 0; i < audit->entries.count; i++) {
        const bm_stored *stored = bm_entry_stored(audit, i);
        if (!stored->format || bm_equal(stored->format, declaration->facts.kind) ||
            (bm_declaration_is(declaration, BM_RELEASE) && bm_dialect_reads(declaration->dialect, stored->format)))
            check_entry(audit, &audit->entries.items[i], names_routers);
        else
            bm_declaration_resolve(model->declaration, audit->entries.items[i].module);
        check_width(audit, &audit->entries.items[i], hidden);
        note_draft(audit, &audit->entries.items[i]);
    }
    note_idle_entries(audit);
    return bm_progress_add(audit->machine ? audit->machine->observer : NULL, 0, err);
}
