/* The format of llama.cpp, Ollama and LM Studio. store/gguf.h has its container, and packing/blocks.h its types. */
#pragma once

#include "format/format.h"

/* presets.c */
const bm_preset *bm_gguf_preset_at(size_t index);
bm_scheme bm_gguf_apply_preset(const bm_preset *preset, const bm_preset_case *matrix);

/* settings.c and config.c: between a model's arithmetic and the keys under its architecture's name. */

bool bm_gguf_write_settings(const bm_describing *model, bm_metadata *metadata, bm_error *err);

/* Replaces the store's config. A model that no family describes gets a type that says so, and no settings. */
bool bm_gguf_read_settings(bm_store *store, const bm_names *family_files, bm_error *err);

/* tokenizer_write.c and tokenizer_read.c: between the tokenizer's files and the keys under "tokenizer". */

#define BM_GGUF_TOKENIZER "tokenizer.ggml."

/* In bytes. A longer token is taken as one that no merge makes, so that the work stays linear. */
enum { BM_LONGEST_PIECE = 64 };

/* llama.cpp stops at these whatever the keys say. */
#define BM_BUILT_IN_STOPS                                                                   \
    "<|eot_id|> <|im_end|> <|end|> <end_of_turn> <|endoftext|> <|eom_id|> <|end_of_text|> " \
    "<|return|> <|call|> <eos> <turn|> <|tool_response> [EOT] [EOS]"

typedef enum bm_token_type {
    BM_TOKEN_NORMAL = 1,
    BM_TOKEN_UNKNOWN,
    BM_TOKEN_CONTROL,
    BM_TOKEN_USER,
    BM_TOKEN_UNUSED,
    BM_TOKEN_BYTE
} bm_token_type;

/* Where a model's name holds "phi3" or "phi-3", llama.cpp has all added tokens but three take the spaces after them. It
 * then fails without those three and </s>. This gives the place of the 3, or NULL. */
const char *bm_gguf_phi3_mark(const char *name);

#define BM_UNSTRIPPED_TOKENS "<unk> <s> <|endoftext|>"

bool bm_gguf_write_tokenizer(const bm_describing *model, bm_metadata *metadata, bm_error *err);

/* Embeds a tokenizer.json in the store's place, or warns why there is none. */
bool bm_gguf_read_tokenizer(bm_store *store, bm_observer *observer, bm_error *err);

/* side_files.c: embeds a tokenizer_config.json, with the chat template, and a generation_config.json. */
bool bm_gguf_make_side_files(bm_store *store, bm_error *err);

/* The text of the token whose id is under this key; empty if there is none. */
bm_span bm_gguf_special_token(const bm_metadata *metadata, const char *key);

/* ollama.c: a Modelfile's TEMPLATE. */
bool bm_gguf_write_chat(const bm_store *store, const bm_metadata *metadata, bm_text *out);
