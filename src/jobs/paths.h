/* Keeping what a command writes off what it reads. */
#pragma once

#include "jobs/job.h"

/* Before a command runs: fills the call's `inputs` if it writes anything, and fails if one of the single files that it
 * writes is an input, through any link, or is another of its outputs. A folder's files are held to them in
 * output/older.h. */
bool bm_call_check_paths(bm_call *call, bm_arena *arena, bm_error *err);

/* Fails if the path, which may be yet to come, lies in the source or is a file that the source links to. */
bool bm_call_check_outside(const bm_store *source, const char *path, bm_error *err);

/* Refuses a path that is to be written, if the call also reads it. */
bool bm_call_check_no_input(const bm_call *call, const char *path, bm_error *err);
