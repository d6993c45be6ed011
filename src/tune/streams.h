/* Tuned rounding's two streams, kept in the output folder after each layer, so that a killed run goes on without
 * running the finished layers again. What else those layers left in memory goes with them: the statistics so far, and
 * which tiles are in the output. Two slots take turns, so a kill leaves the older whole. */
#pragma once

#include "measure/calibrate.h"
#include "output/stash.h"
#include "tune/job.h"

/* Zero-initialised means closed. */
typedef struct bm_streams {
    const bm_tuning_job *job;
    bm_gatherer *gatherer; /* or NULL */
    bm_stash stash;
    char *notes; /* the experts' use, and the tiles' marks */
    int64_t note_bytes;
} bm_streams;

/* The size of the file, but for the statistics. From shapes alone. */
int64_t bm_streams_bytes(const bm_tuning_job *job);

/* On a disk without room for them and `beside` more bytes, nothing is kept. bm_streams_close follows. */
bool bm_streams_open(bm_streams *streams, const bm_tuning_job *job, bm_gatherer *gatherer, int64_t beside,
                     bm_error *err);

/* For a pass that is not begun, when the journal has `rounded` layers. Brings it to the latest stage that was kept, or
 * leaves it at 0. */
bool bm_streams_restore(bm_streams *streams, bm_pass *pass, int64_t rounded, bm_error *err);

/* Once the journal has the layer that the pass has just run. */
bool bm_streams_keep(bm_streams *streams, const bm_pass *pass, bm_error *err);

void bm_streams_close(bm_streams *streams);
