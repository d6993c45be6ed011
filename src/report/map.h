/* The map of bits by layer and role, for a terminal. */
#pragma once

#include "plan/plan.h"

/* Puts "layer_bits" in the result, unless every layer has the same schemes. */
bool bm_report_map(const bm_plan *plan, bm_json *result, bm_error *err);

/* Shows nothing for a result without it. */
void bm_show_map(const bm_json *result, bm_text *out);
