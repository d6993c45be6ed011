/* Parsing, and the checks that json-c leaves out. */
#include "base/cap.h"
#include "base/json_size.h"
#include "base/memory.h"
#include "base/quantity.h"
#include "base/unicode.h"

#include <errno.h>
#include <json-c/json.h>
#include <json-c/printbuf.h>
#include <stdlib.h>

enum { MOST_COPIES = 4 }; /* of a config: as read, as planned, as written, and as read back */

static bm_json *syntax_error(const char *text, size_t offset, const char *name, const char *cause, bm_error *err) {
    size_t line = 1, column = 1;
    for (size_t i = 0; i < offset; i++) {
        line += text[i] == '\n';
        column = text[i] == '\n' ? 1 : column + (((unsigned char)text[i] & 0xC0) != 0x80);
    }
    bm_error_set(err, BITMILL_ERROR_INPUT, "%s: line %zu, column %zu: not valid JSON: %s", name, line, column, cause);
    return NULL;
}

/* Walks text that json-c has accepted, beside its tree. json-c keeps the last of duplicate keys in silence, cuts keys
 * at U+0000, takes single quotes and clamps integers beyond 64 bits. */
typedef struct {
    const char *text;
    size_t at, length;
    size_t key_start;
    bool has_zero; /* the last string holds U+0000 */
    const char *fault;
} audit;

static void skip_string(audit *a) {
    a->key_start = a->at;
    a->has_zero = false;
    for (a->at++; a->at < a->length && a->text[a->at] != '"'; a->at++)
        if (a->text[a->at] == '\\')
            a->has_zero |= strncmp(a->text + ++a->at, "u0000", 5) == 0;
}

/* Counts the colons outside strings. */
static size_t members_in_text(audit *a) {
    size_t members = 0;
    for (; a->at < a->length; a->at++) {
        char c = a->text[a->at];
        if (c == '"')
            skip_string(a);
        if (c == '\'' || (c == ':' && a->has_zero)) {
            a->fault = c == ':' ? "a key holds U+0000" : "strings take double quotes";
            break;
        }
        members += c == ':';
    }
    return members;
}

static size_t members_in_tree(const bm_json *json) {
    size_t members = 0;
    for (bm_json_member m = bm_json_first(json); m.key; m = bm_json_next(m))
        members += 1 + members_in_tree(m.value);
    for (size_t i = 0; bm_json_type_of(json) == BM_JSON_ARRAY && i < bm_json_count(json); i++)
        members += members_in_tree(bm_json_at(json, i));
    return members;
}

/* Moves to the second appearance of a key within one object. Slow, and only run when there is one. */
static bool find_duplicate(audit *a) {
    bm_json *seen = bm_json_new_object();
    bool found = false;
    for (; !found && a->at < a->length && a->text[a->at] != '}'; a->at += !found) {
        char c = a->text[a->at];
        if (c == '"') {
            skip_string(a);
        } else if (c == '{') {
            a->at++;
            found = find_duplicate(a);
        } else if (c == ':') {
            bm_text key = {0};
            bm_text_append_bytes(&key, a->text + a->key_start, a->at - a->key_start);
            bm_json *decoded = json_tokener_parse(bm_text_string(&key));
            found = decoded && bm_json_has(seen, bm_json_string(decoded));
            bm_json_put_null(seen, bm_json_string(decoded));
            bm_json_free(decoded);
            bm_text_free(&key);
        }
    }
    bm_json_free(seen);
    return found;
}

/* Moves past the next integer that lies at or beyond the ends of json-c's range, and gives it as a real that keeps its
 * spelling. NULL if it lies at an end, where the tree has it right. */
static bm_json *next_wide_integer(audit *a) {
    for (; a->at < a->length; a->at++) {
        const char *start = a->text + a->at;
        if (*start == '"')
            skip_string(a);
        size_t length = strspn(start, "+-.0123456789eE");
        if (!length)
            continue;
        a->at += length - 1;
        char *end = NULL;
        errno = 0;
        bool extreme = *start == '-' ? strtoll(start, &end, 10) == INT64_MIN : strtoull(start, &end, 10) == UINT64_MAX;
        if (!extreme || end != start + length)
            continue;
        a->at++;
        if (!errno)
            return NULL;
        char *spelling = strndup(start, length);
        bm_json *real = spelling ? json_object_new_double_s(strtod(spelling, NULL), spelling) : NULL;
        free(spelling);
        if (!real)
            bm_shortage_set(true);
        return real;
    }
    return NULL;
}

