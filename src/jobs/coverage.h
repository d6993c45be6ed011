/* Whether a statistics file holds what a plan will ask of it. Another program's may leave any tensor out. */
#pragma once

#include "engine/statistics.h"
#include "jobs/job.h"
#include "plan/plan.h"

/* Fails if a scale has no peak to come from, and warns of matrices that `weighted` has no mean squares for. With no
 * --stats it does nothing. */
bool bm_check_coverage(const bm_call *call, const bm_plan *plan, const bm_statistics *statistics, bm_error *err);
