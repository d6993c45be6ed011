/* What a plan's output takes of a runtime's memory, as JSON and as text. */
#pragma once

#include "plan/plan.h"

void bm_report_footprint(const bm_plan *plan, bm_json *result);
void bm_show_footprint(const bm_json *result, bm_text *out);
