/* Tuned rounding under `--part auto`, where a launcher has started several ranks. The leader runs the command as a lone
 * process would. A follower opens the model, makes the same plan, and helps with the passes that it is called to. */
#pragma once

#include "jobs/job.h"
#include "tune/job.h"

/* Gives the call's machine `team`, if it is such a job. bm_call_leave_ranks then follows, whatever happens, and gives
 * whether every rank has succeeded. */
bool bm_call_join_ranks(bm_call *call, bm_team *team, bm_error *err);
bool bm_call_leave_ranks(bm_call *call, bool ok, bm_error *err);

/* A follower's whole command. */
bool bm_call_follow(bm_call *call, bm_error *err);

/* For the leader: before bm_take_gradients with a `team`, and before bm_tune, where with no team it does nothing. */
bool bm_call_to_gradients(const bm_call *call, const bm_gradient_job *job, bm_error *err);
bool bm_call_to_tuning(const bm_call *call, const bm_tuning_job *job, bool gathers, bm_error *err);
