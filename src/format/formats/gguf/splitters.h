/* GGUF stores no pattern for cutting text into words, only the name of a rule that is compiled into llama.cpp. */
#pragma once

#include "base/json.h"

typedef struct bm_splitter {
    const char *names;       /* the one to write, and then others that mean the same */
    const char *patterns[6]; /* each isolates its matches within the words of those before it */
    bool ignore_merges;      /* a word that is a token is never cut */
} bm_splitter;

/* NULL if bitmill does not know the name. */
const bm_splitter *bm_splitter_named(const char *name);

/* The rule as the `pre_tokenizer` of a tokenizer.json. */
bm_json *bm_splitter_as_json(const bm_splitter *splitter);

/* Finds a rule that cuts text as this `pre_tokenizer` does, or NULL. Of two such, it takes the one that agrees in
 * `ignore_merges`. */
bool bm_splitter_find(const bm_json *pre_tokenizer, bool ignore_merges, const bm_splitter **found, bm_error *err);
