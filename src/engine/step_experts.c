/* Routed experts, one at a time: gather the tokens that chose it, run them through it, and add the result back.
 * On an accelerator, the layer's inputs and sums stay there from the first expert to the last. */
#include "base/sizes.h"
#include "engine/step.h"

/* One stream's routing, and the current expert's rows of it. */
typedef struct {
    float *choices, *shares; /* [tokens][chosen] */
    int32_t *row_tokens;     /* [tokens] */
    float *row_shares;
} routing;

typedef struct {
    bm_pass *pass;
    const bm_step *step;
    bm_workspace *space;
    int64_t tokens, chosen;
    routing routings[BM_MAX_STREAMS];
    const int32_t *row_tokens[BM_MAX_STREAMS];
    const float *row_shares[BM_MAX_STREAMS];
    int64_t routed[BM_MAX_STREAMS];
    bm_tape x[BM_MAX_STREAMS], gate[BM_MAX_STREAMS], up[BM_MAX_STREAMS];
} mixture;

static int64_t routing_floats(int64_t tokens, int64_t chosen) {
    return tokens * 2 * (chosen + 1);
}

int64_t bm_experts_floats(const bm_pass *pass, const bm_step *step, int threads) {
    int64_t tokens = pass->sequences * pass->length, inner = step->linears->matrix->rows, hidden = step->out.width;
    int64_t sweep = bm_max(bm_sweep_floats(tokens, inner + hidden, 0), bm_sweep_floats(tokens, 2 * inner, 0));
    return (inner + 1 + threads) * hidden + inner + sweep +
           bm_max(pass->streams, 1) * routing_floats(tokens, step->in[BM_IN_CHOICES].width);
}

static bool read_routing(mixture *m, const bm_step_tapes *tapes, int stream, bm_error *err) {
    routing *r = &m->routings[stream];
    if (!(r->choices = bm_take(m->space, routing_floats(m->tokens, m->chosen), err)))
        return false;
    r->shares = r->choices + m->tokens * m->chosen;
    m->row_shares[stream] = r->row_shares = r->shares + m->tokens * m->chosen;
    m->row_tokens[stream] = r->row_tokens = (int32_t *)(r->row_shares + m->tokens);
    return bm_tape_read(&tapes->in[BM_IN_CHOICES][stream], 0, m->tokens, r->choices, err) &&
           bm_tape_read(&tapes->in[BM_IN_SHARES][stream], 0, m->tokens, r->shares, err);
}

/* Lists the expert's tokens and then its filler rows, and gives how many there are in all. */
static int64_t list_rows(mixture *m, int stream, int32_t expert) {
    const routing *r = &m->routings[stream];
    int64_t rows = 0;
    for (int64_t i = 0; i < m->tokens * m->chosen; i++) {
        if (r->choices[i] != (float)expert)
            continue;
        int32_t token = (int32_t)(i / m->chosen);
        if (!rows || r->row_tokens[rows - 1] != token) { /* a table may name an expert twice */
            r->row_tokens[rows] = token;
            r->row_shares[rows++] = 0;
        }
        r->row_shares[rows - 1] += r->shares[i];
    }
    m->routed[stream] = rows;
    /* Steps of the golden ratio spread the filler rows over sequences and positions alike. */
    for (uint32_t turn = (uint32_t)expert; rows < bm_min(m->pass->filler_rows, m->tokens); rows++) {
        turn += 0x9E3779B9U;
        r->row_tokens[rows] = (int32_t)((uint64_t)turn * (uint64_t)m->tokens >> 32);
        r->row_shares[rows] = 0;
    }
    return rows;
}

/* ---- The expert's network ---- */

static bool project(void *context, const bm_product *product, int stream, const float *values, bm_error *err) {
    bm_tape *out = (bm_tape *)context + stream;
    const bm_tape *in = &product->in[stream];
    return bm_tape_open_on_device(out, in->space, in->rows, product->matrix->rows, err) &&
           bm_multiply_tape(product, stream, values, 1, false, out, err);
}

