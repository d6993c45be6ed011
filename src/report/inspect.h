/* What `inspect` says of a model or a recipe. */
#pragma once

#include "plan/options.h"

bool bm_report_source(const bm_source *source, bm_json *result, bm_error *err);
void bm_report_recipe(const bm_plan_options *recipe, bm_json *result);
void bm_summarise_inspection(const bm_json *result, bm_text *out);
