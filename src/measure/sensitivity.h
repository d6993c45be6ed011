/* How much each matrix's rounding moves a model's output, from three passes however many matrices it has.
 *
 * The first finds the error that each matrix alone leaves at the end of its layer. The second rounds the attention, or
 * the feed-forward part, of a band of layers at a time, and finds the KL divergence that this causes; that is shared
 * among the band's matrices by their errors. The third checks the sum of those shares against random mixed plans. */
#pragma once

#include "base/machine.h"
#include "engine/batch.h"

enum { BM_CHECKED_PLANS = 6 };

typedef struct bm_prediction_check {
    double predicted[BM_CHECKED_PLANS], measured[BM_CHECKED_PLANS];
    double rank_correlation; /* Spearman's */
} bm_prediction_check;

/* Fills `sensitivity`, one for each of the source's weights: the KL that affine4-g64 causes there, or -1 if the pass
 * does not tell. The experts of a stack share its figure equally. `weighted` says that the rounding will be calibrated.
 */
bool bm_measure_sensitivity(const bm_network *network, const bm_machine *machine, const bm_batch *batch, bool weighted,
                            double *sensitivity, bm_prediction_check *check, bm_error *err);
