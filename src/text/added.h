/* Added tokens are found in text before it is split, and are never merged. Some are looked for in the text as given,
 * and some after the normalizer: each kind has its own set. */
#pragma once

#include "text/rules.h"
#include "text/vocabulary.h"

typedef struct bm_added_token {
    int32_t id;
    bool single_word;             /* counts only with no word character on either side */
    bool strip_left, strip_right; /* swallows the white space on that side */
} bm_added_token;

/* A trie over bytes. Zero-initialise. */
typedef struct bm_added {
    BM_LIST(struct bm_added_node) nodes; /* links are positions + 1 */
    int32_t roots[256];
    bm_matcher *word_character; /* only if a token is `single_word` */
} bm_added;

bool bm_added_put(bm_added *added, bm_span content, bm_added_token token, bm_error *err);

/* Appends the added tokens in `piece`, the leftmost and then the longest first, and calls `sink` with what lies between
 * them, in order. */
bool bm_added_split(const bm_added *added, bm_segment piece, bm_tokens *tokens, bm_segment_sink *sink, void *context,
                    bm_error *err);

void bm_added_free(bm_added *added);
