#include "text/regex_translate.h"

#include "base/sizes.h"
#include "text/characters.h"
#include "text/recent.h"

#include <ctype.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { DEEPEST = 32 }; /* nesting of groups and classes */

typedef struct {
    bm_span rest;
    int depth;
    size_t item; /* where in the output the last thing that can be repeated starts */
    bm_error *err;
} parser;

static char peek(const parser *p, size_t ahead) {
    return ahead < p->rest.length ? p->rest.data[ahead] : '\0';
}

static bool take(parser *p, const char *text) {
    bool found = bm_span_starts_with(p->rest, (bm_span){text, strlen(text)});
    if (found)
        p->rest = bm_span_from(p->rest, strlen(text));
    return found;
}

static bool copy(parser *p, size_t length, bm_text *out) {
    length = (size_t)bm_min((int64_t)length, (int64_t)p->rest.length);
    bm_text_append_bytes(out, p->rest.data, length);
    p->rest = bm_span_from(p->rest, length);
    return true;
}

static bool refuse(parser *p, size_t length) {
    return bm_fail(p->err, BITMILL_ERROR_UNSUPPORTED, "'%.*s' in a split pattern is not supported",
                   (int)bm_min((int64_t)length, (int64_t)p->rest.length), p->rest.data);
}

static bool descend(parser *p) {
    return ++p->depth <= DEEPEST ||
           bm_fail(p->err, BITMILL_ERROR_UNSUPPORTED, "a split pattern is nested deeper than the limit of %d", DEEPEST);
}

/* Appends `part` between two strings, and frees it. */
static void wrap(bm_text *out, const char *before, bm_text *part, const char *after) {
    bm_text_append(out, before);
    bm_text_append_bytes(out, part->data, part->length);
    bm_text_append(out, after);
    out->failed |= part->failed;
    bm_text_free(part);
}

/* Since 10.40 a bare script name also matches the punctuation that the script shares, and `sc=` does not. */
static bool needs_script_prefix(const char *name) {
    bm_text probe = {0};
    bm_text_format(&probe, "\\p{sc=%s}", name);
    int cause = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)bm_text_string(&probe), probe.length, 0, &cause, &offset, NULL);
    bool needed = code != NULL;
    if (!code && cause == PCRE2_ERROR_HEAP_FAILED)
        bm_shortage_set(true);
    pcre2_code_free(code);
    bm_text_free(&probe);
    return needed;
}

static bool at_set(const parser *p) {
    return peek(p, 0) == '\\' && peek(p, 1) && strchr("sSdDpP", peek(p, 1));
}

/* \s, \d, \p{...} or their opposites, as members of a class. */
static bool read_set(parser *p, bm_text *members, bool *negated) {
    *negated = isupper((unsigned char)peek(p, 1));
    if (take(p, "\\s") || take(p, "\\S")) {
        bm_text_append(members, "\\t-\\r\\x{85}\\p{Z}"); /* PCRE2's own \s also has U+180E */
        return true;
    }
    char name[40] = "Nd";
    if (!take(p, "\\d") && !take(p, "\\D")) {
        if (!take(p, "\\p{") && !take(p, "\\P{"))
            return refuse(p, 3);
        *negated ^= take(p, "^");
        memset(name, 0, sizeof name);
        for (size_t i = 0; !take(p, "}"); i++, p->rest = bm_span_from(p->rest, 1))
            if (i + 1 == sizeof name || !(name[i] = peek(p, 0)))
                return bm_fail(p->err, BITMILL_ERROR_INPUT, "'\\p{%s' in a split pattern is never closed", name);
    }
    bm_append_recent_characters(members, name);
    bm_text_format(members, "\\p{%s%s}", needs_script_prefix(name) ? "sc=" : "", name);
    return true;
}

static bool translate_set(parser *p, bm_text *out) {
    bm_text members = {0};
    bool negated = false, ok = read_set(p, &members, &negated);
    wrap(out, negated ? "[^" : "[", &members, "]");
    return ok;
}

/* An escape that stands for one character or one place. \w, \b, \h and the like mean other things to PCRE2. */
static bool translate_escape(parser *p, bm_text *out) {
    if (take(p, "\\u")) {
        bm_text_append(out, "\\x{");
        copy(p, 4, out);
        bm_text_append(out, "}");
        return true;
    }
    if (take(p, "\\v")) {
        bm_text_append(out, "\\x0B");
        return true;
    }
    unsigned char letter = (unsigned char)peek(p, 1);
    if (letter == 'x' && peek(p, 2) == '{') {
        const char *brace = memchr(p->rest.data, '}', p->rest.length);
        return brace ? copy(p, (size_t)(brace + 1 - p->rest.data), out) : refuse(p, 3);
    }
    if (letter == 'x') /* above 7F it is a byte to Oniguruma */
        return peek(p, 2) < '8' && isxdigit((unsigned char)peek(p, 3)) ? copy(p, 4, out) : refuse(p, 4);
    return letter < 0x80 && isalnum(letter) && !strchr("rntfAGzZ", letter) ? refuse(p, 2) : copy(p, 2, out);
}

/* What stands between a class's brackets and its &&s. PCRE2's classes do not nest, so those that would are kept apart.
 */
typedef struct {
    bm_text members;
    bm_text nested; /* each followed by | */
} operand;

static bool translate_class(parser *p, bm_text *out);

