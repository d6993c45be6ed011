/* Parsing, and the checks that json-c leaves out. */
#include "base/cap.h"
#include "base/json_cursor.h"
#include "base/json_size.h"
#include "base/memory.h"
#include "base/quantity.h"
#include "base/sizes.h"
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

/* json-c's strict mode differs by release, and in 0.18 refuses valid text: integers beyond 64 bits and, where char is
 * signed, every byte beyond ASCII. So json-c reads leniently, and we refuse the tokens that JSON does not have. */
typedef struct {
    bm_span fault; /* the first such token; its data is NULL if there is none */
    const char *cause;
    size_t members;
    bool has_long_number;
} audit;

static bool take_one_of(bm_span *word, const char *characters) {
    bool found = word->length && *word->data && strchr(characters, *word->data);
    *word = bm_span_from(*word, found);
    return found;
}

static bool take_digits(bm_span *word) {
    size_t before = word->length;
    while (take_one_of(word, "0123456789")) {
    }
    return word->length < before;
}

static bool is_number_or_constant(bm_span word) {
    static const char *const CONSTANTS[] = {"true", "false", "null", "NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < BM_COUNT(CONSTANTS); i++)
        if (bm_span_equal(word, (bm_span){CONSTANTS[i], strlen(CONSTANTS[i])}))
            return true;
    take_one_of(&word, "-");
    if (!(take_one_of(&word, "0") || take_digits(&word)) || (take_one_of(&word, ".") && !take_digits(&word)))
        return false;
    bool has_exponent = take_one_of(&word, "eE");
    take_one_of(&word, has_exponent ? "+-" : "");
    return (!has_exponent || take_digits(&word)) && !word.length;
}

/* json-c would cut the key there. */
static bool escapes_zero(bm_span quoted) {
    for (size_t at = 0; at < quoted.length; at++)
        if (quoted.data[at] == '\\' && at + 1 < quoted.length &&
            bm_span_starts_with(bm_span_from(quoted, ++at), (bm_span){"u0000", 5}))
            return true;
    return false;
}

static audit audit_tokens(bm_span rest) {
    audit found = {0};
    for (bm_span before = {"", 0}, token; (token = bm_cursor_token(&rest)).length; before = token) {
        char c = *token.data;
        bool is_word = !c || !strchr("\"{}[],:", c);
        found.members += c == ':';
        found.has_long_number |= is_word && token.length > 18;
        if (is_word ? !is_number_or_constant(token) : *before.data == ',' && (c == '}' || c == ']'))
            return (audit){.fault = token, .cause = "unexpected character"};
        if (c == ':' && escapes_zero(before))
            return (audit){.fault = before, .cause = "a key holds U+0000"};
    }
    return found;
}

static size_t members_in_tree(const bm_json *json) {
    size_t members = 0;
    for (bm_json_member m = bm_json_first(json); m.key; m = bm_json_next(m))
        members += 1 + members_in_tree(m.value);
    for (size_t i = 0; bm_json_type_of(json) == BM_JSON_ARRAY && i < bm_json_count(json); i++)
        members += members_in_tree(bm_json_at(json, i));
    return members;
}

/* The second appearance of a key within one object, as it is spelled. Slow, and only run when a member is missing. */
static bm_span find_repeated_key(bm_span *rest) {
    bm_json *seen = bm_json_new_object();
    bm_text scratch = {0}, key = {0};
    bm_span found = {0}, token, before = {0};
    for (; !found.data && (token = bm_cursor_token(rest)).length && *token.data != '}'; before = token) {
        bm_span quoted = before, decoded;
        if (*token.data == '{')
            found = find_repeated_key(rest);
        if (*token.data != ':' || !bm_cursor_string(&quoted, &scratch, &decoded))
            continue;
        bm_text_clear(&key);
        bm_text_append_bytes(&key, decoded.data, decoded.length);
        found = bm_json_has(seen, bm_text_string(&key)) ? before : found;
        bm_json_put_null(seen, bm_text_string(&key));
    }
    bm_text_free(&scratch);
    bm_text_free(&key);
    bm_json_free(seen);
    return found;
}

/* Moves past the next integer that lies at or beyond the ends of json-c's range, and gives it as a real that keeps its
 * spelling. NULL if it lies at an end, where the tree has it right. A bracket follows every number. */
static bm_json *next_wide_integer(bm_span *rest) {
    for (bm_span token; (token = bm_cursor_token(rest)).length;) {
        if (token.length <= 18 || *token.data == '"')
            continue;
        char *end = NULL;
        errno = 0;
        bool extreme = *token.data == '-' ? strtoll(token.data, &end, 10) == INT64_MIN
                                          : strtoull(token.data, &end, 10) == UINT64_MAX;
        if (!extreme || end != rest->data)
            continue;
        if (!errno)
            return NULL;
        char *spelling = strndup(token.data, token.length);
        bm_json *real = spelling ? json_object_new_double_s(strtod(spelling, NULL), spelling) : NULL;
        free(spelling);
        if (!real)
            bm_shortage_set(true);
        return real;
    }
    return NULL;
}

/* json-c clamps integers beyond 64 bits. Gives the value to put in place of `json`, or NULL to keep it. */
static bm_json *restore_wide_integers(bm_span *rest, bm_json *json) {
    bm_json *real = NULL;
    for (bm_json_member m = bm_json_first(json); m.key; m = bm_json_next(m))
        if ((real = restore_wide_integers(rest, m.value)))
            bm_json_put(json, m.key, real);
    for (size_t i = 0; bm_json_type_of(json) == BM_JSON_ARRAY && i < bm_json_count(json); i++)
        if ((real = restore_wide_integers(rest, bm_json_at(json, i))))
            json_object_array_put_idx(json, i, real);
    bool clamped = bm_json_type_of(json) == BM_JSON_INTEGER &&
                   (json_object_get_int64(json) == INT64_MIN || json_object_get_uint64(json) == UINT64_MAX);
    return clamped ? next_wide_integer(rest) : NULL;
}

static bool has_wide_integer(bm_span rest) {
    bm_json *real = NULL;
    while (!real && bm_cursor_peek(&rest))
        real = next_wide_integer(&rest);
    bm_json_free(real);
    return real != NULL;
}

/* The slip of editing or pasting that stands at `at`; or else `otherwise`. */
static const char *name_slip(const char *text, size_t at, size_t length, const char *otherwise) {
    static const char COMMENT[] = "JSON has no comments", CURLY[] = "strings take straight double quotes";
    static const struct {
        const char *start, *cause;
    } SLIPS[] = {{"//", COMMENT},
                 {"/*", COMMENT},
                 {"#", COMMENT},
                 {"'", "strings take double quotes"},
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
    /* Before 0.17, json-c cuts a string short if its buffer cannot grow: Debian 12's 0.16 then gives "" for 5,000
     * bytes, and claims success. Grown now, it never has to. */
    if (tokener && json_c_version_num() < 17 << 8 && printbuf_memset(tokener->pb, 0, 0, (int)longest_token + 8) != 0) {
        json_tokener_free(tokener);
        return NULL;
    }
    return tokener;
}

typedef struct {
    bm_span file;
    const char *name;
    bm_text *repeated; /* takes the first repeated key; NULL if that is an error */
} document;

static bm_json *slip_error(const document *in, const char *at, const char *otherwise, bm_error *err) {
    size_t offset = (size_t)(at - in->file.data);
    return syntax_error(in->file.data, offset, in->name, name_slip(in->file.data, offset, in->file.length, otherwise),
                        err);
}

/* Like Python, json-c keeps a repeated key in its first place with its last value. Wide integers are then no longer in
 * the order of the text, and could not be restored. */
static bool accept_repeated_key(const document *in, bm_span value, bm_error *err) {
    bm_span rest = value, key = find_repeated_key(&rest);
    if (!key.data) /* then json-c dropped a member that it had no memory for */
        return bm_fail_memory(err);
    if (in->repeated && !has_wide_integer(value)) {
        bm_text_append_bytes(in->repeated, key.data, key.length);
        return true;
    }
    bm_text cause = {0};
    bm_text_format(&cause, "the key %.*s appears twice", (int)bm_min((int64_t)key.length, 200), key.data);
    slip_error(in, key.data, bm_text_string(&cause), err);
    bm_text_free(&cause);
    return false;
}

static bm_json *build_tree(const document *in, bm_span value, struct json_tokener *tokener, bm_error *err) {
    json_tokener_set_flags(tokener, JSON_TOKENER_VALIDATE_UTF8);
    errno = 0;
    bm_json *json = json_tokener_parse_ex(tokener, value.data, (int)value.length);
    enum json_tokener_error cause = json_tokener_get_error(tokener);
    const char *stop = value.data + json_tokener_get_parse_end(tokener);
    /* Out of memory, json-c before 0.17 stops and claims success, with whatever container it had open. */
    if (errno == ENOMEM && (!json || stop < value.data + value.length))
        bm_shortage_set(true);
    audit found = audit_tokens(value);
    if (json && !found.cause && (found.members == members_in_tree(json) || accept_repeated_key(in, value, err))) {
        if (found.has_long_number)
            restore_wide_integers(&value, json);
        return json;
    }
    bm_json_free(json);
    if (found.cause && (json || found.fault.data + found.fault.length < stop))
        return slip_error(in, found.fault.data, found.cause, err);
    if (json)
        return NULL;
    return slip_error(in, stop,
                      cause == json_tokener_error_depth ? "nested deeper than the limit of 64 levels"
                      : cause == json_tokener_continue  ? "it ends too early"
                                                        : json_tokener_error_desc(cause),
                      err);
}

static bm_json *parse_value(const document *in, bm_span value, bm_error *err) {
    bm_json_extent extent = bm_json_measure(value.data, value.length);
    if (extent.values > BM_JSON_MAX_VALUES) {
        bm_error_set(err, BITMILL_ERROR_INPUT,
                     "%s: its JSON is over the limit of %s values, where an object counts as %d", in->name,
                     bm_show_count(BM_JSON_MAX_VALUES).text, BM_JSON_OBJECT_VALUES);
        return NULL;
    }
    int64_t bytes = bm_json_tree_bytes(extent, value.length);
    bm_cap_foresee(MOST_COPIES * bytes);
    struct json_tokener *tokener = bm_cap_take((size_t)bytes) ? new_tokener(extent.longest) : NULL;
    if (!tokener) {
        bm_fail_memory(err);
        return NULL;
    }
    bm_json *json = build_tree(in, value, tokener, err);
    json_tokener_free(tokener);
    return json;
}

/* The object or array at `start`, which only characters of `filler` may follow. */
static bm_json *parse_from(const document *in, size_t start, const char *filler, bm_error *err) {
    if (in->file.length > BM_JSON_MAX_BYTES) {
        bm_error_set(err, BITMILL_ERROR_INPUT, "%s: %s of JSON is over the limit of %s", in->name,
                     bm_show_size((int64_t)in->file.length).text, bm_show_size(BM_JSON_MAX_BYTES).text);
        return NULL;
    }
    bm_span rest = bm_span_from(in->file, start);
    char first = bm_cursor_peek(&rest);
    bm_json *json = first == '{' || first == '[' ? parse_value(in, bm_cursor_value(&rest), err)
                                                 : slip_error(in, rest.data, "expected an object in { }", err);
    while (json && take_one_of(&rest, filler)) {
    }
    if (bm_shortage_check(err) && (!json || !rest.length))
        return json;
    bm_json_free(json);
    return bm_shortage()
               ? NULL
               : syntax_error(in->file.data, in->file.length - rest.length, in->name, "more text follows the end", err);
}

bm_json *bm_json_parse_keeping_last(const char *text, size_t length, const char *name, bm_text *repeated,
                                    bm_error *err) {
    return parse_from(&(document){{text, length}, name, repeated}, 0, " \t\r\n", err);
}

bm_json *bm_json_parse(const char *text, size_t length, const char *name, bm_error *err) {
    return bm_json_parse_keeping_last(text, length, name, NULL, err);
}

/* Where the first line that opens an object or array starts: the docs let a title or a code fence stand around JSON
 * that was saved by hand. Lines that hold a quoted key are no title. */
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
        json = saved_by_hand
                   ? parse_from(&(document){bm_span_of(&text), path, NULL}, skip_titles(data), " \t\r\n`~\x1a", err)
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
