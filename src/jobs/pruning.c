#include "jobs/pruning.h"

#include "base/quantity.h"
#include "jobs/forward.h"
#include "jobs/groundwork.h"
#include "plan/kept.h"
#include "prune/prune.h"

#include <stdlib.h>

static bool check_count(const bm_call *call, const bm_plan_options *plan_options, bm_error *err) {
    const bm_source *source = call->groundwork->source;
    const bm_runtime *runtime = plan_options->runtime ? plan_options->runtime : bm_format_runtime(plan_options->format);
    const int64_t count = plan_options->keep_experts;
    bm_routers routers = {0};
    bm_expert_counts counts;
    bool ok =
        bm_find_expert_counts(source, &routers, &counts, err) && bm_check_expert_count(source, counts, count, err);
    free(routers.items);
    if (!ok || bm_runtime_takes_count(source, runtime, counts, count))
        return ok;
    int64_t above = count;
    while (bm_largest_expert_count(source, runtime, counts, above) != above)
        above++;
    const int32_t below = bm_largest_expert_count(source, runtime, counts, count);
    return bm_unsound(call->machine.observer, err, BITMILL_ERROR_UNSUPPORTED,
                      "%s has no router for %lld experts in a %s model; keep %s%lld", bm_runtime_release(runtime),
                      (long long)count, source->family->name, below ? bm_name_of("%d or ", below).text : "",
                      (long long)above);
}

bool bm_pruning_begin(const bm_call *call, bm_plan_options *plan_options, bm_error *err) {
    bm_source *source = call->groundwork->source;
    bm_observer *observer = call->machine.observer;
    const int64_t asked = call->options->keep_experts;
    const bm_json *listed = !asked || asked == plan_options->keep_experts ? plan_options->kept_experts : NULL;
    const int32_t count = (int32_t)(plan_options->keep_experts = asked ? asked : plan_options->keep_experts);
    if (!count || source->store->pruning)
        return true;
    if (count == source->expert_count) {
        bm_note(observer, "it has %d experts in a layer, so none is pruned", count);
        return true;
    }
    int32_t *kept = NULL;
    bool ok = check_count(call, plan_options, err) &&
              (!listed || (kept = bm_kept_experts_read(listed, source, count, err))) &&
              bm_source_prune(source, count, kept, &call->options->families, err);
    free(kept);
    if (ok && source->store->pruning->drafts)
        bm_note(observer,
                "MTP layers must have as many experts as the rest, and keep their first %d, since no pass measures "
                "them; their drafts may be accepted less often",
                count);
    return ok;
}

bool bm_pruning_is_pending(const bm_call *call) {
    const bm_pruning *pruning = call->groundwork->source->store->pruning;
    return pruning && !pruning->chosen && (call->command->needs_output || call->options->text || call->options->stats);
}

static const bm_statistics *gather(bm_call *call, bool hold_out, bm_error *err) {
    bm_groundwork *ground = call->groundwork;
    if (!bm_call_take_up_forward_pass(call, ground->source->store, err))
        return NULL;
    bm_options options = *call->options;
    bm_call gathering = *call;
    options.stats = NULL;
    gathering.options = &options;
    bm_note(call->machine.observer, "ranking the experts takes a pass of the whole model over the text");
    bool ok = hold_out ? bm_groundwork_text(&gathering, true, err)
                       : bm_prepare_statistics(&gathering, false, &(bm_digest){0}, err);
    return ok && bm_groundwork_network(call, err) ? bm_call_statistics(&gathering, false, err) : NULL;
}

static const bm_statistics *find_saliency(bm_call *call, const bm_plan_options *plan_options, bm_error *err) {
    const bm_options *options = call->options;
    const bm_source *source = call->groundwork->source;
    const bm_statistics *statistics = options->stats ? bm_groundwork_given_statistics(call, err) : NULL;
    if (options->stats && (!statistics || bm_statistics_rank_experts(statistics, source)))
        return statistics;
    if (options->stats && !options->text) {
        bm_error_set(err, BITMILL_ERROR_INPUT,
                     "%s does not have the experts' saliency, by which they are pruned; add --text, or make a new file "
                     "with bitmill calibrate",
                     options->stats);
        return NULL;
    }
    statistics = gather(call, plan_options->method == BM_TUNED, err);
    if (!statistics || bm_statistics_rank_experts(statistics, source))
        return statistics;
    bm_error_set(err, BITMILL_ERROR_INPUT,
                 "%s: all the experts of a layer give zeros, so they cannot be ranked; try bitmill check",
                 source->store->path);
    return NULL;
}

/* Of the groundwork, only the text outlives a change of the source. */
static void forget_model(bm_groundwork *ground) {
    bm_groundwork_keep(ground, NULL, "");
    bm_network_free(ground->network);
    ground->network = NULL;
}

bool bm_pruning_finish(bm_call *call, const bm_plan_options *plan_options, bm_error *err) {
    bm_groundwork *ground = call->groundwork;
    const bm_names *families = &call->options->families;
    const int32_t count = ground->source->store->pruning->count;
    forget_model(ground);
    const bm_statistics *statistics =
        bm_source_restore(ground->source, families, err) ? find_saliency(call, plan_options, err) : NULL;
    int32_t *kept = statistics ? bm_choose_salient(ground->source, statistics, count, err) : NULL;
    forget_model(ground);
    bool ok = kept && bm_source_prune(ground->source, count, kept, families, err) &&
              (!*ground->pass.text || (bm_groundwork_network(call, err) &&
                                       bm_digest_calibration(ground->network, &ground->text, &ground->pass, err)));
    free(kept);
    return ok;
}

bool bm_pruning_adopt(const bm_call *call, const int32_t *kept, bm_error *err) {
    bm_source *source = call->groundwork->source;
    const int32_t count = source->store->pruning->count;
    forget_model(call->groundwork);
    return bm_source_restore(source, &call->options->families, err) &&
           bm_source_prune(source, count, kept, &call->options->families, err);
}
