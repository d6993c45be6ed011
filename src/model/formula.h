/* Formulas in family files, spelled as Python's expressions:
 *
 *     attention.window if layer % 4 != 3 else 0
 *
 * A name that stands for nothing is null, and so is any arithmetic on null or division by 0. docs/gguf-models.md has
 * the operators and functions. */
#pragma once

#include "base/file.h"
#include "base/json.h"

/* What names stand for. Any member may be NULL. */
typedef struct bm_scope {
    const bm_json *values[2]; /* flat objects, whose keys may have dots; the first that has a name counts */
    const bm_json *config;    /* `config.a.b` leads into it, */
    const bm_json *outer;     /* and `outer.a.b` into this */
    const bm_names *tensors;  /* which `has('blk.#.bias')` looks through; # is the value of `layer` */
} bm_scope;

/* `*value` is the caller's, and NULL for null. Fails only for a mistake in the formula's spelling. */
bool bm_formula_value(const char *formula, const bm_scope *scope, bm_json **value, bm_error *err);

/* As in Python: false for null, 0, and what is empty. */
bool bm_formula_is_true(const bm_json *value);
