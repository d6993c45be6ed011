/* `--effort high`: once every matrix is rounded, the student's scales and norms are trained toward the original model.
 * A *round* is some steps of Adam, and is kept only if it lowers the loss on held-out text. The output changes at the
 * very end, and only if the held-out KL has fallen. docs/reference/rounding.md gives the method. */
#pragma once

#include "tune/job.h"

typedef struct bm_training_result {
    int64_t blocks, rounds;
    double kl_before, kl_after; /* on the held-out text; equal if the output was left as it was */
} bm_training_result;

/* The most rounds, the steps of each, and the windows of a step. Only the sizes of the job's text are read. */
typedef struct bm_training_extent {
    int64_t rounds, steps, step_windows;
} bm_training_extent;
bm_training_extent bm_training_extent_of(const bm_tuning_job *job);

/* Adds to what the job takes. Only the sizes of its texts are read. */
bool bm_add_training_cost(const bm_tuning_job *job, bm_tuning_cost *cost, bm_error *err);

/* After bm_tune. It goes on from the last round that an earlier run recorded. `result` is zero if an earlier run
 * finished the training and its file is gone. */
bool bm_train(const bm_tuning_job *job, bm_training_result *result, bm_error *err);
