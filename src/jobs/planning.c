#include "jobs/planning.h"

#include "base/quantity.h"
#include "base/sizes.h"
#include "base/sort.h"
#include "check/check.h"
#include "jobs/context.h"
#include "jobs/family_format.h"
#include "jobs/groundwork.h"
#include "jobs/measuring.h"
#include "jobs/pruning.h"
#include "jobs/scheme_names.h"
#include "jobs/soundness.h"
#include "plan/knapsack.h"
#include "source/folding.h"
#include "source/tie.h"

#include <stdlib.h>

#define MOST_TARGET_BPW 64.0

static bool fail_without_format(const char *others, bm_error *err) {
    bm_text names = {0};
    for (size_t i = 0; bm_format_at(i); i++)
        bm_text_format(&names, "%s%s", i ? ", " : "", bm_format_at(i)->name);
    bm_error_set(err, BITMILL_ERROR_USAGE, "say what to write: --format (%s)%s", bm_text_string(&names), others);
    bm_text_free(&names);
    return false;
}

static bool choose_format(bm_plan_options *plan_options, const bm_options *options, const char *output, bm_error *err) {
    if (bm_format_of_file(output))
        plan_options->format = bm_format_of_file(output);
    if (options->runtime)
        plan_options->runtime = bm_runtime_find(options->runtime, err);
    if (options->format)
        plan_options->format = bm_format_find(options->format, err);
    else if (!plan_options->format && plan_options->runtime)
        plan_options->format = bm_runtime_format(plan_options->runtime);
    else if (!plan_options->format && bm_allocator_is_vendors(bm_allocator_named(options->allocator)))
        plan_options->format = bm_format_find(BM_ALLOCATORS[bm_allocator_named(options->allocator)].format, err);
    return plan_options->format ||
           fail_without_format(", --runtime (vllm, sglang, transformers, mlx, mlx-vlm, llama.cpp, ollama) or "
                               "--recipe FILE",
                               err);
}

static bool choose_base(bm_plan_options *plan_options, const bm_options *options, bm_error *err) {
    const bm_format *format = plan_options->format;
    bm_scheme usual = bm_scheme_named(format->default_scheme), *base = &plan_options->base;
    if (options->scheme && (options->bits || options->group_size))
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "--scheme names the bits and the group already; leave out --bits and --group-size");
    if (!plan_options->recipe_format)
        *base = usual;
    else if (plan_options->recipe_format != format)
        *base = bm_scheme_is_quantized(*base)
                    ? format->adapt(bm_scheme_without_blocks(*base), bm_scheme_without_blocks(*base))
                    : usual;
    plan_options->group_given |= options->scheme || options->group_size;
    if (options->scheme || plan_options->recipe_format != format)
        plan_options->preset = options->scheme ? bm_preset_find(format, options->scheme)
                               : format->preset_at && !plan_options->recipe_format ? format->preset_at(0)
                                                                                   : NULL;
    if (options->scheme && !plan_options->preset && bm_preset_find(NULL, options->scheme) &&
        !bm_scheme_parse(options->scheme, base, err))
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "%s is a preset of llama.cpp, which %s cannot store; pass --format gguf", options->scheme,
                       format->name);
    if (options->scheme)
        return bm_scheme_parse(plan_options->preset ? plan_options->preset->base : options->scheme, base, err);
    if (!options->bits && !options->group_size)
        return true;
    if (format->bits_kind == BM_KEEP)
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "%s has no integer schemes for --bits and --group-size to mean; use --scheme, "
                       "such as --scheme %s",
                       format->name, format->preset_at ? format->preset_at(0)->name : format->default_scheme);
    if (!bm_scheme_is_integer(*base))
        *base = usual;
    base->bits = options->bits ? (int32_t)options->bits : base->bits;
    base->group = options->group_size ? (int32_t)bm_max(0, options->group_size) : base->group;
    return true;
}

/* A scheme that the format cannot store at any width is wrong whatever the model. */
static bool check_scheme(const bm_plan_options *plan_options, bm_scheme scheme, bm_error *err) {
    const bm_module module = {.name = "a matrix",
                              .suffix = ".weight",
                              .role = BM_ROLE_MLP,
                              .is_matrix = true,
                              .is_linear = true,
                              .block = plan_options->format->experts_only ? "experts" : NULL,
                              .projection = BM_NO_PROJECTION,
                              .expert = -1};
    int64_t side = 1024 * bm_max(1, scheme.group) * bm_max(1, scheme.block_rows);
    bm_request request = {&module, side, side, scheme, plan_options->base, BM_BF16, .kept = NULL};
    bm_encoding encoding;
    if (!bm_scheme_is_quantized(scheme) || plan_options->format->encode(&request, &encoding, err))
        return true;
    err->status = BITMILL_ERROR_USAGE;
    return bm_fail_within(err, "%s in %s", bm_scheme_show(scheme).text, plan_options->format->name);
}

