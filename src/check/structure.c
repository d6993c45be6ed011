/* Whether a runtime can take the modules as they are named, joined and shaped. */
#include "check/steps.h"

#include "base/sizes.h"
#include "runtime/loader.h"

enum { LARGEST_USUAL_RANKS = 16 };

static bm_severity error_if_asked(const bm_audit *audit) {
    return audit->runtime ? BM_ERROR : BM_WARNING;
}

/* Releases in FP8 and MXFP4 go by the rules of the format that holds the same schemes. */
static const bm_format *ruling_format(const bm_audit *audit) {
    const bm_declaration *declaration = audit->model->declaration;
    return audit->format ? audit->format : declaration ? declaration->facts.format : NULL;
}

static bm_target target_of(const bm_audit *audit, int ranks) {
    return (bm_target){audit->loader, ruling_format(audit), audit->model->family, audit->model->config, ranks};
}

static void check_expert_name(bm_audit *audit, const bm_entry *entry, const bm_stored *stored) {
    const bm_module *module = entry->module;
    const bm_family *family = audit->model->family;
    if (!module->block || !audit->format || !bm_format_runtime(audit->format))
        return;
    if (audit->format->convention) {
        if (!entry->stack && audit->format->convention->has_paths && !bm_role_is_tower(module->role))
            bm_report(&audit->findings, BM_EXPERT_NAMES, BM_WARNING, entry->name,
                      "it is one expert, but %s stacks quantized experts on loading only for some models, and "
                      "otherwise expects %s",
                      audit->format->convention->runtime,
                      bm_naming_path(bm_family_naming(family, audit->format->convention), module, 0));
        return;
    }
    if (audit->format->experts == BM_EXPERTS_INTERLEAVED) {
        if (!entry->stack || !bm_ends_with(stored->parts[0]->name, "_blocks"))
            bm_report(
                &audit->findings, BM_EXPERT_NAMES, BM_ERROR, stored->parts[0]->name,
                "runtimes read this model's MXFP4 experts only as the stacks gate_up_proj_blocks and down_proj_blocks");
        return;
    }
    const char *leaf = module->projection == BM_NO_PROJECTION ? NULL : family->expert_leaves[module->projection];
    if (entry->stack)
        bm_report(&audit->findings, BM_EXPERT_NAMES, BM_ERROR, entry->name,
                  "it is a quantized stack of experts, but runtimes read one module for each: %s.0.%s", module->block,
                  module->leaf);
    else if (family->known && !bm_equal(leaf, module->leaf))
        bm_report(&audit->findings, BM_EXPERT_NAMES, BM_ERROR, entry->name,
                  "runtimes read this model's experts as %s, %s and %s, not as %s", family->expert_leaves[BM_GATE],
                  family->expert_leaves[BM_UP], family->expert_leaves[BM_DOWN], module->leaf);
}

static void check_sensitive(bm_audit *audit, const bm_entry *entry) {
    const bm_module *module = entry->module;
    bm_scheme_text shown = bm_scheme_show(entry->scheme);
    const char *scheme = shown.text;
    const bm_naming *naming = audit->model->naming;
    bool packs = naming && naming->convention->packs_routers;
    bool usual = naming && entry->scheme.bits == 4; /* as the runtime's own converter leaves both */
    if ((module->role == BM_ROLE_EMBEDDING || module->role == BM_ROLE_HEAD) && entry->scheme.bits <= 4)
        bm_report(&audit->findings, BM_NARROW_END, usual ? BM_NOTE : BM_WARNING, entry->name,
                  "the %s is stored as %s, where more than 4 bits are advisable", BM_ROLE_NAMES[module->role], scheme);
    if (module->role != BM_ROLE_ROUTER && !(module->role == BM_ROLE_GATE && entry->rows == 1))
        return;
    const bm_runtime *runtime = audit->runtime;
    bool in_floats = runtime && bm_runtime_fuses_units(runtime) &&
                     !bm_targets_packs(&audit->model->family->targets, bm_runtime_name(runtime), module->role);
    bool unloadable = packs ? bm_naming_has(naming, BM_NAMING_FLOAT, bm_module_tensor(module).text)
                            : audit->loader && (!module->is_linear || in_floats);
    if (unloadable || !packs || entry->scheme.bits < 8)
        bm_report(&audit->findings, BM_PACKED_ROUTER, unloadable ? BM_ERROR : BM_WARNING, entry->name,
                  "this router or gate is stored as %s, and should be as in the source%s", scheme,
                  packs && !unloadable ? ", or at 8 bits" : "");
}

static void check_group(bm_audit *audit, const bm_entry *entry) {
    int32_t group = entry->scheme.group;
    if (group && entry->scheme.kind != BM_FP8 && entry->cols % group)
        bm_report(&audit->findings, BM_BAD_GROUP, error_if_asked(audit), entry->name,
                  "groups of %d do not divide its %lld inputs", group, (long long)entry->cols);
    else if (entry->scheme.kind == BM_AFFINE && !entry->scheme.in_blocks && group != 32 && group != 64 && group != 128)
        bm_report(&audit->findings, BM_BAD_GROUP, BM_ERROR, entry->name,
                  "it has groups of %d, and MLX takes 32, 64 or 128", group);
}

static bool keeps_column_order(const bm_stored *stored) {
    bm_error release;
    const bm_format *format = bm_format_find(stored->format, &release);
    return format && format->keeps_column_order;
}

