#include "engine/summary.h"

#include "engine/description.h"
#include "model/arithmetic.h"

#include <stdlib.h>

typedef struct summarising {
    bm_builder b;
    bm_json *out; /* the layer in hand */
} summarising;

static int64_t whole(const summarising *s, const char *key) {
    return bm_json_get_integer(s->out, key, 0);
}

static void fill_gap(const summarising *s, const char *key, int64_t value) {
    if (!whole(s, key))
        bm_json_put_integer(s->out, key, value);
}

static void put_value(const bm_setting *setting, const void *value, const char *key, bool in_record, bm_json *out) {
    switch (setting->type) {
    case BM_SETTING_SIZE:
    case BM_SETTING_COUNT:
    case BM_SETTING_WIDTH:
        bm_json_put_integer(out, key, *(const int64_t *)value);
        break;
    case BM_SETTING_REAL:
        if (!isnan(*(const double *)value))
            bm_json_put_real(out, key, *(const double *)value);
        break;
    case BM_SETTING_FLAG:
        bm_json_put_boolean(out, key, *(const bool *)value);
        break;
    case BM_SETTING_TEXT: /* in a record it is a word of the config, and elsewhere a tensor's name */
        if (*(const char *const *)value)
            bm_json_put(out, key,
                        in_record ? bm_json_new_string(*(const char *const *)value) : bm_json_new_boolean(true));
        break;
    case BM_SETTING_CHOICE:
        bm_json_put_string(out, key, setting->choices[*(const int *)value]);
        break;
    case BM_SETTING_NUMBERS:
        if (*(const bm_json *const *)value)
            bm_json_put_copy(out, key, *(const bm_json *const *)value);
        break;
    default: /* a word only chooses among sublayers */
        break;
    }
}

/* A block's RoPE waits for its other settings. */
static void flatten(const bm_setting *table, const char *values, const char *place, bool in_record, bm_json *out) {
    for (const bm_setting *setting = table; setting->name; setting++) {
        bm_name key = bm_name_of("%s.%s", place, setting->name);
        if (!setting->members)
            put_value(setting, values + setting->offset, key.text, in_record, out);
        else if (setting->members != BM_ROPE_SETTINGS)
            flatten(setting->members, values + setting->offset, key.text, setting->type == BM_SETTING_RECORD, out);
    }
}

/* ---- RoPE ---- */

static void put_frequencies(const summarising *s, const char *place, const char *name, bm_rope rope, double theta) {
    bm_json *list = bm_json_put(s->out, bm_name_of("%s.%s", place, name).text, bm_json_new_array());
    for (int64_t i = 0; i < rope.width / 2; i++) {
        double own = rope.frequencies[i], plain = (float)pow(theta, -2.0 * (double)i / (double)rope.width);
        bm_json_append(list, bm_json_new_real(theta == 0 ? own : own == 0 ? BM_STILL : plain / own));
    }
}

static void put_real(const summarising *s, const char *place, const char *name, double value) {
    bm_json_put_real(s->out, bm_name_of("%s.%s", place, name).text, value);
}

static void summarise_rope(summarising *s, const char *block, const char *place, bm_rope_settings settings) {
    const bm_json *given = bm_json_get(s->out, bm_name_of("%s.rope_width", block).text);
    int64_t head = whole(s, bm_name_of("%s.head_width", block).text);
    int64_t width = given            ? bm_json_integer(given, 0)
                    : settings.width ? bm_min(settings.width, head)
                                     : (int64_t)((double)head * fmin(fmax(settings.share, 0), 1));
    const bm_rope_scaling *scaling = &settings.scaling;
    bm_rope rope = bm_rope_of(&s->b, &settings, width);
    if (!rope.width)
        return;
    const char *type = bm_rope_type(scaling);
    double original = settings.original_length != 0                    ? settings.original_length
                      : scaling->original_max_position_embeddings != 0 ? scaling->original_max_position_embeddings
                                                                       : settings.length;
    flatten(BM_ROPE_SETTINGS, (const char *)&settings, place, false, s->out);
    bm_json_put_string(s->out, bm_name_of("%s.type", place).text, type ? type : "default");
    bm_json_put_integer(s->out, bm_name_of("%s.width", place).text, width);
    put_real(s, place, "original_length", original);
    put_real(s, place, "factor", scaling->factor != 0 ? scaling->factor : settings.length / fmax(original, 1));
    put_real(s, place, "magnitude", rope.magnitude);
    if (given) /* only the blocks with a width of their own heed it */
        put_real(s, place, "softmax_factor", rope.softmax_factor);
    put_frequencies(s, place, "frequencies", rope, 0);
    put_frequencies(s, place, "divisors", rope, settings.theta);
    settings.scaling.truncate = true;
    put_frequencies(s, place, "rounded_ramp", bm_rope_of(&s->b, &settings, width), 0);
}

