/* Sweeps take the rows a panel at a time, through the vector kernels. Within a block, the likeliest candidate scales
 * are each given a sweep, and the best result stays. A scale that overflows its type leaves errors that are not finite,
 * which is how the caller learns of it. */
#include "rounding/band_cpu.h"

#include "base/sizes.h"
#include "kernels/wide.h"
#include "rounding/candidates.h"
#include "rounding/descent.h"
#include "rounding/gain.h"

/* The scratch: the block's feedback transposed, a panel of its levels, and a panel of a whole group. */
enum { LEVELS_AT = BM_SWEEP_COLUMNS * BM_SWEEP_COLUMNS, PANEL_AT = LEVELS_AT + BM_PANEL_ROWS * BM_SWEEP_COLUMNS };

int64_t bm_sweep_scratch_floats(int64_t cols) {
    return PANEL_AT + BM_PANEL_ROWS * cols;
}

static void choose_panel(const bm_band *band, int64_t row, int64_t rows, bm_candidates *candidates, bm_tile *tile) {
    const bm_column_block *block = &band->block;
    float *panel = band->scratch + PANEL_AT;
    bm_fill_panel(band->kernels, band->targets + row * band->cols + block->group_first, band->cols, rows,
                  block->group_size, panel);
    bm_candidates_take(candidates, panel, band->factors.pivots + block->group_first, (size_t)block->group_size);
    bm_candidates_propose(candidates);
    bm_candidates_keep_best(candidates, 1);
    bm_candidates_store(candidates, row, rows, block->group, tile);
}

static void sweep_panel(const bm_band *band, int64_t row, int64_t rows, bm_candidates *candidates, bm_tile *tile) {
    const bm_kernels *kernels = band->kernels;
    const bm_column_block *block = &band->block;
    const bm_element element = bm_grid_element(&band->grid);
    float *feedback = band->scratch, *levels = band->scratch + LEVELS_AT, *panel = band->scratch + PANEL_AT;
    bm_fill_panel(kernels, band->aims + row * block->size, block->size, rows, block->size, panel);
    bm_candidates_take(candidates, panel, band->factors.pivots + block->first, (size_t)block->size);
    if (block->size == block->group_size) {
        bm_candidates_take_supers(candidates, tile, row, rows, block->group);
        bm_candidates_propose(candidates);
        bm_candidates_keep_best(candidates, BM_SHORTLIST);
        kernels->sweep[element](&candidates->trials, feedback, candidates->errors, NULL);
        bm_candidates_keep_best(candidates, 1);
        bm_candidates_store(candidates, row, rows, block->group, tile);
    } else {
        bm_candidates_recall(candidates, tile, row, rows, block->group);
    }
    kernels->sweep[element](&candidates->trials, feedback, candidates->errors, levels);
    kernels->transpose_words(levels, BM_PANEL_ROWS, band->levels + row * band->cols + block->first, (size_t)band->cols,
                             (size_t)block->size, (size_t)rows);
    for (int64_t i = row; i < row + rows; i++)
        bm_update_errors((bm_band_row){band, i, 0, 1});
}

typedef void panel_step(const bm_band *band, int64_t row, int64_t rows, bm_candidates *candidates, bm_tile *tile);

static void each_panel(const bm_band *band, panel_step *step) {
    bm_tile tile = {&band->grid,
                    band->rows,
                    band->cols,
                    band->groups,
                    band->supers,
                    .scales = band->scales,
                    .offsets = band->offsets,
                    .super_scales = band->super_scales,
                    .super_offsets = band->super_offsets,
                    .tensor_scale = band->tensor_scale};
    bm_candidates candidates;
    bm_candidates_start(&candidates, band->kernels, &tile);
    for (int64_t row = 0; row < band->rows; row += BM_PANEL_ROWS)
        step(band, row, bm_min(BM_PANEL_ROWS, band->rows - row), &candidates, &tile);
}

static void choose(const bm_band *band) {
    each_panel(band, choose_panel);
}

static void choose_supers(const bm_band *band) {
    for (int64_t row = 0; row < band->rows; row++)
        bm_choose_row_supers((bm_band_row){band, row, 0, 1});
}

static void sweep(const bm_band *band) {
    const size_t size = (size_t)band->block.size;
    band->kernels->transpose_words(band->factors.feedback + band->block.first * (band->cols + 1), (size_t)band->cols,
                                   band->scratch, size, size, size);
    each_panel(band, sweep_panel);
}

static void descend_rows(const bm_band *band) {
    for (int64_t row = 0; row < band->rows; row++)
        bm_descend_row((bm_band_row){band, row, 0, 1});
}

BM_WIDEN(descend_rows, (const bm_band *band), (band))

static void descend(const bm_band *band) {
    BM_WIDEST(band->kernels, descend_rows)(band);
}

static void encode(const bm_band *band) {
    for (int64_t row = 0; row < band->rows; row++)
        bm_encode_row((bm_band_row){band, row, 0, 1});
}

static void restore(const bm_band *band) {
    for (int64_t row = 0; row < band->rows; row++)
        bm_restore_gain((bm_band_row){band, row, 0, 1});
}

void bm_band_run_on_cpu(bm_band_step step, const bm_band *band) {
    static void (*const STEPS[])(const bm_band *) = {
        [BM_BAND_CHOOSE] = choose, [BM_BAND_SWEEP] = sweep,     [BM_BAND_DESCEND] = descend,
        [BM_BAND_ENCODE] = encode, [BM_BAND_RESTORE] = restore, [BM_BAND_CHOOSE_SUPERS] = choose_supers};
    STEPS[step](band);
}
