/* Blocks that mix tokens with no attention: Mamba-2 (Dao and Gu, 2024), and LFM2's gated short convolution. */
#include "engine/blocks/blocks.h"

/* ---- Mamba-2 ---- */

typedef struct {
    int64_t heads;
    int64_t head_width; /* 0: `expansion` times the residual's width, over `heads` */
    int64_t expansion, groups, state_width, taps;
    double least_step;
    const char *input; /* the gate, x, B, C and dt */
    const char *convolution, *log_rate, *step_bias, *skip, *norm, *output;
    bool bias, convolution_bias;
    bool norm_by_group;
} mamba;

static const bm_setting MAMBA_SETTINGS[] = {BM_SETTING(mamba, heads, SIZE, .required = true),
                                            BM_SETTING(mamba, head_width, SIZE),
                                            BM_SETTING(mamba, expansion, SIZE, .otherwise = 2),
                                            BM_SETTING(mamba, groups, SIZE, .otherwise = 1),
                                            BM_SETTING(mamba, state_width, SIZE, .required = true),
                                            BM_SETTING(mamba, taps, SIZE, .required = true),
                                            BM_SETTING(mamba, least_step, REAL),
                                            BM_SETTING(mamba, input, TEXT, .required = true),
                                            BM_SETTING(mamba, convolution, TEXT, .required = true),
                                            BM_SETTING(mamba, log_rate, TEXT, .required = true),
                                            BM_SETTING(mamba, step_bias, TEXT, .required = true),
                                            BM_SETTING(mamba, skip, TEXT, .required = true),
                                            BM_SETTING(mamba, norm, TEXT, .required = true),
                                            BM_SETTING(mamba, output, TEXT, .required = true),
                                            BM_SETTING(mamba, bias, FLAG),
                                            BM_SETTING(mamba, convolution_bias, FLAG),
                                            BM_SETTING(mamba, norm_by_group, FLAG),
                                            {0}};

static bm_value build_mamba(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const mamba *s = settings;
    bm_state_space m = {.heads = s->heads, .groups = s->groups, .state_width = s->state_width};
    m.head_width = s->head_width ? s->head_width : s->expansion * x.width / s->heads;
    m.least_step = (float)s->least_step;
    int64_t values = m.heads * m.head_width, keys = m.groups * m.state_width, channels = values + 2 * keys;

    bm_value all = bm_project_biased(b, x, s->input, values + channels + m.heads, s->bias);
    bm_value gates = bm_slice(b, all, 0, values);
    m.steps = bm_slice(b, all, values + channels, m.heads);
    all = bm_convolve(b, bm_slice(b, all, values, channels), s->convolution,
                      (bm_convolution){s->taps, .bias = s->convolution_bias});
    m.values = bm_slice(b, all, 0, values);
    m.keys = bm_slice(b, all, values, keys);
    m.queries = bm_slice(b, all, values + keys, keys);
    bm_value y = bm_activated(b, gates, bm_state_space_scan(b, &m, s->log_rate, s->step_bias, s->skip), BM_SWIGLU);
    bm_norm norm = bm_usual_norm(b, s->norm, s->norm_by_group ? values / m.groups : values);
    norm.grouped = true;
    return bm_project_onto(b, onto, bm_normalise(b, y, norm), s->output, s->bias);
}

const bm_block BM_MAMBA2 = {"mamba2", MAMBA_SETTINGS, sizeof(mamba), build_mamba};

/* ---- output(C convolution(B x)) ---- */

typedef struct {
    int64_t taps;
    const char *input; /* B, C and x, each as wide as the residual */
    const char *convolution, *output;
    bool bias; /* on all three */
} short_convolution;

static const bm_setting SHORT_SETTINGS[] = {BM_SETTING(short_convolution, taps, SIZE, .required = true),
                                            BM_SETTING(short_convolution, input, TEXT, .required = true),
                                            BM_SETTING(short_convolution, convolution, TEXT, .required = true),
                                            BM_SETTING(short_convolution, output, TEXT, .required = true),
                                            BM_SETTING(short_convolution, bias, FLAG),
                                            {0}};

static bm_value build_short(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const short_convolution *s = settings;
    bm_value all = bm_project_biased(b, x, s->input, 3 * x.width, s->bias);
    bm_value before = bm_slice(b, all, 0, x.width), after = bm_slice(b, all, x.width, x.width);
    bm_value y = bm_times(b, before, bm_slice(b, all, 2 * x.width, x.width));
    y = bm_convolve(b, y, s->convolution, (bm_convolution){s->taps, s->bias, .plain = true});
    return bm_project_onto(b, onto, bm_times(b, after, y), s->output, s->bias);
}

const bm_block BM_SHORT_CONVOLUTION = {"short_convolution", SHORT_SETTINGS, sizeof(short_convolution), build_short};
