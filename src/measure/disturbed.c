#include "measure/disturbed.h"

#include "base/sizes.h"
#include "engine/head.h"
#include "measure/compare.h"
#include "rounding/nearest.h"
#include "rounding/search.h"

#include <stdlib.h>

enum { GROUP = 64, TILE_ROWS = BM_PANEL_ROWS };

typedef struct running {
    bm_copies *copies;
    bm_workspace space;
    bm_loader loader;
    bm_pass pass;
    bm_buffer *tiles; /* one for each thread */
    float *importance;
} running;

bm_grid bm_trial_grid(int bits) {
    return (bm_grid){.scheme = bm_scheme_integer(BM_AFFINE, bits, GROUP),
                     .rule = BM_RULE_MLX,
                     .input_type = BM_F32,
                     .scale_type = BM_BF16};
}

static int bits_of(const bm_copies *copies, int stream, const bm_weight *weight) {
    const bm_source *source = copies->network->source;
    return copies->bits[(size_t)stream * source->weights.count + (size_t)(weight - source->weights.items)];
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
    const bm_kernels *kernels = work->run->copies->machine->kernels;
    int64_t rows = bm_min(TILE_ROWS, work->values.rows - index * TILE_ROWS), cols = work->values.cols;
    float *values = bm_view_at(work->values, index * TILE_ROWS, 0);
    void *memory = bm_buffer_reserve(&work->run->tiles[worker], bm_tile_bytes(&work->grid, TILE_ROWS, cols), err);
    if (!memory)
        return false;
    bm_tile tile = bm_tile_at(memory, &work->grid, rows, cols);
    if (!(work->importance ? bm_round_search(kernels, values, BM_F32, 0, work->importance, &tile)
                           : bm_round_nearest(kernels, values, BM_F32, 0, &tile)))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s has weights too large to quantize",
                       work->run->copies->network->source->store->path);
    bm_tile_decode(kernels, &tile, values);
    return true;
}

static bool disturb_view(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first;
    disturbance *work = context;
    work->values = views[0];
    return bm_pool_run(work->run->copies->machine->pool, bm_ceil_div(views[0].rows, TILE_ROWS), disturb_tile, work,
                       err);
}

static bool disturb(running *run, int bits, const bm_operand *matrix, const bm_tape *inputs, float *values,
                    bm_error *err) {
    if (!bits || !inputs->rows)
        return true;
    disturbance work = {run, bm_trial_grid(bits), run->copies->weighted ? run->importance : NULL, {0}};
    bm_view view = bm_view_of(values, matrix->rows, matrix->cols);
    memset(run->importance, 0, (size_t)matrix->cols * sizeof(float));
    return (!work.importance || bm_tape_add_squares(inputs, run->importance, err)) &&
           disturb_view(&work, 0, &view, err);
}

static bool on_product(void *context, const bm_product *product, int stream, float *values, bm_error *err) {
    running *run = context;
    return disturb(run, bits_of(run->copies, stream, product->matrix->weight), product->matrix, &product->in[stream],
                   values, err);
}

/* ---- The pass ---- */

/* A token's first state is its row of the embedding, so rounding the one is rounding the other. */
static bool disturb_embeddings(running *run, bm_error *err) {
    for (int stream = 1; stream < run->pass.streams; stream++) {
        int bits = bits_of(run->copies, stream, run->copies->network->embedding->weight);
        disturbance work = {run, bm_trial_grid(bits), NULL, {0}};
        if (bits && !bm_sweep_run(&(bm_sweep){{&run->pass.state[stream]}, .updates = 1}, disturb_view, &work, err))
            return false;
    }
    return true;
}

static int streams_at(const bm_copies *copies, int32_t layer) {
    int streams = 1;
    while (streams < copies->streams && copies->first_layer[streams] <= layer)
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
        double *error = &run->copies->layer_errors[stream * run->copies->network->source->layer_count + layer];
        if (!bm_relative_squared_error(run->copies->network, &pass->state[0], &pass->state[stream], error, err))
            return false;
        bm_tape_close(&pass->state[stream]);
    }
    return true;
}

