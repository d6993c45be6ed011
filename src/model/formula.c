/* A formula is worked out as it is read. Values never fail, so both sides of a choice can be. Each function below owns
 * the values that it is given, and its caller the one that it gives. */
#include "model/formula.h"

#include "base/pattern.h"
#include "base/sizes.h"
#include "model/module.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>

enum { DEEPEST = 32, LONGEST_NAME = 200, LONGEST_LIST = 4096 };

#define LARGEST_WHOLE 0x1p53

typedef struct reading {
    const char *at;
    const char *mistake; /* where the spelling first went wrong, or NULL */
    const bm_scope *scope;
    int depth;
} reading;

bool bm_formula_is_true(const bm_json *value) {
    return bm_json_boolean(value, false) || bm_json_real(value, 0) != 0 || bm_json_string_length(value) ||
           bm_json_count(value);
}

static bm_json *go_wrong(reading *r) {
    r->mistake = r->mistake ? r->mistake : r->at;
    r->at = "";
    return NULL;
}

static bool is_in_name(char c) {
    return isalnum((unsigned char)c) || c == '_' || c == '.';
}

/* Passes over the word or sign if it comes next. */
static bool takes(reading *r, const char *word) {
    size_t length = strlen(word);
    r->at += strspn(r->at, " ");
    if (!bm_starts_with(r->at, word) || (is_in_name(*word) && is_in_name(r->at[length])))
        return false;
    r->at += length;
    return true;
}

static void expect(reading *r, const char *sign) {
    if (!takes(r, sign))
        go_wrong(r);
}

static bm_json *number(double value, bool whole) {
    return !isfinite(value)              ? NULL
           : !whole                      ? bm_json_new_real(value)
           : fabs(value) < LARGEST_WHOLE ? bm_json_new_integer((int64_t)value)
                                         : NULL;
}

static bm_json *keep(bm_json *kept, bm_json *other) {
    bm_json_free(other);
    return kept;
}

static bool is_whole(const bm_json *value) {
    return bm_json_type_of(value) == BM_JSON_INTEGER;
}

static bm_json *choice(reading *r);

/* ---- Names and functions ---- */

static bm_json *value_of(const bm_scope *scope, char *name) {
    if (bm_has_word("true false", name))
        return bm_json_new_boolean(*name == 't');
    for (size_t i = 0; i < BM_COUNT(scope->values); i++)
        if (bm_json_get(scope->values[i], name))
            return bm_json_share(bm_json_get(scope->values[i], name));
    const bm_json *value = bm_starts_with(name, "config.")  ? scope->config
                           : bm_starts_with(name, "outer.") ? scope->outer
                                                            : NULL;
    if (!value)
        return NULL;
    char *rest = NULL;
    for (const char *step = strtok_r(strchr(name, '.'), ".", &rest); step; step = strtok_r(NULL, ".", &rest))
        value = bm_json_get(value, step);
    return value ? bm_json_share(value) : NULL;
}

static bool has_tensor(const bm_scope *scope, const char *glob) {
    const char *mark = glob ? strchr(glob, '#') : NULL;
    bm_name filled = mark ? bm_name_of("%.*s%lld%s", (int)(mark - glob), glob,
                                       (long long)bm_json_get_integer(scope->values[0], "layer", 0), mark + 1)
                          : bm_name_of("%s", glob ? glob : "");
    for (size_t i = 0; scope->tensors && i < scope->tensors->count; i++)
        if (bm_glob_match(filled.text, scope->tensors->items[i]))
            return true;
    return false;
}

static bm_json *count(const bm_json *list, bool only_ones) {
    int64_t found = 0;
    for (size_t i = 0; bm_json_at(list, i); i++)
        found += !only_ones || bm_json_real(bm_json_at(list, i), 0) == 1;
    return bm_json_type_of(list) == BM_JSON_ARRAY ? bm_json_new_integer(found) : NULL;
}

/* A list's numbers all become reals. */
static bm_json *as_real(const bm_json *value) {
    if (bm_json_type_of(value) != BM_JSON_ARRAY)
        return number(bm_json_real(value, NAN), false);
    bm_json *list = bm_json_new_array();
    for (size_t i = 0; i < bm_json_count(value); i++)
        bm_json_append(list, bm_json_new_real(bm_json_real(bm_json_at(value, i), 0)));
    return list;
}

/* The places of a list's true entries. */
static bm_json *places_in(const bm_json *list) {
    bm_json *places = bm_json_type_of(list) == BM_JSON_ARRAY ? bm_json_new_array() : NULL;
    for (size_t i = 0; places && i < bm_json_count(list); i++)
        if (bm_formula_is_true(bm_json_at(list, i)))
            bm_json_append(places, bm_json_new_integer((int64_t)i));
    return places;
}

