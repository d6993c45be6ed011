/* How a checkpoint's config.json and float types differ from its source's. */
#include "check/steps.h"

#include "base/sizes.h"
#include "model/config_keys.h"
#include "store/named_files.h"

#include <math.h>

/* What tools rewrite as they save, or other checks judge. So is any key that starts with an underscore. */
static const char INCIDENTAL[] = "transformers_version use_cache torch_dtype dtype tie_word_embeddings expert_dtype "
                                 "name_or_path return_dict output_attentions output_hidden_states";

/* transformers 5 saves these as one section, "rope_parameters". */
static const char *const ROPE_KEYS[] = {"rope_theta", "partial_rotary_factor", "rope_scaling", "rope_parameters"};

/* Settings of the arithmetic that no tensor's shape would give away. */
static const char *const ARITHMETIC[] = {
    "*_eps",         "*_epsilon",  "hidden_act*",     "activation_function", "*_multiplier",        "*_scaling",
    "*_softcapping", "*_scalar",   "*scaling_factor", "layer_types",         "num_experts_per_tok", "norm_topk_prob",
    "scoring_func",  "topk_group", "n_group",         "swiglu_limit",        "num_*_heads",         "head_dim"};

/* Names for one setting, of which tools may save either. */
static const char *const SYNONYMS[] = {BM_EXPERT_KEYS, BM_LAYER_KEYS, "type rope_type"};

#define USUAL_ROPE_THETA 10000

typedef struct walk {
    bm_findings *findings; /* NULL while mending */
    const bm_json *top;    /* the model's config */
    int64_t restored;
} walk;

static bool is_among(const char *key, const char *const *globs, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (bm_glob_match(globs[i], key))
            return true;
    return false;
}

static bool is_passed_over(const char *key) {
    for (const char *const *other = BM_QUANTIZATION_KEYS; *other; other++)
        if (bm_equal(*other, key))
            return true;
    return *key == '_' || bm_has_word(INCIDENTAL, key) || bm_is_key_of_named_files(key) ||
           is_among(key, ROPE_KEYS, BM_COUNT(ROPE_KEYS));
}

static bool is_promise(const char *key) {
    for (size_t i = 0; i < BM_PROMISE_COUNT; i++)
        if (bm_equal(BM_PROMISES[i].key, key))
            return true;
    return false;
}

static bm_json *setting_of(const bm_json *section, const char *key) {
    for (size_t i = 0; !bm_json_get(section, key) && i < BM_COUNT(SYNONYMS); i++)
        for (bm_json_member m = bm_json_first(section); m.key && bm_has_word(SYNONYMS[i], key); m = bm_json_next(m))
            if (bm_has_word(SYNONYMS[i], m.key))
                return m.value;
    return bm_json_get(section, key);
}

/* 4 is 4.0, and one token's id is a list of one. */
static bool is_same(const bm_json *a, const bm_json *b) {
    bool lists[] = {bm_json_type_of(a) == BM_JSON_ARRAY, bm_json_type_of(b) == BM_JSON_ARRAY};
    if (!lists[0] && !lists[1])
        return bm_json_real(a, NAN) == bm_json_real(b, NAN) || bm_json_equal(a, b);
    size_t count = lists[0] ? bm_json_count(a) : 1;
    bool same = count == (lists[1] ? bm_json_count(b) : 1);
    for (size_t i = 0; same && i < count; i++)
        same = is_same(lists[0] ? bm_json_at(a, i) : a, lists[1] ? bm_json_at(b, i) : b);
    return same;
}

static bm_name show(const bm_json *value) {
    bm_text text = {0};
    bm_error ignored;
    bm_name shown = bm_name_of("%.200s", value && bm_json_write(value, (bm_json_style){.ascii = true}, &text, &ignored)
                                             ? bm_text_string(&text)
                                             : "absent");
    bm_text_free(&text);
    return shown;
}

static void report(const walk *w, const char *path, const char *key, const bm_json *own, const bm_json *source,
                   bm_severity severity) {
    if (w->findings)
        bm_report(w->findings, BM_CONFIG_DRIFT, severity, bm_name_of("config.json: %s%s", path, key).text,
                  "it is %s, and in the source %s", show(own).text, show(source).text);
}

