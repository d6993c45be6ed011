/* How arguments reach a builtin; and Jinja's tests and global functions. */
#include "text/jinja/value.h"

#include "base/sizes.h"

#include <stdio.h>

enum { LONGEST_RANGE = 100000 }; /* as in Jinja's sandbox */

value bm_jinja_call_builtin(rendering *r, const builtin *table, const char *what, bm_span name, value subject,
                            arguments args) {
    while (table->name && !bm_jinja_is_named(name, table->name))
        table++;
    if (!table->name || !bm_jinja_step(r, 4))
        return bm_jinja_refuse(r, "the %s `%.*s`", what, SHOWN(name));
    if (!table->parameters)
        return table->run(r, table, subject, (value[]){args.listed, args.named});
    value given[MOST_PARAMETERS];
    memset(given, 0, sizeof given);
    size_t taken = 0, listed = args.listed.items->count, i = 0;
    for (const char *at = table->parameters; *at; i++) {
        bm_span parameter = {at, strcspn(at, "! ")};
        const value *argument =
            i < listed ? &args.listed.items->at[i] : bm_jinja_find(r, args.named, STRING(parameter));
        if (argument)
            given[i] = *argument;
        taken += argument != NULL;
        at += parameter.length;
        if (*at == '!' && !argument)
            return bm_jinja_fail(r, "the %s `%s` lacks its argument `%.*s`", what, table->name, SHOWN(parameter));
        at += strspn(at, "! ");
    }
    if (taken < listed + args.named.items->count / 2)
        return bm_jinja_refuse(r, "the %s `%s` with these arguments", what, table->name);
    return table->run(r, table, subject, given);
}

/* ---- Tests ---- */

#define KIND(name) (1 << IS_##name)
#define SEQUENCES (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT))

static value has_kind(rendering *r, const builtin *self, value subject, const value *given) {
    (void)r, (void)given;
    return BOOLEAN(self->variant & (1 << subject.kind));
}

static value is_boolean(rendering *r, const builtin *self, value subject, const value *given) {
    (void)r, (void)given;
    return BOOLEAN(subject.kind == IS_BOOLEAN && subject.integer == self->variant);
}

static value is_same(rendering *r, const builtin *self, value subject, const value *given) {
    if (given[0].kind != IS_NONE && given[0].kind != IS_BOOLEAN)
        return bm_jinja_mismatch(r, self->name, given[0]);
    return BOOLEAN(subject.kind == given[0].kind && bm_jinja_equal(r, subject, given[0]));
}

static value leaves(rendering *r, const builtin *self, value subject, const value *given) {
    value divisor = *self->parameters ? given[0] : INTEGER(2);
    return BOOLEAN(bm_jinja_equal(r, bm_jinja_operate(r, "%", subject, divisor), INTEGER(self->variant)));
}

enum { EQUAL, UNEQUAL, LESS, AT_MOST, GREATER, AT_LEAST, AMONG };

static value compares(rendering *r, const builtin *self, value subject, const value *given) {
    static const char *const SIGNS[] = {"==", "!=", "<", "<=", ">", ">=", "in"};
    return BOOLEAN(bm_jinja_compare(r, SIGNS[self->variant], subject, given[0]));
}

static const builtin TESTS[] = {
    {"defined", has_kind, "", ~KIND(UNDEFINED)},
    {"undefined", has_kind, "", KIND(UNDEFINED)},
    {"none", has_kind, "", KIND(NONE)},
    {"string", has_kind, "", KIND(STRING)},
    {"mapping", has_kind, "", KIND(DICT)},
    {"boolean", has_kind, "", KIND(BOOLEAN)},
    {"integer", has_kind, "", KIND(INTEGER)},
    {"float", has_kind, "", KIND(REAL)},
    {"number", has_kind, "", KIND(BOOLEAN) | KIND(INTEGER) | KIND(REAL)},
    {"sequence", has_kind, "", SEQUENCES},
    {"iterable", has_kind, "", SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP)},
    {"callable", has_kind, "", KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION) | KIND(METHOD)},
    {"true", is_boolean, "", 1},
    {"false", is_boolean, "", 0},
    {"sameas", is_same, "other!", 0},
    {"even", leaves, "", 0},
    {"odd", leaves, "", 1},
    {"divisibleby", leaves, "num!", 0},
    {"equalto", compares, "b!", EQUAL},
    {"eq", compares, "b!", EQUAL},
    {"==", compares, "b!", EQUAL},
    {"ne", compares, "b!", UNEQUAL},
    {"!=", compares, "b!", UNEQUAL},
    {"lessthan", compares, "b!", LESS},
    {"lt", compares, "b!", LESS},
    {"<", compares, "b!", LESS},
    {"le", compares, "b!", AT_MOST},
    {"<=", compares, "b!", AT_MOST},
    {"greaterthan", compares, "b!", GREATER},
    {"gt", compares, "b!", GREATER},
    {">", compares, "b!", GREATER},
    {"ge", compares, "b!", AT_LEAST},
    {">=", compares, "b!", AT_LEAST},
    {"in", compares, "seq!", AMONG},
    {0},
};

