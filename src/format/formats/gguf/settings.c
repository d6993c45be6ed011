/* llama.cpp computes by an architecture's name and the keys under it, and silently assumes whatever is missing. One
 * table ties those keys to the settings of a family's "forward" section, in both directions:
 *
 *   config.json --the section--> settings --KEYS--> GGUF's keys --KEYS--> settings --the section's keys--> a config
 *
 * Each step takes what it understands out of its input. Whatever is left over would be lost, and so is refused. */
#include "format/formats/gguf/gguf.h"

#include "base/schema.h"
#include "base/sizes.h"
#include "format/list.h"
#include "model/forward.h"
#include "model/settings.h"

#include <math.h>
#include <stdlib.h>

typedef enum presence {
    ALWAYS, /* a model without it is refused */
    IF_SET,
    IF_HEEDED /* by the architecture, as its "heeds" says; it is then written even where it is 1 */
} presence;

static const struct {
    const char *key, *setting;
    bool real;
    presence presence;
} KEYS[] = {
    {"block_count", "model.layers", false, ALWAYS},
    {"context_length", "attention.rope.length", false, ALWAYS},
    {"embedding_length", "model.hidden", false, ALWAYS},
    {"vocab_size", "model.vocabulary", false, IF_SET},
    {"feed_forward_length", "mlp.width", false, IF_SET},
    {"attention.head_count", "attention.heads", false, ALWAYS},
    {"attention.head_count_kv", "attention.key_heads", false, IF_SET},
    {"attention.key_length", "attention.head_width", false, IF_SET},
    {"attention.layer_norm_rms_epsilon", "model.norm.epsilon", true, ALWAYS},
    {"rope.freq_base", "attention.rope.theta", true, IF_SET},
    {"expert_count", "experts.count", false, IF_SET},
    {"expert_used_count", "experts.router.chosen", false, IF_SET},
    {"expert_feed_forward_length", "experts.width", false, IF_SET},
    {"attention.scale", "attention.scale", true, IF_HEEDED},
    {"embedding_scale", "model.embedding_scale", true, IF_HEEDED},
    {"residual_scale", "model.residual_scale", true, IF_HEEDED},
    {"logit_scale", "model.logit_divisor", true, IF_HEEDED},
};

/* Settings that GGUF states by having a tensor. An architecture has a place for one only if it heeds the setting. */
static const char *const BIASES[][2] = {{"attention.bias", "blk.0.attn_q.bias"},
                                        {"attention.output_bias", "blk.0.attn_output.bias"},
                                        {"mlp.bias", "blk.0.ffn_up.bias"}};

/* By how much each of RoPE's frequencies is divided. */
static const char DIVISORS[] = "rope_freqs.weight";

#define SCALING "attention.rope.scaling."

static const bm_json *target_in(const bm_json *file) {
    return bm_json_get(bm_json_get(file, "targets"), BM_FORMAT_GGUF.convention->target);
}

const bm_json *bm_gguf_target(const bm_family *family, const char *model_type) {
    for (size_t i = 0; model_type && i < family->targets.sections.count; i++) {
        const bm_json *section = family->targets.sections.items[i].json;
        if (bm_json_get(section, "architecture") && bm_json_lists(bm_json_get(section, "model_types"), model_type))
            return section;
    }
    return NULL;
}

static bool heeds(const bm_json *target, const char *setting) {
    return bm_json_lists(bm_json_get(target, "heeds"), setting);
}

static double take(bm_json *object, const char *key, double otherwise) {
    double value = bm_json_get_real(object, key, otherwise);
    bm_json_remove(object, key);
    return value;
}

/* ---- Writing ---- */

typedef struct writing {
    const bm_describing *model;
    const bm_json *target;
    bm_json *settings; /* those that are yet to be written */
    bm_metadata *metadata;
    int64_t head_width;
} writing;

