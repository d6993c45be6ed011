/* Mamba-1's selective scan (Gu and Dao, 2023), for a run of channels of one sequence. With the step d = softplus(dt),
 *     s = exp(-d exp(A_log)) s + d x B,    y = s · C + D x,
 * where a channel's state s and its A_log are [state_width], and all channels share B and C. */
#include "engine/ops/ops.h"

enum { VALUES, KEYS, QUERIES, STEPS };
enum { LOG_RATE, SKIP };
enum { RUN = 64 }; /* channels in a part */

static int64_t run_of(const bm_op_args *span) {
    return bm_min(RUN, span->out.cols - span->part * RUN);
}

/* Fills the start of the scratch with exp(A_log) of the part's channels. */
static const float *find_rates(const bm_op_args *span) {
    const int64_t width = span->in[KEYS].cols;
    for (int64_t i = 0; i < run_of(span) * width; i++)
        span->scratch[i] = expf(span->constants[LOG_RATE][span->part * RUN * width + i]);
    return span->scratch;
}

/* One token of one channel. `before` and `after` may be the same. */
static void advance(const bm_op_args *span, int64_t t, int64_t channel, const float *rates, const float *before,
                    float *after) {
    const float size = bm_softplus(*bm_view_at(span->in[STEPS], t, channel));
    const float write = size * *bm_view_at(span->in[VALUES], t, channel), *key = bm_view_at(span->in[KEYS], t, 0);
    for (int64_t i = 0; i < span->in[KEYS].cols; i++)
        after[i] = bm_exponential(-size * rates[i]) * before[i] + write * key[i];
}

static void scan(const bm_op_args *span) {
    const int64_t width = span->in[KEYS].cols;
    const float *rates = find_rates(span);
    for (int64_t t = 0; t < span->out.rows; t++)
        for (int64_t c = 0, channel = span->part * RUN; c < run_of(span); c++, channel++) {
            float *state = span->state + c * width;
            advance(span, t, channel, rates + c * width, state, state);
            *bm_view_at(span->out, t, channel) =
                span->kernels->dot(state, bm_view_at(span->in[QUERIES], t, 0), width) +
                span->constants[SKIP][channel] * *bm_view_at(span->in[VALUES], t, channel);
        }
}

/* One channel, whose states at every position are found again and kept. */
static void channel_backward(const bm_op_args *span, int64_t channel, const float *rates, bm_view of_output,
                             const bm_view of_inputs[BM_STEP_INPUTS]) {
    const int64_t width = span->in[KEYS].cols;
    float *of_state = span->scratch + RUN * width, *states = of_state + width; /* [1 + tokens][width] */
    memset(of_state, 0, 2 * (size_t)width * sizeof(float));
    for (int64_t t = 0; t < of_output.rows; t++)
        advance(span, t, channel, rates, states + t * width, states + (t + 1) * width);
    for (int64_t t = of_output.rows - 1; t >= 0; t--) {
        const float step = *bm_view_at(span->in[STEPS], t, channel), size = bm_softplus(step);
        const float x = *bm_view_at(span->in[VALUES], t, channel), of_y = *bm_view_at(of_output, t, channel);
        const float *key = bm_view_at(span->in[KEYS], t, 0), *query = bm_view_at(span->in[QUERIES], t, 0);
        const float *before = states + t * width, *after = before + width;
        float *of_key = bm_view_at(of_inputs[KEYS], t, 0), *of_query = bm_view_at(of_inputs[QUERIES], t, 0);
        float of_write = 0, of_size = 0;
        for (int64_t i = 0; i < width; i++) {
            const float pull = of_state[i] + of_y * query[i];
            of_query[i] += of_y * after[i];
            of_key[i] += pull * size * x;
            of_write += pull * key[i];
            of_state[i] = pull * bm_exponential(-size * rates[i]);
            of_size -= of_state[i] * before[i] * rates[i];
        }
        *bm_view_at(of_inputs[VALUES], t, channel) += size * of_write + span->constants[SKIP][channel] * of_y;
        *bm_view_at(of_inputs[STEPS], t, channel) += bm_sigmoid(step) * (of_size + x * of_write);
    }
}

static void scan_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const float *rates = find_rates(span);
    for (int64_t c = 0; c < run_of(span); c++)
        channel_backward(span, span->part * RUN + c, rates + c * span->in[KEYS].cols, of_output, of_inputs);
}

static bm_op_needs scan_needs(const bm_step *step) {
    const int64_t width = step->in[KEYS].width;
    return (bm_op_needs){.parts = bm_ceil_div(step->out.width, RUN),
                         .state = RUN * width,
                         .scratch = RUN * width,
                         .backward_scratch = 2 * width,
                         .backward_scratch_per_position = width};
}

const bm_op BM_OP_CHANNEL_SCAN = {"channel scan", .forward = scan, .backward = scan_backward, .needs = scan_needs};

bm_value bm_channel_scan(bm_builder *b, const bm_state_space *model, const char *log_rate, const char *skip) {
    const bm_state_space *m = model;
    bm_step step = {.op = &BM_OP_CHANNEL_SCAN, .in = {m->values, m->keys, m->queries, m->steps}};
    step.constants[LOG_RATE] = bm_constant(b, log_rate, m->heads * m->state_width);
    step.constants[SKIP] = bm_constant(b, skip, m->heads);
    bm_hold(b, (bm_cache_part){BM_CACHE_STATE, .size = {m->heads, m->state_width}});
    return bm_emit(b, step, m->values.width, NULL, 0);
}
