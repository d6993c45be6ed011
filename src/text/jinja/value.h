/* Python's values as a template sees them, and the budget that all work on them is charged to.
 *
 * A rendering keeps its first failure. After that each function gives undefined or an empty value and does no work, so
 * callers check only where they loop or use a pointer. Values live in the rendering's arena. */
#pragma once

#include "text/jinja/syntax.h"

typedef enum value_kind {
    IS_UNDEFINED,
    IS_NONE,
    IS_BOOLEAN,
    IS_INTEGER,
    IS_REAL,
    IS_STRING,
    IS_LIST,
    IS_TUPLE,
    IS_RANGE,
    IS_VIEW,      /* of a dict's keys, values or items */
    IS_GENERATOR, /* what map, select and their like give: always true, of no length, and good for one use */
    IS_DICT,
    IS_NAMESPACE,
    IS_LOOP,
    IS_MACRO,
    IS_FUNCTION,
    IS_METHOD
} value_kind;

typedef struct value {
    value_kind kind;
    bool markup; /* a string that passed `safe`, which makes `+` escape the other side */
    union {
        int64_t integer; /* and a boolean */
        double real;
        bm_span text;        /* a string; the name of a function, or of what was undefined */
        struct items *items; /* a sequence; or a dict's or a namespace's keys and values in turn */
        struct loop *loop;
        struct {
            const node *definition;
            struct scope *scope;
        } macro;
        struct method *method;
    };
} value;

typedef struct items {
    value *at;
    size_t count, capacity;
    bool used; /* of a generator */
} items;

typedef struct method {
    value subject;
    bm_span name;
} method;

typedef struct rendering {
    const bm_jinja *jinja;
    const struct tm *now;
    value variables;
    int64_t steps, memory, memory_limit; /* so far, and the most */
    int depth, line;
    bool failed;
    bm_arena arena;
    bm_error *err;
} rendering;

/* ---- Failures and the budget ---- */

/* What Jinja would fail on too. */
value bm_jinja_fail(rendering *r, const char *format, ...) BM_PRINTF(2);

/* What Jinja might do. The format names the construct. */
value bm_jinja_refuse(rendering *r, const char *format, ...) BM_PRINTF(2);

/* For an operation that does not take this kind of value. */
value bm_jinja_mismatch(rendering *r, const char *operation, value v);

/* Each is false once the rendering has failed. After entering, lower `depth` again. */
bool bm_jinja_step(rendering *r, size_t steps);
bool bm_jinja_scan(rendering *r, size_t bytes);
bool bm_jinja_enter(rendering *r);
void *bm_jinja_allocate(rendering *r, size_t count, size_t item_size);

/* ---- Making values ---- */

#define UNDEFINED ((value){.kind = IS_UNDEFINED})
#define NONE ((value){.kind = IS_NONE})
#define BOOLEAN(truth) ((value){IS_BOOLEAN, .integer = (truth) != 0})
#define INTEGER(number) ((value){IS_INTEGER, .integer = (int64_t)(number)})
#define REAL(number) ((value){IS_REAL, .real = (number)})
#define STRING(span) ((value){IS_STRING, .text = (span)})
#define SPAN(string) ((bm_span){string, strlen(string)})

/* The same as "%.*s" takes, cut for a message. */
#define SHOWN(span) (int)((span).length < 300 ? (span).length : 300), (span).data

/* An empty sequence, dict or namespace. Its `items` is never NULL. */
value bm_jinja_new(rendering *r, value_kind kind);
void bm_jinja_push(rendering *r, value list, value item);
void bm_jinja_put(rendering *r, value dict, value key, value item);
value bm_jinja_pair(rendering *r, value first, value second);
value bm_jinja_of_json(rendering *r, const bm_json *json);

/* A growing string. Zero-initialise. */
typedef struct builder {
    char *data;
    size_t length, capacity;
} builder;

void bm_jinja_write(rendering *r, builder *out, bm_span text);

static inline value bm_jinja_built(const builder *out) {
    return STRING(((bm_span){out->data ? out->data : "", out->length}));
}

/* ---- Asking ---- */

static inline bool bm_jinja_is_whole(value v) {
    return v.kind == IS_BOOLEAN || v.kind == IS_INTEGER;
}

static inline bool bm_jinja_is_number(value v) {
    return bm_jinja_is_whole(v) || v.kind == IS_REAL;
}

static inline bool bm_jinja_is_named(bm_span name, const char *word) {
    return bm_span_equal(name, SPAN(word));
}

bool bm_jinja_is_true(value v);
bool bm_jinja_equal(rendering *r, value a, value b);

/* `sign` is one of == != < <= > >= and in, or "not" for not in. */
bool bm_jinja_compare(rendering *r, const char *sign, value a, value b);

/* `sign` is one of + - * / // % ** and ~. */
value bm_jinja_operate(rendering *r, const char *sign, value a, value b);

/* The place of a key's value in a dict or a namespace, or NULL. */
value *bm_jinja_find(rendering *r, value dict, value key);

/* What a loop over the value would see. Never NULL, and not to be changed. */
const items *bm_jinja_each(rendering *r, value v);
value bm_jinja_length(rendering *r, value v);

/* subject.name, subject[key] and subject[start:stop:step], where an absent bound is none. */
value bm_jinja_attribute(rendering *r, value subject, bm_span name);
value bm_jinja_item(rendering *r, value subject, value key);
value bm_jinja_slice(rendering *r, value subject, const value bounds[3]);
value bm_jinja_loop_attribute(rendering *r, struct loop *loop, bm_span name);

/* ---- Strings ---- */

/* As Python's str(). */
value bm_jinja_string(rendering *r, value v);

/* As json.dumps, whose arguments these are: ensure_ascii, indent, separators and sort_keys. */
value bm_jinja_to_json(rendering *r, value v, const value *style);

/* The first place at or after `from`, or SIZE_MAX. */
size_t bm_jinja_search(rendering *r, bm_span text, bm_span part, size_t from);

/* ---- Calls ---- */

typedef struct arguments {
    value listed, named; /* a list and a dict */
} arguments;

enum { MOST_PARAMETERS = 4 };

/* A filter, a method or a function. Its arguments come in the order of `parameters`, and one that was left out is
 * undefined, with no name. */
typedef struct builtin {
    const char *name;
    value (*run)(rendering *r, const struct builtin *self, value subject, const value *given);
    const char *parameters; /* between spaces, with ! after a required one; NULL to get the list and the dict of all */
    int variant;            /* for `run` to tell apart the rows that share it */
} builtin;

static inline bool bm_jinja_is_given(value v) {
    return v.kind != IS_UNDEFINED || v.text.data;
}

/* Calls the row of that name, in a table that ends with an empty one, or refuses the `what` by name. */
value bm_jinja_call_builtin(rendering *r, const builtin *table, const char *what, bm_span name, value subject,
                            arguments args);

value bm_jinja_call_method(rendering *r, value subject, bm_span name, arguments args);
value bm_jinja_call_function(rendering *r, bm_span name, arguments args);
value bm_jinja_filter(rendering *r, bm_span name, value subject, arguments args);
bool bm_jinja_test(rendering *r, bm_span name, value subject, arguments args);

/* A dict's items as tuples, in a sequence of this kind. */
value bm_jinja_pairs(rendering *r, value dict, value_kind kind);

/* Sorts a list of tuples by their first items, keeping the order of equal ones. */
void bm_jinja_sort(rendering *r, value pairs, bool reverse);
