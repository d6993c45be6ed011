/* Rows that are rounded anew as they stream by, by the plan's method. Private to this folder. */
#pragma once

#include "mill/worker.h"

/* Sets the worker's `importance` for the piece: its columns' mean square inputs, if the method weighs by them. */
bool bm_load_importance(bm_worker *worker, const bm_piece *piece, bm_error *err);

/* Reads the piece's rows from `first` and rounds them into the tile. `measure` is as for bm_piece_write. */
bool bm_round_rows(bm_worker *worker, const bm_piece *piece, int64_t first, double measure, bm_tile *tile,
                   bm_error *err);
