/* The operations of linear attention, which carry a state of fixed size along a sequence. */
#include "engine/ops/ops.h"

#include <math.h>

/* ---- A short causal convolution on each channel, then SiLU ---- */

enum { CHANNELS = 256 }; /* in one part */

static void convolve(const bm_op_args *span) {
    int64_t taps = *(const int64_t *)span->settings;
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
        span->kernels->gate(out, out, out, count);
    }
}

static bm_op_needs convolution_needs(const bm_step *step) {
    int64_t floats = *(const int64_t *)step->settings * CHANNELS;
    return (bm_op_needs){.parts = bm_ceil_div(step->out.width, CHANNELS), .state = floats, .scratch = floats};
}

const bm_op BM_OP_CONVOLVE = {"convolve", .forward = convolve, .needs = convolution_needs};

bm_value bm_convolve(bm_builder *b, bm_value x, const char *name, int64_t taps) {
    bm_step step = {.op = &BM_OP_CONVOLVE, .in = {x}, .constants = {bm_constant(b, name, x.width * taps)}};
    return bm_emit(b, step, x.width, &taps, sizeof taps);
}

/* ---- The recurrence ---- */

enum { Q, K, V, FORGET, BETA };

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static void fill_decay(const bm_op_args *span, int64_t t, float *decay) {
    const bm_recurrence *r = span->settings;
    int64_t count = span->in[FORGET].cols / r->heads; /* one for the head, or one a channel */
    const float *forget = bm_view_at(span->in[FORGET], t, span->part * count);
    const float *bias = span->constants[1] + span->part * count;
    float rate = expf(span->constants[0][span->part]);
    for (int64_t i = 0; i < count; i++) {
        float x = forget[i] + bias[i];
        decay[i] =
            r->least_log_decay != 0 ? r->least_log_decay * sigmoid(rate * x) : -rate * (x > 20 ? x : log1pf(expf(x)));
    }
    span->kernels->exponentiate(decay, decay, 0, count);
    for (int64_t i = count; i < r->key_width; i++)
        decay[i] = decay[0];
}

static void to_length(const bm_kernels *kernels, float *to, const float *x, float length, int64_t count) {
    kernels->scale(to, x, length / sqrtf(kernels->dot(x, x, count) + 1e-6F), count);
}

static void recur(const bm_op_args *span) {
    const bm_recurrence *r = span->settings;
    int64_t keys = r->key_width, key_at = span->part / (r->heads / r->key_heads) * keys;
    int64_t value_at = span->part * r->value_width;
    float *q = span->scratch, *k = q + keys, *decay = k + keys, *spare = decay + keys;
    for (int64_t t = 0; t < span->out.rows; t++) {
        to_length(span->kernels, q, bm_view_at(span->in[Q], t, key_at), 1 / sqrtf((float)keys), keys);
        to_length(span->kernels, k, bm_view_at(span->in[K], t, key_at), 1, keys);
        fill_decay(span, t, decay);
        bm_delta_token token = {q, k, bm_view_at(span->in[V], t, value_at), decay,
                                sigmoid(*bm_view_at(span->in[BETA], t, span->part))};
        span->kernels->delta_rule(span->state, keys, r->value_width, token, spare, bm_view_at(span->out, t, value_at));
    }
}

static bm_op_needs recurrence_needs(const bm_step *step) {
    const bm_recurrence *r = step->settings;
    return (bm_op_needs){
        .parts = r->heads, .state = r->key_width * r->value_width, .scratch = 3 * r->key_width + r->value_width};
}

const bm_op BM_OP_DELTA_RULE = {"delta rule", .forward = recur, .needs = recurrence_needs};

bm_value bm_recur(bm_builder *b, const bm_recurrence *recurrence, const char *log_rate, const char *forget_bias) {
    const bm_recurrence *r = recurrence;
    bm_insist(b, r->heads % r->key_heads == 0, "%lld value heads cannot share %lld key heads", (long long)r->heads,
              (long long)r->key_heads);
    bm_step step = {.op = &BM_OP_DELTA_RULE, .in = {r->queries, r->keys, r->values, r->forget, r->beta}};
    step.constants[0] = bm_constant(b, log_rate, r->heads);
    step.constants[1] = bm_constant(b, forget_bias, r->forget.width);
    return bm_emit(b, step, r->values.width, r, sizeof *r);
}
