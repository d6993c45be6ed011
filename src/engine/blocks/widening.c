#include "engine/blocks/widening.h"

/* ---- Per-layer embeddings ---- */

static const char EMBEDDING[] = "the embedding"; /* its owner in the carry */

const bm_setting BM_LAYER_INPUT_SETTINGS[] = {
    BM_SETTING(bm_layer_input_settings, width, COUNT, .required = true),
    BM_SETTING(bm_layer_input_settings, vocabulary, SIZE),
    BM_SETTING(bm_layer_input_settings, table, TEXT, .required = true),
    BM_SETTING(bm_layer_input_settings, projection, TEXT, .required = true),
    BM_SETTING(bm_layer_input_settings, projection_norm, TEXT, .required = true),
    BM_SETTING(bm_layer_input_settings, gate, TEXT, .required = true),
    BM_SETTING(bm_layer_input_settings, output, TEXT, .required = true),
    BM_SETTING(bm_layer_input_settings, norm, TEXT, .required = true),
    BM_SETTING(bm_layer_input_settings, glu, GROUP, .members = BM_GLU_SETTINGS),
    {0}};

void bm_begin_layer_inputs(bm_builder *b, bm_value embedded) {
    bm_carry_put(b, (bm_carried){EMBEDDING, .until = b->network->source->layer_count - 1, embedded});
}

/* With `b->layer` at -1, where its tensors are. */
static bm_value input_of_layer(bm_builder *b, const bm_layer_input_settings *s, int64_t layer, bm_value embedded) {
    const int64_t layers = b->network->source->layer_count,
                  rows = s->vocabulary ? s->vocabulary : b->network->vocabulary;
    const bm_weight *table = bm_expect_matrix(b, s->table, rows, layers * s->width);
    const bm_weight *projection = bm_expect_matrix(b, s->projection, layers * s->width, embedded.width);
    const bm_value absent = {BM_STAGE_INPUT, s->width};
    bm_value projected = projection ? bm_project_group(b, embedded, projection, layer, layers) : absent;
    projected = bm_normed(b, bm_scaled(b, projected, bm_usual_scale(embedded.width), 1), s->projection_norm);
    bm_value own = table ? bm_look_up(b, table, layer * s->width, s->width) : absent;
    return bm_scaled(b, bm_sum(b, projected, bm_scaled(b, own, sqrtf((float)s->width), 1)), (float)M_SQRT1_2, 1);
}

/* The tensors that all layers share are reported for the first alone. */
static void say_nothing(void *context, bm_mismatch kind, const char *tensor, const char *predicate) {
    (void)context, (void)kind, (void)tensor, (void)predicate;
}

bm_value bm_layer_input(bm_builder *b, const bm_layer_input_settings *settings, bm_value x) {
    const int32_t layer = b->layer;
    bm_mismatch_listener *listener = b->listener;
    bm_value embedded = bm_carry_get(b, EMBEDDING, 0, b->network->hidden);
    b->layer = -1;
    b->listener = listener && layer ? say_nothing : listener;
    bm_value own = input_of_layer(b, settings, layer, embedded);
    b->listener = listener;
    b->layer = layer;
    bm_value y = bm_activated(b, bm_project(b, x, settings->gate, settings->width), own, bm_glu_for(b, &settings->glu));
    return bm_normed(b, bm_project(b, y, settings->output, b->network->hidden), settings->norm);
}

/* ---- AltUp ---- */

#define LEAST_SQUARE 1e-5F /* of a projected stream, as it is brought to the first one's size */

const bm_setting BM_ALTUP_SETTINGS[] = {BM_SETTING(bm_altup_settings, count, SIZE, .required = true),
                                        BM_SETTING(bm_altup_settings, spread, TEXT, .required = true),
                                        BM_SETTING(bm_altup_settings, merge, TEXT, .required = true),
                                        BM_SETTING(bm_altup_settings, scope, TEXT),
                                        BM_SETTING(bm_altup_settings, router, TEXT, .required = true),
                                        BM_SETTING(bm_altup_settings, router_norm, TEXT, .required = true),
                                        BM_SETTING(bm_altup_settings, prediction, TEXT, .required = true),
                                        BM_SETTING(bm_altup_settings, correction, TEXT, .required = true),
                                        BM_SETTING(bm_altup_settings, output_scale, TEXT, .required = true),
                                        BM_SETTING(bm_altup_settings, output_scaled, FLAG, .otherwise = true),
                                        {0}};

enum { MOST_STREAMS = 64 };

