/* The forms of a message that calls tools. Data sets write the arguments as an object or, as OpenAI's API does, as a
 * string of JSON, and the content beside them as "" or null. Given the other form, a template fails, quotes the
 * arguments twice or prints Python's "None". */
#pragma once

#include "base/json.h"

/* A form is a set of these. */
enum { BM_CALL_NULL_CONTENT = 1, BM_CALL_QUOTED = 2, BM_CALL_FORMS = 4 };

/* A conversation with one call in this form, its result and an answer. Running out of memory shows as in any tree. */
bm_json *bm_call_trial(int form, bool with_tools);

/* Whether the trial, as rendered, shows the call rightly. `plain` is the same with "" for its content, or NULL. */
bool bm_call_trial_passed(const char *rendered, const char *plain);

/* Gives a message's calls the nearest form that is `taken`. If none is, their arguments stay as they are. */
bool bm_adapt_calls(bm_json *message, const bool taken[BM_CALL_FORMS], int64_t memory, bm_error *err);
