#include "report/groups.h"

#include "base/sizes.h"

#include <stdlib.h>

static bm_name name_of(const bm_module *module) {
    return module->block ? bm_name_of("%s.*.%s%s", module->block, module->leaf, module->is_matrix ? "" : ".bias")
                         : bm_name_of("%s", module->name);
}

static bool start_group(bm_groups *groups, bm_group like, const char *name, bm_error *err) {
    const bm_source *source = groups->source;
    bm_group *group = (like.name = bm_arena_copy(&groups->arena, name, err)) ? BM_PUSH(&groups->list, err) : NULL;
    if (!group)
        return false;
    bool inside = like.module->layer < source->layer_count && !bm_role_is_tower(like.module->role);
    like.layer = inside ? like.module->layer : -1;
    like.kind = like.name;
    if (like.layer >= 0 && source->layer_prefix && bm_starts_with(name, source->layer_prefix)) {
        like.kind += strlen(source->layer_prefix);
        like.kind += strspn(like.kind, "0123456789");
        like.kind += *like.kind == '.';
    }
    *group = like;
    return true;
}

/* Counts weight `index` into the group that is `like` this one, which is started if there is none yet. */
static bool add(bm_groups *groups, bm_map *known, size_t index, bm_group like, bm_error *err) {
    bm_name name = name_of(like.module);
    bm_name key = bm_name_of("%s %s", like.dropped ? "drop" : bm_scheme_show(like.scheme).text, name.text);
    int64_t place = bm_map_get(known, key.text);
    if (place < 0) {
        const char *kept = bm_arena_copy(&groups->arena, key.text, err);
        place = (int64_t)groups->list.count;
        if (!kept || !bm_map_put(known, kept, place, err) || !start_group(groups, like, name.text, err))
            return false;
    }
    bm_group *group = &groups->list.items[place];
    group->count += bm_max(like.module->stack, 1);
    group->parameters += bm_module_parameters(like.module);
    groups->of_weight[index] = (int32_t)place;
    return true;
}

static bool gather(bm_groups *groups, const bm_source *source, const bm_choice *choices, bm_error *err) {
    bm_map known = {0};
    groups->source = source;
    bool ok = (groups->of_weight = bm_arena_allocate(&groups->arena, source->weights.count, sizeof(int32_t), err));
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        bm_group like = {.module = &weight->module, .scheme = choices ? choices[i].scheme : bm_weight_scheme(weight)};
        like.dropped = choices && choices[i].dropped;
        like.reason = choices ? choices[i].reason : NULL;
        ok = add(groups, &known, i, like, err);
    }
    bm_map_free(&known);
    return ok;
}

/* Their gate and up may share an item, which names only the first. */
static bool may_share_item(const bm_plan *plan, const bm_group *group) {
    return group->module->block && !group->dropped &&
           (group->scheme.kind == BM_PLAIN || plan->format->experts == BM_EXPERTS_INTERLEAVED);
}

bool bm_groups_of_plan(bm_groups *groups, const bm_plan *plan, bm_error *err) {
    if (!gather(groups, plan->source, plan->choices, err))
        return false;
    for (const bm_item *item = plan->items.items; item < plan->items.items + plan->items.count; item++) {
        bm_group *group = &groups->list.items[groups->of_weight[item->weight - plan->source->weights.items]];
        group->bytes += bm_item_is_cache_scale(item) ? 0 : bm_item_bytes(plan, item);
    }
    for (bm_group *group = groups->list.items; group < bm_groups_end(groups); group++)
        if (may_share_item(plan, group))
            group->bytes = (int64_t)((double)group->parameters * bm_scheme_width(group->scheme) / 8);
    return true;
}

bool bm_groups_of_source(bm_groups *groups, const bm_source *source, bm_error *err) {
    if (!gather(groups, source, NULL, err))
        return false;
    for (size_t i = 0; i < source->weights.count; i++)
        groups->list.items[groups->of_weight[i]].bytes += bm_weight_bytes(&source->weights.items[i]);
    return true;
}

void bm_groups_free(bm_groups *groups) {
    free(groups->list.items);
    bm_arena_free(&groups->arena);
    *groups = (bm_groups){0};
}
