#include "model/settings.h"

#include "base/sizes.h"
#include "model/module.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- Values ---- */

static int place_among(const char *const *choices, const char *word) {
    for (int i = 0; choices[i]; i++)
        if (bm_equal(choices[i], word))
            return i;
    return -1;
}

static bool all_numbers(const bm_json *list) {
    for (size_t i = 0; i < bm_json_count(list); i++)
        if (!isfinite(bm_json_real(bm_json_at(list, i), NAN)))
            return false;
    return bm_json_type_of(list) == BM_JSON_ARRAY;
}

/* NULL if `value` has the type, and otherwise the type in words. */
static const char *unmet_type(bm_setting_type type, const bm_json *value) {
    int64_t whole = bm_json_integer(value, -1);
    switch (type) {
    case BM_SETTING_SIZE:
        return whole >= 1 && whole <= BM_LARGEST_SETTING ? NULL : "a whole number from 1 to 1048576";
    case BM_SETTING_COUNT:
    case BM_SETTING_WIDTH:
        return whole >= 0 && whole <= BM_LARGEST_SETTING ? NULL : "a whole number from 0 to 1048576";
    case BM_SETTING_REAL:
        return fabs(bm_json_real(value, NAN)) < 1e30 ? NULL : "a finite number";
    case BM_SETTING_FLAG:
        return bm_json_type_of(value) == BM_JSON_BOOLEAN ? NULL : "true or false";
    case BM_SETTING_WORD:
        return whole >= 0 ? NULL : unmet_type(BM_SETTING_TEXT, value);
    case BM_SETTING_TEXT:
    case BM_SETTING_CHOICE:
        return bm_json_string(value) && bm_json_string_length(value) <= BM_LONGEST_TEXT
                   ? NULL
                   : "a string of at most 200 bytes";
    case BM_SETTING_NUMBERS:
        return all_numbers(value) ? NULL : "a list of numbers";
    default:
        return bm_json_type_of(value) == BM_JSON_OBJECT ? NULL : "an object";
    }
}

/* ---- Checking a family file ---- */

static const bm_setting CONDITION = {.name = "if", .type = BM_SETTING_FLAG}, TERM = {.type = BM_SETTING_SIZE};

static bool refuse_key(const char *place, bm_suggestion suggestion, bm_error *err) {
    if (suggestion.best)
        return bm_fail(err, BITMILL_ERROR_INPUT, "unknown key \"%.100s\" in %s; did you mean \"%s\"?", suggestion.typed,
                       place, suggestion.best);
    return bm_fail(err, BITMILL_ERROR_INPUT, "unknown key \"%.100s\" in %s; docs/forward.md lists those that it takes",
                   suggestion.typed, place);
}

static bool check_constant(const bm_json *value, const bm_setting *setting, const char *place, bm_error *err) {
    const char *wanted = unmet_type(setting->type, value);
    if (wanted)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s is not %s, nor an object with \"key\" or \"if\"", place, wanted);
    if (setting->type != BM_SETTING_CHOICE || place_among(setting->choices, bm_json_string(value)) >= 0)
        return true;
    size_t count = 0;
    while (setting->choices[count])
        count++;
    bm_choose("value", bm_json_string(value), setting->choices, count, err);
    err->status = BITMILL_ERROR_INPUT;
    return bm_fail_within(err, "%s", place);
}

static bool check_keys(const bm_json *keys, const char *place, bm_error *err) {
    bool sound = bm_listed_count(keys) > 0;
    for (size_t i = 0; sound && i < bm_listed_count(keys); i++)
        sound = !unmet_type(BM_SETTING_TEXT, bm_listed_at(keys, i));
    return sound || bm_fail(err, BITMILL_ERROR_INPUT, "%s is not a key of config.json, nor a list of them", place);
}

