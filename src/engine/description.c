#include "engine/description.h"

static const bm_block *const BLOCKS[] = {&BM_GROUPED_ATTENTION,
                                         &BM_LATENT_ATTENTION,
                                         &BM_COMPRESSED_ATTENTION,
                                         &BM_GATED_DELTA_NET,
                                         &BM_KIMI_DELTA_ATTENTION,
                                         &BM_MAMBA,
                                         &BM_MAMBA2,
                                         &BM_SHORT_CONVOLUTION,
                                         &BM_MLP,
                                         &BM_EXPERTS,
                                         &BM_LAUREL};

static const bm_setting NORM_SETTINGS[] = {BM_SETTING(bm_norm_style, epsilon, REAL, .required = true),
                                           BM_SETTING(bm_norm_style, from_one, FLAG),
                                           BM_SETTING(bm_norm_style, centred, FLAG),
                                           BM_SETTING(bm_norm_style, unbiased, FLAG),
                                           {0}};

const bm_setting BM_MODEL_SETTINGS[] = {
    BM_SETTING(bm_model_settings, layers, SIZE, .required = true),
    BM_SETTING(bm_model_settings, hidden, SIZE, .required = true),
    BM_SETTING(bm_model_settings, vocabulary, SIZE),
    BM_SETTING(bm_model_settings, norm, GROUP, .required = true, .members = NORM_SETTINGS),
    BM_SETTING(bm_model_settings, final_norm, TEXT),
    BM_SETTING(bm_model_settings, embedding_scale, REAL, .otherwise = 1),
    BM_SETTING(bm_model_settings, embedding_by_root, FLAG),
    BM_SETTING(bm_model_settings, residual_scale, REAL, .otherwise = 1),
    BM_SETTING(bm_model_settings, logit_scale, REAL, .otherwise = 1),
    BM_SETTING(bm_model_settings, head_bias, FLAG),
    BM_SETTING(bm_model_settings, logit_divisor, REAL, .otherwise = 1),
    BM_SETTING(bm_model_settings, layer_scale, TEXT),
    BM_SETTING(bm_model_settings, logit_cap, REAL),
    BM_SETTING(bm_model_settings, longest, SIZE),
    BM_SETTING(bm_model_settings, diffusion_block, SIZE),
    BM_SETTING(bm_model_settings, streams, GROUP, .members = BM_STREAM_SETTINGS),
    BM_SETTING(bm_model_settings, altup, GROUP, .members = BM_ALTUP_SETTINGS),
    BM_SETTING(bm_model_settings, layer_inputs, GROUP, .members = BM_LAYER_INPUT_SETTINGS),
    {0}};

/* Which layers a sublayer is for. Numbers count from 0, and -1 is a rule that is not given. */
typedef struct {
    const char *has;                /* a tensor that the layer must have */
    int64_t last;                   /* it must be one of the last so many */
    char type[BM_LONGEST_TEXT + 1]; /* the layer's, by the config; unless empty, it overrules the numbers below */
    const char *is;
    int64_t from, before;
    int64_t every, except_every; /* the last of each run of this many layers */
    int64_t runs_from;           /* where one such run starts */
    const bm_json *except;
    const bm_json *among; /* if given, it overrules the other numbers */
    bool from_one;        /* `among` counts from 1 */
} condition;

static const bm_setting CONDITION_SETTINGS[] = {BM_SETTING(condition, has, TEXT),
                                                BM_SETTING(condition, type, WORD),
                                                BM_SETTING(condition, is, TEXT),
                                                BM_SETTING(condition, from, COUNT, .otherwise = -1),
                                                BM_SETTING(condition, before, COUNT, .otherwise = -1),
                                                BM_SETTING(condition, every, SIZE, .otherwise = -1),
                                                BM_SETTING(condition, except_every, SIZE, .otherwise = -1),
                                                BM_SETTING(condition, except, NUMBERS),
                                                BM_SETTING(condition, among, NUMBERS),
                                                BM_SETTING(condition, from_one, FLAG),
                                                BM_SETTING(condition, runs_from, COUNT),
                                                BM_SETTING(condition, last, COUNT, .otherwise = -1),
                                                {0}};

/* What every sublayer may say, beside its block's settings. */
typedef struct {
    const char *block, *like, *scope, *norm_before, *norm_after, *streams, *borrows_from;
    int64_t beside;
    double input_scale, output_scale;
    condition when;
} frame;

