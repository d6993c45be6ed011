/* A selector picks modules: a role, a glob over whole names, or "re:" and a regular expression found anywhere in a
 * name. In a glob, * crosses dots, {0-3,7} stands for one of those numbers, and a backslash makes a character literal.
 */
#pragma once

#include "base/pattern.h"
#include "base/sieve.h"
#include "model/module.h"

typedef struct bm_selector {
    enum {
        BM_SELECT_ROLE,
        BM_SELECT_NAME,
        BM_SELECT_GLOB,
        BM_SELECT_REGEX
    } kind; /* a name is a glob with no special character */
    bm_role role;
    const char *text; /* without "re:" */
    bm_regex *regex;  /* of a glob too */
} bm_selector;

/* Borrows `text`. */
bool bm_selector_parse(const char *text, bm_selector *selector, bm_error *err);
void bm_selector_free(bm_selector *selector);

static inline bool bm_selector_is_role(const bm_selector *selector) {
    return selector->kind == BM_SELECT_ROLE;
}

/* Many selectors, indexed so that a module meets only those that may pick it. Zero-initialise. It borrows them. */
typedef struct bm_selectors {
    BM_LIST(bm_selector *) list;
    BM_LIST(size_t) by_role[BM_ROLE_COUNT];
    bm_sieve by_name;
} bm_selectors;

bool bm_selectors_add(bm_selectors *selectors, bm_selector *selector, bm_error *err);
void bm_selectors_free(bm_selectors *selectors);

/* Selectors are known by the order of adding. One may be offered several times. */
typedef struct bm_picker {
    /* Whether to try this selector at all. With `as_bias`, it would be tried on the module whose bias this is. */
    bool (*wants)(size_t index, bool as_bias, void *context);
    void (*picked)(size_t index, void *context);
    void *context;
} bm_picker;

/* Tries the module's role and every name: its own, its tensor's, its stack's, its fused unit's and mlx-lm's. */
void bm_selectors_pick(bm_selectors *selectors, const bm_module *module, bm_picker picker);

/* Appends text so that a glob takes it literally. */
void bm_selector_escape(const char *text, size_t length, bm_text *out);