static bool run_layers(running *run, bm_error *err) {
    const bm_copies *copies = run->copies;
    bm_pass *pass = &run->pass;
    pass->streams = streams_at(copies, -1);
    if (!bm_pass_begin(pass, err) || !disturb_embeddings(run, err))
        return false;
    while (!bm_pass_done(pass)) {
        int32_t layer = copies->network->stages[pass->stage].layer;
        if (!branch(pass, streams_at(copies, layer), err) || !bm_pass_run_stage(pass, err) ||
            (layer >= 0 && copies->layer_errors && !measure_and_reset(run, layer, err)) ||
            !bm_progress_add(copies->machine->observer, layer >= 0, err))
            return false;
    }
    return copies->layer_errors || branch(pass, copies->streams, err);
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
    bm_copies *copies = run->copies;
    const bm_batch *text = copies->text;
    reading readings[BM_MAX_STREAMS] = {{0}};
    bm_readout readouts[BM_MAX_STREAMS];
    bm_token_score *scores = bm_allocate(copies->streams * text->count, sizeof *scores, err);
    bool ok = scores != NULL;
    for (int stream = 0; ok && stream < copies->streams; stream++) {
        reading *one = &readings[stream];
        *one = (reading){.run = run, .bits = bits_of(copies, stream, copies->network->head[0]->weight)};
        ok = bm_tape_gather(&one->states, &run->pass.state[stream], text->positions, text->count, err);
        bm_tape_close(&run->pass.state[stream]);
        readouts[stream] = (bm_readout){&run->loader, &one->states, scores + stream * text->count, alter_head, one};
    }
    ok = ok && bm_head_score(readouts, copies->streams, text->targets, err);
    for (int stream = 0; stream < copies->streams; stream++) {
        copies->kl[stream] = 0;
        for (int64_t token = 0; ok && token < text->count; token++)
            copies->kl[stream] += scores[stream * text->count + token].kl / (double)text->count;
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

int64_t bm_copies_bytes(const bm_copies *copies) {
    const bm_pass sizes = {
        .sequences = copies->text->windows, .length = copies->text->length, .streams = copies->streams};
    bm_grid grid = bm_trial_grid(4);
    int64_t tokens = sizes.sequences * sizes.length, widest = widest_input(copies->network->source);
    const int64_t width = 2 * bm_max(widest, copies->network->widest_state);
    const int64_t sweep = copies->weighted || copies->layer_errors ? bm_sweep_floats(tokens, width, 0) : 0;
    int64_t head = bm_head_bytes(copies->network, copies->machine, tokens, copies->streams) +
                   bm_loader_bytes(copies->network, copies->machine) +
                   copies->streams * tokens * (int64_t)sizeof(bm_token_score);
    return bm_max(bm_pass_bytes(copies->network, copies->machine, &sizes), head) + sweep * (int64_t)sizeof(float) +
           bm_pool_size(copies->machine->pool) * bm_tile_bytes(&grid, TILE_ROWS, widest);
}

bool bm_copies_run(bm_copies *copies, bm_error *err) {
    const bm_batch *text = copies->text;
    int threads = bm_pool_size(copies->machine->pool);
    running run = {.copies = copies};
    run.pass = (bm_pass){&run.loader, text->ids, text->windows, text->length, .hook = {&run, .product = on_product}};
    bool ok = bm_pass_check_length(copies->network, text->length, err) &&
              (run.tiles = bm_allocate_zeroed(threads, sizeof *run.tiles, err)) &&
              (run.importance = bm_allocate(widest_input(copies->network->source), sizeof(float), err)) &&
              bm_workspace_open(&run.space, copies->machine, bm_copies_bytes(copies), "measuring this model", err) &&
              bm_loader_open(&run.loader, copies->network, &run.space, false, err) && run_layers(&run, err) &&
              (copies->layer_errors || read_heads(&run, err));
    bm_pass_end(&run.pass);
    bm_loader_close(&run.loader);
    bm_workspace_close(&run.space);
    for (int i = 0; run.tiles && i < threads; i++)
        free(run.tiles[i].data);
    free(run.tiles);
    free(run.importance);
    return ok;
}
