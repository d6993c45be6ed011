#include "store/scan.h"

#include <stdarg.h>
#include <stdio.h>

bm_scan bm_scan_start(bm_span text, const char *path, bm_error *err) {
    return (bm_scan){.text = text, .rest = text, .path = path, .err = err};
}

static size_t position(const bm_scan *scan) {
    return scan->text.length - scan->rest.length;
}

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
    if (!scan->rest.length)
        bm_scan_fail(scan, "not valid JSON: it ends too early");
    else if (scan->key.length)
        bm_scan_fail(scan, "not valid JSON: expected %s at byte %zu, after the key \"%.200s\"", what, position(scan),
                     scan->key.data);
    else
        bm_scan_fail(scan, "not valid JSON: expected %s at byte %zu", what, position(scan));
}

static bool take(bm_scan *scan, char wanted) {
    return !scan->failed && bm_cursor_take(&scan->rest, wanted);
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

bm_json *bm_scan_value(bm_scan *scan) {
    if (scan->failed)
        return NULL;
    bm_cursor_peek(&scan->rest);
    char name[1024];
    snprintf(name, sizeof name, "%s: the value at byte %zu", scan->path, position(scan));
    bm_json *list = bm_json_parse_item(bm_cursor_value(&scan->rest), name, scan->err);
    bm_json *value = bm_json_share(bm_json_at(list, 0));
    scan->failed = !list;
    if (list && !bm_json_count(list))
        expected(scan, "a value");
    bm_json_free(list);
    return value;
}

void bm_scan_skip(bm_scan *scan) {
    bm_json_free(bm_scan_value(scan));
}

static void read_string(bm_scan *scan, bm_text *out) {
    if (scan->failed || bm_cursor_peek(&scan->rest) != '"') {
        expected(scan, "a string");
        return;
    }
    const char *text = scan->rest.data;
    size_t end = 1;
    while (end < scan->rest.length && text[end] >= ' ' && text[end] <= '~' && text[end] != '"' && text[end] != '\\')
        end++;
    bm_text_clear(out);
    if (end < scan->rest.length && text[end] == '"') {
        bm_text_append_bytes(out, text + 1, end - 1);
        scan->rest = bm_span_from(scan->rest, end + 1);
    } else {
        bm_json *json = bm_scan_value(scan);
        bm_span string = bm_span_of_json(json);
        if (strlen(string.data) != string.length)
            bm_scan_fail(scan, "the name that starts \"%.200s\" holds a zero byte", string.data);
        bm_text_append(out, string.data);
        bm_json_free(json);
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
    int64_t count = 0;
    if (!scan->failed && !bm_cursor_natural(&scan->rest, INT64_MAX, &count))
        expected(scan, "a whole number from 0 to 2^63 - 1");
    return count;
}

bool bm_scan_finish(bm_scan *scan) {
    bm_cursor_peek(&scan->rest);
    if (scan->rest.length)
        expected(scan, "nothing more");
    bm_text_free(&scan->key);
    bm_text_free(&scan->string);
    return !scan->failed;
}
