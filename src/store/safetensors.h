/* Writing the text of safetensors files. Both functions append to `out`; the caller ends with bm_text_check. */
#pragma once

#include "store/container.h"

#define BM_SAFETENSORS_INDEX "model.safetensors.index.json"

/* All that precedes the data: eight bytes of length, then JSON padded with spaces to a multiple of eight. The tensors,
 * each `stride` bytes after the last, follow one another in that order, whatever their `offset`. `metadata` is an
 * object of strings, or NULL. */
void bm_safetensors_header_of(const bm_tensor *first, size_t stride, size_t count, const bm_json *metadata,
                              bm_text *out);

/* The same of an array. */
void bm_safetensors_header(const bm_tensor *tensors, size_t count, const bm_json *metadata, bm_text *out);

/* The index, as transformers spells it, with names in bytewise order. `file_names[tensor.file]` holds each tensor. Its
 * metadata is "total_size", after "total_parameters" if `parameters` is above 0. */
void bm_safetensors_index(const bm_tensor *tensors, size_t count, const char *const *file_names, int64_t parameters,
                          bm_text *out);
