/* Matrices that are rounded outside the mill, as `tuned` rounds them, and put straight into their planned places.
 * `expert` counts within the layer, and is -1 for any other weight. It serves one thread at a time. */
#pragma once

#include "base/machine.h"
#include "mill/output.h"

typedef struct bm_placed bm_placed;

/* The output may be NULL for as long as nothing is put or got. Between calls it holds no buffers. */
bm_placed *bm_placed_new(const bm_plan *plan, const bm_machine *machine, bm_output *output, bm_error *err);
void bm_placed_free(bm_placed *placed);

/* The grid, if the plan rounds the weight anew as one matrix in its own orientation; otherwise NULL. */
const bm_grid *bm_placed_grid(const bm_placed *placed, const bm_weight *weight, int32_t expert);

/* The largest magnitude of the matrix and of all that share its tensor scale. It reads them, the first time. */
bool bm_placed_peak(bm_placed *placed, const bm_weight *weight, int32_t expert, float *peak, bm_error *err);

/* Packs and writes rows from `first`, a multiple of 128, wherever the plan holds them. */
bool bm_placed_put(bm_placed *placed, const bm_weight *weight, int32_t expert, int64_t first, const bm_tile *tile,
                   bm_error *err);

/* Gives the values, [count][cols], of rows that this run or an interrupted one has put. Once for each row. */
bool bm_placed_recall(bm_placed *placed, const bm_weight *weight, int32_t expert, int64_t first, int64_t count,
                      float *values, bm_error *err);

/* Whether every row of the slab was recalled. Any number of threads may ask. */
bool bm_placed_has(const bm_placed *placed, const bm_item *item, int64_t slab);