static bool activate(void *context, int64_t first, const bm_view *views, bm_error *err) {
    (void)first;
    const mixture *m = context;
    return bm_device_apply(
        &m->space->device,
        (bm_row_op){BM_ROWS_GLU, views[0], views[0], views[!m->step->glu.squared], .glu = m->step->glu}, err);
}

typedef struct {
    const mixture *mixture;
    int stream;
    const bm_tape *sum;
} scattering;

/* Filler rows add nothing. */
static bool scatter(void *context, int64_t first, const bm_view *views, bm_error *err) {
    const scattering *work = context;
    const mixture *m = work->mixture;
    int64_t count = bm_min(views[0].rows, m->routed[work->stream] - first);
    return count <= 0 || bm_tape_add_rows(work->sum, m->row_tokens[work->stream] + first, m->step->gain,
                                          m->row_shares[work->stream] + first, bm_view_rows(views[0], 0, count), err);
}

static bool project_down(void *context, const bm_product *product, int stream, const float *values, bm_error *err) {
    mixture *m = context;
    const bm_hook *hook = &m->pass->hook;
    bool ok = project(m->x, product, stream, values, err) &&
              (stream || !hook->expert_output || hook->expert_output(hook->context, product, m->x, err)) &&
              bm_sweep_run(&(bm_sweep){{&m->x[stream]}, .on_device = true}, scatter,
                           &(scattering){m, stream, &product->sums[stream]}, err);
    bm_tape_close(&m->x[stream]);
    return ok;
}

static void close_streams(bm_tape *tapes) {
    for (int s = 0; s < BM_MAX_STREAMS; s++)
        bm_tape_close(&tapes[s]);
}

/* Fills `m->x`, `m->gate` and `m->up` for the `rows` of each stream that are listed. An expert with no gate leaves
 * out the last. */
static bool project_inputs(mixture *m, const bm_linear *linears, const int64_t *rows, bm_product *product,
                           bm_error *err) {
    bool ok = true;
    for (int s = 0; ok && s < m->pass->streams; s++)
        ok = bm_tape_gather_on_device(&m->x[s], &product->layer_in[s], m->row_tokens[s], rows[s], err);
    ok = ok && bm_each_stream(m->pass, &linears[BM_GATE], product, project, m->gate, err);
    product->same_inputs = true;
    return ok && (m->step->glu.squared || bm_each_stream(m->pass, &linears[BM_UP], product, project, m->up, err));
}

static bool run_expert(mixture *m, const bm_step_tapes *tapes, int32_t expert, bm_error *err) {
    bm_pass *pass = m->pass;
    int64_t rows[BM_MAX_STREAMS] = {0}, all = 0;
    for (int s = 0; s < pass->streams; s++)
        all += rows[s] = list_rows(m, s, expert);
    if (!all && !pass->hook.product)
        return true;
    const bm_linear *linears = bm_expert_linears(m->step, expert), *down = bm_expert_down(m->step, expert);
    bm_product product = {.in = m->x, .step = m->step, m->row_tokens, m->row_shares, m->routed, tapes->in[BM_IN_X]};
    bool ok = project_inputs(m, linears, rows, &product, err);
    close_streams(m->x);
    for (int s = 0; ok && s < pass->streams; s++)
        ok = bm_sweep_run(
            &(bm_sweep){{&m->gate[s], m->step->glu.squared ? NULL : &m->up[s]}, .updates = 1, .on_device = true},
            activate, m, err);
    close_streams(m->up);
    product.in = m->gate;
    product.same_inputs = false;
    product.sums = tapes->out;
    ok = ok && bm_pass_coarsen_inputs(pass, down->matrix, m->gate, err) &&
         bm_each_stream(pass, down, &product, project_down, m, err);
    close_streams(m->gate);
    return ok;
}

