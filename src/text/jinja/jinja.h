/* The part of Jinja that chat templates use, set up as transformers does: blocks are trimmed, loops take `break` and
 * `continue`, and lists and dicts cannot be changed. A template is a stranger's program. It sees only the variables
 * and the date that it is given, its work is bounded, and what this code would not do exactly as Jinja is refused by
 * name. An error starts with the template's line. */
#pragma once

#include "base/json_cursor.h"

#include <time.h>

enum {
    BM_JINJA_MOST_BYTES = 1 << 20,    /* of a template */
    BM_JINJA_MOST_STEPS = 20000000,   /* of one rendering: a step is a node, an item, or a few bytes of a string */
    BM_JINJA_MOST_MEMORY = 256 << 20, /* of one rendering, with its output */
    BM_JINJA_MOST_OUTPUT = 16 << 20,  /* bytes of the output, and of any string on the way */
    BM_JINJA_DEEPEST_SYNTAX = 64,
    BM_JINJA_DEEPEST = 400 /* nodes under way, through macros too, and levels of a value that is compared or printed */
};

typedef struct bm_jinja bm_jinja;

/* `source` is valid UTF-8, and is copied. */
bm_jinja *bm_jinja_parse(bm_span source, bm_error *err);
void bm_jinja_free(bm_jinja *jinja);

/* Appends to `out`. `variables` is an object, and `now` is what strftime_now() tells. Takes at most `memory` bytes. */
bool bm_jinja_render(const bm_jinja *jinja, const bm_json *variables, const struct tm *now, int64_t memory,
                     bm_text *out, bm_error *err);
