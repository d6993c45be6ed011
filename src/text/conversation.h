/* The forms in which data sets hold conversations, each turned into the one that chat templates take: an object with
 * "messages", a list of {"role", "content"}, and perhaps "tools" and other variables. The caller frees it. */
#pragma once

#include "base/json.h"

/* The key under which the record has a list of turns or an instruction, or NULL. */
const char *bm_conversation_key(const bm_json *record);

/* From the list of turns under `key`, in OpenAI's or ShareGPT's words; or from Alpaca's fields, if that is a string. */
bm_json *bm_conversation_of(const bm_json *record, const char *key, bm_error *err);

/* One message from the user. Running out of memory shows as in any tree. */
bm_json *bm_question(const char *text);
