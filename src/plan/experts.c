/* One block of routed experts in the output: one by one, stacked, or as the family's float checkpoints have them. */
#include "base/quantity.h"
#include "base/sizes.h"
#include "plan/item.h"
#include "store/overlay.h"

#include <stdlib.h>

typedef struct block {
    bm_plan *plan;
    const bm_weight *first, *end;
    int64_t experts;
    bm_matrix *slabs; /* scratch: [2][experts] */
} block;

static bool is_kept(const block *all, const bm_weight *weight) {
    return !bm_plan_choice(all->plan, weight)->dropped;
}

/* Whether two weights hold the same projection, or the same projection's bias, of any experts. */
static bool same_stack(const bm_weight *a, const bm_weight *b) {
    return a->module.is_matrix == b->module.is_matrix && bm_equal(a->module.leaf, b->module.leaf);
}

/* Fills `slabs` with every expert's part of the stack that `lead` starts. */
static bool gather(const block *all, const bm_weight *lead, bm_matrix *slabs, bm_error *err) {
    const char *path = all->plan->source->store->path;
    int64_t count = 0;
    for (const bm_weight *weight = lead; weight < all->end; weight++) {
        const bm_module *module = &weight->module;
        if (!same_stack(weight, lead) || !is_kept(all, weight))
            continue;
        if (module->stack ? count : module->expert != count)
            break;
        if (module->rows != lead->module.rows || module->cols != lead->module.cols)
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "%s: %s is %s, but %s is %s; experts of different shapes cannot be stacked for %s", path,
                           module->name, bm_show_shape((int64_t[]){module->rows, module->cols}, 2).text,
                           lead->module.name, bm_show_shape((int64_t[]){lead->module.rows, lead->module.cols}, 2).text,
                           all->plan->format->name);
        for (int32_t i = 0; i < (module->stack ? module->stack : 1); i++)
            slabs[count++] = bm_weight_matrix(weight, i);
    }
    return count == all->experts ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: %s.%s.%s is missing or dropped, and a stack needs all %s experts; check that "
                   "the download is whole",
                   path, lead->module.block, bm_show_count(count).text, lead->module.leaf,
                   bm_show_count(all->experts).text);
}

static bool starts_stack(const block *all, const bm_weight *weight) {
    for (const bm_weight *earlier = all->first; earlier < weight; earlier++)
        if (same_stack(earlier, weight) && is_kept(all, earlier))
            return false;
    return is_kept(all, weight);
}

static const char *suffix_of(const bm_module *module) {
    return module->is_matrix ? "weight" : "bias";
}

static bool add_stacked(const block *all, bm_error *err) {
    for (const bm_weight *weight = all->first; weight < all->end; weight++) {
        const bm_module *module = &weight->module;
        if (!starts_stack(all, weight))
            continue;
        if (!gather(all, weight, all->slabs, err))
            return false;
        const bm_naming *naming = bm_plan_naming_of(all->plan, weight);
        bm_name tensor =
            naming ? bm_naming_stack(naming, module) : bm_name_of("%s.%s", module->stacked, suffix_of(module));
        bm_draft draft = bm_draft_of(tensor, weight, all->slabs, all->experts, true);
        if (!bm_plan_rename(all->plan, weight, &draft.tensor, err) || !bm_plan_add_item(all->plan, &draft, err))
            return false;
    }
    return true;
}

static bool add_one(const block *all, const bm_weight *weight, int32_t expert, bm_error *err) {
    const bm_module *module = &weight->module;
    bm_matrix slab = bm_weight_matrix(weight, module->stack ? expert : 0);
    bm_draft draft = bm_draft_of(bm_name_of("%s.%d.%s.%s", module->block, expert, module->leaf, suffix_of(module)),
                                 weight, &slab, 1, false);
    draft.expert = expert;
    return !is_kept(all, weight) || bm_plan_add_item(all->plan, &draft, err);
}

/* Expert after expert, so that gate and up, which may share a scale, are read together. */
static bool add_one_by_one(const block *all, bm_error *err) {
    const bm_weight *singles = all->first;
    while (singles < all->end && singles->module.stack)
        singles++;
    for (int32_t expert = 0; singles > all->first && expert < all->experts; expert++)
        for (const bm_weight *weight = all->first; weight < singles; weight++)
            if (expert < weight->module.stack && !add_one(all, weight, expert, err))
                return false;
    for (const bm_weight *weight = singles; weight < all->end; weight++)
        if (!add_one(all, weight, weight->module.expert, err))
            return false;
    return true;
}

/* The source's own stacked tensors, each once though it may hold two weights. */
static bool add_as_stored(const block *all, bm_error *err) {
    for (const bm_weight *weight = all->first; weight < all->end; weight++) {
        if (weight->stack_rule && weight->stack_rule->fused && weight->module.projection == BM_UP)
            continue;
        bm_matrix slab = bm_matrix_column(weight->stored);
        bm_draft draft = {.tensor = bm_module_tensor(&weight->module),
                          .weight = weight,
                          .slabs = &slab,
                          .slab_count = 1,
                          .rank = weight->rank};
        memcpy(draft.shape, weight->shape, sizeof draft.shape);
        if (!bm_plan_add_item(all->plan, &draft, err))
            return false;
    }
    return true;
}

static const bm_weight *find_lead(const block *all, bm_projection projection, bool bias) {
    for (const bm_weight *weight = all->first; weight < all->end; weight++)
        if (weight->module.projection == projection && weight->module.is_matrix != bias)
            return weight;
    return NULL;
}

