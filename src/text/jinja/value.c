#include "text/jinja/value.h"

#include "base/quantity.h"
#include "base/sizes.h"

#include <stdarg.h>
#include <stdio.h>

enum { BYTES_PER_STEP = 16 };

/* ---- Failures and the budget ---- */

static void stop(rendering *r, bitmill_status status, const char *ending, const char *format, va_list values) {
    if (r->failed)
        return;
    char what[600];
    vsnprintf(what, sizeof what, format, values);
    bm_error_set(r->err, status, "line %d: %s%s", r->line, what, ending);
    r->failed = true;
}

value bm_jinja_fail(rendering *r, const char *format, ...) {
    va_list values;
    va_start(values, format);
    stop(r, BITMILL_ERROR_INPUT, "", format, values);
    va_end(values);
    return UNDEFINED;
}

value bm_jinja_refuse(rendering *r, const char *format, ...) {
    va_list values;
    va_start(values, format);
    stop(r, BITMILL_ERROR_UNSUPPORTED, " is not supported", format, values);
    va_end(values);
    return UNDEFINED;
}

value bm_jinja_mismatch(rendering *r, const char *operation, value v) {
    static const char *const KINDS[] = {"an undefined value", "none",    "a boolean",   "an integer", "a float",
                                        "a string",           "a list",  "a tuple",     "a range",    "a dict's view",
                                        "a generator",        "a dict",  "a namespace", "a loop",     "a macro",
                                        "a function",         "a method"};
    if (v.kind == IS_UNDEFINED && v.text.length)
        return bm_jinja_fail(r, "`%.*s` is undefined", SHOWN(v.text));
    return bm_jinja_fail(r, "`%s` does not take %s", operation, KINDS[v.kind]);
}

bool bm_jinja_step(rendering *r, size_t steps) {
    if (!r->failed && (r->steps += (int64_t)steps) > BM_JINJA_MOST_STEPS)
        bm_jinja_fail(r, "it takes more than the limit of %s steps", bm_show_count(BM_JINJA_MOST_STEPS).text);
    return !r->failed;
}

bool bm_jinja_scan(rendering *r, size_t bytes) {
    return bm_jinja_step(r, 1 + bytes / BYTES_PER_STEP);
}

bool bm_jinja_enter(rendering *r) {
    if (r->depth >= BM_JINJA_DEEPEST)
        bm_jinja_fail(r, "it goes deeper than the limit of %d levels", BM_JINJA_DEEPEST);
    if (!bm_jinja_step(r, 1))
        return false;
    r->depth++;
    return true;
}

void *bm_jinja_allocate(rendering *r, size_t count, size_t item_size) {
    if (!r->failed && (r->memory += bm_round_up((int64_t)(count * item_size), 16)) > r->memory_limit) {
        bool capped = r->memory_limit < BM_JINJA_MOST_MEMORY;
        bm_jinja_fail(r, "it takes more than %s of memory%s", bm_show_memory(r->memory_limit).text,
                      capped ? "; raise --memory" : ", which is the limit");
        r->err->status = capped ? BITMILL_ERROR_MEMORY : BITMILL_ERROR_INPUT;
    }
    void *memory = r->failed ? NULL : bm_arena_allocate(&r->arena, count, item_size, r->err);
    r->failed = !memory;
    return memory;
}

/* ---- Making values ---- */

value bm_jinja_new(rendering *r, value_kind kind) {
    static items nothing; /* only a failed rendering gets it, and that writes no more */
    items *fresh = bm_jinja_allocate(r, 1, sizeof *fresh);
    return (value){kind, .items = fresh ? fresh : &nothing};
}

void bm_jinja_push(rendering *r, value list, value item) {
    items *to = list.items;
    if (!bm_jinja_step(r, 1))
        return;
    if (to->count == to->capacity) {
        size_t capacity = to->capacity ? 2 * to->capacity : 2;
        value *larger = bm_jinja_allocate(r, capacity, sizeof *larger);
        if (!larger)
            return;
        to->at = to->count ? memcpy(larger, to->at, to->count * sizeof *larger) : larger;
        to->capacity = capacity;
    }
    to->at[to->count++] = item;
}

