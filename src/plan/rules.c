/* From a plan's choices back to rules: one for each role, then the exceptions, folded by layer. */
#include "base/sizes.h"
#include "plan/numbers.h"
#include "plan/plan_file.h"

#include <stdlib.h>

enum { MOST_RIVALS = 16 };

static bm_scheme_text outcome_of(const bm_choice *choice) {
    return choice->dropped ? (bm_scheme_text){"drop"} : bm_scheme_show(choice->wish);
}

static bool same_outcome(const bm_choice *a, const bm_choice *b) {
    return a->dropped == b->dropped && (a->dropped || bm_scheme_equal(a->wish, b->wish));
}

/* A role's scheme covers its matrices, or its norms. */
static bool follows_role(const bm_module *module) {
    return module->is_matrix || module->role == BM_ROLE_NORM;
}

/* The commonest choice in the role, or NULL. Dropping takes the whole role, and so counts only if all of it goes. */
static const bm_choice *commonest(const bm_plan *plan, bm_role role) {
    struct {
        const bm_choice *choice;
        int64_t count;
    } rivals[MOST_RIVALS] = {0};
    const bm_choice *dropped = NULL;
    bool all_dropped = true;
    size_t best = 0;
    for (size_t i = 0; i < plan->source->weights.count; i++) {
        const bm_module *module = &plan->source->weights.items[i].module;
        const bm_choice *choice = &plan->choices[i];
        if (module->role != role)
            continue;
        all_dropped &= choice->dropped;
        dropped = choice;
        for (size_t r = 0; follows_role(module) && !choice->dropped && r < MOST_RIVALS; r++) {
            if (rivals[r].choice && !same_outcome(rivals[r].choice, choice))
                continue;
            rivals[r].choice = choice;
            best = ++rivals[r].count > rivals[best].count ? r : best;
            break;
        }
    }
    return all_dropped ? dropped : rivals[best].choice;
}

typedef struct exception {
    const char *rule; /* with "{}" where the layers go */
    bm_numbers layers;
} exception;

typedef struct exceptions {
    BM_LIST(exception) list;
    bm_map by_rule;
    bm_map mixed_stacks; /* those whose experts differ */
    bm_arena arena;
} exceptions;

static bool find_mixed_stacks(const bm_plan *plan, bm_map *mixed, bm_error *err) {
    bm_map firsts = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < plan->source->weights.count; i++) {
        const bm_module *module = &plan->source->weights.items[i].module;
        int64_t first = module->stacked && module->is_matrix ? bm_map_get(&firsts, module->stacked) : (int64_t)i;
        if (first < 0)
            ok = bm_map_put(&firsts, module->stacked, (int64_t)i, err);
        else if (!same_outcome(&plan->choices[first], &plan->choices[i]))
            ok = bm_map_put(mixed, module->stacked, 0, err);
    }
    bm_map_free(&firsts);
    return ok;
}

static void write_rule(const bm_plan *plan, const exceptions *found, size_t index, bm_text *rule) {
    const bm_module *module = &plan->source->weights.items[index].module;
    const bm_choice *choice = &plan->choices[index];
    bool whole_stack = module->stacked && module->is_matrix && bm_map_get(&found->mixed_stacks, module->stacked) < 0;
    /* Without ".weight", dropping would take the bias too, and a bare word might be read as a role. */
    bool exact = choice->dropped || !strchr(module->name, '.');
    bm_name name =
        whole_stack ? bm_name_of("%s", module->stacked) : bm_name_of("%s%s", module->name, exact ? module->suffix : "");
    const char *rest = name.text;
    if (module->layer >= 0 &&
        bm_starts_with(rest, bm_name_of("%s%d.", plan->source->layer_prefix, module->layer).text)) {
        bm_selector_escape(rest, strlen(plan->source->layer_prefix), rule);
        bm_text_append(rule, "{}");
        rest = strchr(rest + strlen(plan->source->layer_prefix), '.');
    }
    bm_selector_escape(rest, strlen(rest), rule);
    bm_text_format(rule, "=%s", outcome_of(choice).text);
}

static bool add_exception(const bm_plan *plan, exceptions *found, size_t index, bm_text *rule, bm_error *err) {
    int32_t layer = plan->source->weights.items[index].module.layer;
    bm_text_clear(rule);
    write_rule(plan, found, index, rule);
    if (!bm_text_check(rule, err))
        return false;
    int64_t at = bm_map_get(&found->by_rule, rule->data);
    if (at < 0) {
        at = (int64_t)found->list.count;
        exception *added = BM_PUSH(&found->list, err);
        if (!added || !(added->rule = bm_arena_copy(&found->arena, rule->data, err)) ||
            !bm_map_put(&found->by_rule, added->rule, at, err))
            return false;
    }
    bm_numbers *layers = &found->list.items[at].layers;
    return layer < 0 || (layers->count && layers->items[layers->count - 1] == layer) ||
           bm_numbers_add(layers, layer, err);
}

static void append_exception(const exception *one, bm_text *text, bm_json *rules) {
    const char *gap = one->layers.count ? strstr(one->rule, "{}") : NULL;
    bool several = one->layers.count > 1;
    bm_text_clear(text);
    if (gap) {
        bm_text_format(text, "%.*s%s", (int)(gap - one->rule), one->rule, several ? "{" : "");
        bm_numbers_show(&one->layers, text);
    }
    bm_text_append(text, gap ? gap + (several ? 1 : 2) : one->rule);
    bm_json_append(rules, bm_json_new_string(bm_text_string(text)));
}

bool bm_plan_as_rules(const bm_plan *plan, bm_json *rules, bm_error *err) {
    static const bm_choice KEPT = {0};
    const bm_choice *usual[BM_ROLE_COUNT];
    for (int role = 0; role < BM_ROLE_COUNT; role++) {
        usual[role] = commonest(plan, (bm_role)role);
        if (usual[role] && !(role == BM_ROLE_NORM && same_outcome(usual[role], &KEPT)))
            bm_json_append(
                rules, bm_json_new_string(bm_name_of("%s=%s", BM_ROLE_NAMES[role], outcome_of(usual[role]).text).text));
    }
    exceptions found = {0};
    bm_text text = {0};
    bool ok = find_mixed_stacks(plan, &found.mixed_stacks, err);
    for (size_t i = 0; ok && i < plan->source->weights.count; i++) {
        const bm_module *module = &plan->source->weights.items[i].module;
        const bm_choice *by_role = usual[module->role];
        if (!same_outcome(&plan->choices[i], by_role && (by_role->dropped || follows_role(module)) ? by_role : &KEPT))
            ok = add_exception(plan, &found, i, &text, err);
    }
    for (size_t i = 0; i < found.list.count; i++) {
        if (ok)
            append_exception(&found.list.items[i], &text, rules);
        free(found.list.items[i].layers.items);
    }
    ok = ok && bm_text_check(&text, err);
    bm_text_free(&text);
    free(found.list.items);
    bm_map_free(&found.by_rule);
    bm_map_free(&found.mixed_stacks);
    bm_arena_free(&found.arena);
    return ok;
}
