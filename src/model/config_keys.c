#include "model/config_keys.h"

#include "base/schema.h"
#include "model/family.h"

static const bm_field FIELDS[] = {{"from", BM_JSON_ARRAY, false},       {"words", BM_JSON_OBJECT, false},
                                  {"replaces", BM_JSON_BOOLEAN, false}, {"or_null", BM_JSON_BOOLEAN, false},
                                  {"default", BM_JSON_BOOLEAN, false},  {0}};

bool bm_check_config_keys(const bm_json *rules, bm_error *err) {
    for (bm_json_member m = bm_json_first(rules); m.key; m = bm_json_next(m))
        if (!bm_json_conforms(m.value, FIELDS, "a member of \"config_keys\"", err) ||
            !bm_json_all_strings(bm_json_get(m.value, "from"), "\"from\"", err))
            return false;
    return true;
}

/* A star is the first member that leads to a value. */
static const bm_json *follow(const bm_json *object, const char *key) {
    const char *dot = strchr(key, '.');
    if (!dot)
        return bm_json_get(object, key);
    const bm_json *found = NULL;
    const bm_name step = bm_name_of("%.*s", (int)(dot - key), key);
    for (bm_json_member m = bm_json_first(object); m.key && !found; m = bm_json_next(m))
        if (bm_equal(step.text, "*") || bm_equal(step.text, m.key))
            found = follow(m.value, dot + 1);
    return found;
}

/* The only objects that are copied are sections of RoPE's, and of those only one that says more than the base. */
static bool is_worth_copying(const bm_json *value) {
    const char *type = bm_json_get_string(value, "rope_type");
    return bm_json_type_of(value) != BM_JSON_OBJECT ||
           (type && (!bm_equal(type, "default") || bm_json_has(value, "mrope_section")));
}

static bm_json *respell(const bm_json *value, const bm_json *words) {
    if (bm_json_type_of(value) == BM_JSON_ARRAY) {
        bm_json *list = bm_json_new_array();
        for (size_t i = 0; i < bm_json_count(value); i++)
            bm_json_append(list, respell(bm_json_at(value, i), words));
        return list;
    }
    const bm_json *word = bm_json_string(value) ? bm_json_get(words, bm_json_string(value)) : NULL;
    bm_json *copy = bm_json_copy(word ? word : value);
    const char *type = bm_json_get_string(value, "rope_type");
    if (type && !bm_json_has(value, "type")) /* the older name, which some model code insists on */
        bm_json_put_string(copy, "type", type);
    return copy;
}

static const bm_json *look_up(const bm_json *config, const char *key) {
    return *key == '/' ? follow(config, key + 1) : follow(bm_text_config(config), key);
}

static void apply(bm_json *config, const char *path, const bm_json *rule) {
    bm_json *section = *path == '/' ? config : (bm_json *)bm_text_config(config);
    const char *key = path + (*path == '/');
    for (const char *dot; (dot = strchr(key, '.')); key = dot + 1)
        section = bm_json_get(section, bm_name_of("%.*s", (int)(dot - key), key).text);
    if (bm_json_type_of(section) != BM_JSON_OBJECT ||
        (bm_json_get(section, key) && !bm_json_get_boolean(rule, "replaces", false)))
        return;
    const bm_json *from = bm_json_get(rule, "from");
    for (size_t i = 0; i < bm_json_count(from); i++) {
        const bm_json *value = look_up(config, bm_json_string(bm_json_at(from, i)));
        if (value && is_worth_copying(value)) {
            bm_json_put(section, key, respell(value, bm_json_get(rule, "words")));
            return;
        }
    }
    if (!bm_json_has(section, key) && bm_json_has(rule, "default"))
        bm_json_put_copy(section, key, bm_json_get(rule, "default"));
    if (!bm_json_has(section, key) && bm_json_get_boolean(rule, "or_null", false))
        bm_json_put_null(section, key);
}

void bm_add_config_keys(const bm_naming *naming, bm_json *config) {
    for (size_t i = 0; naming && i < naming->sections.count; i++) {
        const bm_json *rules = bm_json_get(naming->sections.items[i], "config_keys");
        for (bm_json_member m = bm_json_first(rules); m.key; m = bm_json_next(m))
            apply(config, m.key, m.value);
    }
}
