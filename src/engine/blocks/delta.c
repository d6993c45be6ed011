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

/* The heads' outputs, normalised. */
static bm_value delta_heads(bm_builder *b, const recurrence *r, const char *norm_name) {
    bm_insist(b, r->heads % r->key_heads == 0, "%lld value heads cannot share %lld key heads", (long long)r->heads,
              (long long)r->key_heads);
    bm_step step = {.compute = recur,
                    .parts = r->heads,
                    .state = r->key_width * r->value_width,
                    .scratch = 3 * r->key_width + r->value_width};
    memcpy(step.in, r->in, sizeof r->in);
    step.constants[0] = bm_constant(b, "A_log", r->heads);
    step.constants[1] = bm_constant(b, "dt_bias", r->in[FORGET].width);
    bm_norm norm = bm_usual_norm(b, norm_name, r->value_width);
    norm.from_one = false;
    return bm_normalise(b, bm_emit(b, step, r->in[V].width, r, sizeof *r), norm);
}

bm_value bm_gated_delta_net(bm_builder *b, bm_value x, bm_value onto) {
    recurrence r = {.heads = bm_size(b, "linear_num_value_heads")};
    r.key_heads = bm_size(b, "linear_num_key_heads");
    r.key_width = bm_size(b, "linear_key_head_dim");
    r.value_width = bm_size(b, "linear_value_head_dim");
    int64_t keys = r.key_heads * r.key_width, values = r.heads * r.value_width;

    bm_value all = bm_project(b, x, "in_proj_qkv", 2 * keys + values);
    bm_value gates = bm_project(b, x, "in_proj_z", values);
    r.in[BETA] = bm_project(b, x, "in_proj_b", r.heads);
    r.in[FORGET] = bm_project(b, x, "in_proj_a", r.heads);
    all = convolved(b, all, "conv1d", bm_size(b, "linear_conv_kernel_dim"));
    r.in[Q] = bm_slice(b, all, 0, keys);
    r.in[K] = bm_slice(b, all, keys, keys);
    r.in[V] = bm_slice(b, all, 2 * keys, values);
    bm_value heads = bm_glu_of(b, gates, delta_heads(b, &r, "norm"), (bm_glu){INFINITY, 1, 0});
    return bm_project_onto(b, onto, heads, "out_proj");
}

bm_value bm_kimi_delta_attention(bm_builder *b, bm_value x, bm_value onto) {
    const bm_json *whole = b->config, *section = bm_setting(b, "linear_attn_config");
    b->config = section ? section : whole;
    recurrence r = {.heads = bm_size(b, "num_heads|linear_num_heads|num_attention_heads")};
    r.key_heads = r.heads;
    r.key_width = r.value_width = bm_size(b, "linear_head_dim|head_dim");
    /* In GLM's config, a bound of null means none, unless safe_gate restores it. */
    bool unbounded = section ? bm_json_has(section, "gate_lower_bound") && !bm_flag_or(b, "safe_gate", true)
                             : bm_json_has(whole, "linear_lower_bound");
    if (bm_flag_or(b, "kda_safe_gate", true))
        r.least_log_decay = bm_real_or(b, "gate_lower_bound|kda_lower_bound|linear_lower_bound", unbounded ? 0 : -5);
    int64_t taps = bm_size(b, "short_conv_kernel_size|linear_conv_kernel_dim"), width = r.heads * r.key_width;
    b->config = whole;

    r.in[Q] = convolved(b, bm_project(b, x, "q_proj", width), "q_conv1d", taps);
    r.in[K] = convolved(b, bm_project(b, x, "k_proj", width), "k_conv1d", taps);
    r.in[V] = convolved(b, bm_project(b, x, "v_proj", width), "v_conv1d", taps);
    r.in[BETA] = bm_project(b, x, "b_proj", r.heads);
    bool low_rank = !bm_has(b, "f_proj");
    bm_value forget = bm_project(b, x, "f_proj|f_a_proj", low_rank ? r.key_width : width);
    bm_value gates = bm_project(b, x, "g_proj|g_a_proj", forget.width);
    r.in[FORGET] = low_rank ? bm_project(b, forget, "f_b_proj", width) : forget;
    bm_value heads = delta_heads(b, &r, "o_norm");
    heads = bm_gated(b, heads, low_rank ? bm_project(b, gates, "g_b_proj", width) : gates);
    return bm_project_onto(b, onto, heads, "o_proj");
}
