/* One routed expert, forward and backward: gather the tokens that chose it, and run them through it. waves.h has the
 * order of the experts. On an accelerator, the layer's inputs and sums stay there from the first expert to the last. */
#include "base/sizes.h"
#include "engine/step.h"
#include "engine/waves.h"

/* What the experts of a step share. */
typedef struct {
    bm_pass *pass;
    const bm_step *step;
    bm_workspace *space;
    const bm_step_tapes *tapes, *of;
    bm_waves waves;
    float *of_shares; /* [tokens][chosen], the host's. Each place is one expert's */
} mixture;

typedef struct {
    const mixture *mixture;
    const bm_linear *linears, *down;
    bm_expert_rows rows[BM_MAX_STREAMS];
    const int32_t *tokens[BM_MAX_STREAMS]; /* those of `rows`, as a product has them */
    const float *shares[BM_MAX_STREAMS];
    int64_t routed[BM_MAX_STREAMS];
    bm_product product;
    bm_tape x[BM_MAX_STREAMS], gate[BM_MAX_STREAMS], up[BM_MAX_STREAMS];
} expert;

static int64_t inner_width(const bm_step *step) {
    return step->linears->matrix->rows;
}

/* The reserve of an expert with so many rows. */
static int64_t forward_floats(const bm_step *step, int64_t rows) {
    const int64_t inner = inner_width(step), hidden = step->out.width;
    return (inner + 1) * hidden + inner +
           bm_max(bm_sweep_floats(rows, inner + hidden, 0), bm_sweep_floats(rows, 2 * inner, 0));
}

int64_t bm_experts_floats(const bm_pass *pass, const bm_step *step, int threads) {
    return forward_floats(step, pass->sequences * pass->length) + bm_waves_floats(pass, step, threads);
}

/* `width` is that of all its tapes together. */
static bm_thread_needs needs_of(const mixture *m, int64_t floats, int64_t width) {
    const int64_t rows = bm_waves_most_rows(&m->waves);
    const bm_coarsening *how = bm_simulated_inputs(m->pass->simulation, bm_expert_down(m->step, 0)->matrix);
    floats += bm_coarsen_floats(how, rows, inner_width(m->step), bm_pool_size(m->space->machine->pool));
    return (bm_thread_needs){floats * (int64_t)sizeof(float), .tapes = bm_claim_bytes(rows * width)};
}

/* Gives its rows in all streams together. */
static int64_t begin_expert(expert *e, const mixture *m, int32_t number, int worker) {
    int64_t rows = 0;
    *e = (expert){m, bm_expert_linears(m->step, number), .down = bm_expert_down(m->step, number)};
    for (int s = 0; s < m->waves.streams; s++) {
        e->rows[s] = bm_routes_rows(&m->waves.routings[s], number);
        e->tokens[s] = e->rows[s].tokens;
        e->shares[s] = e->rows[s].shares;
        e->routed[s] = e->rows[s].routed;
        rows += e->rows[s].count;
    }
    e->product = (bm_product){.in = e->x, .step = m->step, e->tokens, e->shares, e->routed, worker};
    return rows;
}

static void close_streams(bm_tape *tapes) {
    for (int s = 0; s < BM_MAX_STREAMS; s++)
        bm_tape_close(&tapes[s]);
}

/* ---- Forward ---- */

static bool project(void *context, const bm_product *product, int stream, const float *values, bm_error *err) {
    bm_tape *out = (bm_tape *)context + stream;
    const bm_tape *in = &product->in[stream];
    return bm_tape_open_on_device(out, in->space, in->rows, product->matrix->rows, err) &&
           bm_multiply_tape(product, in, values, 1, false, out, err);
}

/* Fills `x`, `gate` and `up`. An expert with no gate leaves out the last. */
static bool project_inputs(expert *e, bm_error *err) {
    const mixture *m = e->mixture;
    bool ok = true;
    for (int s = 0; ok && s < m->waves.streams; s++)
        ok = bm_tape_gather_on_device(&e->x[s], &m->tapes->in[BM_IN_X][s], e->tokens[s], e->rows[s].count, err);
    ok = ok && bm_each_stream(m->pass, &e->linears[BM_GATE], &e->product, project, e->gate, err);
    e->product.same_inputs = true;
    return ok &&
           (m->step->glu.squared || bm_each_stream(m->pass, &e->linears[BM_UP], &e->product, project, e->up, err));
}

