/* Which rule decides for each weight, in time that grows with the rules plus the weights. */
#pragma once

#include "plan/plan.h"

/* For each of the source's weights, the index of the last rule that applies to it, or -1. The caller frees it. A rule
 * that applies to none is reported. */
int32_t *bm_plan_match_rules(const bm_plan *plan, bm_observer *observer, bm_error *err);
