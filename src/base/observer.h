/* The way out for notes, warnings and progress, and the way in for cancellation. Thread-safe; NULL is a deaf one. */
#pragma once

#include "base/json.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct bm_observer {
    bitmill_listener *listener;
    void *user;
    atomic_bool cancelled;
    bool refuses_unsound;      /* the job writes a model, and was not given --allow-unsound */
    pthread_mutex_t lock;      /* serialises the listener, and guards what follows */
    bm_json *notes, *warnings; /* arrays of what was said, for the result */
    bm_json *unsound;          /* those of the warnings that bm_unsound let pass; NULL while there is none */
    const char *stage, *unit;
    int64_t total;
    double reported_at;
    atomic_int_fast64_t done;
} bm_observer;

void bm_observer_init(bm_observer *observer);
void bm_observer_free(bm_observer *observer);

/* A note says what was decided; a warning, that a sound result may not be what the user wants. */
void bm_note(bm_observer *observer, const char *format, ...) BM_PRINTF(2);
void bm_warn(bm_observer *observer, const char *format, ...) BM_PRINTF(2);

/* Reports that the written model would be incomplete, unloadable or ruined. The message gives the cause and what would
 * work. Fails with it if the job refuses such a model; otherwise it is a warning, and the job goes on. */
bool bm_unsound(bm_observer *observer, bm_error *err, bitmill_status status, const char *format, ...) BM_PRINTF(4);

/* Moves what was said into `result`, under "notes", "warnings" and, if there is any, "unsound". */
void bm_observer_collect(bm_observer *observer, bm_json *result);

/* Starts a stage of `total` units. Both strings are static. */
void bm_progress_start(bm_observer *observer, const char *stage, const char *unit, int64_t total);

/* Counts finished work, which may be 0, and fails if the job was cancelled. Cheap enough for every tile. */
bool bm_progress_add(bm_observer *observer, int64_t amount, bm_error *err);

/* Counts repeats of one remark, so that 30,000 tensors get one line that names the first. Zero-initialise. */
typedef struct bm_tally {
    const char *first; /* borrowed */
    int64_t count;
} bm_tally;

static inline void bm_tally_add(bm_tally *tally, const char *name) {
    if (!tally->count++)
        tally->first = name;
}

typedef struct bm_tally_text {
    char text[320];
} bm_tally_text;

/* "model.layers.0.mlp.gate and 53 more". */
bm_tally_text bm_tally_show(const bm_tally *tally);