static void put(const writing *w, const char *key, double value, bool real) {
    bm_name name = bm_name_of("%s.%s", bm_json_get_string(w->target, "architecture"), key);
    bm_json_put(w->metadata->values, name.text,
                real ? bm_json_new_real(value) : bm_json_new_integer((int64_t)fmin(fmax(value, 0), INT32_MAX)));
}

static bool refuse(const writing *w, const char *setting, const bm_json *value, bm_error *err) {
    bm_text shown = {0};
    bm_json_write(value, (bm_json_style){0}, &shown, err);
    bm_error_set(
        err, BITMILL_ERROR_UNSUPPORTED,
        "%s: by its config.json, %s is %.100s, which llama.cpp's architecture '%.100s' cannot be told, so it would "
        "compute another model; choose another format",
        w->model->store->path, setting, value ? bm_text_string(&shown) : "not set",
        bm_json_get_string(w->target, "architecture"));
    bm_text_free(&shown);
    return false;
}

static void fill_gap(bm_json *settings, const char *setting, int64_t value) {
    if (!bm_json_has(settings, setting))
        bm_json_put_integer(settings, setting, value);
}

/* Llama 3: waves that turn often within the original length stay, and those that turn seldom are stretched. */
static void write_divisors(const writing *w, double factor, double length) {
    double low = take(w->settings, SCALING "low_freq_factor", 0),
           high = take(w->settings, SCALING "high_freq_factor", 0);
    double theta = bm_json_get_real(w->settings, "attention.rope.theta", 1);
    w->metadata->vector_name = DIVISORS;
    for (int64_t i = 0; i < w->head_width; i += 2) {
        double turns = length * pow(theta, -(double)i / (double)w->head_width) / (2 * M_PI);
        double share = fmin(fmax((high - turns) / (high - low), 0), 1);
        float divisor = (float)(1 / (1 - share + share / factor));
        bm_text_append_bytes(&w->metadata->vector, &divisor, sizeof divisor);
    }
}

static bool write_scaling(const writing *w, bm_error *err) {
    bm_json *settings = w->settings;
    const bm_json *given = bm_json_get(settings, SCALING "rope_type");
    given = given ? given : bm_json_get(settings, SCALING "type");
    const char *type = given ? bm_json_string(given) : "default";
    double length = bm_json_get_real(settings, "attention.rope.length", 0);
    double original = take(settings, "attention.rope.original_length",
                           take(settings, SCALING "original_max_position_embeddings", length));
    double factor = take(settings, SCALING "factor", length / original);
    if (bm_has_word("linear yarn", type)) {
        bm_json_put_string(w->metadata->values,
                           bm_name_of("%s.rope.scaling.type", bm_json_get_string(w->target, "architecture")).text,
                           type);
        put(w, "rope.scaling.factor", factor, true);
        if (bm_equal(type, "yarn"))
            put(w, "rope.scaling.original_context_length", original, false);
    } else if (bm_equal(type, "llama3") && heeds(w->target, "attention.rope.scaling")) {
        write_divisors(w, factor, original);
    } else if (!bm_has_word("default dynamic", type)) { /* the latter changes nothing within the context length */
        return refuse(w, "RoPE's scaling", given, err);
    }
    bm_json_remove(settings, SCALING "rope_type");
    bm_json_remove(settings, SCALING "type");
    return bm_text_check(&w->metadata->vector, err);
}

/* Up to the length of its window, a model that has one computes what a model without it does. */
static void shorten_to_window(const writing *w) {
    double window = take(w->settings, "attention.window", INFINITY);
    if (window >= bm_json_get_real(w->settings, "attention.rope.length", 0))
        return;
    bm_json_put_real(w->settings, "attention.rope.length", window);
    bm_warn(w->model->observer,
            "llama.cpp has no sliding window for this model, so the file states the window's %.0f tokens as its "
            "context length",
            window);
}

