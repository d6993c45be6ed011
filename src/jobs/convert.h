#pragma once

#include "jobs/job.h"

/* All of `convert` but bm_lone_file_finish. `amendments`, which may be NULL, replace keys of a self-describing source.
 * The arena must last as long as the call's output is used. */
bool bm_convert(bm_call *call, const bm_metadata *amendments, bm_arena *arena, bm_error *err);
