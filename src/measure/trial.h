/* A trial holds predicted damage against the real KL of a few random plans, whose models run beside the clean one in
 * one pass. Each matrix is rounded plainly as it meets its inputs. */
#pragma once

#include "measure/disturbed.h"

enum { BM_CHECKED_PLANS = 6 };

typedef struct bm_prediction_check {
    double predicted[BM_CHECKED_PLANS], measured[BM_CHECKED_PLANS];
    double rank_correlation; /* Spearman's */
} bm_prediction_check;

/* The sizes of the part of this text that a trial reads, and its reserve. Only the text's sizes are read. */
bm_batch bm_trial_sizes(const bm_batch *text);
int64_t bm_trial_bytes(const bm_network *network, const bm_machine *machine, const bm_batch *text);

/* `sensitivity` is for plain rounding, by weight; those with a negative one are left as they are. */
bool bm_check_prediction(const bm_network *network, const bm_machine *machine, const bm_batch *text,
                         const double *sensitivity, bm_prediction_check *check, bm_error *err);
