/* Checking the members of the JSON files that people write for bitmill, so that a slip is never ignored. */
#pragma once

#include "base/json.h"

typedef struct bm_field {
    const char *key;   /* NULL ends a list */
    bm_json_type type; /* BM_JSON_REAL takes integers too */
    bool required;
} bm_field;

/* Fails unless `object` is an object whose members are all among `fields`, with their types. `what` names it. */
bool bm_json_conforms(const bm_json *object, const bm_field *fields, const char *what, bm_error *err);

/* Fails unless every element is a string. An absent array passes. */
bool bm_json_all_strings(const bm_json *array, const char *what, bm_error *err);

/* Whether an array holds this string. */
bool bm_json_lists(const bm_json *array, const char *word);

/* Checks the member that marks a file as one of ours and gives its version. */
bool bm_json_check_version(const bm_json *object, const char *key, int64_t newest, bm_error *err);
