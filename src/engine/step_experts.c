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
    return bm_device_apply(&m->space->device,
                           (bm_row_op){BM_ROWS_GLU, views[0], views[0], views[1], .glu = m->step->glu}, err);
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
    bool ok = project(m->x, product, stream, values, err) &&
              bm_sweep_run(&(bm_sweep){{&m->x[stream]}, .on_device = true}, scatter,
                           &(scattering){m, stream, &product->sums[stream]}, err);
    bm_tape_close(&m->x[stream]);
    return ok;
}

static void close_streams(bm_tape *tapes) {
    for (int s = 0; s < BM_MAX_STREAMS; s++)
        bm_tape_close(&tapes[s]);
}

static bool run_expert(mixture *m, const bm_step_tapes *tapes, int32_t expert, bm_error *err) {
    bm_pass *pass = m->pass;
    int64_t rows[BM_MAX_STREAMS] = {0}, all = 0;
    for (int s = 0; s < pass->streams; s++)
        all += rows[s] = list_rows(m, s, expert);
    if (!all && !pass->hook.product)
        return true;
    const bm_linear *linears = m->step->linears + expert * BM_PROJECTION_COUNT;
    bm_product product = {.in = m->x, .step = m->step, m->row_tokens, m->row_shares, m->routed, tapes->in[BM_IN_X]};
    bool ok = true;
    for (int s = 0; ok && s < pass->streams; s++)
        ok = bm_tape_gather_on_device(&m->x[s], &product.layer_in[s], m->row_tokens[s], rows[s], err);
    ok = ok && bm_each_stream(pass, &linears[BM_GATE], &product, project, m->gate, err);
    product.same_inputs = true;
    ok = ok && bm_each_stream(pass, &linears[BM_UP], &product, project, m->up, err);
    close_streams(m->x);

    for (int s = 0; ok && s < pass->streams; s++)
        ok = bm_sweep_run(&(bm_sweep){{&m->gate[s], &m->up[s]}, .updates = 1, .on_device = true}, activate, m, err);
    close_streams(m->up);
    product.in = m->gate;
    product.same_inputs = false;
    product.sums = tapes->out;
    ok = ok && bm_pass_coarsen_inputs(pass, linears[BM_DOWN].matrix, m->gate, err) &&
         bm_each_stream(pass, &linears[BM_DOWN], &product, project_down, m, err);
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
