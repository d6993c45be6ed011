/* Whether statistics hold what a plan will ask of them. Another program's file may leave any tensor out. */
#pragma once

#include "jobs/job.h"
#include "measure/statistics.h"
#include "plan/plan.h"

/* Settles the static scales, as bm_scales_settle does, and warns of matrices that `weighted` finds no mean squares for
 * in --stats. */
bool bm_check_coverage(const bm_call *call, const bm_plan *plan, const bm_statistics *statistics, bm_error *err);
