/* Finds, among many patterns, the few that a name can match, in time that does not grow with their number.
 *
 * A pattern is known by its runs: the stretches of literal text that any match must hold, such as ".layers.3." and
 * ".up_proj" of the glob "*.layers.3.*.up_proj". All runs share one trie, and each pattern hangs on its rarest run. A
 * name is walked through the trie from each of its positions, and a pattern passes if all its runs were met. One with
 * no runs always passes. The caller does the real matching.
 *
 * Zero-initialise. It serves one thread at a time. */
#pragma once

#include "base/memory.h"

typedef struct bm_sieve {
    /* Indices are stored plus one, so that 0 is none. */
    BM_LIST(struct bm_sieve_node) nodes;
    BM_LIST(struct bm_sieve_entry) entries;
    BM_LIST(int32_t) runs; /* nodes: the runs of each entry, one entry after another */
    int32_t roots[256];    /* by a run's first byte */
    int32_t always;        /* the first entry that has no runs */
    uint64_t walks;
    bm_arena labels;
} bm_sieve;

/* Each adds the pattern that the caller knows as `id`, and copies what it needs. */
bool bm_sieve_add_text(bm_sieve *sieve, const char *text, size_t id, bm_error *err);
bool bm_sieve_add_glob(bm_sieve *sieve, const char *glob, size_t id, bm_error *err); /* as for bm_glob_match */
bool bm_sieve_add_regex(bm_sieve *sieve, const char *regex, size_t id, bm_error *err);

/* Calls `visit` for every pattern that can match `name` or a part of it: in no set order, and a regular expression
 * perhaps once for each of its alternatives. */
void bm_sieve_sift(bm_sieve *sieve, const char *name, void (*visit)(size_t id, void *context), void *context);

void bm_sieve_free(bm_sieve *sieve);
