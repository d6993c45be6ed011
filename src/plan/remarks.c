/* Notes and warnings about a source, and about the plan made for it. */
#include "base/quantity.h"
#include "plan/steps.h"

void bm_plan_remark_on_source(const bm_plan *plan, bm_observer *observer) {
    const bm_source *source = plan->source;
    const bm_naming *naming = bm_plan_naming(plan);
    const bm_convention *convention = plan->format->convention;
    if (source->as_stored && !plan->options->converts)
        bm_note(observer, "no family describes all of '%.100s', so its header, names and layouts stay as they are",
                source->family->name);
    else if (!source->family->known && !source->as_stored)
        bm_note(observer,
                "the family '%.100s' is new to bitmill, so roles come from names, shapes and the config; check "
                "them with `bitmill plan`, or describe the family with --family",
                source->family->name);
    if (source->doubtful.count)
        bm_note(observer, "in doubt, and so kept unless a rule says otherwise: %s",
                bm_tally_show(&source->doubtful).text);
    if (bm_plan_tower_runtime(plan)) {
        if (naming && !bm_tower_runtime(plan->format, source->family, source->config))
            bm_warn(observer, "no test has loaded this type of model in %s, which may expect other names and layouts",
                    convention->tower_target);
    } else if (naming && convention->has_loaders && !naming->loader)
        bm_warn(observer,
                "no %s loader is known for this model, so one may expect other names and layouts than those written",
                convention->library);
    else if (naming && convention->has_loaders && !bm_equal(naming->loader, convention->runtime))
        bm_note(observer, "%s alone does not load this family; %s does", convention->runtime, naming->loader);
    if (source->naming && source->naming != naming && !source->family->known)
        bm_warn(observer,
                "any names, layouts or values that %s's converter changed stay changed, and other runtimes "
                "may misread them; start from the original model if you can",
                source->naming->convention->library);
}

/* Remarks that the schemes alone do not make plain. */
static void remark_on_items(const bm_plan *plan, bm_observer *observer) {
    const bm_convention *convention = plan->format->convention;
    bm_tally larger = {0}, widened = {0}, aside = {0};
    int64_t growth = 0;
    for (size_t i = 0; i < plan->items.count; i++) {
        const bm_item *item = &plan->items.items[i];
        if (bm_item_is_cache_scale(item))
            continue;
        bm_scheme from = bm_weight_scheme(item->weight), to = item->encoding.grid.scheme;
        int64_t grows =
            bm_scheme_is_quantized(from)
                ? bm_item_bytes(plan, item) - bm_weight_share(item->weight, bm_item_rows(item) * item->slabs->cols)
                : 0;
        if (grows > 0 && !plan->options->converts && item->action == BM_ROUND && !to.decoded) {
            bm_tally_add(&larger, item->name);
            growth += grows;
        }
        if (bm_scheme_is_quantized(from) && to.kind == BM_PLAIN && plan->base.kind != BM_PLAIN)
            bm_tally_add(&widened, item->name);
        if (item->aside)
            bm_tally_add(&aside, item->name);
    }
    if (larger.count)
        bm_warn(observer,
                "already quantized modules become %s larger and no more accurate: %s; leave them as they are with "
                "--set ROLE=keep",
                bm_show_size(growth).text, bm_tally_show(&larger).text);
    if (widened.count)
        bm_note(observer, "quantized in the source, and widened to %s: %s", bm_dtype_name(plan->dtype),
                bm_tally_show(&widened).text);
    if (aside.count)
        bm_note(observer, "kept in %s, which %s does not load%s: %s", convention->aside_file,
                bm_plan_tower_runtime(plan) ? convention->tower_target : convention->runtime,
                plan->options->allocator == BM_NO_ALLOCATOR ? "" : " and the target does not count",
                bm_tally_show(&aside).text);
}

static void remark_on_scales(const bm_plan *plan, bm_observer *observer) {
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        const bm_grid *grid = &item->encoding.grid;
        if (item->action != BM_REPACK || !bm_scheme_has_biases(grid->scheme) || grid->scale_type == plan->dtype ||
            !plan->format->convention || !plan->format->convention->computes_in_scales)
            continue;
        bm_note(
            observer,
            "scales stay %s in a %s model, so %s will compute in F32, which is slower; --dtype casts both to one type",
            bm_dtype_name(grid->scale_type), bm_dtype_name(plan->dtype), plan->format->convention->library);
        return;
    }
}

void bm_plan_remark_on_output(const bm_plan *plan, bm_observer *observer) {
    remark_on_items(plan, observer);
    remark_on_scales(plan, observer);
}
