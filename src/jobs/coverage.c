#include "jobs/coverage.h"

#include "jobs/scales.h"
#include "rounding/search.h"

bool bm_check_coverage(const bm_call *call, const bm_plan *plan, const bm_statistics *statistics, bm_error *err) {
    if (!bm_scales_settle(call, plan, statistics, err))
        return false;
    if (!call->options->stats || !statistics)
        return true;
    bm_tally unweighted = {0};
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        const bm_module *module = &item->weight->module;
        if (item->action == BM_ROUND && bm_search_covers(&item->encoding.grid) && bm_role_is_body(module->role) &&
            !bm_statistics_cover(statistics, module))
            bm_tally_add(&unweighted, item->name);
    }
    if (unweighted.count && plan->options->method == BM_WEIGHTED)
        bm_warn(call->machine.observer,
                "%s has no mean squares for %s, so these are rounded as by search; docs/reference/statistics.md has "
                "the names",
                call->options->stats, bm_tally_show(&unweighted).text);
    return true;
}