bool bm_jinja_test(rendering *r, bm_span name, value subject, arguments args) {
    return bm_jinja_is_true(bm_jinja_call_builtin(r, TESTS, "test", name, subject, args));
}

/* ---- Functions ---- */

static value range(rendering *r, const builtin *self, value subject, const value *given) {
    (void)subject;
    for (int i = 0; i < 3; i++)
        if ((!i || bm_jinja_is_given(given[i])) && !bm_jinja_is_whole(given[i]))
            return bm_jinja_mismatch(r, self->name, given[i]);
    bool bounded = bm_jinja_is_given(given[1]);
    int64_t at = bounded ? given[0].integer : 0, end = given[bounded].integer;
    int64_t step = bm_jinja_is_given(given[2]) ? given[2].integer : 1;
    value numbers = bm_jinja_new(r, IS_RANGE);
    while ((!step || (step > 0 ? at < end : at > end)) && !r->failed) {
        if (numbers.items->count == LONGEST_RANGE)
            return bm_jinja_fail(r, "a range has more than %d items", LONGEST_RANGE);
        bm_jinja_push(r, numbers, INTEGER(at));
        if (__builtin_add_overflow(at, step, &at))
            break;
    }
    return numbers;
}

static value make_table(rendering *r, const builtin *self, value subject, const value *given) {
    (void)subject;
    value table = bm_jinja_new(r, (value_kind)self->variant);
    const items *listed = given[0].items;
    if (listed->count > 1 || (listed->count && listed->at[0].kind != IS_DICT))
        return bm_jinja_refuse(r, "`%s` of anything but a dict and keywords", self->name);
    const items *sources[] = {listed->count ? listed->at[0].items : NULL, given[1].items};
    for (size_t s = 0; s < BM_COUNT(sources); s++)
        for (size_t i = 0; sources[s] && i + 1 < sources[s]->count; i += 2)
            bm_jinja_put(r, table, sources[s]->at[i], sources[s]->at[i + 1]);
    return table;
}

static value raise_exception(rendering *r, const builtin *self, value subject, const value *given) {
    (void)self, (void)subject;
    bm_span message = bm_jinja_string(r, given[0]).text;
    return bm_jinja_fail(r, "the template says: %.*s", SHOWN(message));
}

static value strftime_now(rendering *r, const builtin *self, value subject, const value *given) {
    (void)subject;
    if (given[0].kind != IS_STRING)
        return bm_jinja_mismatch(r, self->name, given[0]);
    bm_span format = given[0].text;
    builder out = {0};
    for (size_t at = 0; at < format.length && !r->failed; at++) {
        char field[3] = {format.data[at]}, text[64];
        if (*field != '%') {
            bm_jinja_write(r, &out, (bm_span){field, 1});
            continue;
        }
        field[1] = ++at < format.length ? format.data[at] : '\0';
        if (!field[1] || !strchr("aAbBdeFHIjmMpSTyY%", field[1]))
            return bm_jinja_refuse(r, "`%%%c` in a date", field[1] > ' ' && field[1] < 0x7F ? field[1] : '?');
        bm_jinja_write(r, &out, (bm_span){text, strftime(text, sizeof text, field, r->now)});
    }
    return bm_jinja_built(&out);
}

static const builtin FUNCTIONS[] = {
    {"range", range, "start stop step", 0},       {"namespace", make_table, NULL, IS_NAMESPACE},
    {"dict", make_table, NULL, IS_DICT},          {"raise_exception", raise_exception, "message!", 0},
    {"strftime_now", strftime_now, "format!", 0}, {0},
};

value bm_jinja_call_function(rendering *r, bm_span name, arguments args) {
    return bm_jinja_call_builtin(r, FUNCTIONS, "function", name, UNDEFINED, args);
}