/* ---- Sizes that follow from others ---- */

static void complete_attention(const summarising *s) {
    int64_t heads = whole(s, "attention.heads");
    fill_gap(s, "attention.key_heads", heads);
    fill_gap(s, "attention.head_width", whole(s, "model.hidden") / heads);
    fill_gap(s, "attention.value_width", whole(s, "attention.head_width"));
    double width = bm_json_get_real(s->out, "attention.scale_width", 0);
    if (!bm_json_has(s->out, "attention.scale"))
        bm_json_put_real(s->out, "attention.scale",
                         1 / sqrt(width > 0 ? width : (double)bm_max(whole(s, "attention.head_width"), 1)));
}

static void complete_experts(const summarising *s) {
    int64_t groups = whole(s, "experts.router.groups"), shared = whole(s, "experts.shared.count");
    if (groups <= 1 || whole(s, "experts.router.kept_groups") >= groups) { /* all stand */
        bm_json_remove(s->out, "experts.router.groups");
        bm_json_remove(s->out, "experts.router.kept_groups");
        bm_json_remove(s->out, "experts.router.group_scores");
    }
    bm_json_put_integer(s->out, "experts.shared.total_width", shared * whole(s, "experts.shared.width"));
}

static void complete_state_space(const summarising *s) {
    int64_t heads = whole(s, "mamba2.heads");
    fill_gap(s, "mamba2.width", whole(s, "mamba2.expansion") * whole(s, "model.hidden"));
    fill_gap(s, "mamba2.head_width", whole(s, "mamba2.width") / heads);
    bm_json_put_integer(s->out, "mamba2.width", heads * whole(s, "mamba2.head_width"));
    if (whole(s, "mamba2.groups") == 1)
        bm_json_put_boolean(s->out, "mamba2.norm_by_group", true);
    const bm_json *scales = bm_json_get(s->out, "mamba2.input_scales");
    bool idle = true;
    for (size_t i = 0; i < bm_json_count(scales); i++)
        idle &= bm_json_real(bm_json_at(scales, i), 0) == 1;
    if (idle)
        bm_json_remove(s->out, "mamba2.input_scales");
}

/* The inputs of the layer's matrix that brings its dense MLP back to the residual stream. */
static int64_t mlp_width(const summarising *s) {
    const bm_source *source = s->b.network->source;
    for (const bm_weight *weight = source->weights.items; weight < source->weights.items + source->weights.count;
         weight++)
        if (weight->module.layer == s->b.layer && weight->module.role == BM_ROLE_MLP && weight->module.is_matrix &&
            weight->module.writes_residual)
            return weight->module.cols;
    return 0;
}

static void complete(const summarising *s, const bm_block *block) {
    if (block == &BM_GROUPED_ATTENTION)
        complete_attention(s);
    else if (block == &BM_EXPERTS)
        complete_experts(s);
    else if (block == &BM_MAMBA2)
        complete_state_space(s);
    else if (block == &BM_MAMBA)
        fill_gap(s, "mamba.width", whole(s, "mamba.expansion") * whole(s, "model.hidden"));
    else if (block == &BM_MLP && !whole(s, "mlp.width"))
        fill_gap(s, "mlp.width", mlp_width(s));
    bm_name activation = bm_name_of("%s.glu.activation", block->name);
    const char *given = bm_json_get_string(s->out, activation.text);
    if (given && bm_has_word("swish gelu_new", given)) /* other names for the same */
        bm_json_put_string(s->out, activation.text, bm_equal(given, "swish") ? "silu" : "gelu_pytorch_tanh");
}