/* Stream `number`, from 1, through its matrix. */
static bm_value project_stream(bm_builder *b, const char *stem, int64_t number, bm_value x, bm_value first) {
    bm_name name = bm_suffixed(stem, bm_name_of(".%lld", (long long)number - 1).text);
    return bm_match_size(b, bm_project(b, x, name.text, x.width), first, LEAST_SQUARE);
}

bm_value bm_altup_spread(bm_builder *b, const bm_altup_settings *settings, bm_value embedded) {
    bm_value streams = embedded;
    bm_insist(b, settings->count > 1 && settings->count <= MOST_STREAMS, "AltUp needs from 2 to %d streams",
              MOST_STREAMS);
    for (int64_t i = 1; !b->failed && i < settings->count; i++)
        streams = bm_join(b, streams, project_stream(b, settings->spread, i, embedded, embedded));
    return streams;
}

/* What the matrix `name` makes of the router's view of `x`. */
static bm_value coefficients(bm_builder *b, const bm_altup_settings *s, bm_value x, const char *name, int64_t count) {
    size_t outer = bm_enter(b, s->scope);
    x = bm_scaled(b, bm_normed(b, x, s->router_norm), 1 / (float)x.width, 1);
    x = bm_project(b, bm_tanh(b, bm_project(b, x, s->router, s->count)), name, count);
    bm_leave(b, outer);
    return x;
}

bm_value bm_altup_predict(bm_builder *b, const bm_altup_settings *settings, bm_value streams) {
    const int64_t hidden = b->network->hidden, count = settings->count;
    bm_value weights = coefficients(b, settings, bm_slice(b, streams, 0, hidden), settings->prediction, count * count);
    return bm_sum(b, streams, bm_mix(b, streams, weights, hidden));
}

bm_value bm_altup_correct(bm_builder *b, const bm_altup_settings *settings, bm_value predictions, bm_value predicted,
                          bm_value computed) {
    bm_value weights = coefficients(b, settings, computed, settings->correction, settings->count);
    bm_value surprise = bm_sum(b, computed, bm_scaled(b, predicted, -1, 1));
    predictions = bm_sum(b, predictions, bm_scaled(b, surprise, 1, settings->count));
    return bm_sum(b, predictions, bm_mix(b, surprise, weights, surprise.width));
}

bm_value bm_altup_output(bm_builder *b, const bm_altup_settings *settings, bm_value streams) {
    bm_value first = bm_slice(b, streams, 0, b->network->hidden);
    size_t outer = bm_enter(b, settings->scope);
    if (settings->output_scaled)
        first = bm_scaled_by(b, first, settings->output_scale, first.width);
    else
        bm_pass_over(b, settings->output_scale);
    bm_leave(b, outer);
    return first;
}

bm_value bm_altup_add_to_others(bm_builder *b, bm_value streams, bm_value x) {
    bm_value others = bm_slice(b, streams, x.width, streams.width - x.width);
    others = bm_sum(b, others, bm_scaled(b, x, 1, others.width / x.width));
    return bm_join(b, bm_slice(b, streams, 0, x.width), others);
}

bm_value bm_altup_merge(bm_builder *b, const bm_altup_settings *settings, bm_value streams) {
    const int64_t hidden = b->network->hidden;
    bm_value first = bm_slice(b, streams, 0, hidden), sum = first;
    for (int64_t i = 1; !b->failed && i < settings->count; i++)
        sum = bm_sum(b, sum, project_stream(b, settings->merge, i, bm_slice(b, streams, i * hidden, hidden), first));
    return bm_scaled(b, sum, 1 / (float)settings->count, 1);
}

/* ---- LAuReL (Menghani et al., 2024), as Gemma 3n has it: (residual + x + norm(up(down(x)))) / √2 ---- */

typedef struct {
    int64_t rank;
    const char *down, *up, *norm;
} laurel;

static const bm_setting LAUREL_SETTINGS[] = {BM_SETTING(laurel, rank, SIZE, .required = true),
                                             BM_SETTING(laurel, down, TEXT, .required = true),
                                             BM_SETTING(laurel, up, TEXT, .required = true),
                                             BM_SETTING(laurel, norm, TEXT),
                                             {0}};

static bm_value build_laurel(bm_builder *b, const void *settings, bm_value x, bm_value onto) {
    const laurel *s = settings;
    bm_value y = bm_normed(b, bm_project(b, bm_project(b, x, s->down, s->rank), s->up, x.width), s->norm);
    return bm_scaled(b, bm_added_onto(b, onto, bm_sum(b, x, y)), (float)M_SQRT1_2, 1);
}

const bm_block BM_LAUREL = {"laurel", LAUREL_SETTINGS, sizeof(laurel), .build = build_laurel};
