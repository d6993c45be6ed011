/* A model's tensors as maps and cards list them: each on its own, but for the routed experts of one block, projection
 * and scheme, which are one group. 36,000 matrices make about a thousand groups. */
#pragma once

#include "plan/plan.h"

typedef struct bm_group {
    const bm_module *module; /* its first */
    const char *name;        /* "model.layers.3.mlp.experts.*.up_proj" */
    const char *kind;        /* what groups of different layers have in common: "mlp.experts.*.up_proj" */
    int32_t layer;           /* -1 outside the language model's layers */
    bm_scheme scheme;        /* as stored */
    bool dropped;
    const char *reason; /* for its first's scheme; NULL without a plan */
    int64_t count, parameters, bytes;
} bm_group;

/* Zero-initialise, and free whatever happens. It borrows from the source and the plan. */
typedef struct bm_groups {
    const bm_source *source;
    BM_LIST(bm_group) list; /* in the order of the model's definition */
    int32_t *of_weight;     /* for each of the source's weights, its place in the list */
    bm_arena arena;
} bm_groups;

/* The plan's source as it will be stored. */
bool bm_groups_of_plan(bm_groups *groups, const bm_plan *plan, bm_error *err);

/* A checkpoint as it is stored. */
bool bm_groups_of_source(bm_groups *groups, const bm_source *source, bm_error *err);
void bm_groups_free(bm_groups *groups);

static inline const bm_group *bm_groups_end(const bm_groups *groups) {
    return groups->list.items + groups->list.count;
}

static inline bool bm_group_is_in_map(const bm_group *group) {
    return group->module->is_matrix && group->layer >= 0 && !group->dropped;
}
