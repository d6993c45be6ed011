#include "tune/layers.h"

#include "base/sizes.h"
#include "rounding/gptq.h"
#include "rounding/search.h"
#include "tune/covariance.h"

#include <stdlib.h>

enum {
    FILLER_ROWS = 256, /* rows that every expert sees, so that one with no tokens still shows the sizes of its inputs */
    BAND_MULTIPLE = 128, /* at which the rows of a matrix can be put in parts */
    HEAD_TOKENS = 8192,  /* the fewest for a tied head, if the text has them */
    ROUNDING_COST = 3000 /* operations that the search for scales is worth, for each weight */
};
#define BORROWED_TOKENS 0.5 /* for each of an expert's inputs */

typedef struct {
    const bm_tuning_job *job;
    bm_workspace space;
    bm_loader loader;
    bm_pass pass;
    bool replaying;  /* what it meets was written by an earlier run */
    bm_hook watcher; /* the gatherer's */

    /* Of the latest inputs, for all the matrices that share them. Each is made when it is first wanted. */
    bm_covariance covariance;
    bm_tuner *tuner;
    bm_scheme tuner_scheme;
    bm_covariance layer; /* of all tokens that reach the current layer's experts */
} tuning;

static const bm_grid *grid_of(const bm_tuning_job *job, const bm_operand *matrix) {
    const bm_grid *grid = bm_tuned_tiles_grid(job->tuned_tiles, matrix->weight, matrix->expert);
    bool in_bands = matrix->first_row || matrix->rows < matrix->weight->module.rows;
    bool aligned = !in_bands || matrix->weight->module.layer < 0 || matrix->rows % BAND_MULTIPLE == 0;
    return grid && bm_search_covers(grid) && aligned ? grid : NULL;
}

static bool is_tied(const bm_network *network) {
    return network->embedding->weight == network->head[0]->weight;
}

/* ---- One matrix ---- */

static void forget_inputs(tuning *t) {
    bm_covariance_free(&t->covariance, &t->space);
    bm_tuner_free(t->tuner);
    t->tuner = NULL;
}

/* The fewer tokens there are for each input, the less they are trusted. */
static bool make_tuner(tuning *t, const bm_module *module, bm_scheme scheme, bm_error *err) {
    if (t->tuner && bm_scheme_same_values(scheme, t->tuner_scheme))
        return true;
    bm_tuning settings = bm_tuning_for(scheme, module->writes_residual);
    float doubt = 1 + (float)t->covariance.cols / (float)bm_max(t->covariance.tokens, t->covariance.cols / 4 + 1);
    settings.damping *= doubt;
    settings.cancel_damping *= doubt;
    bm_tuner_free(t->tuner);
    t->tuner_scheme = scheme;
    t->tuner = bm_tuner_new(&t->space.device, t->covariance.hessian, t->covariance.cols, scheme.group, settings, err);
    return t->tuner != NULL;
}

/* The quantized stream always goes by what was written, so a run that is taken up again gives the same bytes. */
static bool recall(tuning *t, const bm_operand *matrix, float *values, bm_error *err) {
    return bm_tuned_tiles_recall(t->job->tuned_tiles, matrix->weight, matrix->expert, matrix->first_row, matrix->rows,
                                 values, err);
}

/* Rounds and writes `values`, and replaces them by the result. `copy` is the same on the device, where `drift` is too.
 * With no covariance, it rounds by the plain search. */
static bool round_matrix(tuning *t, const bm_operand *matrix, float *values, const float *copy, const float *drift,
                         bm_error *err) {
    const bm_machine *machine = t->job->machine;
    const bm_grid *grid = grid_of(t->job, matrix);
    float peak = 0;
    float *memory =
        bm_take(&t->space, bm_ceil_div(bm_tile_bytes(grid, matrix->rows, matrix->cols), sizeof(float)), err);
    if (!memory)
        return false;
    bm_tile tile = bm_tile_at(memory, grid, matrix->rows, matrix->cols);
    bool ok = !bm_grid_needs_peak(grid) ||
              bm_tuned_tiles_peak(t->job->tuned_tiles, matrix->weight, matrix->expert, &peak, err);
    if (ok && t->covariance.hessian)
        ok = make_tuner(t, &matrix->weight->module, grid->scheme, err) &&
             bm_round_tuned(machine->kernels, t->tuner, copy, drift, peak, &tile, err);
    else if (ok && !bm_round_search(machine->kernels, values, BM_F32, peak, NULL, &tile))
        ok = bm_fail(err, BITMILL_ERROR_INPUT, "its weights are too large for %s scales; keep it as it is, with --set",
                     bm_dtype_name(grid->scale_type));
    if (!ok)
        bm_error_prefix(err, "%s", matrix->weight->module.name);
    ok = ok && bm_tuned_tiles_put(t->job->tuned_tiles, matrix->weight, matrix->expert, matrix->first_row, &tile, err);
    bm_give(&t->space, memory);
    return ok && recall(t, matrix, values, err);
}

