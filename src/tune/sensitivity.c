#include "tune/sensitivity.h"

#include "base/sizes.h"
#include "base/sort.h"
#include "engine/head.h"
#include "measure/trial.h"
#include "rounding/nearest.h"
#include "rounding/search.h"
#include "tune/covariance.h"

#include <math.h>
#include <stdlib.h>

enum {
    PROBE_BITS = 4,
    ROWS = 128,        /* in the sample of a matrix */
    EXPERT_ROWS = 32,  /* of an expert, since a stack's are summed */
    HEAD_TOKENS = 512, /* whose labels the head's rows are sampled from */
    BATCH = 512        /* tokens in one product */
};

/* Tuned rounding all but cancels the error of the few tokens with huge activations, and a share of the rest. */
#define KEPT_QUANTILE 0.99
#define UNCANCELLED 0.5

/* ---- A sample of rows ---- */

typedef struct sample {
    int64_t count, cols;
    int64_t rows[ROWS];
    float weights[ROWS]; /* how many rows each stands for */
    float *errors;       /* [2][count][cols]: the rows' values, and then their errors as bm_price orders them */
} sample;

/* Systematic sampling, with chances in proportion to `sizes`. */
static void choose_rows(sample *s, const float *sizes, int64_t count, int64_t wanted) {
    double total = 0, point = 0.5;
    for (int64_t i = 0; i < count; i++)
        total += sizes[i];
    for (int64_t i = 0; total > 0 && i < count && s->count < wanted; i++) {
        const double chance = count <= wanted ? 1 : fmin((double)wanted * sizes[i] / total, 1);
        if ((point += chance) < 1)
            continue;
        point -= 1;
        s->rows[s->count] = i;
        s->weights[s->count++] = (float)(1 / chance);
    }
}

static bool take_errors(const bm_pricer *p, sample *s, bm_error *err) {
    return (s->errors = bm_take(p->loader->space, 3 * ROWS * s->cols, err)) != NULL;
}

static bool round_copy(const bm_pricer *p, bm_method method, const float *squares, float *values, bm_tile *tile,
                       bm_error *err) {
    const bm_workspace *space = p->loader->space;
    const bm_kernels *kernels = space->machine->kernels;
    if (method != BM_TUNED)
        return (method == BM_NEAREST ? bm_round_nearest(kernels, values, BM_F32, 0, tile)
                                     : bm_round_search(kernels, values, BM_F32, 0, squares, tile)) ||
               bm_fail(err, BITMILL_ERROR_INPUT, "%s has weights too large to quantize",
                       p->loader->network->source->store->path);
    bm_upload copy;
    bool ok = bm_upload_open(&copy, &space->device, values, tile->rows * tile->cols, sizeof *values, err) &&
              bm_round_tuned(kernels, p->tuner, copy.address, NULL, 0, tile, err);
    bm_upload_close(&copy, &space->device);
    return ok;
}

/* `squares`, which may be NULL, are the columns' weights for BM_WEIGHTED. */
static bool round_sample(const bm_pricer *p, const sample *s, bm_method method, const float *squares, bm_error *err) {
    bm_workspace *space = p->loader->space;
    const bm_grid grid = bm_trial_grid(PROBE_BITS);
    const int64_t floats = s->count * s->cols;
    const float *values = memcpy(s->errors + 2 * floats, s->errors, (size_t)floats * sizeof(float));
    float *memory = bm_take(space, bm_ceil_div(bm_tile_bytes(&grid, ROWS, s->cols), sizeof(float)), err);
    bool ok = memory != NULL;
    for (int own = 0; ok && own < 2; own++) {
        float *errors = memcpy(s->errors + own * floats, values, (size_t)floats * sizeof(float));
        bm_tile tile = bm_tile_at(memory, &grid, s->count, s->cols);
        if ((ok = round_copy(p, own ? method : BM_NEAREST, squares, errors, &tile, err)))
            bm_tile_decode(space->machine->kernels, &tile, errors);
        space->machine->kernels->accumulate(errors, values, -1, floats);
    }
    bm_give(space, memory);
    return ok;
}

/* ---- The Hessian. It is taken from every other window, and the rest show what rounding by it leaves. ---- */

