/* What `plan` and `quantize` say. */
#pragma once

#include "plan/plan.h"

/* Sizes, the table by role, and what becomes of the source's tensors. */
bool bm_report_plan(const bm_plan *plan, bm_json *result, bm_error *err);

/* "modules" and "manifest". */
void bm_report_modules(const bm_plan *plan, bm_json *result);

/* "output", and "load_command" or else "loading", which says why there is none. */
void bm_report_output(const bm_plan *plan, const char *folder, bm_json *result);

void bm_summarise_plan(const bm_json *result, bm_text *out);
void bm_summarise_output(const bm_json *result, bm_text *out);
