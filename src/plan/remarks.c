/* Notes and warnings about a source, and about the plan made for it. */
#include "base/quantity.h"
#include "plan/steps.h"

/* MLX's converters rename, transpose and shift tensors. Only what a family describes is undone. */
static void remark_on_mlx_layouts(const bm_source *source, bm_observer *observer) {
    bm_tally foreign = {0};
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++) {
        bool aside = bm_ends_with(bm_store_file_of(source->store, weight->stored->parts[0]), BM_ASIDE_FILE);
        if (!aside && (!source->family->known || bm_role_is_tower(weight->module.role)))
            bm_tally_add(&foreign, weight->module.name);
    }
    if (foreign.count)
        bm_warn(observer,
                "any names, layouts or values that MLX's converter changed stay changed, and other runtimes may "
                "misread them: %s; start from the original model if you can",
                bm_tally_show(&foreign).text);
}

/* The first expert of the layer that lacks a projection which a later one has, or -1. */
static int32_t find_gap(const bm_source *source, int32_t layer, bm_projection projection) {
    int32_t gap = -1;
    bm_matrix matrix;
    for (int32_t expert = 0; expert < source->expert_count; expert++) {
        bool present = bm_source_expert(source, layer, expert, projection, false, &matrix);
        if (present && gap >= 0)
            return gap;
        gap = present || gap >= 0 ? gap : expert;
    }
    return -1;
}

static void remark_on_gaps(const bm_source *source, bm_observer *observer) {
    for (int32_t layer = 0; layer < source->layer_count; layer++) {
        for (int projection = 0; projection < BM_PROJECTION_COUNT; projection++) {
            int32_t gap = find_gap(source, layer, (bm_projection)projection);
            if (gap < 0)
                continue;
            bm_warn(observer, "%s: expert %d of layer %d has no %s; check that the download is whole",
                    source->store->path, gap, layer, source->family->expert_leaves[projection]);
            return;
        }
    }
}

/* Loaders fill what is missing with random weights, and go on. */
static void remark_on_promises(const bm_source *source, bm_observer *observer) {
    int64_t layers = bm_source_setting(source, BM_LAYER_KEYS, 0),
            experts = bm_source_setting(source, BM_EXPERT_KEYS, 0);
    bool few_layers = source->layer_count < layers,
         few_experts = source->expert_count && source->expert_count < experts;
    if (few_layers || few_experts)
        bm_warn(observer, "%s holds %s of the %s %s that its config.json promises; check that the download is whole",
                source->store->path, bm_show_count(few_layers ? source->layer_count : source->expert_count).text,
                bm_show_count(few_layers ? layers : experts).text, few_layers ? "layers" : "experts a layer");
}

void bm_plan_remark_on_source(const bm_plan *plan, bm_observer *observer) {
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
    if (for_mlx && !source->family->mlx_loader)
        bm_warn(observer,
                "no MLX loader is known for this model, so one may expect other names and layouts than those written");
    else if (for_mlx && !bm_equal(source->family->mlx_loader, "mlx-lm"))
        bm_note(observer, "mlx-lm alone does not load this family; %s does", source->family->mlx_loader);
    if (source->from_mlx && !for_mlx)
        remark_on_mlx_layouts(source, observer);
}

/* Remarks that the schemes alone do not make plain. */
static void remark_on_items(const bm_plan *plan, bm_observer *observer) {
    bm_tally larger = {0}, widened = {0}, aside = {0}, packed = {0};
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

/* The config follows when a tower goes, but not when a part of the language model does. */
static void remark_on_drops(const bm_plan *plan, bm_observer *observer) {
    const bm_source *source = plan->source;
    bm_tally missed = {0};
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++) {
        const bm_choice *choice = bm_plan_choice(plan, weight);
        bool spare = bm_role_is_tower(weight->module.role) || weight->module.role == BM_ROLE_OTHER ||
                     (weight == source->head && source->tied);
        if (choice->dropped && choice->rank >= BM_RANK_RULES && weight->module.is_matrix && !spare)
            bm_tally_add(&missed, weight->module.name);
    }
    if (missed.count)
        bm_warn(observer,
                "dropped, though config.json still describes them, so a runtime will fail or use random weights: %s",
                bm_tally_show(&missed).text);
}

void bm_plan_remark_on_output(const bm_plan *plan, bm_observer *observer) {
    remark_on_items(plan, observer);
    remark_on_scales(plan, observer);
    remark_on_drops(plan, observer);
    remark_on_promises(plan->source, observer);
    remark_on_gaps(plan->source, observer);
}
