/* Our own writer, because manifests must be spelled as the vendors' Python spells them. json-c 0.16 writes 0.1 as
 * 0.10000000000000001, has no ASCII escapes, and leaves U+009B, which a terminal obeys, as it is. */
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/sort.h"

#include <json-c/json.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

static void write_point(utf8proc_int32_t point, bool ascii, bm_text *out) {
    static const char SPECIAL[] = "\"\\\b\f\n\r\t", ESCAPES[] = "\"\\bfnrt";
    const char *special = point > 0 && point < 0x80 ? strchr(SPECIAL, point) : NULL;
    utf8proc_uint8_t bytes[4];
    if (special)
        bm_text_format(out, "\\%c", ESCAPES[special - SPECIAL]);
    else if (ascii && point > 0xFFFF)
        bm_text_format(out, "\\u%04x\\u%04x", 0xD7C0 + (point >> 10), 0xDC00 + (point & 0x3FF));
    else if (ascii || point < 0xA0) /* control characters, which a terminal would obey */
        bm_text_format(out, "\\u%04x", point);
    else
        bm_text_append_bytes(out, bytes, (size_t)utf8proc_encode_char(point, bytes));
}

static void write_string(const char *text, size_t length, bool ascii, bm_text *out) {
    const utf8proc_uint8_t *at = (const utf8proc_uint8_t *)text, *end = at + length;
    bm_text_append(out, "\"");
    while (at < end) {
        const utf8proc_uint8_t *run = at;
        while (at < end && *at >= 0x20 && *at < 0x7F && *at != '"' && *at != '\\')
            at++;
        bm_text_append_bytes(out, run, (size_t)(at - run));
        if (at < end) {
            utf8proc_int32_t point = 0;
            utf8proc_ssize_t taken = utf8proc_iterate(at, end - at, &point);
            write_point(taken > 0 ? point : 0xFFFD, ascii, out);
            at += taken > 0 ? taken : 1;
        }
    }
    bm_text_append(out, "\"");
}

void bm_json_write_string(const char *text, bm_text *out) {
    write_string(text, strlen(text), false, out);
}

