/* Weights that may be matrices, but whose role or layout neither a family nor their shape tells. */
#pragma once

#include "source/source.h"

/* Anything smaller on either side is a gate or a table, and costs nothing to keep. */
enum { BM_SMALLEST_GUESSED_SIDE = 32 };

bool bm_weight_is_doubtful(const bm_weight *weight);

/* Appends, on one line, a family file that describes the layers' doubtful weights as their shapes suggest. Appends
 * nothing if they suggest none. `*assumes_halves` says that it takes a fused gate and up for two halves. */
bool bm_suggest_family(const bm_source *source, bm_text *out, bool *assumes_halves, bm_error *err);