static bool activate(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first;
    const mixture *m = ((const expert *)context)->mixture;
    return bm_device_apply(
        &m->space->device,
        (bm_row_op){BM_ROWS_GLU, views[0], views[0], views[!m->step->glu.squared], .glu = m->step->glu}, err);
}

/* Filler rows add nothing, so they end here. */
static bool project_down(void *context, const bm_product *product, int stream, const float *values, bm_error *err) {
    const bm_hook *hook = context;
    const bm_tape in = bm_tape_part(&product->in[stream], 0, product->routed[stream]);
    return bm_multiply_tape(product, &in, values, 1, false, &product->outputs[stream], err) &&
           (stream || !hook->expert_output || hook->expert_output(hook->context, product, product->outputs, err));
}

static bool run_expert(void *context, int32_t number, int worker, const bm_tape *results, bm_error *err) {
    const mixture *m = context;
    bm_pass *pass = m->pass;
    expert e;
    if (!begin_expert(&e, m, number, worker) && !pass->hook.product)
        return true;
    bool ok = project_inputs(&e, err);
    close_streams(e.x);
    for (int s = 0; ok && s < pass->streams; s++)
        ok = bm_sweep_run(
            &(bm_sweep){{&e.gate[s], m->step->glu.squared ? NULL : &e.up[s]}, .updates = 1, .on_device = true},
            activate, &e, err);
    close_streams(e.up);
    e.product.in = e.gate;
    e.product.same_inputs = false;
    e.product.sums = m->tapes->out;
    e.product.outputs = results;
    e.product.company = e.rows->company;
    ok = ok && bm_pass_coarsen_inputs(pass, e.down->matrix, e.gate, err) && bm_waves_wait(&m->waves, number, err) &&
         bm_each_stream(pass, e.down, &e.product, project_down, &pass->hook, err);
    close_streams(e.gate);
    return ok;
}

static bool show_mixture(const mixture *m, bool (*show)(void *, const bm_mixture *, bm_error *), bm_error *err) {
    const bm_mixture shown = {m->step, m->tapes->in[BM_IN_X], m->waves.routings->routed};
    return !show || show(m->pass->hook.context, &shown, err);
}

bool bm_run_experts(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err) {
    mixture m = {pass, step, pass->loader->space, tapes, .waves = {pass, step, .streams = pass->streams}};
    bool ok = bm_open_sums(pass, step, tapes, true, err) &&
              bm_waves_open(&m.waves, tapes->in[BM_IN_CHOICES], tapes->in[BM_IN_SHARES], err);
    for (int s = 0; ok && s < pass->streams; s++)
        ok = bm_tape_send_to_device(&tapes->out[s], err) && bm_tape_send_to_device(&tapes->in[BM_IN_X][s], err);
    ok = ok && show_mixture(&m, pass->hook.before_experts, err) &&
         bm_waves_run(&m.waves,
                      needs_of(&m, forward_floats(step, bm_waves_most_rows(&m.waves)),
                               pass->streams * (2 * inner_width(step) + step->in[BM_IN_X].width)),
                      run_expert, &m, tapes->out, err) &&
         show_mixture(&m, pass->hook.after_experts, err);
    for (int s = 0; ok && s < pass->streams; s++)
        ok = bm_tape_bring_to_host(&tapes->out[s], err);
    bm_waves_close(&m.waves);
    return ok;
}

/* ---- Backward. An expert's gradients are found for a share of 1, and scaled as they are added to the layer's. ---- */

static int64_t backward_floats(const bm_step *step, int64_t rows) {
    return forward_floats(step, rows) + bm_sweep_floats(rows, 4 * inner_width(step) + step->out.width, 0) + 2 * rows;
}

int64_t bm_experts_backward_floats(const bm_pass *pass, const bm_step *step, int threads) {
    const int64_t tokens = pass->sequences * pass->length;
    return backward_floats(step, tokens) + bm_waves_floats(pass, step, threads) +
           2 * tokens * step->in[BM_IN_CHOICES].width;
}

