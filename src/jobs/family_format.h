/* Some families load only in a format of their own, as gpt-oss does in vLLM. */
#pragma once

#include "jobs/options.h"
#include "plan/options.h"

/* Once the source is open: replaces a format that a runtime or a recipe only implied by the family's own, unless the
 * options ask for something that this cannot hold. Fails if the format has no names for the source's tensors. */
bool bm_follow_family_format(bm_plan_options *plan_options, const bm_options *options, const bm_source *source,
                             bm_error *err);
