/* Digests that tell whether an unfinished output was begun by the same job. */
#pragma once

#include "output/journal.h"
#include "plan/plan.h"

/* Of everything that decides the output's bytes, but that is the same on every machine. `statistics` is the path of
 * the file that the rounding reads, or NULL; `pass` is empty unless it goes by a forward pass; `options` spells
 * those that the plan does not show. */
bool bm_digest_job(const bm_plan *plan, const char *statistics, const bm_digest *pass, const char *options,
                   bm_digest *digest, bm_error *err);

/* Of a pass of this model, as its config describes it, over these bytes in such windows. */
bool bm_digest_pass(const bm_store *store, const void *input, size_t bytes, int64_t window, bm_digest *digest,
                    bm_error *err);

/* Adds to `digest` the output's files that are not weights, but for its card. */
bool bm_digest_documents(const bm_plan *plan, bm_digest *digest, bm_error *err);

/* Of what `digest` stands for, and these bytes. */
bm_digest bm_digest_more(bm_digest digest, const void *data, size_t bytes);
