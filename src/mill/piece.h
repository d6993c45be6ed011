/* The work of one thread: some rows of one item, read, rounded, packed and written, a tile at a time. */
#pragma once

#include "mill/worker.h"

/* Raises each of `bytes` to what this item needs. */
void bm_piece_needs(const bm_plan *plan, const bm_item *item, bm_allowance allowance, int64_t bytes[BM_BUFFER_KINDS]);

/* Whether the item has one scale for the whole tensor, and so cannot be written until it, and every item that shares
 * that scale, has been measured. */
bool bm_item_needs_measure(const bm_item *item);

/* Whether the source stores an NVFP4 tensor scale for the item, which is then its measure and comes with any row. */
static inline bool bm_item_has_measure(const bm_item *item) {
    return item->action == BM_REPACK && bm_matrix_origin(item->slabs)->encoding.grid.tensor_scale != BM_NO_TENSOR_SCALE;
}

/* Raises `measure` to the piece's: its largest magnitude, or where codes pass through, its tensor scale as a factor. */
bool bm_piece_measure(bm_worker *worker, const bm_piece *piece, double *measure, bm_error *err);

/* `measure` is the largest of all that share the item's tensor scale. The piece may be left deferred. */
bool bm_piece_write(bm_worker *worker, const bm_piece *piece, double measure, bm_error *err);

/* For rows that are written already: only the item's input scale, if it has one and the piece is its first. */
bool bm_piece_write_input_scale(bm_worker *worker, const bm_piece *piece, bm_error *err);
