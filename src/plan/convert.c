/* The wishes of a conversion: for each quantized weight, the narrowest of the format's schemes that holds its values.
 */
#include "base/sizes.h"
#include "plan/steps.h"
#include "scheme/translate.h"

#include <stdlib.h>

static const char AS_IN_SOURCE[] = "the source's scheme";

/* Runtimes of the other formats build these as floats. */
static bool must_be_float(const bm_plan *plan, const bm_module *module) {
    return !bm_format_reaches(plan->format, module) ||
           (!plan->format->quantizes_ends && (!module->is_linear || module->role == BM_ROLE_ROUTER));
}

typedef struct search {
    bm_plan *plan;
    const bm_weight *weight;
    bool as_base;              /* each scheme is tried as the model's main one */
    const bm_runtime *runtime; /* which must load it, or NULL */
} search;

static bool stores(const search *s, bm_scheme *scheme) {
    const bm_activations choices[] = {scheme->activations, BM_ACTIVATIONS_FLOAT, BM_ACTIVATIONS_DYNAMIC};
    const bm_module *module = &s->weight->module;
    bm_plan *plan = s->plan;
    bm_target target = bm_plan_target(plan, s->runtime);
    bm_error ignored;
    for (size_t i = 0; i < BM_COUNT(choices); i++) {
        scheme->activations = choices[i];
        plan->base = s->as_base ? *scheme : plan->base;
        bm_entry entry = {module->name, module, *scheme, 0, module->rows, module->cols};
        if (bm_plan_can_keep(plan, s->weight, *scheme, &ignored))
            return !s->runtime || bm_target_accepts(&target, &entry, &ignored);
    }
    return false;
}

static bool find_integer_holder(const search *s, bm_holding wanted, bm_scheme *found) {
    bm_scheme from = bm_weight_scheme(s->weight);
    const bm_kind kinds[] = {from.kind, BM_UINT, BM_AFFINE, BM_INT};
    const int32_t groups[] = {from.group, 128, 64, 32};
    for (int bits = from.bits; bits <= 8; bits++) {
        for (size_t i = 0; i < BM_COUNT(groups) * BM_COUNT(kinds); i++) {
            *found = bm_scheme_integer(kinds[i % BM_COUNT(kinds)], bits, groups[i / BM_COUNT(kinds)]);
            if (bm_scheme_holds(*found, from) == wanted && stores(s, found))
                return true;
        }
    }
    return false;
}

/* One that is sure to hold the values comes before one that may. */
static bool run_search(const search *s, bm_scheme *found) {
    static const char *const FINER_FP8[] = {"fp8-channel", "fp8-block", "mxfp8"};
    bm_scheme from = *found = bm_weight_scheme(s->weight);
    found->f32_scales = false;
    if (s->weight->stored->reordered)
        return false;
    if ((!from.in_blocks || s->plan->format->container->self_describing) && stores(s, found))
        return true;
    for (size_t i = 0; from.kind == BM_FP8 && i < BM_COUNT(FINER_FP8); i++) {
        *found = bm_scheme_named(FINER_FP8[i]);
        if (bm_scheme_holds(*found, from) && stores(s, found))
            return true;
    }
    return bm_scheme_is_integer(from) &&
           (find_integer_holder(s, BM_HOLDS, found) || find_integer_holder(s, BM_MAY_HOLD, found));
}

/* A runtime or a GPU count that was asked about narrows the choice. If that leaves none, its rules say why later. */
static bool find_holder(bm_plan *plan, const bm_weight *weight, bool as_base, bm_scheme *found) {
    const bm_plan_options *options = plan->options;
    const bm_runtime *runtime =
        options->runtime || !options->ranks ? options->runtime : bm_format_runtime(plan->format);
    return (runtime && run_search(&(search){plan, weight, as_base, runtime}, found)) ||
           run_search(&(search){plan, weight, as_base, NULL}, found);
}

/* A weight of the scheme that holds the most parameters, by a majority vote; NULL if none is quantized. */
static const bm_weight *typical_weight(const bm_plan *plan) {
    const bm_source *source = plan->source;
    const bm_weight *typical = NULL;
    int64_t lead = 0;
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++) {
        if (!bm_scheme_is_quantized(bm_weight_scheme(weight)) || !weight->module.is_matrix ||
            !bm_role_is_body(weight->module.role) || !bm_format_reaches(plan->format, &weight->module))
            continue;
        bool agrees = typical && bm_scheme_equal(bm_weight_scheme(typical), bm_weight_scheme(weight));
        lead += (agrees ? 1 : -1) * bm_module_parameters(&weight->module);
        if (lead < 0) {
            typical = weight;
            lead = -lead;
        }
    }
    return typical;
}