typedef struct {
    expert e;
    float *pulls;                   /* [rows], the device's: the expert's output times its gradient */
    const float *bias;              /* of the down projection, on the device; or NULL */
    bm_tape of_out, of_gate, of_up; /* of its rows */
} unmixing;

/* `of_up` comes with the gradient of the down projection's input h. The pull is that times h, plus the bias's. The gate
 * is left holding h. */
static bool activate_backward(void *context, int64_t first, const bm_view *views, bm_error *err) {
    const unmixing *u = context;
    const bm_glu glu = u->e.mixture->step->glu;
    const bm_view gate = views[0], up = views[!glu.squared], of_gate = views[2], of_up = views[3], of_out = views[4];
    const bm_view pulls = bm_view_of(u->pulls + first, gate.rows, 1);
    const bm_row_op ops[] = {{BM_ROWS_FILL, pulls, .shift = 0},
                             {BM_ROWS_GLU, of_gate, gate, up, .glu = glu},
                             {BM_ROWS_DOT, pulls, of_gate, .b = of_up},
                             {BM_ROWS_GATHER, of_gate, .a = of_up},
                             {BM_ROWS_GATE_SLOPE, of_gate, gate, up, .glu = glu},
                             {BM_ROWS_UP_SLOPE, of_up, gate, up, .glu = glu},
                             {BM_ROWS_GLU, gate, gate, up, .glu = glu},
                             {BM_ROWS_DOT, pulls, of_out, .b = bm_view_repeat(u->bias, of_out.rows, of_out.cols)}};
    bool ok = true;
    for (size_t i = 0; ok && i < BM_COUNT(ops) - !u->bias; i++)
        ok = bm_device_apply(&u->e.mixture->space->device, ops[i], err);
    return ok;
}

/* From the gradient of the layer's sum to those of the expert's gate and up projections, and its pulls. */
static bool down_backward(unmixing *u, bm_error *err) {
    const mixture *m = u->e.mixture;
    const bm_linear *down = u->e.down;
    const int64_t rows = u->e.rows->count;
    float *bias = NULL;
    bm_upload copy = {0};
    bool ok = (u->pulls = bm_take_on_device(m->space, rows, err)) &&
              bm_tape_gather_on_device(&u->of_out, m->of->out, u->e.tokens[0], rows, err) &&
              bm_tape_open_on_device(&u->of_gate, m->space, rows, down->matrix->cols, err) &&
              bm_tape_open_on_device(&u->of_up, m->space, rows, down->matrix->cols, err) &&
              bm_multiply_backward(m->pass->loader, down->matrix, 1, &u->of_out, false, &u->of_up, err) &&
              bm_load(m->pass->loader, down->bias, &bias, err) &&
              bm_upload_open(&copy, &m->space->device, bias, down->matrix->rows, sizeof *bias, err);
    u->bias = copy.address;
    bm_sweep sweep = {{u->e.gate, u->e.up, &u->of_gate, &u->of_up, bias ? &u->of_out : NULL},
                      .writes = 1 << 2,
                      .updates = 1 | 1 << 3,
                      .on_device = true};
    ok = ok && bm_sweep_run(&sweep, activate_backward, u, err);
    bm_upload_close(&copy, &m->space->device);
    bm_unload(m->pass->loader, down->bias, bias);
    return ok;
}

static bool shares_backward(const unmixing *u, bm_error *err) {
    const mixture *m = u->e.mixture;
    const bm_routes *routing = m->waves.routings;
    const bm_expert_rows *rows = u->e.rows;
    float *pulls = bm_take(m->space, rows->count, err);
    bool ok =
        pulls && bm_device_download(&m->space->device, pulls, u->pulls, rows->routed * (int64_t)sizeof *pulls, err);
    for (int64_t row = 0; ok && row < rows->routed; row++)
        for (int64_t i = rows->choices[row]; i < (rows->tokens[row] + 1) * routing->chosen; i++)
            if (routing->choices[i] == routing->choices[rows->choices[row]])
                m->of_shares[i] = m->step->gain * pulls[row];
    bm_give(m->space, pulls);
    return ok;
}

static bool show_gradient(const expert *e, const bm_linear *linear, const bm_tape *x, const bm_tape *of_y,
                          bm_error *err) {
    const bm_expert_rows *rows = e->rows;
    const bm_gradient gradient = {e->mixture->step, linear->matrix, of_y, rows->tokens,
                                  rows->shares,     rows->routed,   x,    rows->choices};
    return bm_show_gradient(e->mixture->pass, gradient, err);
}

