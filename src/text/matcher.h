/* Finds a tokenizer's pattern in valid UTF-8. Unlike base/pattern.h it knows Unicode, takes subjects of any length,
 * and fails rather than miss a match. It serves one thread at a time. */
#pragma once

#include "base/json.h"
#include "base/json_cursor.h"

typedef struct bm_matcher bm_matcher;

bm_matcher *bm_matcher_literal(bm_span text, bm_error *err);
bm_matcher *bm_matcher_regex(const char *pattern, bm_error *err); /* in Oniguruma's dialect */

/* From {"String": ...} or {"Regex": ...}. */
bm_matcher *bm_matcher_read(const bm_json *pattern, bm_error *err);
void bm_matcher_free(bm_matcher *matcher);

/* Zero-initialise, then call bm_matcher_next until `found` is false; both ends are then the end of the text. */
typedef struct bm_match {
    size_t start, end;
    bool found;
} bm_match;

bool bm_matcher_next(bm_matcher *matcher, bm_span text, bm_match *match, bm_error *err);

/* Appends `text` with `replacement` in place of every match. */
bool bm_matcher_replace(bm_matcher *matcher, bm_span text, bm_span replacement, bm_text *out, bm_error *err);
