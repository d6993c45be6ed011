/* From a pass's final states to logits, a slice of the vocabulary at a time. */
#pragma once

#include "engine/loader.h"
#include "engine/tape.h"

/* Writes all logits, [states.rows][vocabulary]. For a few tokens. */
bool bm_head_logits(bm_loader *loader, const bm_tape *states, float *logits, bm_error *err);

/* What one model made of one token. */
typedef struct bm_token_score {
    double loss;  /* -log p(target) */
    double kl;    /* KL(first model || this one), in nats; 0 for the first */
    int32_t best; /* its likeliest token */
    float top;    /* that token's logit */
    double sum;   /* of exp(logit - top) over the vocabulary */
} bm_token_score;

/* A model's final states and the loader of its head. Streams of one pass may share a loader. */
typedef struct bm_readout {
    bm_loader *loader;
    const bm_tape *states;
    bm_token_score *scores; /* [states.rows], to be filled */
    /* Unless NULL, may change each slice of the head before this readout uses it. Its loader then keeps nothing. */
    bool (*alter)(void *context, const bm_operand *slice, float *values, bm_error *err);
    void *context;
} bm_readout;

enum { BM_MAX_READOUTS = BM_SWEEP_TAPES };

/* The models have one vocabulary and one width. No token's logits are ever whole in memory, and each head is read once.
 * Each slice counts as one unit of progress. */
bool bm_head_score(const bm_readout *readouts, int count, const int32_t *targets, bm_error *err);

/* The reserve that either function takes. */
int64_t bm_head_bytes(const bm_network *network, const bm_machine *machine, int64_t rows, int readouts);

/* Adds the bias and applies the cap to scaled products with the head's rows from `first`. */
void bm_finish_logits(const bm_loader *loader, bm_view logits, int64_t first);
