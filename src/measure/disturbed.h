/* Several disturbed copies of a model, run beside the clean one in one pass. A copy is disturbed by rounding
 * some of its matrices to a few bits as they meet their inputs. */
#pragma once

#include "engine/batch.h"
#include "engine/pass.h"
#include "scheme/grid.h"

typedef struct bm_copies {
    const bm_network *network;
    const bm_machine *machine;
    const bm_batch *text;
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
} bm_copies;

/* Affine, in groups of 64. At 4 bits, it is the grid that sensitivities are given for. */
bm_grid bm_trial_grid(int bits);

/* The reserve of a run. Only the sizes of the text are read. */
int64_t bm_copies_bytes(const bm_copies *copies);

/* Each layer counts as one unit of progress. */
bool bm_copies_run(bm_copies *copies, bm_error *err);
