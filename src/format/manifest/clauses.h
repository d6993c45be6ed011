/* A manifest's list of names and patterns, each with the scheme that it gives. Serves one thread at a time. */
#pragma once

#include "base/map.h"
#include "base/memory.h"
#include "base/pattern.h"
#include "base/sieve.h"
#include "model/module.h"
#include "scheme/scheme.h"

#define BM_REGEX_SPECIALS "*+?^$()[]{}|\\"

/* How a clause's text meets a name. All but the expressions also match an equal name. They combine with `|`. */
typedef enum bm_matching {
    BM_MATCH_NAME = 0,
    BM_MATCH_SEGMENTS = 1, /* any run of whole dot-separated segments */
    BM_MATCH_SUBSTRING = 2,
    BM_MATCH_GLOB = 4,
    BM_MATCH_SEARCH = 8, /* a regular expression, anywhere */
    BM_MATCH_START = 16  /* the same, at the start */
} bm_matching;

typedef struct bm_clause {
    const char *key;  /* as the manifest spells it; borrowed */
    const char *text; /* the key without a marker such as "re:" */
    unsigned matching;
    bm_regex *regex;
    bm_scheme scheme;
    bool matched; /* some module, whether or not it decided */
    bool retired; /* matches nothing from now on */
    bool implied; /* by the tensors beside the manifest, and not listed in it */
} bm_clause;

/* Where one runtime's matching departs from that of the tool that wrote the manifest. They combine with `|`. */
typedef enum bm_habit {
    BM_NO_MEMBERS = 1,         /* a fused module is asked for by its fused name only */
    BM_NO_MEMBER_PATTERNS = 2, /* its members count only where they are named exactly */
    BM_NO_FUSED_PATTERNS = 4,  /* the reverse */
    BM_FUSED_FIRST = 8,
    BM_NO_SINGLE_EXPERTS = 16, /* routed experts are asked for by their block's name only */
    BM_NO_BLOCKS = 32,         /* the reverse */
    BM_WHOLE_SEGMENTS = 64,    /* a substring must start and end at dots */
    BM_LITERAL_ENDINGS = 128,  /* a key without special characters must be the name's last segments */
    BM_IN_FILE_ORDER = 256     /* the first clause listed wins, even over an equal name */
} bm_habit;

/* Zero-initialise. An equal name wins; after that the first clause listed, or with `alphabetical` the first in order.
 */
typedef struct bm_clauses {
    BM_LIST(bm_clause) list;
    bm_sieve patterns; /* all but plain names and segments, by position in `list` */
    bm_map by_text;
    bool has_segments, alphabetical;
    unsigned habits;
} bm_clauses;

/* `marker` bytes of `key` come before its text. A name that is listed again takes the later scheme. The result is valid
 * until the next call. */
bm_clause *bm_clauses_add(bm_clauses *clauses, const char *key, size_t marker, unsigned matching, bm_scheme scheme,
                          bm_error *err);
void bm_clauses_free(bm_clauses *clauses);

/* Each gives the clause that decides, or NULL, and marks all that match. `name` may be NULL. */
bm_clause *bm_clauses_named(bm_clauses *clauses, const char *name);
bm_clause *bm_clauses_find(bm_clauses *clauses, const char *name);

/* Under the module's own name, or those of a stack's experts, of which the widest decides. */
bm_clause *bm_clauses_find_own(bm_clauses *clauses, const bm_module *module);

/* Also under the names that runtimes give it: fused, stacked, or with a multimodal prefix turned round. */
bm_clause *bm_clauses_find_any(bm_clauses *clauses, const bm_module *module);
