/* The calibration text that a model writes itself, and the copy of it from which a stopped job goes on. */
#pragma once

#include "jobs/job.h"
#include "output/journal.h"
#include "text/corpus.h"

struct bm_network;

/* Zero-initialised means that there is none. */
typedef struct bm_own_text {
    bm_digest key; /* of the model and of what was asked of it */
    bm_windows windows;
} bm_own_text;

/* Gives `count` windows, which the caller frees. Unless `kept` is NULL, they may be those that an earlier run left in
 * the output folder, and it gets a copy. */
bool bm_own_text_get(const bm_call *call, const struct bm_network *network, int64_t count, bm_own_text *kept,
                     bm_windows *windows, bm_error *err);

/* Once the output is begun: leaves the groundwork's there, if it has one. */
bool bm_own_text_keep(const bm_call *call, bm_error *err);

/* Whether the model's products are F32, as they are where the CPU has no quicker way. */
bool bm_own_text_is_exact(const bm_call *call);
