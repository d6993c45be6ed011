/* Stretches of a model card's text, which may hold any bytes. Private to this folder. */
#pragma once

#include "base/text.h"

typedef struct bm_excerpt {
    const char *start, *end;
} bm_excerpt;

/* With its line end. */
static inline bm_excerpt bm_excerpt_line(const char *at, const char *end) {
    const char *found = memchr(at, '\n', (size_t)(end - at));
    return (bm_excerpt){at, found ? found + 1 : end};
}

static inline bool bm_excerpt_begins(bm_excerpt text, const char *prefix) {
    return (size_t)(text.end - text.start) >= strlen(prefix) && !memcmp(text.start, prefix, strlen(prefix));
}

/* Without any of `characters` at either end. */
static inline bm_excerpt bm_excerpt_trim(bm_excerpt text, const char *characters) {
    while (text.start < text.end && *text.start && strchr(characters, *text.start))
        text.start++;
    while (text.start < text.end && text.end[-1] && strchr(characters, text.end[-1]))
        text.end--;
    return text;
}

static inline bool bm_excerpt_is_blank(bm_excerpt text) {
    text = bm_excerpt_trim(text, " \t\r\n");
    return text.start == text.end;
}

static inline void bm_excerpt_append(bm_excerpt text, bm_text *out) {
    bm_text_append_bytes(out, text.start, (size_t)(text.end - text.start));
}