static int compare_widths(const void *a, const void *b) {
    double difference = bm_scheme_width(*(const bm_scheme *)a) - bm_scheme_width(*(const bm_scheme *)b);
    return (difference > 0) - (difference < 0);
}

/* A bare number is that many bits of the main scheme; 16 is `keep`. */
static bool add_candidate(bm_plan_options *plan_options, const char *text, bm_error *err) {
    bm_scheme *scheme = BM_PUSH(&plan_options->candidates, err);
    int64_t bits = 0;
    if (!scheme || bm_equal(text, "16"))
        return scheme != NULL;
    if (strspn(text, "0123456789") != strlen(text) || !bm_scheme_is_integer(plan_options->base))
        return bm_scheme_parse(text, scheme, err) && check_scheme(plan_options, *scheme, err);
    if (!bm_parse_integer(text, 2, 8, &bits, err))
        return false;
    *scheme = plan_options->base;
    scheme->bits = (int32_t)bits;
    plan_options->bare_widths |= 1U << bits;
    return check_scheme(plan_options, *scheme, err);
}

static bool read_candidates(bm_plan_options *plan_options, const char *list, bm_error *err) {
    for (list += strspn(list, ", "); *list; list += strspn(list, ", ")) {
        size_t length = strcspn(list, ", ");
        if (!add_candidate(plan_options, bm_name_of("%.*s", (int)bm_min((int64_t)length, 100), list).text, err))
            return bm_fail_within(err, "--candidates");
        list += length;
    }
    if (!plan_options->candidates.count || plan_options->candidates.count > BM_MOST_OPTIONS)
        return bm_fail(err, BITMILL_ERROR_USAGE, "--candidates takes from 1 to %d schemes", BM_MOST_OPTIONS);
    bm_sort(plan_options->candidates.items, plan_options->candidates.count, sizeof(bm_scheme), compare_widths);
    return true;
}

static bool choose_vendors(bm_plan_options *plan_options, const bm_options *options, bm_error *err) {
    plan_options->allocator = bm_allocator_named(options->allocator);
    const bm_allocator_traits *allocator = &BM_ALLOCATORS[plan_options->allocator];
    if (options->target_size || options->fit || options->measurements)
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "--allocator %s aims at --target-bpw by its own count, and measures nothing; "
                       "for --target-size, --fit or --measurements, leave it out",
                       allocator->name);
    if (!bm_equal(plan_options->format->name, allocator->format) || options->recipe)
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "--allocator %s makes an %s plan of its own; leave out --recipe, and any other "
                       "format. To carry its widths over, save it with `plan -o` and use that as the recipe",
                       allocator->name, allocator->format);
    plan_options->nominal_bpw = options->target_bpw > 0 ? options->target_bpw : allocator->target;
    return read_candidates(plan_options, options->candidates ? options->candidates : allocator->candidates, err) &&
           allocator->vet(plan_options, err);
}

static bool choose_allocator(bm_plan_options *plan_options, const bm_options *options, bm_error *err) {
    bool by_bits = options->target_bpw > 0;
    if (bm_allocator_is_vendors(bm_allocator_named(options->allocator)))
        return choose_vendors(plan_options, options, err);
    if (!bm_options_have_target(options))
        return !(options->allocator || options->candidates || options->measurements) ||
               bm_fail(err, BITMILL_ERROR_USAGE,
                       "--allocator, --candidates and --measurements need --target-size, --target-bpw or --fit");
    if (options->recipe || by_bits + !!options->target_size + !!options->fit > 1)
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "give only one of --target-size, --target-bpw, --fit and --recipe; each decides the schemes");
    if (options->target_bpw > MOST_TARGET_BPW)
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "--target-bpw is in bits a weight, such as 4.5; for bytes, use --target-size");
    if (options->measurements && bm_equal(options->allocator, "rules"))
        return bm_fail(err, BITMILL_ERROR_USAGE, "--allocator rules uses no --measurements; leave one of them out");
    plan_options->allocator = bm_options_ask_measured(options) ? BM_ALLOCATOR_MEASURED : BM_ALLOCATOR_RULES;
    plan_options->preset = NULL;
    plan_options->group_fixed = options->group_size != 0;
    plan_options->target_is_data = by_bits;
    plan_options->target_bytes = options->target_size;
    plan_options->fit_bytes = options->fit;
    plan_options->target_bpw = options->target_bpw;
    return !options->candidates || read_candidates(plan_options, options->candidates, err);
}

