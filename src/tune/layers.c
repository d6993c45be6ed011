#include "tune/layers.h"

#include "base/sizes.h"
#include "rounding/gptq.h"
#include "rounding/search.h"
#include "tune/covariance.h"
#include "tune/smoothing.h"
#include "tune/streams.h"
#include "tune/teacher.h"
#include "tune/untuned.h"

#include <stdlib.h>

enum { HEAD_TOKENS = 8192 }; /* the fewest for a tied head, if the text has them */
#define BORROWED_TOKENS 0.5  /* for each of an expert's inputs */

typedef struct {
    const bm_tuning_job *job;
    bm_workspace space;
    bm_loader loader, teacher;
    bm_pass pass;
    bm_simulation simulation;
    bm_gradients gradients;
    bm_smoother smoother;
    bm_streams streams;
    int64_t backward_layers; /* those of the output's recorded layers that stand for the backward pass */
    bool replaying;          /* what it meets was written by an earlier run */
    bm_hook watcher;         /* the gatherer's */

    /* Of the latest inputs, for all the matrices that share them. Each is made when it is first wanted. */
    bm_covariance covariance;
    bm_tuner *tuner;
    bm_scheme tuner_scheme;
    bm_covariance layer; /* of all tokens that reach the current layer's experts */
    bm_coupling *downs;  /* of the outputs of those experts' down projections */
} tuning;

/* ---- One matrix ---- */

static void forget_inputs(tuning *t) {
    bm_covariance_free(&t->covariance, &t->space);
    bm_tuner_free(t->tuner);
    t->tuner = NULL;
}

static void forget_layer(tuning *t) {
    bm_covariance_free(&t->layer, &t->space);
    bm_coupling_free(t->downs);
    t->downs = NULL;
}

static bool has_gradients(const tuning *t, const bm_operand *matrix) {
    return bm_curvature_place_of(&t->gradients.curvature, matrix).blocks != 0;
}

