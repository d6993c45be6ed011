/* From a model's arithmetic to GGUF's keys, and the proof that llama.cpp will compute the same: see formulas.h. */
#include "format/formats/gguf/formulas.h"

#include "base/sizes.h"
#include "model/arithmetic.h"

#include <math.h>

typedef struct writing {
    const bm_describing *model;
    const char *architecture;
    bm_json *keys;  /* without the architecture's name; none is null */
    int64_t window; /* the shortest that llama.cpp has otherwise than the model; 0 if it has all alike */
    bool rounds_ramp;
    bm_error *err;
} writing;

/* Of two names, the second is for a model with experts. */
static bm_name architecture_of(const bm_describing *model) {
    const char *names = bm_json_string(bm_lineage_setting(bm_gguf_naming(model->family), "architecture"));
    for (size_t i = 0; strchr(names, ' ') && i < bm_json_count(model->arithmetic); i++)
        if (bm_json_has(bm_json_at(model->arithmetic, i), "experts.count"))
            names = strchr(names, ' ') + 1;
    return bm_name_of("%.*s", (int)bm_min((int64_t)strcspn(names, " "), 100), names);
}

/* ---- The proof ---- */

static bm_name show(const bm_json *value) {
    bm_text text = {0};
    bm_error ignored;
    if (value)
        bm_json_write(value, (bm_json_style){0}, &text, &ignored);
    bm_name shown = bm_json_type_of(value) == BM_JSON_REAL
                        ? bm_name_of("%g", bm_json_real(value, 0))
                        : bm_name_of("%.100s", value ? bm_text_string(&text) : "not set");
    bm_text_free(&text);
    return shown;
}

static bool judge(writing *w, size_t layer, const bm_json *own, const bm_json *theirs, const char *setting) {
    const bm_json *a = bm_json_get(own, setting), *b = bm_json_get(theirs, setting);
    if (bm_has_word("attention.window attention.chunk", setting)) {
        const int64_t lengths[] = {bm_json_integer(a, 0), bm_json_integer(b, 0)};
        for (size_t i = 0; i < BM_COUNT(lengths); i++)
            w->window = lengths[i] && (!w->window || lengths[i] < w->window) ? lengths[i] : w->window;
        return true;
    }
    if (!bm_ends_with(setting, "rope.frequencies"))
        return bm_fail(
            w->err, BITMILL_ERROR_UNSUPPORTED,
            "%s: by its config.json, %s is %s in layer %zu. llama.cpp's architecture '%s' cannot be told so, "
            "and would compute another model, in which it is %s; choose another format",
            w->model->store->path, setting, show(a).text, layer, w->architecture, show(b).text);
    if (a && bm_arithmetic_agrees(
                 bm_json_get(own, bm_name_of("%.*s.rounded_ramp", bm_parent_length(setting), setting).text), b))
        return w->rounds_ramp = true;
    return bm_unsound(
        w->model->observer, w->err, BITMILL_ERROR_UNSUPPORTED,
        "%s: llama.cpp's architecture '%s' would turn positions by other frequencies in layer %zu, since it "
        "cannot be told all of RoPE's settings in config.json, such as the kind of scaling, or YaRN's "
        "beta_fast and beta_slow; choose another format",
        w->model->store->path, w->architecture, layer);
}

static bool compare(writing *w, const bm_json *theirs) {
    const bm_json *own = w->model->arithmetic;
    for (size_t layer = 0; layer < bm_json_count(own); layer++) {
        const bm_json *a = bm_json_at(own, layer), *b = bm_json_at(theirs, layer);
        bool seen = false;
        for (size_t before = 0; before < layer; before++)
            seen |= bm_json_at(own, before) == a && bm_json_at(theirs, before) == b;
        for (const char *setting = NULL; !seen && (setting = bm_arithmetic_difference(a, b, setting));)
            if (!judge(w, layer, a, b, setting))
                return false;
    }
    return true;
}

/* Up to the length of its window, a model that has one computes what a model without it does. */
static void remark(writing *w) {
    if (w->window && w->window < bm_json_get_integer(w->keys, "context_length", 0)) {
        bm_json_put_integer(w->keys, "context_length", w->window);
        bm_warn(w->model->observer,
                "llama.cpp does not have this model's sliding windows, so the file states the shortest one's %lld "
                "tokens as its context length",
                (long long)w->window);
    }
    if (w->rounds_ramp)
        bm_note(w->model->observer,
                "llama.cpp rounds the ends of YaRN's ramp, which config.json's \"truncate\" does "
                "not, so a few of RoPE's slow frequencies differ, as in any GGUF file of this model");
}

/* Whether the user's files say what keys llama.cpp has. If not, their model must be one of the built-in architecture.
 */
static bool has_own_keys(const bm_family *family) {
    for (size_t i = 0; i < family->user_files.count; i++)
        if (bm_json_get(bm_section_for(bm_json_at(family->data, i), bm_gguf_naming(family)->convention), "keys"))
            return true;
    return false;
}