/* An expert has few tokens of its own. Its gate and up projections lean toward all the layer's. */
static bool measure_inputs(tuning *t, const bm_product *product, bm_error *err) {
    if (!product->routed)
        return bm_covariance_of_inputs(&t->covariance, product->in, product->in->rows, NULL, err);
    if ((!t->layer.hessian &&
         !bm_covariance_of_inputs(&t->layer, product->layer_in, product->layer_in->rows, NULL, err)) ||
        !bm_covariance_of_inputs(&t->covariance, product->in, product->routed[0], product->shares[0], err))
        return false;
    return bm_covariance_borrow(&t->covariance, &t->space.device, &t->layer,
                                BORROWED_TOKENS * (double)t->covariance.cols, err);
}

static bool find_drift(tuning *t, const bm_product *product, const float *values, float *drift, bm_error *err) {
    int64_t rows = product->matrix->rows, cols = product->matrix->cols;
    if (product->sums) {
        forget_inputs(t);
        return bm_covariance_of_sums(&t->covariance, product, values, drift, err) &&
               (!product->routed ||
                bm_covariance_borrow_squares(&t->covariance, &product->in[1], BORROWED_TOKENS * (double)cols, err));
    }
    if (!t->covariance.cross) {
        forget_inputs(t);
        if (!measure_inputs(t, product, err))
            return false;
    }
    return bm_device_multiply(&t->space.device, BM_F32, 1, bm_view_of(values, rows, cols),
                              bm_view_of(t->covariance.cross, cols, cols), 0, bm_view_of(drift, rows, cols), err);
}

/* With no `product` there is no drift to cancel, and the covariance in hand serves. */
static bool round_or_recall(tuning *t, const bm_operand *matrix, const bm_product *product, float *values,
                            bm_error *err) {
    if (t->replaying)
        return recall(t, matrix, values, err);
    bm_upload copy;
    float *drift = NULL;
    bool ok = bm_upload_open(&copy, &t->space.device, values, bm_operand_floats(matrix), sizeof *values, err) &&
              (!product || ((drift = bm_take_on_device(&t->space, bm_operand_floats(matrix), err)) &&
                            find_drift(t, product, copy.address, drift, err))) &&
              round_matrix(t, matrix, values, copy.address, drift, err);
    bm_give_on_device(&t->space, drift);
    bm_upload_close(&copy, &t->space.device);
    return ok;
}

static bool tune_matrix(tuning *t, const bm_product *product, float *values, bm_error *err) {
    if (!product->same_inputs)
        forget_inputs(t);
    return !grid_of(t->job, product->matrix) || round_or_recall(t, product->matrix, product, values, err);
}

static bool at_product(void *context, const bm_product *product, int stream, float *values, bm_error *err) {
    tuning *t = context;
    if (stream)
        return tune_matrix(t, product, values, err);
    return !t->watcher.product || t->watcher.product(t->watcher.context, product, stream, values, err);
}

static bool after_step(void *context, int32_t layer, const bm_step *step, const bm_tape *out, bm_error *err) {
    tuning *t = context;
    bm_covariance_free(&t->layer, &t->space);
    return !t->watcher.output || t->watcher.output(t->watcher.context, layer, step, out, err);
}

/* ---- The embedding and the head, a slice at a time ---- */

/* A tied embedding is also the head, so it is rounded against the head's inputs in the original model. Variety
 * counts for more than length there, so it takes the start of every window. */
