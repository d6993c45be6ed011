/* One rung of a ladder: a `quantize` of its own, which an earlier run may have finished. */
#pragma once

#include "jobs/ladder_sizes.h"
#include "jobs/planning.h"
#include "output/ladder_folder.h"

/* Zero-initialise, and do not move it. bm_planning_free of its `planning` follows, whatever happens. */
typedef struct bm_ladder_rung {
    const char *name; /* of its folder */
    bm_options options;
    bm_call call; /* its result is an entry of the ladder's "models" */
    bm_planning planning;
} bm_ladder_rung;

/* Reads its options, and refuses what a plan by rule shows to be impossible. Nothing is written. */
bool bm_ladder_rung_open(bm_ladder_rung *rung, const bm_call *ladder, const bm_rung_size *size,
                         bm_ladder_folder *folder, bm_error *err);

/* Plans it, writes it unless it is there already, and checks it. Its result gets "unsound" where that applies. */
bool bm_ladder_rung_make(bm_ladder_rung *rung, bm_ladder_folder *folder, bm_error *err);
