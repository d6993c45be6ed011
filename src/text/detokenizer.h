/* The `decoder` of a tokenizer.json: rules that each turn a list of strings into another, which start as the tokens
 * and end up joined. */
#pragma once

#include "base/json_cursor.h"
#include "base/memory.h"

/* Zero-initialise. */
typedef BM_LIST(struct bm_detokenizer_rule) bm_detokenizer;

/* With no decoder, NULL, tokens are joined by spaces. */
bool bm_detokenizer_read(bm_detokenizer *decoder, const bm_json *json, bm_error *err);

/* Appends valid UTF-8. */
bool bm_detokenizer_run(const bm_detokenizer *decoder, const bm_span *tokens, size_t count, bm_text *out,
                        bm_error *err);
void bm_detokenizer_free(bm_detokenizer *decoder);
