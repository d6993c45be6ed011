/* The measured allocator's figures: from --measurements if that file exists, and otherwise from the model and its text.
 */
#pragma once

#include "jobs/job.h"
#include "plan/options.h"

/* Sets the plan options' sensitivities, saves them if asked, and adds "measurements" to the call's result. */
bool bm_call_measure(const bm_call *call, bm_plan_options *plan_options, bm_error *err);
