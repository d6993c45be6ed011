#include "measure/trial.h"

#include "base/sizes.h"
#include "engine/head.h"
#include "engine/random.h"
#include "measure/compare.h"
#include "rounding/nearest.h"
#include "scheme/noise.h"

#include <math.h>
#include <stdlib.h>

enum { GROUP = 64, TILE_ROWS = BM_PANEL_ROWS, STREAMS = 1 + BM_CHECKED_PLANS, SEED = 7 };

/* Every plan reads the same tokens as the clean model, so a few are enough to rank them. */
enum { WINDOWS = 4, LENGTH = 256 };

typedef struct trial {
    const bm_network *network;
    const bm_machine *machine;
    bm_batch text;
    uint8_t *bits; /* [STREAMS][source's weights]; 0 leaves a weight as it is */
    bm_workspace space;
    bm_loader loader;
    bm_pass pass;
    bm_buffer *tiles; /* one for each thread */
} trial;

bm_grid bm_trial_grid(int bits) {
    return (bm_grid){.scheme = bm_scheme_integer(BM_AFFINE, bits, GROUP),
                     .rule = BM_RULE_MLX,
                     .input_type = BM_F32,
                     .scale_type = BM_BF16};
}

static uint8_t *bits_of(const trial *t, int stream, const bm_weight *weight) {
    const bm_source *source = t->network->source;
    return &t->bits[(size_t)stream * source->weights.count + (size_t)(weight - source->weights.items)];
}

/* ---- Rounding values in place ---- */

typedef struct rounding {
    trial *trial;
    bm_grid grid;
    bm_view values;
} rounding;

static bool round_tile(void *context, int64_t index, int worker, bm_error *err) {
    const rounding *work = context;
    const bm_kernels *kernels = work->trial->machine->kernels;
    int64_t rows = bm_min(TILE_ROWS, work->values.rows - index * TILE_ROWS), cols = work->values.cols;
    float *values = bm_view_at(work->values, index * TILE_ROWS, 0);
    void *memory = bm_buffer_reserve(&work->trial->tiles[worker], bm_tile_bytes(&work->grid, TILE_ROWS, cols), err);
    if (!memory)
        return false;
    bm_tile tile = bm_tile_at(memory, &work->grid, rows, cols);
    if (!bm_round_nearest(kernels, values, BM_F32, 0, &tile))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s has weights too large to quantize",
                       work->trial->network->source->store->path);
    bm_tile_decode(kernels, &tile, values);
    return true;
}

static bool round_view(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first;
    rounding *work = context;
    work->values = views[0];
    return bm_pool_run(work->trial->machine->pool, bm_ceil_div(views[0].rows, TILE_ROWS), round_tile, work, err);
}

static bool round_matrix(trial *t, int stream, const bm_operand *matrix, float *values, bm_error *err) {
    const int bits = *bits_of(t, stream, matrix->weight);
    const bm_view view = bm_view_of(values, matrix->rows, matrix->cols);
    return !bits || round_view(&(rounding){t, .grid = bm_trial_grid(bits)}, 0, &view, err);
}

static bool at_product(void *context, const bm_product *product, int stream, float *values, bm_error *err) {
    return !product->in[stream].rows || round_matrix(context, stream, product->matrix, values, err);
}

/* ---- The pass ---- */

/* A token's first state is its row of the embedding, so rounding the one is rounding the other. */
static bool run_layers(trial *t, bm_error *err) {
    bm_pass *pass = &t->pass;
    bool ok = bm_pass_begin(pass, err);
    for (int stream = 1; ok && stream < STREAMS; stream++) {
        const int bits = *bits_of(t, stream, t->network->embedding->weight);
        ok = !bits || bm_sweep_run(&(bm_sweep){{&pass->state[stream]}, .updates = 1}, round_view,
                                   &(rounding){t, .grid = bm_trial_grid(bits)}, err);
    }
    while (ok && !bm_pass_done(pass)) {
        const bool counts = t->network->stages[pass->stage].layer >= 0;
        ok = bm_pass_run_stage(pass, err) && bm_progress_add(t->machine->observer, counts, err);
    }
    return ok;
}

typedef struct reading {
    trial *trial;
    int stream;
    bm_tape states;
} reading;

static bool alter_head(void *context, const bm_operand *slice, float *values, bm_error *err) {
    const reading *one = context;
    return round_matrix(one->trial, one->stream, slice, values, err);
}

static bool read_heads(trial *t, double kl[BM_CHECKED_PLANS], bm_error *err) {
    const bm_batch *text = &t->text;
    reading readings[STREAMS] = {{0}};
    bm_readout readouts[STREAMS];
    bm_token_score *scores = bm_allocate(STREAMS * text->count, sizeof *scores, err);
    bool ok = scores != NULL;
    for (int stream = 0; ok && stream < STREAMS; stream++) {
        reading *one = &readings[stream];
        *one = (reading){t, .stream = stream};
        ok = bm_tape_gather(&one->states, &t->pass.state[stream], text->positions, text->count, err);
        bm_tape_close(&t->pass.state[stream]);
        readouts[stream] = (bm_readout){&t->loader, &one->states, scores + stream * text->count, alter_head, one};
    }
    ok = ok && bm_head_score(readouts, STREAMS, text->targets, err);
    for (int64_t i = text->count; ok && i < STREAMS * text->count; i++)
        kl[i / text->count - 1] += scores[i].kl / (double)text->count;
    for (int stream = 0; stream < STREAMS; stream++)
        bm_tape_close(&readings[stream].states);
    free(scores);
    return ok;
}

