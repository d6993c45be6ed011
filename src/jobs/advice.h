/* How the same bytes could do better. */
#pragma once

#include "jobs/job.h"
#include "plan/plan.h"

/* For a plan that is rounded without tuning, gives the result "better_with": the options to add. */
void bm_advise(const bm_call *call, const bm_plan *plan);
