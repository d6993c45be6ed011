/* With p the softmax of the logits W x, the gradient is Σ p W - W[label]. The sum is kept up as slices of W arrive,
 * under the largest logit so far; and each slice takes the label over with a chance of its share of the mass so far.
 * Under a soft cap, each row of W counts times the cap's slope at its logit. */
#include "engine/head_gradient.h"

#include "base/sizes.h"
#include "engine/head.h"
#include "engine/random.h"

#include <math.h>

enum { BATCH_LOGITS = 1 << 21, CHORE_TOKENS = 16 };

/* A power of two, so that products are cut at the same tokens wherever a rank's begin. */
static int64_t batch_tokens(const bm_network *network, int64_t tokens) {
    int64_t batch = 1;
    while (2 * batch * network->head[0]->rows <= BATCH_LOGITS)
        batch *= 2;
    return bm_min(tokens, batch);
}

int64_t bm_head_gradient_floats(const bm_network *network, int64_t tokens) {
    return bm_operand_floats(network->head[0]) + batch_tokens(network, tokens) * (network->head[0]->rows + 2) +
           3 * tokens + bm_sweep_floats(tokens, 2 * network->hidden, 0) + bm_sweep_floats(tokens, network->hidden, 0);
}

typedef struct {
    bm_loader *loader;
    int64_t skipped; /* tokens of the text before the first of these */
    int32_t *labels;
    float *tops, *sums; /* [tokens]: the largest logit, and the sum of exp(logit - top) */
    float *slopes;      /* [tokens]: the soft cap's, at the label */

    const bm_operand *slice;
    bm_view weights; /* on the device */

    /* The current batch: [its tokens][slice.rows] logits, which become masses, and what each token's sum shrinks by. */
    int64_t first;
    float *masses, *shrinks; /* the host's */
    float *device;           /* room for both, which on the CPU is the same */

    bm_view gradient; /* the current stretch, as the labels are subtracted */
} drawing;

static int32_t entry_at(const float *masses, int64_t count, double point) {
    int64_t entry = 0;
    while (entry < count - 1 && (point -= masses[entry]) >= 0)
        entry++;
    return (int32_t)entry;
}

static float cap_slope(float mass, float top, float cap) {
    return cap != 0 && mass > 0 ? bm_soft_cap_slope(logf(mass) + top, cap) : 1;
}

static void absorb(void *context, int64_t first, int64_t end) {
    const drawing *d = context;
    const bm_kernels *kernels = d->loader->space->machine->kernels;
    const int64_t count = d->slice->rows;
    const float cap = d->loader->network->logit_cap;
    bm_finish_logits(d->loader, bm_view_of(d->masses + first * count, end - first, count), d->slice->first_row);
    for (int64_t t = first; t < end; t++) {
        const int64_t token = d->first + t;
        float *masses = d->masses + t * count, top = fmaxf(d->tops[token], kernels->largest(masses, count));
        const float mass = kernels->exponentiate(masses, masses, top, count);
        d->shrinks[t] = expf(d->tops[token] - top);
        d->sums[token] = d->sums[token] * d->shrinks[t] + mass;
        d->tops[token] = top;
        uint64_t seed = (uint64_t)(d->skipped + token) << 32 | (uint64_t)d->slice->first_row;
        const double point = bm_random(&seed) * d->sums[token];
        if (d->labels[token] >= 0 && point < mass) {
            const int32_t entry = entry_at(masses, count, point);
            d->labels[token] = (int32_t)d->slice->first_row + entry;
            d->slopes[token] = cap_slope(masses[entry], top, cap);
        }
        for (int64_t i = 0; cap != 0 && i < count; i++)
            masses[i] *= cap_slope(masses[i], top, cap);
    }
}

static bool add_batch(drawing *d, bm_view states, bm_view sums, bm_error *err) {
    const bm_workspace *space = d->loader->space;
    const bm_device *device = &space->device;
    const bm_view logits = bm_view_of(d->device, states.rows, d->slice->rows);
    const int64_t floats = logits.rows * logits.cols;
    d->shrinks = d->masses + floats;
    if (!bm_device_multiply(device, space->products, d->loader->network->logit_scale, states,
                            bm_view_transpose(d->weights), 0, logits, err) ||
        !bm_device_download(device, d->masses, logits.data, floats * (int64_t)sizeof(float), err))
        return false;
    bm_pool_share(space->machine->pool, states.rows, CHORE_TOKENS, absorb, d);
    const bm_row_op shrink = {BM_ROWS_COMBINE, sums, sums, .alpha = 1, .factors = d->device + floats};
    const bool first = !d->slice->first_row;
    return bm_device_upload(device, d->device, d->masses, (floats + states.rows) * (int64_t)sizeof(float), err) &&
           (first || bm_device_apply(device, shrink, err)) &&
           bm_device_multiply(device, space->products, 1, logits, d->weights, first ? 0 : 1, sums, err);
}