static bool is_scored(const bm_pricer *p, int64_t token) {
    return p->text->windows == 1 || token / p->text->length % 2;
}

typedef struct {
    const bm_pricer *pricer;
    bm_view hessian;
} summing;

static bool add_windows(void *context, int64_t first, const bm_view *views, bm_error *err) {
    const summing *s = context;
    const bm_workspace *space = s->pricer->loader->space;
    const bm_batch *text = s->pricer->text;
    bool ok = true;
    for (int64_t row = 0; ok && row < views[0].rows; row += text->length) {
        const int64_t window = (first + row) / text->length;
        ok =
            window % 2 || bm_device_add_gram(&space->device, space->products, bm_view_rows(views[0], row, text->length),
                                             window + 2 >= text->windows, s->hessian, err);
    }
    return ok;
}

void bm_pricer_end(bm_pricer *pricer) {
    bm_tuner_free(pricer->tuner);
    free(pricer->of_experts);
    pricer->tuner = NULL;
    pricer->of_experts = NULL;
}

static bool factorise(bm_pricer *p, const bm_tape *in, int32_t layer, bm_error *err) {
    if (p->method != BM_TUNED || (p->tuner && in == p->inputs && layer == p->layer))
        return true;
    bm_tuner_free(p->tuner);
    p->tuner = NULL;
    p->inputs = in;
    p->layer = layer;
    const bm_device *device = &in->space->device;
    const bm_scheme scheme = bm_trial_grid(PROBE_BITS).scheme;
    const bm_tuning settings = {.damping = bm_tuning_for(scheme, false).damping * bm_doubt(in->width, in->rows / 2)};
    summing s = {p, bm_view_of(bm_take_on_device(in->space, in->width * in->width, err), in->width, in->width)};
    bool ok = s.hessian.data && bm_device_fill(device, s.hessian, 0, err) &&
              bm_sweep_run(&(bm_sweep){{in}, .multiple = p->text->length, .on_device = true}, add_windows, &s, err) &&
              (p->tuner = bm_tuner_new(device, s.hessian.data, in->width, scheme.group, settings, err));
    bm_give_on_device(in->space, s.hessian.data);
    return ok;
}

/* ---- What a sample's errors cost ---- */

typedef struct {
    const bm_pricer *pricer;
    const bm_gradient *gradient; /* the head's has no `rows`: they are all 1, and tokens are independent */
    int64_t tokens;              /* rows that are no filler */
    sample sample;

    float *pulls, *squares; /* [matrix.rows], [cols]: sums of squares of the gradients and the inputs */
    float *products;        /* [BATCH][2][sample.count] */
    float *damages;         /* [scored]: of each token alone, for BM_TUNED */
    int64_t scored, window;
    double sums[2][ROWS]; /* Σ gᵀ E x over the current window */
    bm_price price;
} costing;

static float share_of(const bm_gradient *gradient, int64_t row) {
    return gradient->shares ? gradient->shares[row] : 1;
}

static bool add_squares(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)err;
    const costing *c = context;
    const bm_kernels *kernels = c->pricer->loader->space->machine->kernels;
    for (int64_t t = 0; t < bm_min(views[0].rows, c->tokens - first); t++) {
        kernels->accumulate_squares(c->squares, bm_view_at(views[0], t, 0), views[0].cols);
        if (views[1].data)
            kernels->accumulate_squares(c->pulls, bm_view_at(views[1], t, 0), views[1].cols);
    }
    return true;
}

static void close_window(costing *c) {
    for (int64_t i = 0; i < c->sample.count; i++) {
        c->price.plain += c->sample.weights[i] * c->sums[0][i] * c->sums[0][i];
        c->price.own += c->sample.weights[i] * c->sums[1][i] * c->sums[1][i];
        c->sums[0][i] = c->sums[1][i] = 0;
    }
}

