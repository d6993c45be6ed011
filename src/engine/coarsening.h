/* Quantizing activations as a runtime does, and decoding them again: what is left is the error. */
#pragma once

#include "engine/tape.h"
#include "scheme/grid.h"

/* How one activation is quantized; a row of the grid is a token. Zero-initialised, it stays as it is. */
typedef struct bm_coarsening {
    bm_grid grid;
    float peak;    /* the magnitude that a static scale reaches, beyond which values are clipped; 0 if there is none */
    bool own_peak; /* the static scale is not known yet, so each tape that is coarsened gives its own */
} bm_coarsening;

/* For the inputs of a matrix on this grid. `input_scale` is as stored, and is read only if they are static. */
bm_coarsening bm_coarsening_of_inputs(const bm_grid *weights, float input_scale);

/* For the keys or the values of an FP8 cache. */
bm_coarsening bm_coarsening_of_cache(float scale);

static inline bool bm_coarsens(const bm_coarsening *how) {
    return how && bm_scheme_is_quantized(how->grid.scheme);
}

/* `in` and `out` are [tokens][width] with no gap between rows, and may be the same. Each token's result depends on it
 * alone. */
bool bm_coarsen_rows(const bm_coarsening *how, bm_workspace *space, bm_view in, bm_view out, bm_error *err);

/* The same for whole tapes. */
bool bm_coarsen(const bm_coarsening *how, const bm_tape *in, const bm_tape *out, bm_error *err);

/* The reserve that this takes, for a tape of [rows][width]. `how` may be NULL. */
int64_t bm_coarsen_floats(const bm_coarsening *how, int64_t rows, int64_t width, int threads);
