/* With p and q the two softmaxes and W the student's head, the gradient is Σ q W - Σ p W. Both sums are kept up as
 * slices arrive, each under its model's largest logit so far. Under a soft cap, each row of W counts times the cap's
 * slope at the student's logit. */
#include "engine/kl_gradient.h"

#include "base/sizes.h"

#include <math.h>

enum { TEACHER, STUDENT, MODELS, BATCH_LOGITS = 1 << 20, CHORE_TOKENS = 16 };

static int64_t batch_tokens(const bm_network *network, int64_t tokens) {
    return bm_min(tokens, bm_ceil_div(BATCH_LOGITS, network->head[0]->rows));
}

static int64_t batch_floats(const bm_network *network, int64_t tokens) {
    return MODELS * batch_tokens(network, tokens) * (network->head[0]->rows + 1);
}

int64_t bm_kl_gradient_floats(const bm_network *network, int64_t tokens) {
    return MODELS * (bm_operand_floats(network->head[0]) + 2 * tokens) + 2 * batch_floats(network, tokens) +
           batch_tokens(network, tokens) * network->head[0]->rows +
           bm_sweep_floats(tokens, 2 * MODELS * network->hidden, 0);
}

typedef struct {
    bm_workspace *space;
    const bm_readout *models[MODELS];
    float *tops[MODELS], *sums[MODELS]; /* [tokens]: the largest logit, and the sum of exp(logit - top) */

    const bm_operand *slice;
    bm_view weights[MODELS]; /* on the device */

    /* The current batch: [model][count][slice.rows] logits, which become masses; then [model][count], what each
     * token's sum shrinks by. */
    int64_t first, count;
    float *host, *device;
    float *slopes; /* [count][slice.rows] */
} summing;

static bm_view logits_in(const summing *s, const float *memory, int model) {
    return bm_view_of(memory + model * s->count * s->slice->rows, s->count, s->slice->rows);
}

static float *shrinks_in(const summing *s, float *memory, int model) {
    return memory + (MODELS * s->slice->rows + model) * s->count;
}

static void absorb(void *context, int64_t first, int64_t end) {
    const summing *s = context;
    const bm_kernels *kernels = s->space->machine->kernels;
    const int64_t width = s->slice->rows;
    const float cap = s->models[STUDENT]->loader->network->logit_cap;
    for (int model = STUDENT; model >= TEACHER; model--) {
        const bm_view logits = logits_in(s, s->host, model);
        bm_finish_logits(s->models[model]->loader, bm_view_rows(logits, first, end - first), s->slice->first_row);
        for (int64_t t = first; t < end; t++) {
            float *masses = bm_view_at(logits, t, 0), *slopes = s->slopes + t * width;
            float *top = &s->tops[model][s->first + t], *sum = &s->sums[model][s->first + t];
            for (int64_t i = 0; cap != 0 && model == STUDENT && i < width; i++)
                slopes[i] = bm_soft_cap_slope(masses[i], cap);
            const float raised = fmaxf(*top, kernels->largest(masses, width)), shrink = expf(*top - raised);
            *sum = *sum * shrink + kernels->exponentiate(masses, masses, raised, width);
            *top = raised;
            shrinks_in(s, s->host, model)[t] = shrink;
            for (int64_t i = 0; cap != 0 && i < width; i++)
                masses[i] *= slopes[i];
        }
    }
}

/* `views` are both models' states, and then their sums. */
static bool add_batch(summing *s, const bm_view *views, int64_t row, bm_error *err) {
    const bm_device *device = &s->space->device;
    const int64_t bytes = MODELS * s->count * (s->slice->rows + 1) * (int64_t)sizeof(float);
    const bool first = !s->slice->first_row;
    bool ok = true;
    for (int model = 0; ok && model < MODELS; model++)
        ok = bm_device_multiply(device, s->space->products, s->models[model]->loader->network->logit_scale,
                                bm_view_rows(views[model], row, s->count), bm_view_transpose(s->weights[model]), 0,
                                logits_in(s, s->device, model), err);
    if (!ok || !bm_device_download(device, s->host, s->device, bytes, err))
        return false;
    bm_pool_share(s->space->machine->pool, s->count, CHORE_TOKENS, absorb, s);
    ok = bm_device_upload(device, s->device, s->host, bytes, err);
    for (int model = 0; ok && model < MODELS; model++) {
        const bm_view sums = bm_view_rows(views[MODELS + model], row, s->count);
        const bm_row_op shrink = {BM_ROWS_COMBINE, sums, sums, .alpha = 1, .factors = shrinks_in(s, s->device, model)};
        ok = (first || bm_device_apply(device, shrink, err)) &&
             bm_device_multiply(device, s->space->products, 1, logits_in(s, s->device, model), s->weights[STUDENT],
                                first ? 0 : 1, sums, err);
    }
    return ok;
}

