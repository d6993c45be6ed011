#include "base/schema.h"

#include <inttypes.h>

static const char *const TYPE_NAMES[] = {
    [BM_JSON_NULL] = "null",       [BM_JSON_BOOLEAN] = "true or false", [BM_JSON_INTEGER] = "a whole number",
    [BM_JSON_REAL] = "a number",   [BM_JSON_STRING] = "a string",       [BM_JSON_ARRAY] = "a list",
    [BM_JSON_OBJECT] = "an object"};

/* Other programs write 4 as 4.0, and 4.0 as 4. */
static bool has_type(const bm_json *value, bm_json_type wanted) {
    bm_json_type type = bm_json_type_of(value);
    return type == wanted || (wanted == BM_JSON_REAL && type == BM_JSON_INTEGER) ||
           (wanted == BM_JSON_INTEGER && bm_json_integer(value, INT64_MIN) != INT64_MIN);
}

static bool check_member(bm_json_member member, const bm_field *fields, const char *what, bm_error *err) {
    bm_suggestion suggestion = {.typed = member.key};
    bm_json_type type = bm_json_type_of(member.value);
    for (const bm_field *field = fields; field->key; field++)
        if (bm_equal(field->key, member.key))
            return has_type(member.value, field->type) ||
                   bm_fail(err, BITMILL_ERROR_INPUT, "\"%s\" in %s is %s; expected %s", member.key, what,
                           TYPE_NAMES[type], TYPE_NAMES[field->type]);
    for (const bm_field *field = fields; field->key; field++)
        bm_suggestion_offer(&suggestion, field->key);
    if (suggestion.best)
        return bm_fail(err, BITMILL_ERROR_INPUT, "unknown key \"%.100s\" in %s; did you mean \"%s\"?", member.key, what,
                       suggestion.best);
    return bm_fail(err, BITMILL_ERROR_INPUT, "unknown key \"%.100s\" in %s; remove it", member.key, what);
}

bool bm_json_conforms(const bm_json *object, const bm_field *fields, const char *what, bm_error *err) {
    if (bm_json_type_of(object) != BM_JSON_OBJECT)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s is %s; expected an object", what,
                       TYPE_NAMES[bm_json_type_of(object)]);
    for (bm_json_member member = bm_json_first(object); member.key; member = bm_json_next(member))
        if (!check_member(member, fields, what, err))
            return false;
    for (const bm_field *field = fields; field->key; field++)
        if (field->required && !bm_json_has(object, field->key))
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s has no \"%s\"; add it", what, field->key);
    return true;
}

bool bm_json_all_strings(const bm_json *array, const char *what, bm_error *err) {
    for (size_t i = 0; i < bm_json_count(array); i++)
        if (!bm_json_string(bm_json_at(array, i)))
            return bm_fail(err, BITMILL_ERROR_INPUT, "item %zu of %s is not a string", i + 1, what);
    return true;
}

bool bm_json_lists(const bm_json *array, const char *word) {
    for (size_t i = 0; i < bm_json_count(array); i++)
        if (bm_equal(bm_json_string(bm_json_at(array, i)), word))
            return true;
    return false;
}

bool bm_json_check_version(const bm_json *object, const char *key, int64_t newest, bm_error *err) {
    int64_t version = bm_json_get_integer(object, key, 0);
    if (version > newest)
        return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                       "\"%s\" is %" PRId64 ", and this release reads up to version %" PRId64 "; upgrade bitmill", key,
                       version, newest);
    if (version < 1 && bm_json_has(object, key))
        return bm_fail(err, BITMILL_ERROR_INPUT, "\"%s\" must be the file's version: %" PRId64 ", without quotes", key,
                       newest);
    return version >= 1 ||
           bm_fail(err, BITMILL_ERROR_INPUT, "expected the member \"%s\": %" PRId64 " at its top", key, newest);
}
