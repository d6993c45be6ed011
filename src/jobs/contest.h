/* Models that are scored side by side, in one pass. */
#pragma once

#include "jobs/forward.h"
#include "measure/compare.h"

/* Zero-initialise; bm_contest_free follows, whatever happens. The first to enter is the source, if there is one. */
typedef struct bm_contest {
    bm_runnable models[BM_MAX_COMPARED];
    bm_network *networks[BM_MAX_COMPARED];
    bm_quality qualities[BM_MAX_COMPARED];
    int count;
    bm_arena arena;
} bm_contest;

bool bm_contest_enter(bm_contest *contest, const bm_call *call, const char *path, const char *adapter, bm_error *err);

/* Enters a model that stays the caller's. */
void bm_contest_lend(bm_contest *contest, bm_network *network);

/* `spilled` is as for bm_compare. */
bool bm_contest_run(bm_contest *contest, const bm_call *call, const bm_batch *batch, int64_t *spilled, bm_error *err);

/* Adds a model's figures to `entry`: with an `index` above 0, those against the source too. */
void bm_contest_describe(const bm_contest *contest, int index, const bm_call *call, const bm_batch *batch,
                         bm_json *entry);

void bm_contest_free(bm_contest *contest);
