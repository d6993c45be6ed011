#include "text/jinja/syntax.h"

#include "base/sizes.h"

#include <stdlib.h>
#include <utf8proc.h>

#define DIGITS "0123456789"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_" DIGITS

size_t bm_jinja_character(bm_span text, int32_t *code) {
    utf8proc_ssize_t bytes = utf8proc_iterate((const uint8_t *)text.data, (utf8proc_ssize_t)text.length, code);
    if (bytes < 1)
        *code = 0xFFFD;
    return bytes < 1 ? 1 : (size_t)bytes;
}

bool bm_jinja_is_space(int32_t code) {
    if (code < 0x80)
        return (code >= '\t' && code <= '\r') || (code >= 0x1C && code <= ' ');
    return code == 0x85 || code == 0x2028 || code == 0x2029 || utf8proc_category(code) == UTF8PROC_CATEGORY_ZS;
}

bm_span bm_jinja_strip_left(bm_span text) {
    int32_t code = 0;
    for (size_t bytes; text.length && (bytes = bm_jinja_character(text, &code), bm_jinja_is_space(code));)
        text = bm_span_from(text, bytes);
    return text;
}

bm_span bm_jinja_strip_right(bm_span text) {
    while (text.length) {
        size_t last = text.length - 1;
        while (last && (text.data[last] & 0xC0) == 0x80)
            last--;
        if (bm_jinja_strip_left(bm_span_from(text, last)).length)
            break;
        text.length = last;
    }
    return text;
}

typedef struct {
    const char *start, *at, *end; /* of the source, which is terminated */
    const char *counted;          /* `line` is that of this place */
    int line;
    bm_arena *arena;
    token_list *tokens;
    bm_error *err;
} lexer;

static int line_of(lexer *l) {
    for (; l->counted < l->at; l->counted++)
        l->line += *l->counted == '\n';
    return l->line;
}

static bool refuse(lexer *l, const char *what) {
    return bm_fail(l->err, BITMILL_ERROR_UNSUPPORTED, "line %d: %s", line_of(l), what);
}

static bool add(lexer *l, token_kind kind, bm_span text) {
    const char *copy = bm_arena_copy_prefix(l->arena, text.data, text.length, l->err);
    token *added = copy ? BM_PUSH(l->tokens, l->err) : NULL;
    if (added)
        *added = (token){kind, line_of(l), {copy, text.length}};
    return added != NULL;
}

static bool take(lexer *l, token_kind kind, size_t length) {
    bool ok = add(l, kind, (bm_span){l->at, length});
    l->at += length;
    return ok;
}

static bm_span rest_of(const lexer *l) {
    return (bm_span){l->at, (size_t)(l->end - l->at)};
}

/* What follows a backslash, as in Python. */
static bool read_escape(lexer *l, bm_text *string) {
    static const char LETTERS[] = "\\'\"abfnrtv", MEANINGS[] = "\\'\"\a\b\f\n\r\t\v";
    char c = *l->at, digits[9] = {0};
    const char *letter = c ? strchr(LETTERS, c) : NULL;
    size_t hexadecimal = c == 'x' ? 2 : c == 'u' ? 4 : c == 'U' ? 8 : 0, count = 0;
    if (letter || c == '\n') {
        bm_text_append_bytes(string, letter ? &MEANINGS[letter - LETTERS] : "", letter != NULL);
        l->at++;
        return true;
    }
    if (c == 'N' || (c & 0x80))
        return refuse(l, "the escape \\N, or one before a character beyond ASCII, is not supported");
    l->at += hexadecimal > 0;
    const char *allowed = hexadecimal ? DIGITS "abcdefABCDEF" : "01234567";
    while (count < (hexadecimal ? hexadecimal : 3) && *l->at && strchr(allowed, *l->at))
        digits[count++] = *l->at++;
    long long code = count ? strtoll(digits, NULL, hexadecimal ? 16 : 8) : '\\';
    if (count < hexadecimal || code > 0x10FFFF || !utf8proc_codepoint_valid((int32_t)code))
        return refuse(l, "an escape stands for no character");
    uint8_t bytes[4];
    bm_text_append_bytes(string, bytes, (size_t)utf8proc_encode_char((int32_t)code, bytes));
    return true;
}

static bool read_string(lexer *l) {
    bm_text string = {0};
    char quote = *l->at++;
    bool ok = true;
    while (ok && l->at < l->end && *l->at != quote) {
        if (*l->at++ == '\\')
            ok = read_escape(l, &string);
        else
            bm_text_append_bytes(&string, l->at - 1, 1);
    }
    ok = ok && (l->at < l->end || refuse(l, "a string is never closed")) && bm_text_check(&string, l->err) &&
         add(l, TOKEN_STRING, bm_span_of(&string));
    l->at += ok;
    bm_text_free(&string);
    return ok;
}

static size_t digits_after(const char *at, const char *prefix) {
    return bm_starts_with(at, prefix) && strspn(at + strlen(prefix), DIGITS)
               ? strlen(prefix) + strspn(at + strlen(prefix), DIGITS)
               : 0;
}

