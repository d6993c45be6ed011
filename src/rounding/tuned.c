/* Cuts a tile into bands of rows, and takes each through the steps of the method. */
#include "rounding/tuner.h"

#include "base/memory.h"
#include "base/sizes.h"
#include "kernels/numbers.h"
#include "rounding/candidates.h"

#include <stdlib.h>

enum { BLOCK_FLOATS = BM_TUNER_ROWS * BM_SWEEP_COLUMNS, SQUARE_FLOATS = BM_SWEEP_COLUMNS * BM_SWEEP_COLUMNS };

bm_tuning bm_tuning_for(bm_scheme scheme, bool closes_block) {
    const bool coarse = scheme.bits < 4;
    return (bm_tuning){.damping = 0.5f,
                       .cancelling = 0.5f,
                       .cancel_damping = 1.5f,
                       .descents = coarse ? 3 : 2,
                       .restores = coarse && !closes_block};
}

static int64_t band_floats(int64_t cols) {
    return (3 * BM_TUNER_ROWS + BM_PANEL_ROWS) * cols + 2 * BLOCK_FLOATS + SQUARE_FLOATS +
           BM_PANEL_ROWS * BM_SWEEP_COLUMNS;
}

int64_t bm_tuner_bytes(int64_t cols, int threads) {
    enum { PER_COLUMN = 128, STACK = 128 << 10 }; /* the order, the blocks and sorting; candidates and a sweep */
    return (3 * cols * cols + threads * band_floats(cols)) * (int64_t)sizeof(float) + cols * PER_COLUMN +
           threads * STACK;
}

typedef struct job {
    const bm_kernels *kernels;
    const bm_tuner *tuner;
    const float *values, *drift;
    bm_tile *tile;
    float *memory;
} job;

static bm_band band_at(const job *j, int64_t first_row, int worker) {
    const int64_t cols = j->tuner->cols;
    bm_band band = {.kernels = j->kernels, .tuner = j->tuner};
    band.tile = bm_tile_rows(j->tile, first_row, bm_min(BM_TUNER_ROWS, j->tile->rows - first_row));
    band.targets = j->memory + worker * band_floats(cols);
    band.levels = band.targets + BM_TUNER_ROWS * cols;
    band.errors = band.levels + BM_TUNER_ROWS * cols;
    band.block[0] = band.errors + BM_TUNER_ROWS * cols;
    band.block[1] = band.block[0] + BLOCK_FLOATS;
    band.square = band.block[1] + BLOCK_FLOATS;
    band.panels[0] = band.square + SQUARE_FLOATS;
    band.panels[1] = band.panels[0] + BM_PANEL_ROWS * cols;
    return band;
}

static void put_in_order(const bm_band *band, const float *from, float *to) {
    const int64_t cols = band->tuner->cols, *order = band->tuner->order;
    for (int64_t row = 0; row < band->tile.rows; row++, from += cols, to += cols)
        for (int64_t col = 0; col < cols; col++)
            to[col] = from[order[col]];
}

/* targets += cancelling * drift / Hessian */
static void cancel_drift(const bm_band *band, const float *drift) {
    const bm_tuner *tuner = band->tuner;
    const bm_view factor = bm_view_of(tuner->canceller, tuner->cols, tuner->cols);
    const bm_view correction = bm_view_transpose(bm_band_view(band, band->errors));
    put_in_order(band, drift, band->errors);
    bm_solve_triangular(NULL, factor, correction);
    bm_solve_triangular(NULL, bm_view_transpose(factor), correction);
    for (int64_t i = 0; i < band->tile.rows * tuner->cols; i++)
        band->targets[i] += tuner->tuning.cancelling * band->errors[i];
}

static void write_codes(const bm_band *band) {
    const bm_tuner *tuner = band->tuner;
    const bool integers = bm_scheme_is_integer(band->tile.grid->scheme);
    for (int64_t row = 0; row < band->tile.rows; row++) {
        uint8_t *codes = band->tile.codes + row * tuner->cols;
        const float *levels = band->levels + row * tuner->cols;
        for (const bm_block *block = tuner->blocks; block < tuner->blocks + tuner->block_count; block++) {
            const float zero_point = bm_band_ladder(band, row, block->group).zero_point;
            for (int64_t i = block->first; i < block->first + block->size; i++)
                codes[tuner->order[i]] = integers ? (uint8_t)(levels[i] + zero_point) : bm_to_e2m1(levels[i]);
        }
    }
}

static bool all_finite(const bm_band *band, float *values) {
    return isfinite(band->kernels->widen[BM_F32](values, values, (size_t)(band->tile.rows * band->tile.cols)));
}

static bool round_band(void *context, int64_t index, int worker, bm_error *err) {
    const job *j = context;
    const int64_t first_row = index * BM_TUNER_ROWS, skipped = first_row * j->tuner->cols;
    bm_band band = band_at(j, first_row, worker);
    put_in_order(&band, j->values + skipped, band.targets);
    if (j->drift && j->tuner->canceller)
        cancel_drift(&band, j->drift + skipped);
    if (!all_finite(&band, band.targets))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "its outputs on the calibration text are not finite; see whether the source model runs, with "
                       "`bitmill eval`");
    if (!bm_band_sweep(&band) || !all_finite(&band, band.errors))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "its weights are too large for %s scales; keep it as it is, with --set",
                       bm_dtype_name(band.tile.grid->scale_type));
    for (int pass = 0; pass < j->tuner->tuning.descents; pass++)
        bm_band_descend(&band);
    write_codes(&band);
    if (j->tuner->tuning.restores)
        bm_band_restore_gains(&band);
    return true;
}

bool bm_round_tuned(const bm_kernels *kernels, bm_pool *pool, const bm_tuner *tuner, const float *values,
                    const float *drift, float peak, bm_tile *tile, bm_error *err) {
    const int64_t bands = bm_ceil_div(tile->rows, BM_TUNER_ROWS);
    const int workers = pool ? (int)bm_min(bm_pool_size(pool), bm_max(bands, 1)) : 1;
    job j = {kernels, tuner, values, drift, tile, bm_allocate(workers * band_floats(tuner->cols), sizeof(float), err)};
    bool ok = j.memory != NULL;
    bm_candidates_prepare_tile(tile, peak);
    if (pool)
        ok = ok && bm_pool_run_on(pool, workers, bands, round_band, &j, err);
    for (int64_t i = 0; !pool && ok && i < bands; i++)
        ok = round_band(&j, i, 0, err);
    free(j.memory);
    return ok;
}
