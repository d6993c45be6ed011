#include "jobs/coverage.h"

#include "rounding/search.h"

static bool refuse(const bm_call *call, bm_statistic_name missing, const char *scale, const char *way_out,
                   bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s has no %s above zero, which %s is made from; add the peaks (docs/statistics.md), or %s",
                   call->options->stats, missing.text, scale, way_out);
}

static bool check_peaks(const bm_call *call, const bm_item *item, const bm_statistics *statistics, bm_error *err) {
    const bm_module *module = &item->weight->module;
    if (bm_item_is_cache_scale(item)) {
        float keys = 0, values = 0;
        return bm_statistics_cache_peaks(statistics, module->layer, &keys, &values) ||
               refuse(call, bm_statistic_of_layer(module->layer, keys > 0 ? "value_peak" : "key_peak"),
                      "a KV-cache scale", "leave out --kv-cache", err);
    }
    return item->encoding.grid.scheme.activations != BM_ACTIVATIONS_STATIC || bm_item_inherits_input_scale(item) ||
           bm_statistics_input_peak(statistics, module) > 0 ||
           refuse(call, bm_statistic_of_module(module, "peak"), "an activation scale",
                  "choose a weight-only or dynamic scheme", err);
}

bool bm_check_coverage(const bm_call *call, const bm_plan *plan, const bm_statistics *statistics, bm_error *err) {
    if (!call->options->stats || !statistics)
        return true;
    bm_tally unweighted = {0};
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        const bm_module *module = &item->weight->module;
        if (bm_role_is_tower(module->role)) /* no pass reaches them, and the plan says so */
            continue;
        if (!check_peaks(call, item, statistics, err))
            return false;
        if (item->action == BM_ROUND && bm_search_covers(&item->encoding.grid) && bm_role_is_body(module->role) &&
            !bm_statistics_cover(statistics, module))
            bm_tally_add(&unweighted, item->name);
    }
    if (unweighted.count && plan->wishes->method == BM_WEIGHTED)
        bm_warn(call->machine.observer,
                "%s has no mean squares for %s, so these are rounded as by search; docs/statistics.md gives the names",
                call->options->stats, bm_tally_show(&unweighted).text);
    return true;
}
