/* What a JSON tree costs, known before it is built: a few bytes of text can stand for a kilobyte of tree. The unit is
 * one small value. */
#pragma once

#include "base/json.h"

enum { BM_JSON_MAX_VALUES = 4000000, BM_JSON_OBJECT_VALUES = 8, BM_JSON_VALUE_BYTES = 100 };

typedef struct bm_json_extent {
    int64_t values;
    int64_t members;
    size_t longest; /* no string or number takes more bytes */
} bm_json_extent;

/* The text need not be valid. */
bm_json_extent bm_json_measure(const char *text, size_t length);

/* The most memory that parsing `length` bytes of that extent takes. */
int64_t bm_json_tree_bytes(bm_json_extent extent, size_t length);

/* Of a tree that is about to be copied. Long strings and keys count for their length. */
int64_t bm_json_values(const bm_json *json);