/* The numbers, in order, that make a tensor's name when they take the place of #. */
static bm_json *layers_with(const bm_scope *scope, const char *name) {
    const char *mark = name ? strchr(name, '#') : NULL;
    if (!mark || !scope->tensors)
        return NULL;
    bool found[LONGEST_LIST] = {0};
    for (size_t i = 0; i < scope->tensors->count; i++) {
        const char *tensor = scope->tensors->items[i];
        char *rest = NULL;
        long layer = strncmp(tensor, name, (size_t)(mark - name)) ? -1 : strtol(tensor + (mark - name), &rest, 10);
        if (layer >= 0 && layer < LONGEST_LIST && bm_equal(rest, mark + 1))
            found[layer] = true;
    }
    bm_json *layers = bm_json_new_array();
    for (int layer = 0; layer < LONGEST_LIST; layer++)
        if (found[layer])
            bm_json_append(layers, bm_json_new_integer(layer));
    return layers;
}

/* Cut short, or filled up with ones. */
static bm_json *resized(const bm_json *list, bm_json *length) {
    int64_t wanted = bm_json_integer(length, -1);
    bool fits = bm_json_type_of(list) == BM_JSON_ARRAY && wanted >= 0 && wanted <= LONGEST_LIST;
    bm_json *result = fits ? bm_json_new_array() : NULL;
    for (size_t i = 0; fits && i < (size_t)wanted; i++)
        bm_json_append(result, bm_json_new_real(bm_json_real(bm_json_at(list, i), 1)));
    return keep(result, length);
}

static bm_json *call(reading *r, const char *function) {
    bm_json *argument = choice(r);
    bm_json *length = bm_equal(function, "resized") && takes(r, ",") ? choice(r) : NULL;
    double x = bm_json_real(argument, NAN);
    expect(r, ")");
    if (bm_equal(function, "resized"))
        return keep(resized(argument, length), argument);
    if (bm_equal(function, "where"))
        return keep(places_in(argument), argument);
    if (bm_equal(function, "layers_with"))
        return keep(layers_with(r->scope, bm_json_string(argument)), argument);
    if (bm_equal(function, "has"))
        return keep(bm_json_new_boolean(has_tensor(r->scope, bm_json_string(argument))), argument);
    if (bm_has_word("len ones", function))
        return keep(count(argument, bm_equal(function, "ones")), argument);
    return keep(bm_equal(function, "int")    ? number(trunc(x), true)
                : bm_equal(function, "real") ? as_real(argument)
                : bm_equal(function, "abs")  ? number(fabs(x), is_whole(argument))
                : bm_equal(function, "root") ? number(sqrt(x), false)
                : bm_equal(function, "exp")  ? number(exp(x), false)
                : bm_equal(function, "log")  ? number(log(x), false)
                                             : go_wrong(r),
                argument);
}

/* What is no list is its own entry at every place, since GGUF may give one value for all layers. */
static bm_json *entry(reading *r, bm_json *list) {
    bm_json *place = choice(r);
    const bm_json *found = bm_json_at(list, (size_t)bm_json_integer(place, -1));
    bm_json_free(place);
    expect(r, "]");
    return bm_json_type_of(list) != BM_JSON_ARRAY ? list : keep(found ? bm_json_share(found) : NULL, list);
}

static bm_json *named(reading *r) {
    int length = 0;
    while (is_in_name(r->at[length]) && length <= LONGEST_NAME)
        length++;
    if (!length || length > LONGEST_NAME)
        return go_wrong(r);
    bm_name name = bm_name_of("%.*s", length, r->at);
    r->at += length;
    if (takes(r, "("))
        return call(r, name.text);
    bm_json *value = value_of(r->scope, name.text);
    return takes(r, "[") ? entry(r, value) : value;
}

/* A list with a null in it is null. */
static bm_json *listed(reading *r) {
    bm_json *list = bm_json_new_array();
    bool whole = true;
    do {
        bm_json *item = choice(r);
        whole &= item && bm_json_append(list, item);
    } while (takes(r, ","));
    expect(r, "]");
    return whole ? list : keep(NULL, list);
}

static bm_json *numeral(reading *r) {
    double digits = 0, scale = 1;
    bool whole = true;
    for (; isdigit((unsigned char)*r->at) || (whole && *r->at == '.'); r->at++) {
        scale *= whole ? 1 : 10;
        whole &= *r->at != '.';
        digits = *r->at == '.' ? digits : 10 * digits + (*r->at - '0');
    }
    return number(digits / scale, whole);
}

