/* What an allocator may choose: the units that no rule has fixed, each with the schemes that the format and the runtime
 * allow it. Private to this folder. */
#pragma once

#include "plan/knapsack.h"
#include "plan/steps.h"

/* Zero-initialise. */
typedef struct bm_menu {
    bm_units units;
    int32_t *unit_of; /* for each weight: an index into `units`, or -1 */
} bm_menu;

bool bm_menu_make(bm_menu *menu, const bm_plan *plan, bm_error *err);
void bm_menu_free(bm_menu *menu);

/* The tensor data of one weight stored so. The format must be able to. */
int64_t bm_menu_weight_bytes(const bm_plan *plan, const bm_weight *weight, bm_scheme scheme);
