/* A model's chat template, found and given its variables as transformers' apply_chat_template does. */
#pragma once

#include "store/store.h"

#include <time.h>

typedef struct bm_chat bm_chat;

/* Whether the model has one. Files that cannot be read count as holding none. */
bool bm_has_chat_template(const bm_store *model);

/* Fails if there is none, or if its syntax is not supported. */
bm_chat *bm_chat_load(const bm_store *model, bm_error *err);
void bm_chat_free(bm_chat *chat);

/* The text of the tokenizer's end token, or NULL. */
const char *bm_chat_end_token(const bm_chat *chat);

/* 1 January 2025. Text to calibrate or score on is always of this day, so that its tokens are the same tomorrow. */
#define BM_FIXED_DAY ((struct tm){.tm_year = 125, .tm_mday = 1, .tm_wday = 3})

typedef struct bm_chat_request {
    const bm_json *conversation; /* "messages", and any other variables for the template, such as "tools" */
    bool awaits_answer;          /* end with the opening of the assistant's turn */
    struct tm today;
    int64_t memory;
} bm_chat_request;

/* Appends to `out`. */
bool bm_chat_render(const bm_chat *chat, const bm_chat_request *request, bm_text *out, bm_error *err);