/* Gives the value to put in place of `json`, or NULL to keep it. */
static bm_json *restore_wide_integers(audit *a, bm_json *json) {
    bm_json *real = NULL;
    for (bm_json_member m = bm_json_first(json); m.key; m = bm_json_next(m))
        if ((real = restore_wide_integers(a, m.value)))
            bm_json_put(json, m.key, real);
    for (size_t i = 0; bm_json_type_of(json) == BM_JSON_ARRAY && i < bm_json_count(json); i++)
        if ((real = restore_wide_integers(a, bm_json_at(json, i))))
            json_object_array_put_idx(json, i, real);
    bool clamped = bm_json_type_of(json) == BM_JSON_INTEGER &&
                   (json_object_get_int64(json) == INT64_MIN || json_object_get_uint64(json) == UINT64_MAX);
    return clamped ? next_wide_integer(a) : NULL;
}

static bm_json *audited(bm_json *json, const char *text, size_t start, size_t end, const char *name, bm_error *err) {
    audit a = {.text = text, .at = start, .length = end};
    size_t members = members_in_text(&a);
    if (!a.fault && members == members_in_tree(json)) {
        a.at = start;
        restore_wide_integers(&a, json);
        return json;
    }
    bm_json_free(json);
    if (a.fault)
        return syntax_error(text, a.at, name, a.fault, err);
    a.at = start;
    if (!find_duplicate(&a)) { /* then json-c dropped a member that it had no memory for */
        bm_fail_memory(err);
        return NULL;
    }
    bm_text cause = {0};
    bm_text_format(&cause, "the key %.*s appears twice", (int)(a.at - a.key_start), text + a.key_start);
    syntax_error(text, a.key_start, name, bm_text_string(&cause), err);
    bm_text_free(&cause);
    return NULL;
}

static bm_json *run_tokener(struct json_tokener *tokener, const char *text, size_t length, int flags) {
    json_tokener_reset(tokener);
    json_tokener_set_flags(tokener, flags | JSON_TOKENER_ALLOW_TRAILING_CHARS | JSON_TOKENER_VALIDATE_UTF8);
    errno = 0;
    bm_json *json = json_tokener_parse_ex(tokener, text, (int)length);
    /* Out of memory, json-c before 0.17 stops and claims success, with whatever container it had open. */
    bool stopped = !json || json_tokener_get_parse_end(tokener) < length;
    if (errno == ENOMEM && stopped)
        bm_shortage_set(true);
    return json;
}

/* A copy of the same length and syntax, with no byte beyond ASCII and no integer of more than 18 digits. */
static char *tame(const char *text, size_t length) {
    bm_error err;
    char *copy = bm_allocate((int64_t)length, 1, &err);
    for (size_t i = 0, digits = 0; copy && i < length; i++) {
        bool is_digit = text[i] >= '0' && text[i] <= '9';
        if (!is_digit && digits > 18 && !strchr(".eE", text[i]))
            memset(copy + i - (digits - 18), ' ', digits - 18);
        digits = is_digit ? digits + 1 : 0;
        copy[i] = (char)(text[i] & 0x80 ? '?' : text[i]);
    }
    return copy;
}

/* In strict mode, json-c 0.18 refuses integers beyond 64 bits and, where char is signed, every byte beyond ASCII. So
 * when it faults a number or a string, the syntax is judged on a tame copy, and the text itself is read leniently. */
static bm_json *parse_strictly(struct json_tokener *tokener, const char *text, size_t length) {
    bm_json *json = run_tokener(tokener, text, length, JSON_TOKENER_STRICT);
    enum json_tokener_error cause = json_tokener_get_error(tokener);
    bool doubtful = cause == json_tokener_error_parse_string || cause == json_tokener_error_parse_utf8_string ||
                    cause == json_tokener_error_parse_number;
    char *copy = doubtful ? tame(text, length) : NULL;
    if (!copy)
        return json;
    json = run_tokener(tokener, copy, length, JSON_TOKENER_STRICT);
    free(copy);
    if (!json)
        return NULL;
    bm_json_free(json);
    return run_tokener(tokener, text, json_tokener_get_parse_end(tokener), 0);
}

/* The slip of editing or pasting that stands at `at`, where json-c gave up; or else json-c's own words. */
static const char *name_slip(const char *text, size_t at, size_t length, const char *otherwise) {
    static const char COMMENT[] = "JSON has no comments", CURLY[] = "strings take straight double quotes";
    static const struct {
        const char *start, *cause;
    } SLIPS[] = {{"//", COMMENT},
                 {"/*", COMMENT},
                 {"#", COMMENT},
                 {"\u201C", CURLY},
                 {"\u201D", CURLY},
                 {"\u201E", CURLY},
                 {"\u00A0", "this is a no-break space; type a plain one"},
                 {"```", "remove the code fence"},
                 {"<", "this looks like a web page; save the raw file"}};
    for (size_t i = 0; i < sizeof SLIPS / sizeof *SLIPS; i++)
        if (length - at >= strlen(SLIPS[i].start) && memcmp(text + at, SLIPS[i].start, strlen(SLIPS[i].start)) == 0)
            return SLIPS[i].cause;
    size_t before = at;
    while (before && strchr(" \t\r\n", text[before - 1]))
        before--;
    bool closes = at < length && (text[at] == '}' || text[at] == ']');
    if (closes && before && text[before - 1] == ',')
        return "remove the comma after the last item";
    return !before && at == length ? "it is empty" : otherwise;
}

