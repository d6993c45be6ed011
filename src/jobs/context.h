/* --fit and --context: what a plan must know of the model before it can count a runtime's memory. */
#pragma once

#include "jobs/job.h"
#include "plan/options.h"

/* Fills the options' `cache_parts` and, with either option, `context`. It then refuses a model whose cache cannot be
 * counted. */
bool bm_take_context(bm_plan_options *plan_options, const bm_options *options, const bm_source *source,
                     bm_observer *observer, bm_error *err);
