/* Fitting a size: the knapsack proposes, and a real layout has the last word on the bytes. */
#include "base/quantity.h"
#include "base/sizes.h"
#include "plan/damage.h"
#include "plan/footprint.h"
#include "plan/menu.h"
#include "prune/counts.h"

#include <stdlib.h>

enum { MOST_ATTEMPTS = 12 };

typedef struct fitting {
    bm_plan *plan;
    bm_menu menu;
    bm_choice *wished; /* before the allocator and any settling */
} fitting;

static void take_choices(const fitting *work) {
    bm_plan *plan = work->plan;
    const char *reason =
        plan->options->sensitivity ? "measurements, for the target size" : "rules, for the target size";
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_unit *unit = work->menu.unit_of[i] < 0 ? NULL : &work->menu.units.items[work->menu.unit_of[i]];
        plan->choices[i] = unit ? (bm_choice){.wish = unit->options[unit->chosen].wish,
                                              .reason = reason,
                                              .rank = BM_RANK_RECIPE,
                                              .literal = true}
                                : work->wished[i];
    }
}

/* With --fit, every GPU is counted as the fullest, so that a byte of a unit that they share is about a byte here. */
static int64_t counted_size(const bm_plan *plan) {
    if (plan->options->fit_bytes)
        return bm_plan_resident_bytes(plan) * bm_max(plan->options->ranks, 1);
    return plan->options->target_is_data ? plan->bytes - plan->aside.bytes : plan->file_bytes - plan->aside.file_bytes;
}

/* Lays out the best plan whose free units take `budget` bytes, gives its size as the target counts it, and forgets it.
 */
static bool try_budget(fitting *work, int64_t budget, int64_t *size, int64_t *parameters, bm_error *err) {
    bm_plan *plan = work->plan;
    bm_units_solve(&work->menu.units, budget);
    take_choices(work);
    bool ok = bm_plan_settle(plan, NULL, err) && bm_plan_list_items(plan, err) && bm_plan_lay_out(plan, err);
    *size = counted_size(plan);
    *parameters = plan->parameters - plan->aside.parameters;
    bm_plan_forget_layout(plan);
    return ok;
}

/* In the terms of counted_size. */
static bool find_target(const bm_plan *plan, int64_t parameters, int64_t *target, bm_error *err) {
    const bm_plan_options *options = plan->options;
    *target = options->target_is_data ? (int64_t)(options->target_bpw * (double)parameters / 8) : options->target_bytes;
    if (!options->fit_bytes)
        return true;
    const int64_t ranks = bm_max(options->ranks, 1);
    const bm_footprint footprint = bm_footprint_of(plan, options->context, options->ranks, options->fit_bytes);
    *target = bm_min(bm_max(bm_footprint_room(&footprint, options->fit_bytes), 0), INT64_MAX / 2 / ranks) * ranks;
    return footprint.appetite.reserve ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "--fit cannot tell what %s takes of memory, since it may not hold the weights as they are stored; "
                   "name a --runtime that does, or give the weights a --target-size",
                   footprint.runtime ? bm_runtime_release(footprint.runtime) : "a loader of this format");
}

static bool fail_to_fit(const bm_plan *plan, int64_t size, bm_error *err) {
    const bm_plan_options *options = plan->options;
    const bm_footprint footprint = bm_footprint_of(plan, options->context, options->ranks, options->fit_bytes);
    const int64_t weights = size / bm_max(options->ranks, 1), least = bm_plan_least_memory(plan, weights);
    return bm_fail(
        err, BITMILL_ERROR_INPUT,
        "%s cannot be made to fit %s%s with %s tokens: the smallest possible weights in %s%s take %s, the KV "
        "cache %s, buffers %s, and %s is reserved (%s). It needs %s bytes (%s). Shorten --context, allow "
        "narrower schemes, or --drop parts such as vision",
        plan->source->store->path, bm_show_size(options->fit_bytes).text, options->ranks > 1 ? " on each GPU" : "",
        bm_show_count(options->context).text, plan->format->name,
        options->rules.count || options->candidates.count ? " with these options" : "", bm_show_size(weights).text,
        bm_show_size(footprint.cache).text, bm_show_size(footprint.work).text, bm_show_size(footprint.reserve).text,
        footprint.appetite.reserve, bm_show_count(least).text, bm_show_size(least).text);
}