static bool read_number(lexer *l) {
    size_t whole = strspn(l->at, DIGITS), length = whole;
    if (l->at[-1] != '.') { /* "a.0.1" is two indices */
        length += digits_after(l->at + length, ".");
        const char *e = l->at + length;
        size_t exponent = *e == 'e' || *e == 'E' ? digits_after(e + 1, e[1] == '-' ? "-" : e[1] == '+' ? "+" : "") : 0;
        length += exponent ? 1 + exponent : 0;
    }
    if ((l->at[length] && strchr("_xXoObB", l->at[length]) && !bm_starts_with(l->at + length, "or")) || length > 40 ||
        (length == whole && (whole > 18 || (whole > 1 && *l->at == '0'))))
        return refuse(l, "only plain decimal numbers of up to 18 digits are supported");
    return take(l, length > whole ? TOKEN_REAL : TOKEN_INTEGER, length);
}

static bool read_token(lexer *l, int *brackets) {
    static const char *const PAIRS[] = {"//", "**", "==", "!=", "<=", ">="};
    char c = *l->at;
    if (c == '"' || c == '\'')
        return read_string(l);
    if (c >= '0' && c <= '9')
        return read_number(l);
    size_t name = strspn(l->at, NAME_CHARACTERS);
    if (name)
        return name <= LONGEST_NAME ? take(l, TOKEN_NAME, name) : refuse(l, "a name is too long");
    for (size_t i = 0; i < BM_COUNT(PAIRS); i++)
        if (bm_starts_with(l->at, PAIRS[i]))
            return take(l, TOKEN_SIGN, 2);
    if (!c || !strchr("+-*/%~<>=.:|,()[]{}", c))
        return refuse(l, l->at == l->end ? "a tag is never closed" : "a character that no expression may hold");
    *brackets += (strchr("([{", c) != NULL) - (strchr(")]}", c) != NULL);
    return take(l, TOKEN_SIGN, 1);
}

/* Moves past a tag's last two characters, and past the space that it takes with it. */
static void close_tag(lexer *l, char sign, bool takes_line_end) {
    l->at += 2;
    if (sign == '-')
        l->at = bm_jinja_strip_left(rest_of(l)).data;
    else if (sign != '+' && takes_line_end && *l->at == '\n')
        l->at++;
}

static bool read_tag(lexer *l, bool prints) {
    if (!add(l, prints ? TOKEN_PRINT : TOKEN_STATEMENT, (bm_span){prints ? "{{" : "{%", 2}))
        return false;
    for (int brackets = 0;;) {
        l->at = bm_jinja_strip_left(rest_of(l)).data;
        char sign = *l->at == '-' || (*l->at == '+' && !prints) ? *l->at : '\0';
        if (!brackets && bm_starts_with(l->at + (sign != 0), prints ? "}}" : "%}")) {
            l->at += sign != 0;
            bool ok = add(l, TOKEN_CLOSE, (bm_span){l->at, 2});
            close_tag(l, sign, !prints);
            return ok;
        }
        if (!read_token(l, &brackets))
            return false;
    }
}

static bool skip_comment(lexer *l) {
    const char *first = l->at;
    while (l->at < l->end && !bm_starts_with(l->at, "#}"))
        l->at++;
    if (l->at == l->end)
        return refuse(l, "a comment is never closed");
    close_tag(l, l->at > first ? l->at[-1] : '\0', true);
    return true;
}

/* A statement or a comment takes the space between it and the start of its line. */
static bm_span unindent(const lexer *l, bm_span text) {
    size_t line = text.length;
    while (line && text.data[line - 1] != '\n')
        line--;
    bool starts_line = line || text.data == l->start || text.data[-1] == '\n';
    return starts_line && !bm_jinja_strip_left(bm_span_from(text, line)).length ? bm_span_between(text, 0, line) : text;
}

static bool read_text_and_tag(lexer *l) {
    const char *tag = l->at;
    while (tag < l->end && !(tag[0] == '{' && (tag[1] == '{' || tag[1] == '%' || tag[1] == '#')))
        tag++;
    bm_span text = {l->at, (size_t)(tag - l->at)};
    if (tag == l->end)
        return take(l, TOKEN_TEXT, text.length);
    if (tag[2] == '-')
        text = bm_jinja_strip_right(text);
    else if (tag[2] != '+' && tag[1] != '{')
        text = unindent(l, text);
    if (text.length && !add(l, TOKEN_TEXT, text))
        return false;
    l->at = tag + 2 + (tag[2] == '-' || tag[2] == '+');
    return tag[1] == '#' ? skip_comment(l) : read_tag(l, tag[1] == '{');
}

bool bm_jinja_lex(bm_span source, bm_arena *arena, token_list *tokens, bm_error *err) {
    char *text = bm_arena_allocate(arena, source.length + 1, 1, err);
    if (!text)
        return false;
    size_t length = 0; /* Jinja reads every kind of line end as LF, and drops the last */
    for (size_t i = 0; i < source.length; i++)
        if (source.data[i] != '\n' || !i || source.data[i - 1] != '\r')
            text[length++] = source.data[i] == '\r' ? '\n' : source.data[i];
    if (length && text[length - 1] == '\n')
        text[--length] = '\0';
    lexer l = {text, text, text + length, text, 1, arena, tokens, err};
    while (l.at < l.end)
        if (!read_text_and_tag(&l))
            return false;
    return add(&l, TOKEN_END, (bm_span){"", 0});
}
