/* Carrying a tile's values to another scheme without rounding them again: more bits, smaller groups, or another way of
 * saying where zero lies. */
#pragma once

#include "scheme/tile.h"

typedef enum bm_holding { BM_CANNOT_HOLD, BM_MAY_HOLD, BM_HOLDS } bm_holding;

/* Whether `to` has every value of `from`, the precision of its scales aside. Where that depends on the scales and zero
 * points at hand, it may. */
bm_holding bm_scheme_holds(bm_scheme to, bm_scheme from);

/* Fills `to`, of the same rows and columns, whose scheme may hold that of `from`. Scales and biases are rounded to
 * their new type. False if some group cannot be held. The two may share their codes, which then stay as they are:
 * a group whose codes would have to move counts as not held. */
bool bm_tile_translate(const bm_kernels *kernels, const bm_tile *from, bm_tile *to);

/* Whether the two have the same values because they have the same codes, steps and zero points. The scheme of `b` is
 * one that may hold that of `a`. */
bool bm_tile_same_coding(const bm_tile *a, const bm_tile *b);
