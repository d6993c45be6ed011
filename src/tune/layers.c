#include "tune/layers.h"

#include "base/sizes.h"
#include "engine/sharing.h"
#include "rounding/gptq.h"
#include "rounding/search.h"
#include "tune/covariance.h"
#include "tune/head_shift.h"
#include "tune/posted_tiles.h"
#include "tune/smoothing.h"
#include "tune/streams.h"
#include "tune/teacher.h"
#include "tune/untuned.h"

#include <math.h>
#include <stdlib.h>

#define BORROWED_TOKENS 0.5 /* for each of an expert's inputs */

/* Of one thread's latest inputs, for all the matrices that share them. Each is made when it is first wanted. */
typedef struct {
    bm_covariance covariance;
    bm_tuner *tuner;
    bm_scheme tuner_scheme;
} inputs;

/* What the experts of a step share. It is made before them, and they only read it. */
typedef struct {
    const bm_step *step;
    bm_covariance covariance; /* of all tokens that reach them */
    bm_coupling *downs;       /* of the outputs of their down projections */
    float *emphases[2];       /* [tokens], for gate and up projections and for down projections; or NULL, for ones */
} mixture;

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
    inputs *inputs;          /* by thread; what is not an expert has the first */
    mixture experts;
    float *shift; /* see head_shift.h; NULL before the last layer, and in a job that has none */
} tuning;

/* ---- One matrix ---- */

static void forget_inputs(tuning *t, inputs *in) {
    bm_covariance_free(&in->covariance, &t->space);
    bm_tuner_free(in->tuner);
    in->tuner = NULL;
}

static void forget_experts(tuning *t) {
    bm_covariance_free(&t->experts.covariance, &t->space);
    bm_coupling_free(t->experts.downs);
    bm_give(&t->space, t->experts.emphases[0]);
    bm_give(&t->space, t->experts.emphases[1]);
    t->experts = (mixture){0};
}

static inputs *inputs_of(const tuning *t, const bm_product *product) {
    return &t->inputs[product ? product->worker : 0];
}

static const bm_stage *current_stage(const tuning *t) {
    return &t->job->network->stages[t->pass.stage - 1];
}

static bool has_gradients(const tuning *t, const bm_operand *matrix) {
    return bm_curvature_place_of(&t->gradients.curvature, matrix).blocks != 0;
}

static bool make_tuner(tuning *t, inputs *in, const bm_operand *matrix, bm_scheme scheme, bm_error *err) {
    if (in->tuner && bm_scheme_same_values(scheme, in->tuner_scheme))
        return true;
    bm_tuning settings = bm_tuning_for(scheme, matrix->weight->module.writes_residual);
    settings.narrow = t->job->products != BM_F32;
    if (has_gradients(t, matrix)) {
        settings.damping = t->job->effort->damping;
        settings.cancelling = t->job->effort->cancelling;
        settings.cancel_damping = t->job->effort->cancel_damping;
    }
    float doubt = bm_doubt(in->covariance.cols, in->covariance.tokens);
    settings.damping *= doubt;
    settings.cancel_damping *= doubt;
    bm_tuner_free(in->tuner);
    in->tuner_scheme = scheme;
    in->tuner =
        bm_tuner_new(&t->space.device, in->covariance.hessian, in->covariance.cols, scheme.group, settings, err);
    return in->tuner != NULL;
}

/* The quantized stream always goes by what was written, so a run that is taken up again gives the same bytes. */
static bool recall(tuning *t, const bm_operand *matrix, float *values, bm_error *err) {
    return bm_tuned_tiles_recall(t->job->tuned_tiles, matrix->weight, matrix->expert, matrix->first_row, matrix->rows,
                                 values, err);
}

static bool round_two_sided(tuning *t, const bm_product *product, const float *values, const float *drift, float peak,
                            bm_tile *tile, bm_error *err) {
    const bool shared = bm_curvature_is_shared(product->step, product->matrix);
    const int64_t tokens = product->routed ? product->routed[0] : t->gradients.curvature.tokens;
    bm_coupling *own =
        shared ? NULL : bm_curvature_coupling(&t->gradients.curvature, product->step, product->matrix, tokens, err);
    bool ok = (shared || own) && bm_round_two_sided(t->job->machine->kernels, inputs_of(t, product)->tuner,
                                                    shared ? t->experts.downs : own, values, drift, peak, tile, err);
    bm_coupling_free(own);
    return ok;
}

