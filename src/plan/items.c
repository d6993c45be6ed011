/* The output's modules under the format's names and layouts; experts.c has those of routed experts. */
#include "base/quantity.h"
#include "base/sizes.h"
#include "plan/item.h"

#include <stdlib.h>

static bool add_latent_halves(bm_plan *plan, const bm_weight *weight, bm_latent_split split, bm_error *err) {
    bm_matrix *slabs = bm_allocate(split.heads, sizeof *slabs, err);
    bool ok = slabs != NULL;
    for (int half = 0; ok && half < 2; half++) {
        for (int64_t head = 0; head < split.heads; head++) {
            int64_t first = head * (split.rows[0] + split.rows[1]) + half * split.rows[0];
            bm_matrix rows = bm_matrix_rows(weight->matrix, first, split.rows[half], 1);
            slabs[head] = half ? rows : bm_matrix_transpose(rows);
        }
        bm_draft draft =
            bm_draft_of(bm_name_of("%s.weight", bm_naming_path(bm_plan_naming(plan), &weight->module, half)), weight,
                        slabs, split.heads, true);
        ok = bm_plan_add_item(plan, &draft, err);
    }
    free(slabs);
    return ok;
}

static bool add_row_halves(bm_plan *plan, const bm_weight *weight, bm_error *err) {
    int64_t rows = weight->matrix.rows / 2, *starts = bm_arena_allocate(&plan->arena, 2, sizeof *starts, err);
    bool ok =
        starts && (weight->matrix.rows % 2 == 0 ||
                   bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s has %s rows; expected two halves",
                           plan->source->store->path, weight->module.name, bm_show_count(weight->matrix.rows).text));
    for (int half = 0; ok && half < 2; half++) {
        starts[half] = half * rows;
        bm_matrix slab = bm_matrix_rows(weight->matrix, starts[half], rows, 1);
        bm_draft draft =
            bm_draft_of(bm_name_of("%s.weight", bm_naming_path(bm_plan_naming(plan), &weight->module, half)), weight,
                        &slab, 1, false);
        draft.slab_rows = &starts[half];
        ok = bm_plan_add_item(plan, &draft, err);
    }
    return ok;
}

static bool transform(const bm_plan *plan, bm_draft *draft, bm_matrix *slab, bm_error *err) {
    const bm_source *source = plan->source;
    const bm_naming *naming = bm_plan_naming(plan);
    const char *tensor = draft->tensor.text;
    if (draft->rank == 1 && bm_naming_has(naming, BM_NAMING_ADD_ONE, tensor))
        slab->addend += 1;
    if (bm_naming_has(naming, BM_NAMING_DECAY, tensor) || bm_naming_has(naming, BM_NAMING_RATE, tensor))
        slab->function += bm_naming_has(naming, BM_NAMING_DECAY, tensor) ? BM_NEGATED_EXP : BM_EXP;
    if (draft->rank == 3 && draft->shape[1] == 1 && bm_naming_has(naming, BM_NAMING_CONV, tensor)) {
        draft->shape[1] = draft->shape[2];
        draft->shape[2] = 1;
    }
    if (!draft->weight->module.is_matrix || !bm_naming_has(naming, BM_NAMING_GROUPED, tensor))
        return true;
    int64_t groups = bm_source_setting(source, "o_groups", 0);
    if (!groups || slab->rows % groups)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s has %s rows; expected a multiple of o_groups in config.json",
                       source->store->path, tensor, bm_show_count(slab->rows).text);
    draft->rank = 3;
    memcpy(draft->shape, (int64_t[]){groups, slab->rows / groups, slab->cols}, 3 * sizeof(int64_t));
    return true;
}

static bool add_cuts(bm_plan *plan, const bm_draft *whole, const bm_rearrangement *rule, bm_error *err) {
    int64_t grain = bm_cut_grain(rule), count = whole->slabs->rows / grain;
    int64_t *starts = bm_arena_allocate(&plan->arena, (size_t)count, sizeof *starts, err);
    bm_matrix *slabs = starts ? bm_allocate(count, sizeof *slabs, err) : NULL;
    bool ok = slabs != NULL;
    for (int cut = 0; ok && cut < rule->cut_count; cut++) {
        bm_draft draft = *whole;
        draft.tensor = bm_name_of("%s", bm_cut_name(whole->tensor.text, rule->cuts[cut].leaf).text);
        draft.shape[0] = bm_cut_rows(rule, cut);
        draft.slabs = slabs;
        draft.slab_count = draft.shape[0] / grain;
        draft.slab_rows = starts;
        for (int64_t i = 0; i < draft.slab_count; i++) {
            *starts = bm_cut_source_row(rule, cut, i * grain);
            slabs[i] = bm_matrix_rows(*whole->slabs, *starts++, grain, 1);
        }
        ok = bm_plan_add_item(plan, &draft, err);
    }
    free(slabs);
    return ok;
}

