#include "engine/head.h"

#include "base/sizes.h"
#include "engine/packed.h"

#include <math.h>

enum { TILE = 512 };                            /* tokens, and entries of the vocabulary, whose logits a thread holds */
enum { WORKER_FLOATS = (2 * TILE + 2) * TILE }; /* the first model's tile, another's, and two rows */

int64_t bm_head_bytes(const bm_network *network, const bm_machine *machine, int64_t rows, int readouts) {
    int64_t floats = readouts * bm_operand_floats(network->head[0]) + bm_pool_size(machine->pool) * WORKER_FLOATS +
                     bm_sweep_floats(rows, readouts * network->hidden, 0);
    return floats * (int64_t)sizeof(float);
}

void bm_finish_logits(const bm_loader *loader, bm_view logits, int64_t first) {
    for (int64_t t = 0; loader->head_bias && t < logits.rows; t++)
        loader->space->machine->kernels->accumulate(bm_view_at(logits, t, 0), loader->head_bias + first,
                                                    loader->network->logit_scale, logits.cols);
    bm_soft_cap(logits, loader->network->logit_cap);
}

typedef struct {
    const bm_loader *loader;
    const bm_operand *slice;
    float *weights, *logits;
} slicing;

static bool multiply_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    const slicing *work = context;
    const bm_network *network = work->loader->network;
    bm_view all = bm_view_of(work->logits + first * network->vocabulary, views[0].rows, network->vocabulary);
    bm_view own = bm_view_cols(all, work->slice->first_row, work->slice->rows);
    bm_workspace *space = work->loader->space;
    const bm_view factor = bm_view_transpose(bm_view_of(work->weights, work->slice->rows, work->slice->cols));
    if (space->products != BM_I8)
        bm_multiply(space->machine->pool, network->logit_scale, views[0], factor, 0, own);
    else if (!bm_multiply_factor(space, network->logit_scale, views[0], factor, false, own, err))
        return false;
    bm_finish_logits(work->loader, own, work->slice->first_row);
    return true;
}

bool bm_head_logits(bm_loader *loader, const bm_tape *states, float *logits, bm_error *err) {
    bool ok = true;
    for (int64_t i = 0; ok && i < loader->network->head_slices; i++) {
        slicing work = {loader, loader->network->head[i], NULL, logits};
        ok = bm_load_factor(loader, work.slice, &work.weights, err) &&
             bm_sweep_run(&(bm_sweep){.tapes = {states}}, multiply_stretch, &work, err);
        bm_unload(loader, work.slice, work.weights);
    }
    return ok;
}

/* ---- Scores. With logits a of the first model and b of another,
 *     KL = Σ exp(a - top) (a - b) / Σ exp(a - top) - logsumexp(a) + logsumexp(b),
 * and every sum can be kept up as slices arrive. Meanwhile `kl` holds the first sum, and `loss` the target's logit. */

typedef struct {
    const bm_readout *readouts;
    int count;
    const int32_t *targets;
    const bm_operand *slice;
    float *weights[BM_MAX_READOUTS], *scratch;
    const bm_view *views;
    int64_t first;
} scoring;

/* Takes in some of a token's logits, and leaves exp(logit - top) in `masses`. Gives what earlier sums shrank by. */
static double absorb(const bm_kernels *kernels, bm_token_score *score, const float *logits, int64_t first,
                     int64_t count, int32_t target, float *masses) {
    float top = kernels->largest(logits, count);
    double shrink = 1;
    if (top > score->top) {
        shrink = exp((double)score->top - top);
        score->top = top;
        for (score->best = (int32_t)first; logits[score->best - first] != top;)
            score->best++;
    }
    score->sum = score->sum * shrink + kernels->exponentiate(masses, logits, score->top, count);
    if (target >= first && target < first + count)
        score->loss = logits[target - first];
    return shrink;
}

static void logits_of(const scoring *work, int model, int64_t row, int64_t entry, bm_view out) {
    bm_view weights = bm_view_of(work->weights[model], work->slice->rows, work->slice->cols);
    bm_multiply(NULL, work->readouts[model].loader->network->logit_scale,
                bm_view_rows(work->views[model], row, out.rows),
                bm_view_transpose(bm_view_rows(weights, entry, out.cols)), 0, out);
    bm_finish_logits(work->readouts[model].loader, out, work->slice->first_row + entry);
}