value *bm_jinja_find(rendering *r, value dict, value key) {
    for (size_t i = 0; i + 1 < dict.items->count && !r->failed; i += 2)
        if (bm_jinja_equal(r, dict.items->at[i], key))
            return &dict.items->at[i + 1];
    return NULL;
}

void bm_jinja_put(rendering *r, value dict, value key, value item) {
    value *place = bm_jinja_find(r, dict, key);
    if (place) {
        *place = item;
        return;
    }
    if (key.kind > IS_STRING && key.kind != IS_TUPLE)
        bm_jinja_mismatch(r, "a dict's key", key);
    bm_jinja_push(r, dict, key);
    bm_jinja_push(r, dict, item);
}

value bm_jinja_pair(rendering *r, value first, value second) {
    value pair = bm_jinja_new(r, IS_TUPLE);
    bm_jinja_push(r, pair, first);
    bm_jinja_push(r, pair, second);
    return pair;
}

value bm_jinja_pairs(rendering *r, value dict, value_kind kind) {
    value pairs = bm_jinja_new(r, kind);
    for (size_t i = 0; i + 1 < dict.items->count && !r->failed; i += 2)
        bm_jinja_push(r, pairs, bm_jinja_pair(r, dict.items->at[i], dict.items->at[i + 1]));
    return pairs;
}

/* json-c gives the nearest that it has for an integer beyond 64 bits. */
static value integer_of_json(rendering *r, const bm_json *json) {
    int64_t integer = bm_json_integer(json, INT64_MIN);
    bm_text spelled = {0};
    bm_error ignored;
    bool exact = integer == INT64_MAX ? bm_json_write(json, (bm_json_style){0}, &spelled, &ignored) &&
                                            bm_equal(spelled.data, "9223372036854775807")
                                      : integer != INT64_MIN;
    bm_text_free(&spelled);
    return exact ? INTEGER(integer) : bm_jinja_refuse(r, "an integer beyond 64 bits");
}

value bm_jinja_of_json(rendering *r, const bm_json *json) {
    switch (bm_json_type_of(json)) {
    case BM_JSON_NULL:
        return NONE;
    case BM_JSON_BOOLEAN:
        return BOOLEAN(bm_json_boolean(json, false));
    case BM_JSON_INTEGER:
        return integer_of_json(r, json);
    case BM_JSON_REAL:
        return REAL(bm_json_real(json, 0));
    case BM_JSON_STRING:
        return STRING(bm_span_of_json(json));
    default:
        break;
    }
    value made = bm_jinja_new(r, bm_json_type_of(json) == BM_JSON_ARRAY ? IS_LIST : IS_DICT);
    for (size_t i = 0; made.kind == IS_LIST && i < bm_json_count(json) && !r->failed; i++)
        bm_jinja_push(r, made, bm_jinja_of_json(r, bm_json_at(json, i)));
    for (bm_json_member m = bm_json_first(json); m.key && !r->failed; m = bm_json_next(m)) {
        bm_jinja_push(r, made, STRING(SPAN(m.key)));
        bm_jinja_push(r, made, bm_jinja_of_json(r, m.value));
    }
    return made;
}

void bm_jinja_write(rendering *r, builder *out, bm_span text) {
    size_t length = out->length + text.length;
    if (length > BM_JINJA_MOST_OUTPUT)
        bm_jinja_fail(r, "it writes more than the limit of %s", bm_show_memory(BM_JINJA_MOST_OUTPUT).text);
    if (!bm_jinja_step(r, 1) || !text.length)
        return;
    if (length > out->capacity) {
        size_t capacity = length > 2 * out->capacity ? length : 2 * out->capacity;
        char *larger = bm_jinja_allocate(r, capacity, 1);
        if (!larger)
            return;
        out->data = out->length ? memcpy(larger, out->data, out->length) : larger;
        out->capacity = capacity;
    }
    memcpy(out->data + out->length, text.data, text.length);
    out->length = length;
}

/* ---- Sequences ---- */

bool bm_jinja_is_true(value v) {
    if (v.kind <= IS_NONE)
        return false;
    if (bm_jinja_is_number(v))
        return v.kind == IS_REAL ? v.real != 0 : v.integer != 0;
    if (v.kind == IS_STRING)
        return v.text.length > 0;
    return v.kind == IS_GENERATOR || v.kind > IS_DICT || v.items->count > 0;
}

