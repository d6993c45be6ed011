/* Sensitivities as the first edition measured them, by disturbed copies of the model. An unfinished folder holds only a
 * digest of its plan, so one that was begun from these can be finished only by taking them again.
 *
 * One pass finds the error that each matrix, or stack of experts, leaves in its own layer. A second finds the KL of the
 * attention and of the rest in each of a few bands of layers, and shares it out by those errors. */
#pragma once

#include "base/machine.h"
#include "engine/batch.h"

/* `sensitivity` has an item for each of the source's weights, which is negative where there is none. */
bool bm_probe_sensitivity(const bm_network *network, const bm_machine *machine, const bm_batch *text, bool weighted,
                          double *sensitivity, bm_error *err);
