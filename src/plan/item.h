/* Adding one item to a plan. Private to this folder. */
#pragma once

#include "plan/steps.h"

/* Matrices of one shape, and the tensor that they are to be. */
typedef struct bm_draft {
    bm_name tensor;          /* its name if stored plain, ".weight" included */
    const bm_weight *weight; /* whose choice it follows */
    const bm_matrix *slabs;  /* copied */
    int64_t slab_count;
    int32_t rank;
    int64_t shape[BM_MAX_RANK];
    int32_t expert;   /* whose the first slab is */
    bool interleaved; /* see bm_item, as for the next */
    const int64_t *slab_rows;
} bm_draft;

/* One matrix, or with `stacked` a stack of them; for an expert's bias, a vector or a table. */
bm_draft bm_draft_of(bm_name tensor, const bm_weight *weight, const bm_matrix *slabs, int64_t count, bool stacked);

/* Settles its encoding and action. */
bool bm_plan_add_item(bm_plan *plan, const bm_draft *draft, bm_error *err);

/* experts.c: the items of weights `first` to `end`, which are all those of one block. */
bool bm_plan_add_experts(bm_plan *plan, const bm_weight *first, const bm_weight *end, bm_error *err);

/* A published tensor's name in the output. */
bool bm_plan_rename(const bm_plan *plan, const bm_weight *weight, bm_name *tensor, bm_error *err);