/* `of_output` is the token's gradient, or NULL. */
static void add_token(costing *c, int64_t row, const float *of_output, const float *products) {
    const sample *s = &c->sample;
    const int64_t token = c->gradient->tokens ? c->gradient->tokens[row] : row;
    const int64_t window = of_output ? token / c->pricer->text->length : token;
    if (window != c->window)
        close_window(c);
    c->window = window;
    float damage = 0;
    for (int64_t i = 0; i < s->count; i++) {
        const float pull = share_of(c->gradient, row) * (of_output ? of_output[s->rows[i]] : 1);
        const float own = pull * products[s->count + i];
        c->sums[0][i] += pull * products[i];
        c->sums[1][i] += own;
        damage += s->weights[i] * own * own;
    }
    if (is_scored(c->pricer, token))
        c->damages[c->scored++] = damage;
}

static bool add_tokens(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)err;
    costing *c = context;
    const bm_view errors = bm_view_of(c->sample.errors, 2 * c->sample.count, c->sample.cols);
    const int64_t end = bm_min(views[0].rows, c->tokens - first);
    for (int64_t row = 0; row < end; row += BATCH) {
        const bm_view products = bm_view_of(c->products, bm_min(BATCH, end - row), errors.rows);
        bm_multiply(c->pricer->loader->space->machine->pool, 1, bm_view_rows(views[0], row, products.rows),
                    bm_view_transpose(errors), 0, products);
        for (int64_t t = 0; t < products.rows; t++)
            add_token(c, first + row + t, views[1].data ? bm_view_at(views[1], row + t, 0) : NULL,
                      bm_view_at(products, t, 0));
    }
    return true;
}

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* What adds up over a window's tokens is a bias, which tuned rounding cancels too. So there each counts alone. */
static double uncancelled_damage(const costing *c) {
    const int64_t windows = c->pricer->text->windows, most = (int64_t)(KEPT_QUANTILE * (double)c->scored);
    double sum = 0;
    bm_sort(c->damages, (size_t)c->scored, sizeof *c->damages, compare_floats);
    for (int64_t t = 0; t < c->scored; t++)
        sum += c->damages[bm_min(t, most)];
    return sum * (double)windows / (double)bm_max(windows / 2, 1) * (c->gradient->rows ? UNCANCELLED : 1);
}

static bool add_to(const bm_pricer *p, bm_price *price, const bm_weight *weight, bm_price squares, double factor,
                   bm_error *err) {
    price->plain += squares.plain * factor / 2 / (double)bm_max(p->text->count, 1);
    price->own += squares.own * factor / 2 / (double)bm_max(p->text->count, 1);
    return isfinite(price->plain + price->own) ||
           bm_fail(err, BITMILL_ERROR_INPUT,
                   "%s: its gradients on the calibration text are not finite; see whether the source model runs, with "
                   "`bitmill eval`, or pass --allocator rules",
                   weight->module.name);
}

static bm_price *price_of(const bm_pricer *p, const bm_weight *weight) {
    return &p->prices[weight - p->loader->network->source->weights.items];
}

/* Experts that run at once may share a weight, so each adds to a place of its own. */
static bool add_price(const bm_pricer *p, const bm_gradient *gradient, bm_price squares, double factor, bm_error *err) {
    const bm_operand *matrix = gradient->matrix;
    const bm_linear *linear = gradient->tokens ? bm_expert_linears(gradient->step, matrix->expert) : NULL;
    while (linear && linear->matrix != matrix)
        linear++;
    return add_to(p, linear ? &p->of_experts[linear - gradient->step->linears] : price_of(p, matrix->weight),
                  matrix->weight, squares, factor, err);
}

/* Fills the sample with its rows' values. */
typedef bool sampler(costing *c, const void *context, bm_error *err);

static bool cost_matrix(const bm_pricer *p, const bm_gradient *gradient, bm_method method, double factor, sampler *fill,
                        const void *context, bm_error *err) {
    bm_workspace *space = p->loader->space;
    const int64_t rows = gradient->matrix->rows, cols = gradient->matrix->cols;
    costing c = {p, gradient, gradient->tokens ? gradient->routed : gradient->in->rows, .sample = {.cols = cols}};
    const bm_sweep sweep = {.tapes = {gradient->in, gradient->rows}};
    bool ok =
        take_errors(p, &c.sample, err) && (c.pulls = bm_take(space, rows + cols + 2 * BATCH * ROWS + c.tokens, err));
    if (ok) {
        memset(c.pulls, 0, (size_t)(rows + cols) * sizeof(float));
        c.squares = c.pulls + rows;
        c.products = c.squares + cols;
        c.damages = c.products + 2 * BATCH * ROWS;
    }
    ok = ok && bm_sweep_run(&sweep, add_squares, &c, err) && fill(&c, context, err) &&
         (!c.sample.count ||
          (round_sample(p, &c.sample, method, c.squares, err) && bm_sweep_run(&sweep, add_tokens, &c, err)));
    close_window(&c);
    if (ok && p->method == BM_TUNED)
        c.price.own = uncancelled_damage(&c);
    bm_give(space, c.pulls);
    bm_give(space, c.sample.errors);
    return ok && add_price(p, gradient, c.price, factor, err);
}

