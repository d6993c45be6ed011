/* OptiQ's static allocator, as a row of BM_ALLOCATORS. */
#pragma once

#include "plan/plan.h"

bool bm_optiq_vet(const bm_plan_options *options, bm_error *err);
bool bm_optiq_allocate(bm_plan *plan, bm_observer *observer, bm_error *err);
