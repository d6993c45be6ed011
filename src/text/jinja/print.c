/* Values as text: Python's str and repr, and json.dumps. */
#include "text/jinja/value.h"

#include <math.h>
#include <stdio.h>
#include <utf8proc.h>

typedef struct {
    rendering *r;
    builder out;
    bool json, ascii, sorted, indented;
    bm_span comma, colon, indent;
} printer;

static void put(printer *p, const char *text) {
    bm_jinja_write(p->r, &p->out, SPAN(text));
}

static bool is_printable(const printer *p, int32_t code) {
    if (p->json)
        return code >= ' ' && (!p->ascii || code < 0x7F);
    utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void put_escape(printer *p, int32_t code) {
    static const char SHORT[] = "\n\r\t\\\"'\b\f", LETTERS[] = "nrt\\\"'bf";
    const char *known = code < 0x80 ? memchr(SHORT, code, p->json ? 8 : 6) : NULL;
    unsigned number = (unsigned)code;
    char text[24];
    if (known)
        snprintf(text, sizeof text, "\\%c", LETTERS[known - SHORT]);
    else if (p->json && number > 0xFFFF)
        snprintf(text, sizeof text, "\\u%04x\\u%04x", 0xD7C0 + (number >> 10), 0xDC00 + (number & 0x3FF));
    else
        snprintf(text, sizeof text,
                 number > 0xFFFF            ? "\\U%08x"
                 : p->json || number > 0xFF ? "\\u%04x"
                                            : "\\x%02x",
                 number);
    put(p, text);
}

static void put_quoted(printer *p, bm_span text) {
    if (!bm_jinja_scan(p->r, 4 * text.length))
        return;
    bool doubled = p->json || (memchr(text.data, '\'', text.length) && !memchr(text.data, '"', text.length));
    const char *quote = doubled ? "\"" : "'";
    put(p, quote);
    size_t written = 0;
    for (size_t at = 0, bytes; at < text.length && !p->r->failed; at += bytes) {
        int32_t code = 0;
        bytes = bm_jinja_character(bm_span_from(text, at), &code);
        if (code != *quote && code != '\\' && is_printable(p, code))
            continue;
        bm_jinja_write(p->r, &p->out, bm_span_between(text, written, at));
        put_escape(p, code);
        written = at + bytes;
    }
    bm_jinja_write(p->r, &p->out, bm_span_from(text, written));
    put(p, quote);
}

static void put_string(printer *p, value string) {
    bool wrapped = string.markup && !p->json;
    put(p, wrapped ? "Markup(" : "");
    put_quoted(p, string.text);
    put(p, wrapped ? ")" : "");
}

static void put_real(printer *p, double real) {
    enum { STEPS = 100 }; /* finding the shortest spelling is slow */
    if (!bm_jinja_step(p->r, STEPS))
        return;
    bm_json *json = bm_json_new_real(real);
    bm_text text = {0};
    if (!p->json && !isfinite(real))
        put(p, isnan(real) ? "nan" : real > 0 ? "inf" : "-inf");
    else if (bm_json_check(json, p->r->err) && bm_json_write(json, (bm_json_style){0}, &text, p->r->err))
        put(p, bm_text_string(&text));
    else
        p->r->failed = true;
    bm_text_free(&text);
    bm_json_free(json);
}

static void put_value(printer *p, value v, int level);

static void break_line(printer *p, int level) {
    put(p, p->indented ? "\n" : "");
    for (int i = 0; p->indented && i < level; i++)
        bm_jinja_write(p->r, &p->out, p->indent);
}

static void put_member(printer *p, value key, value item, int level) {
    bool quoted = p->json && key.kind != IS_STRING;
    if (p->json && key.kind > IS_STRING)
        bm_jinja_mismatch(p->r, "tojson", key);
    put(p, quoted ? "\"" : "");
    put_value(p, key, level);
    put(p, quoted ? "\"" : "");
    bm_jinja_write(p->r, &p->out, p->colon);
    put_value(p, item, level);
}

static void put_container(printer *p, value v, int level) {
    bool is_dict = v.kind == IS_DICT, is_tuple = v.kind == IS_TUPLE && !p->json;
    value list = is_dict ? bm_jinja_pairs(p->r, v, IS_LIST) : v;
    if (is_dict && p->sorted)
        bm_jinja_sort(p->r, list, false);
    put(p, is_dict ? "{" : is_tuple ? "(" : "[");
    for (size_t i = 0; i < list.items->count && !p->r->failed; i++) {
        value item = list.items->at[i];
        bm_jinja_write(p->r, &p->out, i ? p->comma : SPAN(""));
        break_line(p, level + 1);
        if (is_dict)
            put_member(p, item.items->at[0], item.items->at[1], level + 1);
        else
            put_value(p, item, level + 1);
    }
    if (list.items->count)
        break_line(p, level);
    put(p, is_dict ? "}" : !is_tuple ? "]" : list.items->count == 1 ? ",)" : ")");
}

static void put_value(printer *p, value v, int level) {
    static const char *const WORDS[2][3] = {{"False", "True", "None"}, {"false", "true", "null"}};
    if (!bm_jinja_enter(p->r))
        return;
    char digits[24];
    if (v.kind == IS_NONE || v.kind == IS_BOOLEAN)
        put(p, WORDS[p->json][v.kind == IS_NONE ? 2 : v.integer]);
    else if (v.kind == IS_INTEGER && snprintf(digits, sizeof digits, "%lld", (long long)v.integer) > 0)
        put(p, digits);
    else if (v.kind == IS_REAL)
        put_real(p, v.real);
    else if (v.kind == IS_STRING)
        put_string(p, v);
    else if (v.kind == IS_LIST || v.kind == IS_TUPLE || v.kind == IS_DICT)
        put_container(p, v, level);
    else if (v.kind == IS_UNDEFINED && !p->json)
        put(p, "Undefined");
    else
        bm_jinja_mismatch(p->r, p->json ? "tojson" : "string", v);
    p->r->depth--;
}

value bm_jinja_string(rendering *r, value v) {
    if (v.kind == IS_STRING)
        return v;
    printer p = {r, .comma = SPAN(", "), .colon = SPAN(": ")};
    if (v.kind != IS_UNDEFINED)
        put_value(&p, v, 0);
    return bm_jinja_built(&p.out);
}

value bm_jinja_to_json(rendering *r, value v, const value *style) {
    printer p = {r, .json = true, .ascii = bm_jinja_is_true(style[0]), .sorted = bm_jinja_is_true(style[3]),
                 .colon = SPAN(": ")};
    p.indented = bm_jinja_is_given(style[1]) && style[1].kind != IS_NONE;
    p.comma = p.indented ? SPAN(",") : SPAN(", ");
    if (p.indented)
        p.indent = bm_jinja_string(
                       r, style[1].kind == IS_STRING ? style[1] : bm_jinja_operate(r, "*", STRING(SPAN(" ")), style[1]))
                       .text;
    if (style[2].kind > IS_NONE) {
        const items *two = bm_jinja_each(r, style[2]);
        if (two->count != 2 || two->at[0].kind != IS_STRING || two->at[1].kind != IS_STRING)
            return bm_jinja_fail(r, "`separators` must be two strings");
        p.comma = two->at[0].text;
        p.colon = two->at[1].text;
    }
    put_value(&p, v, 0);
    return bm_jinja_built(&p.out);
}
