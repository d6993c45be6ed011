/* The operations of linear attention, which carry a state of fixed size along a sequence. */
#include "engine/ops/ops.h"

#include <math.h>

/* ---- A short causal convolution on each channel, then SiLU ---- */

enum { CHANNELS = 256 }; /* in one part */

static void convolve(const bm_op_args *span) {
    const bm_convolution *how = span->settings;
    int64_t taps = how->taps;
    int64_t first = span->part * CHANNELS, count = bm_min(CHANNELS, span->out.cols - first);
    float *recent = span->state, *weights = span->scratch; /* both [taps][CHANNELS]; `recent` is a ring */
    for (int64_t c = 0; c < count; c++)
        for (int64_t tap = 0; tap < taps; tap++)
            weights[tap * CHANNELS + c] = span->constants[0][(first + c) * taps + tap];
    for (int64_t t = 0; t < span->out.rows; t++) {
        int64_t position = span->start + t;
        float *out = bm_view_at(span->out, t, first);
        memcpy(recent + position % taps * CHANNELS, bm_view_at(span->in[0], t, first), (size_t)count * sizeof(float));
        memset(out, 0, (size_t)count * sizeof(float));
        for (int64_t tap = 0; tap < taps; tap++) {
            const float *x = recent + (position + 1 + tap) % taps * CHANNELS;
            for (int64_t c = 0; c < count; c++)
                out[c] += weights[tap * CHANNELS + c] * x[c];
        }
        if (how->bias)
            span->kernels->accumulate(out, span->constants[1] + first, 1, count);
        if (!how->plain)
            span->kernels->gate(out, out, out, count);
    }
}

static bm_op_needs convolution_needs(const bm_step *step) {
    const bm_convolution *how = step->settings;
    int64_t floats = how->taps * CHANNELS;
    int64_t parts = bm_ceil_div(step->out.width, CHANNELS);
    return (bm_op_needs){.parts = parts, .state = floats, .scratch = floats, .separate_runs = parts};
}

/* The last tap meets the token itself. */
static void convolve_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const bm_convolution *how = span->settings;
    int64_t taps = how->taps, end = bm_min((span->part + 1) * CHANNELS, of_output.cols);
    for (int64_t t = 0; t < of_output.rows; t++)
        for (int64_t c = span->part * CHANNELS; c < end; c++) {
            const float *own = span->constants[0] + (c + 1) * taps - 1;
            int64_t reach = bm_min(taps, t + 1);
            float sum = how->bias ? span->constants[1][c] : 0;
            for (int64_t back = 0; back < reach; back++)
                sum += own[-back] * *bm_view_at(span->in[0], t - back, c);
            float of_sum = *bm_view_at(of_output, t, c) * (how->plain ? 1 : bm_glu_gate_slope(sum, 1, BM_SWIGLU));
            for (int64_t back = 0; back < reach; back++)
                *bm_view_at(of_inputs[0], t - back, c) += own[-back] * of_sum;
        }
}

const bm_op BM_OP_CONVOLVE = {"convolve", .forward = convolve, .needs = convolution_needs,
                              .backward = convolve_backward};

bm_value bm_convolve(bm_builder *b, bm_value x, const char *name, bm_convolution convolution) {
    bm_step step = {.op = &BM_OP_CONVOLVE, .in = {x}, .constants = {bm_constant(b, name, x.width * convolution.taps)}};
    step.constants[1] = convolution.bias ? bm_constant(b, bm_suffixed(name, ".bias").text, x.width) : NULL;
    bm_hold(b, (bm_cache_part){BM_CACHE_INPUTS, .size = {x.width, convolution.taps - 1}});
    return bm_emit(b, step, x.width, &convolution, sizeof convolution);
}

/* ---- The recurrence ---- */

enum { Q, K, V, FORGET, BETA };

static void fill_decay(const bm_op_args *span, int64_t t, float *decay) {
    const bm_recurrence *r = span->settings;
    int64_t count = span->in[FORGET].cols / r->heads; /* one for the head, or one a channel */
    const float *forget = bm_view_at(span->in[FORGET], t, span->part * count);
    const float *bias = span->constants[1] + span->part * count;
    float rate = expf(span->constants[0][span->part]);
    for (int64_t i = 0; i < count; i++) {
        float x = forget[i] + bias[i];
        decay[i] = r->least_log_decay != 0 ? r->least_log_decay * bm_sigmoid(rate * x)
                                           : -rate * (x > 20 ? x : log1pf(expf(x)));
    }
    span->kernels->exponentiate(decay, decay, 0, count);
    for (int64_t i = count; i < r->key_width; i++)
        decay[i] = decay[0];
}

