/* `calibrate --part`: each run takes a share of the windows and leaves its statistics in the folder OUTPUT.parts, under
 * a journal like that of a checkpoint. The last to finish merges them. */
#pragma once

#include "jobs/forward.h"

typedef struct bm_calibration_part {
    int part, parts;   /* this run's, from 0, of how many */
    bool complete;     /* this run wrote the output */
    bm_expert_use use; /* over all parts, if so */
} bm_calibration_part;

/* `batch` are those of the whole job. */
bool bm_calibrate_part(const bm_call *call, const bm_network *network, const bm_batch *batch, bm_calibration_part *part,
                       bm_error *err);
