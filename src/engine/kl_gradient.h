/* Where the backward pass of training starts: the KL divergence from one model's predictions to another's. */
#pragma once

#include "engine/head.h"

/* Opens `gradient` with that of Σ KL(teacher || student) over all tokens, with respect to the student's final states.
 * The readouts' `scores` and `alter` are not used. No token's logits are ever whole in memory. */
bool bm_kl_gradient(const bm_readout *teacher, const bm_readout *student, bm_tape *gradient, bm_error *err);

/* The reserve that it takes. */
int64_t bm_kl_gradient_floats(const bm_network *network, int64_t tokens);
