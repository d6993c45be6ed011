/* Linear attention by the gated delta rule: Gated DeltaNet (Yang et al., 2024), whose state decays by head, and Kimi
 * Delta Attention (Kimi Linear, 2025), whose state decays by channel. */
#include "engine/blocks/blocks.h"

#include <math.h>

/* ---- A short causal convolution on each channel, then SiLU ---- */

enum { CHANNELS = 256 }; /* in one part */

static void convolve(const bm_passage *span) {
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
        bm_gate(out, out, out, count);
    }
}

static bm_value convolved(bm_builder *b, bm_value x, const char *name, int64_t taps) {
    bm_step step = {.in = {x},
                    .compute = convolve,
                    .constants = {bm_constant(b, name, x.width * taps)},
                    .parts = bm_ceil_div(x.width, CHANNELS),
                    .state = taps * CHANNELS,
                    .scratch = taps * CHANNELS};
    return bm_emit(b, step, x.width, &taps, sizeof taps);
}

/* ---- The recurrence ---- */

enum { Q, K, V, FORGET, BETA };

typedef struct {
    bm_value in[5];
    int64_t heads, key_heads, key_width, value_width;
    float least_log_decay; /* 0 for no bound */
} recurrence;

static float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static void fill_decay(const bm_passage *span, int64_t t, float *decay) {
    const recurrence *r = span->settings;
    int64_t count = span->in[FORGET].cols / r->heads; /* one for the head, or one a channel */
    const float *forget = bm_view_at(span->in[FORGET], t, span->part * count);
    const float *bias = span->constants[1] + span->part * count;
    float rate = expf(span->constants[0][span->part]);
    for (int64_t i = 0; i < count; i++) {
        float x = forget[i] + bias[i];
        decay[i] =
            r->least_log_decay != 0 ? r->least_log_decay * sigmoid(rate * x) : -rate * (x > 20 ? x : log1pf(expf(x)));
    }
    bm_exponentiate(decay, decay, 0, count);
    for (int64_t i = count; i < r->key_width; i++)
        decay[i] = decay[0];
}

static void to_length(float *to, const float *x, float length, int64_t count) {
    bm_scale(to, x, length / sqrtf(bm_dot(x, x, count) + 1e-6F), count);
}

static void recur(const bm_passage *span) {
    const recurrence *r = span->settings;
    int64_t keys = r->key_width, key_at = span->part / (r->heads / r->key_heads) * keys;
    int64_t value_at = span->part * r->value_width;
    float *q = span->scratch, *k = q + keys, *decay = k + keys, *spare = decay + keys;
    for (int64_t t = 0; t < span->out.rows; t++) {
        to_length(q, bm_view_at(span->in[Q], t, key_at), 1 / sqrtf((float)keys), keys);
        to_length(k, bm_view_at(span->in[K], t, key_at), 1, keys);
        fill_decay(span, t, decay);
        bm_delta_token token = {q, k, bm_view_at(span->in[V], t, value_at), decay,
                                sigmoid(*bm_view_at(span->in[BETA], t, span->part))};
        bm_delta_rule(span->state, keys, r->value_width, token, spare, bm_view_at(span->out, t, value_at));
    }
}

/* The heads' outputs, normalised. The three names are of A_log, dt_bias and the norm. */
static bm_value delta_heads(bm_builder *b, const recurrence *r, const char *log_rate, const char *forget_bias,
                            const char *norm_name) {
    bm_insist(b, r->heads % r->key_heads == 0, "%lld value heads cannot share %lld key heads", (long long)r->heads,
              (long long)r->key_heads);
    bm_step step = {.compute = recur,
                    .parts = r->heads,
                    .state = r->key_width * r->value_width,
                    .scratch = 3 * r->key_width + r->value_width};
    memcpy(step.in, r->in, sizeof r->in);
    step.constants[0] = bm_constant(b, log_rate, r->heads);
    step.constants[1] = bm_constant(b, forget_bias, r->in[FORGET].width);
    bm_norm norm = bm_usual_norm(b, norm_name, r->value_width);
    norm.from_one = false;
    return bm_normalise(b, bm_emit(b, step, r->in[V].width, r, sizeof *r), norm);
}

/* ---- Gated DeltaNet ---- */

typedef struct {
    int64_t heads, key_heads, key_width, value_width, taps;
    const char *fused; /* all queries, all keys, all values */
    const char *gate, *beta, *forget, *convolution, *log_rate, *forget_bias, *head_norm, *output;
} delta_net;