const items *bm_jinja_each(rendering *r, value v) {
    if (v.kind == IS_GENERATOR && v.items->used)
        bm_jinja_refuse(r, "a second use of a generator");
    if (v.kind == IS_GENERATOR && !r->failed)
        v.items->used = true;
    if (v.kind >= IS_LIST && v.kind <= IS_GENERATOR && bm_jinja_step(r, v.items->count))
        return v.items;
    value list = bm_jinja_new(r, IS_LIST);
    int32_t code = 0;
    if (v.kind == IS_STRING)
        for (size_t at = 0, bytes; at < v.text.length && !r->failed; at += bytes) {
            bytes = bm_jinja_character(bm_span_from(v.text, at), &code);
            bm_jinja_push(r, list, STRING(bm_span_between(v.text, at, at + bytes)));
        }
    else if (v.kind == IS_DICT)
        for (size_t i = 0; i < v.items->count && !r->failed; i += 2)
            bm_jinja_push(r, list, v.items->at[i]);
    else if (v.kind != IS_UNDEFINED)
        bm_jinja_mismatch(r, "for", v);
    return list.items;
}

value bm_jinja_length(rendering *r, value v) {
    if (v.kind == IS_DICT || (v.kind >= IS_LIST && v.kind <= IS_VIEW))
        return INTEGER(v.items->count / (v.kind == IS_DICT ? 2 : 1));
    if (v.kind != IS_STRING && v.kind != IS_UNDEFINED)
        bm_jinja_mismatch(r, "length", v);
    size_t count = 0, bytes = v.kind == IS_STRING && bm_jinja_scan(r, v.text.length) ? v.text.length : 0;
    for (size_t i = 0; i < bytes; i++)
        count += (v.text.data[i] & 0xC0) != 0x80;
    return INTEGER(count);
}

/* The characters from `first` up to `end`. */
static value substring(bm_span text, int64_t first, int64_t end) {
    size_t start = text.length, at = 0;
    for (int64_t seen = 0; at < text.length; at++) {
        if ((text.data[at] & 0xC0) == 0x80)
            continue;
        start = seen == first ? at : start;
        if (seen++ == end)
            break;
    }
    return STRING(bm_span_between(text, start < at ? start : at, at));
}

static int64_t slice_bound(value bound, int64_t count, int64_t step, bool is_start) {
    int64_t least = step < 0 ? -1 : 0, most = count + least;
    if (bound.kind == IS_NONE)
        return is_start == (step > 0) ? least : most;
    return bound.integer < 0 ? bm_max(bound.integer + count, least) : bm_min(bound.integer, most);
}

value bm_jinja_slice(rendering *r, value subject, const value bounds[3]) {
    if (subject.kind < IS_STRING || subject.kind > IS_RANGE)
        return bm_jinja_mismatch(r, "[:]", subject);
    for (int i = 0; i < 3; i++)
        if (bounds[i].kind != IS_NONE && !bm_jinja_is_whole(bounds[i]))
            return bm_jinja_mismatch(r, "[:]", bounds[i]);
    int64_t count = bm_jinja_length(r, subject).integer;
    int64_t step = bounds[2].kind == IS_NONE ? 1 : bm_max(bm_min(bounds[2].integer, INT32_MAX), -INT32_MAX);
    if (!step || r->failed)
        return bm_jinja_fail(r, "a slice has a step of 0");
    int64_t start = slice_bound(bounds[0], count, step, true), end = slice_bound(bounds[1], count, step, false);
    value part = subject.kind == IS_STRING ? substring(subject.text, start, end) : bm_jinja_new(r, subject.kind);
    if (subject.kind != IS_STRING || step != 1) {
        const items *all = bm_jinja_each(r, subject);
        builder out = {0};
        for (int64_t i = start; (step > 0 ? i < end : i > end) && i < (int64_t)all->count && !r->failed; i += step)
            if (subject.kind == IS_STRING)
                bm_jinja_write(r, &out, all->at[i].text);
            else
                bm_jinja_push(r, part, all->at[i]);
        part = subject.kind == IS_STRING ? bm_jinja_built(&out) : part;
    }
    part.markup = subject.markup;
    return part;
}

/* ---- Attributes and items. Jinja tries the one that was written, and then the other. ---- */

#define OF_INTEGERS \
    "real imag numerator denominator conjugate is_integer as_integer_ratio bit_length bit_count to_bytes from_bytes"

