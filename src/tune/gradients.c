#include "tune/gradients.h"

#include "engine/backward.h"
#include "engine/head_gradient.h"
#include "output/digest.h"

/* Takes the loss back through the head and the stage before it. */
static bool start_at_head(const bm_tuning_job *job, bm_backward *backward, bm_error *err) {
    bm_pass *pass = &backward->pass;
    bm_progress_start(job->machine->observer, "drawing labels", "slices", job->network->head_slices);
    float *labels = bm_take(pass->loader->space, pass->state->rows, err);
    bool ok =
        labels && bm_head_gradient(pass->loader, pass->state, job->text, (int32_t *)labels, &backward->gradient, err);
    bm_give(pass->loader->space, labels);
    return ok && bm_backward_run_stage(backward, err);
}

static bool start_at_slot(bm_backward *backward, const bm_curvature *curvature, int slot, bm_error *err) {
    backward->gradient = bm_tape_move(backward->pass.state); /* it has the right shape */
    return bm_curvature_restore(curvature, slot, &backward->gradient, err);
}

/* The slots take turns, so the one that the file's record stands for is never the one being written. */
static bool take_layer_back(const bm_tuning_job *job, bm_backward *backward, const bm_curvature *curvature,
                            bm_error *err) {
    const int64_t done = job->network->stage_count - backward->stage;
    return bm_curvature_clear(curvature, &job->network->stages[backward->stage - 1], err) &&
           bm_backward_run_stage(backward, err) &&
           bm_curvature_save(curvature, (int)(done % 2), &backward->gradient, err) &&
           bm_output_record_gradients(job->output, done, err) && bm_progress_add(job->machine->observer, 1, err);
}

static bm_digest key_of(const bm_tuning_job *job, const bm_curvature *curvature) {
    const bm_name method =
        bm_name_of("%s %s %s", BITMILL_VERSION, job->effort->name, bm_dtype_name(job->gradient_products));
    const bm_digest key = bm_digest_more((bm_digest){0}, method.text, strlen(method.text));
    return bm_digest_more(key, curvature->places, (size_t)job->network->operand_count * sizeof *curvature->places);
}

bool bm_take_gradients(const bm_tuning_job *job, bm_loader *loader, bm_curvature *curvature, bm_error *err) {
    const int64_t layers = job->network->stage_count - 2, bytes = curvature->floats * (int64_t)sizeof(float);
    int64_t done = 0;
    if (!(curvature->file = bm_output_gradients(job->output, key_of(job, curvature), bytes, &done, err)))
        return false;
    if (done >= layers)
        return bm_output_record_gradients(job->output, layers, err);
    loader->space->products = job->gradient_products;
    bm_backward backward = {.pass = bm_tuning_backward_pass(job)};
    backward.pass.loader = loader;
    backward.pass.hook = (bm_hook){curvature, .gradient = bm_curvature_add};
    bm_progress_start(job->machine->observer, "running the original", "layers", layers - done);
    bool ok = bm_backward_begin(&backward, (int32_t)(done ? 1 + layers - done : layers + 2), err) &&
              (done ? start_at_slot(&backward, curvature, (int)(done % 2), err) : start_at_head(job, &backward, err));
    if (ok)
        bm_progress_start(job->machine->observer, "finding gradients", "layers", layers - done);
    while (ok && backward.stage > 1)
        ok = take_layer_back(job, &backward, curvature, err);
    bm_backward_end(&backward);
    loader->space->products = job->products;
    return ok;
}
