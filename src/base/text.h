/* Building and testing strings. */
#pragma once

#include "base/error.h"

#include <string.h>

/* A growing string. Zero-initialise. A failed append is remembered, so callers check once, with bm_text_check. */
typedef struct bm_text {
    char *data; /* terminated; NULL while empty */
    size_t length, capacity;
    bool failed;
} bm_text;

void bm_text_append(bm_text *text, const char *string);
void bm_text_append_bytes(bm_text *text, const void *bytes, size_t length);
void bm_text_repeat(bm_text *text, char character, size_t count);
void bm_text_format(bm_text *text, const char *format, ...) BM_PRINTF(2);

/* Appends text from a model or a user, spelling out control characters and broken UTF-8 so that no terminal obeys. */
void bm_text_append_printable(bm_text *text, const char *string);

/* Appends one word of a command that a user may paste into a shell, quoted if it needs to be. The result is printable
 * and on one line, whatever the word holds. Every printed command gets its words from here. */
void bm_text_append_quoted(bm_text *text, const char *word);

/* The same for a path, which must not pass for an option. */
void bm_text_append_quoted_path(bm_text *text, const char *path);

typedef struct bm_quoted {
    char text[1024];
} bm_quoted;

/* The same for a message: bm_fail(..., "pass --set %s", bm_quote("%s=keep", name).text). A word that is too long
 * becomes "...", since part of one could mean something else. */
bm_quoted bm_quote(const char *format, ...) BM_PRINTF(1);

void bm_text_clear(bm_text *text);
bool bm_text_check(const bm_text *text, bm_error *err);
const char *bm_text_string(const bm_text *text); /* never NULL */
void bm_text_free(bm_text *text);

static inline bool bm_equal(const char *a, const char *b) {
    return a && b && strcmp(a, b) == 0;
}

static inline bool bm_starts_with(const char *string, const char *prefix) {
    return strncmp(string, prefix, strlen(prefix)) == 0;
}

static inline bool bm_ends_with(const char *string, const char *suffix) {
    size_t length = strlen(string), tail = strlen(suffix);
    return length >= tail && memcmp(string + length - tail, suffix, tail) == 0;
}

/* What follows the last `separator`, or all of `string`: "q_proj" of a module's name, the file of a path. */
static inline const char *bm_after_last(const char *string, char separator) {
    const char *found = strrchr(string, separator);
    return found ? found + 1 : string;
}

/* Whether `word` is among the space-separated `words`. */
bool bm_has_word(const char *words, const char *word);

/* Whether `text` holds any of `parts`, which end with NULL. */
bool bm_contains_any(const char *text, const char *const *parts);

/* For qsort on an array of `const char *`: bytewise. */
int bm_compare_strings(const void *a, const void *b);

/* Like strcmp, but runs of digits compare as numbers: layer 2 comes before layer 10. */
int bm_compare_naturally(const char *a, const char *b);

/* Finds the known word nearest to a mistyped one: set `typed`, offer each word, read `best` (NULL if none is near). */
typedef struct bm_suggestion {
    const char *typed, *best;
    size_t distance;
} bm_suggestion;

void bm_suggestion_offer(bm_suggestion *suggestion, const char *word);

/* The index of `word` in `words` (where NULLs are skipped), or -1 and a usage error that names `what` and the choices.
 */
int bm_choose(const char *what, const char *word, const char *const *words, size_t count, bm_error *err);
