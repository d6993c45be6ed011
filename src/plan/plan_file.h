/* A plan saved as a short recipe that a person can read and edit. docs/recipes.md describes the file. */
#pragma once

#include "plan/plan.h"

bool bm_is_plan_file(const bm_json *json);

/* Fills fresh options. `path` is for messages. */
bool bm_plan_file_read(const bm_json *json, const char *path, bm_plan_options *options, bm_error *err);
bool bm_plan_file_write(const bm_plan *plan, const char *path, bm_error *err);

/* rules.c: appends to the array the few "SELECTOR=SCHEME" that give every weight its wish again. */
bool bm_plan_as_rules(const bm_plan *plan, bm_json *rules, bm_error *err);
