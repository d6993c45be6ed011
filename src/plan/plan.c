#include "plan/plan.h"

#include "base/quantity.h"
#include "plan/damage.h"
#include "plan/steps.h"

#include <stdlib.h>

static void remark_on_source(const bm_plan *plan, bm_observer *observer) {
    const bm_source *source = plan->source;
    bool for_mlx = plan->format->naming == BM_NAMES_MLX;
    if (!source->family->known)
        bm_note(observer,
                "the family '%.100s' is new to bitmill, so roles come from names, shapes and the config; check "
                "them with `bitmill plan`, or describe the family with --family",
                source->family->name);
    if (source->doubtful.count)
        bm_note(observer, "in doubt, and so kept unless a rule says otherwise: %s",
                bm_tally_show(&source->doubtful).text);
    if (for_mlx && source->family->known && !source->family->mlx_loader)
        bm_warn(observer, "no MLX loader is known for this model, so one may expect other names than those written");
    else if (for_mlx && source->family->mlx_loader && !bm_equal(source->family->mlx_loader, "mlx-lm"))
        bm_note(observer, "mlx-lm alone does not load this family; %s does", source->family->mlx_loader);
}

/* Remarks that the schemes alone do not make plain. */
static void remark_on_items(const bm_plan *plan, bm_observer *observer) {
    bm_tally larger = {0}, widened = {0}, uncalibrated = {0}, aside = {0}, packed = {0};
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
        if (grows > 0 && !plan->wishes->converts && item->action == BM_ROUND && !to.decoded) {
            bm_tally_add(&larger, item->name);
            growth += grows;
        }
        if (bm_scheme_is_quantized(from) && to.kind == BM_PLAIN && plan->base.kind != BM_PLAIN)
            bm_tally_add(&widened, item->name);
        if (to.activations == BM_ACTIVATIONS_STATIC && !bm_item_inherits_input_scale(item) &&
            (!plan->wishes->calibrated || bm_role_is_tower(item->weight->module.role)))
            bm_tally_add(&uncalibrated, item->name);
        if (item->aside)
            bm_tally_add(&aside, item->name);
        if (bm_scheme_is_quantized(to))
            bm_tally_add(&packed, item->name);
    }
    if (larger.count)
        bm_warn(observer,
                "already quantized modules become %s larger and no more accurate: %s; leave them as they are with "
                "--set ROLE=keep",
                bm_show_size(growth).text, bm_tally_show(&larger).text);
    if (widened.count)
        bm_note(observer, "quantized in the source, and widened to %s: %s", bm_dtype_name(plan->dtype),
                bm_tally_show(&widened).text);
    if (uncalibrated.count)
        bm_warn(observer,
                "activation scales get the data-free value 1.0, which costs accuracy: %s; a weight-only or dynamic "
                "scheme, such as nvfp4 or fp8-channel, needs none",
                bm_tally_show(&uncalibrated).text);
    if (aside.count)
        bm_note(observer, "kept in %s, which mlx-lm does not open: %s", plan->files.items[plan->files.count - 1].name,
                bm_tally_show(&aside).text);
    if (!packed.count && bm_scheme_is_quantized(plan->base))
        bm_warn(observer, "nothing is quantized; `bitmill plan` shows why, and --set selects matrices by name");
}

static void remark_on_scales(const bm_plan *plan, bm_observer *observer) {
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        const bm_grid *grid = &item->encoding.grid;
        if (item->action != BM_REPACK || grid->scheme.kind != BM_AFFINE || grid->scale_type == plan->dtype ||
            plan->format->naming != BM_NAMES_MLX)
            continue;
        bm_note(
            observer,
            "scales stay %s in a %s model, so MLX will compute in F32, which is slower; --dtype casts both to one type",
            bm_dtype_name(grid->scale_type), bm_dtype_name(plan->dtype));
        return;
    }
}

static bool decide_kv_cache(bm_plan *plan, bm_observer *observer) {
    const bm_declaration *own = plan->source->declaration;
    bool inherited = own && bm_declaration_facts(own)->fp8_kv_cache && !plan->wishes->recipe_format;
    if (plan->wishes->fp8_kv_cache && !plan->format->kv_scales[0])
        bm_note(observer, "the recipe's FP8 KV cache is left out: %s cannot declare one", plan->format->name);
    return (plan->wishes->fp8_kv_cache || inherited) && plan->format->kv_scales[0];
}

/* What was not measured goes by rule. */
static bool find_sensitivity(bm_plan *plan, bm_error *err) {
    const double *measured = plan->wishes->sensitivity;
    size_t count = plan->source->weights.count;
    if (!(plan->sensitivity = bm_allocate((int64_t)count, sizeof(double), err)) ||
        !bm_sensitivity_by_rule(plan->source, plan->sensitivity, err))
        return false;
    for (size_t i = 0; measured && i < count; i++)
        plan->sensitivity[i] = measured[i] < 0 ? plan->sensitivity[i] : measured[i];
    return true;
}

bm_plan *bm_plan_make(const bm_source *source, bm_wishes *wishes, bm_observer *observer, bm_error *err) {
    bm_plan *plan = bm_allocate_zeroed(1, sizeof *plan, err);
    if (!plan)
        return NULL;
    *plan = (bm_plan){.source = source,
                      .wishes = wishes,
                      .format = wishes->format,
                      .base = wishes->base,
                      .dtype = wishes->casts ? wishes->dtype : source->dtype};
    plan->fp8_kv_cache = decide_kv_cache(plan, observer);
    remark_on_source(plan, observer);
    if ((plan->choices = bm_allocate_zeroed((int64_t)source->weights.count, sizeof *plan->choices, err)) &&
        find_sensitivity(plan, err) && bm_plan_choose(plan, observer, err) &&
        (wishes->allocator < BM_ALLOCATOR_RULES || bm_plan_fit(plan, observer, err)) &&
        bm_plan_settle(plan, observer, err) && bm_plan_list_items(plan, err) && bm_plan_lay_out(plan, err) &&
        bm_plan_compose(plan, observer, err)) {
        remark_on_items(plan, observer);
        remark_on_scales(plan, observer);
        return plan;
    }
    bm_plan_free(plan);
    return NULL;
}

void bm_plan_forget_layout(bm_plan *plan) {
    for (size_t i = 0; i < plan->files.count; i++)
        bm_text_free(&plan->files.items[i].header);
    plan->files.count = plan->tensors.count = plan->items.count = 0;
    plan->parameters = plan->bytes = plan->file_bytes = 0;
    bm_arena_free(&plan->arena);
    plan->arena = (bm_arena){0};
}

void bm_plan_clear(bm_plan *plan) {
    free(plan->side_files.items);
    for (int i = 0; i < plan->documents.count; i++)
        bm_json_free(plan->documents.items[i].json);
    bm_plan_forget_layout(plan);
    free(plan->files.items);
    free(plan->tensors.items);
    free(plan->items.items);
    free(plan->choices);
    free(plan->sensitivity);
}

void bm_plan_free(bm_plan *plan) {
    if (plan)
        bm_plan_clear(plan);
    free(plan);
}
