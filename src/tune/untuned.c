#include "tune/untuned.h"

#include "base/sizes.h"
#include "rounding/nearest.h"
#include "rounding/search.h"

#include <stdlib.h>

/* While static scales are still being gathered, each activation is scaled by its own peak. */
static bm_coarsening with_own_peak(bm_coarsening how) {
    how.own_peak = how.peak > 0;
    return how;
}

static bm_coarsening inputs_of(const bm_grid *grid, const bm_module *module, const bm_statistics *statistics) {
    const bool is_static = grid->scheme.activations == BM_ACTIVATIONS_STATIC;
    const float peak = statistics && is_static ? bm_statistics_input_peak(statistics, module) : 0;
    return peak > 0 ? bm_coarsening_of_inputs(grid, bm_grid_input_scale(grid, peak))
                    : with_own_peak(bm_coarsening_of_inputs(grid, 1));
}

static bm_coarsening cache_of(int32_t layer, int side, const bm_statistics *statistics) {
    float peaks[2] = {0};
    if (statistics)
        bm_statistics_cache_peaks(statistics, layer, &peaks[0], &peaks[1]);
    return peaks[side] > 0 ? bm_coarsening_of_cache(peaks[side] / BM_E4M3_MAX)
                           : with_own_peak(bm_coarsening_of_cache(1));
}

bool bm_simulate_output(bm_simulation *simulation, const bm_tuned_tiles *tuned_tiles, const bm_statistics *statistics,
                        bm_error *err) {
    const bm_plan *plan = bm_tuned_tiles_plan(tuned_tiles);
    const bm_source *source = plan->source;
    const int64_t caches = plan->options->fp8_kv_cache ? 2 * (int64_t)source->layer_count : 0;
    *simulation = (bm_simulation){
        source, .inputs = bm_allocate_zeroed((int64_t)source->weights.count, sizeof(bm_coarsening), err)};
    if (!simulation->inputs || (caches && !(simulation->caches = bm_allocate(caches, sizeof(bm_coarsening), err))))
        return false;
    for (size_t i = 0; i < source->weights.count; i++) {
        const bm_weight *weight = &source->weights.items[i];
        const bm_grid *grid = weight->module.is_matrix ? bm_tuned_tiles_grid(tuned_tiles, weight, -1) : NULL;
        if (grid)
            simulation->inputs[i] = inputs_of(grid, &weight->module, statistics);
    }
    for (int64_t i = 0; i < caches; i++)
        simulation->caches[i] = cache_of((int32_t)(i / 2), (int)(i % 2), statistics);
    return true;
}

/* A part of a matrix can be rounded alone if no scale reaches beyond it. */
static bool stands_alone(const bm_operand *matrix, const bm_grid *grid) {
    return matrix->rows == matrix->weight->module.rows || !grid->scheme.block_rows ||
           matrix->rows % grid->scheme.block_rows == 0;
}

bool bm_foresee_rounding(bm_tuned_tiles *tuned_tiles, bm_workspace *space, const bm_operand *matrix, float *values,
                         bm_error *err) {
    const bm_kernels *kernels = space->machine->kernels;
    const bm_grid *grid = bm_tuned_tiles_grid(tuned_tiles, matrix->weight, matrix->expert);
    if (!grid)
        return matrix->expert >= 0 || matrix->rows < matrix->weight->module.rows ||
               bm_tuned_tiles_foresee_split(tuned_tiles, matrix->weight, values, err);
    if (bm_search_covers(grid) || !stands_alone(matrix, grid))
        return true;
    float peak = 0;
    if (bm_grid_needs_peak(grid) && !bm_tuned_tiles_peak(tuned_tiles, matrix->weight, matrix->expert, &peak, err))
        return false;
    float *memory = bm_take(space, bm_ceil_div(bm_tile_bytes(grid, matrix->rows, matrix->cols), sizeof(float)), err);
    if (!memory)
        return false;
    bm_tile tile = bm_tile_at(memory, grid, matrix->rows, matrix->cols);
    bool ok =
        bm_round_nearest(kernels, values, BM_F32, peak, &tile) ||
        bm_fail(err, BITMILL_ERROR_INPUT, "%s: its weights are too large for %s scales; keep it as it is, with --set",
                matrix->weight->module.name, bm_dtype_name(grid->scale_type));
    if (ok)
        bm_tile_decode(kernels, &tile, values);
    bm_give(space, memory);
    return ok;
}

/* ---- Tables ---- */

enum { TASK_TOKENS = 64 };

typedef struct {
    const bm_machine *machine;
    const bm_grid *grid;
    float peak;
    bm_view rows;
} table_rows;

static bool round_rows(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker;
    const table_rows *work = context;
    const int64_t count = bm_min(TASK_TOKENS, work->rows.rows - index * TASK_TOKENS);
    float *values = bm_view_at(work->rows, index * TASK_TOKENS, 0);
    void *memory = bm_allocate(bm_tile_bytes(work->grid, count, work->rows.cols), 1, err);
    if (!memory)
        return false;
    bm_tile tile = bm_tile_at(memory, work->grid, count, work->rows.cols);
    if (bm_search_covers(work->grid) ? bm_round_search(work->machine->kernels, values, BM_F32, work->peak, NULL, &tile)
                                     : bm_round_nearest(work->machine->kernels, values, BM_F32, work->peak, &tile))
        bm_tile_decode(work->machine->kernels, &tile, values); /* the mill reports weights that are too large */
    free(memory);
    return true;
}

static bool round_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first;
    table_rows *work = context;
    work->rows = views[0];
    return bm_pool_run(work->machine->pool, bm_ceil_div(views[0].rows, TASK_TOKENS), round_rows, work, err);
}

bool bm_foresee_look_up(bm_tuned_tiles *tuned_tiles, const bm_step *step, const bm_tape *out, bm_error *err) {
    const bm_weight *table = step->table->weight;
    table_rows work = {out->space->machine, .grid = bm_tuned_tiles_grid(tuned_tiles, table, -1)};
    if (!work.grid || work.grid->scheme.block_rows != 1 ||
        out->width % bm_max(bm_max(work.grid->scheme.group, work.grid->scheme.super_group), 1))
        return true;
    return (!bm_grid_needs_peak(work.grid) || bm_tuned_tiles_peak(tuned_tiles, table, -1, &work.peak, err)) &&
           bm_sweep_run(&(bm_sweep){{out}, .updates = 1}, round_stretch, &work, err);
}
