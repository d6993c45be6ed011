#include "jobs/rung.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "jobs/coverage.h"
#include "jobs/groundwork.h"
#include "jobs/scales.h"
#include "mill/rehearsal.h"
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
    const bool prunes = plan->source->store->pruning && !plan->options->kept_experts;
    bool pass = prunes || (statistics && !options->stats) || plan->options->allocator == BM_ALLOCATOR_MEASURED ||
                (call->groundwork->shared && options->text);
    const struct {
        const char *name;
        bool unused;
    } uses[] = {{"text", options->text && !pass},
                {"windows", options->windows && !pass},
                {"window", options->window && !pass},
                {"stats", options->stats && !statistics && !prunes},
                {"effort", options->effort != NULL},
                {"products", options->products != NULL},
                {"train-layers", options->train_layers != 0}};
    for (size_t i = 0; i < BM_COUNT(uses); i++)
        if (uses[i].unused)
            bm_warn(call->machine.observer, "--%s has no effect on this job, whose rounding is %s; %s", uses[i].name,
                    plan->options->rounding, options->rounding ? "see --rounding" : "--text would make it tuned");
}

static bool has_anything_to_tune(const bm_plan *plan) {
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++)
        if (item->action == BM_ROUND && bm_search_covers(&item->encoding.grid))
            return true;
    return false;
}

bool bm_rung_prepare(bm_rung *rung, bm_error *err) {
    bm_call *call = rung->call;
    const bm_plan *plan = rung->plan;
    const bm_method method = plan->options->method;
    if (!bm_scales_foresee(call, plan, &rung->has_peaks, err) ||
        (rung->has_peaks && !call->options->stats && !bm_call_take_up_forward_pass(call, plan->source->store, err)))
        return false;
    rung->weighs = method == BM_WEIGHTED;
    rung->tunes = method == BM_TUNED && has_anything_to_tune(plan);
    if (rung->tunes)
        return bm_tuned_prepare(&rung->tuned, call, plan, &rung->writing, err);
    if (method == BM_TUNED)
        bm_note(call->machine.observer, "nothing here is rounded anew to integers or FP4, so there is nothing to tune");
    announce(plan, &call->machine);
    if (method != BM_TUNED)
        warn_of_unused_options(plan, call, rung->weighs || rung->has_peaks);
    return !(rung->weighs || rung->has_peaks) || bm_prepare_statistics(call, !rung->weighs, &rung->writing.pass, err);
}

/* Peaks are checked before the long work, unless it is tuning that gathers them. */
bool bm_rung_begin(bm_rung *rung, bm_error *err) {
    const bm_call *call = rung->call;
    const bm_statistics *statistics = rung->tuned.statistics;
    if (!rung->tunes && (rung->weighs || rung->has_peaks) &&
        !(statistics = bm_call_statistics(call, !rung->weighs, err)))
        return false;
    bool ok = ((rung->tunes && !statistics) || bm_check_coverage(call, rung->plan, statistics, err)) &&
              (!rung->tunes || bm_rehearse_rounding(rung->plan, &call->machine, err)) &&
              bm_writing_begin(&rung->writing, call, rung->plan, err);
    rung->writing.milling.statistics = statistics;
    if (!ok)
        bm_writing_end(&rung->writing, err);
    return ok;
}

bool bm_rung_write(bm_rung *rung, bm_error *err) {
    const bm_call *call = rung->call;
    bool ok = (!rung->tunes ||
               (bm_tuned_write(&rung->tuned, call, &rung->writing, err) &&
                (call->options->stats || bm_check_coverage(call, rung->plan, rung->tuned.statistics, err)))) &&
              bm_writing_complete(&rung->writing, call, err);
    bm_writing_end(&rung->writing, ok ? NULL : err);
    return ok;
}

void bm_rung_free(bm_rung *rung) {
    bm_writing_end(&rung->writing, NULL);
    bm_tuned_free(&rung->tuned);
}
