/* A step's routed experts run in waves, whose size follows from the model alone. The experts of a wave run at once, as
 * far as threads and memory go, and each leaves its results in the wave's tapes. Only then are those added to the sums,
 * in the experts' order. So no result depends on what ran beside what.
 *
 * The ranks of a team are dealt a wave's experts, send each other the results, and each add them all. */
#pragma once

#include "engine/pass.h"
#include "engine/routing.h"

/* Fills `results`, which is [routed][width] for each stream. It calls bm_waves_wait before it touches those or the
 * sums.
 */
typedef bool bm_expert_work(void *context, int32_t expert, int worker, const bm_tape *results, bm_error *err);

/* The caller fills the first part and zeroes the rest. */
typedef struct bm_waves {
    const bm_pass *pass;
    const bm_step *step;
    int streams;

    bm_routes routings[BM_MAX_STREAMS];
    struct bm_running_waves *running;
} bm_waves;

/* The reserve that waves take beside one expert's work. */
int64_t bm_waves_floats(const bm_pass *pass, const bm_step *step, int threads);

/* Reads each stream's routing. bm_waves_close follows, whatever happens. */
bool bm_waves_open(bm_waves *waves, const bm_tape *choices, const bm_tape *shares, bm_error *err);
void bm_waves_close(bm_waves *waves);

/* The most rows that an expert has in a stream. */
int64_t bm_waves_most_rows(const bm_waves *waves);

/* Adds gain · share · result to each token's row of `sums`, which has a tape for each stream. `needs` are those of one
 * expert's `work`, without the hook's. */
bool bm_waves_run(bm_waves *waves, bm_thread_needs needs, bm_expert_work *work, void *context, const bm_tape *sums,
                  bm_error *err);

/* An expert may start before its wave does. This returns once the earlier waves are in the sums, unless one fails. */
bool bm_waves_wait(const bm_waves *waves, int32_t expert, bm_error *err);
