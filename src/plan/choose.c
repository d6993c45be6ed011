#include "base/quantity.h"
#include "base/sizes.h"
#include "plan/rule_matching.h"
#include "plan/steps.h"
#include "plan/typed_recipe.h"

#include <stdlib.h>

enum { SMALLEST_DEFAULT_GROUP = 32, MOST_CHANGES_SHOWN = 8 };

static const char BY_ROLE[] = "the default for its role";
static const char BY_RECIPE[] = "the recipe";

static bool takes_base(const bm_plan *plan, const bm_weight *weight) {
    bm_role role = weight->module.role;
    bool end = role == BM_ROLE_EMBEDDING || role == BM_ROLE_HEAD;
    if (!weight->module.is_matrix)
        return false;
    if (plan->base.kind == BM_PLAIN)
        return !bm_plan_is_precise(plan, weight);
    return bm_format_reaches(plan->format, &weight->module) &&
           (bm_role_is_body(role) || (end && plan->format->quantizes_ends));
}

static bm_scheme by_preset(const bm_plan *plan, const bm_weight *weight, const bm_names *others) {
    const bm_source *source = plan->source;
    const bm_module *module = &weight->module;
    int64_t heads = bm_source_setting(source, "num_attention_heads", 1);
    bm_name name = bm_plan_name_under(plan, plan->format->convention, module);
    bm_preset_case matrix = {name.text,
                             module->layer,
                             source->layer_count,
                             source->expert_count,
                             heads / bm_source_setting(source, "num_key_value_heads", heads),
                             weight == bm_source_head(source),
                             plan->options->calibrated,
                             bm_plan_naming(plan),
                             others};
    return plan->format->apply_preset(plan->options->preset, &matrix);
}

/* What was not asked for by name gives way to a scheme whose blocks divide the matrix. */
static void fit_widths(bm_plan *plan, bm_observer *observer) {
    bm_tally changed = {0};
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_module *module = &plan->source->weights.items[i].module;
        bm_choice *choice = &plan->choices[i];
        bm_scheme fitting =
            choice->demanded || choice->dropped ? choice->wish : plan->format->fit(choice->wish, module->cols);
        if (!bm_scheme_equal(fitting, choice->wish))
            bm_tally_add(&changed, module->name);
        choice->wish = fitting;
    }
    if (changed.count && plan->options->allocator == BM_NO_ALLOCATOR)
        bm_note(observer, "given a wider type, since blocks of 256 do not divide their inputs: %s",
                bm_tally_show(&changed).text);
}

static void choose_by_role(bm_plan *plan, const bm_weight *weight, const bm_names *others, bm_choice *choice) {
    const bm_naming *naming = bm_plan_naming_of(plan, weight);
    const bm_module *module = &weight->module;
    *choice = (bm_choice){.reason = BY_ROLE};
    if (takes_base(plan, weight) && plan->options->preset)
        *choice = (bm_choice){.wish = by_preset(plan, weight, others), .reason = plan->options->preset->name};
    else if (takes_base(plan, weight))
        choice->wish = plan->base;
    else if (module->is_matrix && naming && naming->router &&
             (module->role == BM_ROLE_ROUTER || bm_plan_names_in(plan, weight, BM_NAMING_ROUTER)))
        *choice = (bm_choice){.wish = bm_scheme_named(naming->router), .reason = "as mlx-lm does for routers"};
}

static bool choose_all_by_role(bm_plan *plan, bm_error *err) {
    const bm_weight *weights = plan->source->weights.items;
    bm_names others = {0};
    bm_arena arena = {0};
    bool ok = true;
    for (size_t i = 0; ok && plan->options->preset && i < plan->source->weights.count; i++) {
        const bm_module *module = &weights[i].module;
        if (module->is_matrix && !module->block && !bm_role_is_tower(module->role))
            ok = bm_names_add(
                &others, bm_arena_copy(&arena, bm_plan_name_under(plan, plan->format->convention, module).text, err),
                err);
    }
    for (size_t i = 0; ok && i < plan->source->weights.count; i++)
        choose_by_role(plan, &weights[i], &others, &plan->choices[i]);
    free(others.items);
    bm_arena_free(&arena);
    return ok;
}

/* ---- Recipes ---- */

typedef struct carried {
    struct {
        bm_scheme from, to;
        bm_tally modules;
    } changes[MOST_CHANGES_SHOWN];
    size_t count;
} carried;

/* A scheme that was written for the recipe's format, as the output's format has it. `named` says that the recipe
 * singled the module out, and did not just sweep it up with its general setting. */
