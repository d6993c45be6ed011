/* GPTQ: each block is rounded after it has taken up the errors of those before it. Within a block, the likeliest
 * candidate scales are each given a sweep, and the best result stays. */
#include "rounding/tuner.h"

#include "base/sizes.h"
#include "rounding/candidates.h"

#include <string.h>

enum { SHORTLIST = 6 };

/* Gives the values at which the block would add nothing to the loss, [rows][size]. */
static const float *correct_block(const bm_band *band, const bm_block *block) {
    const bm_tuner *tuner = band->tuner;
    const int64_t cols = tuner->cols, end = block->first + block->size;
    const bm_view aims = bm_view_of(band->block[0], band->tile.rows, block->size);
    if (end < cols) {
        const bm_view feedback = bm_view_of(tuner->feedback, cols, cols);
        bm_multiply(NULL, 1, bm_view_cols(bm_band_view(band, band->errors), end, cols - end),
                    bm_view_part(feedback, end, cols - end, block->first, block->size), 0, aims);
        bm_solve_triangular(NULL, bm_view_transpose(bm_tuner_square(tuner, tuner->feedback, block->first, block->size)),
                            bm_view_transpose(aims));
    } else {
        memset(aims.data, 0, (size_t)(aims.rows * aims.cols) * sizeof(float));
    }
    for (int64_t row = 0; row < aims.rows; row++)
        for (int64_t i = 0; i < block->size; i++)
            aims.data[row * block->size + i] += band->targets[row * cols + block->first + i];
    return aims.data;
}

/* A group of several blocks gets its scale before any of them is corrected, by the plain search. */
static bool choose_for_large_group(bm_band *band, const bm_block *block, bm_candidates *candidates) {
    const int64_t cols = band->tuner->cols;
    for (int64_t row = 0; row < band->tile.rows; row += BM_PANEL_ROWS) {
        const int64_t rows = bm_min(BM_PANEL_ROWS, band->tile.rows - row);
        bm_fill_panel(band->kernels, band->targets + row * cols + block->group_first, cols, rows, block->group_size,
                      band->panels[0]);
        bm_candidates_take(candidates, band->panels[0], band->tuner->pivots + block->group_first,
                           (size_t)block->group_size);
        bm_candidates_propose(candidates);
        bm_candidates_keep_best(candidates, 1);
        if (!bm_candidates_store(candidates, row, rows, block->group, &band->tile))
            return false;
    }
    return true;
}

static bool sweep_panel(bm_band *band, const bm_block *block, const float *aims, int64_t row,
                        bm_candidates *candidates) {
    const bm_kernels *kernels = band->kernels;
    const bm_element element = bm_grid_element(band->tile.grid);
    const int64_t rows = bm_min(BM_PANEL_ROWS, band->tile.rows - row), cols = band->tuner->cols;
    bm_fill_panel(kernels, aims + row * block->size, block->size, rows, block->size, band->panels[0]);
    bm_candidates_take(candidates, band->panels[0], band->tuner->pivots + block->first, (size_t)block->size);
    if (block->size == block->group_size) {
        bm_candidates_propose(candidates);
        bm_candidates_keep_best(candidates, SHORTLIST);
        kernels->sweep[element](&candidates->trials, band->square, candidates->errors, NULL);
        bm_candidates_keep_best(candidates, 1);
        if (!bm_candidates_store(candidates, row, rows, block->group, &band->tile))
            return false;
    } else {
        bm_candidates_recall(candidates, &band->tile, row, rows, block->group);
    }
    kernels->sweep[element](&candidates->trials, band->square, candidates->errors, band->panels[1]);
    kernels->transpose_words(band->panels[1], BM_PANEL_ROWS, band->levels + row * cols + block->first, (size_t)cols,
                             (size_t)block->size, (size_t)rows);
    for (int64_t i = row; i < row + rows; i++)
        bm_band_update_errors(band, i, block);
    return true;
}

bool bm_band_sweep(bm_band *band) {
    const bm_tuner *tuner = band->tuner;
    bm_candidates candidates;
    bm_candidates_start(&candidates, band->kernels, &band->tile);
    for (int64_t b = tuner->block_count - 1; b >= 0; b--) {
        const bm_block *block = &tuner->blocks[b];
        const size_t size = (size_t)block->size;
        bool opens_group = block->first + block->size == block->group_first + block->group_size;
        if (block->size < block->group_size && opens_group && !choose_for_large_group(band, block, &candidates))
            return false;
        const float *aims = correct_block(band, block);
        band->kernels->transpose_words(bm_tuner_square(tuner, tuner->feedback, block->first, block->size).data,
                                       (size_t)tuner->cols, band->square, size, size, size);
        for (int64_t row = 0; row < band->tile.rows; row += BM_PANEL_ROWS)
            if (!sweep_panel(band, block, aims, row, &candidates))
                return false;
    }
    return true;
}
