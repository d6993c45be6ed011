/* Where an item's rows may be cut, for the cache, for packing, and for sharing among threads and parts. */
#pragma once

#include "plan/plan.h"

/* How an item's rows are cut up. A piece is a multiple of a pack. The bytes written depend on none of them. */
typedef struct bm_cuts {
    int64_t least; /* the fewest that can be rounded alone */
    int64_t tile;  /* read and rounded at once, within the cache */
    int64_t pack;  /* packed at once */
    int64_t write; /* written at once */
    int64_t piece; /* one task: more than a write only where the source is read in large windows */
} bm_cuts;

/* What each thread may spend on making reads and writes large. */
typedef struct bm_allowance {
    int64_t staging, window;
    bool defers; /* it has a second staging buffer, so that it need not wait for a file */
} bm_allowance;

/* Only `write` and `piece` depend on the allowance. */
bm_cuts bm_cuts_for(const bm_plan *plan, const bm_item *item, bm_allowance allowance);

/* The last row of the item, up to `row`, at which a piece can start. */
int64_t bm_cut_before(const bm_plan *plan, const bm_item *item, int64_t row);
