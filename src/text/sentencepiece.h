/* SentencePiece's tokenizer.model, a protocol buffer, for models that have no tokenizer.json. */
#pragma once

#include "store/store.h"

#define BM_SENTENCEPIECE_FILE "tokenizer.model"

/* Appends the text of a tokenizer.json that says the same as `file` and the store's tokenizer_config.json. A model that
 * is not BPE, or that normalises its text, is unsupported. */
bool bm_sentencepiece_to_json(const bm_store *store, bm_span file, bm_text *out, bm_error *err);
