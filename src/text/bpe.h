/* The `model` of a tokenizer.json: turns one word into tokens. */
#pragma once

#include "base/json.h"
#include "text/characters.h"
#include "text/merges.h"

enum { BM_DROP_UNKNOWN = -2 }; /* with no `unk_token`, a character that has no token is left out */

/* Zero-initialise. */
typedef struct bm_bpe {
    bm_vocabulary vocabulary;
    bm_merges merges;
    int32_t common[BM_ALPHABET_END]; /* the ids of the first characters, to spare a look-up; -1 where there is none */
    int32_t bytes[256];              /* of the tokens <0x00> to <0xFF>; -1 without byte fallback */
    int32_t unknown;                 /* -1 if `unk_token` names no token, which is an error only once it is needed */
    bool fuse_unknown, ignore_merges;
    /* Whether any rule joins a token that ends with one byte to a token that starts with another. Where none does, a
     * word can be cut, which matters because SentencePiece-style tokenizers take a whole text as one word. */
    bool joins[256][256];
} bm_bpe;

/* `vocab` and `merges` are those members as JSON text within `file`; `model` gives the others. */
bool bm_bpe_read(bm_bpe *bpe, const bm_json *model, bm_span file, bm_span vocab, bm_span merges, bm_error *err);

/* Or else, once `vocabulary` is filled with spelled bytes: joins any two tokens that spell a third, as tiktoken does.
 */
bool bm_bpe_merge_by_rank(bm_bpe *bpe, bm_error *err);

bool bm_bpe_encode(bm_bpe *bpe, bm_span word, bm_tokens *tokens, bm_error *err);
void bm_bpe_free(bm_bpe *bpe);