static void check_kernel(bm_audit *audit, const bm_entry *entry, const bm_stored *stored) {
    bm_error cause;
    if (!audit->loader || (!audit->format && !audit->runtime) || entry->module->role == BM_ROLE_ROUTER)
        return;
    bool vllm_like = bm_runtime_fuses_units(audit->loader);
    bm_target target = target_of(audit, 1);
    if (audit->format && !(bm_target_loads_model(&target, &cause) && bm_target_accepts(&target, entry, &cause)))
        bm_report(&audit->findings, BM_NO_KERNEL, error_if_asked(audit), entry->name, "%s", cause.message);
    else if (stored->reordered &&
             (bm_equal(bm_runtime_name(audit->loader), "vllm") || (!vllm_like && !keeps_column_order(stored))))
        bm_report(&audit->findings, BM_NO_KERNEL, error_if_asked(audit), entry->name,
                  "its columns are in activation order, and %s loads only groups of neighbouring columns",
                  bm_runtime_release(audit->loader));
}

/* A missing input scale is reported as such, so the activations of experts do not count. */
static bool load_alike(const bm_entry *a, const bm_entry *b) {
    bm_scheme other = b->scheme;
    other.activations = a->module->block ? a->scheme.activations : other.activations;
    return bm_loads_alike(a->scheme, other);
}

static bool check_units(bm_audit *audit, bm_error *err) {
    bool fused = audit->loader && bm_runtime_fuses_units(audit->loader) && !audit->model->naming;
    bool joins = bm_runtime_runs_towers(audit->loader);
    bm_map firsts = {0};
    bool ok = true;
    for (size_t i = 0; ok && (fused || joins) && i < audit->entries.count; i++) {
        const bm_entry *entry = &audit->entries.items[i];
        const char *unit = joins ? entry->module->joined : entry->module->fused;
        int64_t first = unit ? bm_map_get(&firsts, unit) : -1;
        const bm_entry *other = first < 0 ? entry : &audit->entries.items[first];
        if (unit && first < 0)
            ok = bm_map_put(&firsts, unit, (int64_t)i, err);
        else if (!load_alike(entry, other))
            bm_report(&audit->findings, BM_UNIT_SCHEMES, BM_ERROR, entry->name,
                      "it is %s and %s is %s, but %s needs one scheme for %s", bm_scheme_show(entry->scheme).text,
                      other->name, bm_scheme_show(other->scheme).text, bm_runtime_release(audit->loader), unit);
    }
    bm_map_free(&firsts);
    return ok;
}

/* With `report`, every matrix that cannot be cut is a finding. */
static bool cuts(bm_audit *audit, int ranks, bool report) {
    bm_target target = target_of(audit, ranks);
    bool fits = bm_heads_divide(audit->model->config, ranks);
    if (!fits && report)
        bm_report(&audit->findings, BM_CANNOT_CUT, BM_ERROR, "config.json",
                  "its attention heads cannot be shared among %d ranks", ranks);
    for (size_t i = 0; (fits || report) && i < audit->entries.count; i++) {
        bm_error cause;
        if (bm_target_cuts(&target, &audit->entries.items[i], &cause))
            continue;
        fits = false;
        if (report)
            bm_report(&audit->findings, BM_CANNOT_CUT, BM_ERROR, audit->entries.items[i].name, "%s", cause.message);
    }
    return fits;
}

static void check_ranks(bm_audit *audit) {
    bm_error ignored;
    if (!audit->loader && audit->ranks && audit->format == bm_format_of_floats())
        audit->loader = bm_runtime_find("vllm", &ignored);
    if (!audit->loader || !ruling_format(audit) || audit->model->store->container->self_describing)
        return;
    audit->working_ranks = bm_json_new_array();
    for (int ranks = 1; ranks <= LARGEST_USUAL_RANKS; ranks *= 2)
        if (cuts(audit, ranks, false))
            bm_json_append(audit->working_ranks, bm_json_new_integer(ranks));
    if (audit->ranks)
        cuts(audit, audit->ranks, true);
}

bool bm_check_structure(bm_audit *audit, bm_error *err) {
    for (size_t i = 0; i < audit->entries.count; i++) {
        const bm_entry *entry = &audit->entries.items[i];
        if (!bm_scheme_is_packed(entry->scheme))
            continue;
        if (!i || bm_entry_stored(audit, i) != bm_entry_stored(audit, i - 1))
            check_expert_name(audit, entry, bm_entry_stored(audit, i));
        check_sensitive(audit, entry);
        check_group(audit, entry);
        check_kernel(audit, entry, bm_entry_stored(audit, i));
    }
    if (!check_units(audit, err))
        return false;
    check_ranks(audit);
    if (!audit->loader && audit->format != bm_format_of_floats())
        bm_report_skipped(&audit->findings, "whether a runtime loads it: C4 F1 G1 G2",
                          "no stock runtime loads this format");
    else if (!audit->format)
        bm_report_skipped(&audit->findings, "whether a runtime loads it: C4 G2",
                          "bitmill has no runtime's rules for releases in FP8 or MXFP4");
    if (!audit->model->family->known)
        bm_report_skipped(&audit->findings, "its experts' names and its norms: C4 X3",
                          "the model's family is not known; --family describes one");
    if (!audit->model->family->known && audit->model->naming)
        bm_report_skipped(&audit->findings, "whether its loader looks up overrides under the tensors' names: C3",
                          "some rename modules first, and the model's family is not known");
    return true;
}