static bool measure_tied_head(tuning *t, bm_error *err) {
    const bm_batch *text = t->job->text;
    int64_t count = text->windows;
    int64_t length = bm_min(text->length, bm_max(text->length / 4, bm_ceil_div(HEAD_TOKENS, count)));
    int32_t *ids = bm_allocate(count * length, sizeof *ids, err);
    for (int64_t i = 0; ids && i < count; i++)
        memcpy(ids + i * length, text->ids + i * text->length, (size_t)length * sizeof *ids);
    bm_pass pass = {&t->loader, ids, count, .length = length};
    bm_progress_start(t->job->machine->observer, "finding the head's inputs", "layers",
                      t->job->network->stage_count - 2);
    bool ok =
        ids && bm_pass_run(&pass, err) &&
        bm_covariance_of_inputs(&t->covariance, (bm_tape[]){pass.state[0], pass.state[0]}, count * length, NULL, err);
    bm_pass_end(&pass);
    free(ids);
    return ok;
}

/* Rounds a slice of the embedding, and gives the tokens in it their new rows. */
static bool tune_embedding_slice(tuning *t, const bm_operand *like, bm_error *err) {
    bm_operand slice = *t->job->network->embedding;
    slice.matrix = bm_matrix_rows(slice.matrix, like->first_row, like->rows, 1);
    slice.first_row = like->first_row;
    slice.rows = like->rows;
    float *values = NULL;
    bool ok = bm_load(&t->loader, &slice, &values, err) && round_or_recall(t, &slice, NULL, values, err);
    for (int64_t token = 0; ok && token < t->pass.state[1].rows; token++) {
        int64_t row = t->pass.ids[token] - slice.first_row;
        if (row >= 0 && row < slice.rows)
            ok = bm_tape_write(&t->pass.state[1], token, 1, values + row * slice.cols, err);
    }
    bm_unload(&t->loader, &slice, values);
    return ok;
}

static bool tune_head_slice(tuning *t, const bm_operand *slice, bm_error *err) {
    bm_product product = {slice, .in = t->pass.state, .same_inputs = slice->first_row > 0};
    float *values = NULL;
    bool ok = bm_load(&t->loader, slice, &values, err) && tune_matrix(t, &product, values, err);
    bm_unload(&t->loader, slice, values);
    return ok;
}

static bool each_slice(tuning *t, const char *stage, bool (*tune)(tuning *t, const bm_operand *slice, bm_error *err),
                       bm_error *err) {
    const bm_network *network = t->job->network;
    bm_progress_start(t->job->machine->observer, stage, "slices", network->head_slices);
    for (int64_t i = 0; i < network->head_slices; i++)
        if (!tune(t, network->head[i], err) || !bm_progress_add(t->job->machine->observer, 1, err))
            return false;
    return true;
}

/* ---- The whole ---- */

static bm_pass pass_of(const bm_tuning_job *job) {
    return (bm_pass){.ids = job->text->ids,
                     job->text->windows,
                     job->text->length,
                     .streams = 2,
                     .one_routing = true,
                     .filler_rows = FILLER_ROWS};
}

static bool tune_embedding(tuning *t, bm_error *err) {
    const bm_network *network = t->job->network;
    if (!grid_of(t->job, network->embedding))
        return bm_pass_begin(&t->pass, err);
    return (!is_tied(network) || t->replaying || measure_tied_head(t, err)) && bm_pass_begin(&t->pass, err) &&
           each_slice(t, "tuning the embedding", tune_embedding_slice, err);
}

static bool tune_head(tuning *t, bm_error *err) {
    const bm_network *network = t->job->network;
    return is_tied(network) || !grid_of(t->job, network->head[0]) ||
           each_slice(t, "tuning the head", tune_head_slice, err);
}

static bool tune_stage(tuning *t, bm_error *err) {
    return bm_pass_run_stage(&t->pass, err);
}

/* Does the work of one layer, or replays it if it was recorded. The head counts as one more layer. */
static bool take_up(tuning *t, int64_t layer, bool (*work)(tuning *t, bm_error *err), bm_error *err) {
    bm_progress_record progress = bm_output_progress(t->job->output);
    t->replaying = layer < progress.layers;
    progress.layers = layer + 1;
    return work(t, err) && (t->replaying || bm_output_record(t->job->output, progress, err));
}