/* ---- A layer's matrices ---- */

/* A row's damage goes by its gradients and its size. */
static bool sample_matrix(costing *c, const void *context, bm_error *err) {
    const bm_operand *matrix = context;
    bm_loader *loader = c->pricer->loader;
    sample *s = &c->sample;
    float *values = NULL;
    bool ok = bm_load(loader, matrix, &values, err);
    for (int64_t i = 0; ok && i < matrix->rows; i++)
        c->pulls[i] *= loader->space->machine->kernels->dot(values + i * s->cols, values + i * s->cols, s->cols);
    ok = ok && (bm_all_within(0, FLT_MAX, c->pulls, (size_t)matrix->rows) ||
                add_price(c->pricer, c->gradient, (bm_price){NAN, NAN}, 1, err));
    if (ok)
        choose_rows(s, c->pulls, matrix->rows, matrix->expert < 0 ? ROWS : EXPERT_ROWS);
    for (int64_t i = 0; i < s->count; i++)
        memcpy(s->errors + i * s->cols, values + s->rows[i] * s->cols, (size_t)s->cols * sizeof *values);
    bm_unload(loader, matrix, values);
    return ok;
}

/* Experts' gate and up projections go by their layer's Hessian, and down projections by their own diagonal. */
bool bm_price_matrix(bm_pricer *pricer, const bm_gradient *gradient, bm_error *err) {
    const bm_step *step = gradient->step;
    const bm_operand *matrix = gradient->matrix;
    if (!gradient->tokens && !factorise(pricer, gradient->in, step->linears->matrix->weight->module.layer, err))
        return false;
    if (!matrix)
        return (pricer->of_experts =
                    bm_allocate_zeroed(step->experts * bm_step_projections(step), sizeof(bm_price), err)) != NULL;
    if (gradient->tokens && !gradient->routed)
        return true;
    const bool diagonal = gradient->tokens && bm_expert_down(step, matrix->expert)->matrix == matrix;
    return cost_matrix(pricer, gradient, diagonal && pricer->method == BM_TUNED ? BM_WEIGHTED : pricer->method,
                       (double)step->gain * step->gain, sample_matrix, matrix, err);
}

bool bm_price_experts(bm_pricer *pricer, const bm_step *step, bm_team *team, bm_error *err) {
    const int64_t count = step->experts * bm_step_projections(step);
    const bool ok = bm_team_merge(team, pricer->of_experts, count * (int64_t)sizeof(bm_price), err);
    for (int64_t i = 0; ok && i < count; i++) {
        bm_price *price = price_of(pricer, step->linears[i].matrix->weight);
        price->plain += pricer->of_experts[i].plain;
        price->own += pricer->of_experts[i].own;
    }
    free(pricer->of_experts);
    pricer->of_experts = NULL;
    return ok;
}

/* ---- The head. A logit's error counts p (1 - p) times: the mean of 1 - p over labels drawn by p. ---- */

typedef struct {
    int64_t count;
    int32_t tokens[HEAD_TOKENS], labels[HEAD_TOKENS];
    float misses[HEAD_TOKENS]; /* 1 - p of the label, times the square of its logit's slope */
} drawn;

static bool sample_head(costing *c, const void *context, bm_error *err) {
    const drawn *d = context;
    const bm_loader *loader = c->pricer->loader;
    sample *s = &c->sample;
    choose_rows(s, d->misses, d->count, ROWS);
    for (int64_t i = 0; i < s->count; i++) {
        const int32_t label = d->labels[s->rows[i]];
        const bm_operand *slice = loader->network->head[label / loader->network->head[0]->rows];
        s->weights[i] *= d->misses[s->rows[i]] / (float)d->count;
        if (!bm_read_values(loader->readers[0], &slice->matrix, label - slice->first_row, 1, s->errors + i * s->cols,
                            NULL, err))
            return false;
    }
    return true;
}

