/* Comparisons and arithmetic, as in Python. */
#include "text/jinja/value.h"

#include <math.h>

static double real_of(rendering *r, value number) {
    if (number.kind != IS_REAL && (number.integer > 1LL << 53 || number.integer < -(1LL << 53)))
        bm_jinja_refuse(r, "an integer beyond 53 bits as a float");
    return number.kind == IS_REAL ? number.real : (double)number.integer;
}

static bool equal_items(rendering *r, value a, value b) {
    if (a.items->count != b.items->count || !bm_jinja_enter(r))
        return false;
    bool equal = true;
    for (size_t i = 0; equal && i < a.items->count; i++) {
        const value *other = a.kind == IS_DICT ? bm_jinja_find(r, b, a.items->at[i++]) : &b.items->at[i];
        equal = other && bm_jinja_equal(r, a.items->at[i], *other);
    }
    r->depth--;
    return equal;
}

bool bm_jinja_equal(rendering *r, value a, value b) {
    if (!bm_jinja_step(r, 1))
        return false;
    if (bm_jinja_is_number(a) && bm_jinja_is_number(b))
        return bm_jinja_is_whole(a) && bm_jinja_is_whole(b) ? a.integer == b.integer : real_of(r, a) == real_of(r, b);
    if (a.kind != b.kind || a.kind <= IS_NONE)
        return a.kind == b.kind;
    if (a.kind == IS_STRING)
        return a.text.length == b.text.length && bm_jinja_step(r, a.text.length / 256) && bm_span_equal(a.text, b.text);
    if (a.kind <= IS_RANGE || a.kind == IS_DICT)
        return equal_items(r, a, b);
    bm_jinja_mismatch(r, "==", a);
    return false;
}

