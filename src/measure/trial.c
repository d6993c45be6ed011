#include "measure/trial.h"

#include "base/sizes.h"
#include "engine/head.h"
#include "measure/compare.h"
#include "rounding/nearest.h"
#include "rounding/search.h"

#include <stdlib.h>

enum { GROUP = 64, TILE_ROWS = BM_PANEL_ROWS };

typedef struct running {
    bm_trial *trial;
    bm_workspace space;
    bm_loader loader;
    bm_pass pass;
    bm_buffer *tiles; /* one for each thread */
    float *importance;
} running;

bm_scheme bm_trial_scheme(int bits) {
    return bm_scheme_integer(BM_AFFINE, bits, GROUP);
}

static bm_grid grid_of(int bits) {
    return (bm_grid){.scheme = bm_trial_scheme(bits), .rule = BM_RULE_MLX, .input_type = BM_F32, .scale_type = BM_BF16};
}

static int bits_of(const bm_trial *trial, int stream, const bm_weight *weight) {
    const bm_source *source = trial->network->source;
    return trial->bits[(size_t)stream * source->weights.count + (size_t)(weight - source->weights.items)];
}

/* ---- Rounding values in place ---- */

typedef struct disturbance {
    running *run;
    bm_grid grid;
    const float *importance; /* NULL to round plainly */
    bm_view values;
} disturbance;

static bool disturb_tile(void *context, int64_t index, int worker, bm_error *err) {
    const disturbance *work = context;
    const bm_kernels *kernels = work->run->trial->machine->kernels;
    int64_t rows = bm_min(TILE_ROWS, work->values.rows - index * TILE_ROWS), cols = work->values.cols;
    float *values = bm_view_at(work->values, index * TILE_ROWS, 0);
    void *memory = bm_buffer_reserve(&work->run->tiles[worker], bm_tile_bytes(&work->grid, TILE_ROWS, cols), err);
    if (!memory)
        return false;
    bm_tile tile = bm_tile_at(memory, &work->grid, rows, cols);
    if (!(work->importance ? bm_round_search(kernels, values, BM_F32, 0, work->importance, &tile)
                           : bm_round_nearest(kernels, values, BM_F32, 0, &tile)))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s has weights too large to quantize",
                       work->run->trial->network->source->store->path);
    bm_tile_decode(kernels, &tile, values);
    return true;
}

static bool disturb_view(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first;
    disturbance *work = context;
    work->values = views[0];
    return bm_pool_run(work->run->trial->machine->pool, bm_ceil_div(views[0].rows, TILE_ROWS), disturb_tile, work, err);
}

static bool disturb(running *run, int bits, const bm_operand *matrix, const bm_tape *inputs, float *values,
                    bm_error *err) {
    if (!bits || !inputs->rows)
        return true;
    disturbance work = {run, grid_of(bits), run->trial->weighted ? run->importance : NULL, {0}};
    bm_view view = bm_view_of(values, matrix->rows, matrix->cols);
    memset(run->importance, 0, (size_t)matrix->cols * sizeof(float));
    return (!work.importance || bm_tape_add_squares(inputs, run->importance, err)) &&
           disturb_view(&work, 0, &view, err);
}

static bool on_product(void *context, const bm_product *product, int stream, float *values, bm_error *err) {
    running *run = context;
    return disturb(run, bits_of(run->trial, stream, product->matrix->weight), product->matrix, &product->in[stream],
                   values, err);
}

/* ---- The pass ---- */

/* A token's first state is its row of the embedding, so rounding the one is rounding the other. */
static bool disturb_embeddings(running *run, bm_error *err) {
    for (int stream = 1; stream < run->pass.streams; stream++) {
        int bits = bits_of(run->trial, stream, run->trial->network->embedding->weight);
        disturbance work = {run, grid_of(bits), NULL, {0}};
        if (bits && !bm_sweep_run(&(bm_sweep){{&run->pass.state[stream]}, .updates = 1}, disturb_view, &work, err))
            return false;
    }
    return true;
}

static int streams_at(const bm_trial *trial, int32_t layer) {
    int streams = 1;
    while (streams < trial->streams && trial->first_layer[streams] <= layer)
        streams++;
    return streams;
}

static bool branch(bm_pass *pass, int streams, bm_error *err) {
    for (; pass->streams < streams; pass->streams++)
        if (!bm_tape_copy(&pass->state[pass->streams], &pass->state[0], err))
            return false;
    return true;
}

static bool measure_and_reset(running *run, int32_t layer, bm_error *err) {
    bm_pass *pass = &run->pass;
    for (; pass->streams > 1; pass->streams--) {
        int stream = pass->streams - 1;
        double *error = &run->trial->layer_errors[stream * run->trial->network->source->layer_count + layer];
        if (!bm_relative_squared_error(&pass->state[0], &pass->state[stream], error, err))
            return false;
        bm_tape_close(&pass->state[stream]);
    }
    return true;
}

