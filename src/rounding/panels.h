/* The streaming search itself: a tile's groups, a panel at a time. */
#pragma once

#include "rounding/candidates.h"

/* Gives each group the best of the candidates that `propose` lists, and then each weight its nearest code. `peak` and
 * `weights` are as for bm_round_search. False if a scale would overflow its type. */
bool bm_search_panels(const bm_kernels *kernels, const float *values, float peak, const float *weights,
                      void (*propose)(bm_candidates *), bm_tile *tile);
