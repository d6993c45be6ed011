/* Looking into trees and building them. */
#include "base/json.h"

#include "base/cap.h"
#include "base/json_size.h"

#include <json-c/json.h>
#include <math.h>

void bm_json_free(bm_json *json) {
    json_object_put(json);
}

bm_json_type bm_json_type_of(const bm_json *json) {
    static const bm_json_type TYPES[] = {
        [json_type_null] = BM_JSON_NULL,     [json_type_boolean] = BM_JSON_BOOLEAN, [json_type_double] = BM_JSON_REAL,
        [json_type_int] = BM_JSON_INTEGER,   [json_type_object] = BM_JSON_OBJECT,   [json_type_array] = BM_JSON_ARRAY,
        [json_type_string] = BM_JSON_STRING,
    };
    return TYPES[json_object_get_type(json)];
}

bm_json *bm_json_get(const bm_json *object, const char *key) {
    bm_json *value = NULL;
    json_object_object_get_ex(object, key, &value);
    return value;
}

bool bm_json_has(const bm_json *object, const char *key) {
    return json_object_object_get_ex(object, key, NULL);
}

bm_json *bm_json_at(const bm_json *array, size_t index) {
    return bm_json_type_of(array) == BM_JSON_ARRAY ? json_object_array_get_idx(array, index) : NULL;
}

size_t bm_json_count(const bm_json *array_or_object) {
    bm_json_type type = bm_json_type_of(array_or_object);
    if (type == BM_JSON_OBJECT)
        return (size_t)json_object_object_length(array_or_object);
    return type == BM_JSON_ARRAY ? json_object_array_length(array_or_object) : 0;
}

const char *bm_json_string(const bm_json *json) {
    return bm_json_type_of(json) == BM_JSON_STRING ? json_object_get_string((bm_json *)json) : NULL;
}

size_t bm_json_string_length(const bm_json *json) {
    return (size_t)json_object_get_string_len(json);
}

int64_t bm_json_integer(const bm_json *json, int64_t otherwise) {
    if (bm_json_type_of(json) == BM_JSON_INTEGER)
        return json_object_get_int64(json);
    double real = bm_json_real(json, NAN);
    return real == floor(real) && fabs(real) < 0x1p53 ? (int64_t)real : otherwise;
}

double bm_json_real(const bm_json *json, double otherwise) {
    bm_json_type type = bm_json_type_of(json);
    return type == BM_JSON_REAL || type == BM_JSON_INTEGER ? json_object_get_double(json) : otherwise;
}

bool bm_json_boolean(const bm_json *json, bool otherwise) {
    return bm_json_type_of(json) == BM_JSON_BOOLEAN ? json_object_get_boolean(json) : otherwise;
}

const char *bm_json_get_string(const bm_json *object, const char *key) {
    return bm_json_string(bm_json_get(object, key));
}

int64_t bm_json_get_integer(const bm_json *object, const char *key, int64_t otherwise) {
    return bm_json_integer(bm_json_get(object, key), otherwise);
}

double bm_json_get_real(const bm_json *object, const char *key, double otherwise) {
    return bm_json_real(bm_json_get(object, key), otherwise);
}

bool bm_json_get_boolean(const bm_json *object, const char *key, bool otherwise) {
    return bm_json_boolean(bm_json_get(object, key), otherwise);
}

bool bm_json_equal(const bm_json *a, const bm_json *b) {
    return json_object_equal((bm_json *)a, (bm_json *)b);
}

static bm_json_member member_at(const struct lh_entry *entry) {
    return entry ? (bm_json_member){lh_entry_k(entry), lh_entry_v(entry), entry->next} : (bm_json_member){0};
}

bm_json_member bm_json_first(const bm_json *object) {
    return member_at(bm_json_type_of(object) == BM_JSON_OBJECT ? json_object_get_object(object)->head : NULL);
}

bm_json_member bm_json_next(bm_json_member member) {
    return member_at(member.following);
}

static bm_json *made(bm_json *json) {
    if (!json)
        bm_shortage_set(true);
    return json;
}

static bool take_values(size_t values, size_t text_bytes) {
    return bm_cap_take(values * BM_JSON_VALUE_BYTES + text_bytes);
}

bm_json *bm_json_new_object(void) {
    return take_values(BM_JSON_OBJECT_VALUES, 0) ? made(json_object_new_object()) : NULL;
}

bm_json *bm_json_new_array(void) {
    return take_values(2, 0) ? made(json_object_new_array_ext(4)) : NULL;
}

bm_json *bm_json_new_string(const char *text) {
    return text && take_values(1, strlen(text)) ? made(json_object_new_string(text)) : NULL;
}

bm_json *bm_json_new_integer(int64_t value) {
    return take_values(1, 0) ? made(json_object_new_int64(value)) : NULL;
}

bm_json *bm_json_new_real(double value) {
    return take_values(1, 0) ? made(json_object_new_double(value)) : NULL;
}

