/* How much harm a scheme does, before any weight has been seen. */
#pragma once

#include "scheme/scheme.h"

/* The KL divergence that rounding a matrix to this scheme causes, over what affine4-g64 would cause. 0 if it is not
 * quantized. docs/reference/allocators.md gives the model. */
double bm_scheme_noise(bm_scheme scheme);