/* ---- Rotary embeddings ---- */

static const bm_json *rope_section(const bm_json *section) {
    const bm_json *scaling = bm_json_get(section, "rope_scaling");
    return scaling ? scaling : bm_json_get(section, "rope_parameters");
}

static const bm_json *rope_setting(const bm_json *section, const char *key) {
    const bm_json *inner = bm_json_get(rope_section(section), key);
    return inner ? inner : bm_json_get(section, key);
}

/* Whether `own` has each of the source's parameters, but for those that may also stand outside the section. */
static bool keeps_parameters(const bm_json *own, const bm_json *source) {
    for (bm_json_member m = bm_json_first(source); m.key; m = bm_json_next(m)) {
        const char *text = bm_json_string(m.value);
        bool plain = text && bm_has_word("default mrope", text) && !setting_of(own, m.key);
        bool renamed = bm_equal(text, "mrope") && bm_equal(bm_json_string(setting_of(own, m.key)), "default");
        if (m.value && !plain && !renamed && !is_among(m.key, ROPE_KEYS, BM_COUNT(ROPE_KEYS)) &&
            !is_same(setting_of(own, m.key), m.value))
            return false;
    }
    return true;
}

/* transformers 5 gives each kind of layer a section of its own, from keys that differ by family. */
static bool is_by_layer_kind(const bm_json *rope) {
    return bm_json_type_of(bm_json_first(rope).value) == BM_JSON_OBJECT;
}

static void compare_rope(walk *w, const char *path, bm_json *own, const bm_json *source) {
    const bm_json *here = rope_section(own), *there = rope_section(source);
    if (here && is_by_layer_kind(here) != is_by_layer_kind(there))
        return;
    bool differs = !keeps_parameters(here, there);
    if (differs || (!there && !keeps_parameters(NULL, here))) /* a context may be extended on purpose */
        report(w, path, bm_json_get(source, "rope_parameters") ? "rope_parameters" : "rope_scaling", here, there,
               differs ? BM_ERROR : BM_WARNING);
    for (size_t i = 0; i < 2; i++) {
        const bm_json *mine = rope_setting(own, ROPE_KEYS[i]), *theirs = rope_setting(source, ROPE_KEYS[i]);
        if (!theirs || is_same(mine, theirs) || (!mine && bm_json_real(theirs, 0) == (i ? 1 : USUAL_ROPE_THETA)))
            continue;
        report(w, path, ROPE_KEYS[i], mine, theirs, BM_ERROR);
        differs = true;
    }
    for (size_t i = 0; differs && !w->findings && i < BM_COUNT(ROPE_KEYS); i++) {
        bm_json_remove(own, ROPE_KEYS[i]);
        if (bm_json_has(source, ROPE_KEYS[i]))
            bm_json_put_copy(own, ROPE_KEYS[i], bm_json_get(source, ROPE_KEYS[i]));
    }
    w->restored += differs;
}

/* ---- Every other key ---- */

/* A key that is gone may only have had its default value, which bitmill cannot know, so that is never an error. */
static void compare_sections(walk *w, const char *path, bm_json *own, const bm_json *source, const bm_json *wanted) {
    const bm_json *text = bm_text_config(w->top);
    bm_json *inner = own == w->top && bm_text_config(source) == source ? (bm_json *)text : own;
    if (bm_text_config(source) == source)
        compare_rope(w, path, inner, source);
    for (bm_json_member m = bm_json_first(source); m.key; m = bm_json_next(m)) {
        bm_json *mine = setting_of(own, m.key);
        if (!mine && (own == w->top || own == text)) /* tools move keys into the text section, and out of it */
            mine = setting_of(own == text ? w->top : text, m.key);
        bool is_section = bm_json_type_of(m.value) == BM_JSON_OBJECT;
        if (!mine && m.value == bm_text_config(source))
            mine = own;
        if (!m.value || is_passed_over(m.key) || (is_promise(m.key) && !(is_section && mine)) || is_same(mine, m.value))
            continue;
        if (is_section && bm_json_type_of(mine) == BM_JSON_OBJECT) {
            compare_sections(w, bm_name_of("%s%s.", path, m.key).text, mine, m.value, bm_json_get(wanted, m.key));
            continue;
        }
        if (mine && wanted && is_same(mine, bm_json_get(wanted, m.key)))
            continue;
        bool grave = mine && is_among(m.key, ARITHMETIC, BM_COUNT(ARITHMETIC));
        report(w, path, m.key, mine, m.value, grave ? BM_ERROR : BM_WARNING);
        if (!w->findings && (grave || !mine)) {
            bm_json_put_copy(setting_of(own, m.key) ? own : inner, m.key, m.value);
            w->restored++;
        }
    }
}