static bm_scheme carry_over(const bm_plan *plan, const bm_module *module, bm_scheme scheme, bool named, carried *log) {
    const bm_plan_options *options = plan->options;
    bm_scheme to = scheme;
    if (!bm_scheme_is_quantized(scheme))
        return scheme;
    bool foreign = options->recipe_format != plan->format;
    bool unusual = !module->is_linear || module->role == BM_ROLE_ROUTER;
    if (((foreign || !named) && unusual && !plan->format->quantizes_ends) || !bm_format_reaches(plan->format, module))
        to = (bm_scheme){0}; /* its runtimes build these as floats */
    else if (bm_scheme_equal(scheme, options->recipe_base))
        to = plan->base;
    else if (foreign)
        to = plan->format->adapt(bm_scheme_without_blocks(scheme), plan->base);
    size_t i = 0;
    while (i < log->count &&
           !(bm_scheme_equal(log->changes[i].from, scheme) && bm_scheme_equal(log->changes[i].to, to)))
        i++;
    if (!bm_scheme_equal(to, scheme) && i < MOST_CHANGES_SHOWN) {
        log->count += i == log->count;
        log->changes[i].from = scheme;
        log->changes[i].to = to;
        bm_tally_add(&log->changes[i].modules, module->name);
    }
    return to;
}

/* Loaders tell from the tensors which modules are quantized, so a checkpoint says more than its manifest. */
static void follow_example(const bm_source *example, const bm_module *module, bm_verdict *verdict) {
    const bm_weight *twin = example ? bm_source_find(example, bm_module_tensor(module).text) : NULL;
    if (!twin || !module->is_matrix || verdict->scheme.decoded)
        return;
    bm_scheme stored = bm_weight_scheme(twin);
    if (bm_scheme_is_quantized(stored) ? !bm_scheme_same_values(stored, verdict->scheme)
                                       : bm_scheme_is_quantized(verdict->scheme))
        *verdict = (bm_verdict){.scheme = stored, .entry = twin->module.name};
    bm_error release;
    const bm_format *format = twin->stored->format ? bm_format_find(twin->stored->format, &release) : NULL;
    verdict->scheme.f32_scales |= bm_scheme_is_integer(stored) && twin->stored->encoding.grid.scale_type == BM_F32 &&
                                  example->dtype != BM_F32 && format && format->keeps_f32_scales;
}

static void choose_by_recipe(bm_plan *plan, const bm_weight *weight, bm_choice *choice, carried *log) {
    const bm_module *module = &weight->module;
    bm_verdict verdict = bm_declaration_resolve(plan->options->recipe, module);
    if (verdict.inherited && plan->source->declaration) /* the source is that release, and knows its own exceptions */
        verdict.scheme = bm_weight_scheme(weight);
    follow_example(plan->options->example, module, &verdict);
    bm_scheme stored = bm_weight_scheme(weight),
              wish = carry_over(plan, module, verdict.scheme, verdict.entry != NULL, log);
    if (wish.kind == BM_PLAIN && !verdict.casts)
        wish = stored.kind == BM_PLAIN ? (bm_scheme){0} : bm_scheme_plain(plan->dtype);
    if ((wish.kind == BM_PLAIN && bm_scheme_equal(wish, stored)) || !bm_dtype_is_plain_float(weight->dtype) ||
        (bm_scheme_is_quantized(wish) && !module->is_matrix))
        wish = (bm_scheme){0};
    *choice = (bm_choice){.wish = wish,
                          .reason = BY_RECIPE,
                          .entry = verdict.entry,
                          .rank = BM_RANK_RECIPE,
                          .dropped = verdict.dropped,
                          .literal = true};
}

/* Where the file has no type to give, the default stands. */
static void choose_by_type(bm_plan *plan, const bm_weight *weight, bm_choice *choice, carried *log) {
    const bm_tensor *tensor = bm_typed_recipe_find(plan, weight);
    bm_scheme scheme = tensor ? bm_tensor_scheme(tensor) : (bm_scheme){0};
    if (scheme.kind == BM_KEEP)
        return;
    bool own = plan->options->recipe_format == plan->format;
    bool is_main = bm_scheme_equal(scheme, plan->options->recipe_base);
    if (scheme.kind == BM_PLAIN)
        scheme = is_main ? plan->base : own ? scheme : bm_scheme_plain(plan->dtype);
    else
        scheme = carry_over(plan, &weight->module, scheme, true, log);
    *choice =
        (bm_choice){.wish = scheme, .reason = BY_RECIPE, .entry = own ? tensor->name : NULL, .rank = BM_RANK_RECIPE};
}

