#include "jobs/family_format.h"

/* A release's config is followed in its own layout where the family has that. */
static const bm_format *own_format(const bm_plan_options *plan_options, const bm_family *family) {
    bm_error ignored;
    const char *name = plan_options->recipe_decides ? bm_declaration_facts(plan_options->recipe)->kind
                       : plan_options->runtime && !plan_options->recipe_format
                           ? bm_targets_format(&family->targets, bm_runtime_name(plan_options->runtime))
                           : NULL;
    const bm_format *format = name ? bm_format_find(name, &ignored) : NULL;
    return format && bm_format_suits(format, family) ? format : NULL;
}

static bool holds(const bm_format *format, bm_scheme scheme) {
    return !bm_scheme_is_quantized(scheme) || bm_scheme_equal(format->adapt(scheme, scheme), scheme);
}

/* Whether a rule asks for codes that the format lacks, or takes away all that it would quantize. */
static bool defeats(const bm_rule *rule, const bm_format *format) {
    if (!format->experts_only || rule->drop)
        return !holds(format, rule->scheme);
    bool on_experts = bm_equal(rule->text, BM_ROLE_NAMES[BM_ROLE_EXPERT]);
    return on_experts ? rule->scheme.kind == BM_PLAIN || !holds(format, rule->scheme)
                      : bm_scheme_is_quantized(rule->scheme);
}

static bool has_quantized(const bm_source *source, const bm_format *format) {
    for (size_t i = 0; i < source->weights.count; i++)
        if (bm_format_reaches(format, &source->weights.items[i].module) &&
            bm_scheme_is_quantized(bm_weight_scheme(&source->weights.items[i])))
            return true;
    return false;
}

static bool serves(const bm_format *format, const bm_plan_options *plan_options, const bm_options *options,
                   const bm_source *source) {
    bool base_given = options->scheme || options->bits || options->group_size;
    bool ok = (!base_given || holds(format, plan_options->base)) &&
              (!plan_options->fp8_kv_cache || format->kv_scales[0]) &&
              (!plan_options->converts || has_quantized(source, format));
    for (size_t i = 0; i < plan_options->rules.count; i++)
        ok &= !defeats(&plan_options->rules.items[i], format);
    for (size_t i = 0; i < plan_options->candidates.count; i++)
        ok &= holds(format, plan_options->candidates.items[i]);
    return ok;
}

/* Whether the runtime takes the layers' matrices in the main scheme, but for those that a rule by role keeps in floats
 * or that it asks to have so. */
static bool loads_layers(const bm_format *format, const bm_plan_options *plan_options, const bm_source *source) {
    bm_target target = {plan_options->runtime, format, source->family, source->config, 1};
    bm_error ignored;
    bool in_floats[BM_ROLE_COUNT] = {0}, loads = bm_target_loads_model(&target, &ignored);
    for (size_t i = 0; i < plan_options->rules.count; i++)
        for (int role = 0; role < BM_ROLE_COUNT; role++)
            if (bm_equal(plan_options->rules.items[i].text, BM_ROLE_NAMES[role]))
                in_floats[role] = !bm_scheme_is_quantized(plan_options->rules.items[i].scheme);
    for (size_t i = 0; loads && i < source->weights.count; i++) {
        const bm_module *module = &source->weights.items[i].module;
        if (!module->is_matrix || !bm_role_is_body(module->role) || in_floats[module->role] || module->expert > 0)
            continue;
        bm_entry entry = {module->name, module, plan_options->base, 0, module->rows, module->cols};
        const bm_limit *limit = bm_target_limit(&target, module, entry.scheme);
        loads = limit ? limit->keeps_floats : bm_target_accepts(&target, &entry, &ignored);
    }
    return loads;
}

/* NULL where the runtime's usual format will do, or no other would. */
static const bm_format *fallback(const bm_plan_options *plan_options, const bm_options *options,
                                 const bm_source *source) {
    const bm_runtime *runtime = plan_options->runtime;
    const bm_format *other = NULL;
    if (options->format || plan_options->recipe_format || plan_options->converts || !runtime ||
        !bm_runtime_fallback(runtime, 0) || plan_options->format != bm_runtime_format(runtime) ||
        !bm_scheme_is_packed(plan_options->base) || loads_layers(plan_options->format, plan_options, source))
        return NULL;
    for (size_t i = 0; (other = bm_runtime_fallback(runtime, i)); i++)
        if (serves(other, plan_options, options, source) && loads_layers(other, plan_options, source))
            break;
    return other;
}

bool bm_follow_family_format(bm_plan_options *plan_options, const bm_options *options, const bm_source *source,
                             bm_error *err) {
    const bm_format *own = options->format ? NULL : own_format(plan_options, source->family);
    if (own && own != plan_options->format && serves(own, plan_options, options, source)) {
        plan_options->format = own;
        if (!holds(own, plan_options->base))
            plan_options->base = bm_scheme_named(own->default_scheme);
    }
    const bm_format *other = fallback(plan_options, options, source);
    plan_options->format = other ? other : plan_options->format;
    return bm_format_suits(plan_options->format, source->family) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s: the format %s is for models whose experts are stacked as gpt-oss's are, and the family %.100s "
                   "has none; use --format compressed-tensors --scheme %s",
                   source->store->path, plan_options->format->name, source->family->name,
                   plan_options->format->default_scheme);
}
