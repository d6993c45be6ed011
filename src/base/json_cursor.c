#include "base/json_cursor.h"

#include "base/sizes.h"

static bool is_blank(char c) {
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

char bm_cursor_peek(bm_span *rest) {
    size_t at = 0;
    while (at < rest->length && is_blank(rest->data[at]))
        at++;
    *rest = bm_span_from(*rest, at);
    return rest->length ? rest->data[0] : '\0';
}

bool bm_cursor_take(bm_span *rest, char punctuation) {
    if (bm_cursor_peek(rest) != punctuation)
        return false;
    *rest = bm_span_from(*rest, 1);
    return true;
}

/* Where the string that opens at `at` closes; at or past the text's end if it never does. */
static size_t closing_quote(bm_span text, size_t at) {
    for (at++; at < text.length && text.data[at] != '"'; at++)
        at += text.data[at] == '\\';
    return at;
}

static size_t value_length(bm_span text) {
    size_t depth = 0;
    for (size_t at = 0; at < text.length; at++) {
        char c = text.data[at];
        bool closes = c == '}' || c == ']';
        if (!depth && (closes || c == ',' || is_blank(c)))
            return at;
        if (c == '"')
            at = closing_quote(text, at);
        depth = depth + (c == '{' || c == '[') - closes;
        if (!depth && (closes || c == '"') && at < text.length)
            return at + 1;
    }
    return text.length;
}

bm_span bm_cursor_value(bm_span *rest) {
    bm_cursor_peek(rest);
    bm_span value = {rest->data, value_length(*rest)};
    *rest = bm_span_from(*rest, value.length);
    return value;
}

bm_span bm_cursor_token(bm_span *rest) {
    char first = bm_cursor_peek(rest);
    bm_span mark = {rest->data, 1};
    return rest->length && strchr("{}[],:", first) && bm_cursor_take(rest, first) ? mark : bm_cursor_value(rest);
}

bm_json *bm_json_parse_item(bm_span value, const char *name, bm_error *err) {
    bm_text listed = {0};
    bm_text_append(&listed, "[");
    bm_text_append_bytes(&listed, value.data, value.length);
    bm_text_append(&listed, "]");
    bm_json *list = bm_text_check(&listed, err) ? bm_json_parse(listed.data, listed.length, name, err) : NULL;
    bm_text_free(&listed);
    return list;
}

static bool unescape(bm_span quoted, bm_text *out) {
    bm_error ignored;
    bm_json *list = bm_json_parse_item(quoted, "", &ignored);
    const bm_json *string = bm_json_at(list, 0);
    bool ok = string != NULL;
    bm_text_clear(out);
    if (ok)
        bm_text_append_bytes(out, bm_json_string(string), bm_json_string_length(string));
    bm_json_free(list);
    return ok && !out->failed;
}

bool bm_cursor_string(bm_span *rest, bm_text *scratch, bm_span *string) {
    size_t end = bm_cursor_peek(rest) == '"' ? closing_quote(*rest, 0) : rest->length;
    if (end >= rest->length)
        return false;
    *string = bm_span_between(*rest, 1, end);
    if (memchr(string->data, '\\', string->length)) {
        if (!unescape(bm_span_between(*rest, 0, end + 1), scratch))
            return false;
        *string = bm_span_of(scratch);
    }
    *rest = bm_span_from(*rest, end + 1);
    return true;
}

bool bm_cursor_natural(bm_span *rest, int64_t most, int64_t *number) {
    bm_cursor_peek(rest);
    bm_span digits = {rest->data, value_length(*rest)};
    int64_t value = 0;
    bool ok = digits.length == 1 || (digits.length && *digits.data != '0');
    for (size_t i = 0; ok && i < digits.length; i++)
        ok = digits.data[i] >= '0' && digits.data[i] <= '9' && bm_checked_multiply(value, 10, &value) &&
             bm_checked_add(value, digits.data[i] - '0', &value) && value <= most;
    if (ok) {
        *number = value;
        *rest = bm_span_from(*rest, digits.length);
    }
    return ok;
}

bm_span bm_cursor_member(bm_span object, const char *key) {
    bm_span wanted = {key, strlen(key)};
    for (char before = '{'; object.length && bm_cursor_take(&object, before); before = ',') {
        bm_span name = bm_cursor_value(&object);
        if (name.length < 2 || !bm_cursor_take(&object, ':'))
            break;
        bm_span value = bm_cursor_value(&object);
        if (bm_span_equal(bm_span_between(name, 1, name.length - 1), wanted))
            return value;
    }
    return (bm_span){0};
}

int64_t bm_line_of(bm_span text, const char *at) {
    int64_t line = 1;
    for (const char *c = text.data; c < at; c++)
        line += *c == '\n';
    return line;
}
