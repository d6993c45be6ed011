#include "report/plan.h"
#include "jobs/planning.h"
#include "jobs/reporting.h"
#include "plan/plan_file.h"

static bool run(bm_call *call, bm_error *err) {
    bm_planning planning = {0};
    bool ok = bm_planning_open(&planning, call, err) &&
              (!call->output || bm_call_check_new_file(call, planning.source->store, call->output, err)) &&
              bm_reporting_check(call, planning.source->store, err) && bm_planning_plan(&planning, call, err) &&
              bm_report_plan(planning.plan, call->result, err) &&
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
