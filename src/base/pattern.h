/* Matching names: regular expressions (PCRE2), shell globs and rewriting templates. */
#pragma once

#include "base/text.h"

/* It holds its own match state, so it serves one thread at a time. */
typedef struct bm_regex bm_regex;

bm_regex *bm_regex_compile(const char *pattern, bm_error *err);
void bm_regex_free(bm_regex *regex);

/* Anywhere in `subject`, as Python's re.search. A pattern that backtracks too much is a shortage: see error.h. */
bool bm_regex_search(bm_regex *regex, const char *subject);

/* At the start of `subject`, as Python's re.match. */
bool bm_regex_match(bm_regex *regex, const char *subject);

/* The whole of `subject` against *, ? and [set]; a star crosses dots. */
bool bm_glob_match(const char *glob, const char *subject);

/* If `subject` fits `from`, in which each * stands for any text, appends `to` with its stars filled in the same order.
 * Swapping the two templates undoes it. */
bool bm_rewrite(const char *from, const char *to, const char *subject, bm_text *out);
