/* JSON trees: the one door to json-c. NULL stands for null and for anything absent, and every function takes it, so
 * lookups chain without checks. Members keep their order, and numbers their spelling. */
#pragma once

#include "base/text.h"

typedef struct json_object bm_json;

enum { BM_JSON_MAX_BYTES = 100000000, BM_JSON_MAX_DEPTH = 64 };

/* ---- Reading. The caller owns the tree. A syntax error names `name`, line and column. ---- */

/* One object or array, in UTF-8. Duplicate keys are refused. NaN and Infinity are taken, as Python takes them. */
bm_json *bm_json_parse(const char *text, size_t length, const char *name, bm_error *err);

/* The same, but a repeated key keeps its last value, as in Python. The first such key is appended to `repeated`. */
bm_json *bm_json_parse_keeping_last(const char *text, size_t length, const char *name, bm_text *repeated,
                                    bm_error *err);

/* An object from a file, in any encoding that bm_read_text takes. */
bm_json *bm_json_load(const char *path, bm_error *err);

/* The same for a file that a person saved: a title or code fence may stand above the object, and a fence below. */
bm_json *bm_json_load_saved(const char *path, bm_error *err);

void bm_json_free(bm_json *json);

typedef enum bm_json_type {
    BM_JSON_NULL,
    BM_JSON_BOOLEAN,
    BM_JSON_INTEGER,
    BM_JSON_REAL,
    BM_JSON_STRING,
    BM_JSON_ARRAY,
    BM_JSON_OBJECT
} bm_json_type;

bm_json_type bm_json_type_of(const bm_json *json);

/* The tree owns what these return. A value of another type gives NULL, 0 or `otherwise`. */
bm_json *bm_json_get(const bm_json *object, const char *key);
bool bm_json_has(const bm_json *object, const char *key); /* true for an explicit null too */
bm_json *bm_json_at(const bm_json *array, size_t index);
size_t bm_json_count(const bm_json *array_or_object);
const char *bm_json_string(const bm_json *json);
size_t bm_json_string_length(const bm_json *json);               /* a string may hold U+0000 */
int64_t bm_json_integer(const bm_json *json, int64_t otherwise); /* also from a whole real such as 4.0 */
double bm_json_real(const bm_json *json, double otherwise);      /* also from an integer */
bool bm_json_boolean(const bm_json *json, bool otherwise);

const char *bm_json_get_string(const bm_json *object, const char *key);
int64_t bm_json_get_integer(const bm_json *object, const char *key, int64_t otherwise);
double bm_json_get_real(const bm_json *object, const char *key, double otherwise);
bool bm_json_get_boolean(const bm_json *object, const char *key, bool otherwise);

/* Whatever the order of members. */
bool bm_json_equal(const bm_json *a, const bm_json *b);

/* for (bm_json_member m = bm_json_first(object); m.key; m = bm_json_next(m)). The current member may be removed. */
typedef struct bm_json_member {
    const char *key;
    bm_json *value;
    void *following;
} bm_json_member;

bm_json_member bm_json_first(const bm_json *object);
bm_json_member bm_json_next(bm_json_member member);

/* ---- Building. Running out of memory marks the container, and bm_json_write or bm_json_check reports it. ---- */

bm_json *bm_json_new_object(void);
bm_json *bm_json_new_array(void);
bm_json *bm_json_new_string(const char *text);
bm_json *bm_json_new_integer(int64_t value);
bm_json *bm_json_new_real(double value);
bm_json *bm_json_new_boolean(bool value);
bm_json *bm_json_copy(const bm_json *json);
bm_json *bm_json_share(const bm_json *json); /* one more owner of the same tree, which none may change */

/* The container takes `value` and returns it, for filling. NULL here is a failed allocation, not null. A member that
 * exists keeps its place. */
bm_json *bm_json_put(bm_json *object, const char *key, bm_json *value);
bm_json *bm_json_append(bm_json *array, bm_json *value);

void bm_json_put_null(bm_json *object, const char *key);
void bm_json_put_copy(bm_json *object, const char *key, const bm_json *value); /* NULL puts null */
void bm_json_put_string(bm_json *object, const char *key, const char *text);   /* NULL puts null */
void bm_json_put_integer(bm_json *object, const char *key, int64_t value);
void bm_json_put_real(bm_json *object, const char *key, double value);
void bm_json_put_boolean(bm_json *object, const char *key, bool value);
void bm_json_remove(bm_json *object, const char *key);

/* Fails if `json` is NULL or anything in it is missing for want of memory. */
bool bm_json_check(const bm_json *json, bm_error *err);

/* ---- Writing, as Python's json.dumps does ---- */

typedef struct bm_json_style {
    int indent;        /* 0: one line with no spaces */
    int sorted_levels; /* how many levels from the top have their keys sorted */
    int broken_levels; /* if not 0, containers deeper than this many levels stay on one line */
    bool flat_records; /* an object in an array stays on one line, unless one of its members is an array */
    bool ascii;        /* escape everything else */
    bool finite;       /* null for NaN and the infinities, which only Python reads */
    bool final_newline;
} bm_json_style;

bool bm_json_write(const bm_json *json, bm_json_style style, bm_text *out, bm_error *err);

/* Turns a finished record into its one line of ASCII, which takes a fifth of the memory, for long lists that are only
 * written. The result counts as a string, and must not be copied. Frees `record`. */
bm_json *bm_json_seal(bm_json *record);

/* Replaces the file at `path`, in a style for people to read and edit. */
bool bm_json_save(const bm_json *json, const char *path, bm_error *err);

/* One quoted string, for writers that stream a large document without a tree. */
void bm_json_write_string(const char *text, bm_text *out);
