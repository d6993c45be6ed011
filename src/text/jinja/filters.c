/* Jinja's filters, with transformers' `tojson`. */
#include "text/jinja/value.h"

#include <math.h>
#include <stdlib.h>

enum { KEEPS = 1, BY_ATTRIBUTE = 2 };

static arguments no_arguments(rendering *r) {
    return (arguments){bm_jinja_new(r, IS_LIST), bm_jinja_new(r, IS_DICT)};
}

static value call_with(rendering *r, value subject, const char *name, value argument) {
    arguments args = no_arguments(r);
    if (bm_jinja_is_given(argument))
        bm_jinja_push(r, args.listed, argument);
    return bm_jinja_call_method(r, subject, SPAN(name), args);
}

/* ---- Single values ---- */

static value as_method(rendering *r, const builtin *self, value subject, const value *given) {
    const char *name = bm_equal(self->name, "trim") ? "strip" : self->name;
    return call_with(r, bm_jinja_string(r, subject), name, given[0]);
}

static value replace(rendering *r, const builtin *self, value subject, const value *given) {
    arguments args = no_arguments(r);
    bm_jinja_push(r, args.listed, bm_jinja_string(r, given[0]));
    bm_jinja_push(r, args.listed, bm_jinja_string(r, given[1]));
    if (given[2].kind > IS_NONE)
        bm_jinja_push(r, args.listed, given[2]);
    return bm_jinja_call_method(r, STRING(bm_jinja_string(r, subject).text), SPAN(self->name), args);
}

/* Unlike Python's method, it starts a word only after a space, a hyphen or an opening bracket. */
static value title(rendering *r, const builtin *self, value subject, const value *given) {
    (void)self, (void)given;
    const items *letters = bm_jinja_each(r, bm_jinja_string(r, subject));
    builder out = {0};
    bool starts = true;
    for (size_t i = 0; i < letters->count && !r->failed; i++) {
        bm_span letter = letters->at[i].text;
        if (bm_jinja_is_named(letter, "\xCE\xA3"))
            return bm_jinja_refuse(r, "`title` of a sigma");
        bm_jinja_write(r, &out,
                       bm_jinja_string(r, call_with(r, letters->at[i], starts ? "upper" : "lower", UNDEFINED)).text);
        starts = !bm_jinja_strip_left(letter).length || (*letter.data && strchr("-({[<", *letter.data));
    }
    return bm_jinja_built(&out);
}

static value string(rendering *r, const builtin *self, value subject, const value *given) {
    (void)given;
    value text = bm_jinja_string(r, subject);
    text.markup |= self->variant;
    return text;
}

static value to_json(rendering *r, const builtin *self, value subject, const value *given) {
    (void)self;
    return bm_jinja_to_json(r, subject, given);
}

static value length(rendering *r, const builtin *self, value subject, const value *given) {
    (void)self, (void)given;
    return bm_jinja_length(r, subject);
}

static value fall_back(rendering *r, const builtin *self, value subject, const value *given) {
    (void)r, (void)self;
    if (subject.kind != IS_UNDEFINED && (!bm_jinja_is_true(given[1]) || bm_jinja_is_true(subject)))
        return subject;
    return bm_jinja_is_given(given[0]) ? given[0] : STRING(SPAN(""));
}

/* Undefined if Python would find no number in it. */
static value read_number(rendering *r, bm_span text) {
    char digits[64] = {0}, *end = NULL;
    text = bm_jinja_scan(r, 4 * text.length) ? bm_jinja_strip_left(bm_jinja_strip_right(text)) : SPAN("");
    bool plain = text.length < sizeof digits, doubtful = true;
    for (size_t i = 0; i < text.length; i++) {
        plain &= text.data[i] && strchr("0123456789+-.eE", text.data[i]);
        doubtful &= (text.data[i] & 0x80) || strchr("0123456789+-.eE_infatyINFATY", text.data[i]);
    }
    if (!plain)
        return doubtful ? bm_jinja_refuse(r, "reading `%.*s` as a number", SHOWN(text)) : UNDEFINED;
    double real = strtod(memcpy(digits, text.data, text.length), &end);
    return *end || end == digits ? UNDEFINED : REAL(real);
}