static const bm_setting DELTA_NET_SETTINGS[] = {BM_SETTING(delta_net, heads, SIZE, .required = true),
                                                BM_SETTING(delta_net, key_heads, SIZE, .required = true),
                                                BM_SETTING(delta_net, key_width, SIZE, .required = true),
                                                BM_SETTING(delta_net, value_width, SIZE, .required = true),
                                                BM_SETTING(delta_net, taps, SIZE, .required = true),
                                                BM_SETTING(delta_net, fused, TEXT, .required = true),
                                                BM_SETTING(delta_net, gate, TEXT, .required = true),
                                                BM_SETTING(delta_net, beta, TEXT, .required = true),
                                                BM_SETTING(delta_net, forget, TEXT, .required = true),
                                                BM_SETTING(delta_net, convolution, TEXT, .required = true),
                                                BM_SETTING(delta_net, log_rate, TEXT, .required = true),
                                                BM_SETTING(delta_net, forget_bias, TEXT, .required = true),
                                                BM_SETTING(delta_net, head_norm, TEXT, .required = true),
                                                BM_SETTING(delta_net, output, TEXT, .required = true),
                                                {0}};

static bm_value build_delta_net(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const delta_net *s = settings;
    recurrence r = {
        .heads = s->heads, .key_heads = s->key_heads, .key_width = s->key_width, .value_width = s->value_width};
    int64_t keys = r.key_heads * r.key_width, values = r.heads * r.value_width;

    bm_value all = bm_project(b, x, s->fused, 2 * keys + values);
    bm_value gates = bm_project(b, x, s->gate, values);
    r.in[BETA] = bm_project(b, x, s->beta, r.heads);
    r.in[FORGET] = bm_project(b, x, s->forget, r.heads);
    all = convolved(b, all, s->convolution, s->taps);
    r.in[Q] = bm_slice(b, all, 0, keys);
    r.in[K] = bm_slice(b, all, keys, keys);
    r.in[V] = bm_slice(b, all, 2 * keys, values);
    bm_value heads = delta_heads(b, &r, s->log_rate, s->forget_bias, s->head_norm);
    return bm_project_onto(b, onto, bm_glu_of(b, gates, heads, (bm_glu){INFINITY, 1, 0}), s->output, false);
}

const bm_block BM_GATED_DELTA_NET = {"gated_delta_net", DELTA_NET_SETTINGS, sizeof(delta_net), build_delta_net};

/* ---- Kimi Delta Attention ---- */

typedef struct {
    int64_t heads, head_width, taps;
    double least_log_decay;
    const char *q, *k, *v, *q_convolution, *k_convolution, *v_convolution, *beta;
    const char *forget, *gate;
    const char *forget_up, *gate_up; /* with these, `forget` and `gate` lead to a rank of one head's width */
    const char *log_rate, *forget_bias, *head_norm, *output;
} kimi_delta;

static const bm_setting KIMI_DELTA_SETTINGS[] = {BM_SETTING(kimi_delta, heads, SIZE, .required = true),
                                                 BM_SETTING(kimi_delta, head_width, SIZE, .required = true),
                                                 BM_SETTING(kimi_delta, taps, SIZE, .required = true),
                                                 BM_SETTING(kimi_delta, least_log_decay, REAL),
                                                 BM_SETTING(kimi_delta, q, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, k, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, v, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, q_convolution, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, k_convolution, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, v_convolution, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, beta, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, forget, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, gate, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, forget_up, TEXT),
                                                 BM_SETTING(kimi_delta, gate_up, TEXT),
                                                 BM_SETTING(kimi_delta, log_rate, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, forget_bias, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, head_norm, TEXT, .required = true),
                                                 BM_SETTING(kimi_delta, output, TEXT, .required = true),
                                                 {0}};

static bm_value build_kimi_delta(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const kimi_delta *s = settings;
    recurrence r = {.heads = s->heads, .key_heads = s->heads, .key_width = s->head_width, .value_width = s->head_width};
    r.least_log_decay = (float)s->least_log_decay;
    int64_t width = s->heads * s->head_width;

    r.in[Q] = convolved(b, bm_project(b, x, s->q, width), s->q_convolution, s->taps);
    r.in[K] = convolved(b, bm_project(b, x, s->k, width), s->k_convolution, s->taps);
    r.in[V] = convolved(b, bm_project(b, x, s->v, width), s->v_convolution, s->taps);
    r.in[BETA] = bm_project(b, x, s->beta, r.heads);
    bm_value forget = bm_project(b, x, s->forget, s->forget_up ? s->head_width : width);
    bm_value gates = bm_project(b, x, s->gate, s->gate_up ? s->head_width : width);
    r.in[FORGET] = s->forget_up ? bm_project(b, forget, s->forget_up, width) : forget;
    bm_value heads = delta_heads(b, &r, s->log_rate, s->forget_bias, s->head_norm);
    heads = bm_gated(b, heads, s->gate_up ? bm_project(b, gates, s->gate_up, width) : gates);
    return bm_project_onto(b, onto, heads, s->output, false);
}

const bm_block BM_KIMI_DELTA_ATTENTION = {"kimi_delta_attention", KIMI_DELTA_SETTINGS, sizeof(kimi_delta),
                                          build_kimi_delta};