static const bm_setting FRAME_SETTINGS[] = {BM_SETTING(frame, block, TEXT, .required = true),
                                            BM_SETTING(frame, like, TEXT),
                                            BM_SETTING(frame, scope, TEXT),
                                            BM_SETTING(frame, norm_before, TEXT),
                                            BM_SETTING(frame, norm_after, TEXT),
                                            BM_SETTING(frame, streams, TEXT),
                                            BM_SETTING(frame, borrows_from, TEXT),
                                            BM_SETTING(frame, beside, COUNT, .otherwise = -1),
                                            BM_SETTING(frame, input_scale, REAL, .otherwise = 1),
                                            BM_SETTING(frame, output_scale, REAL, .otherwise = 1),
                                            BM_SETTING(frame, when, GROUP, .members = CONDITION_SETTINGS),
                                            {0}};

static const bm_json *member(const bm_forward *forward, const char *key) {
    return bm_json_get(forward->section, key);
}

static const bm_block *block_of(const bm_json *sublayer, bm_error *err) {
    const char *names[BM_COUNT(BLOCKS)], *name = bm_json_get_string(sublayer, "block");
    for (size_t i = 0; i < BM_COUNT(BLOCKS); i++)
        names[i] = BLOCKS[i]->name;
    int index = bm_choose("\"block\"", name ? name : "", names, BM_COUNT(names), err);
    if (index < 0)
        err->status = BITMILL_ERROR_INPUT; /* the wrong word was in a file */
    return index < 0 ? NULL : BLOCKS[index];
}

/* ---- Checking ---- */

static bool check_sublayer(const bm_forward *forward, bm_json_member sublayer, bm_error *err) {
    bm_name place = bm_name_of("forward.sublayers.%.100s", sublayer.key);
    const bm_json *when = bm_json_get(sublayer.value, "when");
    const bm_block *block = block_of(sublayer.value, err);
    if (!block)
        return bm_fail_within(err, "%s", place.text);
    if (!bm_settings_check(sublayer.value, block->settings, FRAME_SETTINGS, place.text, err))
        return false;
    if (!bm_json_get(when, "type") != !bm_json_get(when, "is"))
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s.when needs both \"type\" and \"is\", or neither", place.text);
    const char *lender = bm_json_get_string(sublayer.value, "borrows_from");
    if (lender &&
        !(block->lends &&
          bm_equal(block->name, bm_json_get_string(bm_json_get(member(forward, "sublayers"), lender), "block"))))
        return bm_fail(err, BITMILL_ERROR_INPUT,
                       "%s.borrows_from must name a sublayer of the same block, which is attention or latent_attention",
                       place.text);
    return !bm_json_get(sublayer.value, "streams") || bm_json_get(member(forward, "model"), "streams") ||
           bm_fail(err, BITMILL_ERROR_INPUT, "%s has \"streams\", and so forward.model needs them too", place.text);
}

/* A mistake that one sublayer inherits from another is blamed on the one that made it. */
static bool check_sublayers(const bm_forward *forward, bm_error *err) {
    for (int derived = 0; derived <= 1; derived++)
        for (bm_json_member m = bm_json_first(member(forward, "sublayers")); m.key; m = bm_json_next(m))
            if (bm_json_has(m.value, "like") == derived && !check_sublayer(forward, m, err))
                return false;
    return true;
}

static bool check_layer(const bm_forward *forward, bm_error *err) {
    size_t places = bm_places_in_layer(forward);
    if (!places || places > BM_MOST_PLACES)
        return bm_fail(err, BITMILL_ERROR_INPUT, "forward.layer must list from 1 to %d sublayers", BM_MOST_PLACES);
    for (size_t place = 0; place < places; place++) {
        const bm_json *names = bm_json_at(member(forward, "layer"), place);
        for (size_t i = 0; i < bm_listed_count(names); i++) {
            const char *name = bm_json_string(bm_listed_at(names, i));
            const bm_json *sublayer = name ? bm_json_get(member(forward, "sublayers"), name) : NULL;
            if (!sublayer)
                return bm_fail(err, BITMILL_ERROR_INPUT,
                               "item %zu of forward.layer names \"%.100s\", which is not in "
                               "forward.sublayers",
                               place + 1, name ? name : "");
            if (bm_json_get(member(forward, "model"), "streams") && !bm_json_get(sublayer, "streams"))
                return bm_fail(err, BITMILL_ERROR_INPUT,
                               "forward.sublayers.%.100s has no \"streams\", which "
                               "forward.model.streams calls for; add it",
                               name);
        }
    }
    return true;
}

