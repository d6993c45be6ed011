/* Typed settings, read from a family file's "forward" section into C structs. There a setting is one of
 *
 *     4                                                     a constant
 *     {"key": "sliding_window", "default": 4096}            a key of config.json; also "null", "per_layer" and so on
 *     {"if": <a flag>, "then": <setting>, "else": <setting>}
 *
 * This is the only code through which config.json reaches the forward pass. docs/forward.md has the rules. */
#pragma once

#include "base/json.h"

#include <stddef.h>

/* Small enough that a product of three sizes fits 64 bits. */
enum { BM_LARGEST_SETTING = 1 << 20, BM_LONGEST_TEXT = 200 /* so that a scope and a tensor's name fit a bm_name */ };

typedef enum bm_setting_type {
    BM_SETTING_SIZE,    /* int64_t, from 1 */
    BM_SETTING_COUNT,   /* int64_t, from 0 */
    BM_SETTING_WIDTH,   /* int64_t: from 1 in config.json, but a family file may write 0 for "work it out" */
    BM_SETTING_REAL,    /* double, finite */
    BM_SETTING_FLAG,    /* bool */
    BM_SETTING_TEXT,    /* const char *, such as a tensor's name; borrowed from the family or the config */
    BM_SETTING_WORD,    /* char[BM_LONGEST_TEXT + 1]: a string, a whole number, or a layer's letter of a string */
    BM_SETTING_CHOICE,  /* int: a place in `choices` */
    BM_SETTING_NUMBERS, /* const bm_json *: a list of numbers */
    BM_SETTING_GROUP,   /* a struct of `members`, each a setting of the family file */
    BM_SETTING_RECORD   /* a struct of `members`, filled from one object of config.json: "rope_scaling" */
} bm_setting_type;

/* One member of a struct. A table of them ends with a zeroed row. */
typedef struct bm_setting {
    const char *name;
    size_t offset;
    bm_setting_type type;
    bool required;                    /* within a group, only if the group is there */
    const char *unless;               /* a required one may be absent if this one is there */
    double otherwise;                 /* what a number or a flag is when nothing gives it; the rest are zeroed */
    const char *const *choices;       /* ended by NULL */
    const struct bm_setting *members; /* of a group or a record */
} bm_setting;

/* A row for a struct's member, under the member's own name: BM_SETTING(mlp, width, SIZE, .required = true). */
#define BM_SETTING(owner, member, ...) \
    { .name = #member, .offset = offsetof(owner, member), .type = BM_SETTING_##__VA_ARGS__ }

/* Fails unless the object `written` holds only the settings of `table` and of `also` (which may be NULL), all that they
 * require, and constants of the right types. Messages name the place, starting from `place`: "forward.sublayers.mlp".
 */
bool bm_settings_check(const bm_json *written, const bm_setting *table, const bm_setting *also, const char *place,
                       bm_error *err);

/* Fills the struct at `out` from a checked object, for one layer. It fails with BITMILL_ERROR_INPUT if the config
 * lacks a value or has one of the wrong type, and with BITMILL_ERROR_UNSUPPORTED for a word that is not a choice. */
bool bm_settings_read(const bm_json *written, const bm_setting *table, const bm_json *config, int32_t layer, void *out,
                      bm_error *err);

/* `only` maps keys of config.json to the value, or list of values, that the pass can honour. Fails with
 * BITMILL_ERROR_UNSUPPORTED if the config gives another, for the model or for any of its `layers`. */
bool bm_settings_restrict(const bm_json *only, const bm_json *config, int64_t layers, bm_error *err);

/* Fails for a sound config whose `key` asks for something that bitmill lacks. */
bool bm_settings_refuse(const char *key, const char *value, bm_error *err);

/* In several places, a list of one value may be written as that value. */
static inline size_t bm_listed_count(const bm_json *one_or_list) {
    return bm_json_type_of(one_or_list) == BM_JSON_ARRAY ? bm_json_count(one_or_list) : 1;
}

static inline const bm_json *bm_listed_at(const bm_json *one_or_list, size_t index) {
    return bm_json_type_of(one_or_list) == BM_JSON_ARRAY ? bm_json_at(one_or_list, index) : one_or_list;
}
