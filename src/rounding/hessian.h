/* The inside of a tuner, for tuner.c, which makes one, and tuned.c, which rounds with it. */
#pragma once

#include "rounding/band.h"
#include "rounding/gptq.h"

struct bm_tuner {
    bm_device device; /* borrowed */
    bm_tuning tuning;
    int64_t cols, block_count;
    bm_column_block *blocks; /* in the host's memory, unlike the rest */
    bm_factors factors;
    float *canceller; /* [cols][cols]: the Cholesky factor of the Hessian under `cancel_damping`, or NULL */
};

static inline bm_view bm_tuner_view(const bm_tuner *tuner, const float *square) {
    return bm_view_of(square, tuner->cols, tuner->cols);
}

/* The part of a square array where a block meets itself. */
static inline bm_view bm_tuner_corner(const bm_tuner *tuner, const float *square, const bm_column_block *block) {
    return bm_view_part(bm_tuner_view(tuner, square), block->first, block->size, block->first, block->size);
}
