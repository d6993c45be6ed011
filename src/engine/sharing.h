/* A pass whose stages the ranks of a team share. Between stages the leader has every token, so it alone keeps, restores
 * and embeds anything, and a job can go on with another number of ranks. Within a stage, each rank has some of the
 * windows, and takes them through every step but the routed experts. There all ranks get all tokens, and each runs
 * some experts of every wave (waves.h). Any other matrix meets the hook on the leader alone, which is shown all tokens.
 *
 * Each value is computed by one rank, just as a lone process would, so the results have the same bits. */
#pragma once

#include "engine/batch.h"
#include "engine/step.h"

/* For the leader, in place of bm_pass_run_stage, bm_stage_backward and bm_head_gradient. */
bool bm_share_stage(bm_pass *pass, bm_error *err);
bool bm_share_stage_backward(bm_pass *pass, int32_t stage, bm_tape *input, bm_tape *gradient, bm_error *err);
bool bm_share_head_gradient(bm_pass *pass, const bm_batch *text, int32_t *labels, bm_tape *gradient, bm_error *err);

/* A follower does its part of those, with a pass that is like the leader's but not begun, until it is dismissed.
 * With no team, dismissing does nothing. */
bool bm_follow(bm_pass *pass, const bm_batch *text, bm_error *err);
bool bm_dismiss_followers(bm_team *team, bm_error *err);

/* For a pass with a `share`, in place of bm_run_experts and bm_experts_backward. */
bool bm_share_experts(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err);
bm_step_backward bm_share_experts_backward;
