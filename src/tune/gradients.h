/* The backward pass of tuned rounding, which fills the curvature's file from the last layer to the first. */
#pragma once

#include "tune/curvature.h"
#include "tune/job.h"

/* Opens the file for a curvature that is laid out, and fills it below the layers that any earlier run with the same
 * text and layout has recorded there. Going on takes a forward pass as far as those. */
bool bm_take_gradients(const bm_tuning_job *job, bm_loader *loader, bm_curvature *curvature, bm_error *err);