static bool find_misses(const bm_pricer *p, const bm_tape *states, drawn *d, bm_error *err) {
    const bm_network *network = p->loader->network;
    bm_token_score scores[HEAD_TOKENS];
    bm_tape picked = {0};
    bool ok = bm_tape_gather(&picked, states, d->tokens, d->count, err) &&
              bm_head_score(&(bm_readout){p->loader, &picked, .scores = scores}, 1, d->labels, err);
    for (int64_t t = 0; ok && t < d->count; t++) {
        const float logit = (float)(scores[t].top + log(scores[t].sum) - scores[t].loss);
        const float slope =
            network->logit_scale * (network->logit_cap ? bm_soft_cap_slope(logit, network->logit_cap) : 1);
        d->misses[t] = (float)fmax(-expm1(-scores[t].loss), 0) * slope * slope;
    }
    bm_tape_close(&picked);
    return ok;
}

bool bm_price_head(bm_pricer *pricer, const bm_tape *states, const int32_t *labels, bm_error *err) {
    const bm_batch *text = pricer->text;
    drawn d = {.count = bm_min(text->count, HEAD_TOKENS)};
    for (int64_t t = 0; t < d.count; t++) {
        d.tokens[t] = text->positions[(2 * t + 1) * text->count / (2 * d.count)];
        d.labels[t] = labels[d.tokens[t]];
    }
    const bm_gradient gradient = {.matrix = pricer->loader->network->head[0], .in = states};
    return find_misses(pricer, states, &d, err) && factorise(pricer, states, INT32_MAX, err) &&
           cost_matrix(pricer, &gradient, pricer->method, (double)text->count / (double)states->rows, sample_head, &d,
                       err);
}

/* ---- The embedding. Each token has a row's error to itself. ---- */

typedef struct {
    const bm_kernels *kernels;
    float *squares;
} measuring;

static bool measure_rows(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)err;
    const measuring *m = context;
    for (int64_t t = 0; t < views[0].rows; t++)
        m->squares[first + t] = m->kernels->dot(bm_view_at(views[0], t, 0), bm_view_at(views[0], t, 0), views[0].cols);
    return true;
}

bool bm_price_embedding(bm_pricer *pricer, const bm_tape *gradient, bm_error *err) {
    const bm_loader *loader = pricer->loader;
    const bm_operand *embedding = loader->network->embedding;
    measuring m = {loader->space->machine->kernels, bm_take(loader->space, gradient->rows, err)};
    sample s = {.cols = gradient->width};
    bm_price price = {0};
    bool ok = m.squares && take_errors(pricer, &s, err) &&
              bm_sweep_run(&(bm_sweep){.tapes = {gradient}}, measure_rows, &m, err);
    if (ok)
        choose_rows(&s, m.squares, gradient->rows, ROWS);
    for (int64_t i = 0; ok && i < s.count; i++)
        ok = bm_read_values(loader->readers[0], &embedding->matrix, pricer->text->ids[s.rows[i]], 1,
                            s.errors + i * s.cols, NULL, err);
    ok = ok &&
         (!s.count || round_sample(pricer, &s, pricer->method == BM_NEAREST ? BM_NEAREST : BM_WEIGHTED, NULL, err));
    for (int64_t i = 0; ok && i < s.count; i++) {
        const float *plain = s.errors + i * s.cols, *own = plain + s.count * s.cols;
        const double pull = (double)s.weights[i] * m.squares[s.rows[i]] / (double)s.cols;
        price.plain += pull * m.kernels->dot(plain, plain, s.cols);
        price.own += pull * m.kernels->dot(own, own, s.cols) * (pricer->method == BM_TUNED ? UNCANCELLED : 1);
    }
    bm_give(loader->space, s.errors);
    bm_give(loader->space, m.squares);
    return ok && add_to(pricer, price_of(pricer, embedding->weight), embedding->weight, price, 1, err);
}