static bool fail_impossible(const bm_plan *plan, int64_t size, int64_t parameters, bm_error *err) {
    const bm_plan_options *options = plan->options;
    bm_name target = options->target_is_data ? bm_name_of("%g bits per weight", options->target_bpw)
                                             : bm_name_of("%s bytes", bm_show_count(options->target_bytes).text);
    return bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s cannot be made to fit %s: the smallest possible in %s%s is %s bytes (%s, %.3f bits per weight). "
                   "Raise the target, allow narrower schemes, or --drop parts such as mtp and vision",
                   plan->source->store->path, target.text, plan->format->name,
                   options->rules.count || options->candidates.count ? " with these options" : "",
                   bm_show_count(size).text, bm_show_size(size).text,
                   8.0 * (double)size / (double)bm_max(1, parameters));
}

/* Whoever names a size or a machine wants a quantized model for it, even if the floats would fit. */
static void leave_room(fitting *work, bm_observer *observer) {
    const bm_units *units = &work->menu.units;
    bool floats = !work->plan->source->declaration, narrowed = false;
    for (size_t i = 0; i < units->count; i++)
        floats &= !bm_scheme_is_quantized(units->items[i].options[units->items[i].chosen].wish);
    for (bm_unit *unit = units->items; floats && unit < units->items + units->count; unit++) {
        narrowed |= unit->chosen > 0;
        unit->chosen -= unit->chosen > 0;
    }
    take_choices(work);
    bm_note(observer, narrowed ? "the model would fit as it is, so every unit has the widest quantized scheme allowed"
                               : "the target leaves room to spare: every unit has the widest scheme allowed");
}

/* Adds to the refusal of the smallest plan, which is `excess` bytes too large, how many experts would fit. */
static bool suggest_pruning(const bm_plan *plan, int64_t excess, bm_error *err) {
    const bm_source *source = plan->source;
    double bytes = 0;
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        if (weight->module.block && weight->module.layer >= 0 && weight->module.is_matrix && !plan->choices[i].dropped)
            bytes += (double)bm_menu_weight_bytes(plan, weight, plan->choices[i].scheme);
    }
    bm_routers routers = {0};
    bm_expert_counts counts;
    bm_error refusal = *err;
    int32_t count = 0;
    if (!plan->options->target_is_data && bytes > (double)excess &&
        bm_find_expert_counts(source, &routers, &counts, err))
        count = bm_largest_expert_count(source, bm_plan_runtime(plan), counts,
                                        (int64_t)(counts.experts * (1 - (double)excess / bytes)));
    free(routers.items);
    *err = refusal;
    return count &&
           bm_fail(err, refusal.status, "%s. With --keep-experts %d or fewer, it would fit", refusal.message, count);
}

/* The first 8-bit scheme that the weight would load in, or `keep`. */
static bm_scheme eight_bits_for(const bm_plan *plan, const bm_weight *weight) {
    const bm_scheme schemes[] = {bm_scheme_integer(plan->base.kind, 8, plan->base.group),
                                 bm_scheme_integer(plan->base.kind, 8, 32), bm_scheme_named("fp8-channel"),
                                 bm_scheme_named("mxfp8")};
    bm_error ignored;
    for (size_t i = bm_scheme_is_integer(plan->base) ? 0 : 2; i < BM_COUNT(schemes); i++)
        if (bm_plan_can_store(plan, weight, schemes[i], &ignored) &&
            bm_plan_would_load(plan, weight, schemes[i], (int)bm_max(plan->options->ranks, 1)))
            return schemes[i];
    return (bm_scheme){0};
}

/* Towers are kept unless no plan would fit with them, for nothing here measures their damage. Gives those it narrowed.
 */
