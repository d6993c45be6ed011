/* Matrices that are rounded outside the mill, as `tuned` rounds them, and put straight into their planned places.
 * `expert` counts within the layer, and is -1 for any other weight. Threads may work on different matrices at once. */
#pragma once

#include "base/machine.h"
#include "output/output.h"

typedef struct bm_tuned_tiles bm_tuned_tiles;

/* The output may be NULL for as long as nothing is put or got. Between calls it holds no buffers. */
bm_tuned_tiles *bm_tuned_tiles_new(const bm_plan *plan, const bm_machine *machine, bm_output *output, bm_error *err);
void bm_tuned_tiles_free(bm_tuned_tiles *tuned_tiles);

/* The grid, if the plan rounds the weight anew as one matrix in its own orientation; otherwise NULL. */
const bm_grid *bm_tuned_tiles_grid(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert);

/* The largest magnitude of the matrix and of all that share its tensor scale. It reads them, the first time. */
bool bm_tuned_tiles_peak(bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, float *peak,
                         bm_error *err);

/* Packs and writes rows from `first`, a multiple of 128, wherever the plan holds them. */
bool bm_tuned_tiles_put(bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                        const bm_tile *tile, bm_error *err);

/* Gives the values, [count][cols], of rows that this run or an interrupted one has put. Once for each row. */
bool bm_tuned_tiles_recall(bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                           int64_t count, float *values, bm_error *err);

/* Counts rows as recalled, where their values are not wanted. */
void bm_tuned_tiles_count_rows(bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                               int64_t count);

/* Gives the values that putting and recalling the tile would, with no output. The tile is used up. */
bool bm_tuned_tiles_foresee(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                            const bm_tile *tile, float *values, bm_error *err);

/* Fills a tile, on the matrix's grid, with rows that were put; or for a ":decoded" scheme, gives their values. `buffer`
 * is the caller's, and with one each, any number of threads may get rows at once. */
bool bm_tuned_tiles_get(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert, int64_t first,
                        bm_tile *tile, bm_buffer *buffer, bm_error *err);
bool bm_tuned_tiles_get_decoded(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int32_t expert,
                                int64_t first, int64_t count, float *values, bm_buffer *buffer, bm_error *err);

/* Whether the output holds a weight that is no matrix as one tensor of `count` floats, in the source's order. If so,
 * all its values can be rounded as they will be stored, and put there. The mill leaves it alone once it is claimed. */
bool bm_tuned_tiles_has_vector(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, int64_t count);
void bm_tuned_tiles_round_vector(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, float *values,
                                 int64_t count);
bool bm_tuned_tiles_put_vector(bm_tuned_tiles *tuned_tiles, const bm_weight *weight, const float *values, int64_t count,
                               bm_error *err);
void bm_tuned_tiles_claim_vector(bm_tuned_tiles *tuned_tiles, const bm_weight *weight);

/* Replaces `values` by those that were put, if the vector is claimed. */
bool bm_tuned_tiles_recall_vector(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, float *values,
                                  int64_t count, bm_error *err);

/* Where the plan splits a weight by head, as MLX does `kv_b_proj`, the mill rounds the parts by `search`. This replaces
 * the weight's `values` by what they will become, and writes nothing. Any other weight's stay as they are. */
bool bm_tuned_tiles_foresee_split(const bm_tuned_tiles *tuned_tiles, const bm_weight *weight, float *values,
                                  bm_error *err);

/* Copies which rows were recalled and which vectors claimed into `marks`, or with `restores` back from there. Gives
 * their size in bytes, and with no `marks` does nothing else. */
int64_t bm_tuned_tiles_marks(bm_tuned_tiles *tuned_tiles, char *marks, bool restores);

/* The plan that it serves. */
const bm_plan *bm_tuned_tiles_plan(const bm_tuned_tiles *tuned_tiles);

/* Whether every row of the slab was recalled, or the item was claimed. Any number of threads may ask. */
bool bm_tuned_tiles_has(const bm_tuned_tiles *tuned_tiles, const bm_item *item, int64_t slab);
