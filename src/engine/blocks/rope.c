/* Rotary position embeddings (Su et al., 2021) and the ways of stretching them to longer texts. */
#include "engine/blocks/blocks.h"

#include <math.h>

/* Frequencies under construction. */
typedef struct {
    bm_builder *b;
    const bm_json *parameters;
    double theta;
    float *frequencies;
    int64_t pairs;
    bm_rope *rope;
} stretching;

static const bm_json *parameters_of(const bm_builder *b) {
    const bm_json *all =
        bm_setting(b, bm_json_count(bm_setting(b, "rope_scaling")) ? "rope_scaling" : "rope_parameters");
    const bm_json *compress = bm_json_get(all, "compress"); /* DeepSeek-V4's scaled RoPE, as transformers saves it */
    return compress ? compress : all;
}

/* Newer configs keep among the rope's parameters what older ones have at the top. */
static double parameter(bm_builder *b, const char *key, double otherwise) {
    const bm_json *value = bm_json_get(parameters_of(b), key);
    if (!value && !(value = bm_json_get(bm_setting(b, "rope_parameters"), key)))
        return bm_real_or(b, key, otherwise);
    double real = bm_json_real(value, NAN);
    return bm_insist(b, isfinite(real), "its RoPE's %s is not a finite number", key) ? real : 1;
}

static double positive(bm_builder *b, const char *key, double otherwise) {
    double value = parameter(b, key, otherwise);
    return bm_insist(b, value > 0 && value < 1e15, "config.json needs a positive %s for its RoPE", key) ? value : 1;
}

static double original_length(const stretching *s) {
    const char *key = "original_max_position_embeddings"; /* the one parameter for which the top level wins */
    return bm_setting(s->b, key) ? (double)bm_size(s->b, key)
                                 : positive(s->b, key, parameter(s->b, "max_position_embeddings", 0));
}

static void stretch_linearly(const stretching *s) {
    bm_scale(s->frequencies, s->frequencies, (float)(1 / positive(s->b, "factor", 0)), s->pairs);
}

/* Moves a frequency `share` of the way to its stretched value. */
static void blend(float *frequency, double factor, double share) {
    share = fmin(fmax(share, 0), 1);
    *frequency = (float)(*frequency * (1 - share + share / factor));
}

/* Llama 3: waves that turn often within the original length stay, and those that turn seldom are stretched. */
static void stretch_llama3(const stretching *s) {
    double factor = positive(s->b, "factor", 0), length = original_length(s);
    double low = positive(s->b, "low_freq_factor", 0), high = positive(s->b, "high_freq_factor", 0);
    for (int64_t i = 0; i < s->pairs; i++)
        blend(&s->frequencies[i], factor, (high - length * s->frequencies[i] / (2 * M_PI)) / (high - low));
}

static double yarn_magnitude(double factor, double strength) {
    return factor > 1 ? 1 + 0.1 * strength * log(factor) : 1;
}

/* YaRN (Peng et al., 2023): the same idea with a ramp over the pairs' numbers, and warmer logits. */
static void stretch_yarn(const stretching *s) {
    bm_builder *b = s->b;
    double length = original_length(s);
    double factor = positive(b, "factor", parameter(b, "max_position_embeddings", 0) / length);
    double low = (double)s->pairs * log(length / (positive(b, "beta_fast", 32) * 2 * M_PI)) / log(s->theta);
    double high = (double)s->pairs * log(length / (positive(b, "beta_slow", 1) * 2 * M_PI)) / log(s->theta);
    bool whole = bm_json_get_boolean(s->parameters, "truncate", true);
    low = fmax(whole ? floor(low) : low, 0);
    high = fmin(whole ? ceil(high) : high, 2 * (double)s->pairs - 1);
    for (int64_t i = 0; i < s->pairs; i++)
        blend(&s->frequencies[i], factor, ((double)i - low) / (high == low ? 0.001 : high - low));

    double own = parameter(b, "mscale", 0), all = parameter(b, "mscale_all_dim", 0);
    double magnitude =
        own && all ? yarn_magnitude(factor, own) / yarn_magnitude(factor, all) : yarn_magnitude(factor, 1);
    s->rope->magnitude = (float)parameter(b, "attention_factor", magnitude);
    s->rope->softmax_factor = (float)pow(yarn_magnitude(factor, all), 2);
}

/* The last two change their frequencies once a text passes the original length, so texts must stay within it. */
static void stretch_dynamically(const stretching *s) {
    s->b->network->longest = (int64_t)positive(s->b, "max_position_embeddings", 0);
}

