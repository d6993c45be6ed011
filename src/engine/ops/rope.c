/* Rotary position embeddings (Su et al., 2021) and the ways of stretching them to longer texts. */
#include "engine/ops/ops.h"

#include <math.h>

static const bm_setting SCALING_SETTINGS[] = {BM_SETTING(bm_rope_scaling, rope_type, TEXT),
                                              BM_SETTING(bm_rope_scaling, type, TEXT),
                                              BM_SETTING(bm_rope_scaling, factor, REAL),
                                              BM_SETTING(bm_rope_scaling, original_max_position_embeddings, REAL),
                                              BM_SETTING(bm_rope_scaling, attention_factor, REAL, .otherwise = NAN),
                                              BM_SETTING(bm_rope_scaling, low_freq_factor, REAL),
                                              BM_SETTING(bm_rope_scaling, high_freq_factor, REAL),
                                              BM_SETTING(bm_rope_scaling, beta_fast, REAL, .otherwise = 32),
                                              BM_SETTING(bm_rope_scaling, beta_slow, REAL, .otherwise = 1),
                                              BM_SETTING(bm_rope_scaling, mscale, REAL),
                                              BM_SETTING(bm_rope_scaling, mscale_all_dim, REAL),
                                              BM_SETTING(bm_rope_scaling, truncate, FLAG, .otherwise = true),
                                              BM_SETTING(bm_rope_scaling, short_factor, NUMBERS),
                                              BM_SETTING(bm_rope_scaling, partial_rotary_factor, REAL, .otherwise = 1),
                                              {0}};

const bm_setting BM_ROPE_SETTINGS[] = {BM_SETTING(bm_rope_settings, theta, REAL, .required = true, .otherwise = NAN),
                                       BM_SETTING(bm_rope_settings, share, REAL, .otherwise = 1),
                                       BM_SETTING(bm_rope_settings, width, SIZE),
                                       BM_SETTING(bm_rope_settings, adjacent, FLAG),
                                       BM_SETTING(bm_rope_settings, scaling, RECORD, .members = SCALING_SETTINGS),
                                       BM_SETTING(bm_rope_settings, length, REAL),
                                       BM_SETTING(bm_rope_settings, original_length, REAL),
                                       BM_SETTING(bm_rope_settings, alpha, REAL),
                                       BM_SETTING(bm_rope_settings, magnitude, REAL),
                                       {0}};

/* Frequencies under construction. */
typedef struct {
    bm_builder *b;
    const bm_rope_settings *settings;
    const bm_rope_scaling *scaling;
    float *frequencies; /* [pairs] */
    int64_t pairs;
    bm_rope *rope;
} stretching;

static double positive(bm_builder *b, const char *key, double value) {
    return bm_insist(b, value > 0 && value < 1e15, "config.json needs a positive %s for its RoPE", key) ? value : 1;
}

static double original_length(const stretching *s) {
    double length = s->settings->original_length;
    length = length != 0 ? length : s->scaling->original_max_position_embeddings;
    return positive(s->b, "original_max_position_embeddings", length != 0 ? length : s->settings->length);
}

/* For the scalings in which it defaults to the ratio of the two lengths. */
static double implied_factor(const stretching *s) {
    double factor = s->scaling->factor;
    return positive(s->b, "factor", factor != 0 ? factor : s->settings->length / original_length(s));
}

static float magnitude_or(const stretching *s, double otherwise) {
    return (float)(isnan(s->scaling->attention_factor) ? otherwise : s->scaling->attention_factor);
}

static void stretch_linearly(const stretching *s) {
    BM_PORTABLE.scale(s->frequencies, s->frequencies, (float)(1 / positive(s->b, "factor", s->scaling->factor)),
                      s->pairs);
}

/* Moves a frequency `share` of the way to its stretched value. */
static void blend(float *frequency, double factor, double share) {
    share = fmin(fmax(share, 0), 1);
    *frequency = (float)(*frequency * (1 - share + share / factor));
}

/* Llama 3: waves that turn often within the original length stay, and those that turn seldom are stretched. */
static void stretch_llama3(const stretching *s) {
    double factor = positive(s->b, "factor", s->scaling->factor), length = original_length(s);
    double low = positive(s->b, "low_freq_factor", s->scaling->low_freq_factor);
    double high = positive(s->b, "high_freq_factor", s->scaling->high_freq_factor);
    for (int64_t i = 0; i < s->pairs; i++)
        blend(&s->frequencies[i], factor, (high - length * s->frequencies[i] / (2 * M_PI)) / (high - low));
}

