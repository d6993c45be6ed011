/* What a model is for, as transformers and vLLM tell it. That decides which head it must have. */
#pragma once

#include "source/source.h"

typedef enum bm_purpose {
    BM_PREDICTS_TOKENS, /* through lm_head, or the embedding where the two are tied */
    BM_CLASSIFIES,      /* through a small head of its own, such as "score" */
    BM_EMBEDS           /* its result is the last hidden state */
} bm_purpose;

bm_purpose bm_source_purpose(const bm_source *source);

/* transformers' class for a model of this type, by its family's file; or NULL. */
const char *bm_source_class(const bm_source *source);

/* Whether it drafts tokens for another model, whose type it keeps and whose embedding and head it may borrow. */
bool bm_source_is_draft(const bm_source *source);