static void stretch_longrope(const stretching *s) {
    double length = original_length(s);
    double factor = positive(s->b, "factor", parameter(s->b, "max_position_embeddings", 0) / length);
    const bm_json *factors = bm_json_get(s->parameters, "short_factor");
    for (int64_t i = 0; i < s->pairs; i++) {
        double own = bm_json_real(bm_json_at(factors, (size_t)i), 0);
        if (bm_insist(s->b, own > 0, "config.json needs %lld positive numbers in short_factor", (long long)s->pairs))
            blend(&s->frequencies[i], own, 1);
    }
    s->rope->magnitude = (float)parameter(s->b, "attention_factor", sqrt(1 + log(fmax(factor, 1)) / log(length)));
    s->b->network->longest = (int64_t)length;
}

static const struct {
    const char *type;
    void (*stretch)(const stretching *s);
} SCALINGS[] = {{"linear", stretch_linearly},
                {"llama3", stretch_llama3},
                {"yarn", stretch_yarn},
                {"dynamic", stretch_dynamically},
                {"longrope", stretch_longrope}};

static bm_rope make_rope(bm_builder *b, int64_t width, double theta, const char *type) {
    bm_rope rope = {.magnitude = 1, .softmax_factor = 1, .width = width};
    if (!bm_insist(b, width % 2 == 0, "RoPE cannot turn an odd width of %lld", (long long)width) || !width)
        return rope;
    stretching s = {b, parameters_of(b), theta > 0 ? theta : positive(b, "rope_theta", 10000), NULL, width / 2, &rope};
    rope.frequencies = s.frequencies = bm_arena_allocate(&b->network->arena, (size_t)s.pairs, sizeof(float), b->err);
    if (!s.frequencies) {
        b->failed = true;
        return rope;
    }
    for (int64_t i = 0; i < s.pairs; i++)
        s.frequencies[i] = (float)pow(s.theta, -(double)i / (double)s.pairs);
    if (!type || bm_equal(type, "default"))
        return rope;
    for (size_t i = 0; i < BM_COUNT(SCALINGS); i++)
        if (bm_equal(type, SCALINGS[i].type)) {
            SCALINGS[i].stretch(&s);
            return rope;
        }
    bm_refuse(b, "rope_type", type);
    return rope;
}

bm_rope bm_rope_scaled(bm_builder *b, int64_t width, double theta) {
    const bm_json *given = bm_setting(b, "rope_scaling|rope_parameters");
    bm_insist(b, !given || bm_json_type_of(given) == BM_JSON_OBJECT, "its RoPE's settings are not an object");
    const char *type = bm_json_get_string(parameters_of(b), "rope_type");
    for (bm_json_member m = bm_json_first(parameters_of(b)); m.key; m = bm_json_next(m))
        if (bm_json_type_of(m.value) == BM_JSON_OBJECT)
            bm_refuse(b, "rope_parameters", "different values for each kind of layer");
    return make_rope(b, width, theta, type ? type : bm_json_get_string(parameters_of(b), "type"));
}

bm_rope bm_rope_plain(bm_builder *b, int64_t width) {
    const bm_json *own = bm_json_get(bm_setting(b, "rope_parameters"), "main");
    return make_rope(b, width, bm_json_get_real(own, "rope_theta", 0), NULL);
}

int64_t bm_rope_width(bm_builder *b, int64_t head_width) {
    return (int64_t)((double)head_width * fmin(positive(b, "partial_rotary_factor", 1), 1));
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

static void rotate(const bm_passage *span) {
    const rotation *settings = span->settings;
    const bm_rope *rope = &settings->rope;
    int64_t pairs = rope->width / 2, first = rope->last ? settings->head_width - rope->width : 0;
    float *cosines = span->scratch, *sines = cosines + pairs;
    if (rope->width < settings->head_width)
        memcpy(span->out.data, span->in[0].data, (size_t)(span->out.rows * span->out.cols) * sizeof(float));
    for (int64_t t = 0; t < span->out.rows; t++) {
        float position = (float)(span->start + t - rope->delay) * (rope->backwards ? -1.0F : 1.0F);
        for (int64_t i = 0; i < pairs; i++) {
            float angle = position * rope->frequencies[i], cosine = cosf(angle), sine = sinf(angle);
            cosines[i] = rope->magnitude * cosine;
            sines[i] = rope->magnitude * sine;
        }
        for (int64_t at = first; at < span->out.cols; at += settings->head_width)
            turn_pairs(rope, cosines, sines, bm_view_at(span->in[0], t, at), bm_view_at(span->out, t, at));
    }
}

bm_value bm_rotate(bm_builder *b, bm_value x, int64_t head_width, bm_rope rope) {
    if (!rope.width)
        return x;
    bm_insist(b, rope.width <= head_width, "RoPE cannot turn %lld of a head's %lld floats", (long long)rope.width,
              (long long)head_width);
    rotation settings = {rope, head_width};
    bm_step step = {.in = {x}, .compute = rotate, .scratch = rope.width};
    return bm_emit(b, step, x.width, &settings, sizeof settings);
}
