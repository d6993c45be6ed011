/* Gathers the statistics of statistics.h in one pass, writing them as it goes. */
#pragma once

#include "engine/batch.h"
#include "engine/pass.h"

enum { BM_FEW_TOKENS = 64 };

/* How the tokens were spread over the routed experts of all layers. */
typedef struct bm_expert_use {
    int64_t experts;
    int64_t idle, starved; /* with no tokens; with some, but fewer than BM_FEW_TOKENS */
    int64_t least, most;
    int32_t least_layer, least_expert;
} bm_expert_use;

void bm_expert_use_add(bm_expert_use *use, int32_t layer, int32_t expert, int64_t tokens);

/* Makes a statistics file of these tensors, all zero, and sets their offsets. */
bool bm_statistics_create(bm_file *file, const char *path, const bm_source *source, bm_tensors *tensors, int64_t tokens,
                          bm_error *err);

/* Writes a new file at `path`, which after a failure is incomplete and the caller's to remove. */
bool bm_calibrate(const bm_network *network, const bm_machine *machine, const bm_batch *batch, const char *path,
                  bm_expert_use *use, bm_error *err);

/* ---- The same beside other work, on stream 0 of the caller's pass ---- */

typedef struct bm_gatherer bm_gatherer;

/* What it adds to the pass's reserve. */
int64_t bm_gatherer_bytes(const bm_network *network, int64_t tokens);

/* Borrows `path` and `use`. */
bm_gatherer *bm_gatherer_new(const bm_network *network, const bm_machine *machine, int64_t tokens, const char *path,
                             bm_expert_use *use, bm_error *err);
bm_hook bm_gatherer_hook(bm_gatherer *g);

/* All that it carries from one layer to the next, which a job that is taken up again may put back. */
const bm_file *bm_gatherer_file(const bm_gatherer *g);
bm_expert_use *bm_gatherer_use(const bm_gatherer *g);

/* Completes the file, from the pass's final states. */
bool bm_gatherer_finish(bm_gatherer *g, const bm_tape *states, bm_error *err);

/* A follower's has no path, and posts its experts' figures for the leader's to receive. */
bool bm_gatherer_receive(const bm_gatherer *gatherer, const bm_letter *letter, const void *data, bm_error *err);
void bm_gatherer_free(bm_gatherer *g);
