/* A tied head is rounded first, as the embedding, and no matrix comes after it to cancel its errors. But few tokens
 * make up most text, so much of those errors can be undone by a linear map of the head's inputs. The last layer
 * therefore aims at r + r S, where r is the original's residual stream and S the *shift*. */
#pragma once

#include "tune/job.h"

/* It takes a tuned, tied head that only an RMS norm parts from a dense last layer, and an effort that bears all damage.
 */
bool bm_job_shifts(const bm_tuning_job *job);

/* Whether what the step adds goes straight into the residual stream as it leaves the stage. */
bool bm_step_closes_stage(const bm_stage *stage, const bm_step *step);

/* Fills `shift`, [hidden][hidden] in the host's memory, once the embedding is written. `loader` is the original's. */
bool bm_find_head_shift(const bm_tuning_job *job, bm_loader *loader, float *shift, bm_error *err);