/* Python's attributes. Its sandbox hides those that would change a list or a dict. */
static const struct {
    const char *methods, *hidden, *refused;
} ATTRIBUTES[IS_METHOD + 1] = {
    [IS_BOOLEAN] = {.refused = OF_INTEGERS},
    [IS_INTEGER] = {.refused = OF_INTEGERS},
    [IS_REAL] = {.refused = "real imag conjugate is_integer as_integer_ratio hex fromhex"},
    [IS_STRING] = {.methods =
                       "capitalize casefold center count encode endswith expandtabs find format format_map index "
                       "isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric isprintable isspace "
                       "istitle isupper join ljust lower lstrip maketrans partition removeprefix removesuffix replace "
                       "rfind rindex rjust rpartition rsplit rstrip split splitlines startswith strip swapcase title "
                       "translate upper zfill"},
    [IS_LIST] = {.methods = "copy count index", .hidden = "append clear extend insert pop remove reverse sort"},
    [IS_TUPLE] = {.methods = "count index"},
    [IS_RANGE] = {.methods = "count index", .refused = "start stop step"},
    [IS_VIEW] = {.refused = "mapping isdisjoint"},
    [IS_GENERATOR] = {.refused = "send throw close gi_running gi_suspended gi_yieldfrom"},
    [IS_DICT] = {.methods = "copy fromkeys get items keys values", .hidden = "clear pop popitem setdefault update"},
};

static bool is_among(const char *words, bm_span name) {
    char word[24] = {0};
    return words && name.length && name.length < sizeof word && !memchr(name.data, 0, name.length) &&
           !memchr(name.data, ' ', name.length) && bm_has_word(words, memcpy(word, name.data, name.length));
}

/* Whether Python's own object has the attribute. */
static bool own_attribute(rendering *r, value subject, bm_span name, value *found) {
    *found = (value){IS_UNDEFINED, .text = name};
    if (subject.kind == IS_UNDEFINED) {
        bm_jinja_mismatch(r, ".", subject);
    } else if (subject.kind == IS_LOOP) {
        *found = bm_jinja_loop_attribute(r, subject.loop, name);
    } else if (subject.kind == IS_NAMESPACE) {
        const value *place = name.length && *name.data == '_' ? NULL : bm_jinja_find(r, subject, STRING(name));
        *found = place ? *place : *found;
    } else if (subject.kind == IS_MACRO || subject.kind == IS_FUNCTION || bm_span_starts_with(name, SPAN("__")) ||
               is_among(ATTRIBUTES[subject.kind].refused, name)) {
        bm_jinja_refuse(r, "the attribute `%.*s`", SHOWN(name));
    } else if (is_among(ATTRIBUTES[subject.kind].methods, name)) {
        method *bound = bm_jinja_allocate(r, 1, sizeof *bound);
        if (bound) {
            *bound = (method){subject, name};
            *found = (value){IS_METHOD, .method = bound};
        }
    } else {
        return is_among(ATTRIBUTES[subject.kind].hidden, name);
    }
    return true;
}

value bm_jinja_attribute(rendering *r, value subject, bm_span name) {
    value found;
    if (own_attribute(r, subject, name, &found) || subject.kind != IS_DICT)
        return found;
    const value *place = bm_jinja_find(r, subject, STRING(name));
    return place ? *place : found;
}

value bm_jinja_item(rendering *r, value subject, value key) {
    value found = {IS_UNDEFINED, .text = {"", 0}};
    const value *place = subject.kind == IS_DICT ? bm_jinja_find(r, subject, key) : NULL;
    if (place)
        return *place;
    if (subject.kind == IS_UNDEFINED)
        return bm_jinja_mismatch(r, "[]", subject);
    if (key.kind == IS_STRING)
        own_attribute(r, subject, key.text, &found);
    if (!bm_jinja_is_whole(key) || subject.kind < IS_STRING || subject.kind > IS_RANGE)
        return found;
    int64_t count = bm_jinja_length(r, subject).integer, at = key.integer < 0 ? key.integer + count : key.integer;
    if (at < 0 || at >= count)
        return found;
    if (subject.kind != IS_STRING)
        return subject.items->at[at];
    found = substring(subject.text, at, at + 1);
    found.markup = subject.markup;
    return found;
}
