/* From a job's options to what a plan is asked for. */
#pragma once

#include "jobs/job.h"
#include "plan/plan.h"

/* A source and its plan. Zero-initialise; release with bm_planning_free, also after a failure. */
typedef struct bm_planning {
    bm_plan_options plan_options;
    bm_source *source; /* the groundwork's */
    bm_plan *plan;

    /* After bm_planning_rehearse. */
    int64_t rehearsed_bytes; /* of the weight files */
    bool has_main_width;     /* most of what is quantized has the bits of the main scheme */
} bm_planning;

/* Reads the options and any recipe, and then opens the model, so that a slip in the former is reported at once. */
bool bm_planning_open(bm_planning *planning, const bm_call *call, bm_error *err);
/* The same for `convert`, which takes its schemes from the model. */
bool bm_planning_open_conversion(bm_planning *planning, const bm_call *call, bm_error *err);

/* A plan by rule, made in silence and dropped: it costs a moment, and finds a refusal before any long pass. */
bool bm_planning_rehearse(bm_planning *planning, const bm_call *call, bm_error *err);

/* The first step of bm_planning_plan: all that comes before any pass. */
bool bm_planning_prepare(bm_planning *planning, const bm_call *call, bm_error *err);

bool bm_planning_plan(bm_planning *planning, bm_call *call, bm_error *err);
void bm_planning_free(bm_planning *planning);
