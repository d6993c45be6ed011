#include "measure/compare.h"

#include "base/sizes.h"
#include "base/sort.h"
#include "engine/head.h"
#include "engine/pass.h"

#include <math.h>
#include <stdlib.h>

_Static_assert((int)BM_MAX_COMPARED <= (int)BM_MAX_READOUTS, "all heads are read in one sweep");

typedef struct {
    bm_loader loader;
    bm_simulation simulation;
    bm_pass pass;
    bm_tape scored; /* the final states of the batch's scored positions */
    bm_token_score *scores;
    int64_t *expert_tokens;
} runner;

static int64_t reserve_for(const bm_network *network, const bm_machine *machine, const bm_pass *sizes, int count) {
    int64_t tokens = sizes->sequences * sizes->length;
    int64_t pass = bm_pass_bytes(network, machine, sizes) - bm_loader_bytes(network, machine);
    int64_t errors = bm_sweep_floats(tokens, 2 * network->widest_state, 0) * (int64_t)sizeof(float);
    return bm_max(bm_max(pass, errors), bm_head_bytes(network, machine, tokens, count));
}

int64_t bm_compare_bytes(const bm_network *network, const bm_machine *machine, int64_t windows, int64_t length,
                         int count) {
    int64_t each = bm_loader_bytes(network, machine) + windows * length * (int64_t)sizeof(bm_token_score);
    bm_pass sizes = {.sequences = windows, .length = length};
    return bm_workspace_bytes(machine, reserve_for(network, machine, &sizes, count) + count * each);
}

static bool check_alike(const bm_network *source, const bm_network *model, bm_error *err) {
    const struct {
        const char *what;
        int64_t expected, found;
    } sizes[] = {{"layers", source->stage_count - 2, model->stage_count - 2},
                 {"tokens in its vocabulary", source->vocabulary, model->vocabulary},
                 {"hidden channels", source->hidden, model->hidden},
                 {"residual channels", source->residual_width, model->residual_width},
                 {"tokens in a diffusion block", source->block, model->block}};
    for (size_t i = 0; i < BM_COUNT(sizes); i++)
        if (sizes[i].expected != sizes[i].found)
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "%s has %lld %s and %s has %lld; --source must be the model that it was made from",
                           model->source->store->path, (long long)sizes[i].found, sizes[i].what,
                           source->source->store->path, (long long)sizes[i].expected);
    return true;
}

/* ---- The pass ---- */

typedef struct {
    const bm_kernels *kernels;
    int64_t width;
    double sum;
} error_sum;

static bool add_errors(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first, (void)err;
    error_sum *work = context;
    const bm_kernels *kernels = work->kernels;
    float difference[256];
    for (int64_t t = 0; t < views[0].rows; t++) {
        const float *x = bm_view_at(views[0], t, 0), *y = bm_view_at(views[1], t, 0);
        double error = 0, size = kernels->dot(x, x, work->width);
        for (int64_t at = 0, n = 0; at < work->width; at += n) {
            n = bm_min((int64_t)BM_COUNT(difference), work->width - at);
            kernels->scale(difference, x + at, -1, n);
            kernels->accumulate(difference, y + at, 1, n);
            error += kernels->dot(difference, difference, n);
        }
        work->sum += size > 0 ? error / size : 0;
    }
    return true;
}

bool bm_relative_squared_error(const bm_network *network, const bm_tape *clean, const bm_tape *other, double *error,
                               bm_error *err) {
    error_sum work = {clean->space->machine->kernels, .width = network->residual_width};
    bool ok = bm_sweep_run(&(bm_sweep){.tapes = {clean, other}}, add_errors, &work, err);
    *error = work.sum / (double)clean->rows;
    return ok;
}

typedef struct {
    int64_t *tokens, experts; /* a choice past these is of an expert with no weights */
} tally;

static bool add_choices(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first, (void)err;
    const tally *counts = context;
    for (int64_t i = 0; i < views->rows * views->cols; i++)
        if ((int64_t)views->data[i] < counts->experts)
            counts->tokens[(int64_t)views->data[i]]++;
    return true;
}

static bool count_choices(void *context, int32_t layer, const bm_step *step, const bm_tape *out, bm_error *err) {
    const runner *r = context;
    const int64_t experts = r->loader.network->source->expert_count;
    return !bm_step_chooses_experts(step) || bm_sweep_run(&(bm_sweep){.tapes = {out}}, add_choices,
                                                          &(tally){r->expert_tokens + layer * experts, experts}, err);
}

static bool run_stage(runner *runners, int count, bm_quality *qualities, bm_error *err) {
    const bm_network *network = runners->loader.network;
    int32_t layer = network->stages[runners->pass.stage].layer;
    for (int i = 0; i < count; i++) {
        if (!bm_pass_run_stage(&runners[i].pass, err))
            return false;
        double error = 0;
        if (i && layer >= 0 &&
            !bm_relative_squared_error(network, runners[0].pass.state, runners[i].pass.state, &error, err))
            return false;
        if (layer >= 0)
            qualities[i].layer_errors[layer] = sqrt(error);
    }
    return bm_progress_add(runners->loader.space->machine->observer, layer >= 0, err);
}