bm_json *bm_json_new_boolean(bool value) {
    return take_values(1, 0) ? made(json_object_new_boolean(value)) : NULL;
}

bm_json *bm_json_share(const bm_json *json) {
    return json_object_get((bm_json *)json);
}

static bool added(int status) {
    if (status != 0)
        bm_shortage_set(true);
    return status == 0;
}

/* json-c doubles an object's table when it is two thirds full. */
static bool add_member(bm_json *object, const char *key, bm_json *value) {
    const struct lh_table *table = json_object_get_object(object);
    size_t doubled = table->count >= table->size * LH_LOAD_FACTOR ? 2 * (size_t)table->size : 0;
    return take_values(1, strlen(key) + doubled * sizeof(struct lh_entry)) &&
           added(json_object_object_add(object, key, value));
}

static bool add_item(bm_json *array, bm_json *value) {
    const struct array_list *list = json_object_get_array(array);
    size_t moved = list->length + 1 >= list->size ? list->length : 0;
    return bm_cap_take((moved + 1) * sizeof(void *)) && added(json_object_array_add(array, value));
}

/* A container's user data is free for our use: when set, a member was lost. */
static bm_json *mark_incomplete(bm_json *container, bm_json *orphan) {
    if (container)
        json_object_set_userdata(container, container, NULL);
    bm_json_free(orphan);
    return NULL;
}

bm_json *bm_json_put(bm_json *object, const char *key, bm_json *value) {
    bool ok = object && key && value && add_member(object, key, value);
    return ok ? value : mark_incomplete(object, value);
}

bm_json *bm_json_append(bm_json *array, bm_json *value) {
    return array && value && add_item(array, value) ? value : mark_incomplete(array, value);
}

void bm_json_put_null(bm_json *object, const char *key) {
    if (object && (!key || !add_member(object, key, NULL)))
        mark_incomplete(object, NULL);
}

void bm_json_put_copy(bm_json *object, const char *key, const bm_json *value) {
    if (value)
        bm_json_put(object, key, bm_json_copy(value));
    else
        bm_json_put_null(object, key);
}

void bm_json_put_string(bm_json *object, const char *key, const char *text) {
    if (text)
        bm_json_put(object, key, bm_json_new_string(text));
    else
        bm_json_put_null(object, key);
}

void bm_json_put_integer(bm_json *object, const char *key, int64_t value) {
    bm_json_put(object, key, bm_json_new_integer(value));
}

void bm_json_put_real(bm_json *object, const char *key, double value) {
    bm_json_put(object, key, bm_json_new_real(value));
}

void bm_json_put_boolean(bm_json *object, const char *key, bool value) {
    bm_json_put(object, key, bm_json_new_boolean(value));
}

void bm_json_remove(bm_json *object, const char *key) {
    if (bm_json_type_of(object) == BM_JSON_OBJECT)
        json_object_object_del(object, key);
}

static bool is_complete(const bm_json *json) {
    bm_json_type type = bm_json_type_of(json);
    if (type != BM_JSON_OBJECT && type != BM_JSON_ARRAY)
        return true;
    bool complete = !json_object_get_userdata((bm_json *)json);
    for (bm_json_member m = bm_json_first(json); complete && m.key; m = bm_json_next(m))
        complete = is_complete(m.value);
    for (size_t i = 0; complete && type == BM_JSON_ARRAY && i < bm_json_count(json); i++)
        complete = is_complete(bm_json_at(json, i));
    return complete;
}

bool bm_json_check(const bm_json *json, bm_error *err) {
    return (json && is_complete(json)) || bm_fail_memory(err);
}

/* Node by node, so that each is taken from the cap. */
bm_json *bm_json_copy(const bm_json *json) {
    bm_json_type type = bm_json_type_of(json);
    bm_json *copy = NULL;
    if (type != BM_JSON_OBJECT && type != BM_JSON_ARRAY) {
        if (!json || !take_values(1, bm_json_string_length(json)))
            return NULL;
        return made(json_object_deep_copy((bm_json *)json, &copy, NULL) == 0 ? copy : NULL);
    }
    copy = type == BM_JSON_OBJECT ? bm_json_new_object() : bm_json_new_array();
    bool ok = copy && !json_object_get_userdata((bm_json *)json);
    for (bm_json_member m = bm_json_first(json); ok && m.key; m = bm_json_next(m))
        ok = m.value ? bm_json_put(copy, m.key, bm_json_copy(m.value)) != NULL : add_member(copy, m.key, NULL);
    for (size_t i = 0; ok && type == BM_JSON_ARRAY && i < bm_json_count(json); i++) {
        const bm_json *item = bm_json_at(json, i);
        ok = item ? bm_json_append(copy, bm_json_copy(item)) != NULL : add_item(copy, NULL);
    }
    if (ok)
        return copy;
    bm_json_free(copy);
    return made(NULL);
}
