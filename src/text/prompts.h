/* The built-in prompts that an instruct model answers, to write its own calibration text. */
#pragma once

#include "text/tokenizer.h"

/* Zero-initialise; bm_prompts_free follows, whatever happens. */
typedef struct bm_prompts {
    BM_LIST(bm_tokens) list; /* each a conversation up to the opening of the assistant's turn */
    bm_tokens stops;         /* that end an answer */
} bm_prompts;

/* Puts them through the model's chat template. Those of over `longest` tokens, or with one that is not below
 * `vocabulary`, are left out. */
bool bm_prompts_render(bm_prompts *prompts, const bm_store *model, bm_tokenizer *tokenizer, int64_t vocabulary,
                       int64_t longest, int64_t memory, bm_error *err);
void bm_prompts_free(bm_prompts *prompts);