static void to_length(const bm_kernels *kernels, float *to, const float *x, float length, int64_t count) {
    kernels->scale(to, x, length / sqrtf(kernels->dot(x, x, count) + 1e-6F), count);
}

/* Where the head's queries and keys start in their rows, and its values. */
static int64_t key_column(const bm_op_args *span) {
    const bm_recurrence *r = span->settings;
    return span->part / (r->heads / r->key_heads) * r->key_width;
}

static int64_t value_column(const bm_op_args *span) {
    const bm_recurrence *r = span->settings;
    return span->part * r->value_width;
}

/* Takes `state` over token `t`, and gives that token as the rule saw it. The scratch holds its q, k and decay, and then
 * what its write was to mend: v - Sᵀk, for the decayed state S. */
static bm_delta_token advance(const bm_op_args *span, int64_t t, float *state, float *out) {
    const bm_recurrence *r = span->settings;
    int64_t keys = r->key_width;
    float *q = span->scratch, *k = q + keys, *decay = k + keys;
    to_length(span->kernels, q, bm_view_at(span->in[Q], t, key_column(span)), 1 / sqrtf((float)keys), keys);
    to_length(span->kernels, k, bm_view_at(span->in[K], t, key_column(span)), 1, keys);
    fill_decay(span, t, decay);
    bm_delta_token token = {q, k, bm_view_at(span->in[V], t, value_column(span)), decay,
                            bm_sigmoid(*bm_view_at(span->in[BETA], t, span->part))};
    span->kernels->delta_rule(state, keys, r->value_width, token, decay + keys, out);
    return token;
}

static void recur(const bm_op_args *span) {
    for (int64_t t = 0; t < span->out.rows; t++)
        advance(span, t, span->state, bm_view_at(span->out, t, value_column(span)));
}

/* ---- Its backward pass. The state is kept at the start of every leg of tokens, and found again within the leg. ----
 */

enum { LEG = 16 };

/* Parts of the scratch, after the forward pass's. States are [key_width][value_width]. */
typedef struct {
    float *of_q, *of_k, *of_log_decay; /* [key_width] */
    float *of_miss, *out;              /* [value_width]; the miss is v - Sᵀk */
    float *of_state, *state;
    float *within, *starts; /* the state before each token of a leg, and before each leg */
} unwinding;

static void to_length_backward(const bm_kernels *kernels, const float *x, float length, float *gradient, float *of_x,
                               int64_t count) {
    float square = kernels->dot(x, x, count) + 1e-6F;
    kernels->accumulate(gradient, x, -kernels->dot(x, gradient, count) / square, count);
    kernels->accumulate(of_x, gradient, length / sqrtf(square), count);
}

static void decay_backward(const bm_op_args *span, int64_t t, const float *of_log_decay, bm_view of_forget) {
    const bm_recurrence *r = span->settings;
    int64_t count = of_forget.cols / r->heads;
    float rate = expf(span->constants[0][span->part]);
    for (int64_t i = 0; i < r->key_width; i++) {
        int64_t at = span->part * count + i % count;
        float x = *bm_view_at(span->in[FORGET], t, at) + span->constants[1][at];
        float slope = r->least_log_decay != 0 ? r->least_log_decay * bm_sigmoid(rate * x) * bm_sigmoid(-rate * x)
                                              : -bm_sigmoid(x);
        *bm_view_at(of_forget, t, at) += of_log_decay[i] * rate * slope;
    }
}

