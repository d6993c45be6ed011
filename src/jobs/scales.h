/* Static scales: those of quantized activations and of an FP8 KV cache, which are made from peaks seen on text. A job
 * calibrates them, or is refused through bm_unsound. Only a job that goes on all the same writes 1.0. */
#pragma once

#include "jobs/job.h"
#include "measure/statistics.h"
#include "plan/plan.h"

/* Before any weight is read, refuses the scales that the job will have no peaks for. `has_peaks` says whether it has
 * scales that --stats or a forward pass can serve. For `plan`, `quantize` and `convert` alike. */
bool bm_scales_foresee(const bm_call *call, const bm_plan *plan, bool *has_peaks, bm_error *err);

/* Refuses the scales that the statistics (which may be NULL) have no peak for, unless bm_scales_foresee did, and puts
 * in the call's result where all scales come from. */
bool bm_scales_settle(const bm_call *call, const bm_plan *plan, const bm_statistics *statistics, bm_error *err);