/* The draft has its name in the container by now. A source of the same kind has its columns in that order already. */
static bool add_arranged(bm_plan *plan, const bm_draft *draft, bm_matrix *slab, bm_error *err) {
    const bm_rearrangement *rule = bm_rearrangement_of(&plan->metadata.rearrangements, draft->tensor.text);
    if (rule && rule->cut_count && draft->weight->module.is_matrix && slab->rows == bm_cut_rows(rule, -1))
        return add_cuts(plan, draft, rule, err);
    if (rule && rule->columns.outer && !bm_order_fits(&rule->columns, slab->cols))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: the shape of %s does not agree with config.json",
                       plan->source->store->path, draft->weight->module.name);
    if (rule && rule->columns.outer)
        slab->column_order = slab->column_order ? NULL : &rule->columns;
    return bm_plan_add_item(plan, draft, err);
}

/* Tokens past the table's end take its first row, as they do in the forward pass. */
static bool pad(bm_plan *plan, bm_draft *draft, bm_matrix *slab, bm_error *err) {
    const bm_weight *embedding = plan->source->embedding;
    int64_t missing = embedding ? embedding->module.rows - slab->rows : 0;
    if (missing <= 0 || missing >= INT32_MAX || !draft->weight->module.is_matrix ||
        !bm_naming_has(bm_plan_naming(plan), BM_NAMING_PADDED, draft->tensor.text))
        return true;
    bm_matrix *pieces = bm_arena_allocate(&plan->arena, 1 + (size_t)missing, sizeof *pieces, err);
    if (!pieces)
        return false;
    for (int64_t i = 0; i <= missing; i++)
        pieces[i] = i ? bm_matrix_rows(*slab, 0, 1, 1) : *slab;
    *slab = bm_matrix_join(pieces, 1 + (int)missing, false);
    draft->shape[0] = slab->rows;
    return true;
}

/* The name of the stack that the naming makes of this matrix and its like; empty if it makes none. */
static bm_name pile_of(const bm_plan *plan, const bm_weight *weight) {
    const char *name = weight->module.name;
    bm_name pile = bm_name_of("%.*s.weight", bm_parent_length(name), name);
    bool piled = weight->module.is_matrix && bm_plan_naming_of(plan, weight) &&
                 bm_naming_has(bm_plan_naming(plan), BM_NAMING_PILED, pile.text);
    return piled ? pile : (bm_name){""};
}

static const bm_weight *pile_member(const bm_plan *plan, const bm_weight *any, int64_t number) {
    const char *name = any->module.name;
    return bm_source_find(plan->source,
                          bm_name_of("%.*s.%lld.weight", bm_parent_length(name), name, (long long)number).text);
}

/* The first member adds them all. */
static bool add_pile(bm_plan *plan, const bm_weight *weight, bm_name tensor, bm_error *err) {
    const bm_weight *first = pile_member(plan, weight, 0);
    if (!first || first->matrix.rows != weight->matrix.rows || first->matrix.cols != weight->matrix.cols ||
        !bm_scheme_equal(bm_plan_choice(plan, first)->scheme, bm_plan_choice(plan, weight)->scheme))
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s: %s holds %s in one tensor with the others of that name, so give all one scheme and shape",
                       plan->source->store->path, plan->format->convention->runtime, weight->module.name);
    if (weight != first)
        return true;
    int64_t count = 1;
    while (pile_member(plan, first, count))
        count++;
    bm_matrix *slabs = bm_allocate(count, sizeof *slabs, err);
    if (!slabs)
        return false;
    for (int64_t i = 0; i < count; i++)
        slabs[i] = pile_member(plan, first, i)->matrix;
    bm_draft draft = bm_draft_of(tensor, first, slabs, count, true);
    bool ok = bm_plan_rename(plan, first, &draft.tensor, err) && bm_plan_add_item(plan, &draft, err);
    free(slabs);
    return ok;
}

static bool add_single(bm_plan *plan, const bm_weight *weight, bm_name tensor, bm_error *err) {
    const bm_module *module = &weight->module;
    bm_matrix slab = weight->matrix;
    bm_draft draft = {.tensor = tensor, .weight = weight, .slabs = &slab, .slab_count = 1, .rank = weight->rank};
    memcpy(draft.shape, weight->shape, sizeof draft.shape);
    bm_latent_split split;
    int which = 0;
    size_t kv_owner = bm_kv_scale_owner(module, &which);
    if (!bm_plan_latent_split(plan, weight, &split, err))
        return false;
    if (split.heads)
        return add_latent_halves(plan, weight, split, err);
    if (bm_plan_cuts_in_two(plan, weight))
        return add_row_halves(plan, weight, err);
    if (*pile_of(plan, weight).text)
        return add_pile(plan, weight, pile_of(plan, weight), err);
    if (kv_owner)
        draft.tensor = bm_name_of("%.*s.%s", (int)kv_owner, module->name, plan->format->kv_scales[which]);
    if (bm_plan_naming_of(plan, weight))
        return transform(plan, &draft, &slab, err) && pad(plan, &draft, &slab, err) &&
               bm_plan_rename(plan, weight, &draft.tensor, err) && add_arranged(plan, &draft, &slab, err);
    if (module->is_matrix && bm_plan_choice(plan, weight)->scheme.kind == BM_PLAIN &&
        bm_family_has(plan->source->family, BM_SET_TRANSPOSED, tensor.text)) {
        slab = bm_matrix_transpose(slab);
        draft = bm_draft_of(tensor, weight, &slab, 1, false);
    }
    return bm_plan_add_item(plan, &draft, err);
}

