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

/* A matrix that mlx-lm has split by head is two stored modules. */
static bool list_entries(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    bm_map by_name = {0};
    bool ok = true;
    for (size_t i = 0; ok && model->from_mlx && i < model->stored.count; i++)
        ok = model->stored.items[i].fault || bm_map_put(&by_name, model->stored.items[i].name, (int64_t)i, err);
    for (size_t i = 0; ok && i < model->weights.count; i++) {
        const bm_weight *weight = &model->weights.items[i];
        if (!weight->module.is_matrix)
            continue;
        int64_t second = weight->module.mlx_paths[1] ? bm_map_get(&by_name, weight->module.mlx_paths[1]) : -1;
        ok = add_entry(audit, weight, weight->stored, err) &&
             (second < 0 || add_entry(audit, weight, &model->stored.items[second], err));
    }
    bm_map_free(&by_name);
    return ok;
}

static bool prepare(bm_audit *audit, bm_error *err) {
    const bm_source *model = audit->model;
    bm_error ignored;
    const bm_format *format = bm_format_find(model->format, &ignored);
    audit->format = format && bm_format_suits(format, model->family) ? format : NULL;
    audit->loader = audit->runtime  ? audit->runtime
                    : audit->format ? bm_format_runtime(audit->format)
                                    : bm_runtime_find("vllm", &ignored);
    audit->measured = bm_allocate_zeroed((int64_t)model->stored.count, sizeof *audit->measured, err);
    return audit->measured && list_entries(audit, err);
}

bool bm_audit_headers(bm_audit *audit, bm_error *err) {
    if (!prepare(audit, err))
        return false;
    bm_check_files(audit);
    bm_check_mlx_layout(audit);
    if (!audit->original)
        bm_report_skipped(&audit->findings, "what was lost or altered since the source: T1 X1 X2 X3 P2",
                          "no --source was given");
    return bm_check_declared(audit, err) && bm_check_copies(audit, err) && bm_check_structure(audit, err) &&
           bm_check_complete(audit, err) && bm_check_side_files(audit, err);
}

bool bm_audit_values(bm_audit *audit, bm_error *err) {
    return bm_check_scan(audit, err) && bm_check_scalars(audit, err) &&
           (audit->original ? bm_check_against(audit, err) : bm_check_norms(audit, err));
}

void bm_audit_free(bm_audit *audit) {
    bm_findings_free(&audit->findings);
    bm_json_free(audit->working_ranks);
    bm_json_free(audit->errors);
    free(audit->entries.items);
    free(audit->stored_at.items);
    free(audit->lost.items);
    free(audit->measured);
}

bool bm_refuse_gaps(const bm_source *source, bm_observer *observer, bm_error *err) {
    static const bm_fault_id GAPS[] = {BM_PART_MISSING, BM_NO_EXPERT};
    bm_audit audit = {.model = source};
    bool ok = bm_check_complete(&audit, err);
    for (size_t i = 0; ok && i < BM_COUNT(GAPS); i++) {
        const bm_finding *sure = &audit.findings.found[GAPS[i]][BM_ERROR];
        const bm_finding *likely = &audit.findings.found[GAPS[i]][BM_WARNING];
        if (sure->count)
            ok = bm_unsound(observer, err, BITMILL_ERROR_INPUT,
                            "%s is incomplete: %s: %s; start from a whole copy of the model, or correct config.json%s",
                            source->store->path, bm_text_string(&sure->tensors[0]), bm_text_string(&sure->message),
                            sure->count > 1 ? ". `bitmill check --headers` lists more" : "");
        if (ok && likely->count)
            bm_warn(observer, "%s may be incomplete: %s: %s", source->store->path, bm_text_string(&likely->tensors[0]),
                    bm_text_string(&likely->message));
    }
    const bm_finding *draft = &audit.findings.found[BM_NO_MTP][BM_ERROR];
    if (ok && draft->count)
        bm_warn(observer, "%s is incomplete: %s", source->store->path, bm_text_string(&draft->message));
    bm_audit_free(&audit);
    return ok;
}

bool bm_check_output(const char *folder, const bm_names *family_files, bm_error *err) {
    bm_source *model = bm_source_open_with(folder, family_files, (bm_store_options){.tolerant = true}, NULL, err);
    bm_audit audit = {.model = model};
    bool ok = model && prepare(&audit, err) && bm_check_declared(&audit, err) && bm_check_copies(&audit, err);
    if (ok)
        bm_check_files(&audit);
    for (int fault = 0; ok && fault < BM_FAULT_COUNT; fault++) {
        const bm_finding *finding = &audit.findings.found[fault][BM_ERROR];
        if (finding->count)
            ok = bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                         "%s was written, but fails its own check: %s: %s: %s; do not use it", folder,
                         bm_fault_kind((bm_fault_id)fault), bm_text_string(&finding->tensors[0]),
                         bm_text_string(&finding->message));
    }
    bm_audit_free(&audit);
    bm_source_close(model);
    return ok;
}
