/* --report, for the commands that take it. Without the option, each function does nothing and succeeds. */
#pragma once

#include "jobs/job.h"
#include "measure/compare.h"
#include "report/card.h"

/* Before any work: whether the file may be written, given that `model` is read. */
bool bm_reporting_check(const bm_call *call, const bm_store *model, bm_error *err);

/* ---- plan and quantize ---- */

/* Before quantizing: whether there is memory to read the output back. */
bool bm_reporting_check_memory(const bm_call *call, const bm_plan *plan, bm_error *err);

/* If the plan was `carried_out`, compares the call's output with the source first. */
bool bm_reporting_plan(const bm_call *call, const bm_making *making, bool carried_out, bm_error *err);

/* ---- eval and ladder ---- */

/* A page with no model yet, which the caller frees. Unless NULL, `model` is the one that the command names. */
bm_json *bm_reporting_start(const bm_call *call, const bm_source *model, bm_error *err);

/* Checks the file against every model, and starts `page`, which the caller frees. */
bool bm_reporting_begin(const bm_call *call, bm_json **page, bm_error *err);

/* `source` and `quality` may be NULL. `figures` is the model's entry in the result. */
bool bm_reporting_add(const bm_call *call, bm_json *page, const bm_source *model, const bm_source *source,
                      const bm_quality *quality, const bm_json *figures, bm_error *err);
bool bm_reporting_finish(const bm_call *call, const bm_json *page, bm_error *err);
