/* A trial runs several disturbed copies of a model beside the clean one, in one pass. A copy is disturbed by rounding
 * some of its matrices to a few bits as they meet their inputs. */
#pragma once

#include "engine/batch.h"
#include "engine/pass.h"

typedef struct bm_trial {
    const bm_network *network;
    const bm_machine *machine;
    const bm_batch *batch;
    bool weighted; /* round by a search under each matrix's inputs, and not plainly */

    int streams;                         /* stream 0 is the clean one */
    const uint8_t *bits;                 /* [streams][source's weights]: affine bits, or 0 to leave a weight as it is */
    int32_t first_layer[BM_MAX_STREAMS]; /* before which a stream is clean, and is not run; not falling. -1: the
                                            embedding */

    /* Either: [streams][layers]. Every stream starts each layer clean, and this is the relative squared error that it
     * leaves. Or, if that is NULL, the streams go on to the head, and `kl` is their mean divergence from the clean one.
     */
    double *layer_errors;
    double kl[BM_MAX_STREAMS];
} bm_trial;

/* The scheme of a disturbance. */
bm_scheme bm_trial_scheme(int bits);

/* Each layer counts as one unit of progress. */
bool bm_trial_run(bm_trial *trial, bm_error *err);