bool bm_description_open(const bm_source *source, bm_forward *forward, bm_error *err) {
    if (!bm_forward_find(source->family, source->config, forward, err))
        return false;
    return !forward->section ||
           (bm_settings_check(member(forward, "model"), BM_MODEL_SETTINGS, NULL, "forward.model", err) &&
            check_sublayers(forward, err) && check_layer(forward, err)) ||
           bm_fail_within(err, "%s", bm_text_string(&forward->origin));
}

/* ---- Reading ---- */

static bool read_settings(bm_builder *b, const bm_json *written, const bm_setting *table, void *out) {
    return !b->failed &&
           bm_proceed(b, bm_settings_read(written, table, b->network->source->text_config, b->layer, out, b->err));
}

bool bm_describe_model(bm_builder *b, const bm_forward *forward, bm_model_settings *model) {
    const bm_json *config = b->network->source->text_config;
    return read_settings(b, member(forward, "model"), BM_MODEL_SETTINGS, model) &&
           bm_proceed(b, bm_settings_restrict(member(forward, "only"), config, model->layers, b->err));
}

static bool lists_number(const bm_json *list, int64_t number) {
    for (size_t i = 0; i < bm_json_count(list); i++)
        if (bm_json_integer(bm_json_at(list, i), -1) == number)
            return true;
    return false;
}

static bool holds(const bm_builder *b, const condition *when) {
    int64_t layer = b->layer;
    if ((when->has && !bm_find_weight(b, when->has)) ||
        (when->last >= 0 && layer < b->network->source->layer_count - when->last))
        return false;
    if (*when->type)
        return when->is && bm_has_word(when->is, when->type);
    if (when->among)
        return lists_number(when->among, layer + when->from_one);
    if (lists_number(when->except, layer))
        return false;
    bool by_number = when->from >= 0 || when->before >= 0 || when->every > 0 || when->except_every > 0;
    return (by_number || !when->is) && layer >= when->from && (when->before < 0 || layer < when->before) &&
           (when->every <= 0 || (layer + 1 - when->runs_from) % when->every == 0) &&
           (when->except_every <= 0 || (layer + 1 - when->runs_from) % when->except_every != 0);
}

size_t bm_places_in_layer(const bm_forward *forward) {
    return bm_json_count(member(forward, "layer"));
}

/* The name of the first sublayer at the place whose condition holds, with its frame. NULL for none, or after a failure.
 */
static const char *choose_sublayer(bm_builder *b, const bm_forward *forward, size_t place, frame *f) {
    const bm_json *names = bm_json_at(member(forward, "layer"), place);
    for (size_t i = 0; i < bm_listed_count(names); i++) {
        const char *name = bm_json_string(bm_listed_at(names, i));
        if (read_settings(b, bm_json_get(member(forward, "sublayers"), name), FRAME_SETTINGS, f) && holds(b, &f->when))
            return name;
    }
    return NULL;
}

bool bm_describe_sublayer(bm_builder *b, const bm_forward *forward, size_t place, bm_sublayer *sublayer) {
    frame f;
    const char *name = choose_sublayer(b, forward, place, &f);
    *sublayer = (bm_sublayer){0};
    if (!name)
        return !b->failed;
    const bm_json *written = bm_json_get(member(forward, "sublayers"), name);
    const bm_block *block = block_of(written, b->err);
    void *settings = block ? bm_allocate_zeroed(1, block->settings_size, b->err) : NULL;
    *sublayer = (bm_sublayer){block, settings,       f.scope,  f.norm_before, f.norm_after,  f.streams,
                              name,  f.borrows_from, f.beside, f.input_scale, f.output_scale};
    return bm_proceed(b, settings) && block && read_settings(b, written, block->settings, settings);
}

static bool is_lender(const bm_forward *forward, const char *name) {
    for (bm_json_member m = bm_json_first(member(forward, "sublayers")); m.key; m = bm_json_next(m))
        if (bm_equal(bm_json_get_string(m.value, "borrows_from"), name))
            return true;
    return false;
}

int32_t bm_last_borrower(bm_builder *b, const bm_forward *forward, size_t place, const char *name) {
    const int32_t own = b->layer, end = is_lender(forward, name) ? b->network->source->layer_count : 0;
    int32_t last = 0;
    while (++b->layer < end) {
        frame f;
        const char *later = choose_sublayer(b, forward, place, &f);
        if (bm_equal(later, name))
            break;
        last = later && bm_equal(f.borrows_from, name) ? b->layer : last;
    }
    b->layer = own;
    return last;
}