static value to_number(rendering *r, const builtin *self, value subject, const value *given) {
    bool whole = self->variant == IS_INTEGER;
    if (subject.kind == IS_UNDEFINED)
        return bm_jinja_mismatch(r, self->name, subject);
    value number = subject.kind == IS_STRING ? read_number(r, subject.text) : subject;
    if (!bm_jinja_is_number(number))
        return bm_jinja_is_given(given[0]) ? given[0] : whole ? INTEGER(0) : REAL(0);
    if (bm_jinja_is_whole(number))
        return whole ? INTEGER(number.integer) : REAL((double)number.integer);
    if (!whole)
        return number;
    return fabs(number.real) < 0x1p53 ? INTEGER(number.real) : bm_jinja_refuse(r, "`int` of a number beyond 53 bits");
}

static value absolute(rendering *r, const builtin *self, value subject, const value *given) {
    (void)given;
    if (!bm_jinja_is_whole(subject))
        return subject.kind == IS_REAL ? REAL(fabs(subject.real)) : bm_jinja_mismatch(r, self->name, subject);
    return bm_jinja_operate(r, subject.integer < 0 ? "-" : "+", INTEGER(0), subject);
}

static value indent(rendering *r, const builtin *self, value subject, const value *given) {
    if (subject.kind != IS_STRING)
        return bm_jinja_mismatch(r, self->name, subject);
    value width = bm_jinja_is_given(given[0]) ? given[0] : INTEGER(4);
    bm_span margin =
        bm_jinja_string(r, width.kind == IS_STRING ? width : bm_jinja_operate(r, "*", STRING(SPAN(" ")), width)).text;
    const items *lines =
        bm_jinja_each(r, call_with(r, bm_jinja_operate(r, "+", subject, STRING(SPAN("\n"))), "splitlines", UNDEFINED));
    builder out = {0};
    for (size_t i = 0; i < lines->count; i++) {
        bm_jinja_write(r, &out, i ? SPAN("\n") : SPAN(""));
        if (i ? lines->at[i].text.length || bm_jinja_is_true(given[2]) : bm_jinja_is_true(given[1]))
            bm_jinja_write(r, &out, margin);
        bm_jinja_write(r, &out, lines->at[i].text);
    }
    return bm_jinja_built(&out);
}

/* ---- Sequences ---- */

/* Follows a path such as "function.name" or "0". Where a step finds nothing, `otherwise` stands in, unless it is none.
 */
static value follow(rendering *r, value item, value path, value otherwise) {
    if (path.kind == IS_NONE || !bm_jinja_is_given(path))
        return item;
    if (path.kind != IS_STRING)
        return bm_jinja_item(r, item, path);
    const items *steps = bm_jinja_each(r, call_with(r, path, "split", STRING(SPAN("."))));
    for (size_t i = 0; i < steps->count && !r->failed; i++) {
        bm_span step = steps->at[i].text;
        int64_t index = 0;
        bool numbered = step.length && *step.data > ' ' && bm_cursor_natural(&step, INT32_MAX, &index) && !step.length;
        item = bm_jinja_item(r, item, numbered ? INTEGER(index) : steps->at[i]);
        item = item.kind == IS_UNDEFINED && otherwise.kind > IS_NONE ? otherwise : item;
    }
    return item;
}

/* What an item is compared by. */
static value key_of(rendering *r, value item, value case_sensitive, value path) {
    value key = follow(r, item, path, UNDEFINED);
    return key.kind == IS_STRING && !bm_jinja_is_true(case_sensitive) ? call_with(r, key, "lower", UNDEFINED) : key;
}

static value list(rendering *r, const builtin *self, value subject, const value *given) {
    (void)self, (void)given;
    const items *all = bm_jinja_each(r, subject);
    value copy = bm_jinja_new(r, IS_LIST);
    for (size_t i = 0; i < all->count; i++)
        bm_jinja_push(r, copy, all->at[i]);
    return copy;
}

static value end(rendering *r, const builtin *self, value subject, const value *given) {
    (void)given;
    if (subject.markup || (self->variant && subject.kind == IS_GENERATOR))
        return bm_jinja_mismatch(r, self->name, subject);
    const items *all = bm_jinja_each(r, subject);
    return all->count ? all->at[self->variant ? all->count - 1 : 0] : UNDEFINED;
}

static value reverse(rendering *r, const builtin *self, value subject, const value *given) {
    value whole = subject.kind == IS_STRING ? subject : list(r, self, subject, given);
    value reversed = bm_jinja_slice(r, whole, (value[]){NONE, NONE, INTEGER(-1)});
    if (reversed.kind == IS_LIST && subject.kind != IS_GENERATOR)
        reversed.kind = IS_GENERATOR;
    return reversed;
}

