/* Softmax and selection over one vector of activations. */
#pragma once

#include "kernels/kernels.h"

/* Replaces x by its softmax. `sink` is one more logit, which takes its share and is dropped; -INFINITY for none. */
void bm_softmax(const bm_kernels *kernels, float *x, int64_t count, float sink);

/* Writes the places of the `wanted` largest values, best first and the earlier of equals first. Places are floats, as
 * all activations are. `wanted` is at most `count`. */
void bm_choose_largest(const float *x, int64_t count, int64_t wanted, float *places);

/* Turns the gradient with respect to a softmax's output, `shares`, into that with respect to its logits, in place. */
void bm_softmax_backward(const bm_kernels *kernels, const float *shares, float *gradient, int64_t count);
