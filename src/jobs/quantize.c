#include "base/quantity.h"
#include "base/sizes.h"
#include "jobs/closing.h"
#include "jobs/coverage.h"
#include "jobs/lone_file.h"
#include "jobs/planning.h"
#include "jobs/quantize_tuned.h"
#include "jobs/reporting.h"
#include "jobs/scales.h"
#include "mill/rehearsal.h"
#include "output/folder.h"
#include "report/plan.h"
#include "rounding/search.h"

/* Of the source, for each thread, from a warm cache. A slow disk or network adds to it; progress then shows the rate.
 */
#define BYTES_PER_SECOND 1.5e9

#define SEARCH_SLOWDOWN 15

static void announce(const bm_plan *plan, const bm_machine *machine) {
    const bm_store *store = plan->source->store;
    int64_t bytes = bm_store_bytes(store);
    int threads = bm_pool_size(machine->pool);
    double seconds =
        (double)bytes / BYTES_PER_SECOND / threads * (plan->options->method == BM_NEAREST ? 1 : SEARCH_SLOWDOWN);
    bm_note(machine->observer, "%s to %s of %s: %s rounding%s; %d thread%s on %s kernels, %s %s if the %s keeps up",
            bm_show_size(bytes).text, bm_show_size(plan->file_bytes).text, plan->format->name, plan->options->rounding,
            plan->options->allocator ? bm_name_of(", %s allocator", BM_ALLOCATORS[plan->options->allocator].name).text
                                     : "",
            threads, threads == 1 ? "" : "s", machine->kernels->name, seconds < 1 ? "under" : "about",
            bm_show_seconds(seconds < 1 ? 1 : seconds).text, bm_store_is_remote(store) ? "network" : "disk");
}

/* Whoever gives one of these expects better than plain rounding, and must not believe that they got it. */
static void warn_of_unused_options(const bm_plan *plan, const bm_call *call, bool statistics) {
    const bm_options *options = call->options;
    bool pass = (statistics && !options->stats) || plan->options->allocator == BM_ALLOCATOR_MEASURED;
    const struct {
        const char *name;
        bool unused;
    } uses[] = {{"text", options->text && !pass},     {"windows", options->windows && !pass},
                {"window", options->window && !pass}, {"stats", options->stats && !statistics},
                {"effort", options->effort != NULL},  {"products", options->products != NULL}};
    for (size_t i = 0; i < BM_COUNT(uses); i++)
        if (uses[i].unused)
            bm_warn(call->machine.observer, "--%s has no effect on this job, whose rounding is %s; %s", uses[i].name,
                    plan->options->rounding, options->rounding ? "see --rounding" : "--text would make it tuned");
}

/* Only the part that completes the folder has one to read back. */
static bool report(const bm_writing *writing, const bm_call *call, bm_error *err) {
    bm_making making = bm_writing_making(writing, call);
    return !writing->complete || bm_reporting_plan(call, &making, true, err);
}

/* Statistics are read or gathered only if the rounding or a scale needs them. */
static bool write_out(const bm_plan *plan, const bm_call *call, bool for_scales, bm_error *err) {
    bool for_rounding = plan->options->method == BM_WEIGHTED;
    bm_writing writing = {0};
    bm_statistics *statistics = NULL;
    announce(plan, &call->machine);
    if (plan->options->method != BM_TUNED)
        warn_of_unused_options(plan, call, for_rounding || for_scales);
    bool ok = (!(for_rounding || for_scales) ||
               (statistics = bm_call_statistics(call, plan->source, !for_rounding, &writing.pass, err))) &&
              bm_check_coverage(call, plan, statistics, err) && bm_writing_begin(&writing, call, plan, err);
    writing.milling.statistics = statistics;
    ok = ok && bm_writing_complete(&writing, call, err);
    bm_writing_end(&writing, ok ? NULL : err);
    ok = ok && report(&writing, call, err);
    bm_statistics_close(statistics);
    return ok;
}

static bool has_anything_to_tune(const bm_plan *plan) {
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        if (item->action == BM_ROUND && bm_search_covers(&item->encoding.grid))
            return true;
    return false;
}

/* The peaks of --stats are checked before the long work, and those that tuning gathers after it. */
static bool write_tuned(const bm_plan *plan, const bm_call *call, bm_error *err) {
    bool given = call->options->stats != NULL;
    bm_writing writing = {0};
    bm_tuned tuned = {0};
    bool ok = bm_tuned_prepare(&tuned, call, plan, &writing, err) &&
              (!given || bm_check_coverage(call, plan, tuned.statistics, err)) &&
              bm_rehearse_rounding(plan, &call->machine, err) &&

              bm_writing_begin(&writing, call, plan, err) && bm_tuned_write(&tuned, call, &writing, err) &&
              (given || bm_check_coverage(call, plan, tuned.statistics, err)) &&
              bm_writing_complete(&writing, call, err);
    bm_writing_end(&writing, ok ? NULL : err);
    if (ok)
        bm_tuned_score(&tuned, call);
    ok = ok && bm_writing_revise_card(&writing, call, err) && report(&writing, call, err);
    bm_tuned_free(&tuned);
    return ok;
}

static bool write_plan(const bm_plan *plan, bm_call *call, bm_error *err) {
    bool for_scales = false;
    if (!bm_scales_foresee(call, plan, &for_scales, err) ||
        (for_scales && !call->options->stats && !bm_call_take_up_forward_pass(call, plan->source->store, err)))
        return false;
    if (plan->options->method == BM_TUNED && has_anything_to_tune(plan))
        return write_tuned(plan, call, err);
    if (plan->options->method == BM_TUNED)
        bm_note(call->machine.observer, "nothing here is rounded anew to integers or FP4, so there is nothing to tune");
    return write_out(plan, call, for_scales, err);
}

static bool check_part(const bm_call *call, const bm_plan_options *plan_options, bm_error *err) {
    int part = 0, parts = 1;
    return bm_call_part(call, &part, &parts, err) &&
           (parts == 1 || plan_options->method != BM_TUNED ||
            bm_fail(err, BITMILL_ERROR_USAGE,
                    "tuned rounding takes the layers in order, so it cannot be run in parts; run "
                    "`bitmill calibrate`, and give its file to each part with --stats"));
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
    ok = ok && bm_closing_run(call, err) && bm_lone_file_finish(call, err);
    bm_arena_free(&arena);
    return ok;
}

bitmill_status bitmill_quantize(bitmill_job *job, const char *model, const char *output) {
    static const bm_command QUANTIZE = {
        .name = "quantize", .needs_output = true, .writes_model = true, .run = run, .summarise = bm_summarise_output};
    return bm_job_run(job, &QUANTIZE, &model, 1, output);
}
