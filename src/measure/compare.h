/* Scores models on one text, side by side: the first is the source that the others are held against. Each runs as
 * runtimes would serve it (simulation.h). */
#pragma once

#include "base/machine.h"
#include "engine/batch.h"
#include "engine/tape.h"

/* All but the perplexity are 0 for the source. */
typedef struct bm_quality {
    double perplexity;
    double kl, kl_standard_error, kl_median, kl_p99; /* nats a token */
    double top1;                                     /* the share of tokens whose likeliest is the source's */
    double *layer_errors;   /* [layers]: the residual stream's relative error after each, as an RMS over tokens */
    int64_t *expert_tokens; /* [layers][experts]: the tokens routed to each, for the source too */
} bm_quality;

enum { BM_MAX_COMPARED = 32 };

/* The mean over tokens of |other - clean|² / |clean|², for the residual in two states between layers. */
bool bm_relative_squared_error(const bm_network *network, const bm_tape *clean, const bm_tape *other, double *error,
                               bm_error *err);

/* The memory that comparing `count` models like this one needs. */
int64_t bm_compare_bytes(const bm_network *network, const bm_machine *machine, int64_t windows, int64_t length,
                         int count);

/* Fills `count` qualities, whose arrays live in `arena`. `spilled`, unless NULL, gains the bytes put on disk. */
bool bm_compare(const bm_machine *machine, bm_network *const *networks, int count, const bm_batch *batch,
                bm_quality *qualities, bm_arena *arena, int64_t *spilled, bm_error *err);
