/* Blocks that mix tokens with no attention: Mamba (Gu and Dao, 2023), Mamba-2 (Dao and Gu, 2024), and LFM2's gated
 * short convolution. */
#include "engine/blocks/blocks.h"

/* ---- Mamba ---- */

typedef struct {
    int64_t width; /* 0: `expansion` times the residual's */
    int64_t expansion, state_width, taps;
    const char *input;     /* x, then the gate */
    const char *selection; /* from x: the step at a low rank, B and C */
    const char *step;      /* from that rank, with a bias */
    const char *step_norm, *key_norm, *query_norm;
    const char *convolution, *log_rate, *skip, *output;
    bool bias, convolution_bias;
} first_mamba;

static const bm_setting FIRST_SETTINGS[] = {BM_SETTING(first_mamba, width, SIZE),
                                            BM_SETTING(first_mamba, expansion, SIZE, .otherwise = 2),
                                            BM_SETTING(first_mamba, state_width, SIZE, .required = true),
                                            BM_SETTING(first_mamba, taps, SIZE, .required = true),
                                            BM_SETTING(first_mamba, input, TEXT, .required = true),
                                            BM_SETTING(first_mamba, selection, TEXT, .required = true),
                                            BM_SETTING(first_mamba, step, TEXT, .required = true),
                                            BM_SETTING(first_mamba, step_norm, TEXT),
                                            BM_SETTING(first_mamba, key_norm, TEXT),
                                            BM_SETTING(first_mamba, query_norm, TEXT),
                                            BM_SETTING(first_mamba, convolution, TEXT, .required = true),
                                            BM_SETTING(first_mamba, log_rate, TEXT, .required = true),
                                            BM_SETTING(first_mamba, skip, TEXT, .required = true),
                                            BM_SETTING(first_mamba, output, TEXT, .required = true),
                                            BM_SETTING(first_mamba, bias, FLAG),
                                            BM_SETTING(first_mamba, convolution_bias, FLAG),
                                            {0}};

/* Configs give the step's rank as "auto", so it is read off the matrix. */
static bm_value build_first(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const first_mamba *s = settings;
    const bm_weight *step = bm_find_weight(b, s->step);
    const int64_t width = s->width ? s->width : s->expansion * x.width, rank = step ? step->matrix.cols : 1;
    bm_state_space m = {.heads = width, .state_width = s->state_width};

    bm_value both = bm_project_biased(b, x, s->input, 2 * width, s->bias), gates = bm_slice(b, both, width, width);
    m.values = bm_convolve(b, bm_slice(b, both, 0, width), s->convolution,
                           (bm_convolution){s->taps, .bias = s->convolution_bias});
    bm_value selected = bm_project(b, m.values, s->selection, rank + 2 * m.state_width);
    m.steps = bm_project_biased(b, bm_normed(b, bm_slice(b, selected, 0, rank), s->step_norm), s->step, width, true);
    m.keys = bm_normed(b, bm_slice(b, selected, rank, m.state_width), s->key_norm);
    m.queries = bm_normed(b, bm_slice(b, selected, rank + m.state_width, m.state_width), s->query_norm);
    bm_value y = bm_activated(b, gates, bm_channel_scan(b, &m, s->log_rate, s->skip), BM_SWIGLU);
    return bm_project_onto(b, onto, y, s->output, s->bias);
}

const bm_block BM_MAMBA = {"mamba", FIRST_SETTINGS, sizeof(first_mamba), .build = build_first};

/* ---- Mamba-2 ---- */

typedef struct {
    int64_t heads;
    int64_t width;      /* of all heads; 0: `expansion` times the residual's */
    int64_t head_width; /* 0: that over `heads` */
    int64_t expansion, groups, state_width, taps;
    double least_step;
    const char *input; /* the gate, x, B, C and dt */
    const char *convolution, *log_rate, *step_bias, *skip, *norm, *output;
    const bm_json *input_scales; /* NULL, or a factor for each of those five */
    bool bias, convolution_bias;
    bool norm_by_group, norm_before_gate;
} mamba;

static const bm_setting MAMBA_SETTINGS[] = {BM_SETTING(mamba, heads, SIZE, .required = true),
                                            BM_SETTING(mamba, width, SIZE),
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
                                            BM_SETTING(mamba, norm, TEXT),
                                            BM_SETTING(mamba, input_scales, NUMBERS),
                                            BM_SETTING(mamba, norm_before_gate, FLAG),
                                            BM_SETTING(mamba, output, TEXT, .required = true),
                                            BM_SETTING(mamba, bias, FLAG),
                                            BM_SETTING(mamba, convolution_bias, FLAG),
                                            BM_SETTING(mamba, norm_by_group, FLAG),
                                            {0}};

static bm_value scale_parts(bm_builder *b, bm_value all, const bm_json *factors, const int64_t *widths, size_t count) {
    bm_insist(b, bm_json_count(factors) == count, "config.json must give %zu factors for the parts of %s", count,
              bm_full_name(b, "*").text);
    bm_value scaled = {0};
    for (size_t i = 0; i < count; i++) {
        bm_value part = bm_slice(b, all, scaled.width, widths[i]);
        scaled = bm_join(b, scaled, bm_scaled(b, part, (float)bm_json_real(bm_json_at(factors, i), 1), 1));
    }
    return scaled;
}

static bm_value gate_and_norm(bm_builder *b, const mamba *s, bm_value y, bm_value gates) {
    bm_norm norm = bm_usual_norm(b, s->norm, s->norm_by_group ? y.width / s->groups : y.width);
    norm.grouped = true;
    y = s->norm && s->norm_before_gate ? bm_normalise(b, y, norm) : y;
    y = bm_activated(b, gates, y, BM_SWIGLU);
    return s->norm && !s->norm_before_gate ? bm_normalise(b, y, norm) : y;
}

static bm_value build_mamba(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const mamba *s = settings;
    bm_state_space m = {.heads = s->heads, .groups = s->groups, .state_width = s->state_width};
    m.head_width = s->head_width ? s->head_width : (s->width ? s->width : s->expansion * x.width) / s->heads;
    m.least_step = (float)s->least_step;
    int64_t values = m.heads * m.head_width, keys = m.groups * m.state_width, channels = values + 2 * keys;

    bm_value all = bm_project_biased(b, x, s->input, values + channels + m.heads, s->bias);
    const int64_t parts[] = {values, values, keys, keys, m.heads};
    if (s->input_scales)
        all = scale_parts(b, all, s->input_scales, parts, BM_COUNT(parts));
    bm_value gates = bm_slice(b, all, 0, values);
    m.steps = bm_slice(b, all, values + channels, m.heads);
    all = bm_convolve(b, bm_slice(b, all, values, channels), s->convolution,
                      (bm_convolution){s->taps, .bias = s->convolution_bias});
    m.values = bm_slice(b, all, 0, values);
    m.keys = bm_slice(b, all, values, keys);
    m.queries = bm_slice(b, all, values + keys, keys);
    bm_value y = bm_state_space_scan(b, &m, s->log_rate, s->step_bias, s->skip);
    return bm_project_onto(b, onto, gate_and_norm(b, s, y, gates), s->output, s->bias);
}

const bm_block BM_MAMBA2 = {"mamba2", MAMBA_SETTINGS, sizeof(mamba), .build = build_mamba};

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

const bm_block BM_SHORT_CONVOLUTION = {"short_convolution", SHORT_SETTINGS, sizeof(short_convolution),
                                       .build = build_short};
