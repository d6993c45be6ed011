/* A chat template may be kept in four places, and tokenizers, processors and servers each prefer another. */
#include "check/steps.h"

#include "base/sizes.h"

enum { LARGEST_TEMPLATE = 16 << 20 };

/* In a JSON file it is under "chat_template". */
static const char *const FILES[] = {"chat_template.jinja", "chat_template.json", "tokenizer_config.json",
                                    "processor_config.json"};

/* A file may also hold several templates by name, as an object or as a list of {"name", "template"}. */
static const char *default_template(const bm_json *value) {
    for (size_t i = 0; bm_json_type_of(value) == BM_JSON_ARRAY && i < bm_json_count(value); i++)
        if (bm_equal(bm_json_get_string(bm_json_at(value, i), "name"), "default"))
            return bm_json_get_string(bm_json_at(value, i), "template");
    return bm_json_string(value) ? bm_json_string(value) : bm_json_get_string(value, "default");
}

/* Leaves `text` empty if the file holds none. Jinja reads every kind of line end alike, and drops the last. */
static bool load_template(const bm_store *store, const char *file, bm_text *text, bm_error *err) {
    bm_json *json = NULL;
    bm_text_clear(text);
    if (!bm_store_has_file(store, file))
        return true;
    if (!(bm_ends_with(file, ".json") ? bm_load_side_json(store, file, NULL, &json, err)
                                      : bm_store_load_text(store, file, LARGEST_TEMPLATE, text, err)))
        return false;
    const char *inner = default_template(bm_json_get(json, "chat_template"));
    bm_text_append(text, inner ? inner : "");
    bm_json_free(json);
    size_t kept = 0;
    for (size_t i = 0; i < text->length; i++)
        if (text->data[i] != '\r')
            text->data[kept++] = text->data[i];
    while (kept && text->data[kept - 1] == '\n')
        kept--;
    if (text->data)
        text->data[text->length = kept] = 0;
    return bm_text_check(text, err);
}

/* Gives in `at` the place in FILES of the first that holds a template. */
static bool load_first(const bm_store *store, bm_text *text, size_t *at, bm_error *err) {
    for (*at = 0; *at < BM_COUNT(FILES); ++*at) {
        if (!load_template(store, FILES[*at], text, err))
            return false;
        if (text->length)
            break;
    }
    return true;
}

bool bm_check_templates(bm_audit *audit, bm_error *err) {
    const bm_store *store = audit->model->store;
    bm_text first = {0}, other = {0};
    size_t at = 0;
    bool ok = load_first(store, &first, &at, err);
    for (size_t i = at + 1; ok && i < BM_COUNT(FILES); i++)
        if ((ok = load_template(store, FILES[i], &other, err)) && other.length && !bm_equal(first.data, other.data))
            bm_report(&audit->findings, BM_TEMPLATES_DIFFER, BM_WARNING, FILES[at],
                      "its chat template differs from that in %s", FILES[i]);
    if (ok && !first.length && audit->original && (ok = load_first(audit->original->store, &other, &at, err)) &&
        other.length)
        bm_report(&audit->findings, BM_SIDE_FILE_LOST, BM_ERROR, "chat_template",
                  "the source has a chat template, and this checkpoint has none");
    bm_text_free(&first);
    bm_text_free(&other);
    return ok;
}
