/* Gathers the statistics of statistics.h in one pass, writing them as it goes. */
#pragma once

#include "base/machine.h"
#include "engine/questions.h"

enum { BM_FEW_TOKENS = 64 };

/* How the tokens were spread over the routed experts of all layers. */
typedef struct bm_expert_use {
    int64_t experts;
    int64_t idle, starved; /* with no tokens; with some, but fewer than BM_FEW_TOKENS */
    int64_t least, most;
    int32_t least_layer, least_expert;
} bm_expert_use;

/* The memory that it needs. */
int64_t bm_calibrate_bytes(const bm_network *network, const bm_machine *machine, int64_t windows, int64_t length);

/* Writes a new file at `path`, which after a failure is incomplete and the caller's to remove. */
bool bm_calibrate(const bm_network *network, const bm_machine *machine, const bm_questions *questions, const char *path,
                  bm_expert_use *use, bm_error *err);
