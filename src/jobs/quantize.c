#include "base/quantity.h"
#include "jobs/planning.h"
#include "mill/mill.h"
#include "report/plan.h"

/* Of the source, for each thread, from a warm cache. A slow disk or network adds to it; progress then shows the rate.
 */
#define BYTES_PER_SECOND 1.5e9

static void announce(const bm_plan *plan, const bm_machine *machine) {
    const bm_store *store = plan->source->store;
    int64_t bytes = 0;
    for (size_t i = 0; i < store->files.count; i++)
        bytes += store->files.items[i].size;
    int threads = bm_pool_size(machine->pool);
    bm_note(machine->observer,
            "%s to %s of %s: %s rounding, %s; %d thread%s on %s kernels, about %s if the %s keeps up",
            bm_show_size(bytes).text, bm_show_size(plan->file_bytes).text, plan->format->name, plan->wishes->rounding,
            plan->wishes->allocator ? "optiq allocator" : "no allocator", threads, threads == 1 ? "" : "s",
            machine->kernels->name, bm_show_seconds((double)bytes / BYTES_PER_SECOND / threads).text,
            bm_store_is_remote(store) ? "network" : "disk");
}

static bool write_out(const bm_plan *plan, const bm_call *call, bm_error *err) {
    bm_mill *mill = bm_mill_new(plan, &call->machine, err);
    if (mill)
        announce(plan, &call->machine);
    bm_output *output = mill ? bm_output_begin(plan, call->output, call->options->force, err) : NULL;
    bool ok = output && bm_mill_run(mill, output, err);
    bm_mill_free(mill);
    ok = ok && bm_output_finish(output, err);
    bm_output_close(output);
    return ok;
}

static bool run(bm_call *call, bm_error *err) {
    bm_planning planning = {0};
    bool ok = bm_planning_open(&planning, call, err) &&
              bm_output_check(call->output, planning.source->store, call->options->force, err) &&
              bm_planning_plan(&planning, call, err) && bm_report_plan(planning.plan, call->result, err) &&
              write_out(planning.plan, call, err);
    if (ok) {
        bm_json_put_string(call->result, "kernels", call->machine.kernels->name);
        bm_report_output(planning.plan, call->output, call->result);
    }
    bm_planning_free(&planning);
    return ok;
}

bitmill_status bitmill_quantize(bitmill_job *job, const char *model, const char *output) {
    static const bm_command QUANTIZE = {
        .name = "quantize", .needs_output = true, .run = run, .summarise = bm_summarise_output};
    return bm_job_run(job, &QUANTIZE, &model, 1, output);
}
