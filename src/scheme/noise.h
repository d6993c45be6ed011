/* How much harm a scheme does, before any weight has been seen. */
#pragma once

#include "scheme/scheme.h"

/* The KL divergence that rounding a matrix to this scheme causes, over what affine4-g64 would cause. 0 if it is not
 * quantized. `tuned` says that both are rounded so. docs/reference/allocators.md gives the model. */
double bm_scheme_noise(bm_scheme scheme, bool tuned);

/* The squared error that a search for scales leaves in typical weights, over their mean square. */
double bm_scheme_searched_error(bm_scheme scheme);