static bm_json *operand(reading *r) {
    if (takes(r, "["))
        return listed(r);
    if (takes(r, "(")) {
        bm_json *value = choice(r);
        expect(r, ")");
        return value;
    }
    const char *start = r->at;
    if (*start == '\'') {
        int length = (int)bm_min((int64_t)strcspn(start + 1, "'"), LONGEST_NAME);
        r->at += 1 + length;
        expect(r, "'");
        return bm_json_new_string(bm_name_of("%.*s", length, start + 1).text);
    }
    return isdigit((unsigned char)*start) ? numeral(r) : named(r);
}

/* ---- Operators, from the tightest ---- */

/* 'd' is division that rounds down. */
static bm_json *combine(bm_json *left, char sign, bm_json *right) {
    double a = bm_json_real(left, NAN), b = bm_json_real(right, NAN);
    bool whole = is_whole(left) && is_whole(right) && sign != '/';
    bm_json_free(left);
    bm_json_free(right);
    return number(sign == '+'   ? a + b
                  : sign == '-' ? a - b
                  : sign == '*' ? a * b
                  : sign == '/' ? a / b
                  : sign == 'd' ? floor(a / b)
                                : a - b * floor(a / b),
                  whole);
}

static bm_json *signed_operand(reading *r) {
    return takes(r, "-") ? combine(bm_json_new_integer(0), '-', operand(r)) : operand(r);
}

static bm_json *product(reading *r) {
    bm_json *value = signed_operand(r);
    for (int sign; (sign = takes(r, "*") ? '*' : takes(r, "//") ? 'd' : takes(r, "/") ? '/' : takes(r, "%") ? '%' : 0);)
        value = combine(value, (char)sign, signed_operand(r));
    return value;
}

static bm_json *sum(reading *r) {
    bm_json *value = product(r);
    for (int sign; (sign = takes(r, "+") ? '+' : takes(r, "-") ? '-' : 0);)
        value = combine(value, (char)sign, product(r));
    return value;
}

static bool are_equal(const bm_json *a, const bm_json *b) {
    return bm_json_real(a, NAN) == bm_json_real(b, NAN) || bm_json_equal(a, b);
}

static bm_json *comparison(reading *r) {
    static const char *const SIGNS[] = {"==", "!=", "<=", ">=", "<", ">", "in"};
    bm_json *left = sum(r);
    for (size_t sign = 0; sign < BM_COUNT(SIGNS); sign++) {
        if (!takes(r, SIGNS[sign]))
            continue;
        bm_json *right = sum(r);
        double a = bm_json_real(left, NAN), b = bm_json_real(right, NAN);
        bool among = false;
        for (size_t i = 0; bm_json_at(right, i); i++)
            among |= are_equal(left, bm_json_at(right, i));
        const bool holds[] = {are_equal(left, right), !are_equal(left, right), a <= b, a >= b, (a < b), (a > b), among};
        bm_json_free(left);
        return keep(bm_json_new_boolean(holds[sign]), right);
    }
    return left;
}

static bm_json *negation(reading *r) {
    if (!takes(r, "not"))
        return comparison(r);
    bm_json *value = comparison(r);
    return keep(bm_json_new_boolean(!bm_formula_is_true(value)), value);
}

static bm_json *conjunction(reading *r) {
    bm_json *value = negation(r);
    while (takes(r, "and"))
        value = bm_formula_is_true(value) ? keep(negation(r), value) : keep(value, negation(r));
    return value;
}

static bm_json *disjunction(reading *r) {
    bm_json *value = conjunction(r);
    while (takes(r, "or"))
        value = bm_formula_is_true(value) ? keep(value, conjunction(r)) : keep(conjunction(r), value);
    return value;
}

/* Without an `else`, the other value is null. */
static bm_json *choice(reading *r) {
    if (r->depth == DEEPEST)
        return go_wrong(r);
    r->depth++;
    bm_json *value = disjunction(r);
    if (takes(r, "if")) {
        bm_json *condition = disjunction(r), *other = takes(r, "else") ? choice(r) : NULL;
        value = bm_formula_is_true(condition) ? keep(value, other) : keep(other, value);
        bm_json_free(condition);
    }
    r->depth--;
    return value;
}

bool bm_formula_value(const char *formula, const bm_scope *scope, bm_json **value, bm_error *err) {
    reading r = {formula, .scope = scope};
    *value = choice(&r);
    if (r.at[strspn(r.at, " ")])
        go_wrong(&r);
    if (!r.mistake)
        return true;
    *value = keep(NULL, *value);
    return bm_fail(err, BITMILL_ERROR_INPUT, "the formula \"%.200s\" makes no sense %s%.20s%s", formula,
                   *r.mistake ? "at \"" : "at its end", r.mistake, *r.mistake ? "\"" : "");
}
