#include "check/steps.h"

#include "base/sizes.h"

#include <stdlib.h>

static bool add_entry(bm_audit *audit, const bm_weight *weight, const bm_stored *stored, bm_error *err) {
    bm_entry *entry = BM_PUSH(&audit->entries, err);
    size_t *place = entry ? BM_PUSH(&audit->stored_at, err) : NULL;
    if (!place)
        return false;
    *place = (size_t)(stored - audit->model->stored.items);
    *entry = (bm_entry){.name = stored->name,
                        .module = &weight->module,
                        .scheme = stored->encoding.grid.scheme,
                        .stack = stored->stack,
                        .rows = stored->format ? stored->rows : weight->module.rows,
                        .cols = stored->format ? stored->cols : weight->module.cols};
    return true;
}

/* A matrix that a naming has split by head is two stored modules. */
static bool list_entries(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    bm_map by_name = {0};
    bool ok = true;
    for (size_t i = 0; ok && model->naming && i < model->stored.count; i++)
        ok = model->stored.items[i].fault || bm_map_put(&by_name, model->stored.items[i].name, (int64_t)i, err);
    for (size_t i = 0; ok && i < model->weights.count; i++) {
        const bm_weight *weight = &model->weights.items[i];
        if (!weight->module.is_matrix || (weight->stored->format && bm_is_set_aside(model, weight)))
            continue;
        const char *half = bm_naming_path(model->naming, &weight->module, 1);
        int64_t second = half ? bm_map_get(&by_name, half) : -1;
        ok = add_entry(audit, weight, weight->stored, err) &&
             (second < 0 || add_entry(audit, weight, &model->stored.items[second], err));
    }
    bm_map_free(&by_name);
    return ok;
}

static bool has_open_towers(const bm_source *model) {
    for (size_t i = 0; i < model->weights.count; i++)
        if (bm_role_is_sense(model->weights.items[i].module.role) && !bm_is_set_aside(model, &model->weights.items[i]))
            return true;
    return false;
}

static bool prepare(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    bm_error ignored;
    const bm_format *format = bm_format_find(model->format, &ignored);
    audit->format = format && bm_format_suits(format, model->family) ? format : NULL;
    audit->loader = audit->runtime ? audit->runtime
                    : audit->format
                        ? bm_model_runtime(audit->format, model->family, model->config, has_open_towers(model))
                        : bm_runtime_find("vllm", &ignored);
    audit->measured = bm_allocate_zeroed((int64_t)model->stored.count, sizeof *audit->measured, err);
    return audit->measured && list_entries(audit, err);
}

bool bm_audit_headers(bm_audit *audit, bm_error *err) {
    if (!prepare(audit, err))
        return false;
    bm_check_files(audit);
    bm_check_transforms(audit);
    bool self_describing = audit->model->store->container->self_describing;
    if (audit->original && audit->original->as_stored != audit->model->as_stored)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s: no family describes it, so its tensors can only be compared with another such file's",
                       (audit->model->as_stored ? audit->model : audit->original)->store->path);
    if (!self_describing && !(audit->original && audit->original->store->container->self_describing))
        bm_check_drift(audit);
    if (!audit->original)
        bm_report_skipped(&audit->findings, "what was lost or altered since the source: T1 T2 X1 X2 X3 P2",
                          "no --source was given");
    if (self_describing)
        return bm_check_metadata(audit, err) && bm_check_structure(audit, err) && bm_check_complete(audit, err);
    return bm_check_declared(audit, err) && bm_check_copies(audit, err) && bm_check_rope_keys(audit, err) &&
           bm_check_structure(audit, err) && bm_check_complete(audit, err) && bm_check_named_files(audit, err) &&
           bm_check_side_files(audit, err);
}

bool bm_audit_values(bm_audit *audit, bm_error *err) {
    return bm_check_holes(audit, err) && bm_check_scan(audit, err) && bm_check_scalars(audit, err) &&
           (audit->original ? bm_check_against(audit, err) : bm_check_norms(audit, err));
}

void bm_audit_free(bm_audit *audit) {
    bm_findings_free(&audit->findings);
    bm_json_free(audit->working_ranks);
    bm_json_free(audit->errors);
    bm_metadata_free(&audit->amendments);
    free(audit->entries.items);
    free(audit->stored_at.items);
    free(audit->lost.items);
    free(audit->measured);
}

/* The errors of a source that its output would inherit, or hide. Any other lies in what a job writes anew. */
static const struct {
    bm_fault_id fault;
    const char *state, *advice;
} INHERITED[] = {
    {BM_FILE_UNFINISHED, "is incomplete", "let the download finish, or fetch the file again"},
    {BM_PART_MISSING, "is incomplete", "start from a whole copy of the model, or correct config.json"},
    {BM_NO_EXPERT, "is incomplete", "start from a whole copy of the model, or correct config.json"},
    {BM_WRONG_SHAPE, "contradicts its config", "correct config.json, or fetch the one that belongs to these weights"},
    {BM_FOREIGN_PREFIX, "is misnamed", "start from the original model"},
    {BM_SIDE_FILE_LOST, "is incomplete", "fetch the file again"},
    {BM_WRONG_WIDTH, "is misdeclared", "correct bits and group_size in config.json"},
    {BM_COPIES_DIFFER, "is declared in two ways", "correct the copy that is wrong"},
    {BM_NORMS_SHIFTED, "was converted by halves", "start from the original model"},
};

static bool audit_source(bm_audit *audit, bool samples, bm_error *err) {
    const bm_source *source = audit->model;
    bm_check_markers(audit);
    bm_check_transforms(audit);
    if (!bm_check_complete(audit, err) || !bm_check_side_files(audit, err) || (samples && !bm_check_holes(audit, err)))
        return false;
    return !source->declaration ||
           (prepare(audit, err) && bm_check_declared(audit, err) && bm_check_copies(audit, err));
}

static void remark_on_source(const bm_audit *audit, bm_observer *observer) {
    const char *path = audit->model->store->path;
    const bm_finding *odd = &audit->findings.found[BM_PART_MISSING][BM_WARNING];
    const bm_finding *blank = &audit->findings.found[BM_BLANK_MATRIX][BM_WARNING];
    if (odd->count)
        bm_warn(observer, "%s may be incomplete: %s: %s", path, bm_text_string(&odd->tensors[0]),
                bm_text_string(&odd->message));
    if (blank->count)
        bm_note(observer, "blank in the source, as after pruning: %s",
                bm_tally_show(&(bm_tally){bm_text_string(&blank->tensors[0]), blank->count}).text);
    if (audit->findings.found[BM_NO_MTP][BM_ERROR].count)
        bm_note(observer, "%s lacks the MTP layer that its config counts, so the output's config counts none", path);
}

bool bm_refuse_gaps(const bm_source *source, const bm_machine *machine, bool samples, bm_error *err) {
    bm_audit audit = {.model = source, .machine = machine};
    bool ok = audit_source(&audit, samples, err);
    for (size_t i = 0; ok && i < BM_COUNT(INHERITED); i++) {
        const bm_finding *finding = &audit.findings.found[INHERITED[i].fault][BM_ERROR];
        if (finding->count)
            ok = bm_unsound(machine->observer, err, BITMILL_ERROR_INPUT, "%s %s: %s: %s; %s%s", source->store->path,
                            INHERITED[i].state, bm_text_string(&finding->tensors[0]), bm_text_string(&finding->message),
                            INHERITED[i].advice, finding->count > 1 ? ". `bitmill check` lists more" : "");
    }
    if (ok)
        remark_on_source(&audit, machine->observer);
    bm_audit_free(&audit);
    return ok;
}