/* Rounds and writes `values`, and replaces them by the result. `copy` is the same on the device, where `drift` is too.
 * With no covariance, it rounds by the plain search. */
static bool round_matrix(tuning *t, const bm_operand *matrix, const bm_product *product, float *values,
                         const float *copy, const float *drift, bm_error *err) {
    const bm_machine *machine = t->job->machine;
    const bm_grid *grid = bm_tuning_grid(t->job, matrix);
    inputs *in = inputs_of(t, product);
    float peak = 0;
    float *memory =
        bm_take(&t->space, bm_ceil_div(bm_tile_bytes(grid, matrix->rows, matrix->cols), sizeof(float)), err);
    if (!memory)
        return false;
    bm_tile tile = bm_tile_at(memory, grid, matrix->rows, matrix->cols);
    bool ok = !bm_grid_needs_peak(grid) ||
              bm_tuned_tiles_peak(t->job->tuned_tiles, matrix->weight, matrix->expert, &peak, err);
    if (ok && in->covariance.hessian)
        ok = make_tuner(t, in, matrix, grid->scheme, err) &&
             (product && has_gradients(t, matrix)
                  ? round_two_sided(t, product, copy, drift, peak, &tile, err)
                  : bm_round_tuned(machine->kernels, in->tuner, copy, drift, peak, &tile, err));
    else if (ok && !bm_round_search(machine->kernels, values, BM_F32, peak, NULL, &tile))
        ok = bm_fail(err, BITMILL_ERROR_INPUT, "its weights are too large for %s scales; keep it as it is, with --set",
                     bm_dtype_name(grid->scale_type));
    if (!ok)
        bm_error_prefix(err, "%s", matrix->weight->module.name);
    const bool follows = bm_team_follows(machine->team);
    ok = ok && (follows ? bm_post_tile(t->job, t->experts.step, matrix, &tile, values, err)
                        : bm_tuned_tiles_put(t->job->tuned_tiles, matrix->weight, matrix->expert, matrix->first_row,
                                             &tile, err));
    bm_give(&t->space, memory);
    return ok && (follows || recall(t, matrix, values, err));
}

/* Gives NULL in `emphases` if the matrix has no gradients. */
static bool take_emphases(tuning *t, const bm_operand *matrix, float **emphases, bm_error *err) {
    return !has_gradients(t, matrix) || ((*emphases = bm_take(&t->space, t->gradients.curvature.tokens, err)) &&
                                         bm_curvature_emphases(&t->gradients.curvature, matrix, *emphases, err));
}

/* How much each of a product's rows counts, as bm_covariance_of_sums has it. */
typedef struct {
    float *weights; /* [rows]; it owns the memory of both */
    float *emphases;
} weighing;

/* The experts of a wave that a token meets all find the same gap between its sums. Each can cancel only a little of it,
 * and seldom the same, so each takes on most of it. */
static bool weigh_rows(tuning *t, const bm_product *product, weighing *w, bm_error *err) {
    if (!product->routed) {
        bool ok = take_emphases(t, product->matrix, &w->weights, err);
        w->emphases = w->weights;
        return ok;
    }
    const int64_t rows = product->routed[0];
    const float *of_tokens = t->experts.emphases[product->sums != NULL];
    if (!(w->weights = bm_take(&t->space, 2 * rows, err)))
        return false;
    w->emphases = w->weights + rows;
    for (int64_t row = 0; row < rows; row++) {
        const float emphasis = of_tokens ? of_tokens[product->tokens[0][row]] : 1;
        w->weights[row] = emphasis * product->shares[0][row];
        w->emphases[row] = product->company ? emphasis / sqrtf(sqrtf((float)product->company[row])) : emphasis;
    }
    return true;
}

/* An expert has few tokens of its own. Its gate and up projections lean toward all the layer's. */
static bool measure_inputs(tuning *t, const bm_product *product, const weighing *w, bm_error *err) {
    bm_covariance *covariance = &inputs_of(t, product)->covariance;
    if (!product->routed)
        return bm_covariance_of_inputs(covariance, product->in, product->in->rows, w->weights, err);
    return bm_covariance_of_inputs(covariance, product->in, product->routed[0], w->weights, err) &&
           bm_covariance_borrow(covariance, &t->space.device, &t->experts.covariance,
                                BORROWED_TOKENS * (double)covariance->cols, err);
}

