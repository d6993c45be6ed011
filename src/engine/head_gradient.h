/* Where a backward pass starts. Each token that is asked about gets a label, drawn from the model's own distribution,
 * and the loss is the sum of their cross-entropies. The mean of g gᵀ over such gradients g is the curvature of the KL
 * from this model. */
#pragma once

#include "engine/batch.h"
#include "engine/loader.h"
#include "engine/tape.h"

/* Opens `gradient` with that of the loss with respect to the final `states`, which may be moved to the device.
 * They are the text's tokens from `first` on. `labels`, [states.rows], gets -1 for tokens that are not asked about.
 * Labels depend on the logits and the token's place alone. No token's logits are ever whole in memory, and each slice
 * of the head counts as one unit of progress.
 */
bool bm_head_gradient(bm_loader *loader, bm_tape *states, const bm_batch *text, int64_t first, int32_t *labels,
                      bm_tape *gradient, bm_error *err);

/* The reserve that it takes. */
int64_t bm_head_gradient_floats(const bm_network *network, int64_t tokens);