static double yarn_magnitude(double factor, double strength) {
    return factor > 1 ? 1 + 0.1 * strength * log(factor) : 1;
}

/* YaRN (Peng et al., 2023): the same idea with a ramp over the pairs' numbers, and warmer logits. */
static void stretch_yarn(const stretching *s) {
    double length = original_length(s), factor = implied_factor(s), log_theta = log(s->settings->theta);
    double fast = positive(s->b, "beta_fast", s->scaling->beta_fast);
    double slow = positive(s->b, "beta_slow", s->scaling->beta_slow);
    double low = (double)s->pairs * log(length / (fast * 2 * M_PI)) / log_theta;
    double high = (double)s->pairs * log(length / (slow * 2 * M_PI)) / log_theta;
    bool whole = s->scaling->truncate;
    low = fmax(whole ? floor(low) : low, 0);
    high = fmin(whole ? ceil(high) : high, 2 * (double)s->pairs - 1);
    for (int64_t i = 0; i < s->pairs; i++)
        blend(&s->frequencies[i], factor, ((double)i - low) / (high == low ? 0.001 : high - low));

    double own = s->scaling->mscale, all = s->scaling->mscale_all_dim;
    double magnitude =
        own && all ? yarn_magnitude(factor, own) / yarn_magnitude(factor, all) : yarn_magnitude(factor, 1);
    s->rope->magnitude = magnitude_or(s, magnitude);
    s->rope->softmax_factor = (float)pow(yarn_magnitude(factor, all), 2);
}

/* The last two change their frequencies once a text passes the original length, so texts must stay within it. */
static void stretch_dynamically(const stretching *s) {
    s->b->network->longest = (int64_t)positive(s->b, "max_position_embeddings", s->settings->length);
}

static void stretch_longrope(const stretching *s) {
    double length = original_length(s), factor = implied_factor(s);
    for (int64_t i = 0; i < s->pairs; i++) {
        double own = bm_json_real(bm_json_at(s->scaling->short_factor, (size_t)i), 0);
        if (bm_insist(s->b, own > 0, "config.json needs %lld positive numbers in short_factor", (long long)s->pairs))
            blend(&s->frequencies[i], own, 1);
    }
    s->rope->magnitude = magnitude_or(s, sqrt(1 + log(fmax(factor, 1)) / log(length)));
    s->b->network->longest = (int64_t)length;
}

/* Gemma 4: the slowest pairs stand still. */
static void stretch_proportionally(const stretching *s) {
    double factor = s->scaling->factor != 0 ? positive(s->b, "factor", s->scaling->factor) : 1;
    for (int64_t i = 0; i < s->pairs; i++)
        s->frequencies[i] = (double)(i + 1) <= s->scaling->partial_rotary_factor * (double)s->pairs
                                ? (float)(s->frequencies[i] / factor)
                                : 0;
}

static const struct {
    const char *type;
    void (*stretch)(const stretching *s);
} SCALINGS[] = {{"linear", stretch_linearly},   {"llama3", stretch_llama3},
                {"yarn", stretch_yarn},         {"dynamic", stretch_dynamically},
                {"longrope", stretch_longrope}, {"proportional", stretch_proportionally}};

const char *bm_rope_type(const bm_rope_scaling *scaling) {
    const char *type = scaling->rope_type ? scaling->rope_type : scaling->type;
    bool of_early_phi3 = type && scaling->short_factor && bm_has_word("su yarn", type);
    return of_early_phi3 ? "longrope" : type;
}

bm_rope bm_rope_of(bm_builder *b, const bm_rope_settings *settings, int64_t width) {
    bm_rope rope = {.magnitude = 1, .softmax_factor = 1, .adjacent = settings->adjacent};
    if (isnan(settings->theta) || !width ||
        !bm_insist(b, width > 0 && width % 2 == 0, "RoPE cannot turn a width of %lld", (long long)width))
        return rope;
    double theta = positive(b, "rope_theta", settings->theta);
    if (settings->alpha != 0 && width > 2)
        theta *= pow(positive(b, "alpha", settings->alpha), (double)width / (double)(width - 2));
    stretching s = {b,         settings, &settings->scaling, bm_builder_allocate(b, width / 2, sizeof(float)),
                    width / 2, &rope};
    if (!s.frequencies)
        return rope;
    rope.width = width;
    rope.frequencies = s.frequencies;
    for (int64_t i = 0; i < s.pairs; i++)
        s.frequencies[i] = (float)pow(theta, -(double)i / (double)s.pairs);
    const char *type = bm_rope_type(s.scaling);
    if (!type || settings->alpha != 0 || bm_equal(type, "default") ||
        bm_equal(type, "mrope")) /* whose axes all count alike in a text */
        return rope;
    for (size_t i = 0; i < BM_COUNT(SCALINGS); i++)
        if (bm_equal(type, SCALINGS[i].type)) {
            SCALINGS[i].stretch(&s);
            rope.magnitude = settings->magnitude != 0 ? (float)settings->magnitude : rope.magnitude;
            return rope;
        }
    bm_proceed(b, bm_settings_refuse("rope_type", type, b->err));
    return rope;
}

