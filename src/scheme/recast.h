/* MXFP4 as NVFP4. Both have the same codes, and under a tensor scale that is a power of two, E4M3 holds 18 octaves of
 * MXFP4's scales. So nearly every matrix is carried over exactly. */
#pragma once

#include "scheme/tile.h"

static inline bool bm_scheme_recasts(bm_scheme to, bm_scheme from) {
    return from.kind == BM_MXFP4 && to.kind == BM_NVFP4;
}

/* The tensor scale, as a factor, for weights whose largest magnitude is `peak`; 0 if that is 0. */
double bm_recast_factor(float peak);

/* Fills `to`, of the same rows and columns but codes of its own, on a grid with a tensor scale. A group whose scale is
 * out of reach gets the nearest, and the nearest codes under it. */
void bm_tile_recast(const bm_tile *from, double factor, bm_tile *to);
