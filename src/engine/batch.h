/* What a model is asked about windows of text: the next token at each position, or for a diffusion model the tokens
 * behind masks. */
#pragma once

#include "engine/network.h"
#include "text/corpus.h"

typedef struct bm_batch {
    int32_t *ids;       /* [windows][length]: what the model reads */
    int32_t *positions; /* [count]: the places in `ids` whose logits are scored, in order */
    int32_t *targets;   /* [count]: the right answers */
    int64_t windows, length, count;
} bm_batch;

/* A diffusion model has a quarter of its tokens masked, the same ones in every run. */
bool bm_batch_make(bm_batch *batch, const bm_network *network, const bm_windows *windows, bm_error *err);
void bm_batch_free(bm_batch *batch);

/* A diffusion model's mask. Fails if it is not in the vocabulary. */
bool bm_mask_token(const bm_network *network, int32_t *token, bm_error *err);
