/* The `decoder` of a tokenizer.json: steps that each turn a list of strings into another, which start as the tokens
 * and end up joined. */
#pragma once

#include "base/memory.h"
#include "engine/text/cursor.h"

/* Zero-initialise. */
typedef BM_LIST(struct bm_decoder_step) bm_decoder;

/* With no decoder, NULL, tokens are joined by spaces. */
bool bm_decoder_read(bm_decoder *decoder, const bm_json *json, bm_error *err);

/* Appends valid UTF-8. */
bool bm_decoder_run(const bm_decoder *decoder, const bm_span *tokens, size_t count, bm_text *out, bm_error *err);
void bm_decoder_free(bm_decoder *decoder);