static bool check_value(const bm_json *written, const bm_setting *setting, const char *place, bm_error *err) {
    static const char *const OF_KEY[] = {"key", "default", "null", "per_layer", "length", "times", "plus", NULL};
    static const char *const OF_IF[] = {"if", "then", "else", NULL};
    const char *const *known = bm_json_has(written, "key") ? OF_KEY : bm_json_has(written, "if") ? OF_IF : NULL;
    if (!known)
        return check_constant(written, setting, place, err);
    for (bm_json_member m = bm_json_first(written); m.key; m = bm_json_next(m)) {
        bm_suggestion suggestion = {.typed = m.key};
        for (size_t i = 0; known[i]; i++)
            bm_suggestion_offer(&suggestion, known[i]);
        if (place_among(known, m.key) < 0)
            return refuse_key(place, suggestion, err);
        bm_name inner = bm_name_of("%s.%s", place, m.key);
        bool is_flag = bm_equal(m.key, "per_layer") || bm_equal(m.key, "length");
        bool is_term = bm_equal(m.key, "times") || bm_equal(m.key, "plus");
        if (is_term && setting->type > BM_SETTING_WIDTH)
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s is only for settings that are whole numbers", inner.text);
        bool ok = bm_equal(m.key, "key")  ? check_keys(m.value, inner.text, err)
                  : is_term               ? check_constant(m.value, &TERM, inner.text, err)
                  : is_flag               ? check_constant(m.value, &CONDITION, inner.text, err)
                  : bm_equal(m.key, "if") ? check_value(m.value, &CONDITION, inner.text, err)
                                          : check_value(m.value, setting, inner.text, err);
        if (!ok)
            return false;
    }
    return true;
}

static const bm_setting *find_setting(const bm_setting *table, bm_suggestion *name) {
    for (; table && table->name; table++) {
        if (bm_equal(table->name, name->typed))
            return table;
        bm_suggestion_offer(name, table->name);
    }
    return NULL;
}

static bool is_needed(const bm_json *written, const bm_setting *setting) {
    return setting->required && !(setting->unless && bm_json_get(written, setting->unless));
}

static bool check_required(const bm_json *written, const bm_setting *table, const char *place, bm_error *err) {
    for (; table && table->name; table++)
        if (is_needed(written, table) && !bm_json_get(written, table->name))
            return bm_fail(err, BITMILL_ERROR_INPUT, "%s has no \"%s\"; add it", place, table->name);
    return true;
}

bool bm_settings_check(const bm_json *written, const bm_setting *table, const bm_setting *also, const char *place,
                       bm_error *err) {
    if (bm_json_type_of(written) != BM_JSON_OBJECT)
        return bm_fail(err, BITMILL_ERROR_INPUT, "%s is not an object", place);
    for (bm_json_member m = bm_json_first(written); m.key; m = bm_json_next(m)) {
        bm_suggestion name = {.typed = m.key};
        const bm_setting *setting = find_setting(table, &name);
        if (!setting && !(setting = find_setting(also, &name)))
            return refuse_key(place, name, err);
        bm_name inner = bm_name_of("%s.%s", place, m.key);
        if (!(setting->type == BM_SETTING_GROUP ? bm_settings_check(m.value, setting->members, NULL, inner.text, err)
                                                : check_value(m.value, setting, inner.text, err)))
            return false;
    }
    return check_required(written, table, place, err) && check_required(written, also, place, err);
}

/* ---- Reading ---- */

typedef struct {
    const bm_json *config;
    int32_t layer;
    bm_error *err;
} reading;

/* A setting's value, or NULL; and the key of config.json that gave it, or else the first that could have. */
typedef struct {
    const bm_json *value;
    const char *key;
    char letter;         /* if not 0, `value` is a string with a letter for each layer, and this is the layer's */
    int64_t length;      /* if not 0, `value` is a list that stands for its length */
    bool in_config;      /* the value is config.json's, not the family file's */
    int64_t times, plus; /* what is done to a whole number of config.json; 0 for nothing */
} finding;

static const bm_json *member_numbered(const bm_json *object, int32_t number) {
    for (bm_json_member m = bm_json_first(object); m.key; m = bm_json_next(m)) {
        char *end = NULL;
        if (strtol(m.key, &end, 10) == number && *m.key && !*end)
            return m.value;
    }
    return NULL;
}

/* One step of a key. A star is the layer's number, and a number is a place in a list. */
static const bm_json *step_into(const bm_json *parent, const char *step, int32_t layer) {
    bool is_list = bm_json_type_of(parent) == BM_JSON_ARRAY;
    if (bm_equal(step, "*"))
        return is_list ? bm_json_at(parent, (size_t)bm_max(layer, 0)) : member_numbered(parent, layer);
    if (is_list && *step && !step[strspn(step, "0123456789")])
        return bm_json_at(parent, strtoul(step, NULL, 10));
    return bm_json_get(parent, step);
}

