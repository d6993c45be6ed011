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

bool bm_follow_family_format(bm_plan_options *plan_options, const bm_options *options, const bm_source *source,
                             bm_error *err) {
    const bm_format *own = options->format ? NULL : own_format(plan_options, source->family);
    if (own && own != plan_options->format && serves(own, plan_options, options, source)) {
        plan_options->format = own;
        if (!holds(own, plan_options->base))
            plan_options->base = bm_scheme_named(own->default_scheme);
    }
    return bm_format_suits(plan_options->format, source->family) ||
           bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "%s: the format %s is for models whose experts are stacked as gpt-oss's are, and the family %.100s "
                   "has none; use --format compressed-tensors --scheme %s",
                   source->store->path, plan_options->format->name, source->family->name,
                   plan_options->format->default_scheme);
}
