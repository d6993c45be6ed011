/* Smoothing, for matrices whose inputs a runtime rounds to INT8 under one scale a token. A few large channels would
 * take all of that range. So each channel is divided by a power of two, which goes into the norm or the up projection
 * that makes it, and the matrices' columns are multiplied by it. That changes nothing in the original's arithmetic, so
 * both streams of tuned rounding are smoothed as they get there. */
#pragma once

#include "tune/job.h"

/* The caller fills the first part and zeroes the rest. bm_smoother_end follows. */
typedef struct bm_smoother {
    const bm_tuning_job *job;
    bm_loader *loader;

    const bm_stage *stage;
    float **factors; /* by the id of a value of that stage: [width], or NULL */
} bm_smoother;

/* Whether the job may smooth anything. */
bool bm_job_smooths(const bm_tuning_job *job);

/* Whether it smooths this step's output. */
bool bm_step_is_smoothed(const bm_tuning_job *job, const bm_stage *stage, const bm_step *step);

/* After each step, with both streams' outputs. When `replaying`, the output folder has been smoothed already. */
bool bm_smooth_output(bm_smoother *smoother, const bm_stage *stage, const bm_step *step, const bm_tape *out,
                      bool replaying, bm_error *err);

/* For the source's values of each matrix of the stage. */
void bm_smooth_matrix(const bm_smoother *smoother, const bm_stage *stage, const bm_product *product, float *values);

void bm_smoother_end(bm_smoother *smoother);