static void take_implied(const writing *w) {
    bm_json *settings = w->settings;
    for (size_t i = 0; i < BM_COUNT(BIASES); i++)
        if (heeds(w->target, BIASES[i][0]))
            bm_json_remove(settings, BIASES[i][0]);
    for (bm_json_member m = bm_json_first(settings); m.key; m = bm_json_next(m))
        if ((bm_ends_with(m.key, ".activation") && bm_equal(bm_json_string(m.value), "swish")) ||
            bm_equal(bm_json_string(m.value), "attention mlp") ||
            bm_equal(bm_json_string(m.value), "attention experts"))
            bm_json_remove(settings, bm_name_of("%s", m.key).text);
}

bool bm_gguf_write_settings(const bm_describing *model, const bm_json *target, bm_metadata *metadata, bm_error *err) {
    bm_json *settings = model->arithmetic;
    int64_t heads = bm_json_get_integer(settings, "attention.heads", 1);
    fill_gap(settings, "attention.head_width", bm_json_get_integer(settings, "model.hidden", 0) / heads);
    fill_gap(settings, "attention.key_heads", heads);
    fill_gap(settings, "model.vocabulary", model->vocabulary);
    fill_gap(settings, "mlp.width", bm_json_get_integer(settings, "experts.width", 0));
    writing w = {model, target, settings, metadata, bm_json_get_integer(settings, "attention.head_width", 0)};
    if (!bm_json_get_integer(settings, "mlp.width", 0))
        return refuse(&w, "the width of its MLP", NULL, err);
    if (!write_scaling(&w, err))
        return false;
    shorten_to_window(&w);
    for (size_t i = 0; i < BM_COUNT(KEYS); i++) {
        bool set = bm_json_has(settings, KEYS[i].setting);
        if (KEYS[i].presence == ALWAYS && !set)
            return refuse(&w, KEYS[i].setting, NULL, err);
        if (KEYS[i].presence == IF_HEEDED ? heeds(target, KEYS[i].setting) : set)
            put(&w, KEYS[i].key, take(settings, KEYS[i].setting, 1), KEYS[i].real);
    }
    put(&w, "attention.value_length", (double)w.head_width, false);
    put(&w, "rope.dimension_count", (double)w.head_width, false);
    metadata->paired_rows = bm_json_get_boolean(target, "pairs_rows", false) ? (int32_t)w.head_width : 0;
    take_implied(&w);
    bm_json_member left = bm_json_first(settings);
    return !left.key || refuse(&w, left.key, left.value, err);
}

/* ---- Reading ---- */

typedef struct reading {
    bm_store *store;
    const bm_json *target, *section; /* the family's for llama.cpp, and its "forward" */
    bm_json *keys;                   /* those of the architecture that are yet to be read, without its name */
    bm_json *config;
} reading;

static const bm_json *sublayer_of(const bm_json *section, const char *block) {
    for (bm_json_member m = bm_json_first(bm_json_get(section, "sublayers")); m.key; m = bm_json_next(m))
        if (bm_equal(bm_json_get_string(m.value, "block"), block))
            return m.value;
    return NULL;
}

/* Takes `value`, and puts it under the last of the config's keys that the setting reads, if it reads any. */
static void set(const reading *r, const char *setting, bm_json *value) {
    bm_name path = bm_name_of("%s", setting);
    char *rest = NULL;
    const char *first = strtok_r(path.text, ".", &rest);
    const bm_json *written = bm_equal(first, "model") ? bm_json_get(r->section, first) : sublayer_of(r->section, first);
    for (const char *step; (step = strtok_r(NULL, ".", &rest));)
        written = bm_json_get(written, step);
    const bm_json *keys = bm_json_get(written, "key");
    const char *key = bm_json_string(bm_listed_at(keys, bm_listed_count(keys) - 1));
    if (key)
        bm_json_put(r->config, key, value);
    else
        bm_json_free(value);
}