static bool add_cache_scale(bm_plan *plan, const bm_weight *attention, int which, bm_error *err) {
    const char *name = attention->module.name;
    bm_matrix *slab = bm_arena_allocate(&plan->arena, 1, sizeof *slab, err);
    bm_item *item = slab ? BM_PUSH(&plan->items, err) : NULL;
    if (!item)
        return false;
    *slab = (bm_matrix){.rows = 1, .cols = 1, .stored = attention->stored, .row_step = 1, .width = 1};
    *item = (bm_item){.name = bm_arena_format(&plan->arena, err, "%.*s.%s", bm_parent_length(name), name,
                                              plan->format->kv_scales[which]),
                      .weight = attention,
                      .slabs = slab,
                      .slab_count = 1,
                      .rank = plan->format->kv_scale_rank,
                      .shape = {1},
                      .encoding = bm_encoding_plain(BM_F32, ""),
                      .action = which ? BM_VALUE_SCALE : BM_KEY_SCALE,
                      .leader = (int32_t)plan->items.count - 1};
    return item->name != NULL;
}

/* Beside each attention's output projection, unless the source brings its own. */
static bool add_cache_scales(bm_plan *plan, bm_error *err) {
    const bm_source *source = plan->source;
    int which = 0;
    if (!plan->fp8_kv_cache)
        return true;
    for (size_t i = 0; i < source->weights.count; i++)
        if (bm_kv_scale_owner(&source->weights.items[i].module, &which) && !plan->choices[i].dropped)
            return true;
    int32_t done = -1;
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++) {
        const bm_module *module = &weight->module;
        if (module->role != BM_ROLE_ATTENTION || !module->writes_residual || module->layer <= done ||
            bm_plan_choice(plan, weight)->dropped)
            continue;
        done = module->layer;
        if (!add_cache_scale(plan, weight, 0, err) || !add_cache_scale(plan, weight, 1, err))
            return false;
    }
    return true;
}

/* Members of a fused unit share one tensor scale; among experts, each one's gate and up do. */
static bm_name scale_group_of(const bm_item *item) {
    const bm_module *module = &item->weight->module;
    if (module->block && module->projection != BM_GATE && module->projection != BM_UP)
        return bm_name_of("%s", item->name);
    if (module->block)
        return bm_name_of("%.*s", bm_parent_length(item->name), item->name);
    return bm_name_of("%s", module->fused ? module->fused : item->name);
}

static bool share_tensor_scales(bm_plan *plan, bm_error *err) {
    bm_map leaders = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < plan->items.count; i++) {
        bm_item *item = &plan->items.items[i];
        if (!item->encoding.grid.tensor_scale)
            continue;
        bm_name group = scale_group_of(item);
        int64_t leader = bm_map_get(&leaders, group.text);
        const char *key = leader < 0 ? bm_arena_copy(&plan->arena, group.text, err) : NULL;
        ok = leader >= 0 || (key && bm_map_put(&leaders, key, (int64_t)i, err));
        item->leader = (int32_t)(leader < 0 ? (int64_t)i : leader);
        if (item->action == BM_ROUND)
            plan->items.items[item->leader].action = BM_ROUND;
    }
    /* Codes that were chosen under another tensor scale cannot stay. */
    for (size_t i = 0; i < plan->items.count; i++)
        plan->items.items[i].action = plan->items.items[plan->items.items[i].leader].action;
    bm_map_free(&leaders);
    return ok;
}

bool bm_plan_list_items(bm_plan *plan, bm_error *err) {
    const bm_source *source = plan->source;
    const bm_weight *end = source->weights.items + source->weights.count;
    for (const bm_weight *weight = source->weights.items, *next = NULL; weight < end; weight = next) {
        next = weight + 1;
        while (next < end && bm_equal(next->module.block, weight->module.block))
            next++;
        if (!(weight->module.block ? bm_plan_add_experts(plan, weight, next, err)
                                   : bm_plan_choice(plan, weight)->dropped ||
                                         add_single(plan, weight, bm_module_tensor(&weight->module), err)))
            return false;
    }
    bool headless = ((bm_plan_needs_head(plan) && !source->head) || bm_plan_copies_head(plan)) && source->tied &&
                    !bm_plan_choice(plan, source->embedding)->dropped;
    return (!headless || add_single(plan, source->embedding, bm_name_of("lm_head.weight"), err)) &&
           add_cache_scales(plan, err) && share_tensor_scales(plan, err);
}
