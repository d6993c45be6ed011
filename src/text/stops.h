/* The tokens that end what a model writes. */
#pragma once

#include "text/chat.h"
#include "text/tokenizer.h"

/* Appends those of generation_config.json and of the two configs, which may be the same. */
bool bm_add_stops(const bm_store *model, const bm_json *text_config, bm_tokens *stops, bm_error *err);

/* Appends the one that closes a turn, if there is one. */
bool bm_add_end_of_turn(const bm_chat *chat, bm_tokenizer *tokenizer, bm_tokens *stops, bm_error *err);
