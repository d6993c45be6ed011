/* Plans that can be written, but whose output would be incomplete or would not be what was asked for. */
#include "plan/steps.h"

#include "engine/architecture.h"

#include <stdlib.h>

/* Many models are published without the MTP layer that their config counts, and are whole without it. */
bool bm_plan_leaves_out(const bm_plan *plan, bm_role role) {
    bool any = role == BM_ROLE_MTP && plan->source->family->known;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        if (plan->source->weights.items[i].module.role != role)
            continue;
        if (!plan->choices[i].dropped)
            return false;
        any = true;
    }
    return any;
}

/* Whether loaders do without the weight. `gone` says for each role whether it is a tower that is dropped whole, which
 * the config then no longer describes. */
static bool is_spare(const bm_plan *plan, const bm_weight *weight, const bool *gone) {
    const bm_source *source = plan->source;
    const bm_module *module = &weight->module;
    if (source->as_stored)
        return false;
    if (plan->format->container->own_model_code)
        return true;
    if (weight == source->head)
        return source->tied && !bm_plan_needs_head(plan);
    return gone[module->role] || module->role == BM_ROLE_OTHER || bm_kv_scale_owner(module, &(int){0}) ||
           bm_family_spares(source->family, bm_module_tensor(module).text);
}

static bool vet_drops(const bm_plan *plan, const bool *strays, bm_observer *observer, bm_error *err) {
    const bm_source *source = plan->source;
    const bm_choice *first = NULL;
    bm_tally missed = {0};
    bool gone[BM_ROLE_COUNT];
    for (int role = 0; role < BM_ROLE_COUNT; role++)
        gone[role] = bm_role_is_tower((bm_role)role) && bm_plan_leaves_out(plan, (bm_role)role);
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_choice *choice = &plan->choices[i];
        if (!choice->dropped || strays[i] || is_spare(plan, &source->weights.items[i], gone))
            continue;
        first = first ? first : choice;
        bm_tally_add(&missed, source->weights.items[i].module.name);
    }
    if (!first)
        return true;
    if (first->rank == BM_RANK_FORCED)
        return bm_unsound(observer, err, BITMILL_ERROR_UNSUPPORTED,
                          "%s is not tied to the embedding, which %s takes as this family's head; choose another "
                          "format",
                          missed.first, plan->format->convention ? plan->format->convention->runtime : "the runtime");
    return bm_unsound(observer, err, BITMILL_ERROR_INPUT,
                      "%s leaves out %s, which config.json still describes, so a runtime would fail or use random "
                      "weights; drop only a whole part that the model runs without: mtp, vision or audio",
                      first->reason, bm_tally_show(&missed).text);
}

/* An aligned container's consumers have model code of their own, which may have a place for more tensors. */
static bool vet_strays(const bm_plan *plan, const bool *strays, bm_observer *observer, bm_error *err) {
    bm_tally kept = {0};
    for (size_t i = 0; !plan->format->container->own_model_code && i < plan->source->weights.count; i++)
        if (strays[i] && !plan->choices[i].dropped)
            bm_tally_add(&kept, plan->source->weights.items[i].module.name);
    return !kept.count ||
           bm_unsound(observer, err, BITMILL_ERROR_INPUT,
                      "%s holds what a model with its config.json has no place for, so loaders would stop or pass over "
                      "it: %s; correct config.json, or pass --drop %s%s",
                      plan->source->store->path, bm_tally_show(&kept).text, bm_quote("%s", kept.first).text,
                      kept.count > 1 ? " and the like" : "");
}

/* MLX's converters move a convolution's inputs behind its kernel, which is square. */
static bool is_channels_last(const bm_weight *weight) {
    return weight->rank >= 4 && weight->shape[weight->rank - 1] != weight->shape[weight->rank - 2];
}

/* A runtime's converters rename, transpose and shift tensors. Only what a family describes is undone: its language
 * model, and the names of towers that a test has loaded. What bitmill set aside is as its source had it. */
static bool is_as_published(const bm_source *source, const bm_weight *weight) {
    const char *type = bm_json_get_string(source->config, "model_type");
    bool described = bm_role_is_sense(weight->module.role) &&
                     bm_targets_tested(&source->family->targets, source->naming->convention->tower_target, type);
    return described ? !is_channels_last(weight) : bm_stored_is_aside(source, weight->stored);
}

static bool vet_renamed_towers(const bm_plan *plan, bm_observer *observer, bm_error *err) {
    const bm_source *source = plan->source;
    bm_tally foreign = {0};
    bm_role role = BM_ROLE_OTHER;
    for (size_t i = 0; source->naming && source->naming != bm_plan_naming(plan) && i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        if (!bm_role_is_tower(weight->module.role) || plan->choices[i].dropped || is_as_published(source, weight))
            continue;
        role = foreign.count ? role : weight->module.role;
        bm_tally_add(&foreign, weight->module.name);
    }
    return !foreign.count ||
           bm_unsound(observer, err, BITMILL_ERROR_UNSUPPORTED,
                      "names and layouts that %s's converter changed stay changed, and other runtimes would misread "
                      "them: %s; start from the original model, or pass --drop %s",
                      source->naming->convention->library, bm_tally_show(&foreign).text, BM_ROLE_NAMES[role]);
}

static bool vet_for_tower_runtime(const bm_plan *plan, bm_observer *observer, bm_error *err) {
    const bm_runtime *runtime = bm_plan_tower_runtime(plan);
    if (bm_plan_tower_flag(plan, "needs_tower") && bm_plan_leaves_out(plan, BM_ROLE_VISION))
        return bm_unsound(observer, err, BITMILL_ERROR_UNSUPPORTED,
                          "%s does not build this family without its vision tower; keep it, and shrink it with --set "
                          "vision=affine8-g64",
                          bm_runtime_release(runtime));
    if (!bm_plan_copies_head(plan) || plan->source->tied)
        return true;
    return bm_unsound(observer, err, BITMILL_ERROR_UNSUPPORTED,
                      "%s takes the embedding for this family's head, and this model has a head of its own; this would "
                      "load: --runtime %s",
                      bm_runtime_release(runtime), bm_runtime_name(bm_format_runtime(plan->format)));
}

/* A rule that casts the body's matrices asks for floats in so many words, as for an MLX model in BF16. */
static bool vet_purpose(const bm_plan *plan, bm_observer *observer, bm_error *err) {
    bool served = !bm_scheme_is_quantized(plan->base);
    for (size_t i = 0; !served && i < plan->source->weights.count; i++)
        served = plan->choices[i].rank >= BM_RANK_RULES && plan->choices[i].wish.kind == BM_PLAIN &&
                 plan->source->weights.items[i].module.is_matrix &&
                 bm_role_is_body(plan->source->weights.items[i].module.role);
    for (const bm_item *item = plan->items.items; !served && item < plan->items.items + plan->items.count; item++)
        served = !bm_item_is_cache_scale(item) && bm_scheme_is_quantized(item->encoding.grid.scheme);
    return served || bm_unsound(observer, err, BITMILL_ERROR_INPUT,
                                "nothing is quantized; `bitmill plan` shows why, --set selects matrices by name, and "
                                "--format dense writes floats");
}

bool bm_plan_vet(const bm_plan *plan, bm_observer *observer, bm_error *err) {
    bool *strays = bm_find_strays(plan->source, err);
    bool ok = strays && vet_drops(plan, strays, observer, err) && vet_strays(plan, strays, observer, err) &&
              vet_renamed_towers(plan, observer, err) && vet_for_tower_runtime(plan, observer, err) &&
              vet_purpose(plan, observer, err);
    free(strays);
    return ok;
}
