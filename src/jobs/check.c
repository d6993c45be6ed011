#include "report/check.h"
#include "check/repair.h"
#include "jobs/closing.h"
#include "jobs/convert.h"
#include "jobs/lone_file.h"
#include "jobs/paths.h"
#include "jobs/soundness.h"
#include "output/folder.h"
#include "prune/prune.h"
#include "report/pruning.h"
#include "source/folding.h"

#include <unistd.h>

/* A pruned model is compared with the experts that it kept. */
static bool prune_alike(const bm_call *call, bm_source *original, const bm_source *model, bm_error *err) {
    if (!original || original->store->pruning)
        return true;
    if (!bm_source_prune_like(original, model, call->options->headers ? NULL : call->machine.kernels,
                              &call->options->families, err))
        return false;
    const bm_pruning *pruning = original->store->pruning;
    if (pruning)
        bm_note(call->machine.observer, "it is pruned to %d of the source's %d experts, and is compared with those",
                pruning->count, pruning->experts);
    bm_report_pruning(original, call->result);
    return true;
}

static bool audit_model(const bm_call *call, const char *path, bm_source *original, bm_audit *audit, bm_error *err) {
    const bm_options *options = call->options;
    bm_store_options opening = {.tolerant = true};
    *audit = (bm_audit){.original = original, .ranks = (int)options->tp, .machine = &call->machine};
    if ((options->runtime && !(audit->runtime = bm_runtime_find(options->runtime, err))) ||
        !(audit->model = bm_source_open_with(path, &options->families, opening, call->machine.observer, err)) ||
        !prune_alike(call, original, audit->model, err) ||
        (original && !bm_source_fold(original, audit->model->naming, &(bool){0}, err)) || !bm_audit_headers(audit, err))
        return false;
    if (options->headers) {
        bm_report_skipped(&audit->findings, "its values: F2 V1 V2 V3 X1 X2 X3", "--headers was given");
        return true;
    }
    int errors = bm_findings_count(&audit->findings, BM_ERROR);
    if (errors)
        bm_note(call->machine.observer,
                "the headers of %s show %d error%s; reading its values next, which --headers skips", path, errors,
                errors == 1 ? "" : "s");
    return bm_audit_values(audit, err);
}

static void close_audit(bm_audit *audit) {
    bm_source *model = (bm_source *)audit->model;
    bm_audit_free(audit);
    bm_source_close(model);
    *audit = (bm_audit){0};
}

static bool report(const bm_audit *audit, bm_call *call, bm_error *err) {
    bm_json_put_string(call->result, "format", audit->model->format);
    bm_json_put_string(call->result, "runtime", audit->loader ? bm_runtime_release(audit->loader) : NULL);
    bm_json_put_copy(call->result, "working_tp", audit->working_ranks);
    call->unsound = bm_findings_count(&audit->findings, BM_ERROR);
    bool ok = bm_findings_write(&audit->findings, call->result, err);
    if (audit->errors)
        bm_json_put(call->result, "relative_errors", bm_json_share(audit->errors));
    return ok;
}

/* Whether the copy may have this error. If not, the job still gives its result, whose findings explain the refusal. */
static bool allows(bm_call *call, const bm_finding *error) {
    bm_error refusal;
    call->unsound = !bm_unsound(call->machine.observer, &refusal, BITMILL_UNSOUND,
                                "a copy in %s would still have an error that --fix cannot mend: %s: %s", call->output,
                                bm_text_string(&error->tensors[0]), bm_text_string(&error->message));
    if (call->unsound) {
        bm_warn(call->machine.observer, "%s", refusal.message);
        bm_json_put_string(call->result, "output", NULL);
    }
    return !call->unsound;
}

static const bm_finding *first_error(const bm_findings *findings) {
    for (int fault = 0; fault < BM_FAULT_COUNT; fault++)
        if (findings->found[fault][BM_ERROR].count)
            return &findings->found[fault][BM_ERROR];
    return NULL;
}

static bool report_remaining(bm_call *call, const bm_audit *audit, bm_error *err) {
    bm_json *again = bm_json_new_object();
    bool ok = bm_findings_write(&audit->findings, again, err);
    bm_json_put_copy(call->result, "remaining", bm_json_get(again, "findings"));
    bm_json_free(again);
    return ok;
}

static void note_repair(bm_json *repairs, bm_fault_id fault, int64_t count, const char *message) {
    bm_json *row = count ? bm_json_append(repairs, bm_json_new_object()) : NULL;
    if (!row)
        return;
    bm_json_put_string(row, "kind", bm_fault_kind(fault));
    bm_json_put_integer(row, "count", count);
    bm_json_put_string(row, "message", message);
    bm_json_put_boolean(row, "exact", true);
}