static bool add_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    summing *s = context;
    const int64_t batch = batch_tokens(s->models[STUDENT]->loader->network, views[0].rows);
    bool ok = true;
    for (int64_t row = 0; ok && row < views[0].rows; row += batch) {
        s->first = first + row;
        s->count = bm_min(batch, views[0].rows - row);
        ok = add_batch(s, views, row, err);
    }
    return ok;
}

static bool add_slice(summing *s, int64_t slice, const bm_tape sums[MODELS], bm_error *err) {
    float *values[MODELS] = {0};
    bm_upload copies[MODELS] = {{0}};
    bool ok = true;
    s->slice = s->models[STUDENT]->loader->network->head[slice];
    for (int model = 0; ok && model < MODELS; model++) {
        bm_loader *loader = s->models[model]->loader;
        ok = bm_load(loader, loader->network->head[slice], &values[model], err) &&
             bm_upload_open(&copies[model], &s->space->device, values[model], bm_operand_floats(s->slice),
                            sizeof(float), err);
        s->weights[model] = bm_view_of(copies[model].address, s->slice->rows, s->slice->cols);
    }
    const unsigned both = 3U << MODELS;
    const bm_sweep sweep = {{s->models[TEACHER]->states, s->models[STUDENT]->states, &sums[TEACHER], &sums[STUDENT]},
                            .writes = slice ? 0 : both,
                            .updates = slice ? both : 0,
                            .on_device = true};
    ok = ok && bm_sweep_run(&sweep, add_stretch, s, err);
    for (int model = 0; model < MODELS; model++) {
        bm_upload_close(&copies[model], &s->space->device);
        bm_unload(s->models[model]->loader, s->models[model]->loader->network->head[slice], values[model]);
    }
    return ok;
}

static bool subtract(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)err;
    const summing *s = context;
    const bm_kernels *kernels = s->space->machine->kernels;
    const float scale = s->models[STUDENT]->loader->network->logit_scale;
    for (int64_t t = 0; t < views[0].rows; t++) {
        float *gradient = bm_view_at(views[STUDENT], t, 0);
        kernels->scale(gradient, gradient, scale / s->sums[STUDENT][first + t], views[0].cols);
        kernels->accumulate(gradient, bm_view_at(views[TEACHER], t, 0), -scale / s->sums[TEACHER][first + t],
                            views[0].cols);
    }
    return true;
}

bool bm_kl_gradient(const bm_readout *teacher, const bm_readout *student, bm_tape *gradient, bm_error *err) {
    const bm_network *network = student->loader->network;
    const int64_t tokens = student->states->rows, floats = batch_floats(network, tokens);
    summing s = {student->loader->space, .models = {teacher, student}};
    const bool apart = !bm_device_is_cpu(&s.space->device);
    bm_tape sums[MODELS] = {{0}};
    float *memory = bm_take(s.space, 2 * MODELS * tokens + batch_tokens(network, tokens) * network->head[0]->rows, err);
    bool ok = memory && (s.device = bm_take_on_device(s.space, floats, err)) &&
              (s.host = apart ? bm_take(s.space, floats, err) : s.device);
    for (int model = 0; ok && model < MODELS; model++) {
        s.tops[model] = memory + 2 * model * tokens;
        s.sums[model] = memset(s.tops[model] + tokens, 0, (size_t)tokens * sizeof(float));
        for (int64_t t = 0; t < tokens; t++)
            s.tops[model][t] = -INFINITY;
        s.slopes = memory + 2 * MODELS * tokens;
        ok = bm_tape_open_on_device(&sums[model], s.space, tokens, network->hidden, err);
    }
    for (int64_t slice = 0; ok && slice < network->head_slices; slice++)
        ok = add_slice(&s, slice, sums, err);
    ok = ok && bm_tape_bring_to_host(&sums[STUDENT], err) &&
         bm_sweep_run(&(bm_sweep){{&sums[TEACHER], &sums[STUDENT]}, .updates = 1 << STUDENT}, subtract, &s, err);
    *gradient = bm_tape_move(&sums[STUDENT]);
    bm_tape_close(&sums[TEACHER]);
    bm_give(s.space, apart ? s.host : NULL);
    bm_give_on_device(s.space, s.device);
    bm_give(s.space, memory);
    return ok;
}
