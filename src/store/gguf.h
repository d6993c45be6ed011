/* GGUF as a container. Numbers are little-endian, and a string is a u64 length and then UTF-8.
 *
 *   "GGUF" | u32 version | u64 tensors | u64 keys
 *   each key:     string | u32 type | value                      a list: u32 type | u64 count | items
 *   each tensor:  string | u32 rank | u64 sizes, innermost first | u32 type | u64 offset within the data
 *   zeros up to the alignment, then the data: each tensor in that order, padded to the alignment
 *
 * A model may be split over files named STEM-00001-of-00003.gguf. Each is whole in itself, and the first has the keys.
 */
#pragma once

#include "store/opening.h"

#define BM_GGUF_ENDING ".gguf"

/* Globs for a split's name, and the length of what follows its stem. */
#define BM_GGUF_DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define BM_GGUF_SPLIT "*-" BM_GGUF_DIGITS "-of-" BM_GGUF_DIGITS BM_GGUF_ENDING
#define BM_GGUF_FIRST_SPLIT "*-00001-of-" BM_GGUF_DIGITS BM_GGUF_ENDING
#define BM_GGUF_SPLIT_TAIL (sizeof "-00001-of-00003" BM_GGUF_ENDING - 1)

enum { BM_GGUF_ALIGNMENT = 32, BM_GGUF_MAX_RANK = 4, BM_GGUF_LONGEST_NAME = 63 };

/* The id of a plain type, or -1 if GGUF has none. */
int32_t bm_gguf_type_of(bm_dtype dtype);

/* Of a file's name without its ending and its numbers as a split. */
size_t bm_gguf_stem_length(const char *name);

/* Whether a local file starts as GGUF does, whatever its name: Ollama and the hub's cache keep theirs under a hash. */
bool bm_is_gguf_file(const char *path);

/* Whether its tokenizer is of a kind that llama.cpp loads only with merges, and has none. */
bool bm_gguf_lacks_merges(const bm_metadata *metadata);

/* The name of the model's first file. */
const char *bm_gguf_find_model(bm_store *store, bm_error *err);

bool bm_gguf_detect(const bm_store *store);
bool bm_gguf_open(const bm_opening *opening, bm_error *err);
