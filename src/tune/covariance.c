#include "tune/covariance.h"

#include "base/sizes.h"

enum { BATCH = 1024 }; /* rows in one product */

/* Views, and the addresses of uploads, are the device's. */
typedef struct {
    bm_covariance *covariance;
    bm_workspace *space;
    const float *weights;                  /* the host's; NULL for all alike */
    const bm_product *product;             /* NULL unless its sums are wanted */
    const float *emphases;                 /* the host's, for those sums; NULL for all alike */
    const float *shift;                    /* the host's, for those too; or NULL */
    bm_view total;                         /* += errorsᵀ inputs */
    bm_upload shares, stresses, map, bias; /* `weights`, `emphases`, `shift`, and the product's bias */

    /* The current batch. */
    int64_t first;
    bm_view inputs, errors, spare;
} summing;

int64_t bm_covariance_work_floats(int64_t tokens, int64_t rows, int64_t cols) {
    return bm_sweep_floats(tokens, 2 * cols, 0) + bm_min(BATCH, tokens) * (cols + 2 * bm_max(rows, cols));
}

static bm_view square(const bm_covariance *covariance, const float *data) {
    return bm_view_of(data, covariance->cols, covariance->cols);
}

static bool shift_target(const summing *s, bm_error *err) {
    const bm_device *device = &s->space->device;
    const bm_view map = bm_view_of(s->map.address, s->errors.cols, s->errors.cols);
    return !s->shift || (bm_device_multiply(device, BM_F32, 1, s->errors, map, 0, s->spare, err) &&
                         bm_device_add(device, s->errors, 1, s->spare, err));
}

/* Finds what stream 1's product, under each token's share, must add to its sum for that to equal stream 0's. An
 * expert's stream 0 is not in that sum yet. */
static bool find_lacking(const summing *s, const float *shares, bm_error *err) {
    const bm_product *product = s->product;
    const bm_device *device = &s->space->device;
    const int32_t *tokens = product->tokens ? product->tokens[0] : NULL;
    const float *stresses = s->emphases ? (const float *)s->stresses.address + s->first : NULL;
    const bm_row_op subtract = {BM_ROWS_COMBINE,         s->errors,  s->errors,          s->spare,
                                1 / product->step->gain, .beta = -1, .factors = stresses};
    const bm_row_op unbias = {BM_ROWS_SCATTER, s->errors,
                              bm_view_repeat(s->bias.address, s->errors.rows, s->errors.cols), .alpha = -1,
                              .factors = shares};
    const bm_row_op add_own = {BM_ROWS_SCATTER, s->errors, s->spare, .alpha = 1, .factors = shares};
    return bm_tape_pick(&product->sums[0], tokens, s->first, s->errors, err) && shift_target(s, err) &&
           bm_tape_pick(&product->sums[1], tokens, s->first, s->spare, err) && bm_device_apply(device, subtract, err) &&
           (!product->outputs ||
            (bm_tape_pick(product->outputs, NULL, s->first, s->spare, err) && bm_device_apply(device, add_own, err))) &&
           (!product->bias || bm_device_apply(device, unbias, err));
}

static bool add_product(void *context, int64_t index, int worker, bm_error *err) {
    (void)worker;
    const summing *s = context;
    const bm_covariance *m = s->covariance;
    const bm_device *device = &s->space->device;
    const bool last = s->first + s->inputs.rows == m->tokens;
    return index ? bm_device_add_gram(device, s->space->products, s->inputs, last, square(m, m->hessian), err)
                 : bm_device_multiply(device, s->space->products, 1, bm_view_transpose(s->errors), s->inputs, 1,
                                      s->total, err);
}

/* `x` and `seen` are the batch's rows of the two streams. */
static bool add_batch(summing *s, bm_view x, bm_view seen, bm_error *err) {
    bm_covariance *m = s->covariance;
    const bm_device *device = &s->space->device;
    const float *shares = s->weights ? (const float *)s->shares.address + s->first : NULL;
    const bm_row_op subtract = {BM_ROWS_COMBINE, s->errors, x, seen, 1, -1, .factors = shares};
    const bm_row_op weigh = {BM_ROWS_COMBINE, s->inputs, seen, .alpha = 1, .factors = shares};
    m->weight += s->weights ? s->space->machine->kernels->dot(s->weights + s->first, s->weights + s->first, x.rows)
                            : (float)x.rows;
    return (s->product ? find_lacking(s, shares, err) : bm_device_apply(device, subtract, err)) &&
           bm_device_apply(device, weigh, err) && bm_device_run(device, 2, add_product, s, err);
}

static bool add_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    summing *s = context;
    const int64_t end = bm_min(views[0].rows, s->covariance->tokens - first);
    for (int64_t offset = 0; offset < end; offset += BATCH) {
        const int64_t rows = s->inputs.rows = s->errors.rows = s->spare.rows = bm_min(BATCH, end - offset);
        s->first = first + offset;
        if (!add_batch(s, bm_view_rows(views[0], offset, rows), bm_view_rows(views[1], offset, rows), err))
            return false;
    }
    return true;
}

