#include "base/text.h"

#include "base/cap.h"
#include "base/memory.h"
#include "base/sizes.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

/* Makes room for `length` more bytes and gives their address. */
static char *extend(bm_text *text, size_t length) {
    enum { LONGEST_MESSAGE = 8192 }; /* a job that was refused memory must still be able to say so */
    bool counts = text->length + length > LONGEST_MESSAGE;
    if (!text->failed && text->capacity - text->length <= length) {
        size_t capacity = text->length + length + text->length / 2 + 64;
        char *data = length < SIZE_MAX / 4 ? bm_reallocate(text->data, counts ? text->length : 0, capacity) : NULL;
        text->failed = !data;
        if (data) {
            text->data = data;
            text->capacity = capacity;
        } else {
            bm_shortage_set(true);
        }
    }
    text->failed = text->failed || (counts && !bm_cap_take(length));
    if (text->failed)
        return NULL;
    text->length += length;
    text->data[text->length] = '\0';
    return text->data + text->length - length;
}

void bm_text_append_bytes(bm_text *text, const void *bytes, size_t length) {
    char *room = extend(text, length);
    if (room && length)
        memcpy(room, bytes, length);
}

void bm_text_append(bm_text *text, const char *string) {
    bm_text_append_bytes(text, string, strlen(string));
}

void bm_text_repeat(bm_text *text, char character, size_t count) {
    char *room = extend(text, count);
    if (room)
        memset(room, character, count);
}

void bm_text_format(bm_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    text->failed |= length < 0;
    char *room = extend(text, (size_t)length);
    if (room) {
        va_start(arguments, format);
        vsnprintf(room, (size_t)length + 1, format, arguments);
        va_end(arguments);
    }
}

static bool is_control(utf8proc_int32_t point) {
    bool reorders = (point >= 0x202A && point <= 0x202E) || (point >= 0x2066 && point <= 0x2069);
    return reorders || utf8proc_category(point) == UTF8PROC_CATEGORY_CC;
}

/* The length of the longest start of `string` that holds no control character and no broken UTF-8. */
static size_t printable_span(const char *string) {
    for (size_t span = 0;;) {
        utf8proc_int32_t point = 0;
        utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)string + span, -1, &point);
        if (length < 1 || is_control(point))
            return span;
        span += (size_t)length;
    }
}

void bm_text_append_printable(bm_text *text, const char *string) {
    while (*string) {
        size_t span = printable_span(string);
        bm_text_append_bytes(text, string, span);
        string += span;
        if (*string)
            bm_text_format(text, "\\x%02x", (unsigned char)*string++);
    }
}

