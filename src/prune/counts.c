#include "prune/counts.h"

#include "base/sizes.h"
#include "store/pruning.h"

/* A config's groups count even where the description passes over them, since vLLM heeds them whenever it finds some. */
static int64_t groups_of(const bm_source *source, const bm_router *router) {
    const int64_t stated = bm_source_setting(source, "n_group num_expert_group", 1);
    return router->groups > 1 ? router->groups : router->experts % stated ? 1 : stated;
}

static int64_t least_of(const bm_source *source, const bm_router *router, int64_t groups) {
    int64_t least = bm_max(bm_max(router->chosen, 2), router->capacity);
    if (groups == 1)
        return least;
    const int64_t standing = router->groups > 1 ? router->kept_groups : bm_source_setting(source, "topk_group", groups);
    const int64_t each = bm_max(bm_max(router->group_scores, 2), bm_ceil_div(router->chosen, bm_max(standing, 1)));
    return bm_round_up(bm_max(least, each * groups), groups);
}

bool bm_find_expert_counts(const bm_source *source, bm_routers *routers, bm_expert_counts *counts, bm_error *err) {
    const char *path = source->store->path;
    if (!source->expert_count)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s has no routed experts to prune; leave out --keep-experts", path);
    if (source->store->container->self_describing)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s: experts are not pruned from %s; prune the model that it was made from", path,
                       source->store->container->name);
    if (!bm_list_routers(source, routers, err))
        return bm_fail_within(err, "pruning experts takes the model's forward pass");
    *counts = (bm_expert_counts){.experts = source->expert_count};
    for (const bm_router *router = routers->items; router < routers->items + routers->count; router++) {
        const int64_t groups = groups_of(source, router);
        if (router->experts != counts->experts || (counts->groups && groups != counts->groups) ||
            (router > routers->items && router[-1].layer == router->layer) ||
            (router->table && (router->chosen > BM_MOST_TABLE_WIDTH || router->idle)))
            return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                           "%s: layer %d routes unlike the others, so its experts cannot be pruned to one count", path,
                           router->layer);
        counts->groups = (int32_t)groups;
        counts->least = (int32_t)bm_min(bm_max(counts->least, least_of(source, router, groups)), counts->experts);
    }
    return routers->count || bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                                     "%s: its family describes no router, so experts cannot be pruned", path);
}

bool bm_check_expert_count(const bm_source *source, bm_expert_counts counts, int64_t count, bm_error *err) {
    const char *path = source->store->path;
    if (count > counts.experts)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s has %d experts in a layer, so it cannot keep %lld", path,
                       counts.experts, (long long)count);
    if (count < counts.least)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s cannot keep %lld experts: for each token to have its choice%s, it needs at least %d", path,
                       (long long)count, counts.groups > 1 ? " within the best groups" : "", counts.least);
    return count % counts.groups == 0 ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s routes among %d equal groups of experts, which %lld do not make; keep %lld or %lld", path,
                   counts.groups, (long long)count, (long long)bm_round_down(count, counts.groups),
                   (long long)bm_round_up(count, counts.groups));
}

static bool lists(const bm_json *numbers, int64_t number) {
    for (size_t i = 0; i < bm_json_count(numbers); i++)
        if (bm_json_integer(bm_json_at(numbers, i), 0) == number)
            return true;
    return false;
}

/* If the model's own count is not listed, pruning takes nothing away. */
bool bm_runtime_takes_count(const bm_source *source, const bm_runtime *runtime, bm_expert_counts counts,
                            int64_t count) {
    const bm_json *allowed =
        runtime ? bm_targets_setting(&source->family->targets, bm_runtime_name(runtime), "expert_counts") : NULL;
    return !lists(allowed, counts.experts) || lists(allowed, count);
}

int32_t bm_largest_expert_count(const bm_source *source, const bm_runtime *runtime, bm_expert_counts counts,
                                int64_t most) {
    for (int64_t count = bm_round_down(bm_min(most, counts.experts), counts.groups); count >= counts.least;
         count -= counts.groups)
        if (bm_runtime_takes_count(source, runtime, counts, count))
            return (int32_t)count;
    return 0;
}