static bool add_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    drawing *d = context;
    const int64_t batch = batch_tokens(d->loader->network, views[0].rows);
    bool ok = true;
    for (int64_t row = 0; ok && row < views[0].rows; row += batch) {
        const int64_t count = bm_min(batch, views[0].rows - row);
        d->first = first + row;
        ok = add_batch(d, bm_view_rows(views[0], row, count), bm_view_rows(views[1], row, count), err);
    }
    return ok;
}

static bool add_slice(drawing *d, const bm_tape *states, const bm_tape *sums, bm_error *err) {
    const bm_workspace *space = d->loader->space;
    const bool first = !d->slice->first_row;
    float *values = NULL;
    bm_upload copy = {0};
    bool ok = bm_load(d->loader, d->slice, &values, err) &&
              bm_upload_open(&copy, &space->device, values, bm_operand_floats(d->slice), sizeof *values, err);
    d->weights = bm_view_of(copy.address, d->slice->rows, d->slice->cols);
    bm_sweep sweep = {{states, sums}, .writes = first ? 1 << 1 : 0, .updates = first ? 0 : 1 << 1, .on_device = true};
    ok = ok && bm_sweep_run(&sweep, add_stretch, d, err) && bm_progress_add(space->machine->observer, 1, err);
    bm_upload_close(&copy, &space->device);
    bm_unload(d->loader, d->slice, values);
    return ok;
}

/* `masses` is a row for each token of the stretch by now. */
static bool finish_token(void *context, int64_t index, int worker, bm_error *err) {
    const drawing *d = context;
    const bm_network *network = d->loader->network;
    const bm_kernels *kernels = d->loader->space->machine->kernels;
    const int64_t token = d->first + index, label = d->labels[token], width = network->hidden;
    float *gradient = bm_view_at(d->gradient, index, 0), *row = d->masses + index * width;
    if (label < 0) {
        memset(gradient, 0, (size_t)width * sizeof *gradient);
        return true;
    }
    if (!isfinite(d->sums[token]))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s: its logits are not finite, so its weights or scales are damaged; try bitmill check",
                       network->source->store->path);
    const bm_operand *slice = network->head[label / network->head[0]->rows];
    if (!bm_read_values(d->loader->readers[worker], &slice->matrix, label - slice->first_row, 1, row, NULL, err))
        return false;
    kernels->scale(gradient, gradient, network->logit_scale / d->sums[token], width);
    kernels->accumulate(gradient, row, -network->logit_scale * d->slopes[token], width);
    return true;
}

static bool finish_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    drawing *d = context;
    bm_workspace *space = d->loader->space;
    d->first = first;
    d->gradient = views[0];
    bool ok = (d->masses = bm_take(space, views[0].rows * views[0].cols, err)) &&
              bm_pool_run(space->machine->pool, views[0].rows, finish_token, d, err);
    bm_give(space, d->masses);
    return ok;
}

static bool add_slices(drawing *d, const bm_tape *states, const bm_tape *sums, bm_error *err) {
    const bm_network *network = d->loader->network;
    bm_workspace *space = d->loader->space;
    const int64_t floats = batch_tokens(network, states->rows) * (network->head[0]->rows + 1);
    const bool apart = !bm_device_is_cpu(&space->device);
    bool ok = (d->device = bm_take_on_device(space, floats, err)) &&
              (d->masses = apart ? bm_take(space, floats, err) : d->device);
    for (int64_t i = 0; ok && i < network->head_slices; i++) {
        d->slice = network->head[i];
        ok = add_slice(d, states, sums, err);
    }
    bm_give(space, apart ? d->masses : NULL);
    bm_give_on_device(space, d->device);
    return ok;
}

bool bm_head_gradient(bm_loader *loader, bm_tape *states, const bm_batch *text, int64_t first, int32_t *labels,
                      bm_tape *gradient, bm_error *err) {
    const int64_t tokens = states->rows;
    drawing d = {loader, first, labels, .tops = bm_take(loader->space, 3 * tokens, err)};
    if (!d.tops)
        return false;
    d.sums = d.tops + tokens;
    d.slopes = d.sums + tokens;
    for (int64_t t = 0; t < tokens; t++) {
        labels[t] = -1;
        d.tops[t] = -INFINITY;
        d.sums[t] = 0;
        d.slopes[t] = 1;
    }
    for (int64_t i = 0; i < text->count; i++)
        if (text->positions[i] >= first && text->positions[i] < first + tokens)
            labels[text->positions[i] - first] = 0;
    bool ok = bm_tape_open_on_device(gradient, loader->space, tokens, states->width, err) &&
              bm_tape_send_to_device(states, err) && add_slices(&d, states, gradient, err) &&
              bm_tape_bring_to_host(gradient, err) &&
              bm_sweep_run(&(bm_sweep){{gradient}, .updates = 1}, finish_stretch, &d, err);
    bm_give(loader->space, d.tops);
    return ok;
}