static bm_tally narrow_towers(const fitting *work) {
    const bm_plan *plan = work->plan;
    bm_tally narrowed = {0};
    for (size_t i = 0; plan->source->family->known && i < plan->source->weights.count; i++) {
        const bm_weight *weight = &plan->source->weights.items[i];
        if (!bm_role_is_sense(weight->module.role) || !weight->module.is_linear ||
            work->wished[i].rank != BM_RANK_DEFAULT || bm_plan_sets_aside(plan, weight) ||
            bm_scheme_is_quantized(bm_weight_scheme(weight)) || plan->choices[i].dropped)
            continue;
        bm_scheme scheme = eight_bits_for(plan, weight);
        if (!bm_scheme_is_quantized(scheme))
            continue;
        work->wished[i] =
            (bm_choice){.wish = scheme, .reason = "no plan fits with it in floats", .rank = BM_RANK_RECIPE};
        bm_tally_add(&narrowed, weight->module.name);
    }
    return narrowed;
}

static bool search_budget(fitting *work, bm_observer *observer, bm_error *err) {
    const bm_plan_options *options = work->plan->options;
    int64_t size = 0, parameters = 0, target = 0;
    if (!try_budget(work, 0, &size, &parameters, err) || !find_target(work->plan, parameters, &target, err))
        return false;
    bm_tally narrowed = size > target ? narrow_towers(work) : (bm_tally){0};
    if (narrowed.count && !try_budget(work, 0, &size, &parameters, err))
        return false;
    if (size > target)
        return (options->fit_bytes ? fail_to_fit(work->plan, size, err)
                                   : fail_impossible(work->plan, size, parameters, err)) ||
               suggest_pruning(work->plan, size - target, err);
    if (narrowed.count)
        bm_note(observer, "given 8 bits, since no plan fits the target with the towers in floats: %s",
                bm_tally_show(&narrowed).text);
    int64_t budget = target - (size - bm_units_bytes(&work->menu.units));
    for (int attempt = 0;; attempt++) {
        if (!try_budget(work, attempt < MOST_ATTEMPTS ? budget : 0, &size, &parameters, err))
            return false;
        if (size <= target)
            break;
        budget = bm_units_bytes(&work->menu.units) - ((size - target) << attempt);
    }
    take_choices(work);
    if (!bm_units_step(&work->menu.units, INT64_MAX))
        leave_room(work, observer);
    return true;
}

bool bm_plan_fit(bm_plan *plan, bm_observer *observer, bm_error *err) {
    size_t count = plan->source->weights.count;
    fitting work = {.plan = plan, .wished = bm_allocate((int64_t)count, sizeof(bm_choice), err)};
    if (!work.wished)
        return false;
    memcpy(work.wished, plan->choices, count * sizeof(bm_choice));
    bm_plan_drop_homeless(plan, NULL);
    bool ok = bm_menu_make(&work.menu, plan, err) && search_budget(&work, observer, err);
    bm_menu_free(&work.menu);
    free(work.wished);
    return ok;
}

bool bm_plan_curve(const bm_plan *plan, bm_curve *curve, bm_error *err) {
    bm_menu menu = {0};
    bm_curve_point fixed = {plan->file_bytes, 0};
    bool ok = bm_menu_make(&menu, plan, err);
    for (size_t i = 0; ok && i < plan->source->weights.count; i++) {
        const bm_weight *weight = &plan->source->weights.items[i];
        if (menu.unit_of[i] >= 0 && menu.units.items[menu.unit_of[i]].options->bytes)
            fixed.file_bytes -= bm_menu_weight_bytes(plan, weight, plan->choices[i].scheme);
        else
            fixed.damage += bm_plan_weight_damage(plan, weight);
    }
    for (bool more = ok; more; more = ok && bm_units_step(&menu.units, INT64_MAX)) {
        bm_curve_point *point = BM_PUSH(curve, err);
        if ((ok = point != NULL))
            *point = (bm_curve_point){fixed.file_bytes + bm_units_bytes(&menu.units),
                                      fixed.damage + bm_units_damage(&menu.units)};
    }
    bm_menu_free(&menu);
    return ok;
}