static bm_pass sizes_of(const bm_batch *text) {
    return (bm_pass){
        .sequences = bm_min(text->windows, WINDOWS), .length = bm_min(text->length, LENGTH), .streams = STREAMS};
}

int64_t bm_trial_bytes(const bm_network *network, const bm_machine *machine, const bm_batch *text) {
    const bm_pass sizes = sizes_of(text);
    const bm_grid grid = bm_trial_grid(4);
    int64_t tokens = sizes.sequences * sizes.length, widest = 1;
    for (size_t i = 0; i < network->source->weights.count; i++)
        widest = bm_max(widest, network->source->weights.items[i].module.cols);
    const int64_t head = bm_head_bytes(network, machine, tokens, STREAMS) + bm_loader_bytes(network, machine) +
                         STREAMS * tokens * (int64_t)sizeof(bm_token_score);
    return bm_max(bm_pass_bytes(network, machine, &sizes), head) +
           bm_pool_size(machine->pool) * bm_tile_bytes(&grid, TILE_ROWS, widest);
}

/* The starts of a few windows, spread over the text. */
static bool shorten(trial *t, const bm_batch *text, bm_error *err) {
    const int64_t count = t->pass.sequences, length = t->pass.length;
    bm_windows windows = {bm_allocate(count * length, sizeof(int32_t), err), count, length};
    for (int64_t i = 0; windows.ids && i < count; i++)
        memcpy(windows.ids + i * length, text->ids + i * text->windows / count * text->length,
               (size_t)length * sizeof(int32_t));
    bool ok = windows.ids && bm_batch_make(&t->text, t->network, &windows, err);
    free(windows.ids);
    t->pass.ids = t->text.ids;
    return ok;
}

/* ---- The plans ---- */

/* Every plan draws 3, 4 or 5 bits alike, so they differ in where the bits go and hardly in how many there are. The
 * experts of a stack go together. */
static bool draw_plan(trial *t, int plan, const double *sensitivity, uint64_t *seed, double *predicted, bm_error *err) {
    const bm_source *source = t->network->source;
    bm_map stacks = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < source->weights.count; i++) {
        const char *stack = source->weights.items[i].module.stacked;
        if (sensitivity[i] < 0)
            continue;
        int64_t bits = stack ? bm_map_get(&stacks, stack) : -1;
        bits = bits < 0 ? 3 + (int)(3 * bm_random(seed)) : bits;
        ok = !stack || bm_map_put(&stacks, stack, bits, err);
        *bits_of(t, 1 + plan, &source->weights.items[i]) = (uint8_t)bits;
        *predicted += sensitivity[i] * bm_scheme_noise(bm_trial_grid((int)bits).scheme, false);
    }
    bm_map_free(&stacks);
    return ok;
}

/* Twice the distance of a value's rank from the middle one. Equal values share a rank. */
static int centred_rank(const double *values, int count, int index) {
    int rank = 0;
    for (int i = 0; i < count; i++)
        rank += (values[i] < values[index]) - (values[i] > values[index]);
    return rank;
}

static double rank_correlation(const double *a, const double *b, int count) {
    double products = 0, a_squares = 0, b_squares = 0;
    for (int i = 0; i < count; i++) {
        int x = centred_rank(a, count, i), y = centred_rank(b, count, i);
        products += x * y;
        a_squares += x * x;
        b_squares += y * y;
    }
    return products == 0 ? 0 : products / sqrt(a_squares * b_squares);
}

bool bm_check_prediction(const bm_network *network, const bm_machine *machine, const bm_batch *text,
                         const double *sensitivity, bm_prediction_check *check, bm_error *err) {
    const int threads = bm_pool_size(machine->pool);
    uint64_t seed = SEED;
    trial t = {network, machine, .pass = sizes_of(text)};
    t.pass.loader = &t.loader;
    t.pass.hook = (bm_hook){&t, .product = at_product};
    *check = (bm_prediction_check){0};
    bool ok = shorten(&t, text, err) && (t.tiles = bm_allocate_zeroed(threads, sizeof *t.tiles, err)) &&
              (t.bits = bm_allocate_zeroed(STREAMS, network->source->weights.count, err));
    for (int plan = 0; ok && plan < BM_CHECKED_PLANS; plan++)
        ok = draw_plan(&t, plan, sensitivity, &seed, &check->predicted[plan], err);
    bm_progress_start(machine->observer, "checking the measurements", "steps",
                      network->stage_count - 2 + network->head_slices);
    ok = ok &&
         bm_workspace_open(&t.space, machine, bm_trial_bytes(network, machine, text), "measuring this model", err) &&
         bm_loader_open(&t.loader, network, &t.space, false, err) && run_layers(&t, err) &&
         read_heads(&t, check->measured, err);
    check->rank_correlation = rank_correlation(check->predicted, check->measured, BM_CHECKED_PLANS);
    bm_pass_end(&t.pass);
    bm_loader_close(&t.loader);
    bm_workspace_close(&t.space);
    for (int i = 0; t.tiles && i < threads; i++)
        free(t.tiles[i].data);
    free(t.tiles);
    free(t.bits);
    bm_batch_free(&t.text);
    return ok;
}
