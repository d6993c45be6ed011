/* Whether two runs of a job read the same bytes, when each may have its own copy of a local source. Files that are the
 * same ones, untouched, need no reading; any others are compared by a hash of all that the work depends on. */
#pragma once

#include "base/machine.h"
#include "output/journal.h"
#include "plan/plan.h"

/* This machine's copy of the source as it is now, without its `content`. */
bool bm_copy_identify(const bm_store *store, bm_copy *copy, bm_error *err);

/* Reads and hashes every tensor. Never 0. A hub's commit names every byte already, so nothing of it is read. */
bool bm_copy_hash_all(const bm_store *store, const bm_machine *machine, uint64_t *content, bm_error *err);

/* The same for the tensors that one part's rows, and the tensor scales that they share, are made from. */
bool bm_copy_hash_part(const bm_plan *plan, int part, int parts, const bm_machine *machine, uint64_t *content,
                       bm_error *err);