static bool run_layers(running *run, bm_error *err) {
    const bm_trial *trial = run->trial;
    bm_pass *pass = &run->pass;
    pass->streams = streams_at(trial, -1);
    if (!bm_pass_begin(pass, err) || !disturb_embeddings(run, err))
        return false;
    while (!bm_pass_done(pass)) {
        int32_t layer = trial->network->stages[pass->stage].layer;
        if (!branch(pass, streams_at(trial, layer), err) || !bm_pass_run_stage(pass, err) ||
            (layer >= 0 && trial->layer_errors && !measure_and_reset(run, layer, err)) ||
            !bm_progress_add(trial->machine->observer, layer >= 0, err))
            return false;
    }
    return trial->layer_errors || branch(pass, trial->streams, err);
}

/* ---- The head ---- */

typedef struct reading {
    running *run;
    int bits;
    bm_tape states;
} reading;

static bool alter_head(void *context, const bm_operand *slice, float *values, bm_error *err) {
    const reading *one = context;
    return disturb(one->run, one->bits, slice, &one->states, values, err);
}

static bool read_heads(running *run, bm_error *err) {
    bm_trial *trial = run->trial;
    const bm_batch *batch = trial->batch;
    reading readings[BM_MAX_STREAMS] = {{0}};
    bm_readout readouts[BM_MAX_STREAMS];
    bm_token_score *scores = bm_allocate(trial->streams * batch->count, sizeof *scores, err);
    bool ok = scores != NULL;
    for (int stream = 0; ok && stream < trial->streams; stream++) {
        reading *one = &readings[stream];
        *one = (reading){.run = run, .bits = bits_of(trial, stream, trial->network->head[0]->weight)};
        ok = bm_tape_gather(&one->states, &run->pass.state[stream], batch->positions, batch->count, err);
        bm_tape_close(&run->pass.state[stream]);
        readouts[stream] = (bm_readout){&run->loader, &one->states, scores + stream * batch->count, alter_head, one};
    }
    ok = ok && bm_head_score(readouts, trial->streams, batch->targets, err);
    for (int stream = 0; stream < trial->streams; stream++) {
        trial->kl[stream] = 0;
        for (int64_t token = 0; ok && token < batch->count; token++)
            trial->kl[stream] += scores[stream * batch->count + token].kl / (double)batch->count;
        bm_tape_close(&readings[stream].states);
    }
    free(scores);
    return ok;
}

static int64_t widest_input(const bm_source *source) {
    int64_t widest = 1;
    for (size_t i = 0; i < source->weights.count; i++)
        widest = bm_max(widest, source->weights.items[i].module.cols);
    return widest;
}

static int64_t reserve_for(const running *run) {
    const bm_trial *trial = run->trial;
    bm_pass sizes = run->pass;
    bm_grid grid = grid_of(4);
    int64_t tokens = sizes.sequences * sizes.length, widest = widest_input(trial->network->source);
    sizes.streams = trial->streams;
    int64_t head = bm_head_bytes(trial->network, trial->machine, tokens, trial->streams) +
                   bm_loader_bytes(trial->network, trial->machine) +
                   trial->streams * tokens * (int64_t)sizeof(bm_token_score);
    return bm_max(bm_pass_bytes(trial->network, trial->machine, &sizes), head) +
           bm_sweep_floats(tokens, 2 * bm_max(widest, bm_stream_width(trial->network)), 0) * (int64_t)sizeof(float) +
           bm_pool_size(trial->machine->pool) * bm_tile_bytes(&grid, TILE_ROWS, widest);
}

bool bm_trial_run(bm_trial *trial, bm_error *err) {
    const bm_batch *batch = trial->batch;
    int threads = bm_pool_size(trial->machine->pool);
    running run = {.trial = trial};
    run.pass = (bm_pass){&run.loader, batch->ids, batch->windows, batch->length, .hook = {&run, .product = on_product}};
    bool ok = bm_pass_check_length(trial->network, batch->length, err) &&
              (run.tiles = bm_allocate_zeroed(threads, sizeof *run.tiles, err)) &&
              (run.importance = bm_allocate(widest_input(trial->network->source), sizeof(float), err)) &&
              bm_workspace_open(&run.space, trial->machine, reserve_for(&run), "measuring this model", err) &&
              bm_loader_open(&run.loader, trial->network, &run.space, false, err) && run_layers(&run, err) &&
              (trial->layer_errors || read_heads(&run, err));
    bm_pass_end(&run.pass);
    bm_loader_close(&run.loader);
    bm_workspace_close(&run.space);
    for (int i = 0; run.tiles && i < threads; i++)
        free(run.tiles[i].data);
    free(run.tiles);
    free(run.importance);
    return ok;
}
