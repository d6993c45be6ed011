/* The last step of a command that writes a checkpoint: check it, or mark it as unsound. */
#pragma once

#include "jobs/job.h"

/* Before the work: refuses as unsound an output of this many tensors that could not be checked within the cap. */
bool bm_closing_foresee(const bm_call *call, size_t tensors, bm_error *err);

/* If this run completed the output, runs the header checks of `bitmill check` on it, and gives the result its
 * "checked". An unsound output loses its load command, in the result and in its card. Free the plan first. */
bool bm_closing_run(const bm_call *call, bm_error *err);

/* Removes the config of a completed output whose job fails, so that nothing loads it. Gives false. */
bool bm_closing_withdraw(const bm_call *call);

/* bm_closing_run for an output that an earlier run has closed, perhaps for another runtime. A failure leaves it whole.
 * Its card has `marked` of the observer's reasons already. */
bool bm_closing_recheck(const bm_call *call, size_t marked, bm_error *err);