static bool prove(writing *w, bm_scope scope, bm_metadata *metadata) {
    const bm_describing *model = w->model;
    bm_gguf_reading r = {w->architecture, w->keys, scope,
                         .family_files = has_own_keys(model->family) ? &model->family->user_files : NULL};
    bm_json *theirs = NULL;
    bool ok =
        bm_gguf_reading_open(&r, w->err) &&
        (r.family || bm_fail(w->err, BITMILL_ERROR_UNSUPPORTED,
                             "%s: no family says what llama.cpp's architecture '%s' computes with its settings; a "
                             "--family file can, with \"keys\" and \"config\" (docs/gguf-models.md)",
                             model->store->path, w->architecture)) &&
        (!*r.unmet.text || bm_unsound(model->observer, w->err, BITMILL_ERROR_UNSUPPORTED,
                                      "%s: llama.cpp's architecture '%s' needs %s; choose another format",
                                      model->store->path, w->architecture, r.unmet.text)) &&
        ((theirs = model->summarise(model, r.family, r.config, w->err)) ||
         bm_fail_within(w->err, "llama.cpp's architecture '%s' cannot be told its settings", w->architecture)) &&
        compare(w, theirs);
    r.formulas.naming = bm_gguf_naming(model->family); /* whose "layouts" may be the user's */
    ok = ok && bm_gguf_add_rearrangements(&r.formulas, metadata, w->err);
    bm_json_free(theirs);
    bm_gguf_reading_close(&r);
    return ok;
}

/* ---- The keys ---- */

static bool put_list(const writing *w, const char *key, const bm_json *items, bm_metadata *metadata) {
    bm_json_type type = bm_json_type_of(bm_json_at(items, 0));
    bm_metadata_list *list = bm_metadata_add_list(metadata, key,
                                                  type == BM_JSON_BOOLEAN ? BM_META_BOOL
                                                  : type == BM_JSON_REAL  ? BM_META_F32
                                                                          : BM_META_I32,
                                                  w->err);
    for (const bm_json *item; list && (item = bm_json_at(items, (size_t)list->count)); list->count++) {
        if (type == BM_JSON_BOOLEAN)
            bm_text_append_bytes(&list->bytes, &(uint8_t){bm_formula_is_true(item)}, 1);
        else if (type == BM_JSON_REAL)
            bm_text_append_bytes(&list->bytes, &(float){(float)bm_json_real(item, 0)}, sizeof(float));
        else
            bm_text_append_bytes(&list->bytes, &(int32_t){(int32_t)bm_json_integer(item, 0)}, sizeof(int32_t));
    }
    return list && bm_text_check(&list->bytes, w->err);
}

static bool put_key(const writing *w, bm_json_member m, bm_metadata *metadata) {
    bm_name key = bm_name_of("%s.%.200s", w->architecture, m.key);
    bm_json_type type = bm_json_type_of(m.value);
    if (type == BM_JSON_OBJECT || (type == BM_JSON_INTEGER && (uint64_t)bm_json_integer(m.value, 0) > UINT32_MAX))
        return bm_fail(w->err, BITMILL_ERROR_UNSUPPORTED, "%s: %s would be %s, which GGUF cannot hold",
                       w->model->store->path, key.text, show(m.value).text);
    if (type != BM_JSON_ARRAY)
        bm_json_put_copy(metadata->values, key.text, m.value);
    else if (bm_ends_with(m.key, ".weight"))
        bm_json_put_copy(metadata->vectors, m.key, m.value);
    else
        return put_list(w, key.text, m.value, metadata);
    return true;
}

static bool has_essentials(const writing *w) {
    if (bm_json_count(w->model->arithmetic) > BM_GGUF_MOST_LAYERS)
        return bm_fail(w->err, BITMILL_ERROR_UNSUPPORTED, "%s: llama.cpp runs at most %d layers", w->model->store->path,
                       BM_GGUF_MOST_LAYERS);
    return bm_json_get_integer(w->keys, "context_length", 0) > 0 ||
           bm_fail(w->err, BITMILL_ERROR_UNSUPPORTED,
                   "%s: a GGUF file must state its context length; set max_position_embeddings in config.json",
                   w->model->store->path);
}

bool bm_gguf_write_settings(const bm_describing *model, bm_metadata *metadata, bm_error *err) {
    bm_name architecture = architecture_of(model);
    const bm_json *config = model->store->config;
    bm_scope scope = {.config = bm_text_config(config), .outer = config, .tensors = model->tensors};
    bm_formulas formulas = {bm_gguf_naming(model->family), model->arithmetic, scope, NULL};
    writing w = {model, architecture.text, .err = err};
    bool ok = bm_formulas_open(&formulas, (int64_t)bm_json_count(model->arithmetic), err) &&
              (w.keys = bm_formulas_values(&formulas, "keys", err));
    for (bm_json_member m = bm_json_first(w.keys); m.key; m = bm_json_next(m))
        if (!m.value)
            bm_json_remove(w.keys, bm_name_of("%s", m.key).text);
    ok = ok && has_essentials(&w) && prove(&w, scope, metadata);
    if (ok)
        remark(&w);
    bm_json_put_string(metadata->values, "general.architecture", architecture.text);
    metadata->vectors = bm_json_new_object();
    for (bm_json_member m = bm_json_first(w.keys); ok && m.key; m = bm_json_next(m))
        ok = put_key(&w, m, metadata);
    bm_json_free(w.keys);
    bm_json_free(formulas.terms);
    return ok && bm_json_check(metadata->vectors, err);
}