static bool name_published(const bm_stack_rule *rule, const char *block_name, bm_name *tensor, bm_error *err) {
    bm_text name = {0};
    bm_name implied = bm_name_of("%s", rule->tensor);
    if (bm_ends_with(implied.text, ".weight"))
        implied.text[bm_parent_length(implied.text)] = 0;
    implied.text[bm_parent_length(implied.text)] = 0;
    bool fits = bm_rewrite(rule->block ? rule->block : implied.text, rule->tensor, block_name, &name);
    bool ok = bm_text_check(&name, err);
    *tensor = bm_name_of("%s", bm_text_string(&name));
    bm_text_free(&name);
    return ok && (fits || bm_fail(err, BITMILL_ERROR_INPUT, "%s does not fit the family's stack \"%s\"", block_name,
                                  rule->tensor));
}

static bool add_by_rule(const block *all, const bm_stack_rule *rule, bm_error *err) {
    const bm_weight *lead = find_lead(all, rule->projection, rule->bias), *up = find_lead(all, BM_UP, rule->bias);
    bm_matrix *ups = all->slabs + all->experts;
    bm_matrix *pairs =
        rule->fused ? bm_arena_allocate(&all->plan->arena, 2 * (size_t)all->experts, sizeof *pairs, err) : NULL;
    bm_name tensor;
    if (!lead)
        return true;
    if (rule->fused && !(up && up->module.rows == lead->module.rows && up->module.cols == lead->module.cols))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s has no up projection of its shape to be fused with",
                       lead->module.name);
    if (!gather(all, lead, all->slabs, err) || (rule->fused && !(pairs && gather(all, up, ups, err))) ||
        !name_published(rule, lead->module.block, &tensor, err))
        return false;
    bool packed = bm_scheme_is_packed(bm_plan_choice(all->plan, lead)->scheme);
    for (int64_t expert = 0; expert < all->experts; expert++) {
        if (rule->fused) {
            pairs[2 * expert] = all->slabs[expert];
            pairs[2 * expert + 1] = ups[expert];
            all->slabs[expert] = bm_matrix_join(&pairs[2 * expert], 2, rule->interleaved);
            if (packed) /* one view is read once, and two joined ones twice */
                bm_matrix_reunite(&pairs[2 * expert], &all->slabs[expert]);
        }
        if (rule->transposed && !packed)
            all->slabs[expert] = bm_matrix_transpose(all->slabs[expert]);
    }
    bm_draft draft = bm_draft_of(tensor, lead, all->slabs, all->experts, true);
    draft.interleaved = packed && rule->fused;
    return bm_plan_add_item(all->plan, &draft, err);
}

static const bm_stack_rule *published_rule(const bm_family *family, const bm_module *module) {
    for (size_t i = 0; i < family->stacks.count; i++) {
        const bm_stack_rule *rule = &family->stacks.items[i];
        if (rule->published && rule->bias != module->is_matrix &&
            (rule->projection == module->projection || (rule->fused && module->projection == BM_UP)))
            return rule;
    }
    return NULL;
}

static bool add_as_published(const block *all, bm_error *err) {
    for (const bm_weight *weight = all->first; weight < all->end; weight++) {
        const bm_stack_rule *rule = published_rule(all->plan->source->family, &weight->module);
        if (rule->projection == weight->module.projection && starts_stack(all, weight) && !add_by_rule(all, rule, err))
            return false;
    }
    return true;
}

/* Runtimes take float experts only as the model was published, and quantized ones as the format's naming says. */
static bool add_as_loaders_expect(const block *all, bm_error *err) {
    const bm_source *source = all->plan->source;
    bool whole = true, untouched = !source->naming && !source->store->container->own_model_code, publishable = true;
    for (const bm_weight *weight = all->first; weight < all->end; weight++) {
        whole &= is_kept(all, weight) && bm_plan_choice(all->plan, weight)->scheme.kind == BM_PLAIN;
        untouched &= bm_weight_scheme(weight).kind == BM_PLAIN && !bm_tensor_is_decoded(weight->stored->parts[0]);
        publishable &= published_rule(source->family, &weight->module) != NULL;
    }
    if (whole && untouched && all->end[-1].module.stack)
        return add_as_stored(all, err);
    if (all->plan->format->experts == BM_EXPERTS_INTERLEAVED)
        return publishable ? add_as_published(all, err)
                           : bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                                     "%s has tensors for which the family has no stack, and so %s no name",
                                     all->first->module.block, all->plan->format->name);
    return whole && !untouched && publishable ? add_as_published(all, err) : add_one_by_one(all, err);
}

bool bm_plan_add_experts(bm_plan *plan, const bm_weight *first, const bm_weight *end, bm_error *err) {
    block all = {plan, first, end, 0, NULL};
    for (const bm_weight *weight = first; weight < end; weight++)
        all.experts = bm_max(all.experts, bm_max(weight->module.stack, weight->module.expert + 1));
    if (!(all.slabs = bm_allocate(2 * all.experts, sizeof *all.slabs, err)))
        return false;
    bool stacks = plan->format->experts == BM_EXPERTS_STACKED && bm_plan_naming_of(plan, first) == bm_plan_naming(plan);
    bool ok = stacks ? add_stacked(&all, err) : add_as_loaders_expect(&all, err);
    free(all.slabs);
    return ok;
}
