#include "plan/rule_matching.h"

#include "base/quantity.h"

#include <stdlib.h>

typedef struct {
    const bm_rule *rules;
    bool *matched;           /* for each rule: it applies to some weight, whether or not it decides */
    const bm_weight *weight; /* being matched */
    int32_t last;            /* the last rule so far that applies to it, or -1 */
} matching;

/* A role stands for its matrices, so that a scheme for `attention` leaves its sinks and biases alone. Dropping a module
 * drops its bias too. */
static bool suits(const bm_rule *rule, const bm_weight *weight, bool as_bias) {
    const bm_module *module = &weight->module;
    if (rule->drop || as_bias)
        return rule->drop;
    if (!module->is_matrix && (bm_scheme_is_quantized(rule->scheme) ||
                               (bm_selector_is_role(&rule->selector) && module->role != BM_ROLE_NORM)))
        return false;
    return rule->scheme.kind == BM_KEEP || bm_dtype_is_plain_float(weight->dtype);
}

static bool could_matter(size_t index, bool as_bias, void *context) {
    const matching *state = context;
    return ((int32_t)index > state->last || !state->matched[index]) &&
           suits(&state->rules[index], state->weight, as_bias);
}

static void record(size_t index, void *context) {
    matching *state = context;
    state->matched[index] = true;
    state->last = (int32_t)index > state->last ? (int32_t)index : state->last;
}

/* The role that a rule's selector misspells, or NULL. */
static const char *misspelt_role(const bm_rule *rule) {
    bm_suggestion role = {.typed = rule->text};
    for (int i = 0; !bm_selector_is_role(&rule->selector) && i < BM_ROLE_COUNT; i++)
        bm_suggestion_offer(&role, BM_ROLE_NAMES[i]);
    return role.best;
}

static bool fail_unmatched(const bm_plan *plan, const bm_rule *rule, bm_error *err) {
    const bm_source *source = plan->source;
    const char *role = misspelt_role(rule);
    bool by_name = !bm_selector_is_role(&rule->selector);
    for (size_t i = 0; by_name && i < source->weights.count; i++)
        if (strstr(source->weights.items[i].module.name, rule->text) && source->weights.items[i].module.is_matrix)
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "%s matches nothing in %s: a glob covers a whole name, such as %s. Did you mean '*%s*'?",
                           rule->label, source->store->path, source->weights.items[i].module.name, rule->text);
    if (role)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s matches nothing in %s; did you mean the role '%s'?", rule->label,
                       source->store->path, role);
    bool tied = source->tied && (bm_ends_with(rule->text, "head"));
    return bm_fail(err, BITMILL_ERROR_INPUT, "%s matches %s in %s; %s", rule->label,
                   bm_scheme_is_quantized(rule->scheme) ? "no matrix" : "nothing", source->store->path,
                   tied ? "its head is tied to the embedding, so select `embedding`"
                        : "`bitmill plan --json` lists the modules and their roles");
}

/* Explaining a rule takes a pass over all weights, so of a saved plan's many, only the first is explained. Those
 * may name modules of a larger model, but a misspelt role is a slip of whoever edited the plan. */
static bool report_unmatched(const bm_plan *plan, const bool *matched, bm_observer *observer, bm_error *err) {
    const bm_rule *first_saved = NULL;
    int64_t saved = 0;
    bool misspelt = false;
    for (size_t i = 0; i < plan->options->rules.count; i++) {
        const bm_rule *rule = &plan->options->rules.items[i];
        bool is_role = bm_selector_is_role(&rule->selector);
        if (matched[i] || (rule->saved && is_role))
            continue;
        if (rule->saved) {
            bool slip = !misspelt && misspelt_role(rule);
            first_saved = saved++ && !slip ? first_saved : rule;
            misspelt |= slip;
            continue;
        }
        fail_unmatched(plan, rule, err);
        if (!is_role)
            return false;
        bm_warn(observer, "%s", err->message); /* one script may serve many models, of which only some have the role */
    }
    if (!first_saved)
        return true;
    fail_unmatched(plan, first_saved, err);
    bm_name others =
        saved > 1 ? bm_name_of(" (and so do %s more of its rules)", bm_show_count(saved - 1).text) : (bm_name){""};
    if (misspelt)
        return bm_unsound(observer, err, err->status, "%s%s", err->message, others.text);
    bm_warn(observer, "%s%s", err->message, others.text);
    return true;
}

int32_t *bm_plan_match_rules(const bm_plan *plan, bm_observer *observer, bm_error *err) {
    bm_plan_options *options = plan->options;
    size_t count = plan->source->weights.count;
    bm_selectors selectors = {0};
    matching state = {.rules = options->rules.items,
                      .matched = bm_allocate_zeroed((int64_t)options->rules.count, sizeof(bool), err)};
    int32_t *deciding = state.matched ? bm_allocate((int64_t)count, sizeof *deciding, err) : NULL;
    bool ok = deciding != NULL;
    for (size_t i = 0; ok && i < options->rules.count; i++)
        ok = bm_selectors_add(&selectors, &options->rules.items[i].selector, err);
    for (size_t i = 0; ok && i < count; i++) {
        state.weight = &plan->source->weights.items[i];
        state.last = -1;
        bm_selectors_pick(&selectors, &state.weight->module, (bm_picker){could_matter, record, &state});
        deciding[i] = state.last;
    }
    ok = ok && bm_shortage_check(err) && report_unmatched(plan, state.matched, observer, err);
    bm_selectors_free(&selectors);
    free(state.matched);
    if (ok)
        return deciding;
    free(deciding);
    return NULL;
}
