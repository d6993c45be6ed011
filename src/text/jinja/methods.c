/* The methods of Python's strings and dicts. */
#include "text/jinja/value.h"

#include <utf8proc.h>

enum { LEFT = 1, RIGHT = 2 };
enum { LOWER, UPPER, CAPITALIZED, TITLE };
enum { KEYS, VALUES, ITEMS };

size_t bm_jinja_search(rendering *r, bm_span text, bm_span part, size_t from) {
    if (!part.length)
        return from;
    for (size_t at = from; at + part.length <= text.length; at++) {
        const char *first = memchr(text.data + at, *part.data, text.length - part.length + 1 - at);
        size_t next = first ? (size_t)(first - text.data) : text.length;
        if (!bm_jinja_step(r, 1 + (next - at + part.length) / 64) || !first)
            break;
        if (memcmp(first, part.data, part.length) == 0)
            return next;
        at = next;
    }
    return SIZE_MAX;
}

static bm_span text_of(rendering *r, const builtin *self, value argument) {
    if (argument.kind != IS_STRING)
        bm_jinja_mismatch(r, self->name, argument);
    return argument.kind == IS_STRING ? argument.text : SPAN("");
}

/* How many times at most; by default, without end. */
static int64_t count_of(rendering *r, const builtin *self, value argument) {
    if (bm_jinja_is_given(argument) && !bm_jinja_is_whole(argument))
        bm_jinja_mismatch(r, self->name, argument);
    return bm_jinja_is_whole(argument) && argument.integer >= 0 ? argument.integer : INT64_MAX;
}

static bool is_default(value argument) {
    return !bm_jinja_is_given(argument) || argument.kind == IS_NONE;
}

static value strip(rendering *r, const builtin *self, value subject, const value *given) {
    bm_span text = subject.text, set = is_default(given[0]) ? SPAN("") : text_of(r, self, given[0]);
    int32_t code = 0;
    if (is_default(given[0])) {
        text = self->variant & LEFT ? bm_jinja_strip_left(text) : text;
        text = self->variant & RIGHT ? bm_jinja_strip_right(text) : text;
        bm_jinja_step(r, subject.text.length - text.length);
    }
    for (size_t bytes; set.length && (self->variant & LEFT) && text.length; text = bm_span_from(text, bytes))
        if (bm_jinja_search(r, set, bm_span_between(text, 0, bytes = bm_jinja_character(text, &code)), 0) == SIZE_MAX)
            break;
    for (size_t last; set.length && (self->variant & RIGHT) && text.length; text.length = last) {
        for (last = text.length - 1; last && (text.data[last] & 0xC0) == 0x80;)
            last--;
        if (bm_jinja_search(r, set, bm_span_from(text, last), 0) == SIZE_MAX)
            break;
    }
    subject.text = text;
    return subject;
}

static bool has_end(rendering *r, bm_span text, bm_span end, int side) {
    return end.length <= text.length && bm_jinja_scan(r, end.length) &&
           bm_span_starts_with(bm_span_from(text, side == LEFT ? 0 : text.length - end.length), end);
}

static value ends_with(rendering *r, const builtin *self, value subject, const value *given) {
    bool several = given[0].kind == IS_TUPLE;
    for (size_t i = 0; i < (several ? given[0].items->count : 1) && bm_jinja_step(r, 1); i++)
        if (has_end(r, subject.text, text_of(r, self, several ? given[0].items->at[i] : given[0]), self->variant))
            return BOOLEAN(true);
    return BOOLEAN(false);
}

static value remove_end(rendering *r, const builtin *self, value subject, const value *given) {
    bm_span text = subject.text, end = text_of(r, self, given[0]);
    if (!has_end(r, text, end, self->variant))
        return subject;
    return STRING(self->variant == LEFT ? bm_span_from(text, end.length)
                                        : bm_span_between(text, 0, text.length - end.length));
}

static value split_at_spaces(rendering *r, bm_span text, int64_t most) {
    value parts = bm_jinja_new(r, IS_LIST);
    for (bm_jinja_scan(r, 4 * text.length); (text = bm_jinja_strip_left(text)).length && !r->failed; most--) {
        size_t end = most ? 0 : text.length;
        int32_t code = 0;
        for (size_t bytes; end < text.length &&
                           (bytes = bm_jinja_character(bm_span_from(text, end), &code), !bm_jinja_is_space(code));)
            end += bytes;
        bm_jinja_push(r, parts, STRING(bm_span_between(text, 0, end)));
        text = bm_span_from(text, end);
    }
    return parts;
}