/* The forward pass knows a divisor for each frequency as LongRoPE's, within the original length. */
static bool read_divisors(const reading *r, const bm_tensor *tensor, double length, bm_json *scaling, bm_error *err) {
    if (tensor->dtype != BM_F32 || tensor->rank != 1 || tensor->shape[0] > UINT16_MAX)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s: %s is not a short vector of F32", r->store->path, DIVISORS);
    float *divisors = bm_allocate(tensor->shape[0], sizeof *divisors, err);
    bool ok = divisors && bm_store_read(r->store, tensor, 0, divisors, tensor->bytes, err);
    bm_json *list = bm_json_put(scaling, "short_factor", bm_json_new_array());
    for (int64_t i = 0; ok && i < tensor->shape[0]; i++)
        bm_json_append(list, bm_json_new_real(divisors[i]));
    free(divisors);
    bm_json_put_string(scaling, "rope_type", "longrope");
    bm_json_put_real(scaling, "attention_factor", 1);
    bm_json_put_real(scaling, "original_max_position_embeddings", length);
    return ok && bm_store_forget(r->store, tensor, err);
}

static bool read_scaling(const reading *r, bm_error *err) {
    const bm_tensor *divisors = heeds(r->target, "attention.rope.scaling") ? bm_store_find(r->store, DIVISORS) : NULL;
    const char *type = bm_json_get_string(r->keys, "rope.scaling.type");
    double length = bm_json_get_real(r->keys, "context_length", 0);
    bm_json *scaling = bm_json_new_object();
    bool ok = !divisors || read_divisors(r, divisors, length, scaling, err);
    if (bm_equal(type, "none") || (!divisors && type && bm_has_word("linear yarn", type))) {
        bm_json_put_string(scaling, "rope_type", bm_equal(type, "none") ? divisors ? "longrope" : "default" : type);
        bm_json_put_real(scaling, "factor", take(r->keys, "rope.scaling.factor", 1));
        bm_json_put_real(scaling, "original_max_position_embeddings",
                         take(r->keys, "rope.scaling.original_context_length", length));
        bm_json_remove(r->keys, "rope.scaling.type");
    }
    bm_json_remove(r->keys, "rope.scaling.finetuned"); /* a remark */
    set(r, "attention.rope.scaling", scaling);
    return ok;
}

/* Leaves in `keys` what bitmill cannot follow. Where a key is absent, llama.cpp's default is put, not the config's. */
static bool read_keys(const reading *r, bm_error *err) {
    bm_json *keys = r->keys;
    int64_t heads = bm_max(1, bm_json_get_integer(keys, "attention.head_count", 1));
    fill_gap(keys, "attention.key_length", bm_json_get_integer(keys, "embedding_length", 0) / heads);
    fill_gap(keys, "attention.head_count_kv", heads);
    fill_gap(keys, "rope.freq_base", 10000);
    if (bm_json_get_integer(keys, "expert_count", 0))
        fill_gap(keys, "expert_feed_forward_length", bm_json_get_integer(keys, "feed_forward_length", 0));
    int64_t width = bm_min(bm_max(bm_json_get_integer(keys, "attention.key_length", 0), 0), INT32_MAX);
    if (heeds(r->target, "attention.scale") && bm_json_get_real(keys, "attention.scale", 0) == 0)
        bm_json_put_real(keys, "attention.scale", 1 / sqrt((double)bm_max(width, 1)));
    if (!read_scaling(r, err))
        return false;
    for (size_t i = 0; i < BM_COUNT(KEYS); i++) {
        if (KEYS[i].presence == IF_HEEDED && !heeds(r->target, KEYS[i].setting))
            continue;
        if (bm_json_get_real(keys, KEYS[i].key, 0) != 0)
            set(r, KEYS[i].setting, bm_json_copy(bm_json_get(keys, KEYS[i].key)));
        bm_json_remove(keys, KEYS[i].key);
    }
    for (bm_json_member m = bm_json_first(keys); m.key; m = bm_json_next(m))
        if (bm_json_real(m.value, -1) ==
            (bm_has_word("attention.value_length rope.dimension_count", m.key) ? (double)width : 0))
            bm_json_remove(keys, bm_name_of("%s", m.key).text);
    for (size_t i = 0; i < BM_COUNT(BIASES); i++)
        set(r, BIASES[i][0], bm_json_new_boolean(bm_store_find(r->store, BIASES[i][1]) != NULL));
    set(r, "experts.router.normalised", bm_json_new_boolean(true));
    bm_json_put_boolean(r->config, "tie_word_embeddings", !bm_store_find(r->store, "output.weight"));
    r->store->metadata.paired_rows = bm_json_get_boolean(r->target, "pairs_rows", false) ? (int32_t)width : 0;
    return true;
}

