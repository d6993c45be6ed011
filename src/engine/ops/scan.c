/* Mamba-2's selective scan (Dao and Gu, 2024), for one head of one sequence. With the step d = softplus(dt + dt_bias),
 *     S = exp(-d exp(A_log)) S + d x Bᵀ,    y = S C + D x,
 * where the state S is [head_width][state_width]. */
#include "engine/ops/ops.h"

enum { VALUES, KEYS, QUERIES, STEPS };
enum { LOG_RATE, STEP_BIAS, SKIP };

/* One head's share of a token's inputs, or of their gradients. */
typedef struct {
    float *x, *key, *query, *step;
} token;

static token token_at(const bm_op_args *span, const bm_view in[BM_STEP_INPUTS], int64_t t) {
    const bm_state_space *m = span->settings;
    int64_t group = span->part / (m->heads / m->groups) * m->state_width;
    return (token){bm_view_at(in[VALUES], t, span->part * m->head_width), bm_view_at(in[KEYS], t, group),
                   bm_view_at(in[QUERIES], t, group), bm_view_at(in[STEPS], t, span->part)};
}

typedef struct {
    float size, slope; /* d, and its derivative by dt */
    float rate, decay;
} time_step;

static time_step step_at(const bm_op_args *span, token own) {
    const bm_state_space *m = span->settings;
    float x = *own.step + span->constants[STEP_BIAS][span->part], soft = bm_softplus(x);
    float size = soft < m->least_step ? m->least_step : soft, rate = expf(span->constants[LOG_RATE][span->part]);
    return (time_step){size, soft < m->least_step ? 0 : bm_sigmoid(x), rate, bm_exponential(-rate * size)};
}

static void advance(const bm_op_args *span, token own, float *state) {
    const bm_state_space *m = span->settings;
    const time_step step = step_at(span, own);
    span->kernels->scale(state, state, step.decay, m->head_width * m->state_width);
    for (int64_t i = 0; i < m->head_width; i++)
        span->kernels->accumulate(state + i * m->state_width, own.key, step.size * own.x[i], m->state_width);
}

static void scan(const bm_op_args *span) {
    const bm_state_space *m = span->settings;
    for (int64_t t = 0; t < span->out.rows; t++) {
        const token own = token_at(span, span->in, t);
        float *y = bm_view_at(span->out, t, span->part * m->head_width);
        advance(span, own, span->state);
        for (int64_t i = 0; i < m->head_width; i++)
            y[i] = span->kernels->dot(span->state + i * m->state_width, own.query, m->state_width) +
                   span->constants[SKIP][span->part] * own.x[i];
    }
}

/* ---- Backward, with no state kept. C's gradient needs only S, and those of x and B only the gradient of S. A token's
 * decay scales all that earlier tokens wrote and that it and later ones read. So the gradient of its logarithm is the
 * pull on all that is read from there on, less the pull on all that is written from there on. ---- */

static void queries_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const bm_state_space *m = span->settings;
    float *state = memset(span->scratch, 0, (size_t)(m->head_width * m->state_width) * sizeof(float));
    for (int64_t t = 0; t < of_output.rows; t++) {
        const float *of_y = bm_view_at(of_output, t, span->part * m->head_width);
        float *of_query = token_at(span, of_inputs, t).query;
        advance(span, token_at(span, span->in, t), state);
        for (int64_t i = 0; i < m->head_width; i++)
            span->kernels->accumulate(of_query, state + i * m->state_width, of_y[i], m->state_width);
    }
}

static void scan_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const bm_state_space *m = span->settings;
    const int64_t width = m->state_width, column = span->part * m->head_width;
    const float skip = span->constants[SKIP][span->part];
    queries_backward(span, of_output, of_inputs);
    float *of_state = memset(span->scratch, 0, (size_t)(m->head_width * width) * sizeof(float));
    double of_log_decay = 0;
    for (int64_t t = of_output.rows - 1; t >= 0; t--) {
        const token own = token_at(span, span->in, t), of = token_at(span, of_inputs, t);
        const time_step step = step_at(span, own);
        const float *y = bm_view_at(span->out, t, column), *of_y = bm_view_at(of_output, t, column);
        double of_write = 0; /* for a step of 1 */
        for (int64_t i = 0; i < m->head_width; i++) {
            float *of_row = of_state + i * width;
            span->kernels->accumulate(of_row, own.query, of_y[i], width);
            span->kernels->accumulate(of.key, of_row, step.size * own.x[i], width);
            float pull = span->kernels->dot(of_row, own.key, width);
            of.x[i] += step.size * pull + skip * of_y[i];
            of_write += (double)own.x[i] * pull;
            of_log_decay += (double)of_y[i] * (y[i] - skip * own.x[i]);
        }
        of_log_decay -= step.size * of_write;
        *of.step += step.slope * (float)(of_write - step.rate * of_log_decay);
        span->kernels->scale(of_state, of_state, step.decay, m->head_width * width);
    }
}

static bm_op_needs scan_needs(const bm_step *step) {
    const bm_state_space *m = step->settings;
    const int64_t state = m->head_width * m->state_width;
    return (bm_op_needs){.parts = m->heads, .state = state, .separate_runs = m->groups, .backward_scratch = state};
}

const bm_op BM_OP_SCAN = {"scan", .forward = scan, .backward = scan_backward, .needs = scan_needs};

bm_value bm_state_space_scan(bm_builder *b, const bm_state_space *model, const char *log_rate, const char *step_bias,
                             const char *skip) {
    const bm_state_space *m = model;
    bm_insist(b, m->heads % m->groups == 0, "%lld heads do not make %lld groups", (long long)m->heads,
              (long long)m->groups);
    bm_step step = {.op = &BM_OP_SCAN, .in = {m->values, m->keys, m->queries, m->steps}};
    step.constants[LOG_RATE] = bm_constant(b, log_rate, m->heads);
    step.constants[STEP_BIAS] = bm_constant(b, step_bias, m->heads);
    step.constants[SKIP] = bm_constant(b, skip, m->heads);
    bm_hold(b, (bm_cache_part){BM_CACHE_STATE, .size = {m->heads, m->head_width * m->state_width}});
    return bm_emit(b, step, m->values.width, m, sizeof *m);
}