static void note_header_repairs(const bm_audit *audit, bm_json *repairs) {
    const bm_metadata *amended = &audit->amendments;
    note_repair(repairs, BM_NO_KERNEL, audit->findings.found[BM_NO_KERNEL][BM_ERROR].count,
                "vectors were widened to F32");
    for (bm_json_member m = bm_json_first(amended->values); m.key; m = bm_json_next(m))
        note_repair(repairs, bm_starts_with(m.key, "tokenizer.") ? BM_SIDE_FILE_CHANGED : BM_CONFIG_DRIFT, 1,
                    bm_name_of("%s is now the source's", m.key).text);
    note_repair(repairs, BM_CONFIG_DRIFT, (int64_t)bm_json_count(amended->vectors),
                "RoPE's factors are now the source's");
    note_repair(repairs, BM_SIDE_FILE_CHANGED, (int64_t)amended->lists.count,
                "the tokenizer's lists are now the source's");
}

/* A self-describing file is converted to its own format, with its keys amended. */
static bool mend_header(bm_call *call, bm_source *original, bm_audit *audit, bm_json *repairs, bm_error *err) {
    bm_metadata amendments = audit->amendments;
    bm_options options = {.format = audit->format->name,
                          .runtime = call->options->runtime,
                          .force = call->options->force,
                          .allow_unsound = call->options->allow_unsound,
                          .families = call->options->families};
    bm_call copying = *call;
    bm_arena arena = {0};
    copying.options = &options;
    copying.result = bm_json_new_object();
    note_header_repairs(audit, repairs);
    audit->amendments = (bm_metadata){0};
    close_audit(audit);
    bool ok = bm_convert(&copying, &amendments, &arena, err) &&
              audit_model(call, bm_call_written(&copying), original, audit, err) && report_remaining(call, audit, err);
    const bm_finding *left = ok ? first_error(&audit->findings) : NULL;
    if (left && !allows(call, left))
        bm_closing_withdraw(&copying);
    else
        ok = ok && bm_lone_file_finish(&copying, err);
    bm_json_free(copying.result);
    bm_metadata_free(&amendments);
    bm_arena_free(&arena);
    return ok;
}

/* The copy is checked like any other checkpoint, and is kept only if it passes. */
static bool mend(bm_call *call, bm_source *original, bm_audit *audit, bm_error *err) {
    const bm_finding *foreseen = bm_unmendable_error(audit);
    bool force = call->options->force, is_new = bm_path_kind_of(call->output) == BM_PATH_ABSENT;
    bm_json_put_string(call->result, "output", call->output);
    bm_json *repairs = bm_json_put(call->result, "repairs", bm_json_new_array());
    call->unsound = false;
    if (!bm_repair_may_start(audit, err) || !bm_vet_adapter(audit->model, call->machine.observer, err) ||
        (!audit->findings.header_only && !bm_folder_check_place(call->output, audit->model->store, force, err)))
        return false;
    if (foreseen && !allows(call, foreseen))
        return report_remaining(call, audit, err);
    if (audit->findings.header_only)
        return mend_header(call, original, audit, repairs, err);
    bm_written written = {0};
    bool ok = bm_repair(audit, call->output, force, repairs, &written, err);
    close_audit(audit);
    ok = ok && audit_model(call, call->output, original, audit, err) && report_remaining(call, audit, err);
    const bm_finding *left = ok && !foreseen ? first_error(&audit->findings) : NULL;
    if (left && !allows(call, left) && (ok = bm_withdraw(&written, call->output, force && !is_new, err)) && is_new)
        rmdir(call->output);
    bm_written_free(&written);
    return ok;
}

static bool check_usage(const bm_call *call, bm_error *err) {
    if (call->options->adapter && !call->options->source)
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "check audits a model as it is stored, and merges --adapter into the one that it is compared "
                       "with; pass --source BASE too");
    if (call->options->fix != (call->output != NULL))
        return bm_fail(err, BITMILL_ERROR_USAGE, "--fix and -o OUT go together: a checkpoint is never edited in place");
    return !(call->options->fix && call->options->headers) ||
           bm_fail(err, BITMILL_ERROR_USAGE, "--fix needs the values, so leave --headers out");
}

static bool run(bm_call *call, bm_error *err) {
    const bm_options *options = call->options;
    bm_source *original = NULL;
    bm_audit audit = {0};
    bool ok = check_usage(call, err) &&
              (!options->source || (original = bm_call_open(call, options->source, options->adapter, err))) &&
              (!options->fix || !original ||
               (bm_format_of_file(call->output)
                    ? bm_call_check_outside(original->store, call->output, err)
                    : bm_folder_check_place(call->output, original->store, options->force, err))) &&
              audit_model(call, call->models[0], original, &audit, err) && report(&audit, call, err) &&
              (!options->fix || mend(call, original, &audit, err));
    close_audit(&audit);
    bm_source_close(original);
    return ok;
}

bitmill_status bitmill_check(bitmill_job *job, const char *model, const char *output) {
    static const bm_command CHECK = {.name = "check", .run = run, .summarise = bm_summarise_check};
    return bm_job_run(job, &CHECK, &model, 1, output);
}