static value dict_items(rendering *r, const builtin *self, value subject, const value *given) {
    (void)given;
    if (subject.kind == IS_UNDEFINED)
        return bm_jinja_new(r, IS_GENERATOR);
    return subject.kind == IS_DICT ? bm_jinja_pairs(r, subject, IS_GENERATOR)
                                   : bm_jinja_mismatch(r, self->name, subject);
}

static value join(rendering *r, const builtin *self, value subject, const value *given) {
    (void)self;
    const items *all = bm_jinja_each(r, subject);
    bm_span separator = bm_jinja_string(r, given[0]).text;
    builder out = {0};
    for (size_t i = 0; i < all->count; i++) {
        bm_jinja_write(r, &out, i ? separator : SPAN(""));
        bm_jinja_write(r, &out, bm_jinja_string(r, follow(r, all->at[i], given[1], UNDEFINED)).text);
    }
    return bm_jinja_built(&out);
}

static value sum(rendering *r, const builtin *self, value subject, const value *given) {
    const items *all = bm_jinja_each(r, subject);
    value total = bm_jinja_is_given(given[1]) ? given[1] : INTEGER(0);
    for (size_t i = 0; i < all->count && !r->failed; i++)
        total = bm_jinja_operate(r, "+", total, follow(r, all->at[i], given[0], UNDEFINED));
    /* Versions of Python round a sum of floats in different ways. */
    return total.kind == IS_REAL || total.kind == IS_STRING ? bm_jinja_mismatch(r, self->name, total) : total;
}

static value extreme(rendering *r, const builtin *self, value subject, const value *given) {
    const items *all = bm_jinja_each(r, subject);
    value best = UNDEFINED, best_key = UNDEFINED;
    for (size_t i = 0; i < all->count && !r->failed; i++) {
        value key = key_of(r, all->at[i], given[0], given[1]);
        if (!i || bm_jinja_compare(r, self->variant ? ">" : "<", key, best_key)) {
            best = all->at[i];
            best_key = key;
        }
    }
    return best;
}

static value unique(rendering *r, const builtin *self, value subject, const value *given) {
    (void)self;
    const items *all = bm_jinja_each(r, subject);
    value seen = bm_jinja_new(r, IS_DICT), kept = bm_jinja_new(r, IS_GENERATOR);
    for (size_t i = 0; i < all->count && !r->failed; i++) {
        size_t before = seen.items->count;
        bm_jinja_put(r, seen, key_of(r, all->at[i], given[0], given[1]), NONE);
        if (seen.items->count > before)
            bm_jinja_push(r, kept, all->at[i]);
    }
    return kept;
}

/* The arguments are reverse, case_sensitive and attribute. */
static value sort(rendering *r, const builtin *self, value subject, const value *given) {
    if (bm_jinja_is_given(given[0]) && !bm_jinja_is_whole(given[0]))
        return bm_jinja_mismatch(r, self->name, given[0]);
    if (given[2].kind == IS_STRING && bm_jinja_search(r, given[2].text, SPAN(","), 0) != SIZE_MAX)
        return bm_jinja_refuse(r, "`sort` by several attributes");
    const items *all = bm_jinja_each(r, subject);
    value pairs = bm_jinja_new(r, IS_LIST);
    for (size_t i = 0; i < all->count && !r->failed; i++)
        bm_jinja_push(r, pairs, bm_jinja_pair(r, key_of(r, all->at[i], given[1], given[2]), all->at[i]));
    bm_jinja_sort(r, pairs, bm_jinja_is_true(given[0]));
    for (size_t i = 0; i < pairs.items->count; i++)
        pairs.items->at[i] = pairs.items->at[i].items->at[1];
    return pairs;
}

static value dict_sort(rendering *r, const builtin *self, value subject, const value *given) {
    if (subject.kind != IS_DICT)
        return bm_jinja_mismatch(r, self->name, subject);
    bool by_value = bm_jinja_equal(r, given[1], STRING(SPAN("value")));
    if (!by_value && bm_jinja_is_given(given[1]) && !bm_jinja_equal(r, given[1], STRING(SPAN("key"))))
        return bm_jinja_fail(r, "`dictsort` goes by \"key\" or by \"value\"");
    return sort(r, self, bm_jinja_pairs(r, subject, IS_LIST), (value[]){given[2], given[0], INTEGER(by_value)});
}

