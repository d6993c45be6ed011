/* Statistics as an imatrix in GGUF's form, which llama-quantize takes. */
#pragma once

#include "source/source.h"

/* What the file says of the calibration text. */
typedef struct bm_imatrix_text {
    const char *name;
    int64_t windows, window;
} bm_imatrix_text;

/* Fails unless the family has GGUF's names for the matrices of the model's body. */
bool bm_imatrix_suits(const bm_source *source, bm_error *err);

/* From the statistics file `from`. Writes a new file at `path`, which after a failure is the caller's to remove. */
bool bm_imatrix_write(const bm_source *source, const char *from, bm_imatrix_text text, const char *path, bm_error *err);

/* Whether an output of this name is to be an imatrix. */
bool bm_names_an_imatrix(const char *path);
