/* Plain rounding, bit for bit as each format's vendor does it. GGUF is the exception: see BM_RULE_GGML and
 * bm_scheme_is_always_searched. */
#pragma once

#include "scheme/tile.h"

/* Fills the tile's codes, scales, offsets and tensor scale from `values`, [rows][cols], which are finite and may be
 * overwritten. They are first rounded to the grid's input type, unless `exact_in` (a type that holds them) says that
 * this would change nothing. `peak` is the largest magnitude of the matrix and of those that share its tensor scale,
 * before that rounding; it is read only if bm_grid_needs_peak. With blocks of rows, the tile starts on a block's edge.
 * False if a scale would overflow its type. */
bool bm_round_nearest(const bm_kernels *kernels, float *values, bm_dtype exact_in, float peak, bm_tile *tile);

/* Whether weights stored in `type` can be rounded as they lie, without being widened first. */
bool bm_nearest_takes_halves(const bm_grid *grid, bm_dtype type);

/* bm_round_nearest for such weights, which also gives their largest magnitude. False too if one is not finite. */
bool bm_round_halves(const bm_kernels *kernels, const void *halves, bm_dtype type, float peak, bm_tile *tile,
                     float *largest);