static void report_recipe(const bm_plan *plan, bm_observer *observer) {
    const bm_declared *facts = bm_declaration_facts(plan->options->recipe);
    bm_tally unmatched = bm_declaration_unmatched(plan->options->recipe), dropped = {0};
    for (size_t i = 0; i < plan->source->weights.count; i++)
        if (plan->choices[i].dropped && plan->choices[i].reason == BY_RECIPE)
            bm_tally_add(&dropped, plan->source->weights.items[i].module.name);
    if (unmatched.count)
        bm_warn(observer, "entries of the recipe match nothing in this model: %s", bm_tally_show(&unmatched).text);
    if (dropped.count)
        bm_warn(observer, "the recipe leaves tensors out: %s; keep one with --set NAME=keep",
                bm_tally_show(&dropped).text);
    if (facts->method && !BM_METHODS[plan->options->method].covers)
        bm_note(observer,
                "the recipe's own model was rounded by %s, and this one will be by %s, so its values will differ",
                facts->method, plan->options->rounding);
}

/* ---- Rules ---- */

static bool apply_rules(bm_plan *plan, carried *log, bm_observer *observer, bm_error *err) {
    int32_t *deciding = bm_plan_match_rules(plan, observer, err);
    if (!deciding)
        return false;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        if (deciding[i] < 0)
            continue;
        const bm_rule *rule = &plan->options->rules.items[deciding[i]];
        const bm_module *module = &plan->source->weights.items[i].module;
        plan->choices[i] =
            (bm_choice){.wish = rule->saved ? carry_over(plan, module, rule->scheme, true, log) : rule->scheme,
                        .reason = rule->label,
                        .rank = BM_RANK_RULES + deciding[i],
                        .dropped = rule->drop,
                        .demanded = !rule->saved || plan->options->recipe_format == plan->format,
                        .literal = rule->saved};
    }
    free(deciding);
    return true;
}

/* ---- The default group ---- */

static bool has_default(const bm_plan *plan, size_t index) {
    const bm_choice *choice = &plan->choices[index];
    return choice->reason == BY_ROLE && bm_scheme_equal(choice->wish, plan->base);
}

/* To the largest that divides every width that the smallest divides. */
static void lower_group(bm_plan *plan, bm_observer *observer) {
    bm_scheme lowered = plan->base;
    const bm_module *cause = NULL;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_module *module = &plan->source->weights.items[i].module;
        while (has_default(plan, i) && module->cols % SMALLEST_DEFAULT_GROUP == 0 && module->cols % lowered.group) {
            lowered.group /= 2;
            cause = module;
        }
    }
    if (!cause)
        return;
    bm_note(observer, "groups of %d, not the default %d, which does not divide the %s inputs of %s", lowered.group,
            plan->base.group, bm_show_count(cause->cols).text, cause->name);
    for (size_t i = 0; i < plan->source->weights.count; i++)
        if (has_default(plan, i))
            plan->choices[i].wish = lowered;
    plan->base = lowered;
}

bool bm_plan_choose(bm_plan *plan, bm_observer *observer, bm_error *err) {
    const bm_plan_options *options = plan->options;
    carried log = {0};
    if (!options->recipe_decides && !choose_all_by_role(plan, err))
        return false;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        if (options->recipe_decides)
            choose_by_recipe(plan, &plan->source->weights.items[i], &plan->choices[i], &log);
        if (options->typed_recipe)
            choose_by_type(plan, &plan->source->weights.items[i], &plan->choices[i], &log);
    }
    if (options->converts && !bm_plan_choose_conversion(plan, err))
        return false;
    if (bm_allocator_is_vendors(options->allocator) && !BM_ALLOCATORS[options->allocator].allocate(plan, observer, err))
        return false;
    if (!apply_rules(plan, &log, observer, err) || (options->typed_recipe && !bm_typed_recipe_vet(plan, observer, err)))
        return false;
    bm_plan_choose_runtime(plan);
    if (options->recipe_decides)
        report_recipe(plan, observer);
    for (size_t i = 0; i < log.count; i++)
        bm_note(observer, "the recipe's %s becomes %s in %s: %s", bm_scheme_show(log.changes[i].from).text,
                bm_scheme_show(log.changes[i].to).text, plan->format->name,
                bm_tally_show(&log.changes[i].modules).text);
    if (plan->format->fit)
        fit_widths(plan, observer);
    else if (!options->group_given && bm_scheme_is_integer(plan->base) && plan->base.group)
        lower_group(plan, observer);
    return true;
}
