/* Gathers from all threads what rounding did to each matrix, and refuses as unsound one that was erased or clipped. */
#pragma once

#include "mill/erasure.h"
#include "plan/plan.h"

typedef struct bm_ruin bm_ruin;

int64_t bm_ruin_bytes(const bm_plan *plan);
bm_ruin *bm_ruin_new(const bm_plan *plan, bm_observer *observer, bm_error *err);
void bm_ruin_free(bm_ruin *ruin);

/* Takes what was seen of more rows of an item's slab. In a job that refuses unsound models, fails as soon as a matrix
 * proves ruined. Any number of threads may call it. */
bool bm_ruin_add(bm_ruin *ruin, const bm_item *item, int64_t slab, const bm_erasure *seen, bm_error *err);

/* Judges all the matrices, those too that this run shares with another part or an earlier run. */
bool bm_ruin_conclude(bm_ruin *ruin, bm_error *err);

/* Whether either of those has found a ruined matrix. */
bool bm_ruin_is_found(const bm_ruin *ruin);