/* ---- Layers ---- */

static void summarise_sublayer(summarising *s, const bm_sublayer *sublayer) {
    const bm_block *block = sublayer->block;
    const char *before = bm_json_get_string(s->out, "blocks");
    bm_json_put_string(s->out, "blocks", bm_name_of("%.900s%s%s", before, *before ? " " : "", block->name).text);
    flatten(block->settings, sublayer->settings, block->name, false, s->out);
    bm_json_put_boolean(s->out, bm_name_of("%s.norm_before", block->name).text, sublayer->norm_before != NULL);
    bm_json_put_boolean(s->out, bm_name_of("%s.norm_after", block->name).text, sublayer->norm_after != NULL);
    bm_json_put_boolean(s->out, bm_name_of("%s.borrows", block->name).text, sublayer->lender != NULL);
    bm_json_put_integer(s->out, bm_name_of("%s.beside", block->name).text, sublayer->beside);
    put_real(s, block->name, "input_scale", sublayer->input_scale);
    put_real(s, block->name, "output_scale", sublayer->output_scale);
    complete(s, block);
    for (const bm_setting *setting = block->settings; setting->name; setting++)
        if (setting->members == BM_ROPE_SETTINGS)
            summarise_rope(s, block->name, setting->name,
                           *(const bm_rope_settings *)((const char *)sublayer->settings + setting->offset));
}

static void summarise_layer(summarising *s, const bm_forward *forward, const bm_model_settings *model) {
    const bm_weight *embedding = s->b.network->source->embedding;
    bm_json_put_string(s->out, "blocks", "");
    flatten(BM_MODEL_SETTINGS, (const char *)model, "model", false, s->out);
    for (bm_json_member m = bm_json_first(s->out); m.key; m = bm_json_next(m))
        if (!model->layer_inputs.width && bm_starts_with(m.key, "model.layer_inputs."))
            bm_json_remove(s->out, bm_name_of("%s", m.key).text);
    if (embedding)
        bm_json_put_integer(s->out, "model.vocabulary", embedding->module.rows);
    for (size_t place = 0; place < bm_places_in_layer(forward); place++) {
        bm_sublayer sublayer = {0};
        if (!s->b.failed && bm_proceed(&s->b, bm_json_check(s->out, s->b.err)) &&
            bm_describe_sublayer(&s->b, forward, place, &sublayer) && sublayer.block)
            summarise_sublayer(s, &sublayer);
        free(sublayer.settings);
    }
}

/* Layers that are alike share one object. */
static void append_layer(bm_json *layers, bm_json *layer) {
    for (size_t i = bm_json_count(layers); layer && i-- > 0;)
        if (bm_json_equal(bm_json_at(layers, i), layer)) {
            bm_json_free(layer);
            layer = bm_json_share(bm_json_at(layers, i));
            break;
        }
    bm_json_append(layers, layer);
}

bm_json *bm_summarise_arithmetic(const bm_source *source, bm_error *err) {
    bm_network network = {.source = source};
    summarising s = {.b = {.network = &network, .layer = -1, .err = err}};
    bm_forward forward;
    bm_model_settings model;
    bool ok = bm_description_open(source, &forward, err) &&
              (forward.section || bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                                          "%s: its family has no \"forward\" section, from which the format's settings "
                                          "come; a --family file can add one (docs/forward.md)",
                                          source->store->path)) &&
              bm_describe_model(&s.b, &forward, &model);
    bm_json *layers = bm_json_new_array();
    for (s.b.layer = 0; ok && s.b.layer < bm_max(source->layer_count, 1); s.b.layer++) {
        s.out = bm_json_new_object();
        summarise_layer(&s, &forward, &model);
        append_layer(layers, s.out);
        ok = !s.b.failed;
    }
    bm_forward_free(&forward);
    bm_arena_free(&network.arena);
    if (ok && bm_json_check(layers, err))
        return layers;
    bm_json_free(layers);
    return NULL;
}