/* Takes `u->of_state` from after token `t` to before it. */
static void unwind(const bm_op_args *span, const unwinding *u, int64_t t, bm_view of_output,
                   const bm_view of_inputs[BM_STEP_INPUTS]) {
    const bm_recurrence *r = span->settings;
    const bm_kernels *kernels = span->kernels;
    const int64_t keys = r->key_width, values = r->value_width, key_at = key_column(span);
    const float *before = u->within + t % LEG * keys * values, *miss = span->scratch + 3 * keys;
    const float *of_out = bm_view_at(of_output, t, value_column(span));
    memcpy(u->state, before, (size_t)(keys * values) * sizeof(float));
    const bm_delta_token token = advance(span, t, u->state, u->out);

    memset(u->of_miss, 0, (size_t)values * sizeof(float));
    for (int64_t i = 0; i < keys; i++) {
        float *of_row = u->of_state + i * values;
        u->of_q[i] = kernels->dot(u->state + i * values, of_out, values);
        kernels->accumulate(of_row, of_out, token.q[i], values);
        kernels->accumulate(u->of_miss, of_row, token.beta * token.k[i], values);
    }
    for (int64_t i = 0; i < keys; i++) {
        float *of_row = u->of_state + i * values;
        u->of_k[i] = token.beta * kernels->dot(of_row, miss, values) -
                     token.decay[i] * kernels->dot(before + i * values, u->of_miss, values);
        kernels->accumulate(of_row, u->of_miss, -token.k[i], values);
        kernels->scale(of_row, of_row, token.decay[i], values);
        u->of_log_decay[i] = kernels->dot(of_row, before + i * values, values);
    }
    kernels->accumulate(bm_view_at(of_inputs[V], t, value_column(span)), u->of_miss, 1, values);
    *bm_view_at(of_inputs[BETA], t, span->part) += (1 - token.beta) * kernels->dot(u->of_miss, miss, values);
    to_length_backward(kernels, bm_view_at(span->in[Q], t, key_at), 1 / sqrtf((float)keys), u->of_q,
                       bm_view_at(of_inputs[Q], t, key_at), keys);
    to_length_backward(kernels, bm_view_at(span->in[K], t, key_at), 1, u->of_k, bm_view_at(of_inputs[K], t, key_at),
                       keys);
    decay_backward(span, t, u->of_log_decay, of_inputs[FORGET]);
}

static void recur_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const bm_recurrence *r = span->settings;
    const int64_t keys = r->key_width, values = r->value_width, size = keys * values;
    const size_t bytes = (size_t)size * sizeof(float);
    float *own = span->scratch + 3 * keys + values, *states = own + 3 * keys + 2 * values;
    const unwinding u = {own,    own + keys,    own + 2 * keys,    own + 3 * keys,           own + 3 * keys + values,
                         states, states + size, states + 2 * size, states + (2 + LEG) * size};
    memset(u.of_state, 0, bytes);
    memset(u.state, 0, bytes);
    for (int64_t t = 0; t < of_output.rows; t++) {
        if (t % LEG == 0)
            memcpy(u.starts + t / LEG * size, u.state, bytes);
        advance(span, t, u.state, u.out);
    }
    for (int64_t first = bm_round_down(of_output.rows - 1, LEG); first >= 0; first -= LEG) {
        const int64_t end = bm_min(first + LEG, of_output.rows);
        memcpy(u.state, u.starts + first / LEG * size, bytes);
        for (int64_t t = first; t < end; t++) {
            memcpy(u.within + t % LEG * size, u.state, bytes);
            advance(span, t, u.state, u.out);
        }
        for (int64_t t = end - 1; t >= first; t--)
            unwind(span, &u, t, of_output, of_inputs);
    }
}

static bm_op_needs recurrence_needs(const bm_step *step) {
    const bm_recurrence *r = step->settings;
    const int64_t state = r->key_width * r->value_width, vectors = 3 * r->key_width + r->value_width;
    return (bm_op_needs){.parts = r->heads,
                         .state = state,
                         .scratch = vectors,
                         .separate_runs = r->key_heads,
                         .backward_scratch = vectors + r->value_width + (3 + LEG) * state,
                         .backward_scratch_per_position = bm_ceil_div(state, LEG)};
}

const bm_op BM_OP_DELTA_RULE = {"delta rule", .forward = recur, .backward = recur_backward, .needs = recurrence_needs};

bm_value bm_recur(bm_builder *b, const bm_recurrence *recurrence, const char *log_rate, const char *forget_bias) {
    const bm_recurrence *r = recurrence;
    bm_insist(b, r->heads % r->key_heads == 0, "%lld value heads cannot share %lld key heads", (long long)r->heads,
              (long long)r->key_heads);
    bm_step step = {.op = &BM_OP_DELTA_RULE, .in = {r->queries, r->keys, r->values, r->forget, r->beta}};
    step.constants[0] = bm_constant(b, log_rate, r->heads);
    step.constants[1] = bm_constant(b, forget_bias, r->forget.width);
    bm_hold(b, (bm_cache_part){BM_CACHE_STATE, .size = {r->heads, r->key_width * r->value_width}});
    return bm_emit(b, step, r->values.width, r, sizeof *r);
}