static bool measure_sums(tuning *t, const bm_product *product, const weighing *w, const float *values, float *drift,
                         bm_error *err) {
    bm_covariance *covariance = &inputs_of(t, product)->covariance;
    const float *shift = bm_step_closes_stage(current_stage(t), product->step) ? t->shift : NULL;
    return bm_covariance_of_sums(covariance, product, w->weights, w->emphases, shift, values, drift, err) &&
           (!product->routed || bm_covariance_borrow_squares(covariance, &product->in[1],
                                                             BORROWED_TOKENS * (double)product->matrix->cols, err));
}

static bool find_drift(tuning *t, const bm_product *product, const float *values, float *drift, bm_error *err) {
    int64_t rows = product->matrix->rows, cols = product->matrix->cols;
    inputs *in = inputs_of(t, product);
    weighing w = {0};
    bool ok = true;
    if (product->sums || !in->covariance.cross) {
        forget_inputs(t, in);
        ok = weigh_rows(t, product, &w, err) &&
             (product->sums ? measure_sums(t, product, &w, values, drift, err) : measure_inputs(t, product, &w, err));
    }
    bm_give(&t->space, w.weights);
    return ok &&
           (product->sums ||
            bm_device_multiply(&t->space.device, t->job->products, 1, bm_view_of(values, rows, cols),
                               bm_view_of(in->covariance.cross, cols, cols), 0, bm_view_of(drift, rows, cols), err));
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

/* Nothing shares the inputs of an expert's last matrix. */
static bool tune_matrix(tuning *t, const bm_product *product, float *values, bm_error *err) {
    if (!product->same_inputs)
        forget_inputs(t, inputs_of(t, product));
    bool ok = bm_tuning_grid(t->job, product->matrix)
                  ? round_or_recall(t, product->matrix, product, values, err)
                  : !t->job->effort->whole_damage ||
                        bm_foresee_rounding(t->job->tuned_tiles, &t->space, product->matrix, values, err);
    if (product->outputs)
        forget_inputs(t, inputs_of(t, product));
    return ok;
}

/* Any of the step's down projections that is tuned, or any of its other matrices; or NULL. */
static const bm_operand *any_tuned(const tuning *t, const bm_step *step, bool down) {
    for (const bm_linear *linear = step->linears; linear <= bm_expert_down(step, step->experts - 1); linear++)
        if (bm_curvature_is_shared(step, linear->matrix) == down && bm_tuning_grid(t->job, linear->matrix))
            return linear->matrix;
    return NULL;
}

static bool prepare_experts(tuning *t, const bm_mixture *shown, bm_error *err) {
    const bm_curvature *curvature = &t->gradients.curvature;
    const bm_operand *gate = any_tuned(t, shown->step, false), *down = any_tuned(t, shown->step, true);
    mixture *m = &t->experts;
    if (gate && !(take_emphases(t, gate, &m->emphases[0], err) &&
                  bm_covariance_of_inputs(&m->covariance, shown->in, shown->in->rows, m->emphases[0], err)))
        return false;
    return !down || !has_gradients(t, down) ||
           (take_emphases(t, down, &m->emphases[1], err) &&
            (m->downs = bm_curvature_coupling(curvature, shown->step, down, curvature->tokens, err)));
}

static bool before_experts(void *context, const bm_mixture *shown, bm_error *err) {
    tuning *t = context;
    forget_inputs(t, t->inputs);
    t->experts.step = shown->step;
    return (!t->watcher.before_experts || bm_team_follows(t->pass.team) ||
            t->watcher.before_experts(t->watcher.context, shown, err)) &&
           (t->replaying || (bm_curvature_share_experts(&t->gradients.curvature, shown->step, t->pass.team, err) &&
                             prepare_experts(t, shown, err)));
}

static bool after_experts(void *context, const bm_mixture *shown, bm_error *err) {
    (void)shown, (void)err;
    forget_experts(context);
    return true;
}

static bool receive(void *context, const bm_letter *letter, void *data, bm_error *err) {
    const tuning *t = context;
    return letter->subject == BM_LETTER_TILE ? bm_receive_tile(t->job, t->experts.step, letter, data, err)
                                             : bm_gatherer_receive(t->watcher.context, letter, data, err);
}

/* The second stream is given the values as the first has left them. */
static bool at_product(void *context, const bm_product *product, int stream, float *values, bm_error *err) {
    tuning *t = context;
    if (stream)
        return tune_matrix(t, product, values, err);
    bm_smooth_matrix(&t->smoother, current_stage(t), product, values);
    return !t->watcher.product || t->watcher.product(t->watcher.context, product, stream, values, err);
}

/* The gatherer reads only what is cached. */
static bool wants_output(void *context, const bm_step *step) {
    const tuning *t = context;
    return step->table || (step->cached && t->watcher.output) || bm_step_is_smoothed(t->job, current_stage(t), step);
}

static bool after_step(void *context, int32_t layer, const bm_step *step, const bm_tape *out, bm_error *err) {
    tuning *t = context;
    if ((step->table && !bm_foresee_look_up(t->job->tuned_tiles, step, &out[1], err)) ||
        !bm_smooth_output(&t->smoother, current_stage(t), step, out, t->replaying, err))
        return false;
    return !t->watcher.output || t->watcher.output(t->watcher.context, layer, step, out, err);
}

/* ---- The embedding and the head, a slice at a time ---- */

/* A tied embedding is also the head, so it is rounded against the head's inputs in the original model. Where no
 * backward pass has met those, variety counts for more than length, so it takes the start of every window. */
static bool measure_tied_head(tuning *t, bm_error *err) {
    const bm_batch *text = t->job->text;
    int64_t count = text->windows;
    int64_t length = bm_tied_head_length(text);
    int32_t *ids = bm_allocate(count * length, sizeof *ids, err);
    for (int64_t i = 0; ids && i < count; i++)
        memcpy(ids + i * length, text->ids + i * text->length, (size_t)length * sizeof *ids);
    bm_pass pass = {&t->loader, ids, count, .length = length};
    bm_progress_start(t->job->machine->observer, "finding the head's inputs", "layers",
                      t->job->network->stage_count - 2);
    bool ok = ids && bm_pass_run(&pass, err) &&
              bm_covariance_of_inputs(&t->inputs->covariance, (bm_tape[]){pass.state[0], pass.state[0]}, count * length,
                                      NULL, err);
    bm_pass_end(&pass);
    free(ids);
    return ok;
}

/* The same for every plan, so it is kept for the next where the caller has given it a place. */
static bool find_tied_head(tuning *t, bm_error *err) {
    bm_head_inputs *kept = t->job->head_inputs;
    const bm_device *device = &t->space.device;
    const int64_t cols = t->job->network->hidden, bytes = cols * cols * (int64_t)sizeof(float);
    if (t->job->effort->gradients)
        return bm_gradients_head_inputs(&t->gradients, cols, &t->inputs->covariance, err);
    if (kept && kept->tokens && kept->products == t->job->products) {
        t->inputs->covariance =
            (bm_covariance){cols, kept->tokens, .hessian = bm_take_on_device(&t->space, cols * cols, err)};
        return t->inputs->covariance.hessian &&
               bm_device_upload(device, t->inputs->covariance.hessian, kept->hessian, bytes, err);
    }
    if (!measure_tied_head(t, err) ||
        (kept && !bm_device_download(device, kept->hessian, t->inputs->covariance.hessian, bytes, err)))
        return false;
    if (kept)
        *kept = (bm_head_inputs){kept->hessian, t->inputs->covariance.tokens, t->job->products};
    return true;
}

static bool tune_embedding_slice(void *context, const bm_operand *slice, float *values, bm_error *err) {
    tuning *t = context;
    return bm_load_into(&t->loader, slice, values, err) && round_or_recall(t, slice, NULL, values, err) &&
           bm_progress_add(t->job->machine->observer, 1, err);
}

static bool tune_head_slice(tuning *t, const bm_operand *slice, bm_error *err) {
    bm_product product = {slice, .in = t->pass.state, .same_inputs = slice->first_row > 0};
    float *values = NULL;
    bool ok = bm_load(&t->loader, slice, &values, err) && tune_matrix(t, &product, values, err);
    bm_unload(&t->loader, slice, values);
    return ok;
}

/* ---- The whole ---- */

static bool tune_embedding(tuning *t, bm_error *err) {
    const bm_network *network = t->job->network;
    if (!bm_tuning_grid(t->job, network->embedding))
        return bm_pass_begin(&t->pass, err);
    if (bm_has_tied_head(network) && !t->replaying && !find_tied_head(t, err))
        return false;
    bm_progress_start(t->job->machine->observer, "tuning the embedding", "slices", network->head_slices);
    return bm_pass_begin(&t->pass, err) && bm_embed_anew(&t->pass, 1, tune_embedding_slice, t, err);
}

static bool tune_head(tuning *t, bm_error *err) {
    const bm_network *network = t->job->network;
    if (bm_has_tied_head(network) || !bm_tuning_grid(t->job, network->head[0]))
        return true;
    bm_progress_start(t->job->machine->observer, "tuning the head", "slices", network->head_slices);
    for (int64_t i = 0; i < network->head_slices; i++)
        if (!tune_head_slice(t, network->head[i], err) || !bm_progress_add(t->job->machine->observer, 1, err))
            return false;
    return true;
}

/* Only the leader can read back what an earlier run wrote. */
static bool tune_stage(tuning *t, bm_error *err) {
    t->pass.team = t->replaying ? NULL : t->job->machine->team;
    return bm_run_stage_toward(&t->pass, &t->teacher, err);
}

static bool find_shift(tuning *t, bm_error *err) {
    const int64_t side = t->job->network->hidden;
    forget_inputs(t, t->inputs);
    return (t->shift = bm_take(&t->space, side * side, err)) && bm_find_head_shift(t->job, &t->loader, t->shift, err);
}

static bool tune_layer(tuning *t, bm_error *err) {
    const bool last = t->pass.stage == t->job->network->stage_count - 2;
    return (t->replaying || !last || !bm_job_shifts(t->job) || find_shift(t, err)) && tune_stage(t, err);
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
        if (!take_up(t, layer, tune_layer, err) || !bm_streams_keep(&t->streams, &t->pass, err) ||
            !bm_progress_add(observer, 1, err))
            return false;
    t->replaying = bm_output_progress(t->job->output).layers > t->backward_layers + layers; /* recorded with the head */
    return tune_stage(t, err) && (!gatherer || bm_gatherer_finish(gatherer, t->pass.state, err)) &&
           take_up(t, layers, tune_head, err);
}

/* The file is not needed once every layer is rounded, and may be gone by then. */
static bool find_curvature(tuning *t, bm_error *err) {
    t->backward_layers = t->job->network->stage_count - 2;
    bool wanted = t->job->output && bm_output_progress(t->job->output).layers < 2 * t->backward_layers;
    bool ok = bm_team_tell(t->job->machine->team, &wanted, sizeof wanted, err) &&
              (!wanted || bm_tuning_gradients(t->job, &t->gradients, err));
    t->gradients.curvature.space = &t->space;
    return ok;
}

bool bm_tune(const bm_tuning_job *job, bm_gatherer *gatherer, bm_error *err) {
    tuning t = {job, .pass = bm_tuning_pass(job), .watcher = gatherer ? bm_gatherer_hook(gatherer) : (bm_hook){0}};
    t.pass.loader = &t.loader;
    t.smoother = (bm_smoother){job, .loader = &t.loader};
    t.pass.simulation = &t.simulation;
    t.pass.team = job->machine->team;
    bm_tuning_cost cost = {0};
    const int threads = bm_pool_size(job->machine->pool);
    bool ok = (t.inputs = bm_allocate_zeroed(threads, sizeof *t.inputs, err)) &&
              (!job->effort->gradients || find_curvature(&t, err)) && bm_tuning_cost_of(job, &cost, err) &&
              (!job->effort->whole_damage || bm_simulate_output(&t.simulation, job->tuned_tiles, NULL, err)) &&
              bm_workspace_open(&t.space, job->machine, cost.reserve, "tuning this model", err);
    t.pass.hook = (bm_hook){
        &t,          at_product, after_step,  .before_experts = before_experts, after_experts, .at_once = true,
        cost.expert, receive,    wants_output};
    t.space.limit -= cost.outside;
    t.space.products = job->products;
    const bool follows = bm_team_follows(job->machine->team);
    ok = ok && (follows || bm_streams_open(&t.streams, job, gatherer, cost.file_bytes, err));
    ok = ok && (!job->teacher || bm_loader_open(&t.teacher, job->teacher, &t.space, false, err));
    ok = ok && bm_loader_open(&t.loader, job->network, &t.space, false, err) &&
         (follows ? bm_follow(&t.pass, job->text, err)
                  : run(&t, gatherer, err) && bm_dismiss_followers(job->machine->team, err));
    for (int i = 0; t.inputs && i < threads; i++)
        forget_inputs(&t, &t.inputs[i]);
    free(t.inputs);
    forget_experts(&t);
    bm_give(&t.space, t.shift);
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
