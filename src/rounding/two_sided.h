/* Rounding rows against each other. With errors E, it lowers tr(G E H Eᵀ), where H is the Hessian of gptq.h, and G,
 * [rows][rows], is the curvature of the model's loss at the matrix's outputs. G is given as blocks on its diagonal.
 *
 * A block's rows are rounded in turns, the strongest first, and each turn aims to make up for the errors of those
 * before it. All blocks advance side by side, so a turn has a share of the whole matrix's rows. */
#pragma once

#include "rounding/gptq.h"

/* The factorised blocks of G, on a device. */
typedef struct bm_coupling bm_coupling;

/* Every block has `block` rows, but the last perhaps fewer. It borrows the device. A matrix that is rounded `alone`
 * is cut finer for the threads, which costs more in all. */
bm_coupling *bm_coupling_new(const bm_device *device, int64_t rows, int64_t block, int64_t turns, bool alone,
                             bm_error *err);
void bm_coupling_free(bm_coupling *coupling);

/* Takes the next block: `square` is whole, is on the device, and is not kept. `damping` is as in bm_tuning. */
bool bm_coupling_add_block(bm_coupling *coupling, const float *square, float damping, bm_error *err);

/* What such a coupling holds; and what bm_round_two_sided takes with it, beyond bm_tuner_bytes. */
int64_t bm_coupling_bytes(int64_t rows, int64_t block);
int64_t bm_two_sided_bytes(const bm_grid *grid, int64_t rows, int64_t cols, int64_t block, int64_t turns);

/* As bm_round_tuned, for a tile of all the coupling's rows. */
bool bm_round_two_sided(const bm_kernels *kernels, const bm_tuner *tuner, const bm_coupling *coupling,
                        const float *values, const float *drift, float peak, bm_tile *tile, bm_error *err);