static void score_tile(const scoring *work, int64_t row, int64_t entry, bm_view a) {
    const bm_kernels *kernels = work->readouts->loader->space->machine->kernels;
    bm_view b = bm_view_of(a.data + TILE * TILE, a.rows, a.cols);
    float *masses = b.data + TILE * TILE, *spare = masses + TILE;
    int64_t token = work->first + row, first = work->slice->first_row + entry;
    bm_token_score *reference = work->readouts[0].scores + token;
    logits_of(work, 0, row, entry, a);
    for (int64_t t = 0; t < a.rows; t++) {
        double shrink =
            absorb(kernels, &reference[t], bm_view_at(a, t, 0), first, a.cols, work->targets[token + t], spare);
        for (int model = 1; model < work->count; model++)
            work->readouts[model].scores[token + t].kl *= shrink;
    }
    for (int model = 1; model < work->count; model++) {
        logits_of(work, model, row, entry, b);
        for (int64_t t = 0; t < a.rows; t++) {
            bm_token_score *score = &work->readouts[model].scores[token + t];
            float *own = bm_view_at(b, t, 0);
            absorb(kernels, score, own, first, b.cols, work->targets[token + t], spare);
            kernels->exponentiate(masses, bm_view_at(a, t, 0), reference[t].top, a.cols);
            kernels->accumulate(own, bm_view_at(a, t, 0), -1, b.cols);
            score->kl -= kernels->dot(masses, own, b.cols);
        }
    }
}

static bool score_tokens(void *context, int64_t index, int worker, bm_error *err) {
    (void)err;
    const scoring *work = context;
    int64_t rows = bm_min(TILE, work->views[0].rows - index * TILE);
    for (int64_t entry = 0; entry < work->slice->rows; entry += TILE)
        score_tile(work, index * TILE, entry,
                   bm_view_of(work->scratch + worker * WORKER_FLOATS, rows, bm_min(TILE, work->slice->rows - entry)));
    return true;
}

static bool score_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    scoring *work = context;
    work->views = views;
    work->first = first;
    return bm_pool_run(work->readouts->loader->space->machine->pool, bm_ceil_div(views[0].rows, TILE), score_tokens,
                       work, err);
}

static bool score_slice(scoring *work, int64_t slice, bm_error *err) {
    bm_sweep sweep = {0};
    bool ok = true;
    work->slice = work->readouts->loader->network->head[slice];
    for (int i = 0; i < work->count; i++) {
        bm_loader *loader = work->readouts[i].loader;
        sweep.tapes[i] = work->readouts[i].states;
        work->weights[i] = NULL;
        ok = ok && bm_load(loader, loader->network->head[slice], &work->weights[i], err) &&
             (!work->readouts[i].alter ||
              work->readouts[i].alter(work->readouts[i].context, loader->network->head[slice], work->weights[i], err));
    }
    ok = ok && bm_sweep_run(&sweep, score_stretch, work, err);
    for (int i = 0; i < work->count; i++)
        bm_unload(work->readouts[i].loader, work->readouts[i].loader->network->head[slice], work->weights[i]);
    return ok;
}

static bool finish(const bm_readout *readouts, int model, bm_error *err) {
    for (int64_t t = 0; t < readouts->states->rows; t++) {
        const bm_token_score *reference = &readouts[0].scores[t];
        bm_token_score *score = &readouts[model].scores[t];
        double normaliser = score->top + log(score->sum);
        score->loss = normaliser - score->loss;
        score->kl = score->kl / reference->sum + normaliser - (reference->top + log(reference->sum));
        if (!isfinite(score->loss) || !isfinite(score->kl))
            return bm_fail(err, BITMILL_ERROR_INPUT,
                           "%s: its logits are not finite, so its weights or scales are damaged; try bitmill check",
                           readouts[model].loader->network->source->store->path);
        score->kl = fmax(score->kl, 0);
    }
    return true;
}

bool bm_head_score(const bm_readout *readouts, int count, const int32_t *targets, bm_error *err) {
    bm_workspace *space = readouts->loader->space;
    for (int i = 0; i < count; i++)
        for (int64_t t = 0; t < readouts->states->rows; t++)
            readouts[i].scores[t] = (bm_token_score){.top = -INFINITY};
    scoring work = {readouts, count, .targets = targets};
    work.scratch = bm_take(space, bm_pool_size(space->machine->pool) * WORKER_FLOATS, err);
    bool ok = work.scratch != NULL;
    for (int64_t i = 0; ok && i < readouts->loader->network->head_slices; i++)
        ok = score_slice(&work, i, err) && bm_progress_add(space->machine->observer, 1, err);
    bm_give(space, work.scratch);
    for (int i = 0; ok && i < count; i++)
        ok = finish(readouts, i, err);
    return ok;
}
