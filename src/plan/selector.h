/* A selector picks modules: a role, a glob over whole names, or "re:" and a regular expression found anywhere in a
 * name. In a glob, * crosses dots, {0-3,7} stands for one of those numbers, and a backslash makes a character literal.
 */
#pragma once

#include "base/pattern.h"
#include "model/module.h"

typedef struct bm_selector {
    bm_role role; /* unless there is a regex */
    bm_regex *regex;
    struct {
        const char *name;
        bool matches;
    } seen[16]; /* by address: thousands of experts share the names of their stack and unit */
} bm_selector;

bool bm_selector_parse(const char *text, bm_selector *selector, bm_error *err);
void bm_selector_free(bm_selector *selector);

/* Tries every name of the module: its own, its tensor's, its stack's, its fused unit's and mlx-lm's. The names must
 * outlive the selector. */
bool bm_selector_matches(bm_selector *selector, const bm_module *module);

/* Whether the module is the bias of one that the selector names. */
bool bm_selector_matches_owner(bm_selector *selector, const bm_module *module);

/* Appends text so that a glob takes it literally. */
void bm_selector_escape(const char *text, size_t length, bm_text *out);
