#include "report/plan.h"
#include "jobs/planning.h"
#include "jobs/reporting.h"
#include "jobs/scales.h"
#include "plan/plan_file.h"

/* Says what quantize would do about static scales, or refuse. */
static bool foresee_scales(const bm_call *call, const bm_plan *plan, bm_error *err) {
    bool has_peaks = false;
    if (!bm_scales_foresee(call, plan, &has_peaks, err))
        return false;
    const char *path = call->options->stats;
    if (!has_peaks || !path || bm_path_kind_of(path) == BM_PATH_ABSENT) /* a plan may come before its statistics */
        return true;
    bm_statistics *statistics = bm_statistics_open(path, plan->source, call->machine.observer, err);
    bool ok = statistics ? bm_scales_settle(call, plan, statistics, err)
                         : bm_unsound(call->machine.observer, err, err->status, "%s", err->message);
    bm_statistics_close(statistics);
    return ok;
}

static bool run(bm_call *call, bm_error *err) {
    bm_planning planning = {0};
    bool ok = bm_planning_open(&planning, call, err) &&
              (!call->output || bm_call_check_new_file(call, planning.source->store, call->output, err)) &&
              bm_reporting_check(call, planning.source->store, err) && bm_planning_plan(&planning, call, err) &&
              foresee_scales(call, planning.plan, err) && bm_report_plan(planning.plan, call->result, err) &&
              (!call->output || bm_plan_file_write(planning.plan, call->output, err)) &&
              bm_reporting_plan(call, &(bm_making){.plan = planning.plan}, false, err);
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
