/* Tokenizers for tiktoken: Kimi's tiktoken.model and Mistral's tekken.json. Their vocabularies are byte strings by
 * rank, with no merges: any two tokens that spell a third are joined, the lowest rank first. */
#pragma once

#include "store/store.h"
#include "text/bpe.h"

typedef struct bm_ranked {
    bm_vocabulary *special; /* the caller's, to be filled */
    bm_json *outline;       /* the other parts, as a tokenizer.json has them; the caller frees it */
    int32_t begin;          /* the token that starts a sequence, or -1 */
} bm_ranked;

/* The name of the file that holds the model's ranks; NULL if it has none whose pattern is known. */
const char *bm_ranked_file(const bm_store *store);

/* Fills `bpe` with the tokens, spelled as a byte-level tokenizer.json spells them. */
bool bm_ranked_read(bm_ranked *ranked, bm_bpe *bpe, const bm_store *store, const char *name, bm_span file,
                    bm_error *err);
