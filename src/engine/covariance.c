#include "engine/covariance.h"

#include "base/sizes.h"

enum { BATCH = 1024, PIECE = 32 }; /* rows in one product, and in one task */

typedef struct {
    bm_covariance *covariance;
    bm_pool *pool;
    bm_dtype operands;
    const float *weights;
    const bm_product *product; /* NULL unless its sums are wanted */
    bm_view total;             /* += errorsᵀ inputs */

    /* The current batch. */
    const bm_view *streams;
    int64_t first, offset; /* its first row in the tapes, and in `streams` */
    bm_view inputs, errors;
    float *spare; /* [BATCH][errors.cols] */
} summing;

int64_t bm_covariance_work_floats(int64_t tokens, int64_t rows, int64_t cols) {
    return bm_sweep_floats(tokens, 2 * cols, 0) + bm_min(BATCH, tokens) * (cols + 2 * bm_max(rows, cols));
}

/* Writes what stream 1's product, under `share`, must add to one token's sum for that to equal stream 0's. */
static bool lacking(const summing *s, int64_t row, float share, float *error, float *spare, bm_error *err) {
    const bm_product *product = s->product;
    int64_t token = product->tokens ? product->tokens[0][row] : row, width = s->errors.cols;
    if (!bm_tape_read(&product->sums[0], token, 1, error, err) ||
        !bm_tape_read(&product->sums[1], token, 1, spare, err))
        return false;
    bm_accumulate(error, spare, -1, width);
    bm_scale(error, error, 1 / product->step->gain, width);
    if (product->bias)
        bm_accumulate(error, product->bias, -share, width);
    return true;
}

static bool fill_rows(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker;
    const summing *s = context;
    for (int64_t r = index * PIECE; r < bm_min(s->inputs.rows, (index + 1) * PIECE); r++) {
        float weight = s->weights ? s->weights[s->first + r] : 1, *error = bm_view_at(s->errors, r, 0);
        const float *x = bm_view_at(s->streams[0], s->offset + r, 0);
        const float *seen = bm_view_at(s->streams[1], s->offset + r, 0);
        if (s->product && !lacking(s, s->first + r, weight, error, s->spare + r * s->errors.cols, err))
            return false;
        for (int64_t c = 0; !s->product && c < s->errors.cols; c++)
            error[c] = weight * (x[c] - seen[c]);
        bm_scale(bm_view_at(s->inputs, r, 0), seen, weight, s->inputs.cols);
    }
    return true;
}

static bool add_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    summing *s = context;
    bm_covariance *m = s->covariance;
    s->streams = views;
    for (s->offset = 0; s->offset < bm_min(views[0].rows, m->tokens - first); s->offset += BATCH) {
        s->first = first + s->offset;
        s->inputs.rows = s->errors.rows = bm_min(BATCH, bm_min(views[0].rows, m->tokens - first) - s->offset);
        if (!bm_pool_run(s->pool, bm_ceil_div(s->inputs.rows, PIECE), fill_rows, s, err))
            return false;
        m->weight +=
            s->weights ? bm_dot(s->weights + s->first, s->weights + s->first, s->inputs.rows) : (float)s->inputs.rows;
        if (!bm_gram_as(s->operands, s->pool, 1, s->inputs, 1, bm_view_of(m->hessian, m->cols, m->cols), err) ||
            !bm_multiply_as(s->operands, s->pool, 1, bm_view_transpose(s->errors), s->inputs, 1, s->total, err))
            return false;
    }
    return true;
}

static bool take_zeros(bm_workspace *space, int64_t floats, float **buffer, bm_error *err) {
    return (*buffer = bm_take(space, floats, err)) && memset(*buffer, 0, (size_t)floats * sizeof(float));
}

static bool sum_up(summing *s, const bm_tape *in, bm_error *err) {
    bm_covariance *m = s->covariance;
    int64_t batch = bm_min(BATCH, in->rows), width = s->total.rows;
    s->pool = in->space->machine->pool;
    s->operands = in->space->products;
    float *memory = bm_take(in->space, batch * (m->cols + 2 * width), err);
    if (!memory)
        return false;
    s->inputs = bm_view_of(memory, batch, m->cols);
    s->errors = bm_view_of(memory + batch * m->cols, batch, width);
    s->spare = s->errors.data + batch * width;
    bool ok = take_zeros(in->space, m->cols * m->cols, &m->hessian, err) &&
              bm_sweep_run(&(bm_sweep){.tapes = {&in[0], &in[1]}}, add_stretch, s, err);
    bm_give(in->space, memory);
    if (ok)
        bm_mirror_lower(s->pool, bm_view_of(m->hessian, m->cols, m->cols));
    return ok;
}

bool bm_covariance_of_inputs(bm_covariance *covariance, const bm_tape *in, int64_t tokens, const float *weights,
                             bm_error *err) {
    int64_t cols = in->width;
    *covariance = (bm_covariance){.cols = cols, .tokens = tokens};
    return take_zeros(in->space, cols * cols, &covariance->cross, err) &&
           sum_up(&(summing){covariance, .weights = weights, .total = bm_view_of(covariance->cross, cols, cols)}, in,
                  err);
}

/* Eᵀ X̃ = lackingᵀ X̃ - W X̃ᵀ X̃, which spares a product over all tokens. */
bool bm_covariance_of_sums(bm_covariance *covariance, const bm_product *product, const float *values, float *drift,
                           bm_error *err) {
    int64_t rows = product->matrix->rows, cols = product->matrix->cols;
    *covariance = (bm_covariance){.cols = cols, .tokens = product->routed ? product->routed[0] : product->in->rows};
    memset(drift, 0, (size_t)(rows * cols) * sizeof(float));
    summing s = {covariance, .weights = product->shares ? product->shares[0] : NULL, .product = product,
                 .total = bm_view_of(drift, rows, cols)};
    if (!sum_up(&s, product->in, err))
        return false;
    bm_multiply(s.pool, -1, bm_view_of(values, rows, cols), bm_view_of(covariance->hessian, cols, cols), 1, s.total);
    return true;
}

/* ---- Leaning on other tokens ---- */

static double weight_of(const bm_covariance *covariance, double tokens) {
    return covariance->weight > 0 ? tokens * covariance->weight / (double)covariance->tokens : tokens;
}

void bm_covariance_borrow(bm_covariance *covariance, const bm_covariance *other, double tokens) {
    float factor = (float)(weight_of(covariance, tokens) / other->weight);
    bm_accumulate(covariance->hessian, other->hessian, factor, covariance->cols * covariance->cols);
    bm_accumulate(covariance->cross, other->cross, factor, covariance->cols * covariance->cols);
}

bool bm_covariance_borrow_squares(bm_covariance *covariance, const bm_tape *in, double tokens, bm_error *err) {
    float *squares = NULL;
    bool ok = take_zeros(in->space, in->width, &squares, err) && bm_tape_add_squares(in, squares, err);
    for (int64_t c = 0; ok && in->rows && c < in->width; c++)
        covariance->hessian[c * in->width + c] +=
            (float)(weight_of(covariance, tokens) / (double)in->rows) * squares[c];
    bm_give(in->space, squares);
    return ok;
}

void bm_covariance_free(bm_covariance *covariance, bm_workspace *space) {
    bm_give(space, covariance->hessian);
    bm_give(space, covariance->cross);
    *covariance = (bm_covariance){0};
}