static bool run(runner *runners, int count, const bm_batch *batch, bm_quality *qualities, bm_error *err) {
    const bm_network *network = runners->loader.network;
    bm_observer *observer = runners->loader.space->machine->observer;
    bm_progress_start(observer, "evaluating", "layers", network->stage_count - 2);
    bool ok = true;
    for (int i = 0; ok && i < count; i++)
        ok = bm_pass_begin(&runners[i].pass, err);
    while (ok && !bm_pass_done(&runners->pass))
        ok = run_stage(runners, count, qualities, err);

    bm_readout readouts[BM_MAX_COMPARED];
    for (int i = 0; ok && i < count; i++) {
        runner *r = &runners[i];
        ok = bm_tape_gather(&r->scored, r->pass.state, batch->positions, batch->count, err);
        bm_pass_end(&r->pass);
        readouts[i] = (bm_readout){&r->loader, &r->scored, .scores = r->scores};
    }
    if (ok)
        bm_progress_start(observer, "scoring", "slices", network->head_slices);
    return ok && bm_head_score(readouts, count, batch->targets, err);
}

/* ---- Figures ---- */

/* Tokens of one window are not independent, so whole windows are the samples; with only one, tokens must do. */
static double standard_error(const bm_token_score *scores, const bm_batch *batch, double mean) {
    int64_t samples = batch->windows > 1 ? batch->windows : batch->count, each = batch->count / samples;
    double squares = 0;
    for (int64_t s = 0; s < samples; s++) {
        double sum = 0;
        for (int64_t t = s * each; t < (s + 1) * each; t++)
            sum += scores[t].kl;
        squares += pow(sum / (double)each - mean, 2);
    }
    return samples > 1 ? sqrt(squares / (double)(samples * (samples - 1))) : 0;
}

static int by_kl(const void *a, const void *b) {
    double x = ((const bm_token_score *)a)->kl, y = ((const bm_token_score *)b)->kl;
    return (x > y) - (x < y);
}

static double quantile(const bm_token_score *sorted, int64_t count, double share) {
    double place = share * (double)(count - 1);
    int64_t below = (int64_t)place;
    return sorted[below].kl + (place - (double)below) * (sorted[bm_min(below + 1, count - 1)].kl - sorted[below].kl);
}

/* Reorders `scores`, unless they are the source's. */
static void summarise(bm_token_score *scores, const bm_token_score *source, const bm_batch *batch,
                      bm_quality *quality) {
    double loss = 0, kl = 0, agreed = 0, count = (double)batch->count;
    for (int64_t t = 0; t < batch->count; t++) {
        loss += scores[t].loss;
        kl += scores[t].kl;
        agreed += scores[t].best == source[t].best;
    }
    quality->perplexity = exp(fmin(loss / count, 700));
    if (scores == source)
        return;
    quality->kl = kl / count;
    quality->top1 = agreed / count;
    quality->kl_standard_error = standard_error(scores, batch, quality->kl);
    bm_sort(scores, (size_t)batch->count, sizeof *scores, by_kl);
    quality->kl_median = quantile(scores, batch->count, 0.5);
    quality->kl_p99 = quantile(scores, batch->count, 0.99);
}

bool bm_compare(const bm_machine *machine, bm_network *const *networks, int count, const bm_batch *batch,
                bm_quality *qualities, bm_arena *arena, int64_t *spilled, bm_error *err) {
    runner *runners = bm_allocate_zeroed(count, sizeof *runners, err);
    if (!runners)
        return false;
    int64_t work = 0, readers = 0;
    bool ok = true;
    for (int i = 0; ok && i < count; i++) {
        size_t experts = (size_t)networks[i]->stage_count * (size_t)networks[i]->source->expert_count;
        qualities[i] = (bm_quality){.expert_tokens = bm_arena_allocate(arena, experts + 1, sizeof(int64_t), err)};
        runners[i].expert_tokens = qualities[i].expert_tokens;
        ok = qualities[i].expert_tokens && check_alike(networks[0], networks[i], err) &&
             bm_pass_check_length(networks[i], batch->length, err) &&
             bm_simulation_open(&runners[i].simulation, networks[i]->source, machine->kernels, err) &&
             (qualities[i].layer_errors = bm_arena_allocate(arena, networks[i]->stage_count, sizeof(double), err)) &&
             (runners[i].scores = bm_allocate_zeroed(batch->count, sizeof(bm_token_score), err));
        runners[i].pass = (bm_pass){&runners[i].loader,
                                    batch->ids,
                                    batch->windows,
                                    .length = batch->length,
                                    .hook = {&runners[i], .output = count_choices},
                                    .simulation = &runners[i].simulation};
        work = bm_max(work, reserve_for(networks[i], machine, &runners[i].pass, count));
        readers += bm_loader_bytes(networks[i], machine);
    }
    bm_workspace space = {0};
    ok = ok && bm_workspace_open(&space, machine, work + readers, "evaluating this model", err);
    for (int i = 0; ok && i < count; i++)
        ok = bm_loader_open(&runners[i].loader, networks[i], &space, false, err);
    ok = ok && run(runners, count, batch, qualities, err);
    for (int i = count; i--;) {
        if (ok)
            summarise(runners[i].scores, runners[0].scores, batch, &qualities[i]);
        bm_pass_end(&runners[i].pass);
        bm_tape_close(&runners[i].scored);
        bm_loader_close(&runners[i].loader);
        bm_simulation_close(&runners[i].simulation);
        free(runners[i].scores);
    }
    if (spilled)
        *spilled += space.spilled;
    bm_workspace_close(&space);
    free(runners);
    return ok;
}