/* What no shell gives a meaning to, but for zsh's = at the start of a word. */
static const char PLAIN_IN_SHELL[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_+=:,./@%-";

/* printf makes the bytes, since dash lacks $'...'. That form is left for final newlines, which $(...) strips. */
static void append_spelled_out(bm_text *text, const char *word) {
    size_t length = strlen(word), end = length;
    while (end && word[end - 1] == '\n')
        end--;
    bm_text_append(text, "\"$(printf '");
    for (size_t i = 0; i < end; i++) {
        bool plain = strchr(PLAIN_IN_SHELL, word[i]) && word[i] != '%' && (i || word[i] != '-');
        bm_text_format(text, plain ? "%c" : "\\%03o", (unsigned char)word[i]);
    }
    bm_text_append(text, "')\"");
    for (; end < length; end++)
        bm_text_append(text, "$'\\n'");
}

void bm_text_append_quoted(bm_text *text, const char *word) {
    if (word[printable_span(word)]) {
        append_spelled_out(text, word);
    } else if (*word && *word != '=' && !word[strspn(word, PLAIN_IN_SHELL)]) {
        bm_text_append(text, word);
    } else {
        bm_text_append(text, "'");
        for (; *word; word++)
            bm_text_format(text, *word == '\'' ? "'\\''" : "%c", *word);
        bm_text_append(text, "'");
    }
}

void bm_text_append_quoted_path(bm_text *text, const char *path) {
    bm_text_append(text, *path == '-' ? "./" : "");
    bm_text_append_quoted(text, path);
}

bm_quoted bm_quote(const char *format, ...) {
    bm_quoted quoted;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(quoted.text, sizeof quoted.text, format, arguments);
    va_end(arguments);
    bm_text text = {0};
    bm_text_append_quoted(&text, quoted.text);
    bool fits = !text.failed && text.length < sizeof quoted.text - 1;
    snprintf(quoted.text, sizeof quoted.text, "%s", fits ? text.data : "...");
    bm_text_free(&text);
    return quoted;
}

void bm_text_clear(bm_text *text) {
    text->length = 0;
    if (text->data)
        text->data[0] = '\0';
}

bool bm_text_check(const bm_text *text, bm_error *err) {
    return !text->failed || bm_fail_memory(err);
}

const char *bm_text_string(const bm_text *text) {
    return text->data ? text->data : "";
}

void bm_text_free(bm_text *text) {
    free(text->data);
    *text = (bm_text){0};
}

bool bm_has_word(const char *words, const char *word) {
    size_t length = strlen(word);
    while (*words) {
        size_t span = strcspn(words, " ");
        if (span == length && memcmp(words, word, length) == 0)
            return true;
        words += span + (words[span] == ' ');
    }
    return false;
}

bool bm_contains_any(const char *text, const char *const *parts) {
    for (; *parts; parts++)
        if (strstr(text, *parts))
            return true;
    return false;
}

int bm_compare_strings(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static size_t digits_at(const char *string) {
    size_t count = 0;
    while (string[count] >= '0' && string[count] <= '9')
        count++;
    return count;
}

int bm_compare_naturally(const char *a, const char *b) {
    for (;; a++, b++) {
        size_t a_digits = digits_at(a), b_digits = digits_at(b);
        if (a_digits && b_digits && a_digits != b_digits)
            return a_digits < b_digits ? -1 : 1;
        if (*a != *b || !*a)
            return (unsigned char)*a - (unsigned char)*b;
    }
}

enum { LONGEST_WORD = 63 };

/* Insertions, deletions, substitutions and swaps of neighbours. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length) {
    unsigned char cost[LONGEST_WORD + 1][LONGEST_WORD + 1];
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            int64_t best = (int64_t)(i + j);
            if (i && j)
                best = bm_min(bm_min(cost[i - 1][j], cost[i][j - 1]) + 1, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = bm_min(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = (unsigned char)best;
        }
    }
    return cost[a_length][b_length];
}

void bm_suggestion_offer(bm_suggestion *suggestion, const char *word) {
    size_t typed_length = strlen(suggestion->typed), length = strlen(word);
    if (typed_length > LONGEST_WORD || length > LONGEST_WORD)
        return;
    size_t distance = edit_distance(suggestion->typed, typed_length, word, length);
    bool near = distance <= 1 + length / 4 || (typed_length >= 3 && bm_starts_with(word, suggestion->typed));
    if (near && (!suggestion->best || distance < suggestion->distance)) {
        suggestion->best = word;
        suggestion->distance = distance;
    }
}

int bm_choose(const char *what, const char *word, const char *const *words, size_t count, bm_error *err) {
    for (size_t i = 0; i < count; i++)
        if (words[i] && strcmp(words[i], word) == 0)
            return (int)i;
    bm_suggestion suggestion = {.typed = word};
    bm_text advice = {0};
    for (size_t i = 0; i < count; i++) {
        if (words[i]) {
            bm_suggestion_offer(&suggestion, words[i]);
            bm_text_format(&advice, "%s%s", advice.length ? ", " : "", words[i]);
        }
    }
    if (suggestion.best)
        bm_text_format(&advice, ". Did you mean '%s'?", suggestion.best);
    bm_error_set(err, BITMILL_ERROR_USAGE, "unknown %s '%.200s'; choose from %s", what, word, bm_text_string(&advice));
    bm_text_free(&advice);
    return -1;
}