static bool read_member(parser *p, operand *o) {
    bool negated_set = at_set(p) && (peek(p, 1) < 'a') != (peek(p, 2) == '{' && peek(p, 3) == '^');
    if (negated_set || peek(p, 0) == '[') {
        bool ok = negated_set ? translate_set(p, &o->nested) : translate_class(p, &o->nested);
        bm_text_append(&o->nested, "|");
        return ok;
    }
    if (at_set(p))
        return read_set(p, &o->members, &negated_set);
    if (peek(p, 0) == '\\')
        return translate_escape(p, &o->members);
    if (peek(p, 0) == '^')
        bm_text_append(&o->members, "\\");
    return copy(p, 1, &o->members);
}

static bool read_operand(parser *p, operand *o) {
    while (peek(p, 0) != ']' && !(peek(p, 0) == '&' && peek(p, 1) == '&')) {
        if (!p->rest.length)
            return bm_fail(p->err, BITMILL_ERROR_INPUT, "a '[' in a split pattern is never closed");
        if (!read_member(p, o))
            return false;
    }
    return o->members.length || o->nested.length || refuse(p, 2);
}

/* A look-ahead for one character of the operand. */
static void append_test(bm_text *out, operand *o) {
    wrap(out, "(?=", &o->nested, "");
    if (o->members.length)
        wrap(out, "[", &o->members, "])");
    else
        bm_text_append(out, "(?!))");
}

static bool translate_class(parser *p, bm_text *out) {
    if (peek(p, 1) == ':')
        return refuse(p, 9);
    if (!descend(p))
        return false;
    take(p, "[");
    operand o = {0};
    bool negated = take(p, "^"), ok = read_operand(p, &o);
    if (ok && !o.nested.length && take(p, "]")) {
        wrap(out, negated ? "[^" : "[", &o.members, "]");
    } else if (ok) {
        bm_text_append(out, negated ? "(?:(?!" : "(?:(?:");
        for (append_test(out, &o); ok && take(p, "&&"); append_test(out, &o))
            ok = read_operand(p, &o);
        take(p, "]");
        bm_text_append(out, ")(?s:.))");
    }
    p->depth--;
    bm_text_free(&o.members);
    bm_text_free(&o.nested);
    return ok;
}

static bool translate_item(parser *p, bm_text *out);

/* Options other than (?i:...) differ in meaning or in how far they reach. */
static bool translate_group(parser *p, bm_text *out) {
    static const char *const OPENINGS[] = {"(?:", "(?=", "(?!", "(?<", "(?>", "(?i:"};
    size_t opening = peek(p, 1) != '?' && peek(p, 1) != '*';
    for (size_t i = 0; i < BM_COUNT(OPENINGS); i++)
        if (bm_span_starts_with(p->rest, (bm_span){OPENINGS[i], strlen(OPENINGS[i])}))
            opening = strlen(OPENINGS[i]);
    if (!opening)
        return refuse(p, 4);
    if (!descend(p))
        return false;
    size_t start = out->length;
    copy(p, opening, out);
    while (p->rest.length && peek(p, 0) != ')')
        if (!translate_item(p, out))
            return false;
    p->depth--;
    p->item = start;
    return copy(p, 1, out);
}

/* The length of a {n}, {n,}, {,m} or {n,m} that comes next, or 0. */
static size_t count_length(const parser *p) {
    size_t end = 1, commas = 0;
    for (; isdigit((unsigned char)peek(p, end)) || peek(p, end) == ','; end++)
        commas += peek(p, end) == ',';
    return peek(p, 0) == '{' && peek(p, end) == '}' && commas < 2 && end > 1 + commas ? end + 1 : 0;
}

/* To Oniguruma {n,m}+ is not possessive but repeats the repetition, and {n}? is not lazy but makes it optional. */
static bool translate_count(parser *p, size_t length, bm_text *out) {
    bool repeated = peek(p, length) == '+' || (peek(p, length) == '?' && !memchr(p->rest.data, ',', length));
    copy(p, 1, out);
    if (peek(p, 0) == ',')
        bm_text_append(out, "0");
    copy(p, length - 1, out);
    if (repeated && !out->failed) {
        bm_text repetition = {0};
        bm_text_append_bytes(&repetition, out->data + p->item, out->length - p->item);
        out->length = p->item;
        wrap(out, "(?:", &repetition, ")");
    }
    return true;
}

static bool translate_item(parser *p, bm_text *out) {
    if (count_length(p))
        return translate_count(p, count_length(p), out);
    p->item = out->length;
    if (peek(p, 0) == '\\')
        return at_set(p) ? translate_set(p, out) : translate_escape(p, out);
    if (peek(p, 0) == '[')
        return translate_class(p, out);
    if (peek(p, 0) == '(')
        return translate_group(p, out);
    size_t length = 0;
    bm_next_character(p->rest, &length);
    return copy(p, length, out);
}

bool bm_translate_pattern(bm_span pattern, bm_text *out, bm_error *err) {
    parser p = {.rest = pattern, .err = err};
    bm_text_append(out, "(*LF)(?m)"); /* ^ and $ hold at every line feed */
    if (take(&p, "(?i)"))
        bm_text_append(out, "(?i)");
    while (p.rest.length)
        if (!translate_item(&p, out))
            return false;
    return bm_text_check(out, err);
}