/* Follows a key such as "linear_attn_config.num_heads". `*is_null` is set where the config says null. */
static const bm_json *look_up(const bm_json *config, const char *key, int32_t layer, bool *is_null) {
    for (const char *dot; (dot = strchr(key, '.')); key = dot + 1)
        config = step_into(config, bm_name_of("%.*s", (int)(dot - key), key).text, layer);
    const bm_json *value = step_into(config, key, layer);
    *is_null |= !value && bm_json_has(config, key);
    return bm_json_type_of(value) == BM_JSON_OBJECT && !bm_json_count(value) ? NULL : value;
}

static bool read_setting(const reading *r, const bm_json *written, const bm_setting *setting, bool needed, void *out);

static bool pick_layer(const reading *r, finding *found) {
    size_t layer = (size_t)bm_max(r->layer, 0);
    if (bm_json_string(found->value) && layer < bm_json_string_length(found->value))
        found->letter = bm_json_string(found->value)[layer];
    return found->letter || (found->value = bm_json_at(found->value, layer)) ||
           bm_fail(r->err, BITMILL_ERROR_INPUT, "%s in config.json has no entry for layer %d", found->key, r->layer);
}

static bool resolve(const reading *r, const bm_json *written, finding *found) {
    if (bm_json_has(written, "if")) {
        bool holds = false;
        return read_setting(r, bm_json_get(written, "if"), &CONDITION, false, &holds) &&
               resolve(r, bm_json_get(written, holds ? "then" : "else"), found);
    }
    const bm_json *keys = bm_json_get(written, "key");
    found->value = keys ? NULL : written;
    if (!keys)
        return true;
    bool is_null = false, per_layer = bm_json_get_boolean(written, "per_layer", false);
    for (size_t i = 0; !found->value && i < bm_listed_count(keys); i++) {
        const char *key = bm_json_string(bm_listed_at(keys, i));
        found->value = look_up(r->config, key, r->layer, &is_null);
        if (per_layer && bm_json_type_of(found->value) == BM_JSON_ARRAY && !bm_json_count(found->value))
            found->value = NULL;
        found->key = found->value || !found->key ? key : found->key;
    }
    if (!found->value)
        return resolve(r, bm_json_get(written, is_null && bm_json_has(written, "null") ? "null" : "default"), found);
    found->in_config = true;
    found->times = bm_json_get_integer(written, "times", 0);
    found->plus = bm_json_get_integer(written, "plus", 0);
    if (bm_json_get_boolean(written, "length", false) && bm_json_type_of(found->value) == BM_JSON_ARRAY)
        found->length = bm_min((int64_t)bm_json_count(found->value), BM_LARGEST_SETTING);
    return !per_layer || pick_layer(r, found);
}

static bool store(const reading *r, const bm_setting *setting, finding found, void *out);

static bool store_record(const reading *r, const bm_setting *setting, finding found, char *out) {
    for (bm_json_member m = bm_json_first(found.value); m.key; m = bm_json_next(m))
        if (bm_json_type_of(m.value) == BM_JSON_OBJECT)
            return bm_settings_refuse(found.key ? found.key : setting->name, "different values for each kind of layer",
                                      r->err);
    for (const bm_setting *member = setting->members; member->name; member++)
        if (!store(r, member, (finding){bm_json_get(found.value, member->name), .key = member->name},
                   out + member->offset))
            return false;
    return true;
}

static void store_word(finding found, char *out) {
    const char *text = found.letter ? (char[]){found.letter, '\0'} : found.value ? bm_json_string(found.value) : "";
    if (text)
        snprintf(out, BM_LONGEST_TEXT + 1, "%s", text);
    else
        snprintf(out, BM_LONGEST_TEXT + 1, "%lld", (long long)bm_json_integer(found.value, 0));
}

