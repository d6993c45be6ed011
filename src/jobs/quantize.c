#include "jobs/advice.h"
#include "jobs/closing.h"
#include "jobs/groundwork.h"
#include "jobs/lone_file.h"
#include "jobs/planning.h"
#include "jobs/reporting.h"
#include "jobs/rung.h"
#include "output/folder.h"
#include "report/plan.h"

/* Only the part that completes the folder has one to read back. */
static bool report(const bm_writing *writing, const bm_call *call, bm_error *err) {
    bm_making making = bm_writing_making(writing, call);
    return !writing->complete || bm_reporting_plan(call, &making, true, err);
}

static bool write_plan(const bm_plan *plan, bm_call *call, bm_error *err) {
    bm_rung rung = {.call = call, .plan = plan};
    bool ok = bm_rung_prepare(&rung, err) && bm_rung_begin(&rung, err) && bm_rung_write(&rung, err);
    if (ok && rung.tunes) {
        bm_tuned_score(&rung.tuned, call);
        ok = bm_writing_revise_card(&rung.writing, call, err);
    }
    bm_advise(call, plan);
    ok = ok && report(&rung.writing, call, err);
    bm_rung_free(&rung);
    return ok;
}

static bool check_part(const bm_call *call, const bm_plan_options *plan_options, bm_error *err) {
    int part = 0, parts = 1;
    return bm_call_part(call, &part, &parts, err) &&
           (parts == 1 || plan_options->method != BM_TUNED ||
            bm_fail(err, BITMILL_ERROR_USAGE,
                    "tuned rounding takes the layers in order, so it cannot be run in parts that do not talk to each "
                    "other; start one "
                    "mpirun or srun with --part auto, or run `bitmill calibrate` and give its file to each part with "
                    "--stats"));
}

static bool run(bm_call *call, bm_error *err) {
    bm_planning planning = {0};
    bm_arena arena = {0};
    bool ok = bm_planning_open(&planning, call, err) && check_part(call, &planning.plan_options, err) &&
              bm_lone_file_begin(call, &planning, &arena, err) &&
              bm_folder_check(call->output, planning.source->store, call->options->force, err) &&
              bm_reporting_check(call, planning.source->store, err) && bm_planning_plan(&planning, call, err) &&
              bm_reporting_check_memory(call, planning.plan, err) && bm_report_plan(planning.plan, call->result, err) &&
              write_plan(planning.plan, call, err);
    bm_planning_free(&planning);
    if (!ok && bm_is_hopeless(err))
        bm_groundwork_abandon(call->groundwork);
    bm_groundwork_clear(call->groundwork); /* the check takes its place in memory */
    ok = ok && bm_closing_run(call, err) && bm_lone_file_finish(call, err);
    bm_arena_free(&arena);
    return ok;
}

bitmill_status bitmill_quantize(bitmill_job *job, const char *model, const char *output) {
    static const bm_command QUANTIZE = {.name = "quantize",
                                        .needs_output = true,
                                        .writes_model = true,
                                        .has_followers = true,
                                        .run = run,
                                        .summarise = bm_summarise_output};
    return bm_job_run(job, &QUANTIZE, &model, 1, output);
}
