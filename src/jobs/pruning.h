/* --keep-experts, or a saved plan's, on the groundwork's source. It takes two steps, so that a plan that would be
 * refused is so before the pass that ranks the experts. */
#pragma once

#include "jobs/job.h"
#include "plan/options.h"

/* Prunes to the experts that a saved plan lists, or else to stand-ins. It does nothing the second time. */
bool bm_pruning_begin(const bm_call *call, bm_plan_options *plan_options, bm_error *err);

/* Whether stand-ins have yet to give way. They stay in a mere plan that has no data. */
bool bm_pruning_is_pending(const bm_call *call);

/* Puts the most salient experts in their place. */
bool bm_pruning_finish(bm_call *call, const bm_plan_options *plan_options, bm_error *err);

/* In place of that, takes another rank's choice: `kept` is as in bm_pruning. */
bool bm_pruning_adopt(const bm_call *call, const int32_t *kept, bm_error *err);
