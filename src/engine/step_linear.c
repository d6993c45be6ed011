/* Steps with one matrix, and the place where every matrix passes the hook. */
#include "base/sizes.h"
#include "engine/packed.h"
#include "engine/step.h"

int64_t bm_linear_floats(const bm_pass *pass, const bm_step *step, int threads) {
    (void)threads;
    const bm_operand *matrix = step->linears->matrix;
    return bm_operand_floats(matrix) + matrix->rows +
           bm_sweep_floats(pass->sequences * pass->length, matrix->rows + matrix->cols, 0);
}

bool bm_open_sums(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bool zeroed, bm_error *err) {
    bool ok = true;
    for (int s = 0; ok && s < pass->streams; s++) {
        bm_tape *out = &tapes->out[s], *onto = &tapes->in[BM_IN_ONTO][s];
        if (!onto->space)
            ok = (zeroed ? bm_tape_open_zeroed : bm_tape_open)(out, pass->loader->space, pass->sequences * pass->length,
                                                               step->out.width, err);
        else if (step->last_reader >> BM_IN_ONTO & 1 && !pass->retains)
            *out = bm_tape_move(onto);
        else
            ok = bm_tape_copy(out, onto, err);
    }
    return ok;
}

bool bm_each_stream(bm_pass *pass, const bm_linear *linear, bm_product *product, bm_apply *apply, void *context,
                    bm_error *err) {
    const bm_hook *hook = &pass->hook;
    float *values = NULL, *bias = NULL;
    bool ok =
        bm_load_factor(pass->loader, linear->matrix, &values, err) && bm_load(pass->loader, linear->bias, &bias, err);
    product->matrix = linear->matrix;
    product->bias = bias;
    for (int s = 0; ok && s < pass->streams; s++) {
        if (hook->product)
            ok = (s < 2 || bm_load_into(pass->loader, linear->matrix, values, err)) &&
                 hook->product(hook->context, product, s, values, err);
        ok = ok && apply(context, product, s, values, err);
    }
    bm_unload(pass->loader, linear->matrix, values);
    bm_unload(pass->loader, linear->bias, bias);
    return ok;
}

/* out = gain (in factor + bias), or if `adding`, out += that. */
typedef struct {
    bm_workspace *space;
    bm_view factor; /* the matrix or its transpose */
    const float *bias;
    float gain;
    bool adding;
} multiplication;

static bool multiply_stretch(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first;
    const multiplication *work = context;
    const bm_device *device = &work->space->device;
    bm_view out = views[1];
    return bm_multiply_factor(work->space, work->gain, views[0], work->factor, work->adding, out, err) &&
           (!work->bias || bm_device_add(device, out, work->gain, bm_view_repeat(work->bias, out.rows, out.cols), err));
}

/* `work` points into the host's memory. */
static bool multiply(multiplication work, const bm_tape *in, const bm_tape *out, bm_error *err) {
    const bm_device *device = &work.space->device;
    bm_upload weights = {0}, bias = {0};
    bool ok =
        bm_upload_open(&weights, device, work.factor.data, work.factor.rows * work.factor.cols, sizeof(float), err) &&
        bm_upload_open(&bias, device, work.bias, work.factor.cols, sizeof(float), err);
    work.factor.data = (float *)weights.address;
    work.bias = bias.address;
    bm_sweep sweep = {{in, out},
                      .writes = work.adding ? 0 : 1 << 1,
                      .updates = work.adding ? 1 << 1 : 0,
                      .on_device = true,
                      .at_once = true};
    ok = ok && bm_sweep_run(&sweep, multiply_stretch, &work, err);
    bm_upload_close(&weights, device);
    bm_upload_close(&bias, device);
    return ok;
}

bool bm_multiply_tape(const bm_product *product, const bm_tape *in, const float *values, float gain, bool adding,
                      const bm_tape *out, bm_error *err) {
    const bm_view matrix = bm_view_of(values, product->matrix->rows, product->matrix->cols);
    return multiply((multiplication){in->space, bm_view_transpose(matrix), product->bias, gain, adding}, in, out, err);
}

static bool apply(void *context, const bm_product *product, int stream, const float *values, bm_error *err) {
    const bm_tape *out = context;
    return bm_multiply_tape(product, &product->in[stream], values, product->step->gain, product->sums != NULL,
                            &out[stream], err);
}

bool bm_run_linear(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err) {
    bm_product product = {.in = tapes->in[BM_IN_X], .same_inputs = tapes->same_inputs, .step = step};
    product.sums = step->in[BM_IN_ONTO].id ? tapes->out : NULL;
    return bm_open_sums(pass, step, tapes, false, err) &&
           bm_each_stream(pass, step->linears, &product, apply, tapes->out, err);
}

/* ---- Backward ---- */

bool bm_multiply_backward(bm_loader *loader, const bm_operand *matrix, float gain, const bm_tape *of_y, bool adding,
                          const bm_tape *of_x, bm_error *err) {
    float *values = NULL;
    bool ok =
        bm_load(loader, matrix, &values, err) &&
        multiply((multiplication){loader->space, bm_view_of(values, matrix->rows, matrix->cols), NULL, gain, adding},
                 of_y, of_x, err);
    bm_unload(loader, matrix, values);
    return ok;
}

bool bm_linear_backward(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, const bm_step_tapes *of,
                        bm_error *err) {
    const bm_tape *x = tapes->in[BM_IN_X];
    bm_tape *of_x = of->in[BM_IN_X];
    const bool adding = of_x->space != NULL;
    return bm_show_gradient(pass, (bm_gradient){step, step->linears->matrix, .rows = of->out, .in = x}, err) &&
           (adding || bm_tape_open(of_x, x->space, x->rows, x->width, err)) &&
           bm_multiply_backward(pass->loader, step->linears->matrix, step->gain, of->out, adding, of_x, err);
}
