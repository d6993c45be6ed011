#include "source/doubts.h"

#include "base/sizes.h"

#include <ctype.h>

enum { MOST_SUGGESTED = 12 }; /* so that a message has room for them */

bool bm_weight_is_doubtful(const bm_weight *weight) {
    const bm_module *module = &weight->module;
    if (module->is_matrix)
        return module->role == BM_ROLE_OTHER;
    bool large = weight->rank >= 2 && weight->shape[weight->rank - 1] >= BM_SMALLEST_GUESSED_SIDE &&
                 weight->shape[weight->rank - 2] >= BM_SMALLEST_GUESSED_SIDE;
    bool may_be_stack = module->role == BM_ROLE_OTHER && module->layer >= 0 && weight->rank == 3;
    return large && !module->block && (module->role == BM_ROLE_EXPERT || module->role == BM_ROLE_MLP || may_be_stack);
}

/* ".mlp.up_proj", of a module in a layer. */
static const char *within_layer(const bm_source *source, const bm_module *module) {
    return strchr(module->name + strlen(source->layer_prefix), '.');
}

static bool are_siblings(const bm_weight *a, const bm_weight *b) {
    int parent = bm_parent_length(a->module.name);
    return b->rank == 3 && bm_weight_is_doubtful(b) && parent == bm_parent_length(b->module.name) &&
           strncmp(a->module.name, b->module.name, (size_t)parent) == 0;
}

/* Of two stacks, the larger by twice is a fused gate and up. Three of one size are told apart by their names. Siblings
 * lie side by side in the source's order. */
static const char *contents_of(const bm_source *source, const bm_weight *stack) {
    static const char *const DOWN[] = {"down", "out", "w2", "fc2", NULL}, *const UP[] = {"up", "w3", NULL};
    const bm_weight *all = source->weights.items;
    int64_t size = bm_module_parameters(&stack->module), at = stack - all;
    int twice = 0, half = 0, same = 0;
    for (int64_t i = bm_max(at - MOST_SUGGESTED, 0); i < bm_min(at + MOST_SUGGESTED, (int64_t)source->weights.count);
         i++) {
        int64_t other = are_siblings(stack, &all[i]) ? bm_module_parameters(&all[i].module) : 0;
        twice += other == 2 * size;
        half += 2 * other == size;
        same += other == size;
    }
    const char *leaf = bm_after_last(stack->module.name, '.');
    if (same == 1 && twice + half == 1)
        return twice ? "down" : "gate-up";
    if (same != BM_PROJECTION_COUNT)
        return NULL;
    return bm_contains_any(leaf, DOWN) ? "down" : bm_contains_any(leaf, UP) ? "up" : "gate";
}

static void suggest_stack(const bm_source *source, const bm_weight *stack, bm_json *stacks, bool *assumes_halves) {
    const char *holds = contents_of(source, stack), *name = within_layer(source, &stack->module);
    bm_name tensor = bm_name_of("*%s%s", name, stack->module.suffix);
    for (size_t i = 0; holds && i < bm_json_count(stacks); i++)
        holds = bm_equal(bm_json_get_string(bm_json_at(stacks, i), "tensor"), tensor.text) ? NULL : holds;
    if (!holds || bm_json_count(stacks) == MOST_SUGGESTED)
        return;
    bm_json *rule = bm_json_append(stacks, bm_json_new_object());
    bm_name parent = bm_name_of("*%.*s", bm_parent_length(name), name);
    bm_json_put_string(rule, "tensor", tensor.text);
    bm_json_put_string(rule, "holds", holds);
    if (!bm_ends_with(parent.text, ".experts"))
        bm_json_put_string(rule, "block", bm_name_of("%s.experts", parent.text).text);
    bm_json_put_boolean(rule, "published", true);
    *assumes_halves |= bm_equal(holds, "gate-up");
}

/* Adds the module to `choices`, the inside of an expression's group. */
static void add_choice(const char *name, bm_text *choices, int *count) {
    bm_text choice = {0};
    for (const char *at = name; *at; at++)
        bm_text_format(&choice, ispunct((unsigned char)*at) && *at != '_' ? "\\%c" : "%c", *at);
    bm_text_append(&choice, "|");
    if (*count < MOST_SUGGESTED && !strstr(bm_text_string(choices), bm_text_string(&choice))) {
        bm_text_append(choices, bm_text_string(&choice));
        ++*count;
    }
    choices->failed |= choice.failed;
    bm_text_free(&choice);
}

static void put_matrices(const bm_source *source, const bm_text *choices, bm_json *file) {
    bm_name group = bm_name_of("(%.*s)", (int)choices->length - 1, bm_text_string(choices));
    if (source->turned) {
        bm_json_put_string(file, "transposed", bm_name_of("%s\\.weight$", group.text).text);
        return;
    }
    bm_json *rule = bm_json_append(bm_json_put(file, "roles", bm_json_new_array()), bm_json_new_object());
    bm_json_put_string(rule, "role", BM_ROLE_NAMES[BM_ROLE_MLP]);
    bm_json_put_string(rule, "match", bm_name_of("%s$", group.text).text);
}

bool bm_suggest_family(const bm_source *source, bm_text *out, bool *assumes_halves, bm_error *err) {
    bm_json *file = bm_json_new_object(), *stacks = bm_json_new_array();
    bm_text choices = {0};
    int matrices = 0;
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++) {
        if (weight->module.layer < 0 || !bm_weight_is_doubtful(weight))
            continue;
        if (weight->module.is_matrix)
            add_choice(within_layer(source, &weight->module), &choices, &matrices);
        else if (weight->rank == 3)
            suggest_stack(source, weight, stacks, assumes_halves);
    }
    bm_json_put_integer(file, "bitmill_family", 1);
    bm_json_put_string(file, "name", "mine");
    bm_json_put_boolean(file, "partial", true);
    if (matrices)
        put_matrices(source, &choices, file);
    if (bm_json_count(stacks))
        bm_json_put_copy(file, "stacks", stacks);
    bool ok = bm_text_check(&choices, err) && bm_json_check(stacks, err) &&
              (!(matrices || bm_json_count(stacks)) || bm_json_write(file, (bm_json_style){0}, out, err));
    bm_text_free(&choices);
    bm_json_free(stacks);
    bm_json_free(file);
    return ok;
}