static bool add_rules(bm_plan_options *plan_options, const bm_options *options, bm_error *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < options->sets.count; i++) {
        const char *rule = options->sets.items[i],
                   *meant = bm_scheme_in_format(plan_options->format, bm_after_last(rule, '='));
        ok = bm_plan_options_add_rule(plan_options, rule, "--set", false, err);
        if (ok && meant)
            plan_options->rules.items[plan_options->rules.count - 1].scheme = bm_scheme_named(meant);
    }
    for (size_t i = 0; ok && i < options->drops.count; i++)
        ok = bm_plan_options_add_drop(plan_options, options->drops.items[i], err);
    if (!ok && err->status == BITMILL_ERROR_INPUT)
        err->status = BITMILL_ERROR_USAGE;
    return ok;
}

static void choose_rounding(bm_plan_options *plan_options, const bm_options *options) {
    const char *name = options->rounding;
    /* A job that searches for its main scheme's scales anyway does so for every matrix, and says so. */
    const bm_method without_data = bm_scheme_is_always_searched(plan_options->base) ? BM_SEARCH : BM_NEAREST;
    plan_options->method = options->text ? BM_TUNED : options->stats ? BM_WEIGHTED : without_data;
    if (!name && plan_options->method == BM_NEAREST && bm_nominal_bpw(plan_options) > 0)
        name = plan_options->format->nominal_rounding;
    for (int i = 0; i < BM_METHOD_COUNT; i++)
        if (bm_equal(name, BM_METHODS[i].name))
            plan_options->method = (bm_method)i;
    plan_options->rounding = BM_METHODS[plan_options->method].name;
    plan_options->calibrated = plan_options->method >= BM_WEIGHTED || options->text || options->stats;
}

static bool take_settings(bm_plan_options *plan_options, const bm_options *options, bm_error *err) {
    if (options->kv_cache && !plan_options->format->kv_scales[0])
        return bm_fail(err, BITMILL_ERROR_USAGE,
                       "%s cannot declare an FP8 KV cache; modelopt and compressed-tensors can",
                       plan_options->format->name);
    if (options->dtype && options->scheme && plan_options->base.kind == BM_PLAIN &&
        !bm_scheme_equal(plan_options->base, bm_scheme_named(options->dtype)))
        return bm_fail(err, BITMILL_ERROR_USAGE, "--scheme %s and --dtype %s name different types; give one",
                       options->scheme, options->dtype);
    if (options->dtype && plan_options->base.kind == BM_PLAIN)
        plan_options->base = bm_scheme_named(options->dtype);
    if (options->dtype || (plan_options->base.kind == BM_PLAIN && !plan_options->recipe_decides)) {
        plan_options->casts = true;
        plan_options->dtype = options->dtype ? bm_scheme_named(options->dtype).dtype : plan_options->base.dtype;
    }
    plan_options->fp8_kv_cache |= options->kv_cache != NULL;
    plan_options->shard_size = options->shard_size ? options->shard_size : plan_options->shard_size;
    plan_options->ranks = (int)options->tp;
    choose_rounding(plan_options, options);
    return true;
}

static bool read_recipe(bm_plan_options *plan_options, const bm_options *options, bm_error *err) {
    if (!bm_plan_options_read_recipe(plan_options, options->recipe, &options->families, err))
        return false;
    const char *feature = plan_options->recipe_decides ? bm_declaration_facts(plan_options->recipe)->unwritable : NULL;
    return !feature ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s asks for %s, which bitmill reads but does not write; use --format %s --scheme %s to go without",
                   options->recipe, feature, plan_options->format->name, bm_scheme_show(plan_options->base).text);
}

bool bm_planning_open(bm_planning *planning, const bm_call *call, bm_error *err) {
    bm_options named = *call->options, *options = &named;
    bm_plan_options *plan_options = &planning->plan_options;
    bool base_from_recipe = options->recipe && !options->scheme && !options->bits && !options->group_size;
    return (!options->recipe || read_recipe(plan_options, options, err)) &&
           choose_format(plan_options, options, call->command->writes_model ? call->output : NULL, err) &&
           bm_name_main_scheme(plan_options->format, options, call->machine.observer, err) &&
           choose_base(plan_options, options, err) &&
           (base_from_recipe || check_scheme(plan_options, plan_options->base, err)) &&
           choose_allocator(plan_options, options, err) && add_rules(plan_options, options, err) &&
           take_settings(plan_options, options, err) && (planning->source = bm_groundwork_source(call, err)) &&
           bm_follow_family_format(plan_options, options, planning->source, err);
}