/* The arguments from the one at `first` on. */
static arguments later_arguments(rendering *r, const value *given, size_t first) {
    arguments args = {bm_jinja_new(r, IS_LIST), given[1]};
    for (size_t i = first; i < given[0].items->count; i++)
        bm_jinja_push(r, args.listed, given[0].items->at[i]);
    return args;
}

static value map(rendering *r, const builtin *self, value subject, const value *given) {
    const items *all = bm_jinja_each(r, bm_jinja_is_true(subject) ? subject : UNDEFINED), *listed = given[0].items;
    const value *path = bm_jinja_find(r, given[1], STRING(SPAN("attribute")));
    const value *otherwise = bm_jinja_find(r, given[1], STRING(SPAN("default")));
    if (listed->count ? listed->at[0].kind != IS_STRING : !path || given[1].items->count != (otherwise ? 4 : 2))
        return bm_jinja_fail(r, "`%s` needs the name of a filter, or an attribute", self->name);
    value mapped = bm_jinja_new(r, IS_GENERATOR);
    arguments args = later_arguments(r, given, 1);
    for (size_t i = 0; i < all->count && bm_jinja_enter(r); i++, r->depth--)
        bm_jinja_push(r, mapped,
                      listed->count ? bm_jinja_filter(r, listed->at[0].text, all->at[i], args)
                                    : follow(r, all->at[i], *path, otherwise ? *otherwise : UNDEFINED));
    return mapped;
}

static value choose(rendering *r, const builtin *self, value subject, const value *given) {
    const items *all = bm_jinja_each(r, bm_jinja_is_true(subject) ? subject : UNDEFINED), *listed = given[0].items;
    size_t test = self->variant & BY_ATTRIBUTE ? 1 : 0;
    if (listed->count < test || (listed->count > test && listed->at[test].kind != IS_STRING))
        return bm_jinja_fail(r, "`%s` lacks an attribute, or the name of a test", self->name);
    value chosen = bm_jinja_new(r, IS_GENERATOR);
    arguments args = later_arguments(r, given, test + 1);
    for (size_t i = 0; i < all->count && !r->failed; i++) {
        value tried = test ? follow(r, all->at[i], listed->at[0], UNDEFINED) : all->at[i];
        bool passes =
            listed->count > test ? bm_jinja_test(r, listed->at[test].text, tried, args) : bm_jinja_is_true(tried);
        if (passes == (self->variant & KEEPS))
            bm_jinja_push(r, chosen, all->at[i]);
    }
    return chosen;
}

static const builtin FILTERS[] = {
    {"trim", as_method, "chars", 0},
    {"lower", as_method, "", 0},
    {"upper", as_method, "", 0},
    {"capitalize", as_method, "", 0},
    {"title", title, "", 0},
    {"replace", replace, "old! new! count", 0},
    {"string", string, "", false},
    {"safe", string, "", true},
    {"tojson", to_json, "ensure_ascii indent separators sort_keys", 0},
    {"length", length, "", 0},
    {"count", length, "", 0},
    {"default", fall_back, "default_value boolean", 0},
    {"d", fall_back, "default_value boolean", 0},
    {"int", to_number, "default", IS_INTEGER},
    {"float", to_number, "default", IS_REAL},
    {"abs", absolute, "", 0},
    {"indent", indent, "width first blank", 0},
    {"list", list, "", 0},
    {"first", end, "", false},
    {"last", end, "", true},
    {"reverse", reverse, "", 0},
    {"items", dict_items, "", 0},
    {"join", join, "d attribute", 0},
    {"sum", sum, "attribute start", 0},
    {"min", extreme, "case_sensitive attribute", false},
    {"max", extreme, "case_sensitive attribute", true},
    {"unique", unique, "case_sensitive attribute", 0},
    {"sort", sort, "reverse case_sensitive attribute", 0},
    {"dictsort", dict_sort, "case_sensitive by reverse", 0},
    {"map", map, NULL, 0},
    {"select", choose, NULL, KEEPS},
    {"reject", choose, NULL, 0},
    {"selectattr", choose, NULL, KEEPS | BY_ATTRIBUTE},
    {"rejectattr", choose, NULL, BY_ATTRIBUTE},
    {0},
};

value bm_jinja_filter(rendering *r, bm_span name, value subject, arguments args) {
    return bm_jinja_call_builtin(r, FILTERS, "filter", name, subject, args);
}