/* Below, at or above 0; NaN if they have no order. */
static double order(rendering *r, const char *sign, value a, value b) {
    if (bm_jinja_is_whole(a) && bm_jinja_is_whole(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (bm_jinja_is_number(a) && bm_jinja_is_number(b))
        return real_of(r, a) == real_of(r, b) ? 0 : real_of(r, a) - real_of(r, b);
    if (a.kind != b.kind || a.kind < IS_STRING || a.kind > IS_TUPLE) {
        bm_jinja_mismatch(r, sign, a.kind <= IS_NONE ? a : b);
        return NAN;
    }
    if (a.kind == IS_STRING) { /* UTF-8 keeps the order of code points */
        size_t shared = a.text.length < b.text.length ? a.text.length : b.text.length;
        int difference = bm_jinja_scan(r, shared) ? memcmp(a.text.data, b.text.data, shared) : 0;
        return difference ? difference : (double)a.text.length - (double)b.text.length;
    }
    size_t i = 0;
    while (i < a.items->count && i < b.items->count && bm_jinja_equal(r, a.items->at[i], b.items->at[i]))
        i++;
    if (i == a.items->count || i == b.items->count || !bm_jinja_enter(r))
        return (double)a.items->count - (double)b.items->count;
    double difference = order(r, sign, a.items->at[i], b.items->at[i]);
    r->depth--;
    return difference;
}

static bool contains(rendering *r, value whole, value part) {
    if (whole.kind == IS_STRING && part.kind == IS_STRING)
        return bm_jinja_search(r, whole.text, part.text, 0) != SIZE_MAX;
    if (whole.kind == IS_STRING || (whole.kind == IS_DICT && (part.kind == IS_LIST || part.kind == IS_DICT)))
        bm_jinja_mismatch(r, "in", part);
    else if (whole.kind != IS_UNDEFINED && (whole.kind < IS_STRING || whole.kind > IS_DICT))
        bm_jinja_mismatch(r, "in", whole);
    if (whole.kind == IS_DICT)
        return bm_jinja_find(r, whole, part) != NULL;
    const items *all = bm_jinja_each(r, whole);
    for (size_t i = 0; i < all->count; i++)
        if (bm_jinja_equal(r, all->at[i], part))
            return true;
    return false;
}

bool bm_jinja_compare(rendering *r, const char *sign, value a, value b) {
    if (*sign == '=' || *sign == '!')
        return bm_jinja_equal(r, a, b) == (*sign == '=');
    if (*sign == 'i' || *sign == 'n')
        return contains(r, b, a) == (*sign == 'i');
    double difference = order(r, sign, a, b);
    return (sign[1] == '=' && difference == 0) || (*sign == '<' ? difference < 0 : difference > 0);
}

/* Merges runs of growing length, from the list into a second one and back. */
void bm_jinja_sort(rendering *r, value pairs, bool reverse) {
    size_t count = pairs.items->count;
    value *from = pairs.items->at, *to = bm_jinja_allocate(r, count + 1, sizeof *to);
    for (size_t width = 1; to && width < count && !r->failed; width *= 2) {
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = start + width < count ? start + width : count;
            size_t end = middle + width < count ? middle + width : count;
            for (size_t left = start, right = middle, i = start; i < end; i++) {
                bool overtakes = left == middle || (right < end && bm_jinja_step(r, 1) &&
                                                    bm_jinja_compare(r, reverse ? ">" : "<", from[right].items->at[0],
                                                                     from[left].items->at[0]));
                to[i] = from[overtakes ? right++ : left++];
            }
        }
        memcpy(from, to, count * sizeof *to);
    }
}

/* ---- Arithmetic ---- */

static value on_integers(rendering *r, const char *sign, int64_t a, int64_t b) {
    int64_t result = 1;
    bool overflows = false;
    if (*sign == '+') {
        overflows = __builtin_add_overflow(a, b, &result);
    } else if (*sign == '-') {
        overflows = __builtin_sub_overflow(a, b, &result);
    } else if (bm_equal(sign, "*")) {
        overflows = __builtin_mul_overflow(a, b, &result);
    } else if (*sign == '*') {
        if (b < 0)
            return bm_jinja_refuse(r, "a negative power");
        for (; b && !overflows && bm_jinja_step(r, 1); b--)
            overflows = __builtin_mul_overflow(result, a, &result);
    } else if (!(overflows = a == INT64_MIN)) { /* the quotient is rounded down */
        bool adjusts = a % b != 0 && (a < 0) != (b < 0);
        result = *sign == '%' ? a % b + (adjusts ? b : 0) : a / b - adjusts;
    }
    return overflows ? bm_jinja_refuse(r, "an integer beyond 64 bits") : INTEGER(result);
}

static value on_numbers(rendering *r, const char *sign, value a, value b) {
    if ((*sign == '/' || *sign == '%') && !bm_jinja_is_true(b))
        return bm_jinja_fail(r, "a division by zero");
    if (bm_jinja_is_whole(a) && bm_jinja_is_whole(b) && !bm_equal(sign, "/"))
        return on_integers(r, sign, a.integer, b.integer);
    if (sign[1] || *sign == '%')
        return bm_jinja_refuse(r, "`%s` on a float", sign);
    double x = real_of(r, a), y = real_of(r, b);
    return REAL(*sign == '+' ? x + y : *sign == '-' ? x - y : *sign == '*' ? x * y : x / y);
}

static bm_span escaped(rendering *r, bm_span text) {
    static const char SPECIAL[] = "&<>'\"", *const ENTITIES[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    builder out = {0};
    for (size_t i = 0; i < text.length && !r->failed; i++) {
        const char *special = memchr(SPECIAL, text.data[i], sizeof SPECIAL - 1);
        bm_jinja_write(r, &out, special ? SPAN(ENTITIES[special - SPECIAL]) : bm_span_between(text, i, i + 1));
    }
    return bm_jinja_built(&out).text;
}

static value concatenate(rendering *r, bm_span first, bm_span second) {
    builder out = {bm_jinja_allocate(r, first.length + second.length + 1, 1), 0, first.length + second.length};
    bm_jinja_write(r, &out, first);
    bm_jinja_write(r, &out, second);
    return bm_jinja_built(&out);
}

/* `times` copies of `a`, and then `b` unless it is undefined. */
static value join_sequences(rendering *r, value a, int64_t times, value b) {
    value joined = bm_jinja_new(r, a.kind);
    builder out = {0};
    for (; times > 0 && bm_jinja_step(r, 1); times--) {
        if (a.kind == IS_STRING)
            bm_jinja_write(r, &out, a.text);
        for (size_t i = 0; a.kind != IS_STRING && i < a.items->count; i++)
            bm_jinja_push(r, joined, a.items->at[i]);
    }
    for (size_t i = 0; b.kind != IS_UNDEFINED && !r->failed && i < b.items->count; i++)
        bm_jinja_push(r, joined, b.items->at[i]);
    joined = a.kind == IS_STRING ? bm_jinja_built(&out) : joined;
    joined.markup = a.markup;
    return joined;
}

static bool is_repeatable(value v) {
    return v.kind >= IS_STRING && v.kind <= IS_TUPLE;
}

value bm_jinja_operate(rendering *r, const char *sign, value a, value b) {
    if (*sign == '~')
        return concatenate(r, bm_jinja_string(r, a).text, bm_jinja_string(r, b).text);
    if (bm_jinja_is_number(a) && bm_jinja_is_number(b))
        return on_numbers(r, sign, a, b);
    if (*sign == '+' && a.kind == IS_STRING && b.kind == IS_STRING) {
        value sum = concatenate(r, b.markup && !a.markup ? escaped(r, a.text) : a.text,
                                a.markup && !b.markup ? escaped(r, b.text) : b.text);
        sum.markup = a.markup || b.markup;
        return sum;
    }
    if (*sign == '+' && a.kind == b.kind && is_repeatable(a))
        return join_sequences(r, a, 1, b);
    if (bm_equal(sign, "*") && is_repeatable(a) && bm_jinja_is_whole(b))
        return join_sequences(r, a, b.integer, UNDEFINED);
    if (bm_equal(sign, "*") && is_repeatable(b) && bm_jinja_is_whole(a))
        return join_sequences(r, b, a.integer, UNDEFINED);
    if (*sign == '%' && a.kind == IS_STRING)
        return bm_jinja_refuse(r, "formatting a string with `%%`");
    return bm_jinja_mismatch(r, sign, a.kind <= IS_NONE || (b.kind == IS_STRING && a.kind != IS_STRING) ? a : b);
}