bool bm_planning_open_conversion(bm_planning *planning, const bm_call *call, bm_error *err) {
    const bm_options *given = call->options;
    const bm_options options = {.format = given->format,
                                .runtime = given->runtime,
                                .dtype = given->dtype,
                                .tp = given->tp,
                                .shard_size = given->shard_size,
                                .drops = given->drops};
    bm_plan_options *plan_options = &planning->plan_options;
    if (!options.format && !options.runtime && !bm_format_of_file(call->output))
        return fail_without_format(" or --runtime", err);
    *plan_options = (bm_plan_options){.converts = true, .allows_loss = given->allow_loss, .group_given = true};
    return choose_format(plan_options, &options, call->output, err) && add_rules(plan_options, &options, err) &&
           take_settings(plan_options, &options, err) && (planning->source = bm_groundwork_source(call, err)) &&
           bm_follow_family_format(plan_options, &options, planning->source, err);
}

static bool fold(bm_source *source, const bm_format *format, const bm_call *call, bm_error *err) {
    bool changed = false;
    bool ok = bm_source_fold(source, bm_family_naming(source->family, format->convention), &changed, err);
    if (changed) {
        bm_network_free(call->groundwork->network);
        call->groundwork->network = NULL;
    }
    return ok;
}

static bool vet(bm_planning *planning, const bm_call *call, bm_error *err) {
    bm_observer *observer = call->machine.observer;
    bm_source *source = planning->source;
    const bm_format *format = planning->plan_options.format;
    bool writes = observer->refuses_unsound || call->options->allow_unsound, vetted = call->groundwork->vetted;
    call->groundwork->vetted = true;
    bool inherits = format->container->self_describing && format->container == source->store->container;
    return (!inherits || bm_source_keep_all(source, err)) && bm_vet_export(source, format, observer, err) &&
           (vetted || bm_vet_source(source, observer, err)) &&
           (!format->admits || format->admits(source->store, source->family, err)) &&
           (vetted ||
            (bm_refuse_gaps(source, &call->machine, writes, err) && bm_source_untie(source, &call->machine, err))) &&
           fold(source, format, call, err) && bm_pruning_begin(call, &planning->plan_options, err) &&
           bm_take_context(&planning->plan_options, call->options, source, vetted ? NULL : observer, err);
}

static bool has_main_width(const bm_plan *plan) {
    const bool floats = !bm_scheme_is_quantized(plan->base);
    int64_t lead = 0;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_scheme wish = plan->choices[i].wish;
        const int vote = !bm_scheme_is_quantized(wish) ? floats : !floats && wish.bits == plan->base.bits ? 1 : -1;
        lead += plan->choices[i].dropped ? 0 : vote * bm_module_parameters(&plan->source->weights.items[i].module);
    }
    return lead >= 0;
}

bool bm_planning_rehearse(bm_planning *planning, const bm_call *call, bm_error *err) {
    if (!vet(planning, call, err))
        return false;
    bm_observer unheard;
    bm_observer_init(&unheard);
    unheard.refuses_unsound = call->machine.observer->refuses_unsound;
    bm_plan *plan = bm_plan_make(planning->source, &planning->plan_options, &unheard, err);
    bool possible = plan != NULL;
    planning->rehearsed_bytes = plan ? plan->file_bytes : 0;
    planning->has_main_width = plan && has_main_width(plan);
    bm_plan_free(plan);
    bm_observer_free(&unheard);
    return possible;
}

bool bm_planning_prepare(bm_planning *planning, const bm_call *call, bm_error *err) {
    const bm_plan_options *plan_options = &planning->plan_options;
    const bool prunes = call->options->keep_experts || plan_options->keep_experts;
    return (plan_options->allocator == BM_ALLOCATOR_MEASURED || prunes ? bm_planning_rehearse : vet)(planning, call,
                                                                                                     err);
}

bool bm_planning_plan(bm_planning *planning, bm_call *call, bm_error *err) {
    bm_plan_options *plan_options = &planning->plan_options;
    const bool measures = plan_options->allocator == BM_ALLOCATOR_MEASURED;
    bool ok = bm_planning_prepare(planning, call, err) &&
              (!bm_pruning_is_pending(call) || bm_pruning_finish(call, plan_options, err)) &&
              (!measures || bm_call_measure(call, plan_options, err));
    return ok &&
           (planning->plan = bm_plan_make(planning->source, &planning->plan_options, call->machine.observer, err));
}

void bm_planning_free(bm_planning *planning) {
    bm_plan_free(planning->plan);
    bm_plan_options_free(&planning->plan_options);
    *planning = (bm_planning){0};
}
