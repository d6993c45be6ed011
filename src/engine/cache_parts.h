/* What a model's layers hold on to from one token to the next, in floats and whatever the runtime. */
#pragma once

#include "source/source.h"

typedef enum bm_cache_kind {
    BM_CACHE_KEYS,    /* for each token: keys and values */
    BM_CACHE_LATENTS, /* for each token: the vector from which latent attention makes those */
    BM_CACHE_ENTRIES, /* for each `pool` tokens: an indexer's key, or a compressed key and value */
    BM_CACHE_INPUTS,  /* of one size for any text: a convolution's last inputs, or those of an unfinished pool */
    BM_CACHE_STATE,   /* of one size for any text: that of linear attention or a state-space model */
    BM_CACHE_KINDS
} bm_cache_kind;

/* Tensor parallelism shares `heads` out among GPUs, and gives each at least one. */
typedef struct bm_heads {
    int64_t heads, width;
} bm_heads;

typedef struct bm_cache_part {
    bm_cache_kind kind;
    bm_heads size;
    int64_t window;    /* if not 0, only so many of the last tokens are ever looked at */
    int64_t pool;      /* of entries, where 0 means 1; and of the inputs of an unfinished one */
    bm_heads expanded; /* of latents: the keys and values that they stand for */
    int32_t layer;     /* set by bm_hold */
} bm_cache_part;

typedef BM_LIST(bm_cache_part) bm_cache_parts;

/* Appends them in the order of the layers, from the family's description and the headers. Where there is no
 * description, or the config cannot be followed, it appends none and `*skipped` gets the reason; that is otherwise left
 * empty. Fails only for a mistake in a family file, or for want of memory. */
bool bm_list_cache_parts(const bm_source *source, bm_cache_parts *cache_parts, bm_name *skipped, bm_error *err);
