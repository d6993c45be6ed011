/* One checkpoint on its way from a plan to a whole folder. `quantize` takes one through these steps, and `ladder`
 * several, on the same groundwork. */
#pragma once

#include "jobs/quantize_tuned.h"

/* The caller fills `call` and `plan`, and zeroes the rest. bm_rung_free follows, whatever happens. */
typedef struct bm_rung {
    bm_call *call;
    const bm_plan *plan;
    bool tunes, weighs,
        has_peaks; /* what it wants of a forward pass: tuning, or statistics for its rounding or scales */
    bm_tuned tuned;
    bm_writing writing;
} bm_rung;

/* Says what the work will take, refuses what it can, and gets the text. The output is not touched. */
bool bm_rung_prepare(bm_rung *rung, bm_error *err);

/* Makes the folder, or takes it up again. */
bool bm_rung_begin(bm_rung *rung, bm_error *err);

/* Rounds and writes all that is left, and adds to the call's result. */
bool bm_rung_write(bm_rung *rung, bm_error *err);

void bm_rung_free(bm_rung *rung);
