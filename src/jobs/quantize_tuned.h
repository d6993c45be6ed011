/* What `quantize` does around the mill for --rounding tuned. */
#pragma once

#include "jobs/forward.h"
#include "jobs/writing.h"
#include "mill/tuned_tiles.h"
#include "tune/effort.h"

/* Zero-initialise; bm_tuned_free follows, whatever happens. The network and the statistics are the groundwork's. */
typedef struct bm_tuned {
    bm_network *network, *teacher;
    const bm_effort *effort;
    bm_dtype products, gradient_products;
    bm_tuned_tiles *tuned_tiles;
    bm_statistics *statistics;
} bm_tuned;

/* Once the groundwork has its text: fails if the effort needs some held out, and there is none. */
bool bm_check_held_out(const bm_call *call, const bm_effort *effort, bm_error *err);

/* Before the output is begun: says what the job will take, fails if it cannot fit, gets the text, and tells `writing`
 * which job this is. */
bool bm_tuned_prepare(bm_tuned *tuned, const bm_call *call, const bm_plan *plan, bm_writing *writing, bm_error *err);

/* Writes every matrix that a forward pass reaches, and tells the mill of them and of the pass's statistics. */
bool bm_tuned_write(bm_tuned *tuned, const bm_call *call, bm_writing *writing, bm_error *err);

/* Reads the finished output back and scores it on the held-out text, into the result's "quality". The output is whole
 * by then, so trouble is only a warning. */
void bm_tuned_score(const bm_tuned *tuned, const bm_call *call);

void bm_tuned_free(bm_tuned *tuned);