static bool store(const reading *r, const bm_setting *setting, finding found, void *out) {
    bool derived =
        (found.length && setting->type == BM_SETTING_SIZE) || (found.letter && setting->type == BM_SETTING_WORD);
    const char *key = found.key ? found.key : setting->name;
    bm_setting_type type = setting->type == BM_SETTING_WIDTH && found.in_config ? BM_SETTING_SIZE : setting->type;
    const char *wanted = found.value && !derived ? unmet_type(type, found.value) : NULL;
    if (wanted)
        return bm_fail(r->err, BITMILL_ERROR_INPUT, "%s in config.json is not %s", key, wanted);
    switch (setting->type) {
    case BM_SETTING_SIZE:
    case BM_SETTING_COUNT:
    case BM_SETTING_WIDTH:
        *(int64_t *)out = found.length ? found.length : bm_json_integer(found.value, (int64_t)setting->otherwise);
        *(int64_t *)out = *(int64_t *)out * bm_max(found.times, 1) + found.plus;
        return *(int64_t *)out <= BM_LARGEST_SETTING ||
               bm_fail(r->err, BITMILL_ERROR_INPUT, "%s in config.json is too large", key);
    case BM_SETTING_REAL:
        *(double *)out = bm_json_real(found.value, setting->otherwise);
        return true;
    case BM_SETTING_FLAG:
        *(bool *)out = bm_json_boolean(found.value, setting->otherwise != 0);
        return true;
    case BM_SETTING_TEXT:
        *(const char **)out = bm_json_string(found.value);
        return true;
    case BM_SETTING_WORD:
        store_word(found, out);
        return true;
    case BM_SETTING_CHOICE:
        *(int *)out = found.value ? place_among(setting->choices, bm_json_string(found.value)) : 0;
        return *(int *)out >= 0 || bm_settings_refuse(key, bm_json_string(found.value), r->err);
    case BM_SETTING_NUMBERS:
        *(const bm_json **)out = found.value;
        return true;
    default:
        return store_record(r, setting, found, out);
    }
}

static bool read_setting(const reading *r, const bm_json *written, const bm_setting *setting, bool needed, void *out) {
    if (setting->type == BM_SETTING_GROUP)
        return bm_settings_read(written, setting->members, r->config, r->layer, out, r->err);
    finding found = {0};
    if (!resolve(r, written, &found))
        return false;
    if (needed && !found.value)
        return bm_fail(r->err, BITMILL_ERROR_INPUT, "config.json needs %s, %s", found.key ? found.key : setting->name,
                       unmet_type(setting->type, NULL));
    return store(r, setting, found, out);
}

bool bm_settings_read(const bm_json *written, const bm_setting *table, const bm_json *config, int32_t layer, void *out,
                      bm_error *err) {
    const reading r = {config, layer, err};
    for (; table->name; table++)
        if (!read_setting(&r, bm_json_get(written, table->name), table, written && is_needed(written, table),
                          (char *)out + table->offset))
            return false;
    return true;
}

/* ---- What the pass lacks ---- */

bool bm_settings_refuse(const char *key, const char *value, bm_error *err) {
    return bm_fail(err, BITMILL_ERROR_UNSUPPORTED,
                   "config.json sets %.200s to %.200s, which bitmill's forward pass lacks; the commands that need no "
                   "text still work",
                   key, value);
}

static bool restrict_value(const char *key, const bm_json *value, const bm_json *allowed, bm_error *err) {
    for (size_t i = 0; value && i < bm_listed_count(allowed); i++)
        if (bm_json_equal(value, bm_listed_at(allowed, i)) ||
            bm_json_real(value, NAN) == bm_json_real(bm_listed_at(allowed, i), NAN))
            return true;
    if (!value)
        return true;
    bm_text shown = {0};
    if (bm_json_write(value, (bm_json_style){0}, &shown, err))
        bm_settings_refuse(key, bm_text_string(&shown), err);
    bm_text_free(&shown);
    return false;
}

bool bm_settings_restrict(const bm_json *only, const bm_json *config, int64_t layers, bm_error *err) {
    for (bm_json_member m = bm_json_first(only); m.key; m = bm_json_next(m)) {
        bool is_null = false;
        const bm_json *given = look_up(config, m.key, -1, &is_null);
        for (size_t i = 0; i < bm_listed_count(given) && (int64_t)i < layers; i++)
            if (!restrict_value(m.key, bm_listed_at(given, i), m.value, err))
                return false;
    }
    return true;
}
