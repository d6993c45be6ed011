/* The rules of byte-pair encoding, and their application in O(n log n). */
#pragma once

#include "text/vocabulary.h"

struct bm_merge {
    int32_t left, right, merged;
};

/* Zero-initialise. */
typedef struct bm_merges {
    BM_LIST(struct bm_merge) rules; /* by rank */
    int32_t *slots;                 /* a hash table of ranks + 1, by pair */
    size_t slot_count;
    bool by_token; /* a rule's turn is the id of the token that it makes, which other rules may make too */

    /* Scratch for one word. */
    struct bm_link *links;
    uint64_t *queue; /* a heap of turn << 32 | position */
    size_t capacity, queued;
} bm_merges;

/* Rules come in order of rank. bm_merges_index follows the last. */
bool bm_merges_add(bm_merges *merges, int32_t left, int32_t right, int32_t merged, bm_error *err);
bool bm_merges_index(bm_merges *merges, bm_error *err);

/* Merges the tokens from `start` on, in place: the lowest rank first, and among equals the leftmost. */
bool bm_merges_apply(bm_merges *merges, bm_tokens *tokens, size_t start, bm_error *err);

void bm_merges_free(bm_merges *merges);
