#include "jobs/convert.h"

#include "jobs/closing.h"
#include "jobs/groundwork.h"
#include "jobs/lone_file.h"
#include "jobs/planning.h"
#include "jobs/scales.h"
#include "jobs/writing.h"
#include "output/folder.h"
#include "report/convert.h"
#include "report/plan.h"

#include <stdlib.h>

/* What the headers already show to be lossy is refused before any work. */
static bool refuse_loss(const bm_plan *plan, bm_error *err) {
    const bm_item *first = NULL;
    bm_tally lossy = {0};
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        if (item->action == BM_ROUND) {
            first = first ? first : item;
            bm_tally_add(&lossy, item->weight->module.name);
        }
    }
    if (!first || plan->options->allows_loss)
        return true;
    const bm_grid *from = &first->weight->stored->encoding.grid, *to = &first->encoding.grid;
    bool loses_scale = from->tensor_scale != BM_NO_TENSOR_SCALE && to->tensor_scale == BM_NO_TENSOR_SCALE &&
                       from->scheme.kind == to->scheme.kind;
    return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s: %s cannot hold the values of %s, so they would be rounded again, from %s%s to %s%s; "
                   "pass --allow-loss, or convert to %s",
                   plan->source->store->path, plan->format->name, bm_tally_show(&lossy).text,
                   bm_scheme_show(bm_weight_scheme(first->weight)).text,
                   first->weight->stored->reordered ? " in activation order" : "", bm_scheme_show(to->scheme).text,
                   loses_scale ? " without a tensor scale" : "", bm_plan_exact_formats(plan, first->weight).text);
}

/* The labels speak of weights alone, so a change to what runtimes do to activations is said in words. */
static void remark_on_activations(const bm_plan *plan, bm_observer *observer) {
    const bm_declaration *declaration = plan->source->declaration;
    const char *feature = declaration ? bm_declaration_facts(declaration)->unwritable : NULL;
    bm_tally changed[2] = {{0}}; /* no longer quantized, and quantized in another way */
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        bm_scheme to = item->encoding.grid.scheme;
        if (bm_scheme_is_quantized(to) && to.activations != bm_weight_scheme(item->weight).activations)
            bm_tally_add(&changed[to.activations != BM_ACTIVATIONS_FLOAT], item->name);
    }
    if (feature)
        bm_warn(observer, "the source declares %s, which the output does not", feature);
    if (changed[0].count)
        bm_note(observer, "activations are quantized in the source, and will not be in %s: %s", plan->format->name,
                bm_tally_show(&changed[0]).text);
    if (changed[1].count)
        bm_warn(observer, "%s runtimes will quantize activations otherwise than the source asks: %s",
                plan->format->name, bm_tally_show(&changed[1]).text);
}

static bool write_out(const bm_plan *plan, const bm_call *call, bm_error *err) {
    bm_writing writing = {0};
    remark_on_activations(plan, call->machine.observer);
    atomic_char *losses = bm_allocate_zeroed((int64_t)plan->items.count, sizeof *losses, err);
    bool ok = losses && bm_writing_begin(&writing, call, plan, err);
    writing.milling.losses = losses;
    ok = ok && bm_writing_complete(&writing, call, err);
    if (ok)
        bm_report_fidelity(plan, losses, (bm_fidelity)bm_output_fidelity(writing.output), call->result);
    bm_writing_end(&writing, ok ? NULL : err);
    free(losses);
    return ok;
}

/* Then every tensor can stay as it is, even where several in different types make one matrix. */
static bool keeps_container(const bm_planning *planning) {
    return bm_format_of_container(planning->source->store->container) == planning->plan_options.format;
}

bool bm_convert(bm_call *call, const bm_metadata *amendments, bm_arena *arena, bm_error *err) {
    bm_planning planning = {0};
    bool ok = bm_planning_open_conversion(&planning, call, err);
    planning.plan_options.amendments = amendments;
    ok = ok && (!keeps_container(&planning) || bm_source_take_as_stored(planning.source, err)) &&
         bm_lone_file_begin(call, &planning, arena, err) &&
         bm_folder_check(call->output, planning.source->store, call->options->force, err) &&
         bm_planning_plan(&planning, call, err) && refuse_loss(planning.plan, err) &&
         bm_scales_foresee(call, planning.plan, &(bool){0}, err) && bm_scales_settle(call, planning.plan, NULL, err) &&
         bm_report_plan(planning.plan, call->result, err) && write_out(planning.plan, call, err);
    bm_planning_free(&planning);
    bm_groundwork_clear(call->groundwork); /* the check takes its place in memory */
    return ok && bm_closing_run(call, err);
}

static bool run(bm_call *call, bm_error *err) {
    bm_arena arena = {0};
    bool ok = bm_convert(call, NULL, &arena, err) && bm_lone_file_finish(call, err);
    bm_arena_free(&arena);
    return ok;
}

bitmill_status bitmill_convert(bitmill_job *job, const char *model, const char *output) {
    static const bm_command CONVERT = {.name = "convert",
                                       .needs_output = true,
                                       .writes_model = true,
                                       .run = run,
                                       .summarise = bm_summarise_conversion};
    return bm_job_run(job, &CONVERT, &model, 1, output);
}
