/* Rounding after a search for each group's scale. Both functions take what bm_round_nearest takes, stream as it does,
 * and give the same bytes on every CPU level however the rows are cut into tiles. They work on BM_PANEL_ROWS rows at a
 * time, so tiles of a multiple of that are the fastest. False if a scale would overflow its type. */
#pragma once

#include "scheme/tile.h"

/* Whether there is anything to search: any element but E4M3, with scales for each row. Other grids are rounded plainly.
 */
bool bm_search_covers(const bm_grid *grid);
bool bm_optiq_covers(const bm_grid *grid);

/* Least squared error, each column's counted `weights` times: [cols], finite and not negative, usually the mean
 * squares of the inputs. NULL counts all alike. */
bool bm_round_search(const bm_kernels *kernels, float *values, bm_dtype exact_in, float peak, const float *weights,
                     bm_tile *tile);

/* As OptiQ rounds: its own range search for affine schemes of 2 and 3 bits, and plain rounding for all others. */
bool bm_round_optiq(const bm_kernels *kernels, float *values, bm_dtype exact_in, float peak, bm_tile *tile);
