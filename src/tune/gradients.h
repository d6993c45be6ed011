/* The backward pass of tuned rounding, which fills the curvature's file from the last layer to the first. */
#pragma once

#include "tune/curvature.h"
#include "tune/job.h"

/* Each layer is recorded in the job's output as one of `layers`. It goes on below those that an earlier run recorded,
 * which takes a forward pass as far as they. */
bool bm_take_gradients(const bm_tuning_job *job, bm_loader *loader, bm_curvature *curvature, bm_error *err);
