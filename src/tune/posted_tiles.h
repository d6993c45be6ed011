/* The tiles of routed experts that a follower has rounded, on their way into the leader's output. */
#pragma once

#include "tune/job.h"

/* For a tile that bm_tile_at laid out. It also replaces `values` by what the output will hold. */
bool bm_post_tile(const bm_tuning_job *job, const bm_step *step, const bm_operand *matrix, bm_tile *tile, float *values,
                  bm_error *err);

bool bm_receive_tile(const bm_tuning_job *job, const bm_step *step, const bm_letter *letter, void *data, bm_error *err);