static struct json_tokener *new_tokener(size_t longest_token) {
    struct json_tokener *tokener = json_tokener_new_ex(BM_JSON_MAX_DEPTH);
    /* Before 0.17, json-c cuts a string short if its buffer cannot grow. Grown now, it never has to. */
    if (tokener && json_c_version_num() < 17 << 8 && printbuf_memset(tokener->pb, 0, 0, (int)longest_token + 8) != 0) {
        json_tokener_free(tokener);
        return NULL;
    }
    return tokener;
}

/* Parses the value at `start` and leaves in `end` where it and the white space after it stop. */
static bm_json *parse_value(const char *text, size_t start, size_t length, size_t *end, const char *name,
                            bm_error *err) {
    bm_json_extent extent = bm_json_measure(text + start, length - start);
    if (extent.values > BM_JSON_MAX_VALUES) {
        bm_error_set(err, BITMILL_ERROR_INPUT,
                     "%s: its JSON is over the limit of %s values, where an object counts as %d", name,
                     bm_show_count(BM_JSON_MAX_VALUES).text, BM_JSON_OBJECT_VALUES);
        return NULL;
    }
    int64_t bytes = bm_json_tree_bytes(extent, length - start);
    bm_cap_foresee(MOST_COPIES * bytes);
    struct json_tokener *tokener = bm_cap_take((size_t)bytes) ? new_tokener(extent.longest) : NULL;
    if (!tokener) {
        bm_fail_memory(err);
        return NULL;
    }
    bm_json *json = parse_strictly(tokener, text + start, length - start);
    enum json_tokener_error cause = json_tokener_get_error(tokener);
    *end = start + json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);
    if (bm_json_type_of(json) == BM_JSON_OBJECT || bm_json_type_of(json) == BM_JSON_ARRAY)
        return audited(json, text, start, *end, name, err);
    bm_json_free(json);
    if (cause == json_tokener_success)
        return syntax_error(text, start, name, "expected an object in { }", err);
    if (cause == json_tokener_error_depth)
        return syntax_error(text, *end, name, "nested deeper than the limit of 64 levels", err);
    const char *words = cause == json_tokener_continue ? "it ends too early" : json_tokener_error_desc(cause);
    return syntax_error(text, *end, name, name_slip(text, *end, length, words), err);
}

static bm_json *parse_between(const char *text, size_t start, size_t length, const char *filler, const char *name,
                              bm_error *err) {
    if (length > BM_JSON_MAX_BYTES) {
        bm_error_set(err, BITMILL_ERROR_INPUT, "%s: %s of JSON is over the limit of %s", name,
                     bm_show_size((int64_t)length).text, bm_show_size(BM_JSON_MAX_BYTES).text);
        return NULL;
    }
    size_t end = 0;
    bm_json *json = parse_value(text, start, length, &end, name, err);
    while (json && end < length && text[end] && strchr(filler, text[end]))
        end++;
    if (bm_shortage_check(err) && (!json || end == length))
        return json;
    bm_json_free(json);
    return bm_shortage() ? NULL : syntax_error(text, end, name, "more text follows the end", err);
}

bm_json *bm_json_parse(const char *text, size_t length, const char *name, bm_error *err) {
    return parse_between(text, 0, length, " \t\r\n", name, err);
}

/* Where the first line that opens an object or array starts. Lines that hold a quoted key are no title. */
static size_t skip_titles(const char *text) {
    for (const char *line = text; *line;) {
        const char *first = line + strspn(line, " \t"), *end = line + strcspn(line, "\r\n");
        if (*first == '{' || (*first == '[' && !memchr(first, ']', (size_t)(end - first))))
            return (size_t)(first - text);
        if (*first == '"' && memchr(first, ':', (size_t)(end - first)))
            return (size_t)(first - text);
        line = end + (*end != '\0');
    }
    return 0;
}

static bm_json *load(const char *path, bool saved_by_hand, bm_error *err) {
    bm_text text = {0};
    bm_json *json = NULL;
    if (bm_read_text(path, BM_JSON_MAX_BYTES, &text, err)) {
        const char *data = bm_text_string(&text);
        json = saved_by_hand ? parse_between(data, skip_titles(data), text.length, " \t\r\n`~\x1a", path, err)
                             : bm_json_parse(data, text.length, path, err);
    }
    bm_text_free(&text);
    if (!json || bm_json_type_of(json) == BM_JSON_OBJECT)
        return json;
    bm_json_free(json);
    bm_error_set(err, BITMILL_ERROR_INPUT, "%s: expected a JSON object in { }, found a list", path);
    return NULL;
}

bm_json *bm_json_load(const char *path, bm_error *err) {
    return load(path, false, err);
}

bm_json *bm_json_load_saved(const char *path, bm_error *err) {
    return load(path, true, err);
}
