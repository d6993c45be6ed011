/* The layer loop of tuned rounding. Two streams of the calibration text pass through the model: the original's, and
 * that of the model as rounded so far. Each matrix is rounded when the streams reach it, so that it cancels part of the
 * error between them, and is written at once. docs/reference/rounding.md gives the method. */
#pragma once

#include "measure/calibrate.h"
#include "mill/tuned_tiles.h"

typedef struct bm_tuning_job {
    const bm_network *network;
    const bm_machine *machine;
    const bm_batch *text;
    bm_dtype products; /* BM_F32 or BM_BF16: the operands of the products over all tokens */
    bm_tuned_tiles *tuned_tiles;
    bm_output *output; /* records each finished layer. Those that it has already are read back, not tuned again */
} bm_tuning_job;

typedef struct bm_tuning_cost {
    int64_t reserve;   /* bytes of a workspace */
    int64_t outside;   /* those of them that are not taken from it, so that its idle buffers must leave them room */
    double operations; /* floating-point in F32, or what takes as long */
    double token_operations; /* those of the products over all tokens, beside the rest */
} bm_tuning_cost;

/* From shapes alone: it needs only the text's sizes, and no output. */
bm_tuning_cost bm_tuning_cost_of(const bm_tuning_job *job);

/* The gatherer, unless NULL, watches the original's stream and is finished. */
bool bm_tune(const bm_tuning_job *job, bm_gatherer *gatherer, bm_error *err);
