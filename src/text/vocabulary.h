/* Tokens by id and ids by token, in about 20 bytes a token beyond its text. A token may hold U+0000. */
#pragma once

#include "base/json_cursor.h"
#include "base/memory.h"

enum { BM_MOST_TOKENS = 1 << 22 }; /* sixteen times the largest published vocabulary */

/* Zero-initialise; release with free(tokens.items). */
typedef BM_LIST(int32_t) bm_tokens;

bool bm_tokens_append(bm_tokens *tokens, int32_t id, bm_error *err);

/* Zero-initialise. */
typedef struct bm_vocabulary {
    bm_text spellings;                           /* every token's text, end to end */
    BM_LIST(struct bm_vocabulary_entry) entries; /* by id; some ids may have no token */
    int32_t *slots;                              /* a hash table of ids + 1, at most half full */
    size_t slot_count, token_count;
} bm_vocabulary;

/* Fails if the token or the id is there already. */
bool bm_vocabulary_add(bm_vocabulary *vocabulary, bm_span token, int32_t id, bm_error *err);

/* -1 when absent. */
int32_t bm_vocabulary_id(const bm_vocabulary *vocabulary, bm_span token);

/* Its data is NULL when the id has no token. Valid until the next addition. */
bm_span bm_vocabulary_token(const bm_vocabulary *vocabulary, int32_t id);

void bm_vocabulary_free(bm_vocabulary *vocabulary);