/* The shortest spelling that reads back the same. */
static void write_real(double value, bm_text *out) {
    if (!isfinite(value)) {
        bm_text_append(out, isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
        return;
    }
    char digits[40];
    int decimals = 0;
    for (; snprintf(digits, sizeof digits, "%.*e", decimals, value) > 0 && decimals < 16; decimals++)
        if (strtod(digits, NULL) == value)
            break;
    int exponent = (int)strtol(bm_after_last(digits, 'e'), NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(digits, sizeof digits, "%.*f", decimals > exponent ? decimals - exponent : 0, value);
    bm_text_format(out, "%s%s", digits, strpbrk(digits, ".e") ? "" : ".0");
}

static void write_scalar(const bm_json *json, bool ascii, bm_text *out) {
    bm_json_type type = bm_json_type_of(json);
    if (type == BM_JSON_STRING && json_object_get_userdata((bm_json *)json)) {
        bm_text_append(out, bm_json_string(json)); /* a sealed record */
    } else if (type == BM_JSON_STRING) {
        write_string(bm_json_string(json), bm_json_string_length(json), ascii, out);
    } else if (type == BM_JSON_REAL && json_object_get_userdata((bm_json *)json)) {
        bm_text_append(out, json_object_get_userdata((bm_json *)json)); /* as it was spelled when read */
    } else if (type == BM_JSON_REAL) {
        write_real(bm_json_real(json, 0), out);
    } else if (type == BM_JSON_INTEGER && bm_json_integer(json, 0) < 0) {
        bm_text_format(out, "%lld", (long long)bm_json_integer(json, 0));
    } else if (type == BM_JSON_INTEGER) {
        bm_text_format(out, "%llu", (unsigned long long)json_object_get_uint64(json));
    } else {
        bm_text_append(out, type == BM_JSON_NULL ? "null" : bm_json_boolean(json, false) ? "true" : "false");
    }
}

static void write_value(const bm_json *json, const bm_json_style *style, int level, bm_text *out);

static bool is_broken(const bm_json_style *style, int level) {
    return style->indent && (!style->broken_levels || level < style->broken_levels);
}

static void start_line(const bm_json_style *style, int level, bm_text *out) {
    bm_text_append(out, "\n");
    bm_text_repeat(out, ' ', (size_t)style->indent * (size_t)level);
}

static bool is_record(const bm_json *json) {
    for (bm_json_member m = bm_json_first(json); m.key; m = bm_json_next(m))
        if (bm_json_type_of(m.value) == BM_JSON_ARRAY)
            return false;
    return bm_json_type_of(json) == BM_JSON_OBJECT;
}

static void write_entry(const char *key, const bm_json *value, size_t index, const bm_json_style *style, int level,
                        bm_text *out) {
    if (index)
        bm_text_append(out, style->indent && !is_broken(style, level) ? ", " : ",");
    if (is_broken(style, level))
        start_line(style, level + 1, out);
    if (key) {
        write_string(key, strlen(key), style->ascii, out);
        bm_text_append(out, style->indent ? ": " : ":");
    }
    bm_json_style inner = *style;
    if (style->flat_records && !key && is_broken(style, level) && is_record(value))
        inner.broken_levels = level + 1;
    write_value(value, &inner, level + 1, out);
}

static void write_members(const bm_json *object, const bm_json_style *style, int level, bm_text *out) {
    bm_error ignored;
    bm_json_member *members = bm_allocate((int64_t)bm_json_count(object), sizeof *members, &ignored);
    out->failed |= !members;
    size_t count = 0;
    for (bm_json_member m = bm_json_first(object); members && m.key; m = bm_json_next(m))
        members[count++] = m;
    if (level < style->sorted_levels)
        bm_sort(members, count, sizeof *members, bm_compare_strings); /* a member starts with its key */
    for (size_t i = 0; i < count; i++)
        write_entry(members[i].key, members[i].value, i, style, level, out);
    free(members);
}

static void write_value(const bm_json *json, const bm_json_style *style, int level, bm_text *out) {
    bool is_object = bm_json_type_of(json) == BM_JSON_OBJECT;
    if (!is_object && bm_json_type_of(json) != BM_JSON_ARRAY) {
        write_scalar(style->finite && !isfinite(bm_json_real(json, 0)) ? NULL : json, style->ascii, out);
        return;
    }
    bm_text_append(out, is_object ? "{" : "[");
    if (is_object)
        write_members(json, style, level, out);
    for (size_t i = 0; !is_object && i < bm_json_count(json); i++)
        write_entry(NULL, bm_json_at(json, i), i, style, level, out);
    if (bm_json_count(json) && is_broken(style, level))
        start_line(style, level, out);
    bm_text_append(out, is_object ? "}" : "]");
}

bool bm_json_write(const bm_json *json, bm_json_style style, bm_text *out, bm_error *err) {
    if (!bm_json_check(json, err))
        return false;
    write_value(json, &style, 0, out);
    if (style.final_newline)
        bm_text_append(out, "\n");
    return bm_text_check(out, err);
}

bm_json *bm_json_seal(bm_json *record) {
    static const bm_json_style STYLE = {.indent = 1, .broken_levels = 1, .ascii = true, .finite = true};
    bm_text line = {0};
    bm_error ignored;
    if (bm_json_check(record, &ignored))
        write_value(record, &STYLE, STYLE.broken_levels, &line);
    bm_json *sealed = line.failed ? NULL : bm_json_new_string(line.data);
    if (sealed)
        json_object_set_userdata(sealed, sealed, NULL);
    bm_text_free(&line);
    bm_json_free(record);
    return sealed;
}

bool bm_json_save(const bm_json *json, const char *path, bm_error *err) {
    bm_text text = {0};
    bool ok =
        bm_json_write(json, (bm_json_style){.indent = 2, .flat_records = true, .final_newline = true}, &text, err) &&
        bm_replace_file(path, text.data, text.length, err);
    bm_text_free(&text);
    return ok;
}