/* ---- Memory ---- */

typedef struct {
    int64_t floats, cols; /* the most that one matrix takes, and the side of the widest Hessian */
} needs;

static void add_needs(needs *n, const bm_operand *matrix, bool has_hessian, int64_t tokens) {
    const bm_grid grid = bm_trial_grid(PROBE_BITS);
    const int64_t width = matrix->rows + matrix->cols;
    n->floats = bm_max(n->floats, bm_operand_floats(matrix) + 3 * ROWS * matrix->cols + width + 2 * BATCH * ROWS +
                                      tokens + bm_tile_bytes(&grid, ROWS, matrix->cols) / (int64_t)sizeof(float) +
                                      bm_sweep_floats(tokens, width, 0));
    n->cols = bm_max(n->cols, has_hessian ? matrix->cols : 0);
}

int64_t bm_pricer_expert_bytes(const bm_network *network, int64_t tokens) {
    needs n = {0};
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++)
            for (int i = 0; step->experts && i < bm_step_projections(step); i++)
                add_needs(&n, step->linears[i].matrix, false, tokens);
    return n.floats * (int64_t)sizeof(float);
}

int64_t bm_pricer_bytes(const bm_network *network, const bm_machine *machine, int64_t tokens, bm_method method,
                        int64_t *outside) {
    const bm_device device = bm_machine_device(machine);
    needs n = {0};
    add_needs(&n, network->head[0], true, tokens);
    for (const bm_stage *stage = network->stages; stage < network->stages + network->stage_count; stage++)
        for (const bm_step *step = stage->steps.items; step < stage->steps.items + stage->steps.count; step++)
            for (int i = 0; i < bm_step_projections(step); i++)
                add_needs(&n, step->linears[i].matrix, !i, tokens);
    const int64_t hessian = method == BM_TUNED ? n.cols * n.cols + bm_sweep_floats(tokens, n.cols, 0) : 0;
    *outside = hessian ? bm_tuner_bytes(&device, bm_trial_grid(PROBE_BITS).scheme, false, ROWS, n.cols,
                                        bm_pool_size(machine->pool))
                       : 0;
    return *outside + bm_max(n.floats, hessian) * (int64_t)sizeof(float);
}

/* ---- From prices to the plan's figures ---- */

/* Values that lie on so coarse a grid already would hardly move, and seem to matter little. */
static bool can_probe(const bm_weight *weight) {
    const bm_scheme stored = bm_weight_scheme(weight);
    return !bm_scheme_is_integer(stored) || stored.bits > PROBE_BITS;
}

/* Only what an allocator can choose a scheme for has a figure. */
static bool has_figure(const bm_source *source, const bm_weight *weight) {
    const bm_module *module = &weight->module;
    return module->is_matrix && can_probe(weight) &&
           (module->layer >= 0 ? bm_role_is_body(module->role) : weight == source->embedding || weight == source->head);
}

bool bm_prices_to_sensitivities(const bm_source *source, const bm_price *prices, double *plain, double *own,
                                bm_error *err) {
    const size_t count = source->weights.count;
    struct {
        bm_price sum;
        int64_t first, members;
    } *stacks = bm_allocate_zeroed((int64_t)count, sizeof *stacks, err);
    bm_map firsts = {0};
    bool ok = stacks != NULL;
    for (size_t i = 0; ok && i < count; i++) {
        const char *name = source->weights.items[i].module.stacked;
        const int64_t known = name ? bm_map_get(&firsts, name) : -1, first = known < 0 ? (int64_t)i : known;
        ok = !name || bm_map_put(&firsts, name, first, err);
        stacks[i].first = first;
        stacks[first].sum.plain += prices[i].plain;
        stacks[first].sum.own += prices[i].own;
        stacks[first].members++;
    }
    for (size_t i = 0; ok && i < count; i++) {
        const bm_price sum = stacks[stacks[i].first].sum;
        const double members = (double)stacks[stacks[i].first].members;
        const bool told = sum.own > 0 && has_figure(source, &source->weights.items[i]);
        plain[i] = told ? sum.plain / members : -1;
        own[i] = told ? sum.own / members : -1;
    }
    bm_map_free(&firsts);
    free(stacks);
    return ok;
}
