/* Walks JSON text without building a tree, which for a header, a vocabulary or a corpus would take ten times the text.
 * It only finds where values lie: whoever reads a value checks it. */
#pragma once

#include "base/json.h"

/* Borrowed bytes, not terminated. */
typedef struct bm_span {
    const char *data;
    size_t length;
} bm_span;

static inline bm_span bm_span_of(const bm_text *text) {
    return (bm_span){bm_text_string(text), text->length};
}

/* Empty unless `json` is a string. */
static inline bm_span bm_span_of_json(const bm_json *json) {
    const char *string = bm_json_string(json);
    return string ? (bm_span){string, bm_json_string_length(json)} : (bm_span){"", 0};
}

static inline bm_span bm_span_between(bm_span span, size_t start, size_t end) {
    return (bm_span){span.data + start, end - start};
}

static inline bm_span bm_span_from(bm_span span, size_t start) {
    return bm_span_between(span, start, span.length);
}

static inline bool bm_span_starts_with(bm_span span, bm_span prefix) {
    return span.length >= prefix.length && memcmp(span.data, prefix.data, prefix.length) == 0;
}

static inline bool bm_span_equal(bm_span a, bm_span b) {
    return a.length == b.length && bm_span_starts_with(a, b);
}

/* Each of these takes what is left of the text, skips white space, and moves past what it finds. */

/* The next byte, which stays; 0 at the end. */
char bm_cursor_peek(bm_span *rest);
bool bm_cursor_take(bm_span *rest, char punctuation);

/* The text of a whole value. One that never closes takes all that is left. */
bm_span bm_cursor_value(bm_span *rest);

/* One bracket, comma or colon, or else a whole string, number or word. Empty at the end. */
bm_span bm_cursor_token(bm_span *rest);

/* A string's contents, which may hold U+0000. They lie in the text, or in `scratch` if they had escapes. */
bool bm_cursor_string(bm_span *rest, bm_text *scratch, bm_span *string);

/* A whole number from 0 to `most`. Anything else is not moved past. */
bool bm_cursor_natural(bm_span *rest, int64_t most, int64_t *number);

/* The text of the value under `key`, spelled without escapes. Its data is NULL if there is none. */
bm_span bm_cursor_member(bm_span object, const char *key);

/* The tree of any one value's text, as the only item of a list, since NULL would stand for null. */
bm_json *bm_json_parse_item(bm_span value, const char *name, bm_error *err);

/* The line of `text`, from 1, on which `at` lies. */
int64_t bm_line_of(bm_span text, const char *at);