static value split_at(rendering *r, bm_span text, bm_span separator, int64_t most) {
    value parts = bm_jinja_new(r, IS_LIST);
    size_t start = 0;
    if (!separator.length)
        bm_jinja_refuse(r, "an empty separator");
    for (size_t at; most-- && !r->failed && (at = bm_jinja_search(r, text, separator, start)) != SIZE_MAX;
         start = at + separator.length)
        bm_jinja_push(r, parts, STRING(bm_span_between(text, start, at)));
    bm_jinja_push(r, parts, STRING(bm_span_from(text, start)));
    return parts;
}

static value split(rendering *r, const builtin *self, value subject, const value *given) {
    int64_t most = count_of(r, self, given[1]);
    return is_default(given[0]) ? split_at_spaces(r, subject.text, most)
                                : split_at(r, subject.text, text_of(r, self, given[0]), most);
}

static value split_lines(rendering *r, const builtin *self, value subject, const value *given) {
    count_of(r, self, given[0]); /* Python takes only a whole number for it */
    value lines = bm_jinja_new(r, IS_LIST);
    bm_span text = subject.text;
    size_t start = 0;
    bm_jinja_scan(r, 4 * text.length);
    for (size_t at = 0, bytes; at < text.length && !r->failed; at += bytes) {
        int32_t c = 0;
        bytes = bm_jinja_character(bm_span_from(text, at), &c);
        bytes += c == '\r' && at + 1 < text.length && text.data[at + 1] == '\n';
        if ((c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 || c == 0x2029) {
            bm_jinja_push(r, lines, STRING(bm_span_between(text, start, bm_jinja_is_true(given[0]) ? at + bytes : at)));
            start = at + bytes;
        }
    }
    if (start < text.length)
        bm_jinja_push(r, lines, STRING(bm_span_from(text, start)));
    return lines;
}

static value join(rendering *r, const builtin *self, value subject, const value *given) {
    const items *parts = bm_jinja_each(r, given[0]);
    builder out = {0};
    for (size_t i = 0; i < parts->count; i++) {
        bm_jinja_write(r, &out, i ? subject.text : SPAN(""));
        bm_jinja_write(r, &out, text_of(r, self, parts->at[i]));
    }
    return bm_jinja_built(&out);
}

static value replace(rendering *r, const builtin *self, value subject, const value *given) {
    value parts = split_at(r, subject.text, text_of(r, self, given[0]), count_of(r, self, given[2]));
    return join(r, self, STRING(text_of(r, self, given[1])), &parts);
}

static value count(rendering *r, const builtin *self, value subject, const value *given) {
    return INTEGER((int64_t)split_at(r, subject.text, text_of(r, self, given[0]), INT64_MAX).items->count - 1);
}

static value find(rendering *r, const builtin *self, value subject, const value *given) {
    bm_span part = text_of(r, self, given[0]);
    size_t at = bm_jinja_search(r, subject.text, part, 0);
    for (size_t next = at; self->variant == RIGHT && next != SIZE_MAX && bm_jinja_step(r, 1);) {
        at = next;
        next = at < subject.text.length ? bm_jinja_search(r, subject.text, part, at + 1) : SIZE_MAX;
    }
    return at == SIZE_MAX ? INTEGER(-1) : bm_jinja_length(r, STRING(bm_span_between(subject.text, 0, at)));
}

static bool is_cased(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

/* A capital sigma is written another way at the end of a word. Marks and the like beside it are not followed up. */
static int32_t small_sigma(rendering *r, int32_t before, bm_span rest) {
    int32_t after = ' ';
    if (rest.length)
        bm_jinja_character(rest, &after);
    if (is_cased(after) || bm_jinja_is_space(before))
        return 0x3C3;
    if (!is_cased(before) || !(bm_jinja_is_space(after) || after == ',' || after == '!' || after == '?'))
        bm_jinja_refuse(r, "lowering a sigma beside a mark");
    return 0x3C2;
}

static value change_case(rendering *r, const builtin *self, value subject, const value *given) {
    (void)given;
    builder out = {0};
    int32_t before = ' ', code = 0, folded[4];
    for (bm_span rest = subject.text; rest.length && !r->failed; before = code) {
        rest = bm_span_from(rest, bm_jinja_character(rest, &code));
        bool raised = self->variant == UPPER || (self->variant == CAPITALIZED && !out.length) ||
                      (self->variant == TITLE && !is_cased(before));
        if (raised && code >= 0x80 && utf8proc_decompose_char(code, folded, 4, UTF8PROC_CASEFOLD, NULL) > 1)
            return bm_jinja_refuse(r, "`%s` of U+%04X, which becomes several letters,", self->name, (unsigned)code);
        int32_t changed = !raised ? (code == 0x3A3 ? small_sigma(r, before, rest) : utf8proc_tolower(code))
                          : self->variant == UPPER ? utf8proc_toupper(code)
                                                   : utf8proc_totitle(code);
        uint8_t bytes[4];
        bm_span encoded = {(const char *)bytes, (size_t)utf8proc_encode_char(changed, bytes)};
        bm_jinja_write(r, &out, code == 0x130 ? SPAN("i\xCC\x87") : encoded); /* a dotted I keeps its dot */
    }
    return bm_jinja_built(&out);
}

/* Only with fields that are empty. */
static value format(rendering *r, const builtin *self, value subject, const value *given) {
    (void)self;
    builder out = {0};
    bm_span text = subject.text;
    for (size_t at = 0, used = 0; at < text.length && !r->failed; at++) {
        char c = text.data[at], next = at + 1 < text.length ? text.data[at + 1] : '\0';
        bool brace = c == '{' || c == '}', field = c == '{' && next == '}';
        if (field ? used == given[0].items->count : brace && next != c)
            return bm_jinja_refuse(r, "`format` with other fields than one {} for each argument");
        bm_jinja_write(r, &out,
                       field ? bm_jinja_string(r, given[0].items->at[used++]).text : bm_span_between(text, at, at + 1));
        at += brace;
    }
    return bm_jinja_built(&out);
}

static value get(rendering *r, const builtin *self, value subject, const value *given) {
    if (given[0].kind == IS_LIST || given[0].kind == IS_DICT)
        return bm_jinja_mismatch(r, self->name, given[0]);
    const value *place = bm_jinja_find(r, subject, given[0]);
    return place ? *place : bm_jinja_is_given(given[1]) ? given[1] : NONE;
}

static value view(rendering *r, const builtin *self, value subject, const value *given) {
    (void)given;
    if (self->variant == ITEMS)
        return bm_jinja_pairs(r, subject, IS_VIEW);
    value shown = bm_jinja_new(r, IS_VIEW);
    for (size_t i = (size_t)self->variant; i < subject.items->count; i += 2)
        bm_jinja_push(r, shown, subject.items->at[i]);
    return shown;
}

static const builtin OF_STRINGS[] = {
    {"strip", strip, "chars", LEFT | RIGHT},
    {"lstrip", strip, "chars", LEFT},
    {"rstrip", strip, "chars", RIGHT},
    {"startswith", ends_with, "prefix!", LEFT},
    {"endswith", ends_with, "suffix!", RIGHT},
    {"removeprefix", remove_end, "prefix!", LEFT},
    {"removesuffix", remove_end, "suffix!", RIGHT},
    {"split", split, "sep maxsplit", 0},
    {"splitlines", split_lines, "keepends", 0},
    {"join", join, "iterable!", 0},
    {"replace", replace, "old! new! count", 0},
    {"count", count, "sub!", 0},
    {"find", find, "sub!", LEFT},
    {"rfind", find, "sub!", RIGHT},
    {"lower", change_case, "", LOWER},
    {"upper", change_case, "", UPPER},
    {"capitalize", change_case, "", CAPITALIZED},
    {"title", change_case, "", TITLE},
    {"format", format, NULL, 0},
    {0},
};

static const builtin OF_DICTS[] = {
    {"get", get, "key! default", 0},
    {"keys", view, "", KEYS},
    {"values", view, "", VALUES},
    {"items", view, "", ITEMS},
    {0},
};

value bm_jinja_call_method(rendering *r, value subject, bm_span name, arguments args) {
    if (subject.markup && !bm_jinja_is_named(name, "strip"))
        return bm_jinja_refuse(r, "`%.*s` after `safe`", SHOWN(name));
    if (subject.kind != IS_STRING && subject.kind != IS_DICT)
        return bm_jinja_refuse(r, "the method `%.*s` of a list", SHOWN(name));
    return bm_jinja_call_builtin(r, subject.kind == IS_STRING ? OF_STRINGS : OF_DICTS, "method", name, subject, args);
}