/* Several families may share an architecture, and then differ in having experts. Leaves `forward` empty if none fits.
 * `any` holds only outlines of the built-in files, so each candidate is loaded into `family`, which `forward` borrows.
 */
static bool find_family(reading *r, const bm_family *any, const bm_names *files, const char *architecture,
                        bm_family **family, bm_forward *forward, bm_error *err) {
    bool routed = bm_json_get_integer(r->keys, "expert_count", 0) > 0;
    for (size_t i = 0; i < bm_json_count(any->data); i++) {
        r->target = target_in(bm_json_at(any->data, i));
        const char *type = bm_json_string(bm_json_at(bm_json_get(r->target, "model_types"), 0));
        if (!type || !bm_equal(bm_json_get_string(r->target, "architecture"), architecture))
            continue;
        bm_json_put_string(r->config, "model_type", type);
        bm_family_free(*family);
        if (!(*family = bm_family_for(r->config, files, err)) || !bm_forward_find(*family, r->config, forward, err))
            return false;
        if ((r->section = forward->section) && routed == (sublayer_of(r->section, "experts") != NULL))
            return true;
        bm_forward_free(forward);
        *forward = (bm_forward){0};
    }
    return true;
}

static bm_json *keys_of(const bm_metadata *metadata, const char *architecture) {
    bm_json *keys = bm_json_new_object();
    bm_name prefix = bm_name_of("%.100s.", architecture);
    for (bm_json_member m = bm_json_first(metadata->values); m.key; m = bm_json_next(m))
        if (bm_starts_with(m.key, prefix.text))
            bm_json_put_copy(keys, m.key + strlen(prefix.text), m.value);
    for (size_t i = 0; i < metadata->lists.count; i++)
        if (bm_starts_with(metadata->lists.items[i].key, prefix.text))
            bm_json_put_null(keys, bm_name_of("%s as a list", metadata->lists.items[i].key + strlen(prefix.text)).text);
    return keys;
}

bool bm_gguf_read_settings(bm_store *store, const bm_names *family_files, bm_error *err) {
    const char *architecture = bm_json_get_string(store->metadata.values, "general.architecture");
    if (!architecture)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "%s: it has no general.architecture, so it is no model; an imatrix goes with --stats",
                       store->path);
    bm_json_free(store->config);
    store->config = bm_json_new_object();
    reading r = {.store = store, .keys = keys_of(&store->metadata, architecture), .config = store->config};
    bm_family *any = bm_family_for(NULL, family_files, err), *family = NULL;
    bm_forward forward = {0};
    bool ok = any && bm_json_check(r.keys, err) &&
              find_family(&r, any, family_files, architecture, &family, &forward, err) &&
              (!forward.section || read_keys(&r, err));
    const char *left = forward.section ? bm_json_first(r.keys).key : NULL;
    if (!forward.section || left) {
        bm_json_free(store->config);
        store->config = bm_json_new_object();
        bm_json_put_string(
            store->config, "model_type",
            bm_name_of("%.40s in GGUF%s%.45s", architecture, left ? ", with " : "", left ? left : "").text);
    }
    bm_forward_free(&forward);
    bm_family_free(family);
    bm_family_free(any);
    bm_json_free(r.keys);
    return ok && bm_json_check(store->config, err);
}
