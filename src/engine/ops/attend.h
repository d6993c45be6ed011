/* What the two forms of attention share. */
#pragma once

#include "engine/ops/ops.h"

#include <math.h>

enum { QUERIES, KEYS, VALUES, SHARED_KEYS, ENTRIES, PICKS };

static inline int64_t bm_first_seen(const bm_attention *a, int64_t position) {
    const int64_t first = a->chunk ? bm_round_down(position, a->chunk) : 0;
    return a->window ? bm_max(position + 1 - a->window, first) : first;
}

void bm_hasten_attention(bm_step *step, int64_t capacity);
