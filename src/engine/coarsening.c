#include "engine/coarsening.h"

#include "base/sizes.h"
#include "rounding/nearest.h"

#include <math.h>

enum { TILE_FLOATS = 16384, LINE_FLOATS = 16 };

/* The number type and the groups are the weights'. FP8 and INT8 have one static scale, or dynamic ones by token. */
bm_coarsening bm_coarsening_of_inputs(const bm_grid *weights, float input_scale) {
    bm_coarsening how = {.grid = *weights};
    bm_grid *grid = &how.grid;
    if (weights->scheme.activations == BM_ACTIVATIONS_FLOAT)
        return (bm_coarsening){0};
    bool is_static = weights->scheme.activations == BM_ACTIVATIONS_STATIC, nvfp4 = weights->scheme.kind == BM_NVFP4;
    bool by_token = !is_static || nvfp4;
    grid->scheme.block_rows = by_token;
    grid->scheme.group = by_token && !bm_scheme_is_integer(grid->scheme) ? grid->scheme.group : 0;
    grid->input_type = BM_F32;
    float of_unit_peak = bm_grid_input_scale(grid, 1);
    if (is_static)
        how.peak =
            grid->tensor_scale == BM_TENSOR_SCALE_DIVIDES ? of_unit_peak / input_scale : input_scale / of_unit_peak;
    grid->scale_type = bm_dtype_is_plain_float(grid->scale_type) || !by_token ? BM_F32 : grid->scale_type;
    /* vLLM turns either format's NVFP4 input scale into compressed-tensors' factor, and has one kernel for both. */
    grid->tensor_scale = nvfp4 && is_static ? BM_TENSOR_SCALE_DIVIDES : BM_NO_TENSOR_SCALE;
    return how;
}

bm_coarsening bm_coarsening_of_cache(float scale) {
    bm_grid fp8 = {bm_scheme_named("fp8"), BM_RULE_MODELOPT, .input_type = BM_F32, .scale_type = BM_F32};
    return bm_coarsening_of_inputs(&fp8, scale);
}

static int64_t tile_rows(int64_t width) {
    return bm_ceil_div(TILE_FLOATS, width);
}

static int64_t tile_floats(const bm_grid *grid, int64_t width) {
    return bm_round_up(bm_ceil_div(bm_tile_bytes(grid, tile_rows(width), width), sizeof(float)), LINE_FLOATS);
}

int64_t bm_coarsen_floats(const bm_coarsening *how, int64_t rows, int64_t width, int threads) {
    return bm_coarsens(how) ? threads * tile_floats(&how->grid, width) + bm_sweep_floats(rows, 2 * width, 0) : 0;
}

typedef struct {
    const bm_coarsening *how;
    const bm_machine *machine;
    float *tiles; /* one for each thread */
    bm_view in, out;
} coarsening;

/* Values that are not finite stay, for the end of the pass to report. */
static bool coarsen_tile(void *context, int64_t index, int worker, bm_error *err) {
    (void)err;
    const coarsening *work = context;
    const bm_kernels *kernels = work->machine->kernels;
    const bm_grid *grid = &work->how->grid;
    int64_t width = work->in.cols, first = index * tile_rows(width);
    bm_tile tile = bm_tile_at(work->tiles + worker * tile_floats(grid, width), grid,
                              bm_min(tile_rows(width), work->in.rows - first), width);
    float *values = bm_view_at(work->out, first, 0);
    if (isfinite(kernels->widen[BM_F32](bm_view_at(work->in, first, 0), values, (size_t)(tile.rows * width))) &&
        bm_round_nearest(kernels, values, BM_F32, work->how->peak, &tile))
        bm_tile_decode(kernels, &tile, values);
    return true;
}

bool bm_coarsen_rows(const bm_coarsening *how, bm_workspace *space, bm_view in, bm_view out, bm_error *err) {
    bm_pool *pool = space->machine->pool;
    float *tiles = bm_take(space, bm_pool_size(pool) * tile_floats(&how->grid, in.cols), err);
    coarsening work = {how, space->machine, tiles, in, out};
    bool ok = tiles && bm_pool_run(pool, bm_ceil_div(in.rows, tile_rows(in.cols)), coarsen_tile, &work, err);
    bm_give(space, tiles);
    return ok;
}

typedef struct {
    const bm_coarsening *how;
    bm_workspace *space;
} sweeping;

static bool coarsen_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first;
    const sweeping *work = context;
    return bm_coarsen_rows(work->how, work->space, views[1].data ? views[1] : views[0], views[0], err);
}

bool bm_coarsen(const bm_coarsening *how, const bm_tape *in, const bm_tape *out, bm_error *err) {
    bm_coarsening measured = *how;
    if (how->own_peak) {
        measured.peak = FLT_MIN;
        if (!bm_tape_peak(in, &measured.peak, err))
            return false;
    }
    bm_sweep sweep = in == out ? (bm_sweep){{out}, .updates = 1} : (bm_sweep){{out, in}, .writes = 1};
    return bm_sweep_run(&sweep, coarsen_stretch, &(sweeping){&measured, in->space}, err);
}
