/* Text to token ids and back, as a tokenizer.json describes: byte-level BPE, or SentencePiece-style BPE with byte
 * fallback. A part of any other kind is refused by name. A tokenizer serves one thread at a time. */
#pragma once

#include "store/store.h"
#include "text/merges.h"

typedef struct bm_tokenizer bm_tokenizer;

/* The file that is read: tokenizer.json, or else one of ranked.h's. NULL if the model has none. */
const char *bm_tokenizer_file(const bm_store *store);

/* Fails, saying what to do, if there is no such file. */
bm_tokenizer *bm_tokenizer_load(const bm_store *store, bm_error *err);
void bm_tokenizer_free(bm_tokenizer *tokenizer);

/* Appends the ids of `text`, which is refused unless it is UTF-8. Nothing is added, and special tokens in it are
 * recognised. */
bool bm_tokenizer_encode(bm_tokenizer *tokenizer, const char *text, size_t length, bm_tokens *tokens, bm_error *err);

/* Appends valid UTF-8, special tokens included; ids that have no token are skipped. Tokens depend on their neighbours
 * (half a character, a first space), so decode a sequence whole. */
bool bm_tokenizer_decode(bm_tokenizer *tokenizer, const int32_t *ids, size_t count, bm_text *text, bm_error *err);

/* One more than the largest id. A model's embedding often has more rows. */
int32_t bm_tokenizer_size(const bm_tokenizer *tokenizer);

/* Whether the id stands for no ordinary text: it is marked special, or has no token at all. */
bool bm_tokenizer_is_special(const bm_tokenizer *tokenizer, int32_t id);

/* The token that the post-processor puts first in a sequence, or -1. */
int32_t bm_tokenizer_begin(const bm_tokenizer *tokenizer);

/* ---- For formats that carry the tokenizer in a form of their own ---- */

/* tokenizer.json, with its vocabulary and merges left empty. */
const bm_json *bm_tokenizer_outline(const bm_tokenizer *tokenizer);

const bm_merges *bm_tokenizer_merges(const bm_tokenizer *tokenizer);

/* As the file spells it. Its data is NULL if the id has no token. */
bm_span bm_tokenizer_spelling(const bm_tokenizer *tokenizer, int32_t id);

/* The reverse; -1 if there is none. */
int32_t bm_tokenizer_find(const bm_tokenizer *tokenizer, bm_span spelling);

/* Of a byte-level tokenizer: how many words `ignore_merges` matters to, since they are tokens that no merges make. */
bool bm_tokenizer_count_unmerged(bm_tokenizer *tokenizer, int64_t *count, bm_error *err);

bool bm_tokenizer_is_added(const bm_tokenizer *tokenizer, int32_t id);
