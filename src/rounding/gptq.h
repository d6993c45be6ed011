/* Rounding that minimises the error of a matrix's outputs, and cancels part of the error that reached its inputs.
 *
 * Over T tokens, let X̃ be the inputs in the model as quantized so far, [T][cols], and E, [T][rows], what the original
 * model's outputs exceed X̃ Wᵀ by. Then the Hessian is X̃ᵀ X̃ / T and the drift is Eᵀ X̃ / T; any other common factor
 * or weighting of tokens does as well. docs/reference/rounding.md gives the method.
 *
 * On the CPU, the bytes do not depend on the pool, nor on how a matrix is cut into tiles, provided that each starts at
 * a multiple of BM_TUNER_ROWS. */
#pragma once

#include "device/device.h"
#include "scheme/tile.h"

enum { BM_TUNER_ROWS = 64 };

typedef struct bm_tuning {
    float damping;        /* added to the Hessian's diagonal, in medians of it: how far the text is distrusted */
    float cancelling;     /* the share of the drift to cancel; with 0 none is prepared for */
    float cancel_damping; /* as `damping`, for working out that correction */
    int32_t descents;     /* passes of coordinate descent */
    bool restores;        /* each row's gain, which the least error leaves too low; for integer schemes */
    bool narrow; /* products with the Hessian and its factor may be in 16-bit integers, where the CPU has those */
} bm_tuning;

/* The settings that serve the scheme best. `closes_block` is for output and down projections. */
bm_tuning bm_tuning_for(bm_scheme scheme, bool closes_block);

/* The median of those values that are above zero, or 1 if none is. It spoils them. */
float bm_positive_median(float *values, int64_t count);

/* The factorised Hessian, on a device. It serves every matrix with these inputs and this group size. */
typedef struct bm_tuner bm_tuner;

/* What a tuner holds, with what bm_round_tuned takes for such a matrix. */
int64_t bm_tuner_bytes(const bm_device *device, bm_scheme scheme, bool narrow, int64_t rows, int64_t cols, int threads);

/* `hessian`, [cols][cols], is whole, is on the device, and is not kept. `group` is the scheme's. A Hessian that is
 * singular, or zero, is damped until it can be factorised; one that is not finite is an error. */
bm_tuner *bm_tuner_new(const bm_device *device, const float *hessian, int64_t cols, int32_t group, bm_tuning tuning,
                       bm_error *err);
void bm_tuner_free(bm_tuner *tuner);

/* Fills the tile, which is the host's, from `values` and, unless NULL, the same rows of the drift; both are
 * [rows][cols], on the tuner's device. `peak` is as for bm_round_nearest. The tile's grid has the tuner's group size,
 * and bm_search_covers it. */
bool bm_round_tuned(const bm_kernels *kernels, const bm_tuner *tuner, const float *values, const float *drift,
                    float peak, bm_tile *tile, bm_error *err);