/* ---- The rotation ---- */

typedef struct {
    bm_rope rope;
    int64_t head_width;
} rotation;

static void turn_pairs(const bm_rope *rope, const float *cosines, const float *sines, const float *restrict x,
                       float *restrict out) {
    int64_t pairs = rope->width / 2;
    if (rope->adjacent)
        for (int64_t i = 0; i < pairs; i++) {
            out[2 * i] = x[2 * i] * cosines[i] - x[2 * i + 1] * sines[i];
            out[2 * i + 1] = x[2 * i + 1] * cosines[i] + x[2 * i] * sines[i];
        }
    else
        for (int64_t i = 0; i < pairs; i++) {
            out[i] = x[i] * cosines[i] - x[pairs + i] * sines[i];
            out[pairs + i] = x[pairs + i] * cosines[i] + x[i] * sines[i];
        }
}

static void fill_turns(const bm_rope *rope, int64_t position, float *cosines, float *sines) {
    float distance = (float)(position - rope->delay) * (rope->backwards ? -1.0F : 1.0F);
    for (int64_t i = 0; i < rope->width / 2; i++) {
        float angle = distance * rope->frequencies[i], cosine = cosf(angle), sine = sinf(angle);
        cosines[i] = rope->magnitude * cosine;
        sines[i] = rope->magnitude * sine;
    }
}

static void rotate(const bm_op_args *span) {
    const rotation *settings = span->settings;
    const bm_rope *rope = &settings->rope;
    int64_t pairs = rope->width / 2, first = rope->last ? settings->head_width - rope->width : 0;
    float *cosines = span->scratch, *sines = cosines + pairs;
    if (rope->width < settings->head_width)
        memcpy(span->out.data, span->in[0].data, (size_t)(span->out.rows * span->out.cols) * sizeof(float));
    for (int64_t t = 0; t < span->out.rows; t++) {
        fill_turns(rope, span->start + t, cosines, sines);
        for (int64_t at = first; at < span->out.cols; at += settings->head_width)
            turn_pairs(rope, cosines, sines, bm_view_at(span->in[0], t, at), bm_view_at(span->out, t, at));
    }
}

static bm_op_needs rotation_needs(const bm_step *step) {
    const rotation *settings = step->settings;
    return (bm_op_needs){.scratch = settings->rope.width, .backward_scratch = settings->head_width};
}

/* The gradient turns the other way. */
static void rotate_backward(const bm_op_args *span, bm_view of_output, const bm_view of_inputs[BM_STEP_INPUTS]) {
    const rotation *settings = span->settings;
    bm_rope rope = settings->rope;
    rope.backwards = !rope.backwards;
    int64_t width = settings->head_width, first = rope.last ? width - rope.width : 0;
    float *cosines = span->scratch, *sines = cosines + rope.width / 2, *head = cosines + rope.width;
    for (int64_t t = 0; t < of_output.rows; t++) {
        fill_turns(&rope, span->start + t, cosines, sines);
        for (int64_t at = 0; at < of_output.cols; at += width) {
            memcpy(head, bm_view_at(of_output, t, at), (size_t)width * sizeof *head);
            turn_pairs(&rope, cosines, sines, bm_view_at(of_output, t, at + first), head + first);
            span->kernels->accumulate(bm_view_at(of_inputs[0], t, at), head, 1, width);
        }
    }
}

const bm_op BM_OP_ROTATE = {"rotate", .forward = rotate, .needs = rotation_needs, .backward = rotate_backward};

bm_value bm_rotate(bm_builder *b, bm_value x, int64_t head_width, bm_rope rope) {
    if (!rope.width)
        return x;
    bm_insist(b, rope.width <= head_width, "RoPE cannot turn %lld of a head's %lld floats", (long long)rope.width,
              (long long)head_width);
    rotation settings = {rope, head_width};
    bm_step step = {.op = &BM_OP_ROTATE, .in = {x}};
    return bm_emit(b, step, x.width, &settings, sizeof settings);
}
