/* Digests that tell whether an unfinished output was begun by the same job. */
#pragma once

#include "mill/journal.h"
#include "plan/plan.h"

/* Of everything that decides the output's bytes, but that is the same on every machine. `inputs` are files besides the
 * source that the rounding reads, and `settings` its other options. */
bool bm_digest_job(const bm_plan *plan, const bm_names *inputs, const char *settings, bm_digest *digest, bm_error *err);

/* Of when this machine's copy of the source was last changed. */
bool bm_digest_source(const bm_store *store, bm_digest *digest, bm_error *err);
