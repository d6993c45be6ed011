/* To how many experts a model can be pruned. */
#pragma once

#include "engine/routers.h"
#include "runtime/runtime.h"

/* Every count from `least` to `experts` that `groups` divides. Each group keeps as many as the others. */
typedef struct bm_expert_counts {
    int32_t experts, least, groups;
} bm_expert_counts;

/* Fills both, or fails with the reason why the model cannot be pruned. The caller frees the routers in any case. */
bool bm_find_expert_counts(const bm_source *source, bm_routers *routers, bm_expert_counts *counts, bm_error *err);

/* Fails, naming the nearest that would do, unless `count` is among them. */
bool bm_check_expert_count(const bm_source *source, bm_expert_counts counts, int64_t count, bm_error *err);

/* Whether the family's file lets the runtime, which may be NULL, load a model pruned to `count`. */
bool bm_runtime_takes_count(const bm_source *source, const bm_runtime *runtime, bm_expert_counts counts, int64_t count);

/* The largest count up to `most` that both allow; or 0. */
int32_t bm_largest_expert_count(const bm_source *source, const bm_runtime *runtime, bm_expert_counts counts,
                                int64_t most);
