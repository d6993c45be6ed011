/* Linear attention by the gated delta rule: Gated DeltaNet (Yang et al., 2024), whose state decays by head, and Kimi
 * Delta Attention (Kimi Linear, 2025), whose state decays by channel. */
#include "engine/blocks/blocks.h"

#include <math.h>

/* The heads' outputs, normalised. The three names are of A_log, dt_bias and the norm. */
static bm_value delta_heads(bm_builder *b, const bm_recurrence *r, const char *log_rate, const char *forget_bias,
                            const char *norm_name) {
    bm_norm norm = bm_usual_norm(b, norm_name, r->value_width);
    norm.from_one = false;
    return bm_normalise(b, bm_recur(b, r, log_rate, forget_bias), norm);
}

/* ---- Gated DeltaNet ---- */

typedef struct {
    int64_t heads, key_heads, key_width, value_width, taps;
    const char *fused; /* all queries, all keys, all values */
    const char *gate, *beta, *forget, *convolution, *log_rate, *forget_bias, *head_norm, *output;
    bool
        by_key_head; /* `fused` has each key head's query, key, values and gates, and `beta` its strengths and decays */
} delta_net;

static const bm_setting DELTA_NET_SETTINGS[] = {
    BM_SETTING(delta_net, heads, SIZE, .required = true),
    BM_SETTING(delta_net, key_heads, SIZE, .required = true),
    BM_SETTING(delta_net, key_width, SIZE, .required = true),
    BM_SETTING(delta_net, value_width, SIZE, .required = true),
    BM_SETTING(delta_net, taps, SIZE, .required = true),
    BM_SETTING(delta_net, fused, TEXT, .required = true),
    BM_SETTING(delta_net, gate, TEXT, .required = true, .unless = "by_key_head"),
    BM_SETTING(delta_net, beta, TEXT, .required = true),
    BM_SETTING(delta_net, forget, TEXT, .required = true, .unless = "by_key_head"),
    BM_SETTING(delta_net, by_key_head, FLAG),
    BM_SETTING(delta_net, convolution, TEXT, .required = true),
    BM_SETTING(delta_net, log_rate, TEXT, .required = true),
    BM_SETTING(delta_net, forget_bias, TEXT, .required = true),
    BM_SETTING(delta_net, head_norm, TEXT, .required = true),
    BM_SETTING(delta_net, output, TEXT, .required = true),
    {0}};

typedef struct {
    bm_value all, gates, beta, forget;
} delta_inputs;

static delta_inputs project_apart(bm_builder *b, const delta_net *s, bm_value x) {
    int64_t values = s->heads * s->value_width;
    delta_inputs in = {.all = bm_project(b, x, s->fused, 2 * s->key_heads * s->key_width + values)};
    in.gates = bm_project(b, x, s->gate, values);
    in.beta = bm_project(b, x, s->beta, s->heads);
    in.forget = bm_project(b, x, s->forget, s->heads);
    return in;
}

static delta_inputs project_by_key_head(bm_builder *b, const delta_net *s, bm_value x) {
    int64_t count = s->key_heads, heads = s->heads / count, key = s->key_width, values = heads * s->value_width;
    int64_t stride = 2 * key + 2 * values;
    bm_value fused = bm_project(b, x, s->fused, count * stride), both = bm_project(b, x, s->beta, 2 * s->heads);
    delta_inputs in = {.all = bm_slices(b, fused, 0, key, stride, count)};
    in.all = bm_join(b, in.all, bm_slices(b, fused, key, key, stride, count));
    in.all = bm_join(b, in.all, bm_slices(b, fused, 2 * key, values, stride, count));
    in.gates = bm_slices(b, fused, 2 * key + values, values, stride, count);
    in.beta = bm_slices(b, both, 0, heads, 2 * heads, count);
    in.forget = bm_slices(b, both, heads, heads, 2 * heads, count);
    return in;
}

static bm_value build_delta_net(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const delta_net *s = settings;
    bm_recurrence r = {
        .heads = s->heads, .key_heads = s->key_heads, .key_width = s->key_width, .value_width = s->value_width};
    int64_t keys = r.key_heads * r.key_width, values = r.heads * r.value_width;

    delta_inputs in = s->by_key_head ? project_by_key_head(b, s, x) : project_apart(b, s, x);
    r.beta = in.beta;
    r.forget = in.forget;
    bm_value all = bm_convolve(b, in.all, s->convolution, (bm_convolution){.taps = s->taps});
    r.queries = bm_slice(b, all, 0, keys);
    r.keys = bm_slice(b, all, keys, keys);
    r.values = bm_slice(b, all, 2 * keys, values);
    bm_value heads = delta_heads(b, &r, s->log_rate, s->forget_bias, s->head_norm);
    return bm_project_onto(b, onto, bm_activated(b, in.gates, heads, BM_SWIGLU), s->output, false);
}

const bm_block BM_GATED_DELTA_NET = {"gated_delta_net", DELTA_NET_SETTINGS, sizeof(delta_net),
                                     .build = build_delta_net};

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
    bm_recurrence r = {
        .heads = s->heads, .key_heads = s->heads, .key_width = s->head_width, .value_width = s->head_width};
    r.least_log_decay = (float)s->least_log_decay;
    int64_t width = s->heads * s->head_width;

    r.queries = bm_convolve(b, bm_project(b, x, s->q, width), s->q_convolution, (bm_convolution){.taps = s->taps});
    r.keys = bm_convolve(b, bm_project(b, x, s->k, width), s->k_convolution, (bm_convolution){.taps = s->taps});
    r.values = bm_convolve(b, bm_project(b, x, s->v, width), s->v_convolution, (bm_convolution){.taps = s->taps});
    r.beta = bm_project(b, x, s->beta, r.heads);
    bm_value forget = bm_project(b, x, s->forget, s->forget_up ? s->head_width : width);
    bm_value gates = bm_project(b, x, s->gate, s->gate_up ? s->head_width : width);
    r.forget = s->forget_up ? bm_project(b, forget, s->forget_up, width) : forget;
    bm_value heads = delta_heads(b, &r, s->log_rate, s->forget_bias, s->head_norm);
    heads = bm_gated(b, heads, s->gate_up ? bm_project(b, gates, s->gate_up, width) : gates);
    return bm_project_onto(b, onto, heads, s->output, false);
}

const bm_block BM_KIMI_DELTA_ATTENTION = {"kimi_delta_attention", KIMI_DELTA_SETTINGS, sizeof(kimi_delta),
                                          .build = build_kimi_delta};
