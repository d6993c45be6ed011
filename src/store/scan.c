#include "store/scan.h"

#include "base/sizes.h"

#include <stdarg.h>
#include <stdio.h>

void bm_scan_fail(bm_scan *scan, const char *format, ...) {
    if (scan->failed)
        return;
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    bm_error_set(scan->err, BITMILL_ERROR_INPUT, "%s: %s", scan->path, cause);
    scan->failed = true;
}

static void expected(bm_scan *scan, const char *what) {
    if (scan->at >= scan->length)
        bm_scan_fail(scan, "not valid JSON: it ends too early");
    else if (scan->key.length)
        bm_scan_fail(scan, "not valid JSON: expected %s at byte %zu, after the key \"%.200s\"", what, scan->at,
                     scan->key.data);
    else
        bm_scan_fail(scan, "not valid JSON: expected %s at byte %zu", what, scan->at);
}

/* The next character that is not white space; 0 at the end and after a fault. */
static char peek(bm_scan *scan) {
    char c = scan->text[scan->at];
    while (c == ' ' || c == '\n' || c == '\r' || c == '\t')
        c = scan->text[++scan->at];
    return scan->failed ? '\0' : c;
}

static bool take(bm_scan *scan, char wanted) {
    bool found = peek(scan) == wanted;
    scan->at += found;
    return found;
}

void bm_scan_open(bm_scan *scan, char bracket) {
    if (!take(scan, bracket))
        expected(scan, bracket == '{' ? "an object in { }" : "a list in [ ]");
    scan->first = true;
}

static bool more(bm_scan *scan, char closer) {
    bool first = scan->first;
    scan->first = false;
    if (take(scan, closer))
        return false;
    if (!first && !take(scan, ','))
        expected(scan, closer == '}' ? "',' or '}'" : "',' or ']'");
    return !scan->failed;
}

/* Where the value at the cursor ends, if it is well formed. */
static size_t value_end(const bm_scan *scan) {
    size_t at = scan->at, depth = 0;
    for (bool quoted = false; at < scan->length; at++) {
        char c = scan->text[at];
        if (quoted && c == '\\' && at + 1 < scan->length)
            at++;
        else if (c == '"')
            quoted = !quoted;
        else if (!quoted && (c == '{' || c == '['))
            depth++;
        else if (!quoted && !depth && (c == '}' || c == ']' || c == ',' || c == ':'))
            break;
        else if (!quoted && (c == '}' || c == ']'))
            depth--;
    }
    return at;
}

/* The value at the cursor, as the one item of a list. */
static bm_json *wrapped_value(bm_scan *scan) {
    peek(scan);
    if (scan->failed)
        return NULL;
    size_t end = value_end(scan);
    bm_text wrapped = {0};
    bm_text_append(&wrapped, "[");
    bm_text_append_bytes(&wrapped, scan->text + scan->at, end - scan->at);
    bm_text_append(&wrapped, "]");
    char name[1024];
    snprintf(name, sizeof name, "%s: the value at byte %zu", scan->path, scan->at);
    bm_json *list =
        bm_text_check(&wrapped, scan->err) ? bm_json_parse(wrapped.data, wrapped.length, name, scan->err) : NULL;
    bm_text_free(&wrapped);
    scan->failed = !list;
    if (list && bm_json_count(list) != 1)
        expected(scan, "a value");
    scan->at = end;
    return list;
}

bm_json *bm_scan_value(bm_scan *scan) {
    bm_json *list = wrapped_value(scan), *value = bm_json_copy(bm_json_at(list, 0));
    if (bm_json_at(list, 0) && !value)
        scan->failed = !bm_fail_memory(scan->err);
    bm_json_free(list);
    return value;
}

void bm_scan_skip(bm_scan *scan) {
    bm_json_free(wrapped_value(scan));
}

static void read_string(bm_scan *scan, bm_text *out) {
    if (peek(scan) != '"') {
        expected(scan, "a string");
        return;
    }
    const char *start = scan->text + scan->at + 1, *end = start;
    while (*end >= ' ' && *end <= '~' && *end != '"' && *end != '\\')
        end++;
    bm_text_clear(out);
    if (*end == '"') {
        bm_text_append_bytes(out, start, (size_t)(end - start));
        scan->at = (size_t)(end + 1 - scan->text);
    } else {
        bm_json *list = wrapped_value(scan);
        const char *string = bm_json_string(bm_json_at(list, 0));
        if (string && strlen(string) != bm_json_string_length(bm_json_at(list, 0)))
            bm_scan_fail(scan, "the name that starts \"%.200s\" holds a zero byte", string);
        bm_text_append(out, string ? string : "");
        bm_json_free(list);
    }
    scan->failed = scan->failed || !bm_text_check(out, scan->err);
}

bool bm_scan_member(bm_scan *scan) {
    if (!more(scan, '}'))
        return false;
    read_string(scan, &scan->key);
    if (!take(scan, ':'))
        expected(scan, "':'");
    return !scan->failed;
}

bool bm_scan_item(bm_scan *scan) {
    return more(scan, ']');
}

bool bm_scan_key_is(const bm_scan *scan, const char *key) {
    return bm_equal(scan->key.data, key);
}

const char *bm_scan_string(bm_scan *scan) {
    read_string(scan, &scan->string);
    return bm_text_string(&scan->string);
}

int64_t bm_scan_count(bm_scan *scan) {
    char first = peek(scan);
    const char *start = scan->text + scan->at, *end = start;
    int64_t count = 0;
    bool fits = true;
    for (; *end >= '0' && *end <= '9'; end++)
        fits = fits && bm_checked_multiply(count, 10, &count) && bm_checked_add(count, *end - '0', &count);
    if (end == start || !fits || (first == '0' && end > start + 1) || *end == '.' || *end == 'e' || *end == 'E')
        expected(scan, "a whole number from 0 to 2^63 - 1");
    scan->at = (size_t)(end - scan->text);
    return scan->failed ? 0 : count;
}

bool bm_scan_finish(bm_scan *scan) {
    peek(scan);
    if (scan->at < scan->length)
        expected(scan, "nothing more");
    bm_text_free(&scan->key);
    bm_text_free(&scan->string);
    return !scan->failed;
}