/* One projection's share of the gradient of the expert's routed inputs. */
static bool project_backward(const expert *e, const bm_linear *linear, const bm_tape *of_y, const bm_tape *of_x,
                             bm_error *err) {
    const bm_tape routed = bm_tape_part(of_y, 0, of_x->rows);
    return show_gradient(e, linear, e->x, of_y, err) &&
           bm_multiply_backward(e->mixture->pass->loader, linear->matrix, 1, &routed, linear != e->linears, of_x, err);
}

static bool expert_backward(void *context, int32_t number, int worker, const bm_tape *of_x, bm_error *err) {
    const mixture *m = context;
    unmixing u = {0};
    expert *e = &u.e;
    if (!begin_expert(e, m, number, worker))
        return true;
    bool ok = project_inputs(e, err) && down_backward(&u, err) && show_gradient(e, e->down, e->gate, &u.of_out, err);
    close_streams(e->gate);
    close_streams(e->up);
    bm_tape_close(&u.of_out);
    ok = ok && shares_backward(&u, err) && bm_waves_wait(&m->waves, number, err) &&
         project_backward(e, &e->linears[BM_GATE], &u.of_gate, of_x, err) &&
         (m->step->glu.squared || project_backward(e, &e->linears[BM_UP], &u.of_up, of_x, err));
    close_streams(e->x);
    bm_tape_close(&u.of_gate);
    bm_tape_close(&u.of_up);
    bm_give_on_device(m->space, u.pulls);
    return ok;
}

/* The second half of `of_shares` takes what the gradient held before. */
static bool add_share_gradients(const mixture *m, bm_error *err) {
    const bm_tape *gradient = m->of->in[BM_IN_SHARES];
    const int64_t count = gradient->rows * gradient->width;
    if (!bm_tape_read(gradient, 0, gradient->rows, m->of_shares + count, err))
        return false;
    for (int64_t i = 0; i < count; i++)
        m->of_shares[i] += m->of_shares[count + i];
    return bm_tape_write(gradient, 0, gradient->rows, m->of_shares, err);
}

bool bm_experts_backward(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, const bm_step_tapes *of,
                         bm_error *err) {
    mixture m = {pass, step, pass->loader->space, tapes, of, .waves = {pass, step, .streams = 1}};
    const int64_t choices = pass->sequences * pass->length * step->in[BM_IN_CHOICES].width;
    bm_tape *moved[] = {tapes->in[BM_IN_X], of->in[BM_IN_X], of->out};
    bool ok = bm_waves_open(&m.waves, tapes->in[BM_IN_CHOICES], tapes->in[BM_IN_SHARES], err) &&
              (m.of_shares = bm_take(m.space, 2 * choices, err)) &&
              memset(m.of_shares, 0, (size_t)choices * sizeof(float)) &&
              bm_open_gradient(pass, step->in[BM_IN_X], of->in[BM_IN_X], err) &&
              bm_open_gradient(pass, step->in[BM_IN_SHARES], of->in[BM_IN_SHARES], err);
    for (size_t i = 0; ok && i < BM_COUNT(moved); i++)
        ok = bm_tape_send_to_device(moved[i], err);
    ok = ok && bm_show_gradient(pass, (bm_gradient){step, .rows = of->out, .in = tapes->in[BM_IN_X]}, err) &&
         bm_waves_run(&m.waves,
                      needs_of(&m, backward_floats(step, bm_waves_most_rows(&m.waves)),
                               4 * inner_width(step) + step->in[BM_IN_X].width + step->out.width),
                      expert_backward, &m, of->in[BM_IN_X], err) &&
         bm_team_merge(pass->team, m.of_shares, choices * (int64_t)sizeof(float), err) &&
         show_mixture(&m, pass->hook.after_expert_gradients, err);
    for (size_t i = 0; ok && i < BM_COUNT(moved); i++)
        ok = bm_tape_bring_to_host(moved[i], err);
    ok = ok && add_share_gradients(&m, err);
    bm_give(m.space, m.of_shares);
    bm_waves_close(&m.waves);
    return ok;
}
