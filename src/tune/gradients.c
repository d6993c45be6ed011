#include "tune/gradients.h"

#include "base/sizes.h"
#include "engine/backward.h"
#include "engine/head_gradient.h"
#include "engine/sharing.h"
#include "output/digest.h"
#include "tune/job.h"
#include "tune/kept_inputs.h"

/* The file's record. Behind the curvature lie the Hessian of a tied head's inputs, and two slots for the prices so far.
 */
typedef struct {
    int32_t stages; /* taken back, not counting the last, which goes with the head */
    int32_t priced; /* 1 + the method that all of those were priced for, or 0 */
} progress;

typedef struct {
    const bm_gradient_job *job;
    bm_gradients *gradients;
    bm_curvature *curvature; /* NULL without a file */
    progress at;
    bm_workspace space;
    bm_loader loader;
    bm_backward backward;
    bm_kept_inputs inputs;
    bm_pricer pricer;
} taking;

static int64_t bytes_of(int64_t floats) {
    return floats * (int64_t)sizeof(float);
}

static int64_t price_bytes(const bm_gradient_job *job) {
    return (int64_t)(job->network->source->weights.count * sizeof(bm_price));
}

static int64_t head_floats(const bm_network *network) {
    return bm_has_tied_head(network) ? network->hidden * network->hidden : 0;
}

static int64_t file_bytes_of(const bm_gradient_job *job, const bm_curvature *curvature) {
    return bytes_of(curvature->floats + head_floats(job->network)) + 2 * price_bytes(job);
}

static int32_t layers_of(const bm_gradient_job *job) {
    return job->network->stage_count - 2;
}

static bm_pass pass_of(const bm_gradient_job *job) {
    return (bm_pass){.ids = job->text->ids,
                     job->text->windows,
                     job->text->length,
                     .streams = 1,
                     .filler_rows = job->path ? job->effort->filler_rows : 0,
                     .team = job->team};
}

/* ---- The cost ---- */

int64_t bm_products_bytes(const bm_machine *machine, bm_dtype products) {
    return machine->accelerator ? 0 : bm_products_extra_bytes(products, bm_pool_size(machine->pool));
}

bool bm_gradient_cost_of(const bm_gradient_job *job, bm_gradient_cost *cost, bm_error *err) {
    const bm_network *network = job->network;
    const bm_pass pass = pass_of(job);
    const int64_t tokens = pass.sequences * pass.length, products = bm_products_bytes(job->machine, job->products);
    bm_curvature curvature = {0};
    bool ok = !job->path || bm_curvature_lay_out(&curvature, network, job->effort, tokens, err);
    *cost = (bm_gradient_cost){.kept_bytes = bm_kept_inputs_bytes(network, tokens)};
    int64_t beside = bytes_of(curvature.adding_floats);
    cost->expert_bytes = bm_max(beside, job->prices ? bm_pricer_expert_bytes(network, tokens) : 0);
    if (job->prices)
        beside = bm_pricer_bytes(network, job->machine, tokens, job->pricing, &cost->outside) + beside;
    beside += bytes_of(curvature.choices);
    cost->outside +=
        products + bytes_of(curvature.choices) + network->operand_count * (int64_t)sizeof(bm_curvature_place);
    const int64_t head =
        job->path && head_floats(network)
            ? bytes_of(3 * head_floats(network) + bm_covariance_work_floats(tokens, network->hidden, network->hidden)) +
                  bm_loader_bytes(network, job->machine)
            : 0;
    cost->reserve = bm_max(bm_backward_bytes(network, job->machine, &pass), head) + beside + bytes_of(tokens) +
                    products + network->operand_count * (int64_t)sizeof(bm_curvature_place);
    cost->file_bytes = job->path ? file_bytes_of(job, &curvature) : 0;
    bm_curvature_free(&curvature);
    return ok;
}

/* ---- The pass ---- */