static bool run(tuning *t, bm_gatherer *gatherer, bm_error *err) {
    bm_observer *observer = t->job->machine->observer;
    int32_t layers = t->job->network->stage_count - 2;
    t->replaying = bm_output_progress(t->job->output).layers > 0;
    if (!tune_embedding(t, err) || !tune_stage(t, err))
        return false;
    bm_progress_start(observer, "tuning", "layers", layers);
    for (int32_t layer = 0; layer < layers; layer++)
        if (!take_up(t, layer, tune_stage, err) || !bm_progress_add(observer, 1, err))
            return false;
    return tune_stage(t, err) && (!gatherer || bm_gatherer_finish(gatherer, t->pass.state, err)) &&
           take_up(t, layers, tune_head, err);
}

/* Adds `count` matrices like this one, each fed `tokens`, and gives the bytes that one takes beside the pass's. */
static int64_t add_cost(const bm_tuning_job *job, const bm_operand *matrix, int64_t count, double tokens,
                        bm_tuning_cost *cost) {
    const bm_grid *grid = grid_of(job, matrix);
    if (!grid)
        return 0;
    double rows = (double)matrix->rows, cols = (double)matrix->cols;
    cost->token_operations += (double)count * tokens * 1.5 * cols * cols;
    cost->operations += (double)count * cols * (cols * cols + rows * (8 * cols + ROUNDING_COST));
    int64_t squares = (matrix->expert < 0 ? 2 : 4) * matrix->cols * matrix->cols;
    int64_t work = bm_covariance_work_floats(job->text->windows * job->text->length, matrix->rows, matrix->cols);
    const bm_device device = bm_machine_device(job->machine);
    int64_t tuner = bm_tuner_bytes(&device, grid->scheme, matrix->rows, matrix->cols, bm_pool_size(job->machine->pool));
    cost->outside = bm_max(cost->outside, tuner);
    return (squares + bm_operand_floats(matrix) + work) * (int64_t)sizeof(float) +
           bm_tile_bytes(grid, matrix->rows, matrix->cols) + tuner;
}

bm_tuning_cost bm_tuning_cost_of(const bm_tuning_job *job) {
    const bm_network *network = job->network;
    bm_pass pass = pass_of(job);
    double tokens = (double)(pass.sequences * pass.length);
    bm_tuning_cost cost = {.token_operations = 2 * 2 * tokens * (double)network->active_floats};
    int64_t most = 0;
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++) {
            double share = step->experts ? (double)step->in[BM_IN_CHOICES].width / step->experts : 1;
            for (int i = 0; i < bm_step_projections(step); i++)
                most = bm_max(most,
                              add_cost(job, step->linears[i].matrix, bm_max(step->experts, 1), tokens * share, &cost));
        }
    bm_operand embedding = *network->head[0];
    embedding.weight = network->embedding->weight;
    most = bm_max(most, add_cost(job, &embedding, network->head_slices, 0, &cost));
    if (!is_tied(network))
        most = bm_max(most, add_cost(job, network->head[0], network->head_slices, 0, &cost));
    cost.reserve =
        bm_pass_bytes(network, job->machine, &pass) + bm_max(most, bm_gatherer_bytes(network, (int64_t)tokens));
    int64_t products = job->products == BM_BF16 && !job->machine->accelerator
                           ? bm_bf16_products_bytes(bm_pool_size(job->machine->pool))
                           : 0;
    cost.reserve += products;
    cost.outside += products;
    return cost;
}

bool bm_tune(const bm_tuning_job *job, bm_gatherer *gatherer, bm_error *err) {
    tuning t = {job, .pass = pass_of(job), .watcher = gatherer ? bm_gatherer_hook(gatherer) : (bm_hook){0}};
    t.pass.loader = &t.loader;
    t.pass.hook = (bm_hook){&t, at_product, .output = after_step};
    bm_tuning_cost cost = bm_tuning_cost_of(job);
    bool ok = bm_workspace_open(&t.space, job->machine, cost.reserve, "tuning this model", err);
    t.space.limit -= cost.outside;
    t.space.products = job->products;
    ok = ok && bm_loader_open(&t.loader, job->network, &t.space, false, err) && run(&t, gatherer, err);
    forget_inputs(&t);
    bm_covariance_free(&t.layer, &t.space);
    bm_pass_end(&t.pass);
    bm_loader_close(&t.loader);
    bm_workspace_close(&t.space);
    return ok;
}
