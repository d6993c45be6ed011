#include "plan/menu.h"

#include "base/sizes.h"
#include "format/packing/packing.h"
#include "plan/damage.h"

#include <stdlib.h>

typedef struct candidates {
    bm_scheme schemes[BM_MOST_OPTIONS];
    int count;
} candidates;

static void offer(candidates *list, bm_scheme scheme) {
    for (int i = 0; i < list->count; i++)
        if (bm_scheme_equal(list->schemes[i], scheme))
            return;
    if (list->count < BM_MOST_OPTIONS)
        list->schemes[list->count++] = scheme;
}

/* The plan's base may have a smaller group than was wished, to fit the model. */
static void offer_listed(const bm_plan *plan, candidates *list) {
    const bm_plan_options *options = plan->options;
    for (size_t i = 0; i < options->candidates.count; i++) {
        bm_scheme scheme = options->candidates.items[i];
        bool bare = bm_scheme_is_integer(scheme) && (options->bare_widths >> scheme.bits & 1);
        if (bare && scheme.kind == options->base.kind && scheme.group == options->base.group)
            scheme.group = plan->base.group;
        offer(list, scheme);
    }
}

static void offer_integers(const bm_plan *plan, candidates *list) {
    static const int BITS[] = {2, 3, 4, 5, 6, 8}, GROUPS[] = {32, 64, 128};
    bm_scheme scheme = plan->base;
    for (size_t i = 0; i < BM_COUNT(BITS) * BM_COUNT(GROUPS); i++) {
        scheme.bits = BITS[i / BM_COUNT(GROUPS)];
        scheme.group = plan->options->group_fixed ? scheme.group : GROUPS[i % BM_COUNT(GROUPS)];
        offer(list, scheme);
    }
}

/* MLX has no FP8 but MXFP8. Static FP8 is offered only if there is data for its activation scales. */
static void offer_floats(const bm_plan *plan, candidates *list) {
    if (plan->base.bits > 4)
        offer(list, bm_scheme_named("nvfp4"));
    if (plan->format->quantizes_ends)
        offer(list, bm_scheme_named("mxfp8"));
    offer(list, bm_scheme_named("fp8-block"));
    offer(list, bm_scheme_named("fp8-channel"));
    if (plan->options->calibrated)
        offer(list, bm_scheme_named("fp8"));
}

static candidates list_candidates(const bm_plan *plan) {
    candidates list = {0};
    if (plan->options->candidates.count && !bm_allocator_is_vendors(plan->options->allocator)) {
        offer_listed(plan, &list);
        return list;
    }
    offer(&list, plan->base);
    offer(&list, (bm_scheme){0});
    for (const char *const *name = plan->format->candidates; name && *name; name++)
        offer(&list, bm_scheme_named(*name));
    if (plan->format->candidates)
        return list;
    if (bm_scheme_is_integer(plan->base))
        offer_integers(plan, &list);
    else if (bm_scheme_is_quantized(plan->base))
        offer_floats(plan, &list);
    return list;
}

static int64_t shape_bytes(const bm_plan *plan, const bm_module *module, int64_t stack, int64_t rows, int64_t cols,
                           bm_scheme scheme) {
    bm_request request = bm_plan_request(plan, module, scheme, NULL);
    request.rows = rows;
    request.cols = cols;
    bm_encoding encoding;
    bm_error ignored;
    if (!bm_scheme_is_packed(scheme) || !plan->format->encode(&request, &encoding, &ignored))
        return stack * rows * cols *
               (scheme.kind == BM_PLAIN ? scheme.bits
                : scheme.decoded        ? 16
                                        : (int)bm_scheme_width(scheme)) /
               8;
    int64_t bytes = bm_encoded_bytes(&encoding, 0, rows, cols);
    bool own_tensors = !module->block || plan->format->experts == BM_EXPERTS_SEPARATE;
    int64_t entry = plan->format->container->entry_bytes; /* an estimate: the true size is checked afterwards */
    int64_t listed = own_tensors && !plan->options->target_is_data && entry
                         ? (encoding.part_count - 1) * (entry + (int64_t)strlen(module->name))
                         : 0;
    return stack * bytes + (module->block ? stack : 1) * listed;
}

int64_t bm_menu_weight_bytes(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme) {
    const bm_module *module = &weight->module;
    bm_latent_split split = {0};
    bm_error ignored;
    if (bm_plan_latent_split(plan, weight, &split, &ignored) && split.heads)
        return shape_bytes(plan, module, split.heads, module->cols, split.rows[0], scheme) +
               shape_bytes(plan, module, split.heads, split.rows[1], module->cols, scheme);
    return shape_bytes(plan, module, module->stack ? module->stack : 1, module->rows, module->cols, scheme);
}

static bool allows(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme) {
    bm_error ignored;
    return !bm_scheme_is_quantized(scheme) ||
           (bm_plan_can_store(plan, weight, scheme, &ignored) &&
            bm_plan_would_load(plan, weight, scheme, (int)bm_max(1, plan->options->ranks)));
}

/* Outside MLX, most models build their embedding in floats whatever the config says, and a tied head is that one. */
static bool is_free(const bm_plan *plan, size_t index) {
    const bm_source *source = plan->source;
    const bm_weight *weight = &source->weights.items[index];
    bool end = weight == source->embedding || weight == source->head;
    return weight->module.is_matrix && !plan->choices[index].dropped && plan->choices[index].rank < BM_RANK_RULES &&
           (bm_role_is_body(weight->module.role) || (end && plan->format->quantizes_ends) ||
            (weight == source->head && !source->tied));
}

