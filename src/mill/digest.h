/* Digests that tell whether an unfinished output was begun by the same job. */
#pragma once

#include "mill/journal.h"
#include "plan/plan.h"

/* Of everything that decides the output's bytes, but that is the same on every machine. `inputs` are files besides the
 * source that the rounding reads, and `settings` its other options. */
bool bm_digest_job(const bm_plan *plan, const bm_names *inputs, const char *settings, bm_digest *digest, bm_error *err);

/* This machine's copy of the source, as it is now. */
bool bm_digest_copy(const bm_store *store, bm_copy *copy, bm_error *err);

/* Of a job that runs this model on these bytes in such windows, and is the same on every machine likewise. */
bool bm_digest_pass(const bm_store *store, const void *input, size_t bytes, int64_t window, bm_digest *digest,
                    bm_error *err);
