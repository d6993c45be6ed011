/* Measured sensitivities in a file, so that another target costs seconds. See docs/reference/allocators.md. */
#pragma once

#include "measure/trial.h"
#include "plan/plan.h"

typedef struct bm_measurements {
    double *sensitivity; /* the caller's: one for each of the source's weights; negative where there is none */
    bm_method method;    /* that they are for: BM_NEAREST, BM_WEIGHTED or BM_TUNED */
    int64_t tokens;
    bm_prediction_check check;
} bm_measurements;

/* Refuses a file that was measured on another model. */
bool bm_measurements_read(bm_measurements *measurements, const bm_source *source, const char *path, bm_error *err);
bool bm_measurements_write(const bm_measurements *measurements, const bm_source *source, const char *path,
                           bm_error *err);

/* Adds what the file and a command's result both say: "tokens", "rounding", "rank_correlation" and "checks". */
void bm_measurements_describe(const bm_measurements *measurements, bm_json *object);