static bool at_gradient(void *context, const bm_gradient *gradient, bm_error *err) {
    taking *t = context;
    return (!t->curvature || bm_curvature_add(t->curvature, gradient, err)) &&
           (!t->job->prices || bm_price_matrix(&t->pricer, gradient, err));
}

static bool after_experts(void *context, const bm_mixture *mixture, bm_error *err) {
    taking *t = context;
    return (!t->job->prices || bm_price_experts(&t->pricer, mixture->step, t->job->team, err)) &&
           (!t->curvature || bm_curvature_end_experts(t->curvature, mixture->step, t->job->team, err));
}

static bool receive(void *context, const bm_letter *letter, void *data, bm_error *err) {
    return bm_curvature_receive(((const taking *)context)->curvature, letter, data, err);
}

static bool keep_head_inputs(taking *t, bm_error *err) {
    const int64_t floats = head_floats(t->job->network);
    if (!t->curvature || !floats)
        return true;
    const bm_tape *states = t->backward.pass.state;
    bm_covariance covariance = {0};
    float *hessian = bm_take(&t->space, floats, err);
    bool ok = hessian && bm_covariance_of_inputs(&covariance, (bm_tape[]){*states, *states}, states->rows, NULL, err) &&
              bm_device_download(&t->space.device, hessian, covariance.hessian, bytes_of(floats), err) &&
              bm_file_write(t->curvature->file, bytes_of(t->curvature->floats), hessian, bytes_of(floats), err);
    bm_covariance_free(&covariance, &t->space);
    bm_give(&t->space, hessian);
    return ok;
}

bool bm_gradients_head_inputs(const bm_gradients *gradients, int64_t hidden, bm_covariance *covariance, bm_error *err) {
    const bm_curvature *curvature = &gradients->curvature;
    const int64_t floats = hidden * hidden;
    float *hessian = bm_take(curvature->space, floats, err);
    *covariance = (bm_covariance){hidden, .tokens = curvature->tokens};
    bool ok = hessian && (covariance->hessian = bm_take_on_device(curvature->space, floats, err)) &&
              bm_file_read(curvature->file, bytes_of(curvature->floats), hessian, bytes_of(floats), err) &&
              bm_device_upload(&curvature->space->device, covariance->hessian, hessian, bytes_of(floats), err);
    bm_give(curvature->space, hessian);
    return ok;
}

/* Takes the loss back through the head and the stage before it. */
static bool start_at_head(taking *t, bm_error *err) {
    const bm_gradient_job *job = t->job;
    bm_pass *pass = &t->backward.pass;
    bm_progress_start(job->machine->observer, "drawing labels", "slices",
                      job->network->head_slices * (job->prices ? 2 : 1));
    int32_t *labels = (int32_t *)bm_take(&t->space, pass->state->rows, err);
    bool ok =
        labels && keep_head_inputs(t, err) &&
        (pass->team ? bm_share_head_gradient(pass, job->text, labels, &t->backward.gradient, err)
                    : bm_head_gradient(&t->loader, pass->state, job->text, 0, labels, &t->backward.gradient, err)) &&
        (!job->prices ||
         (bm_tape_bring_to_host(pass->state, err) && bm_price_head(&t->pricer, pass->state, labels, err)));
    bm_give(&t->space, (float *)labels);
    return ok && bm_backward_run_stage(&t->backward, err);
}

static bool start_at_slot(taking *t, bm_error *err) {
    t->backward.gradient = bm_tape_move(t->backward.pass.state); /* it has the right shape */
    return bm_curvature_restore(t->curvature, t->at.stages % 2, &t->backward.gradient, err);
}

static int64_t price_slot(const taking *t) {
    return bytes_of(t->curvature->floats + head_floats(t->job->network)) + t->at.stages % 2 * price_bytes(t->job);
}