bool bm_run_experts(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, bm_error *err) {
    mixture m = {pass, step, pass->loader->space, pass->sequences * pass->length,
                 .chosen = step->in[BM_IN_CHOICES].width};
    bool ok = bm_open_sums(pass, step, tapes, true, err);
    for (int s = 0; ok && s < pass->streams; s++)
        ok = read_routing(&m, tapes, s, err) && bm_tape_send_to_device(&tapes->out[s], err) &&
             bm_tape_send_to_device(&tapes->in[BM_IN_X][s], err);
    for (int32_t expert = 0; ok && expert < step->experts; expert++)
        ok = run_expert(&m, tapes, expert, err);
    for (int s = 0; s < pass->streams; s++) {
        ok = ok && bm_tape_bring_to_host(&tapes->out[s], err);
        bm_give(m.space, m.routings[s].choices);
    }
    return ok;
}

/* ---- Backward. An expert's gradients are found for a share of 1, and scaled as they are added to the layer's. ---- */

int64_t bm_experts_backward_floats(const bm_pass *pass, const bm_step *step, int threads) {
    int64_t tokens = pass->sequences * pass->length, inner = step->linears->matrix->rows;
    return bm_experts_floats(pass, step, threads) + bm_sweep_floats(tokens, 4 * inner + step->out.width, 0) +
           tokens * (step->in[BM_IN_CHOICES].width + 2);
}

typedef struct {
    mixture m;
    float *of_shares;               /* [tokens][chosen], the host's */
    float *pulls;                   /* [rows], the device's: the expert's output times its gradient */
    const float *bias;              /* of the down projection, on the device; or NULL */
    bm_tape of_out, of_gate, of_up; /* of the current expert's rows */
} unmixing;

/* `of_up` comes with the gradient of the down projection's input h. The pull is that times h, plus the bias's. The gate
 * is left holding h. */
static bool activate_backward(void *context, int64_t first, const bm_view *views, bm_error *err) {
    const unmixing *u = context;
    const bm_view gate = views[0], up = views[!u->m.step->glu.squared], of_gate = views[2], of_up = views[3],
                  of_out = views[4];
    const bm_view pulls = bm_view_of(u->pulls + first, gate.rows, 1);
    const bm_glu glu = u->m.step->glu;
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
        ok = bm_device_apply(&u->m.space->device, ops[i], err);
    return ok;
}

/* From the gradient of the layer's sum to those of the expert's gate and up projections, and its pulls. */
static bool down_backward(unmixing *u, const bm_linear *down, const bm_tape *of_sum, int64_t rows, bm_error *err) {
    mixture *m = &u->m;
    float *bias = NULL;
    bm_upload copy = {0};
    bool ok = bm_tape_gather_on_device(&u->of_out, of_sum, m->row_tokens[0], rows, err) &&
              bm_tape_open_on_device(&u->of_gate, m->space, rows, down->matrix->cols, err) &&
              bm_tape_open_on_device(&u->of_up, m->space, rows, down->matrix->cols, err) &&
              bm_multiply_backward(m->pass->loader, down->matrix, 1, &u->of_out, false, &u->of_up, err) &&
              bm_load(m->pass->loader, down->bias, &bias, err) &&
              bm_upload_open(&copy, &m->space->device, bias, down->matrix->rows, sizeof *bias, err);
    u->bias = copy.address;
    bm_sweep sweep = {{m->gate, m->up, &u->of_gate, &u->of_up, bias ? &u->of_out : NULL},
                      .writes = 1 << 2,
                      .updates = 1 | 1 << 3,
                      .on_device = true};
    ok = ok && bm_sweep_run(&sweep, activate_backward, u, err);
    bm_upload_close(&copy, &m->space->device);
    bm_unload(m->pass->loader, down->bias, bias);
    return ok;
}

static bool shares_backward(unmixing *u, int32_t expert, bm_error *err) {
    const mixture *m = &u->m;
    float *pulls = u->of_shares + m->tokens * m->chosen;
    if (!bm_device_download(&m->space->device, pulls, u->pulls, m->routed[0] * (int64_t)sizeof *pulls, err))
        return false;
    for (int64_t row = 0; row < m->routed[0]; row++)
        for (int64_t first = m->row_tokens[0][row] * m->chosen, i = first; i < first + m->chosen; i++)
            if (m->routings->choices[i] == (float)expert)
                u->of_shares[i] += m->step->gain * pulls[row];
    return true;
}