static bool take_zeros(bm_workspace *space, int64_t side, float **buffer, bm_error *err) {
    return (*buffer = bm_take_on_device(space, side * side, err)) &&
           bm_device_fill(&space->device, bm_view_of(*buffer, side, side), 0, err);
}

static bool sum_up(summing *s, const bm_tape *in, bm_error *err) {
    bm_covariance *m = s->covariance;
    const bm_device *device = &s->space->device;
    int64_t batch = bm_min(BATCH, in->rows), width = s->total.rows;
    float *memory = bm_take_on_device(s->space, batch * (m->cols + 2 * width), err);
    if (!memory)
        return false;
    s->inputs = bm_view_of(memory, batch, m->cols);
    s->errors = bm_view_of(memory + batch * m->cols, batch, width);
    s->spare = bm_view_of(s->errors.data + batch * width, batch, width);
    bool ok = bm_upload_open(&s->shares, device, s->weights, m->tokens, sizeof(float), err) &&
              bm_upload_open(&s->stresses, device, s->emphases, m->tokens, sizeof(float), err) &&
              bm_upload_open(&s->map, device, s->shift, width * width, sizeof(float), err) &&
              bm_upload_open(&s->bias, device, s->product ? s->product->bias : NULL, width, sizeof(float), err) &&
              take_zeros(s->space, m->cols, &m->hessian, err) &&
              bm_sweep_run(&(bm_sweep){{&in[0], &in[1]}, .on_device = true}, add_stretch, s, err);
    bm_upload_close(&s->shares, device);
    bm_upload_close(&s->stresses, device);
    bm_upload_close(&s->map, device);
    bm_upload_close(&s->bias, device);
    bm_give_on_device(s->space, memory);
    return ok;
}

bool bm_covariance_of_inputs(bm_covariance *covariance, const bm_tape *in, int64_t tokens, const float *weights,
                             bm_error *err) {
    *covariance = (bm_covariance){.cols = in->width, .tokens = tokens};
    return take_zeros(in->space, in->width, &covariance->cross, err) &&
           sum_up(&(summing){covariance, in->space, weights, .total = square(covariance, covariance->cross)}, in, err);
}

/* Eᵀ X̃ = lackingᵀ X̃ - W X̃ᵀ X̃, which spares a product over all tokens. */
bool bm_covariance_of_sums(bm_covariance *covariance, const bm_product *product, const float *weights,
                           const float *emphases, const float *shift, const float *values, float *drift,
                           bm_error *err) {
    int64_t rows = product->matrix->rows, cols = product->matrix->cols;
    *covariance = (bm_covariance){.cols = cols, .tokens = product->routed ? product->routed[0] : product->in->rows};
    summing s = {
        covariance, product->in->space, weights, product, emphases, shift, .total = bm_view_of(drift, rows, cols)};
    return bm_device_fill(&s.space->device, s.total, 0, err) && sum_up(&s, product->in, err) &&
           bm_device_multiply(&s.space->device, BM_F32, -1, bm_view_of(values, rows, cols),
                              square(covariance, covariance->hessian), 1, s.total, err);
}

/* ---- Leaning on other tokens ---- */

static double weight_of(const bm_covariance *covariance, double tokens) {
    return covariance->weight > 0 ? tokens * covariance->weight / (double)covariance->tokens : tokens;
}

bool bm_covariance_borrow(bm_covariance *covariance, const bm_device *device, const bm_covariance *other, double tokens,
                          bm_error *err) {
    float factor = (float)(weight_of(covariance, tokens) / other->weight);
    return bm_device_add(device, square(other, covariance->hessian), factor, square(other, other->hessian), err) &&
           bm_device_add(device, square(other, covariance->cross), factor, square(other, other->cross), err);
}

bool bm_covariance_borrow_squares(bm_covariance *covariance, const bm_tape *in, double tokens, bm_error *err) {
    if (!in->rows)
        return true;
    const bm_device *device = &in->space->device;
    bm_upload column = {0};
    float *squares = bm_take(in->space, in->width, err);
    bool ok = squares && memset(squares, 0, (size_t)in->width * sizeof *squares) &&
              bm_tape_add_squares(in, squares, err) &&
              bm_upload_open(&column, device, squares, in->width, sizeof *squares, err) &&
              bm_device_add(device, bm_view_diagonal(square(covariance, covariance->hessian)),
                            (float)(weight_of(covariance, tokens) / (double)in->rows),
                            bm_view_of(column.address, in->width, 1), err);
    bm_upload_close(&column, device);
    bm_give(in->space, squares);
    return ok;
}

void bm_covariance_free(bm_covariance *covariance, bm_workspace *space) {
    bm_give_on_device(space, covariance->hessian);
    bm_give_on_device(space, covariance->cross);
    *covariance = (bm_covariance){0};
}