/* What one weight would be under each candidate; no bytes where that is not allowed. */
typedef struct outcomes {
    const bm_weight *of;
    bm_scheme schemes[BM_MOST_OPTIONS];
    int64_t bytes[BM_MOST_OPTIONS];
} outcomes;

/* The experts of a stack fare alike, so each projection's outcomes are worked out once. */
static const outcomes *outcomes_of(const bm_plan *plan, const candidates *list, const bm_weight *weight,
                                   outcomes *known) {
    const bm_module *module = &weight->module;
    outcomes *found = &known[module->projection + 1];
    const bm_weight *twin = found->of;
    if (twin && module->stacked && twin->module.stacked == module->stacked && twin->module.rows == module->rows &&
        twin->module.cols == module->cols && bm_scheme_equal(bm_weight_scheme(twin), bm_weight_scheme(weight)))
        return found;
    found->of = weight;
    for (int i = 0; i < list->count; i++) {
        found->schemes[i] = list->schemes[i].kind == BM_KEEP ? bm_plan_kept_form(plan, weight) : list->schemes[i];
        found->bytes[i] =
            allows(plan, weight, found->schemes[i]) ? bm_menu_weight_bytes(plan, weight, found->schemes[i]) : 0;
    }
    return found;
}

static void add_member(const bm_plan *plan, const outcomes *found, const bm_weight *weight, bm_unit *unit) {
    for (int i = 0; i < unit->count; i++) {
        bm_option *option = &unit->options[i];
        option->bytes = found->bytes[i] && option->bytes >= 0 ? option->bytes + found->bytes[i] : -1;
        if (option->bytes > 0)
            option->damage += bm_weight_damage(plan, weight, found->schemes[i]);
    }
}

/* A unit that no candidate fits is kept. */
static void finish_unit(bm_unit *unit) {
    int allowed = 0;
    for (int i = 0; i < unit->count; i++)
        if (unit->options[i].bytes > 0)
            unit->options[allowed++] = unit->options[i];
    unit->count = allowed;
    if (!allowed)
        unit->options[unit->count++] = (bm_option){0};
    bm_unit_prune(unit);
}

/* A name for the experts that are chosen for together, or NULL. Those of a stack are, even where the format lets them
 * differ: nothing here tells them apart, and the knapsack's time grows with the square of its units. */
static const char *kin_of(const bm_plan *plan, const bm_module *module) {
    bm_target target = bm_plan_target(plan, bm_plan_runtime(plan));
    bool joined = target.runtime && module->block && bm_target_joins_experts(&target, module);
    return (joined || plan->format->experts_only) && module->block ? "experts" : module->stacked;
}

/* Gives the weight, which is the first of what the format binds together, the unit of its kin or a new one. */
static bool find_unit(bm_menu *menu, const bm_plan *plan, const candidates *list, size_t index, bm_map *kins,
                      bm_error *err) {
    const char *kin = kin_of(plan, &plan->source->weights.items[index].module);
    int64_t known = kin ? bm_map_get(kins, kin) : -1;
    menu->unit_of[index] = (int32_t)(known < 0 ? (int64_t)menu->units.count : known);
    if (known >= 0)
        return true;
    bm_unit *unit = BM_PUSH(&menu->units, err);
    for (; unit && unit->count < list->count; unit->count++)
        unit->options[unit->count].wish = list->schemes[unit->count];
    return unit && (!kin || bm_map_put(kins, kin, menu->unit_of[index], err));
}

static bool list_units(bm_menu *menu, const bm_plan *plan, const int32_t *firsts, bm_error *err) {
    const bm_source *source = plan->source;
    candidates list = list_candidates(plan);
    outcomes known[BM_PROJECTION_COUNT + 1] = {{0}};
    bm_map kins = {0};
    bool ok = true;
    for (size_t i = 0; i < source->weights.count; i++)
        menu->unit_of[i] = -1;
    for (size_t i = 0; i < source->weights.count; i++)
        if (is_free(plan, i))
            menu->unit_of[firsts[i]] = 0;
    for (size_t i = 0; i < source->weights.count; i++)
        if (!is_free(plan, i) && !bm_plan_follows_unit(plan, i))
            menu->unit_of[firsts[i]] = -1;
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        ok = (size_t)firsts[i] != i || menu->unit_of[i] < 0 || find_unit(menu, plan, &list, i, &kins, err);
        if (ok && (menu->unit_of[i] = menu->unit_of[firsts[i]]) >= 0)
            add_member(plan, outcomes_of(plan, &list, weight, known), weight, &menu->units.items[menu->unit_of[i]]);
    }
    for (size_t i = 0; ok && i < menu->units.count; i++)
        finish_unit(&menu->units.items[i]);
    bm_map_free(&kins);
    return ok;
}

bool bm_menu_make(bm_menu *menu, const bm_plan *plan, bm_error *err) {
    int32_t *firsts = bm_plan_find_units(plan, err);
    bool ok = firsts &&
              (menu->unit_of = bm_allocate_zeroed((int64_t)plan->source->weights.count, sizeof *menu->unit_of, err)) &&
              list_units(menu, plan, firsts, err);
    free(firsts);
    return ok;
}

void bm_menu_free(bm_menu *menu) {
    free(menu->units.items);
    free(menu->unit_of);
}