/* What the model's runtime needs in place of a source's value is no difference. */
static void compare_configs(const bm_audit *audit, walk *w, bm_json *config) {
    bm_json *wanted = audit->model->naming ? bm_json_copy(audit->original->config) : NULL;
    if (wanted)
        bm_add_config_keys(audit->model->naming, wanted);
    compare_sections(w, "", config, audit->original->config, wanted);
    bm_json_free(wanted);
}

static bool hides_head(const bm_audit *audit) {
    return audit->model->tied && audit->model->head && audit->original->head && !audit->original->tied;
}

int64_t bm_restore_config(const bm_audit *audit, bm_json *config) {
    walk w = {.top = config, .restored = hides_head(audit)};
    compare_configs(audit, &w, config);
    if (hides_head(audit)) {
        bm_json_put_boolean(config, "tie_word_embeddings", false);
        bm_json_put_boolean((bm_json *)bm_text_config(config), "tie_word_embeddings", false);
    }
    return w.restored;
}

/* ---- Types ---- */

static const char *declared_type(const bm_source *model) {
    const bm_json *sections[] = {model->config, model->text_config};
    for (size_t i = 0; i < 2 * BM_COUNT(sections); i++) {
        const char *name = bm_json_get_string(sections[i / 2], i % 2 ? "torch_dtype" : "dtype");
        if (name)
            return name;
    }
    return NULL;
}

/* Runtimes compute in the declared type, and the activations of a model that was trained in BF16 may overflow F16. */
static void compare_declared_types(bm_audit *audit) {
    const char *own = declared_type(audit->model), *source = declared_type(audit->original);
    if (source && !bm_equal(own, source))
        bm_report(&audit->findings, BM_TYPE_CHANGED, !own || bm_equal(own, "float16") ? BM_WARNING : BM_NOTE,
                  "config.json: dtype", "it is %.100s, and in the source %.100s", own ? own : "absent", source);
}

static void compare_stored_types(bm_audit *audit) {
    const bm_source *model = audit->model;
    for (size_t i = 0; i < model->weights.count; i++) {
        const bm_weight *weight = &model->weights.items[i];
        bm_matrix matrix;
        const bm_weight *source = weight->stored->format ? NULL : bm_counterpart(audit->original, weight, 0, &matrix);
        if (!source || source->stored->format)
            continue;
        const bm_tensor *tensor = weight->stored->parts[0];
        bm_dtype was = source->stored->parts[0]->dtype;
        if (was == tensor->dtype || !bm_dtype_is_plain_float(was) || tensor->dtype == BM_F32)
            continue;
        /* What the model's makers kept wider than the rest, they kept so for a reason. */
        bool matters = (was == BM_F32 && audit->original->dtype != BM_F32) || tensor->dtype != model->dtype;
        bm_report(&audit->findings, BM_TYPE_CHANGED, matters ? BM_WARNING : BM_NOTE, tensor->name,
                  "it is %s, and in the source %s", bm_dtype_name(tensor->dtype), bm_dtype_name(was));
    }
}

void bm_check_drift(bm_audit *audit) {
    const bm_source *model = audit->model, *original = audit->original;
    if (!original)
        return;
    compare_stored_types(audit);
    if (!model->config || !original->config || model->store->container->own_model_code)
        return;
    compare_configs(audit, &(walk){&audit->findings, model->config, 0}, (bm_json *)model->config);
    compare_declared_types(audit);
    if (hides_head(audit))
        bm_report(&audit->findings, BM_CONFIG_DRIFT, BM_ERROR, "config.json: tie_word_embeddings",
                  "it is true, so loaders put the embedding in the place of the head, and in the source false");
}