static bool tell_journal(const taking *t, bm_error *err) {
    if (!t->job->output)
        return true;
    bm_progress_record record = bm_output_progress(t->job->output);
    record.layers = bm_max(record.layers, bm_min(t->at.stages, layers_of(t->job)));
    return bm_output_record(t->job->output, record, err);
}

/* The slots take turns, so the one that the record stands for is never the one being written. */
static bool record_stage(taking *t, bm_error *err) {
    const bm_gradient_job *job = t->job;
    t->at = (progress){t->at.stages + 1, job->prices ? 1 + (int32_t)job->pricing : 0};
    return !t->curvature ||
           (bm_curvature_save(t->curvature, t->at.stages % 2, &t->backward.gradient, err) &&
            (!job->prices || bm_file_write(t->curvature->file, price_slot(t), job->prices, price_bytes(job), err)) &&
            bm_workfile_record(&t->gradients->file, &t->at, sizeof t->at, err) && tell_journal(t, err));
}

static bool take_stage_back(taking *t, bm_error *err) {
    const int32_t stage = t->backward.stage - 1;
    return (!t->curvature || (bm_curvature_clear(t->curvature, &t->job->network->stages[stage], err) &&
                              bm_curvature_add_output(t->curvature, stage, &t->backward.gradient, err))) &&
           bm_backward_run_stage(&t->backward, err) &&
           (stage || bm_price_embedding(&t->pricer, &t->backward.gradient, err)) && record_stage(t, err) &&
           bm_progress_add(t->job->machine->observer, stage > 0, err);
}

/* The inputs are gone by the time that the output is written, so they share its room. */
static bool run_forward(taking *t, int32_t stages, int64_t file_bytes, bm_error *err) {
    const bm_gradient_job *job = t->job;
    if (t->curvature &&
        !bm_kept_inputs_open(&t->inputs, job->path, t->gradients->file.key, file_bytes, &t->backward, stages, err))
        return false;
    const int32_t layers = (int32_t)(bm_min(stages - 1, layers_of(job)) - bm_max(t->backward.pass.stage - 1, 0));
    if (layers > 0 && t->at.stages)
        bm_note(job->machine->observer,
                "the backward pass no longer has its inputs, so it runs %d layer%s forward again", layers,
                layers == 1 ? "" : "s");
    if (layers > 0)
        bm_progress_start(job->machine->observer, "running the original", "layers", layers);
    return bm_backward_begin(&t->backward, stages, err);
}

static bool open_pass(taking *t, bm_gradient_cost *cost, bm_error *err) {
    const bm_gradient_job *job = t->job;
    t->backward.pass = pass_of(job);
    t->backward.pass.loader = &t->loader;
    t->pricer = (bm_pricer){&t->loader, job->text, job->pricing, .prices = job->prices};
    if (!bm_gradient_cost_of(job, cost, err) ||
        !bm_workspace_open(&t->space, job->machine, cost->reserve,
                           job->prices ? "measuring this model" : "tuning this model", err))
        return false;
    t->backward.pass.hook = (bm_hook){t,
                                      .gradient = at_gradient,
                                      .after_expert_gradients = after_experts,
                                      .at_once = true,
                                      .needs = {.reserve = cost->expert_bytes},
                                      .receive = receive,
                                      .ignores_inputs = !job->prices};
    t->space.limit -= cost->outside;
    t->space.products = job->products;
    return bm_loader_open(&t->loader, job->network, &t->space, false, err);
}

/* Prices also need the first stage, which leads from the embedding. */
static bool run(taking *t, bm_error *err) {
    const bm_gradient_job *job = t->job;
    const int32_t layers = layers_of(job), done = t->at.stages;
    bm_gradient_cost cost;
    bool ok = open_pass(t, &cost, err) && run_forward(t, done ? 1 + layers - done : layers + 2, cost.file_bytes, err) &&
              (done ? start_at_slot(t, err) : start_at_head(t, err));
    if (ok)
        bm_progress_start(job->machine->observer, "finding gradients", "layers", layers - done);
    while (ok && t->backward.stage > (job->prices ? 0 : 1))
        ok = take_stage_back(t, err);
    return ok;
}