static bool show_gradient(const mixture *m, const bm_linear *linear, const bm_tape *x, const bm_tape *of_y,
                          bm_error *err) {
    return bm_show_gradient(
        m->pass, (bm_gradient){m->step, linear->matrix, of_y, m->row_tokens[0], m->row_shares[0], m->routed[0], x},
        err);
}

/* One projection's share of the gradient of the expert's inputs, which takes the place of `of_out`. */
static bool project_backward(unmixing *u, const bm_linear *linear, const bm_tape *of_y, bool adding, bm_error *err) {
    const mixture *m = &u->m;
    return show_gradient(m, linear, m->x, of_y, err) &&
           bm_multiply_backward(m->pass->loader, linear->matrix, 1, of_y, adding, &u->of_out, err);
}

static bool expert_backward(unmixing *u, const bm_step_tapes *tapes, const bm_step_tapes *of, int32_t expert,
                            bm_error *err) {
    mixture *m = &u->m;
    const int64_t rows = list_rows(m, 0, expert);
    if (!rows)
        return true;
    const bm_linear *linears = bm_expert_linears(m->step, expert), *down = bm_expert_down(m->step, expert);
    bm_product product = {.in = m->x, .step = m->step, m->row_tokens, m->row_shares, m->routed, tapes->in[BM_IN_X]};
    bool ok = project_inputs(m, linears, &rows, &product, err) && down_backward(u, down, of->out, rows, err) &&
              show_gradient(m, down, m->gate, &u->of_out, err);
    close_streams(m->gate);
    close_streams(m->up);
    ok = ok && shares_backward(u, expert, err) && project_backward(u, &linears[BM_GATE], &u->of_gate, false, err) &&
         (m->step->glu.squared || project_backward(u, &linears[BM_UP], &u->of_up, true, err)) &&
         bm_sweep_run(&(bm_sweep){{&u->of_out}, .on_device = true}, scatter, &(scattering){m, 0, of->in[BM_IN_X]}, err);
    close_streams(m->x);
    bm_tape_close(&u->of_out);
    bm_tape_close(&u->of_gate);
    bm_tape_close(&u->of_up);
    return ok;
}

bool bm_experts_backward(bm_pass *pass, const bm_step *step, const bm_step_tapes *tapes, const bm_step_tapes *of,
                         bm_error *err) {
    unmixing u = {.m = {pass, step, pass->loader->space, pass->sequences * pass->length,
                        .chosen = step->in[BM_IN_CHOICES].width}};
    mixture *m = &u.m;
    bm_tape *moved[] = {tapes->in[BM_IN_X], of->in[BM_IN_X], of->out};
    bool ok = read_routing(m, tapes, 0, err) && (u.of_shares = bm_take(m->space, m->tokens * (m->chosen + 1), err)) &&
              (u.pulls = bm_take_on_device(m->space, m->tokens, err)) &&
              bm_open_gradient(pass, step->in[BM_IN_X], of->in[BM_IN_X], err) &&
              bm_open_gradient(pass, step->in[BM_IN_SHARES], of->in[BM_IN_SHARES], err) &&
              bm_tape_read(of->in[BM_IN_SHARES], 0, m->tokens, u.of_shares, err);
    for (size_t i = 0; ok && i < BM_COUNT(moved); i++)
        ok = bm_tape_send_to_device(moved[i], err);
    ok = ok && bm_show_gradient(pass, (bm_gradient){step, .rows = of->out, .in = tapes->in[BM_IN_X]}, err);
    for (int32_t expert = 0; ok && expert < step->experts; expert++)
        ok = expert_backward(&u, tapes, of, expert, err);
    for (size_t i = 0; ok && i < BM_COUNT(moved); i++)
        ok = bm_tape_bring_to_host(moved[i], err);
    ok = ok && bm_tape_write(of->in[BM_IN_SHARES], 0, m->tokens, u.of_shares, err);
    bm_give_on_device(m->space, u.pulls);
    bm_give(m->space, u.of_shares);
    bm_give(m->space, m->routings->choices);
    return ok;
}
