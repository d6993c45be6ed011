#include "report/plan.h"
#include "jobs/planning.h"
#include "plan/plan_file.h"

/* The source is never written to, and nothing is replaced without --force. */
static bool check_plan_path(const bm_call *call, const bm_store *source, bm_error *err) {
    bm_arena arena = {0};
    const char *path = bm_path_resolve(&arena, call->output, err);
    const char *folder = path && source->folder ? bm_path_resolve(&arena, source->folder, err) : "";
    bool resolved = path && folder;
    bool inside = resolved && *folder && bm_path_within(path, folder) &&
                  (!source->place.only || bm_is_checkpoint_file(bm_after_last(path, '/')));
    bm_arena_free(&arena);
    if (!resolved)
        return false;
    if (inside)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s lies in the source %s, which is never written to; choose another path for -o", call->output,
                       source->path);
    bm_path_kind kind = bm_path_kind_of(call->output);
    if (kind != BM_PATH_ABSENT && kind != BM_PATH_FILE)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s is not a regular file; -o names the plan's file", call->output);
    return kind == BM_PATH_ABSENT || call->options->force ||
           bm_fail(err, BITMILL_ERROR_INPUT, "%s exists; pass --force to replace it", call->output);
}

static bool run(bm_call *call, bm_error *err) {
    bm_planning planning = {0};
    bool ok = bm_planning_open(&planning, call, err) &&
              (!call->output || check_plan_path(call, planning.source->store, err)) &&
              bm_planning_plan(&planning, call, err) && bm_report_plan(planning.plan, call->result, err) &&
              (!call->output || bm_plan_file_write(planning.plan, call->output, err));
    if (ok) {
        bm_json_put_string(call->result, "output", call->output);
        bm_report_modules(planning.plan, call->result);
    }
    bm_planning_free(&planning);
    return ok;
}

bitmill_status bitmill_plan(bitmill_job *job, const char *model, const char *plan_file) {
    static const bm_command PLAN = {.name = "plan", .run = run, .summarise = bm_summarise_plan};
    return bm_job_run(job, &PLAN, &model, 1, plan_file);
}