static bool make_tuner(tuning *t, const bm_operand *matrix, bm_scheme scheme, bm_error *err) {
    if (t->tuner && bm_scheme_same_values(scheme, t->tuner_scheme))
        return true;
    bm_tuning settings = bm_tuning_for(scheme, matrix->weight->module.writes_residual);
    settings.narrow = t->job->products != BM_F32;
    if (has_gradients(t, matrix)) {
        settings.damping = t->job->effort->damping;
        settings.cancelling = t->job->effort->cancelling;
        settings.cancel_damping = t->job->effort->cancel_damping;
    }
    float doubt = bm_doubt(t->covariance.cols, t->covariance.tokens);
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

static bool round_two_sided(tuning *t, const bm_product *product, const float *values, const float *drift, float peak,
                            bm_tile *tile, bm_error *err) {
    const bool shared = bm_curvature_is_shared(product->step, product->matrix);
    const int64_t tokens = product->routed && !shared ? product->routed[0] : t->gradients.curvature.tokens;
    bm_coupling *own = NULL, **coupling = shared ? &t->downs : &own;
    if (!*coupling)
        *coupling = bm_curvature_coupling(&t->gradients.curvature, product->step, product->matrix, tokens, err);
    bool ok =
        *coupling && bm_round_two_sided(t->job->machine->kernels, t->tuner, *coupling, values, drift, peak, tile, err);
    bm_coupling_free(own);
    return ok;
}

/* Rounds and writes `values`, and replaces them by the result. `copy` is the same on the device, where `drift` is too.
 * With no covariance, it rounds by the plain search. */
static bool round_matrix(tuning *t, const bm_operand *matrix, const bm_product *product, float *values,
                         const float *copy, const float *drift, bm_error *err) {
    const bm_machine *machine = t->job->machine;
    const bm_grid *grid = bm_tuning_grid(t->job, matrix);
    float peak = 0;
    float *memory =
        bm_take(&t->space, bm_ceil_div(bm_tile_bytes(grid, matrix->rows, matrix->cols), sizeof(float)), err);
    if (!memory)
        return false;
    bm_tile tile = bm_tile_at(memory, grid, matrix->rows, matrix->cols);
    bool ok = !bm_grid_needs_peak(grid) ||
              bm_tuned_tiles_peak(t->job->tuned_tiles, matrix->weight, matrix->expert, &peak, err);
    if (ok && t->covariance.hessian)
        ok = make_tuner(t, matrix, grid->scheme, err) &&
             (product && has_gradients(t, matrix)
                  ? round_two_sided(t, product, copy, drift, peak, &tile, err)
                  : bm_round_tuned(machine->kernels, t->tuner, copy, drift, peak, &tile, err));
    else if (ok && !bm_round_search(machine->kernels, values, BM_F32, peak, NULL, &tile))
        ok = bm_fail(err, BITMILL_ERROR_INPUT, "its weights are too large for %s scales; keep it as it is, with --set",
                     bm_dtype_name(grid->scale_type));
    if (!ok)
        bm_error_prefix(err, "%s", matrix->weight->module.name);
    ok = ok && bm_tuned_tiles_put(t->job->tuned_tiles, matrix->weight, matrix->expert, matrix->first_row, &tile, err);
    bm_give(&t->space, memory);
    return ok && recall(t, matrix, values, err);
}

/* How much each of a product's rows counts. Each array may be NULL, for ones. */
typedef struct {
    float *of_tokens;      /* [tokens]: the emphasis of each token. It owns the memory of the others */
    const float *emphases; /* [rows]: that of each row's token */
    const float *weights;  /* [rows]: that, times the row's share */
} weighing;

static bool weigh_rows(tuning *t, const bm_product *product, weighing *w, bm_error *err) {
    const int64_t tokens = t->gradients.curvature.tokens;
    *w = (weighing){.weights = product->shares ? product->shares[0] : NULL};
    if (!has_gradients(t, product->matrix))
        return true;
    if (!(w->of_tokens = bm_take(&t->space, 3 * tokens, err)) ||
        !bm_curvature_emphases(&t->gradients.curvature, product->matrix, w->of_tokens, err))
        return false;
    float *emphases = w->of_tokens + tokens, *weights = emphases + tokens;
    for (int64_t row = 0; product->shares && row < product->routed[0]; row++) {
        emphases[row] = w->of_tokens[product->tokens[0][row]];
        weights[row] = emphases[row] * product->shares[0][row];
    }
    w->emphases = product->shares ? emphases : w->of_tokens;
    w->weights = product->shares ? weights : w->of_tokens;
    return true;
}

/* An expert has few tokens of its own. Its gate and up projections lean toward all the layer's. */
static bool measure_inputs(tuning *t, const bm_product *product, const weighing *w, bm_error *err) {
    if (!product->routed)
        return bm_covariance_of_inputs(&t->covariance, product->in, product->in->rows, w->weights, err);
    if ((!t->layer.hessian &&
         !bm_covariance_of_inputs(&t->layer, product->layer_in, product->layer_in->rows, w->of_tokens, err)) ||
        !bm_covariance_of_inputs(&t->covariance, product->in, product->routed[0], w->weights, err))
        return false;
    return bm_covariance_borrow(&t->covariance, &t->space.device, &t->layer,
                                BORROWED_TOKENS * (double)t->covariance.cols, err);
}

static bool measure_sums(tuning *t, const bm_product *product, const weighing *w, const float *values, float *drift,
                         bm_error *err) {
    return bm_covariance_of_sums(&t->covariance, product, w->weights, w->emphases, values, drift, err) &&
           (!product->routed || bm_covariance_borrow_squares(&t->covariance, &product->in[1],
                                                             BORROWED_TOKENS * (double)product->matrix->cols, err));
}

static bool find_drift(tuning *t, const bm_product *product, const float *values, float *drift, bm_error *err) {
    int64_t rows = product->matrix->rows, cols = product->matrix->cols;
    weighing w = {0};
    bool ok = true;
    if (product->sums || !t->covariance.cross) {
        forget_inputs(t);
        ok = weigh_rows(t, product, &w, err) &&
             (product->sums ? measure_sums(t, product, &w, values, drift, err) : measure_inputs(t, product, &w, err));
    }
    bm_give(&t->space, w.of_tokens);
    return ok &&
           (product->sums ||
            bm_device_multiply(&t->space.device, t->job->products, 1, bm_view_of(values, rows, cols),
                               bm_view_of(t->covariance.cross, cols, cols), 0, bm_view_of(drift, rows, cols), err));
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
              round_matrix(t, matrix, product, values, copy.address, drift, err);
    bm_give_on_device(&t->space, drift);
    bm_upload_close(&copy, &t->space.device);
    return ok;
}

static bool tune_matrix(tuning *t, const bm_product *product, float *values, bm_error *err) {
    if (!product->same_inputs)
        forget_inputs(t);
    if (bm_tuning_grid(t->job, product->matrix))
        return round_or_recall(t, product->matrix, product, values, err);
    return !t->job->effort->whole_damage ||
           bm_foresee_rounding(t->job->tuned_tiles, &t->space, product->matrix, values, err);
}

static const bm_stage *current_stage(const tuning *t) {
    return &t->job->network->stages[t->pass.stage - 1];
}

/* The second stream is given the values as the first has left them. */
static bool at_product(void *context, const bm_product *product, int stream, float *values, bm_error *err) {
    tuning *t = context;
    if (stream)
        return tune_matrix(t, product, values, err);
    bm_smooth_matrix(&t->smoother, current_stage(t), product, values);
    return !t->watcher.product || t->watcher.product(t->watcher.context, product, stream, values, err);
}

static bool after_step(void *context, int32_t layer, const bm_step *step, const bm_tape *out, bm_error *err) {
    tuning *t = context;
    forget_layer(t);
    if ((step->table && !bm_foresee_look_up(t->job->tuned_tiles, step, &out[1], err)) ||
        !bm_smooth_output(&t->smoother, current_stage(t), step, out, t->replaying, err))
        return false;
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

/* The same for every plan, so it is kept for the next where the caller has given it a place. */
static bool find_tied_head(tuning *t, bm_error *err) {
    bm_head_inputs *kept = t->job->head_inputs;
    const bm_device *device = &t->space.device;
    const int64_t cols = t->job->network->hidden, bytes = cols * cols * (int64_t)sizeof(float);
    if (kept && kept->tokens && kept->products == t->job->products) {
        t->covariance = (bm_covariance){cols, kept->tokens, .hessian = bm_take_on_device(&t->space, cols * cols, err)};
        return t->covariance.hessian && bm_device_upload(device, t->covariance.hessian, kept->hessian, bytes, err);
    }
    if (!measure_tied_head(t, err) ||
        (kept && !bm_device_download(device, kept->hessian, t->covariance.hessian, bytes, err)))
        return false;
    if (kept)
        *kept = (bm_head_inputs){kept->hessian, t->covariance.tokens, t->job->products};
    return true;
}

/* Rounds a slice of the embedding, and gives the tokens in it their new rows. */
static bool tune_embedding_slice(tuning *t, const bm_operand *like, bm_error *err) {
    const bm_operand slice = bm_embedding_slice(t->job->network, like);
    float *values = NULL;
    bool ok = bm_load(&t->loader, &slice, &values, err) && round_or_recall(t, &slice, NULL, values, err) &&
              bm_embed_slice(&slice, values, t->pass.ids, &t->pass.state[1], err);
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

static bool tune_embedding(tuning *t, bm_error *err) {
    const bm_network *network = t->job->network;
    if (!bm_tuning_grid(t->job, network->embedding))
        return bm_pass_begin(&t->pass, err);
    return (!bm_has_tied_head(network) || t->replaying || find_tied_head(t, err)) && bm_pass_begin(&t->pass, err) &&
           each_slice(t, "tuning the embedding", tune_embedding_slice, err);
}

static bool tune_head(tuning *t, bm_error *err) {
    const bm_network *network = t->job->network;
    return bm_has_tied_head(network) || !bm_tuning_grid(t->job, network->head[0]) ||
           each_slice(t, "tuning the head", tune_head_slice, err);
}

static bool tune_stage(tuning *t, bm_error *err) {
    return bm_run_stage_toward(&t->pass, &t->teacher, err);
}

/* Does the work of one layer, or replays it if it was recorded. The head counts as one more layer. */
static bool take_up(tuning *t, int64_t layer, bool (*work)(tuning *t, bm_error *err), bm_error *err) {
    bm_progress_record progress = bm_output_progress(t->job->output);
    t->replaying = t->backward_layers + layer < progress.layers;
    progress.layers = t->backward_layers + layer + 1;
    return work(t, err) && (t->replaying || bm_output_record(t->job->output, progress, err));
}

static bool run(tuning *t, bm_gatherer *gatherer, bm_error *err) {
    bm_observer *observer = t->job->machine->observer;
    int32_t layers = t->job->network->stage_count - 2;
    const int64_t rounded = bm_output_progress(t->job->output).layers - t->backward_layers;
    t->replaying = rounded > 0;
    if (!bm_streams_restore(&t->streams, &t->pass, rounded, err) ||
        (!t->pass.stage && !(tune_embedding(t, err) && tune_stage(t, err))))
        return false;
    bm_progress_start(observer, "tuning", "layers", layers + 1 - t->pass.stage);
    for (int32_t layer = t->pass.stage - 1; layer < layers; layer++)
        if (!take_up(t, layer, tune_stage, err) || !bm_streams_keep(&t->streams, &t->pass, err) ||
            !bm_progress_add(observer, 1, err))
            return false;
    t->replaying = bm_output_progress(t->job->output).layers > t->backward_layers + layers; /* recorded with the head */
    return tune_stage(t, err) && (!gatherer || bm_gatherer_finish(gatherer, t->pass.state, err)) &&
           take_up(t, layers, tune_head, err);
}

/* The file is not needed once every layer is rounded, and may be gone by then. */
static bool find_curvature(tuning *t, bm_error *err) {
    t->backward_layers = t->job->network->stage_count - 2;
    bool ok = bm_output_progress(t->job->output).layers >= 2 * t->backward_layers ||
              bm_tuning_gradients(t->job, &t->gradients, err);
    t->gradients.curvature.space = &t->space;
    return ok;
}

bool bm_tune(const bm_tuning_job *job, bm_gatherer *gatherer, bm_error *err) {
    tuning t = {job, .pass = bm_tuning_pass(job), .watcher = gatherer ? bm_gatherer_hook(gatherer) : (bm_hook){0}};
    t.pass.loader = &t.loader;
    t.smoother = (bm_smoother){job, .loader = &t.loader};
    t.pass.hook = (bm_hook){&t, at_product, .output = after_step};
    t.pass.simulation = &t.simulation;
    bm_tuning_cost cost = {0};
    bool ok = (!job->effort->gradients || find_curvature(&t, err)) && bm_tuning_cost_of(job, &cost, err) &&
              (!job->effort->whole_damage || bm_simulate_output(&t.simulation, job->tuned_tiles, NULL, err)) &&
              bm_workspace_open(&t.space, job->machine, cost.reserve, "tuning this model", err);
    t.space.limit -= cost.outside;
    t.space.products = job->products;
    ok = ok && bm_streams_open(&t.streams, job, gatherer, cost.file_bytes, err);
    ok = ok && (!job->teacher || bm_loader_open(&t.teacher, job->teacher, &t.space, false, err));
    ok = ok && bm_loader_open(&t.loader, job->network, &t.space, false, err) && run(&t, gatherer, err);
    forget_inputs(&t);
    forget_layer(&t);
    bm_smoother_end(&t.smoother);
    bm_streams_close(&t.streams);
    bm_gradients_close(&t.gradients);
    bm_simulation_close(&t.simulation);
    bm_pass_end(&t.pass);
    bm_loader_close(&t.teacher);
    bm_loader_close(&t.loader);
    bm_workspace_close(&t.space);
    return ok;
}
