/* Codes that pass from the source to the output, and the proof that their values did. Private to this folder. */
#pragma once

#include "mill/worker.h"

/* Fills the tile, which is on the item's grid, with the piece's rows from `first`. A row that the grid cannot hold is
 * rounded again, or in a conversion that allows no loss is an error. */
bool bm_repack_rows(bm_worker *worker, const bm_piece *piece, int64_t first, double measure, bm_tile *tile,
                    bm_error *err);

/* Where source and output both run down the rows, tiles of whole rows are scattered over both, and bands lie together.
 * Packs and proves the piece in bands, if it can be. Unless `done`, its rows are still to be repacked. */
bool bm_repack_bands(bm_worker *worker, const bm_piece *piece, const bm_packed *packed, bool *done, bm_error *err);

/* The stored tensor scale of the piece's matrix, as a factor. */
bool bm_repack_measure(bm_worker *worker, const bm_piece *piece, double *measure, bm_error *err);

/* Unpacks what was just packed from the tile, and fails unless that is the tile again. */
bool bm_repack_prove(bm_worker *worker, const bm_piece *piece, const bm_tile *tile, int64_t row,
                     const bm_packed *packed, bm_error *err);