/* ---- The file ---- */

static bm_digest key_of(const bm_gradient_job *job, const bm_curvature *curvature) {
    const bm_name method = bm_name_of("%s %s", BITMILL_VERSION, bm_dtype_name(job->products));
    const bm_digest key = bm_digest_more(job->origin, method.text, strlen(method.text));
    return bm_digest_more(key, curvature->places, (size_t)job->network->operand_count * sizeof *curvature->places);
}

static bool open_file(taking *t, bm_error *err) {
    const bm_gradient_job *job = t->job;
    bm_workfile *file = &t->gradients->file;
    bm_curvature *curvature = &t->gradients->curvature;
    if (!bm_curvature_lay_out(curvature, job->network, job->effort, job->text->windows * job->text->length, err) ||
        !bm_workfile_open(file, job->path, key_of(job, curvature), file_bytes_of(job, curvature), &t->at, sizeof t->at,
                          err))
        return false;
    const bool serves = t->at.stages && (!job->prices || t->at.priced == 1 + (int32_t)job->pricing);
    t->at = serves ? t->at : (progress){0};
    if (!serves && job->spares_other)
        return true;
    t->curvature = curvature;
    curvature->file = &file->file;
    curvature->space = &t->space;
    return serves ? !job->prices || bm_file_read(&file->file, price_slot(t), job->prices, price_bytes(job), err)
                  : bm_workfile_create(file, job->path, job->beside, "start again with --force --effort fast", err);
}

static bool lead(taking *t, bm_error *err) {
    const bm_gradient_job *job = t->job;
    if (job->path && !open_file(t, err))
        return false;
    if (t->at.stages && job->prices)
        bm_note(job->machine->observer, "going on from the gradients that an earlier run found");
    bool has_curvature = t->curvature != NULL;
    return bm_team_tell(job->team, &has_curvature, sizeof has_curvature, err) &&
           (t->at.stages >= layers_of(job) + (job->prices != NULL) ? tell_journal(t, err) : run(t, err)) &&
           bm_dismiss_followers(job->team, err) && (!t->curvature || bm_kept_inputs_remove(&t->inputs, job->path, err));
}

/* A follower's file is only for bm_curvature_share_experts to fill. */
static bool follow(taking *t, bm_error *err) {
    const bm_gradient_job *job = t->job;
    bm_curvature *curvature = &t->gradients->curvature;
    bool has_curvature = false;
    bm_gradient_cost cost;
    if (!bm_team_tell(job->team, &has_curvature, sizeof has_curvature, err) ||
        !bm_curvature_lay_out(curvature, job->network, job->effort, job->text->windows * job->text->length, err) ||
        !bm_open_scratch_file(&t->gradients->file.file, "a layer's gradients (set TMPDIR to move them)", err))
        return false;
    t->curvature = has_curvature ? curvature : NULL;
    curvature->file = &t->gradients->file.file;
    curvature->space = &t->space;
    return open_pass(t, &cost, err) && bm_follow(&t->backward.pass, job->text, err);
}

bool bm_take_gradients(const bm_gradient_job *job, bm_gradients *gradients, bm_error *err) {
    taking t = {job, .gradients = gradients};
    bool ok = bm_team_follows(job->team) ? follow(&t, err) : lead(&t, err);
    gradients->curvature.space = NULL;
    bm_kept_inputs_close(&t.inputs);
    bm_pricer_end(&t.pricer);
    bm_backward_end(&t.backward);
    bm_loader_close(&t.loader);
    bm_workspace_close(&t.space);
    return ok;
}

void bm_gradients_close(bm_gradients *gradients) {
    bm_workfile_close(&gradients->file);
    bm_curvature_free(&gradients->curvature);
}
