/* The inside of a tuner, for hessian.c, which makes one, and gptq.c and two_sided.c, which round with it. */
#pragma once

#include "matrix/int16.h"
#include "rounding/band.h"
#include "rounding/gptq.h"

struct bm_tuner {
    bm_device device; /* borrowed */
    bm_tuning tuning;
    int64_t cols, block_count;
    bm_column_block *blocks; /* in the host's memory, unlike the rest */
    bm_factors factors;
    float *canceller; /* [cols][cols]: the Cholesky factor of the Hessian under `cancel_damping`, or NULL */
    bm_int16_square *narrow_hessian, *narrow_feedback; /* copies of those factors, or NULL */
};

/* Whether a tuner has such copies. A small one gains nothing by them. */
bool bm_tuner_narrows(const bm_device *device, bool narrow, int64_t cols, int32_t group);

static inline bm_view bm_tuner_view(const bm_tuner *tuner, const float *square) {
    return bm_view_of(square, tuner->cols, tuner->cols);
}

/* The part of a square array where a block meets itself. */
static inline bm_view bm_tuner_corner(const bm_tuner *tuner, const float *square, const bm_column_block *block) {
    return bm_view_part(bm_tuner_view(tuner, square), block->first, block->size, block->first, block->size);
}

/* Replaces `drift`, whose columns are in the tuner's order, by drift / Hessian under `cancel_damping`. */
bool bm_tuner_divide(const bm_tuner *tuner, const bm_device *device, bm_view drift, bm_error *err);

/* Shrinks the corrections that would move their rows of `values` far, the more the farther. Inputs that are faint on
 * the calibration text, as a dead expert's are, cancel the drift only through weights of any size. */
bool bm_tuner_restrain(const bm_tuner *tuner, const bm_device *device, bm_view corrections, bm_view values,
                       bm_error *err);

/* As bm_round_tuned, for targets that need no correction and whose columns are in the tuner's order. On the CPU, a
 * thread takes `task_rows` at a time, at most BM_TUNER_ROWS. */
bool bm_round_targets(const bm_kernels *kernels, const bm_tuner *tuner, const float *targets, int64_t task_rows,
                      float peak, bm_tile *tile, bm_error *err);
