/* What a file in a model's folder is, going by its name. */
#pragma once

#include <stdbool.h>

typedef enum bm_file_kind {
    BM_FILE_UNKNOWN,
    BM_FILE_PRIVATE,    /* hidden, a credential, or left by training, a download or an editor */
    BM_FILE_CHECKPOINT, /* weights in any format, an index, config.json or a quantization manifest */
    BM_FILE_ABOUT,      /* the card or a licence; from here on, a file of the kind is a side file */
    BM_FILE_COMPANION,  /* named as tokenizers, templates, processors and a model's code often are */
    BM_FILE_LOADED      /* runtimes open a file of exactly this name, if it is there */
} bm_file_kind;

/* `name` is a path within the model's folder. A private folder makes all that it holds private. */
bm_file_kind bm_file_kind_of(const char *name);

/* Whether any part of the path starts with a dot. */
bool bm_is_hidden(const char *name);

/* Whether it is config.json, an index or a quantization manifest. */
bool bm_is_manifest_file(const char *name);

/* Whether bitmill gives weight files such a name. */
bool bm_is_output_weights(const char *name);