static bm_choice choose(bm_plan *plan, const bm_weight *weight) {
    bm_scheme from = bm_weight_scheme(weight), to;
    bm_choice choice = {.reason = AS_IN_SOURCE, .rank = BM_RANK_RECIPE, .literal = true};
    bm_error ignored;
    if (!bm_scheme_is_quantized(from) || bm_plan_keeps_foreign(plan, weight))
        return choice;
    choice.wish = bm_scheme_plain(plan->dtype);
    if (plan->base.kind == BM_PLAIN || !weight->module.is_matrix || must_be_float(plan, &weight->module)) {
        choice.reason = "decoded: the format holds it as floats";
    } else if (find_holder(plan, weight, false, &to)) {
        choice.wish = to;
        choice.reason = bm_scheme_same_values(to, from) ? AS_IN_SOURCE : "it holds the source's values";
    } else {
        to = plan->format->adapt(bm_scheme_without_blocks(from), plan->base);
        if (from.kind == BM_NVFP4 && plan->format->fit) /* it has no place for the tensor scale */
            to = plan->format->fit(bm_scheme_named("q6_k"), weight->module.cols);
        choice.wish = bm_plan_can_store(plan, weight, to, &ignored) ? to : choice.wish;
        choice.reason = "the closest that the format has";
    }
    return choice;
}

static void take_group(bm_plan *plan, size_t taker, size_t giver) {
    bm_scheme *wish = &plan->choices[taker].wish, finer = *wish;
    bm_error ignored;
    finer.group = plan->choices[giver].wish.group;
    if (bm_scheme_is_integer(*wish) && bm_scheme_is_integer(plan->choices[giver].wish) && finer.group != wish->group &&
        bm_scheme_holds(finer, *wish) == BM_HOLDS &&
        bm_plan_can_keep(plan, &plan->source->weights.items[taker], finer, &ignored))
        *wish = finer;
}

/* Made to agree, the unit would either lose its calibration or get a guess for the scale that is missing. */
static bool check_input_scales(const bm_plan *plan, size_t one, size_t other, bm_error *err) {
    bm_scheme a = plan->choices[one].wish, b = plan->choices[other].wish;
    bool is_static = a.activations == BM_ACTIVATIONS_STATIC;
    const bm_weight *weights = plan->source->weights.items;
    return !bm_scheme_same_values(a, b) || is_static == (b.activations == BM_ACTIVATIONS_STATIC) ||
           plan->options->allows_loss ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: %s has no input scale, but %s, with which runtimes fuse it, has one; mend that with `bitmill "
                   "check --fix`, or pass --allow-loss",
                   plan->source->store->path, weights[is_static ? other : one].module.name,
                   weights[is_static ? one : other].module.name);
}

/* A unit ends in its widest member's scheme, which holds the others' values only if it has the smallest group too. */
static bool reconcile_units(bm_plan *plan, bm_error *err) {
    int32_t *units = bm_plan_find_units(plan, err);
    if (!units)
        return false;
    for (size_t i = 0; i < plan->source->weights.count; i++)
        take_group(plan, (size_t)units[i], i);
    bool ok = true;
    for (size_t i = 0; ok && i < plan->source->weights.count; i++) {
        take_group(plan, i, (size_t)units[i]);
        ok = check_input_scales(plan, i, (size_t)units[i], err);
    }
    free(units);
    return ok;
}

bool bm_plan_choose_conversion(bm_plan *plan, bm_error *err) {
    const bm_source *source = plan->source;
    const bm_weight *typical = typical_weight(plan);
    bool dense = bm_scheme_named(plan->format->default_scheme).kind == BM_PLAIN;
    if (!typical && !dense && !plan->format->quantizes_ends)
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s%s not quantized, so there is nothing to convert to %s; use `bitmill quantize`",
                       source->store->path, plan->format->experts_only ? ": its experts are" : " is",
                       plan->format->name);
    bm_scheme base = bm_scheme_plain(plan->dtype);
    if (typical && !dense && !find_holder(plan, typical, true, &base))
        base = plan->format->adapt(bm_scheme_without_blocks(bm_weight_scheme(typical)),
                                   bm_scheme_without_blocks(bm_weight_scheme(typical)));
    plan->base = base;
    for (size_t i = 0; i < source->weights.count; i++)
        plan->choices[i] = choose(plan, &source->weights.items[i]);
    return reconcile_units(plan, err);
}

bm_name bm_plan_exact_formats(const bm_plan *plan, const bm_weight *weight) {
    bm_name names = {{0}};
    bm_plan other = *plan;
    for (size_t i = 0; (other.format = bm_format_at(i)); i++) {
        bm_scheme scheme;
        if (other.format != plan->format && bm_format_suits(other.format, plan->source->family) &&
            find_holder(&other, weight, true, &scheme) && bm_scheme_holds(scheme, bm_weight_scheme(weight)) == BM_HOLDS)
            names = bm_name_of("%s%s, ", names.text, other.format->name);
    }
    return bm_name_of("%s%sdense with --dtype f32", names.text, *names.text ? "or " : "");
}
